"""`selfkd rescore`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .arguments import add_engine_arguments, get_engine_options, parse_finite_float
from .translate import add_checkpoint_arguments, add_text_arguments

HELP = "print the model's score for each given pair of a source and its translation"


def add_arguments(parser: ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument(
        "--input",
        type=Path,
        nargs="+",
        required=True,
        metavar="FILE",
        help="a source file and an aligned target file, or one corpus file such as a TSV or TMX",
    )
    parser.add_argument(
        "--columns", nargs=2, metavar=("SRC", "TGT"), help="the columns of the corpus file"
    )
    parser.add_argument("--output", default="-", metavar="FILE", help="default: stdout")
    parser.add_argument("--json", action="store_true", help="write one JSON object for each pair")
    parser.add_argument(
        "--lenpen",
        type=parse_finite_float,
        metavar="X",
        help="divide by the length to this power: 1, the default, gives the mean, and 0 the sum",
    )
    add_engine_arguments(parser)
    add_text_arguments(parser)


def run(args: Namespace) -> None:
    from ..workflows.rescore import rescore_files

    rescore_files(
        args.data,
        args.path,
        args.input,
        args.output,
        columns=args.columns and tuple(args.columns),
        as_json=args.json,
        **get_engine_options(args),
    )
