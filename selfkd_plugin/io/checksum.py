"""Checksums of file contents."""

import hashlib
from collections.abc import Iterable
from pathlib import Path


def compute_checksum(files: Iterable[Path]) -> str:
    """Return the SHA-256 hex digest of the concatenated contents of `files`."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
