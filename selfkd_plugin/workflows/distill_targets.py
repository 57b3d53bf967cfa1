"""The two ways of producing a data directory's training targets: as token ids, or as text."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from ..errors import UserError
from ..inference.datasets import TokenDataset, load_dataset
from ..inference.fairseq_engine import FairseqEngine
from ..inference.moses import MosesTokenizer
from ..inference.subwords import load_subwords
from ..text.binarized_corpus import SideDecoder
from ..text.data_directory import DataDirectory
from ..text.dictionary import read_symbols
from ..text.indexed_dataset import LineBinarizer, get_token_dtype
from ..text.sentence_splitting import is_blank
from .distill_chunks import ChunkJob
from .distill_text import TextJob

DEFAULT_MAX_LENGTH = 1023  # fairseq's default of 1024 positions, without EOS


class TargetSource(Protocol):
    """The teacher's translations of a training set, in the student's vocabulary."""

    @property
    def data_dir(self) -> DataDirectory: ...

    @property
    def dtype(self) -> np.dtype: ...

    def read_targets(self, start: int) -> list[bytes | None]:
        """Return the token bytes of a finished chunk, with EOS; None for an unusable target."""


@dataclass(frozen=True)
class TokenIdJob(ChunkJob):
    """For checkpoints with the student's vocabulary. It requires no subword model.

    A chunk holds each translation's token ids and EOS. A truncated translation is stored as empty.
    """

    chunk_suffix = "tokens"

    def _load_teacher(self, device: str) -> FairseqEngine:
        spec = self.teacher_spec
        return FairseqEngine(spec.directory, spec.checkpoints, spec.options, device)

    @cached_property
    def _cpu_teacher(self) -> FairseqEngine:
        return self._load_teacher("cpu")

    @property
    def data_dir(self) -> DataDirectory:
        return self._cpu_teacher.data_dir

    @property
    def dtype(self) -> np.dtype:
        return get_token_dtype(self._cpu_teacher.target_vocab_size)

    @cached_property
    def _sources(self) -> TokenDataset:
        return _load_training_sources(self._cpu_teacher)

    def check_teacher(self) -> None:
        """Raise UserError if the teacher cannot translate the training sources."""
        _load_training_sources(self._cpu_teacher)

    def iter_chunk_contents(self, device: str, starts: list[int]) -> Iterator[bytes]:
        teacher = self._cpu_teacher if device == "cpu" else self._load_teacher(device)
        sources, dtype = _load_training_sources(teacher), get_token_dtype(teacher.target_vocab_size)
        for start in starts:
            indices = range(start, min(start + self.chunk_size, len(sources)))
            teacher.set_seed(self.get_chunk_seed(start))
            outputs = teacher.translate_token_ids([sources[index].tolist() for index in indices])
            tokens = [token for output in outputs for token in (*(output or []), teacher.eos_id)]
            yield np.array(tokens, dtype).tobytes()

    def read_targets(self, start: int) -> list[bytes | None]:
        teacher, tokens = self._cpu_teacher, np.fromfile(self.get_chunk_path(start), self.dtype)
        targets = np.split(tokens, np.flatnonzero(tokens == teacher.eos_id)[:-1] + 1)
        # A chunk from selfkd_plugin 0.2.0 also holds truncated translations.
        return [
            target.tobytes()
            if 0 < len(target) - 1 < teacher.get_max_output_length(self._sources[index][:-1])
            else None
            for index, target in enumerate(targets, start)
        ]


def _load_training_sources(teacher: FairseqEngine) -> TokenDataset:
    if teacher.directions:
        raise UserError("--path must be a bilingual teacher, got a multilingual one")
    sources = load_dataset(teacher.data_dir.find_dataset_prefix("train", "source"))
    if (max_length := sources.sizes.max() - 1) > teacher.max_source_length:
        raise UserError(
            f"training pair {sources.sizes.argmax() + 1} has {max_length} subwords, over the "
            f"teacher's {teacher.max_source_length}; prepare the data with a lower --max-length"
        )
    return sources


def read_training_sources(data_dir: DataDirectory, uses_moses: bool) -> Iterator[str]:
    """Yield the training sources of `data_dir` as raw text, without their tags."""
    decoder = SideDecoder(data_dir, "train", "source")
    lines = map(decoder.decode, range(len(decoder.dataset)))
    if uses_moses:
        return map(MosesTokenizer(data_dir, data_dir.source).detokenize, lines)
    return lines


class TextTargets:
    """Encodes the translations of a teacher that has another vocabulary than `data_dir`."""

    def __init__(self, job: TextJob, data_dir: DataDirectory, uses_moses: bool) -> None:
        self._job, self.data_dir = job, data_dir
        symbols = read_symbols(data_dir.get_dictionary_path(data_dir.target))
        self._binarizer = LineBinarizer(load_subwords(data_dir, data_dir.target), symbols)
        self.dtype = self._binarizer.dtype
        settings = data_dir.manifest.settings if data_dir.manifest else {}
        self._max_bytes = (settings.get("max_length", DEFAULT_MAX_LENGTH) + 1) * self.dtype.itemsize
        self._tokenizer = MosesTokenizer(data_dir, data_dir.target) if uses_moses else None

    def read_targets(self, start: int) -> list[bytes | None]:
        texts = [text or "" for text in self._job.read_translations(start)]
        if self._tokenizer:
            texts = list(map(self._tokenizer.tokenize, texts))
        return [
            None if is_blank(text) or len(target) > self._max_bytes else target
            for text, target in zip(texts, self._binarizer.encode(texts), strict=True)
        ]
