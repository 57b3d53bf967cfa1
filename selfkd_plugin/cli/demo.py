"""`selfkd demo`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..errors import UserError
from .arguments import add_cpu_argument, parse_positive_int
from .corpus_arguments import add_corpus_arguments, build_raw_text
from .score import print_scores

HELP = "prepare, train, translate and score: a synthetic corpus, or your own"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("selfkd-demo"), metavar="DIR", help="default: %(default)s"
    )
    add_corpus_arguments(parser)
    parser.add_argument("--updates", type=parse_positive_int, metavar="N", help="updates to train")
    parser.add_argument(
        "--nat", action="store_true", help="also train a non-autoregressive student"
    )
    add_cpu_argument(parser)


def run(args: Namespace) -> None:
    required = {"-s": args.source, "-t": args.target, "--train": args.train}
    required["--valid"] = args.valid or args.valid_size
    missing = [flag for flag, value in required.items() if value is None]
    has_options = args.corpora or args.columns or args.clean or args.data_seed is not None
    if missing and (has_options or len(missing) < len(required)):
        raise UserError(f"a demo on your own text also needs {', '.join(missing)}")
    text = None if missing else build_raw_text(args)

    from ..workflows.demo import demo

    result = demo(
        args.out,
        text,
        updates=args.updates,
        keep_overlap=args.keep_overlap,
        nat=args.nat,
        cpu=args.cpu,
    )
    if result.synthetic:
        print("This corpus is synthetic: its score says nothing about real translation.\n")
    for source, translation, reference in result.samples:
        print(f"source:      {source}\ntranslation: {translation}\nreference:   {reference}\n")
    print_scores(result.scores)
