"""fairseq calls Hydra's deprecated API whenever it converts flags to a config.

The warnings are filtered only during those calls, so the process's own filters do not change.
"""

import warnings
from collections.abc import Callable
from functools import partial

from fairseq.dataclass import utils as dataclass_utils

_original_compose = dataclass_utils.compose
_original_initialize = dataclass_utils.initialize


def install() -> None:
    dataclass_utils.compose = partial(_call_without_warnings, _original_compose)
    # Hydra resolves `config_path` relative to its caller's file, which is now one frame further.
    dataclass_utils.initialize = partial(
        _call_without_warnings, _original_initialize, caller_stack_depth=2
    )


def _call_without_warnings(
    function: Callable[..., object], *args: object, **kwargs: object
) -> object:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*(hydra|version_base)", UserWarning)
        return function(*args, **kwargs)
