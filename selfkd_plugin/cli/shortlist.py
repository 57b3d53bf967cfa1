"""`selfkd shortlist`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..text.shortlist import DEFAULT_CANDIDATE_COUNT, DEFAULT_FREQUENT_COUNT
from .arguments import add_language_arguments, parse_positive_int

HELP = "learn a lexical shortlist from the training text, for faster translation on a CPU"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DIR", help="the data directory")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the file to write")
    parser.add_argument(
        "--candidates",
        type=parse_positive_int,
        default=DEFAULT_CANDIDATE_COUNT,
        metavar="N",
        help="target subwords for each source subword (default: %(default)s)",
    )
    parser.add_argument(
        "--frequent",
        type=parse_positive_int,
        default=DEFAULT_FREQUENT_COUNT,
        metavar="N",
        help="the most frequent target subwords, allowed in every sentence (default: %(default)s)",
    )
    add_language_arguments(parser)


def run(args: Namespace) -> None:
    from ..workflows.shortlist import write_shortlist

    write_shortlist(args.data, args.out, args.source, args.target, args.candidates, args.frequent)
