"""A digest of the training data, which detects other data without reading all of it."""

import hashlib
import re
from pathlib import Path

from ..io.checksum import compute_checksum
from .shards import get_shard_directories

SAMPLE_BLOCK_COUNT, SAMPLE_BLOCK_BYTES = 64, 1 << 14


def compute_data_digest(data: object, split: object) -> str | None:
    """Return a digest of the index files of `split` and of a bounded sample of its token files.

    It does not depend on the paths in `data`. Returns None if a shard has no binary files.
    """
    pattern = re.compile(rf"{re.escape(str(split))}\d*\..*")  # train1, but not train_sample
    shards = [
        sorted(path for path in directory.glob("*.bin") if pattern.fullmatch(path.name))
        for directory in get_shard_directories(data)
    ]
    if not (shards and all(shards)):
        return None
    digest = hashlib.sha256()
    for path in (path for paths in shards for path in paths):
        if (index_path := path.with_suffix(".idx")).is_file():
            digest.update(compute_checksum([index_path]).encode())
        digest.update(_read_sample(path))
    return digest.hexdigest()[:16]


def _read_sample(path: Path) -> bytes:
    """Return at most SAMPLE_BLOCK_COUNT evenly spaced blocks, which cover all of a small file."""
    size = path.stat().st_size
    stride = max(SAMPLE_BLOCK_BYTES, size // SAMPLE_BLOCK_COUNT + 1)
    blocks = []
    with path.open("rb") as file:
        for offset in range(0, size, stride):
            file.seek(offset)
            blocks.append(file.read(SAMPLE_BLOCK_BYTES))
    return b"".join(blocks)
