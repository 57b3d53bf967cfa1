"""sacreBLEU's BLEU and chrF, as per-sentence statistics that are extracted batch by batch.

numpy is imported only for large inputs: the import takes as long as scoring a short file.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.tokenizers.tokenizer_re import TokenizerRegexp

from ..errors import UserError

if TYPE_CHECKING:
    import numpy as np
    from sacrebleu.metrics.base import Metric, Signature

BATCH_CHARACTERS = 60_000
MIN_VECTORIZED_CHARACTERS = 40_000

Batch = Sequence[Sequence[str]]  # parallel texts: the references, then the systems


class SentenceStatistics:
    """One output's sufficient statistics: a row of `width` 32-bit counts for each sentence."""

    def __init__(self, width: int) -> None:
        self.width, self.values = width, array("i")

    def __len__(self) -> int:
        return len(self.values) // self.width

    def get_row(self, index: int) -> list[int]:
        return self.values[index * self.width : (index + 1) * self.width].tolist()

    def compute_totals(self) -> list[int]:
        return [sum(self.values[column :: self.width]) for column in range(self.width)]

    def select_rows(self, indices: Iterable[int]) -> "SentenceStatistics":
        selected = SentenceStatistics(self.width)
        selected.values.extend(chain.from_iterable(map(self.get_row, indices)))
        return selected


class Scorer(ABC):
    """A sacreBLEU metric whose memory use does not include the n-grams of the whole corpus."""

    metric: "Metric"
    width: int

    def extract_statistics(
        self, references: Sequence[Iterable[str]], systems: Sequence[Iterable[str]]
    ) -> list[SentenceStatistics]:
        """Return each system's statistics. All texts have equal length, and are iterated once."""
        results = [SentenceStatistics(self.width) for _ in systems]
        num_references, vectorize = len(references), False
        for batch, character_count in _iterate_batches([*references, *systems]):
            vectorize = vectorize or character_count >= MIN_VECTORIZED_CHARACTERS
            if vectorize:
                arrays = self._extract_vectorized(batch, num_references).astype("intc")
                for result, rows in zip(results, arrays, strict=True):
                    result.values.frombytes(rows.tobytes())
                continue
            self.metric._ref_cache = self.metric._cache_references(batch[:num_references])
            for result, lines in zip(results, batch[num_references:], strict=True):
                rows = self.metric._extract_corpus_statistics(lines, None)
                result.values.extend(chain.from_iterable(rows))
        self.metric.num_refs = num_references
        return results

    def compute_score(self, totals: list[int] | list[float]) -> float:
        """Return the score for statistics that are summed over sentences."""
        return float(self.metric._compute_score_from_stats(totals).score)

    def score_corpus(self, references: Iterable[str], hypotheses: Iterable[str]) -> float:
        (statistics,) = self.extract_statistics([references], [hypotheses])
        return self.compute_score(statistics.compute_totals())

    def get_signature(self) -> "Signature":
        return self.metric.get_signature()

    @abstractmethod
    def _extract_vectorized(self, batch: Batch, num_references: int) -> "np.ndarray":
        """Return sacreBLEU's statistics, shaped (num_systems, num_sentences, width)."""


class BleuScorer(Scorer):
    def __init__(self, tokenizer: str, smooth_method: str = "exp", lowercase: bool = False) -> None:
        """The arguments are those of `sacrebleu.BLEU`."""
        try:
            self.metric: BLEU = BLEU(
                tokenize=tokenizer, force=True, smooth_method=smooth_method, lowercase=lowercase
            )
        except (RuntimeError, ImportError, KeyError) as error:
            cause = " ".join(str(error).split())
            raise UserError(f"sacreBLEU cannot load the tokenizer {tokenizer}: {cause}") from error
        self.metric.num_refs = 1
        self.tokenizer, self.width = tokenizer, 2 + 2 * self.metric.max_ngram_order

    def _extract_vectorized(self, batch: Batch, num_references: int) -> "np.ndarray":
        import numpy as np

        from .ngrams import count_matches, count_ngrams, encode_words

        texts = encode_words([[self._tokenize_line(line) for line in lines] for lines in batch])
        self._clear_tokenizer_caches()
        max_order, lengths = self.metric.max_ngram_order, texts.lengths[num_references:]
        matches = count_matches(texts, num_references, max_order, merge_references=True)[:, 0]
        # The closest reference length; of two equally close ones, the shorter.
        reference_lengths = np.sort(texts.lengths[:num_references], axis=0)
        closest = abs(lengths[:, None] - reference_lengths).argmin(1)
        closest_lengths = np.take_along_axis(reference_lengths, closest, 0)
        return np.dstack([lengths, closest_lengths, matches, count_ngrams(lengths, max_order)])

    def _tokenize_line(self, line: str) -> list[str]:
        preprocess = self.metric._preprocess_segment
        if self.tokenizer != "13a" or self.metric.lowercase:
            return preprocess(line).split()
        # 13a never looks across a space, and does not change an alphanumeric word.
        words = [word if word.isalnum() else preprocess(word) for word in line.split()]
        return " ".join(words).split()

    def _clear_tokenizer_caches(self) -> None:
        """Each tokenizer class keeps its last 65,536 inputs and outputs in an `lru_cache`."""
        for tokenizer_class in type(self.metric.tokenizer), TokenizerRegexp:
            if hasattr(tokenizer_class.__call__, "cache_clear"):
                tokenizer_class.__call__.cache_clear()


class ChrfScorer(Scorer):
    def __init__(self) -> None:
        self.metric: CHRF = CHRF()
        self.width = 3 * self.metric.char_order

    def _extract_vectorized(self, batch: Batch, num_references: int) -> "np.ndarray":
        import numpy as np

        from .ngrams import count_matches, count_ngrams, encode_characters

        texts = encode_characters([["".join(line.split()) for line in lines] for lines in batch])
        max_order = self.metric.char_order
        matches = count_matches(texts, num_references, max_order, merge_references=False)
        totals = count_ngrams(texts.lengths, max_order)
        reference_totals = np.broadcast_to(totals[:num_references], matches.shape)
        system_totals = totals[num_references:, None] * (reference_totals > 0)
        # (num_systems, num_references, num_sentences, width)
        rows = np.stack([system_totals, reference_totals, matches], -1)
        rows = rows.reshape(*matches.shape[:3], self.width)
        if num_references == 1:
            return rows[:, 0]
        scores = [self.compute_score(row) for row in rows.reshape(-1, self.width).tolist()]
        best_references = np.reshape(scores, rows.shape[:3]).argmax(1)
        return np.take_along_axis(rows, best_references[:, None, :, None], 1)[:, 0]


def _iterate_batches(texts: Sequence[Iterable[str]]) -> Iterator[tuple[Batch, int]]:
    """Yield batches of about BATCH_CHARACTERS characters, each with its character count."""
    rows: list[tuple[str, ...]] = []
    character_count = 0
    for row in zip(*texts, strict=True):
        rows.append(row)
        character_count += sum(map(len, row)) + len(row)
        if character_count >= BATCH_CHARACTERS:
            yield list(zip(*rows, strict=True)), character_count
            rows, character_count = [], 0
    if rows:
        yield list(zip(*rows, strict=True)), character_count
