"""Settings that shorten the start and the exit of a process that only runs the `selfkd` command."""

import atexit
import gc
import sys
from types import ModuleType

# Python's default, 700, collects thousands of times while torch and fairseq are imported.
GC_ALLOCATION_THRESHOLD = 200_000
# fairseq imports every task and criterion. These import scikit-learn and SciPy, for classification.
UNUSED_FAIRSEQ_MODULES = (
    "fairseq.criterions.sentence_prediction",
    "fairseq.criterions.sentence_prediction_adapters",
    "fairseq.tasks.audio_classification",
)


def configure_process() -> None:
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    atexit.register(gc.freeze)  # or the interpreter would traverse every object as it exits
    for name in UNUSED_FAIRSEQ_MODULES:
        sys.modules.setdefault(name, ModuleType(name))
