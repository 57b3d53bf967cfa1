"""`selfkd analyze`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .arguments import (
    add_cpu_argument,
    add_ema_argument,
    add_language_arguments,
    add_search_arguments,
    add_subword_model_argument,
    get_engine_options,
    parse_positive_int,
)
from .printing import print_table

HELP = "analyse trained models"
ANALYSES = {
    "length": "BLEU by source length",
    "probe": "accuracy of a linear probe on each layer",
    "contrastive": "accuracy on a contrastive test set",
    "hints": "a teacher's and its students' hidden states and attention",
}


def add_arguments(parser: ArgumentParser) -> None:
    analyses = parser.add_subparsers(dest="analysis", metavar="ANALYSIS", required=True)
    parsers = [
        analyses.add_parser(name, help=text, description=text) for name, text in ANALYSES.items()
    ]
    for subparser in parsers:
        subparser.add_argument("data", type=Path, metavar="DIR", help="the data directory")
        subparser.add_argument(
            "--path", required=True, nargs="+", metavar="CKPT", help="the models"
        )
        subparser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the figure")
        add_subword_model_argument(subparser)
    length, probe, contrastive, hints = parsers
    add_search_arguments(length)
    for subparser in probe, contrastive, hints:
        add_language_arguments(subparser)
        add_ema_argument(subparser)
    for subparser in probe, contrastive:
        add_cpu_argument(subparser)
    for subparser in length, probe:
        subparser.add_argument(
            "--split", choices=["valid", "test"], default="test", help="default: test"
        )
    length.add_argument("--files", nargs=2, metavar=("SRC", "REF"), help="instead of --split")
    probe.add_argument(
        "--updates", type=parse_positive_int, default=1000, metavar="N", help="default: %(default)s"
    )
    contrastive.add_argument(
        "--set",
        required=True,
        metavar="PATH",
        help="LingEval97's JSON, or a directory of aligned files",
    )
    hints.add_argument("--teacher-path", required=True, metavar="CKPT")
    hints.add_argument("--sentence", required=True, metavar="TEXT", help="raw source text")
    hints.add_argument("--layer", type=parse_positive_int, metavar="N", help="default: the last")
    hints.add_argument("--head", type=parse_positive_int, default=1, metavar="N", help="default: 1")


def run(args: Namespace) -> None:
    if args.analysis == "hints":
        _run_hints(args)
        return

    from ..workflows.analyze import analyze_contrastive, analyze_length, analyze_probe

    models, options = (args.data, args.path), get_engine_options(args)
    if args.analysis == "length":
        tables = analyze_length(*models, args.out, split=args.split, files=args.files, **options)
    elif args.analysis == "probe":
        tables = analyze_probe(*models, args.out, split=args.split, updates=args.updates, **options)
    else:
        tables = analyze_contrastive(*models, args.set, args.out, **options)
    for table in tables:
        counts = [("cases", table.counts)] if table.counts else []
        names, columns = zip(*counts, *table.systems.items(), strict=True)
        print(table.measure)
        print_table([table.heading, *names], zip(table.rows, *columns, strict=True))
        print()


def _run_hints(args: Namespace) -> None:
    from ..workflows.analyze_hints import analyze_hints

    names = "layer", "head", "ema", "source", "target", "subword_model"
    options = {name: getattr(args, name) for name in names}
    statistics = analyze_hints(
        args.data, args.teacher_path, args.path, args.sentence, args.out, **options
    )
    rows = (
        [x.name, f"{x.repeat_rate:.1%}", f"{x.mean_cosine:.3f}", f"{x.attention_entropy:.3f}"]
        for x in statistics
    )
    print_table(["model", "repeated tokens", "mean cosine", "attention entropy"], rows)
