"""Translating lines of raw text in chunks, with a teacher of any kind."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..text.chunking import iter_chunks
from .distill_chunks import ChunkJob


@dataclass(frozen=True)
class TextJob(ChunkJob):
    """A chunk is a JSON list of translations, with null for one that reached the length limit."""

    chunk_suffix = "json"

    read_sources: Callable[[], Iterator[str]]  # must be picklable

    def iter_chunk_contents(self, device: str, starts: list[int]) -> Iterator[bytes]:
        if device.startswith("cuda:"):
            import torch

            torch.cuda.set_device(device)
        translator, pending_starts = self.teacher_spec.translator, set(starts)
        for index, lines in enumerate(iter_chunks(self.read_sources(), self.chunk_size)):
            if (start := index * self.chunk_size) in pending_starts:
                translator.engine.set_seed(self.get_chunk_seed(start))
                outputs = translator.translate_hypotheses(lines, start + 1)
                texts = [
                    best.text if best.truncated_length is None else None for (best,) in outputs
                ]
                yield json.dumps(texts, ensure_ascii=False).encode()

    def read_translations(self, start: int) -> list[str | None]:
        return json.loads(self.get_chunk_path(start).read_bytes())
