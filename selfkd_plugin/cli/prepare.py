"""`selfkd prepare`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .arguments import parse_positive_int, parse_ratio
from .corpus_arguments import add_raw_text_arguments, build_raw_text

HELP = "turn raw parallel text into a fairseq data directory"


def add_arguments(parser: ArgumentParser) -> None:
    add_raw_text_arguments(parser)
    parser.add_argument(
        "--out", required=True, type=Path, metavar="DIR", help="the output directory"
    )
    parser.add_argument(
        "--vocab-size",
        type=parse_positive_int,
        metavar="N",
        help="entries in the joint vocabulary (default: 8000)",
    )
    parser.add_argument(
        "--max-length",
        type=parse_positive_int,
        default=256,
        metavar="N",
        help="drop training pairs with a side of more subwords (default: %(default)s)",
    )
    parser.add_argument(
        "--max-ratio",
        type=parse_ratio,
        metavar="R",
        help="drop training pairs with one side over R times as long as the other",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the files of an earlier prepare in DIR"
    )
    parser.add_argument(
        "--update-test",
        action="store_true",
        help="replace only the test set of DIR; its subword model and training set are kept",
    )


def run(args: Namespace) -> None:
    from ..workflows.prepare import prepare_text

    prepare_text(
        build_raw_text(args),
        args.out,
        args.subword,
        args.vocab_size,
        vocab_from=args.vocab_from,
        subword_model=args.subword_model,
        moses=args.moses,
        max_length=args.max_length,
        max_ratio=args.max_ratio,
        keep_overlap=args.keep_overlap,
        overwrite=args.overwrite,
        update_test=args.update_test,
    )
