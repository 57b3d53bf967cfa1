"""`selfkd finetune`."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from .arguments import (
    add_cpu_argument,
    add_ema_argument,
    add_subword_model_argument,
    parse_finite_float,
    parse_positive_int,
)
from .corpus_arguments import add_corpus_arguments, build_raw_text
from .printing import print_table
from .translate import add_moses_argument

HELP = "adapt a trained model to new text, and print its scores before and after"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data", type=Path, metavar="DIR", help="the model's data directory, or a fairseq export"
    )
    parser.add_argument("--path", metavar="CKPT", help="the checkpoint (default: DIR/model.pt)")
    add_ema_argument(parser)
    add_subword_model_argument(parser)
    add_moses_argument(parser)
    add_corpus_arguments(parser)
    parser.add_argument(
        "--out", required=True, type=Path, metavar="OUT", help="the output directory"
    )
    parser.add_argument(
        "--mix",
        type=parse_finite_float,
        metavar="RATIO",
        help="add this many training pairs of DIR for each new pair, against forgetting",
    )
    for stack in "encoder", "decoder":
        parser.add_argument(
            f"--{stack}-layers",
            type=parse_positive_int,
            metavar="N",
            help=f"keep N {stack} layers: evenly spaced, or the first of an AIO-KD model",
        )
    parser.add_argument(
        "--flags",
        action="append",
        default=[],
        help='further fairseq-train flags, as in --flags="--lr 0.0002"',
    )
    add_cpu_argument(parser)


def run(args: Namespace) -> None:
    from ..workflows.finetune.corpora import choose_valid_size
    from ..workflows.finetune.pretrained import PretrainedModel
    from ..workflows.finetune.run import finetune

    options = vars(args)
    model = PretrainedModel(
        args.data,
        args.path,
        **{name: options[name] for name in ("ema", "source", "target", "subword_model", "moses")},
    )
    uses_default_size = not (args.valid or args.valid_size)
    if uses_default_size:
        args.valid_size = 1  # RawText requires one, and the default depends on its text
    text = build_raw_text(args, model.direction)
    if uses_default_size:
        text = replace(text, valid_size=choose_valid_size(text, model))
    names = "mix", "encoder_layers", "decoder_layers", "keep_overlap", "cpu"
    result = finetune(
        model, text, args.out, flags=" ".join(args.flags), **{name: options[name] for name in names}
    )
    columns = [
        (f"{metric} {stage}", metric, scores)
        for metric in ("BLEU", "chrF")
        for stage, scores in (("before", result.before), ("after", result.after))
    ]
    print_table(
        ["set", *(label for label, _, _ in columns)],
        (
            [name, *(scores[name][metric] for _, metric, scores in columns)]
            for name in result.before
        ),
    )
