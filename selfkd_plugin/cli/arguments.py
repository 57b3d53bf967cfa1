"""Arguments and value checks that several commands share."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import cast

from ..inference.options import EngineKeywords


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected an integer >= 1, got {text!r}")
    return int(text)


def parse_finite_float(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ArgumentTypeError(f"expected a finite number, got {text!r}")
    return value


def parse_ratio(text: str) -> float:
    if (value := parse_finite_float(text)) < 1:
        raise ArgumentTypeError(f"expected a ratio >= 1, got {text!r}")
    return value


def add_language_arguments(parser: ArgumentParser) -> None:
    for side in ("source", "target"):
        parser.add_argument(
            f"-{side[0]}",
            f"--{side}",
            f"--{side}-lang",
            *["--to"] * (side == "target"),
            metavar="LANG",
            help=f"the {side} language, as in the file names",
        )


def add_cpu_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")


def add_subword_model_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--subword-model",
        type=Path,
        metavar="FILE",
        help="SentencePiece model or subword-nmt codes, for a fairseq-preprocess directory",
    )


def add_ema_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--ema", action="store_true", help="use the EMA weights that --store-ema saved"
    )


def add_comet_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--comet",
        metavar="MODEL",
        help="add COMET with this model, such as Unbabel/wmt22-comet-da, or its checkpoint",
    )


def add_search_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--beam", type=parse_positive_int, default=4, metavar="N", help="default: %(default)s"
    )
    parser.add_argument(
        "--lenpen",
        type=parse_finite_float,
        default=1.0,
        metavar="X",
        help="length penalty; higher favours longer output (default: %(default)s)",
    )
    add_engine_arguments(parser)


def add_engine_arguments(parser: ArgumentParser) -> None:
    """Add the options that searching and rescoring share."""
    add_ema_argument(parser)
    parser.add_argument(
        "--precision", choices=["auto", "fp32", "bf16"], default="auto", help="default: %(default)s"
    )
    parser.add_argument(
        "--batch-size", type=parse_positive_int, metavar="N", help="maximum sentences per batch"
    )
    add_cpu_argument(parser)
    add_language_arguments(parser)


def get_engine_options(args: Namespace) -> EngineKeywords:
    """Return the engine options that the command's parser defines."""
    names = vars(args).keys() & EngineKeywords.__annotations__
    return cast(EngineKeywords, {name: getattr(args, name) for name in names})
