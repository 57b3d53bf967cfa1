"""Writing, reading and checking fairseq's memory-mapped `.bin` and `.idx` files."""

import mmap
import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, filterfalse, repeat
from pathlib import Path

import numpy as np

from ..errors import UserError
from .dictionary import CONTROL_TOKENS, EOS, UNK, is_padding_symbol
from .subwords import SubwordModel

_HEADER = struct.Struct("<9sQBQ")  # magic, version, dtype code, sentence count
_MAGIC = b"MMIDIDX\0\0"
_DTYPE_CODES = {np.dtype("<u2"): 8, np.dtype("<u4"): 9}
_TOKEN_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 8, 7: 8, 8: 2, 9: 4, 10: 8}  # by fairseq's code
_INDEX_CHUNK_SIZE = 1 << 18
_MAX_CACHED_WORDS = 500_000


def get_token_dtype(vocab_size: int) -> np.dtype:
    """Return the dtype in which fairseq stores token ids for `vocab_size`."""
    return np.dtype("<u2" if vocab_size < 65500 else "<u4")


class Binarizer(ABC):
    """Encodes lines as the bytes of their token ids."""

    def __init__(self, subwords: SubwordModel, symbols: Sequence[str]) -> None:
        """`symbols` are the entries of the dictionary file."""
        self.dtype = get_token_dtype(len(CONTROL_TOKENS) + len(symbols))
        self._subwords = subwords
        self._bytes_by_symbol = {
            symbol: index.to_bytes(self.dtype.itemsize, "little")
            for index, symbol in enumerate([*CONTROL_TOKENS, *symbols])
        }
        self._eos = EOS.to_bytes(self.dtype.itemsize, "little")

    @abstractmethod
    def encode(self, lines: Sequence[str]) -> list[bytes]:
        """Return the token bytes of each line, including EOS."""

    def encode_symbol(self, symbol: str) -> bytes:
        return self._bytes_by_symbol[symbol]


class LineBinarizer(Binarizer):
    """For an external subword model, whose pieces may span words or be outside the dictionary."""

    def __init__(self, subwords: SubwordModel, symbols: Sequence[str]) -> None:
        super().__init__(subwords, symbols)
        self._unk = UNK.to_bytes(self.dtype.itemsize, "little")
        self._bytes_by_piece = {
            symbol: encoded
            for symbol, encoded in self._bytes_by_symbol.items()
            if not (symbol in CONTROL_TOKENS or is_padding_symbol(symbol))
        }
        self.piece_count = 0
        self.unknown_counts = Counter[str]()

    def encode(self, lines: Sequence[str]) -> list[bytes]:
        sentences, known = self._subwords.encode(lines), self._bytes_by_piece
        self.piece_count += sum(map(len, sentences))
        self.unknown_counts.update(filterfalse(known.__contains__, chain.from_iterable(sentences)))
        unk, eos = self._unk, self._eos
        return [b"".join(map(known.get, pieces, repeat(unk))) + eos for pieces in sentences]


class WordBinarizer(Binarizer):
    """For a `LearnedSubwordModel`. Only words that are not in a cache are passed to the model."""

    def __init__(self, subwords: SubwordModel, symbols: Sequence[str]) -> None:
        super().__init__(subwords, symbols)
        self._word_cache: dict[str, bytes] = {}

    def encode(self, lines: Sequence[str]) -> list[bytes]:
        if len(self._word_cache) > _MAX_CACHED_WORDS:
            self._word_cache.clear()
        sentences = [line.split() for line in lines]
        uncached_words = list(set(chain.from_iterable(sentences)).difference(self._word_cache))
        for word, pieces in zip(uncached_words, self._subwords.encode(uncached_words), strict=True):
            self._word_cache[word] = b"".join(map(self._bytes_by_symbol.__getitem__, pieces))
        get_word_bytes, eos = self._word_cache.__getitem__, self._eos
        return [b"".join(map(get_word_bytes, words)) + eos for words in sentences]


