"""`selfkd bert-teacher`."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from ..workflows.bert_teacher.options import TeacherOptions, add_teacher_arguments
from .arguments import add_cpu_argument, add_language_arguments, add_subword_model_argument

HELP = "fine-tune BERT on a data directory, and write the data that --bert-kd trains on"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DIR", help="the data directory")
    parser.add_argument(
        "--out", required=True, type=Path, metavar="DIR", help="the student's data directory"
    )
    add_teacher_arguments(parser)
    add_cpu_argument(parser)
    add_language_arguments(parser)
    add_subword_model_argument(parser)


def run(args: Namespace) -> None:
    from ..workflows.bert_teacher.run import build_bert_teacher

    options = TeacherOptions(
        **{field.name: vars(args)[field.name] for field in fields(TeacherOptions)}
    )
    names = "source", "target", "subword_model", "cpu"
    build_bert_teacher(args.data, args.out, options, **{name: vars(args)[name] for name in names})
