"""`selfkd report`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from .arguments import add_comet_argument, add_cpu_argument
from .printing import print_table

if TYPE_CHECKING:
    from ..workflows.report.schema import Report

HELP = "write the report of an experiment directory again, without training or decoding"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("out", type=Path, metavar="DIR", help="the --out of `selfkd experiment`")
    add_comet_argument(parser)
    add_cpu_argument(parser)


def run(args: Namespace) -> None:
    from ..workflows.experiment.reporting import rebuild_report

    print_summary(rebuild_report(args.out, args.comet, args.cpu), args.out)


def print_summary(results: "Report", out: Path) -> None:
    """Print the main scores, those by test set and by length of training, and the verdicts."""
    from ..workflows.report.tables import EARLIER_TITLE, TEST_SET_BLEU_TITLE, build_tables

    tables = build_tables(results)
    header, *rows = next(iter(tables.values()))
    print_table(header, rows)
    for title in TEST_SET_BLEU_TITLE, EARLIER_TITLE:
        if title in tables:
            print(f"\n{title}")
            print_table(tables[title][0], tables[title][1:])
    verdicts = [system["verdict"] for system in results["systems"][1:]]
    print("", *verdicts, *results["notes"], f"The report is {out / 'report.html'}", sep="\n")