def count_tokens(sentences: Sequence[bytes], dtype: np.dtype) -> np.ndarray:
    """Return the number of tokens in each encoded sentence, including EOS."""
    return np.fromiter(map(len, sentences), "<i4", len(sentences)) // dtype.itemsize


@contextmanager
def open_dataset_writer(
    prefix: Path, dtype: np.dtype
) -> Iterator[Callable[[Sequence[bytes]], None]]:
    """Yield a function that appends encoded sentences to PREFIX.bin and PREFIX.idx."""
    with open(f"{prefix}.bin", "wb") as data, open(f"{prefix}.idx", "wb+") as index:

        def append_sentences(sentences: Sequence[bytes]) -> None:
            data.write(b"".join(sentences))
            index.write(count_tokens(sentences, dtype).tobytes())

        index.seek(_HEADER.size)
        yield append_sentences

        # The index stores all sizes, then all offsets. Sizes are read back to bound memory.
        sizes_end, offset = index.tell(), 0
        for start in range(_HEADER.size, sizes_end, 4 * _INDEX_CHUNK_SIZE):
            index.seek(start)
            sizes = np.frombuffer(index.read(min(4 * _INDEX_CHUNK_SIZE, sizes_end - start)), "<i4")
            lengths = sizes.astype("<i8") * dtype.itemsize
            index.seek(0, 2)
            index.write((offset + np.cumsum(lengths) - lengths).tobytes())
            offset += int(lengths.sum())
        index.seek(0)
        count = (sizes_end - _HEADER.size) // 4
        index.write(_HEADER.pack(_MAGIC, 1, _DTYPE_CODES[dtype], count))


class DatasetReader:
    """Random access to the token bytes of each sentence in PREFIX.bin and PREFIX.idx."""

    def __init__(self, prefix: Path) -> None:
        index, data = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
        check_dataset(index, data)
        index_bytes, self._data = _map_file(index), _map_file(data)
        _, _, dtype_code, count = _HEADER.unpack_from(index_bytes)
        self.sizes = np.frombuffer(index_bytes, "<i4", count, _HEADER.size)
        self._offsets = np.frombuffer(index_bytes, "<i8", count, _HEADER.size + self.sizes.nbytes)
        self._token_bytes = _TOKEN_BYTES[dtype_code]
        self.dtype = np.dtype(f"<u{self._token_bytes}")  # token ids are never negative

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> bytes:
        start = self._offsets.item(index)
        return self._data[start : start + self.sizes.item(index) * self._token_bytes]

    def get_first_tokens(self) -> np.ndarray:
        """Return the first token id of each sentence."""
        tokens = np.frombuffer(self._data, self.dtype, len(self._data) // self._token_bytes)
        return tokens.take(self._offsets // self._token_bytes, mode="clip")


def _map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def check_dataset(index: Path, data: Path) -> None:
    """Raise UserError if the file `index` is corrupt or has offsets outside the file `data`."""
    with index.open("rb") as file:
        header = file.read(_HEADER.size).ljust(_HEADER.size, b"\xff")
    magic, version, dtype_code, count = _HEADER.unpack(header)
    is_complete = index.stat().st_size >= _HEADER.size + 12 * count
    if not (is_complete and (magic, version) == (_MAGIC, 1) and dtype_code in _TOKEN_BYTES):
        raise UserError(f"{index} is truncated, or is not a fairseq index")
    if not (count and data.is_file() and (length := data.stat().st_size)):
        raise UserError(f"{data} is missing, or contains no sentence")
    sizes = np.memmap(index, "<i4", "r", _HEADER.size, count)
    offsets = np.memmap(index, "<i8", "r", _HEADER.size + sizes.nbytes, count)
    for start in range(0, count, _INDEX_CHUNK_SIZE):
        offset, size = (
            values[start : start + _INDEX_CHUNK_SIZE].astype("<i8") for values in (offsets, sizes)
        )
        if ((offset < 0) | (size < 0) | (offset > length - size * _TOKEN_BYTES[dtype_code])).any():
            raise UserError(f"{data} is truncated, or does not match {index.name}")
