"""The value of a flag that names one checkpoint, or the members of an ensemble."""

import os
from collections.abc import Sequence
from pathlib import Path

CheckpointPaths = str | Path | Sequence[str | Path]


def split_checkpoint_paths(paths: CheckpointPaths) -> list[str]:
    """Return `paths` as a list. One string may join several paths with ':', as in fairseq."""
    if isinstance(paths, str | Path):
        return [str(paths)] if os.path.isfile(paths) else str(paths).split(":")
    return [str(path) for path in paths]
