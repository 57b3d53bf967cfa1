"""`selfkd experiment`."""

import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UserError, format_flag_name
from ..workflows.experiment.presets import SCHEDULES, SIZE_PRESETS
from ..workflows.experiment.systems import SYSTEM_PRESETS
from .arguments import (
    add_comet_argument,
    add_cpu_argument,
    parse_positive_int,
)
from .corpus_arguments import add_raw_text_arguments, build_corpus_specs, build_raw_text
from .report import print_summary

if TYPE_CHECKING:
    from ..workflows.experiment.corpora import PreparedData

HELP = "train, decode, score and compare several systems, from raw text to a report"


def add_arguments(parser: ArgumentParser) -> None:
    add_raw_text_arguments(parser, accepts_named_tests=True)
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="a directory of `selfkd prepare` or fairseq-preprocess, instead of raw text",
    )
    parser.add_argument(
        "--out", required=True, type=Path, metavar="DIR", help="the output directory"
    )
    parser.add_argument(
        "--systems",
        nargs="+",
        default=["baseline", "selfkd"],
        metavar="SYSTEM",
        help=(
            f"any of {', '.join(SYSTEM_PRESETS)}, joined by +; or "
            f'NAME="FLAGS" (default: baseline selfkd)'
        ),
    )
    parser.add_argument("--size", choices=list(SIZE_PRESETS), help="default: by corpus and device")
    parser.add_argument("--schedule", choices=list(SCHEDULES), help="default: by size and device")
    for name, default, text in (
        ("--updates", None, "instead of --schedule; a higher value continues finished runs"),
        ("--seeds", 1, "runs of each system (default: 1)"),
        ("--vocab-size", None, "default: by size"),
        ("--beam", 4, "default: 4"),
        ("--jobs", None, "parallel runs (default: one per GPU, or one per CPU core)"),
    ):
        parser.add_argument(name, type=parse_positive_int, default=default, metavar="N", help=text)
    parser.add_argument(
        "--until-converged",
        action="store_true",
        help="after --updates, train each run until its validation NLL stops improving",
    )
    parser.add_argument(
        "--flags",
        action="append",
        default=[],
        help='fairseq-train flags for all systems, as in --flags="--dropout 0.3"',
    )
    add_comet_argument(parser)
    add_cpu_argument(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the pending commands")


def run(args: Namespace) -> None:
    from ..workflows.experiment.design import Design, PreparedData
    from ..workflows.experiment.run import experiment, list_pending_commands

    text = _build_prepared_data(args) if args.data else build_raw_text(args)
    pair = (text.open_text() if isinstance(text, PreparedData) else text).pairs[0]
    options = dict(vars(args))
    options["flags"] = " ".join(args.flags)
    options["test_sets"] = {
        corpus.name: spec for corpus, spec in build_corpus_specs(args, pair) if corpus.name
    }
    design = Design(text, **{field.name: options[field.name] for field in fields(Design)[1:]})
    if args.dry_run:
        for command in list_pending_commands(design):
            print(shlex.join(command))
        return
    print_summary(experiment(design), args.out)


def _build_prepared_data(args: Namespace) -> "PreparedData":
    from ..workflows.experiment.corpora import PreparedData

    for name in "train", "valid", "valid_size", "clean", "data_seed", "pairs", "opus100":
        if getattr(args, name) is not None and getattr(args, name) is not False:
            raise UserError(
                f"{format_flag_name(name)} cannot be combined with --data {args.data}, "
                "which is used as it is"
            )
    if args.columns and not args.corpora:
        raise UserError(f"--columns {' '.join(args.columns)} needs a corpus file as --test")
    data = PreparedData(args.data, args.source, args.target)
    specs = build_corpus_specs(args, data.open_text().pairs[0])
    return replace(data, test=next((spec for corpus, spec in specs if not corpus.name), None))
