"""`selfkd average`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .arguments import add_ema_argument, parse_positive_int

HELP = "average the weights of checkpoints, and list the ones used"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", type=Path, metavar="PATH", help="a --save-dir, or checkpoint files"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the file to write")
    selection = parser.add_mutually_exclusive_group()
    selection.add_argument("--last", type=parse_positive_int, metavar="N", help="the newest N")
    selection.add_argument(
        "--best", type=parse_positive_int, metavar="N", help="the N best on validation"
    )
    add_ema_argument(parser)


def run(args: Namespace) -> None:
    from ..workflows.average import average

    for path in average(args.inputs, args.out, last=args.last, best=args.best, ema=args.ema):
        print(path)
