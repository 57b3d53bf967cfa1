"""Binarising a split of a data directory."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..errors import UserError
from .corpus import Corpus, CorpusSplit, sample_mask
from .data_directory import DataDirectory
from .indexed_dataset import count_tokens, open_dataset_writer
from .pair_filter import PairFilter
from .reading import write_lines
from .selection import get_removed_filename, write_removed_pairs
from .vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_DEFAULT_MAX_POSITIONS = 1024


def write_split(
    path: Path,
    corpus_split: CorpusSplit,
    pair_counts: Sequence[int],
    vocabulary: Vocabulary,
    pair_filter: PairFilter | None = None,
    seed: int = 0,
) -> dict[str, int]:
    """Binarise both sides of `corpus_split` into the directory `path`.

    `pair_counts` are the sizes of its corpora, and `seed` is that of their fractional weights.
    Returns the numbers of pairs read, kept, dropped for each reason and, with weights, written.
    """
    data_dir = DataDirectory(path, *corpus_split.pair)
    source_prefix, target_prefix = (
        data_dir.get_dataset_prefix(corpus_split.split, language) for language in corpus_split.pair
    )
    source_dtype, target_dtype = (vocabulary.binarizers[lang].dtype for lang in corpus_split.pair)
    encoder = _SplitEncoder(corpus_split, vocabulary, pair_filter, seed)
    with (
        open_dataset_writer(source_prefix, source_dtype) as append_source,
        open_dataset_writer(target_prefix, target_dtype) as append_target,
    ):
        for corpus, pair_count in zip(corpus_split.corpora, pair_counts, strict=True):
            for sources, targets in encoder.encode_corpus(corpus, pair_count):
                append_source(sources)
                append_target(targets)

    _log_counts(corpus_split, encoder.counts, pair_filter)
    if encoder.max_length >= _DEFAULT_MAX_POSITIONS:
        logger.warning(
            "%s has a line of %d subwords, over fairseq's default of %d positions; raise "
            "--max-source-positions and --max-target-positions, or pass "
            "--skip-invalid-size-inputs-valid-test to fairseq",
            corpus_split.name,
            encoder.max_length,
            _DEFAULT_MAX_POSITIONS,
        )
    write_removed_pairs(path, corpus_split)
    if corpus_split.split != "train":
        for side, language in enumerate(corpus_split.pair):
            detokenize = vocabulary.detokenizers.get(language)  # the references are raw text
            lines = (
                detokenize(pair[side]) if detokenize and corpus.is_decoded else pair[side]
                for corpus in corpus_split.corpora
                for pair in corpus.iter_pairs()
            )
            write_lines(path / f"reference.{corpus_split.name}.{language}", lines)
    return dict(encoder.counts)


class _SplitEncoder:
    """Encodes, filters, tags and repeats the pairs of a split, and counts them."""

    def __init__(
        self,
        corpus_split: CorpusSplit,
        vocabulary: Vocabulary,
        pair_filter: PairFilter | None,
        seed: int,
    ) -> None:
        self._name, self._tags = corpus_split.name, vocabulary.tags
        self._binarizers = [vocabulary.binarizers[language] for language in corpus_split.pair]
        self._tokenizers = [vocabulary.tokenizers.get(language) for language in corpus_split.pair]
        self._pair_filter, self._seed = pair_filter, seed
        self._has_weights = any(corpus.weight != 1 for corpus in corpus_split.corpora)
        removed_counts = corpus_split.removed_counts
        self.counts = Counter({"read": sum(removed_counts.values()), **removed_counts})
        self.max_length = 0

    def encode_corpus(
        self, corpus: Corpus, pair_count: int
    ) -> Iterator[tuple[list[bytes], list[bytes]]]:
        """Yield the encoded sources and targets of each batch."""
        whole_copies, fraction = divmod(corpus.weight, 1)
        extra_copy_mask = sample_mask(pair_count if fraction else 0, fraction, self._seed)
        tag = self._binarizers[0].encode_symbol(self._tags[corpus.tag]) if corpus.tag else b""
        start = 0
        for batch in corpus.iter_batches(f"encoding {self._name}", pair_count):
            copy_counts = np.full(len(batch), int(whole_copies))
            if fraction:
                copy_counts += extra_copy_mask[start : start + len(batch)]
            start += len(batch)
            self.counts["read"] += len(batch)
            if corpus.weight < 1:
                self.counts["unsampled"] += int((copy_counts == 0).sum())
                batch = [batch[index] for index in np.flatnonzero(copy_counts)]
                copy_counts = copy_counts[copy_counts > 0]
            if batch:
                yield self._encode_batch(batch, copy_counts, tag, corpus.is_decoded)

    def _encode_batch(
        self, batch: list[tuple[str, str]], copy_counts: np.ndarray, tag: bytes, is_decoded: bool
    ) -> tuple[list[bytes], list[bytes]]:
        sources, targets = encoded = [
            binarizer.encode([*map(tokenize, lines)] if tokenize and not is_decoded else lines)
            for binarizer, tokenize, lines in zip(
                self._binarizers, self._tokenizers, zip(*batch, strict=True), strict=True
            )
        ]
        lengths = np.stack(
            [
                count_tokens(sentences, binarizer.dtype) - 1
                for binarizer, sentences in zip(self._binarizers, encoded, strict=True)
            ]
        )
        keep_mask = np.ones(len(batch), dtype=bool)
        drop_masks = self._pair_filter.get_drop_masks(batch, lengths) if self._pair_filter else {}
        for reason, drop_mask in drop_masks.items():
            self.counts[reason] += int(drop_mask.sum())
            keep_mask &= ~drop_mask
        self.counts["kept"] += int(keep_mask.sum())
        lengths[0] += bool(tag)
        self.max_length = max(self.max_length, int(lengths[:, keep_mask].max(initial=0)))
        indices = np.repeat(np.arange(len(batch)), copy_counts * keep_mask).tolist()
        if self._has_weights:
            self.counts["written"] += len(indices)
        return [tag + sources[index] for index in indices], [targets[index] for index in indices]


def _log_counts(
    corpus_split: CorpusSplit, counts: Counter[str], pair_filter: PairFilter | None
) -> None:
    """Log `counts`. Raises UserError if no pair was kept."""
    summary = f"{corpus_split.name}: kept {counts['kept']} of {counts['read']} pairs"
    if pair_filter:
        summary += f"; dropped {pair_filter.format_drop_counts(counts)}"
    if "written" in counts:
        summary += f"; with --weight, wrote {counts['written']}"
    if not counts["kept"]:
        raise UserError(f"no pairs remain in {corpus_split.description} ({summary})")
    if corpus_split.iter_removed:
        summary += f"; {get_removed_filename(corpus_split)} lists those that --clean removed"
    logger.info("%s", summary)
