"""`selfkd distill`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..errors import UserError
from .arguments import add_search_arguments, get_engine_options
from .translate import add_sampling_arguments, add_text_arguments

HELP = "translate a data directory's training set, or monolingual text, with a teacher"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data",
        type=Path,
        nargs="?",
        metavar="DIR",
        help="the data directory; with --input it is optional, and gives the default languages",
    )
    parser.add_argument(
        "--path",
        metavar="MODEL",
        help="the teacher: a checkpoint, an ensemble a:b, an export, or a Hugging Face model's "
        "name or directory",
    )
    parser.add_argument(
        "--teacher-data",
        type=Path,
        metavar="DIR",
        help="the data directory of the teacher's checkpoints, if they have another vocabulary",
    )
    parser.add_argument(
        "--out",
        required=True,
        type=Path,
        help="the output directory; with --input, a prefix or a .tsv, .csv or .jsonl file",
    )
    parser.add_argument(
        "--input",
        type=Path,
        metavar="FILE",
        help="monolingual text to translate into a corpus for `selfkd prepare --train`",
    )
    parser.add_argument(
        "--back-translate",
        action="store_true",
        help="--input is in the target language -t, and the teacher translates it into -s",
    )
    parser.add_argument(
        "--column", metavar="NAME", help="the column of --input, if it is an ambiguous table"
    )
    add_search_arguments(parser)
    add_text_arguments(parser)
    add_sampling_arguments(parser)


def run(args: Namespace) -> None:
    options = get_engine_options(args)
    if args.input:
        from ..workflows.distill_monolingual import distill_monolingual

        distill_monolingual(
            *(args.data, args.path, args.input, args.out),
            back_translate=args.back_translate,
            column=args.column,
            teacher_data=args.teacher_data,
            **options,
        )
        return
    if args.back_translate or args.column:
        flag = "--back-translate" if args.back_translate else f"--column {args.column}"
        raise UserError(f"{flag} requires --input")
    if not (args.data and args.path):
        raise UserError("the following arguments are required without --input: DIR, --path")
    from ..workflows.distill import distill

    distill(args.data, args.path, args.out, teacher_data=args.teacher_data, **options)
