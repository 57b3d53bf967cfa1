"""A subword model with its dictionaries: learning one, and encoding text with it."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .chunking import iter_chunks
from .dictionary import read_symbols, write_dictionary
from .indexed_dataset import Binarizer, WordBinarizer
from .subwords import SUBWORD_BACKENDS, LearnedSubwordModel
from .tags import list_spare_symbols

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Vocabulary:
    """What binarising a split needs."""

    binarizers: Mapping[str, Binarizer]
    """By language."""
    size: int
    spare_symbols: list[str]
    """The symbols of the source dictionary that can serve as tags."""
    tags: Mapping[str, str] = field(default_factory=dict)
    """The symbol of each tag name."""
    tokenizers: Mapping[str, Callable[[str], str]] = field(default_factory=dict)
    """By language; empty unless raw text is tokenised before the subword model is applied."""
    detokenizers: Mapping[str, Callable[[str], str]] = field(default_factory=dict)
    """The inverse of each of `tokenizers`."""


def learn_vocabulary(
    directory: Path,
    languages: Sequence[str],
    word_counts: Mapping[str, int],
    subword: str,
    vocab_size: int,
) -> Vocabulary:
    """Write the subword model and the joint dictionary of each of `languages`."""
    logger.info("learning %s subwords from %d distinct words", subword, len(word_counts))
    backend = SUBWORD_BACKENDS[subword]
    subwords = backend.learn(word_counts, vocab_size, directory / backend.model_file)
    vocabulary = write_vocabulary(directory, languages, word_counts, subwords)
    if (size := vocabulary.size) < vocab_size:
        logger.info(
            "the corpus yields %d vocabulary entries, below --vocab-size %d", size, vocab_size
        )
    else:
        logger.info("the joint vocabulary has %d entries", size)
    return vocabulary


def write_vocabulary(
    directory: Path,
    languages: Sequence[str],
    word_counts: Mapping[str, int],
    subwords: LearnedSubwordModel,
) -> Vocabulary:
    """Write the joint dictionary of the symbols of `subwords`, for each of `languages`."""
    counts: Counter[str] = Counter()
    for batch in iter_chunks(word_counts):
        for word, pieces in zip(batch, subwords.encode(batch), strict=True):
            for piece in pieces:
                counts[piece] += word_counts[word]
    # fairseq's adaptive softmax expects the most frequent first.
    symbols = sorted(subwords.symbols, key=lambda symbol: (-counts[symbol], symbol))
    for language in languages:
        size = write_dictionary(directory / f"dict.{language}.txt", symbols, counts)
    binarizer = WordBinarizer(subwords, read_symbols(directory / f"dict.{languages[0]}.txt"))
    spare_symbols = list_spare_symbols(symbols, has_byte_fallback=True)
    return Vocabulary(dict.fromkeys(languages, binarizer), size, spare_symbols)
