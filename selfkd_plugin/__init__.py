"""Self-distillation for neural machine translation, as a fairseq plugin."""

import sys
from importlib import import_module
from typing import Any

from . import import_hook
from .version import __version__ as __version__

_MODULE_BY_PUBLIC_NAME = {
    "SelfDistillationConfig": ".tasks.config",
    "SelfDistillationMixin": ".tasks.self_distillation",
    "Translator": ".inference.translator",
    "add_self_distillation": ".huggingface.trainer",
}

# Under --user-dir, fairseq is already imported. Commands that need no model never import it.
if sys.modules.get("fairseq"):
    from . import registration  # noqa: F401
else:
    import_hook.install()


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_PUBLIC_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _MODULE_BY_PUBLIC_NAME[name].startswith(".tasks"):  # the others can run without fairseq
        import_module(".registration", __name__)
    return getattr(import_module(_MODULE_BY_PUBLIC_NAME[name], __name__), name)
