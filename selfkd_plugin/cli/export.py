"""`selfkd export`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..export.formats import FORMATS
from .arguments import (
    add_ema_argument,
    add_language_arguments,
    add_subword_model_argument,
    parse_positive_int,
)
from .translate import add_moses_argument

HELP = "write a model that runs without the plugin"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DIR", help="the data directory")
    parser.add_argument("--path", required=True, metavar="CKPT", help="the checkpoint")
    parser.add_argument("--format", required=True, choices=list(FORMATS))
    parser.add_argument("--int8", action="store_true", help="quantise a CTranslate2 model")
    parser.add_argument(
        "--out", required=True, type=Path, metavar="DIR", help="the output directory"
    )
    for stack in "encoder", "decoder":
        parser.add_argument(
            f"--{stack}-layers",
            type=parse_positive_int,
            metavar="N",
            help=f"export the student with the first N {stack} layers of an --aio-kd model",
        )
    add_ema_argument(parser)
    add_language_arguments(parser)
    add_subword_model_argument(parser)
    add_moses_argument(parser)


def run(args: Namespace) -> None:
    from ..workflows.export import export

    names = ["int8", "ema", "source", "target", "subword_model", "moses"]
    names += ["encoder_layers", "decoder_layers"]
    export(
        args.data, args.path, args.out, args.format, **{name: vars(args)[name] for name in names}
    )
