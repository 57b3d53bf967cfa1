"""A hook on `import fairseq`, for processes that import this package first.

fairseq skips a `--user-dir` that is already imported, which would leave the plugin unregistered.
Importing fairseq also configures the root logger, unless that already has a handler.
"""

import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType


class _FairseqFinder:
    """Delegates to the other finders, and wraps the execution of the top-level `fairseq` module."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "fairseq":
            return None
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(
            filter(None, (finder.find_spec(name, path, target) for finder in finders)), None
        )
        if spec is not None and spec.loader is not None:
            wrapper = partial(_exec_fairseq, spec.loader.exec_module)
            spec.loader.exec_module = wrapper  # type: ignore[method-assign]
        return spec


def install() -> None:
    if not any(isinstance(finder, _FairseqFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _FairseqFinder())


def _exec_fairseq(exec_module: Callable[[ModuleType], None], module: ModuleType) -> None:
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        exec_module(module)
    finally:
        logging.root.removeHandler(handler)
    if fairseq_utils := sys.modules.get("fairseq.utils"):
        _register_on_user_dir(fairseq_utils)


def _register_on_user_dir(fairseq_utils: ModuleType) -> None:
    """Register only at `--user-dir`: a partly imported plugin module may be importing fairseq."""
    original = fairseq_utils.import_user_module

    @wraps(original)
    def import_user_module(args: object) -> None:
        if getattr(args, "user_dir", None) is not None:
            import_module(".registration", __package__)
        original(args)

    vars(fairseq_utils)["import_user_module"] = import_user_module
