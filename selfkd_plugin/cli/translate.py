"""`selfkd translate`."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from ..errors import UserError
from ..inference.options import DEFAULT_SEED
from .arguments import (
    add_search_arguments,
    add_subword_model_argument,
    get_engine_options,
    parse_finite_float,
    parse_positive_int,
)

HELP = "translate raw text, one output line for each input line"


def add_checkpoint_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DIR", help="the data directory, or an export")
    parser.add_argument(
        "--path", metavar="CKPT", help="the checkpoint; several, joined by ':', are an ensemble"
    )


def add_moses_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--moses",
        action=BooleanOptionalAction,
        help="the model was trained on Moses-tokenised text: tokenise its input and detokenise "
        "its output (default: as DIR records)",
    )


def add_text_arguments(parser: ArgumentParser) -> None:
    """Add the options that convert raw text to the model's input."""
    add_subword_model_argument(parser)
    add_moses_argument(parser)
    parser.add_argument(
        "--tag", metavar="NAME", help="start each source with this tag of `selfkd prepare --tag`"
    )


def add_sampling_arguments(parser: ArgumentParser) -> None:
    """Call after `add_search_arguments`, and use `EngineOptions.from_keywords`."""
    parser.set_defaults(beam=None)  # so that an explicit --beam can be rejected
    group = parser.add_argument_group("sampling")
    group.add_argument("--sampling", action="store_true", help="sample instead of beam search")
    group.add_argument(
        "--sampling-topk",
        type=parse_positive_int,
        metavar="K",
        help="sample from the K most probable subwords",
    )
    group.add_argument(
        "--sampling-topp",
        type=parse_finite_float,
        metavar="P",
        help="sample from the most probable subwords whose total probability reaches P",
    )
    group.add_argument(
        "--temperature",
        type=parse_finite_float,
        metavar="T",
        help="divides the logits (default: 1)",
    )
    group.add_argument("--seed", type=int, metavar="N", help=f"default: {DEFAULT_SEED}")


def add_arguments(parser: ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    add_search_arguments(parser)
    add_text_arguments(parser)
    add_sampling_arguments(parser)
    output_group = parser.add_argument_group("output format")
    output_group.add_argument("--scores", action="store_true", help="write SCORE<tab>TEXT")
    output_group.add_argument(
        "--nbest",
        type=parse_positive_int,
        metavar="N",
        help="write up to N hypotheses, or samples, for each line, as LINE<tab>SCORE<tab>TEXT",
    )
    output_group.add_argument(
        "--json", action="store_true", help="write one JSON object for each line, with the scores"
    )
    parser.add_argument(
        "--split-sentences",
        action="store_true",
        help="split every line into sentences (default: lines longer than the training sources)",
    )
    parser.add_argument(
        "--shortlist",
        type=Path,
        metavar="FILE",
        help="search only the target subwords that this output of `selfkd shortlist` selects",
    )
    nat_group = parser.add_argument_group("non-autoregressive models")
    nat_group.add_argument(
        "--teacher-path", metavar="CKPT", help="rescore the candidates with this teacher"
    )
    nat_group.add_argument(
        "--candidates",
        type=parse_positive_int,
        metavar="N",
        help="candidates to rescore (default: 9 with a teacher)",
    )
    nat_group.add_argument(
        "--collapse-repeats", action="store_true", help="merge consecutive identical tokens"
    )
    parser.add_argument("--input", default="-", metavar="FILE", help="default: stdin")
    parser.add_argument("--output", default="-", metavar="FILE", help="default: stdout")
    parser.add_argument(
        "--split",
        nargs="+",
        choices=["valid", "test"],
        help="translate these splits of DIR, in each direction, into the directory --output",
    )
    parser.add_argument(
        "--split-data",
        type=Path,
        metavar="DIR",
        help="take the text of --split from this data directory, whatever its vocabulary",
    )


def run(args: Namespace) -> None:
    from ..workflows.streams import STANDARD_STREAM
    from ..workflows.translate import OutputFormat, translate_file, translate_splits

    options, split_sentences = get_engine_options(args), args.split_sentences
    formats: tuple[OutputFormat, ...] = "json", "nbest", "scores"  # each includes the next
    output_format: OutputFormat = next((name for name in formats if getattr(args, name)), "text")
    if args.split_data and not args.split:
        raise UserError(f"--split-data {args.split_data} requires --split")
    if not args.split:
        translate_file(
            args.data,
            args.path,
            args.input,
            args.output,
            output_format=output_format,
            split_sentences=split_sentences,
            **options,
        )
        return
    if output_format != "text":
        raise UserError(f"--split writes plain text, and cannot be combined with --{output_format}")
    if args.input != STANDARD_STREAM:
        raise UserError(f"--split cannot be combined with --input, got --input {args.input}")
    if args.output == STANDARD_STREAM:
        raise UserError("--split requires an --output directory")
    output_paths = translate_splits(
        args.data,
        args.path,
        args.split,
        args.output,
        split_sentences=split_sentences,
        split_data=args.split_data,
        **options,
    )
    print(*output_paths, sep="\n")
