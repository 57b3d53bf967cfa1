"""The Moses tokeniser of a model that was trained on tokenised text."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ..text.chunking import DEFAULT_CHUNK_SIZE
from ..text.data_directory import DataDirectory
from ..text.manifest import MOSES_KEY, Manifest
from .subwords import read_symbol_counts

# A lower-cased corpus keeps a few capitals, in placeholders or in scripts that its tool skipped.
MAX_UPPERCASE_FRACTION = 0.001
MAX_TYPOGRAPHIC_QUOTE_RATIO = 0.05  # to the ASCII quotes, in a corpus that normalised them
_ASCII_QUOTES = str.maketrans("\u2018\u2019\u201a\u201c\u201d\u201e", "'''\"\"\"")
_RESERVED_SYMBOL = re.compile(r"<.+>|__.+__")  # byte pieces and tags


def has_moses_tokenizer(data_dir: DataDirectory) -> bool:
    return bool(data_dir.manifest and data_dir.manifest.settings.get(MOSES_KEY))


def has_raw_references(directory: str | Path) -> bool:
    """Return whether `prepare --vocab-from` tokenised the splits, whose stored text stays raw.

    In any other directory, the stored text is tokenised as the model's training text is.
    """
    manifest = Manifest.read(Path(directory))
    return bool(
        manifest and manifest.settings.get(MOSES_KEY) and not manifest.has_tokenized_references
    )


@dataclass(frozen=True)
class MosesSettings:
    """How a corpus was tokenised."""

    escape: bool  # ' is written as &apos;, as by tokenizer.perl without -no-escape
    split_hyphens: bool  # a-b is written as a @-@ b, as by tokenizer.perl -a
    lowercase: bool
    ascii_quotes: bool  # typographic quotes and apostrophes are written as ' and "

    @classmethod
    def from_symbol_counts(cls, counts: Mapping[str, int]) -> "MosesSettings":
        """Derive the settings from the corpus's dictionary."""
        has_counts = any(counts.values())
        entries = [
            (symbol.removesuffix("@@"), count if has_counts else 1)
            for symbol, count in counts.items()
            if not _RESERVED_SYMBOL.fullmatch(symbol)
        ]

        def count_tokens(predicate: Callable[[str], object]) -> int:
            return sum(count for symbol, count in entries if predicate(symbol))

        uppercase_count = count_tokens(lambda symbol: symbol != symbol.lower())
        entity_count = count_tokens(re.compile("&").search)
        quote_count = count_tokens(re.compile("['\"]").search)
        typographic_count = count_tokens(lambda symbol: symbol != symbol.translate(_ASCII_QUOTES))
        return cls(
            escape=entity_count > quote_count,
            split_hyphens=count_tokens(re.compile("@-@").search) > 0,
            lowercase=uppercase_count < MAX_UPPERCASE_FRACTION * count_tokens(str.islower),
            ascii_quotes=typographic_count
            < MAX_TYPOGRAPHIC_QUOTE_RATIO * max(entity_count, quote_count),
        )


class MosesTokenizer:
    """Converts between raw text in `language` and the tokenised text of `data_dir`."""

    def __init__(self, data_dir: DataDirectory, language: str) -> None:
        import sacremoses

        counts = read_symbol_counts(data_dir.get_dictionary_path(language))
        self.settings = MosesSettings.from_symbol_counts(counts)
        primary_subtag = re.split("[-_]", language.lower())[0]
        self._tokenizer = sacremoses.MosesTokenizer(primary_subtag)
        self._detokenizer = sacremoses.MosesDetokenizer(primary_subtag)
        # `Translator` encodes each line of a chunk twice: to measure it, and to translate it.
        self.tokenize = lru_cache(2 * DEFAULT_CHUNK_SIZE)(self._tokenize)

    def _tokenize(self, line: str) -> str:
        settings = self.settings
        line = line.translate(_ASCII_QUOTES) if settings.ascii_quotes else line
        text = self._tokenizer.tokenize(
            line, settings.split_hyphens, return_str=True, escape=settings.escape
        )
        return text.lower() if settings.lowercase else text

    def detokenize(self, line: str) -> str:
        return self._detokenizer.detokenize(line.split(), unescape=self.settings.escape)
