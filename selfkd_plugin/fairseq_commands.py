"""Hooks in fairseq's commands: one-line errors, warning filters and checks of generation flags.

The process-wide settings are applied only in a process that runs one of those commands.
"""

import os
import re
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import fields
from functools import cache, partial
from types import TracebackType

from fairseq import options
from fairseq.dataclass.configs import GenerationConfig
from fairseq.tasks import TASK_REGISTRY
from hydra.core.hydra_config import HydraConfig

from .errors import UserError

# `sys.argv[0]` under a console script or `python -m fairseq_cli.NAME`, also in a spawned rank.
_FAIRSEQ_PROGRAM = re.compile(
    r"(\bfairseq-(hydra-)?(train|validate|generate|interactive|preprocess|eval-lm)(\.exe)?"
    r"|\bfairseq_cli[/\\]\w+\.py)$"
)
_original_parse_args_and_arch = options.parse_args_and_arch


def install() -> None:
    options.parse_args_and_arch = _parse_args_and_arch
    if sys.argv and _FAIRSEQ_PROGRAM.search(sys.argv[0]):
        _configure_process()


def ignore_deprecation_warnings() -> None:
    """Filter the warnings about fairseq's own calls into torch, on which a user cannot act."""
    warnings.filterwarnings("ignore", r"`torch\.cuda\.amp\.", FutureWarning, r"fairseq\.")
    warnings.filterwarnings("ignore", r"'pin_memory' argument is set", UserWarning)


@cache
def _configure_process() -> None:
    ignore_deprecation_warnings()
    sys.excepthook = partial(_print_exception, sys.excepthook)
    if HydraConfig.initialized():  # Hydra would print a traceback itself, and bypass the hook
        os.environ.setdefault("HYDRA_FULL_ERROR", "1")


def _print_exception(
    previous_hook: Callable[..., object],
    error_type: type[BaseException],
    error: BaseException,
    traceback: TracebackType | None,
) -> None:
    """Print a UserError as one line. fairseq's commands catch no exception."""
    # The error of a spawned rank reaches the launcher as the text of its traceback.
    _, separator, message = str(error).rpartition(f"{UserError.__module__}.UserError: ")
    if isinstance(error, UserError) or separator:
        print(f"error: {message.strip()}", file=sys.stderr)
    else:
        previous_hook(error_type, error, traceback)


def _parse_args_and_arch(
    parser: ArgumentParser, input_args: list[str] | None = None, *args: object, **kwargs: object
) -> Namespace:
    """Parse, and call the task class's `on_generation_args_parsed` if it has one.

    fairseq-generate and fairseq-interactive assert on some options before they build the task,
    and ignore others.
    """
    if input_args is None:  # `sys.argv` is parsed, so this is a fairseq command or a copy of one
        _configure_process()
    parsed = _original_parse_args_and_arch(parser, input_args, *args, **kwargs)
    task_class = TASK_REGISTRY.get(getattr(parsed, "task", None))
    hook = getattr(task_class, "on_generation_args_parsed", None)
    if hook is not None and parser.get_default("beam") is not None and hasattr(parsed, "path"):
        hook(parsed, _get_explicit_names(parser, input_args))
    return parsed


def _get_explicit_names(parser: ArgumentParser, input_args: list[str] | None) -> list[str]:
    """Return the generation options on the command line: argparse leaves the others unset."""
    unset = object()
    names = [field.name for field in fields(GenerationConfig)]
    parsed, _ = parser.parse_known_args(input_args, Namespace(**dict.fromkeys(names, unset)))
    return [name for name in names if getattr(parsed, name) is not unset]
