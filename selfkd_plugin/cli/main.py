"""The entry point: dispatches to a command, and prints a UserError as one line."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from ..errors import UserError
from ..version import __version__
from . import (
    analyze,
    average,
    bert_teacher,
    check_device,
    demo,
    distill,
    experiment,
    export,
    finetune,
    prepare,
    report,
    rescore,
    score,
    shortlist,
    translate,
)
from .startup import configure_process
from .store_action import StoreAction

COMMANDS = {
    "demo": demo,
    "prepare": prepare,
    "translate": translate,
    "shortlist": shortlist,
    "rescore": rescore,
    "score": score,
    "finetune": finetune,
    "average": average,
    "distill": distill,
    "bert-teacher": bert_teacher,
    "export": export,
    "experiment": experiment,
    "report": report,
    "analyze": analyze,
    "check-device": check_device,
}

# 128 + the signal number, as a shell reports it.
_SIGINT_STATUS, _SIGPIPE_STATUS = 130, 141


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for action_name in None, "store":
            self.register("action", action_name, StoreAction)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"selfkd: error: {message} (see `{self.prog} --help`)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="selfkd", description="From raw text to translations and their scores.")
    parser.add_argument("--version", action="version", version=f"selfkd {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.HELP, description=module.HELP))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Without `argv`, it is the process's only job."""
    if argv is None:
        configure_process()
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    try:
        with _log_to_stderr():
            COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would report the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGPIPE_STATUS
    except KeyboardInterrupt:
        print("selfkd: interrupted", file=sys.stderr)
        return _SIGINT_STATUS
    except (UserError, OSError) as error:
        print(f"selfkd: error: {_format_error(error)}", file=sys.stderr)
        return 1
    return 0


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return " ".join(str(error).splitlines())


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    logger = logging.getLogger(__name__.partition(".")[0])
    handler = logging.StreamHandler(sys.stderr)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # fairseq's commands give the root logger a handler on stdout.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
