"""The base class of the engines whose tokens are the subwords of a data directory."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence, Sized
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from ..io.typed_json import check_fields
from ..text.data_directory import DataDirectory
from ..text.directions import Direction, format_language_tag
from ..text.manifest import MANIFEST_FILE
from ..text.sentence_splitting import join_sentences
from ..text.subwords import SubwordModel
from ..text.subwords.length_limit import split_pieces
from .batching import iter_length_batches
from .engine import Translation
from .hypotheses import Hypothesis, Score, combine_hypotheses
from .moses import MosesTokenizer, has_moses_tokenizer
from .options import DEFAULT_SEED, EngineOptions
from .subwords import load_subwords, read_symbol_counts

MAX_LEN_A, MAX_LEN_B = 3, 20  # as fairseq's --max-len-a and --max-len-b
TRAINING_LENGTH_KEY = "training_length"  # in the manifest of a directory without training data
NAN_SCORE_MESSAGE = "the model's scores are not finite: its weights may hold NaN"


Pieces = Sequence[str]


class SearchResult(NamedTuple):
    pieces: list[str]  # without EOS and the other special tokens
    score: Score | None  # None if the search's own score is not the model's


class SubwordEngine(ABC):
    """Implements `Engine` over a subclass's `search_pieces` and `compute_log_probs`."""

    # In subwords, without EOS and the tags.
    max_source_length: int
    max_target_length: int

    def __init__(
        self, data: str | Path, directions: Sequence[Sequence[str]], options: EngineOptions
    ) -> None:
        """`directions` are those of a multilingual model, and empty for a bilingual one."""
        self.options = options
        source, target = options.source, options.target
        self.directions: list[Direction] = [(src, tgt) for src, tgt in directions]
        self.default_target = target
        self.selected_directions = [
            (src, tgt)
            for src, tgt in self.directions
            if source in (None, src) and target in (None, tgt)
        ]
        if self.directions:
            if target:
                self._get_target_language(target)
            # A zero-shot direction selects none.
            source, target = (self.selected_directions or self.directions)[0]
        self.data_dir = DataDirectory.open(data, source, target, options.subword_model)
        self._subword_models: dict[str, SubwordModel] = {}
        if options.subword_model:
            self.load_subwords()  # so that every command rejects a mismatched model
        self.corpus_tags = [self.data_dir.get_tag_symbol(options.tag)] if options.tag else []
        self.uses_moses = (
            has_moses_tokenizer(self.data_dir) if options.moses is None else options.moses
        )
        self._tokenizers: dict[str, MosesTokenizer] = {}
        self._rng = random.Random(DEFAULT_SEED if options.seed is None else options.seed)

    @abstractmethod
    def search_pieces(self, sources: Sequence[Pieces]) -> list[list[SearchResult]]:
        """Return the `nbest` hypotheses of each source, best first, or one sample.

        Each source starts with `get_source_prefix()`.
        """

    @abstractmethod
    def compute_log_probs(self, pairs: Sequence[tuple[Pieces, Pieces]]) -> list[float]:
        """Return the log-probability of each pair's target and EOS, given its source."""

    def translate_pieces(self, sources: Sequence[Pieces]) -> list[list[str]]:
        return [results[0].pieces for results in self.search_pieces(sources)]

    def set_seed(self, seed: int) -> None:
        self._rng.seed(seed)

    def draw_seed(self) -> int:
        """Return the seed for the next call of the sampler."""
        return self._rng.getrandbits(31)

    def load_subwords(self, side: str = "source") -> SubwordModel:
        """Return the cached subword model for encoding `side`, "source" or "target"."""
        if side not in self._subword_models:
            self._subword_models[side] = load_subwords(self.data_dir, getattr(self.data_dir, side))
        return self._subword_models[side]

    @cached_property
    def training_length(self) -> int | None:
        data_dir = self.data_dir
        settings = data_dir.manifest.settings if data_dir.manifest else {}
        if TRAINING_LENGTH_KEY in settings:
            check_fields(data_dir.path / MANIFEST_FILE, settings, {TRAINING_LENGTH_KEY: int})
            return settings[TRAINING_LENGTH_KEY]
        if "export" in settings:
            return None
        from .datasets import measure_training_length  # imports fairseq

        directions = self.selected_directions or self.directions
        return measure_training_length(
            data_dir.path, directions or [(data_dir.source, data_dir.target)]
        )

    def _get_target_language(self, target: str | None) -> str:
        supported = sorted({tgt for _, tgt in self.directions}) or [self.data_dir.target]
        target = target or self.default_target or (supported[0] if len(supported) == 1 else None)
        if target not in supported:
            cause = f"the model does not translate into {target}" if target else "--to is missing"
            raise UserError(f"{cause}; its target languages are {', '.join(supported)}")
        return target

    def get_source_prefix(self, target: str | None = None) -> list[str]:
        """Return the tokens that precede each source: the tags of `target` and of the corpus."""
        target = self._get_target_language(target)
        language_tags = [format_language_tag(target)] if self.directions else []
        return [*language_tags, *self.corpus_tags]

    def get_max_output_length(self, source: Sized) -> int:
        return min(self.max_target_length, MAX_LEN_A * (len(source) + 1) + MAX_LEN_B)

    def iter_batches(self, lengths: list[int], max_tokens: int) -> Iterator[list[int]]:
        """Yield batches of indices into `lengths`, in order of decreasing length."""
        return iter_length_batches(lengths, max_tokens, self.options.batch_size)

    def encode_text(
        self, sentences: Sequence[str], side: str = "source", language: str | None = None
    ) -> list[list[str]]:
        """Return the subwords of raw `sentences`. `language` defaults to that of `side`."""
        if self.uses_moses:
            tokenizer = self._load_tokenizer(language or getattr(self.data_dir, side))
            sentences = list(map(tokenizer.tokenize, sentences))
        return self.load_subwords(side).encode(sentences)

    def _decode_text(self, pieces: Pieces, language: str) -> str:
        text = self.load_subwords().decode(pieces)
        return self._load_tokenizer(language).detokenize(text) if self.uses_moses else text

    def _load_tokenizer(self, language: str) -> MosesTokenizer:
        if language not in self._tokenizers:
            self._tokenizers[language] = MosesTokenizer(self.data_dir, language)
        return self._tokenizers[language]

    def count_tokens(self, sentences: Sequence[str]) -> list[int]:
        return [len(pieces) for pieces in self.encode_text(sentences)]

    def translate(
        self, sentences: Sequence[str], target: str | None = None, with_scores: bool = False
    ) -> list[Translation]:
        target, options = self._get_target_language(target), self.options
        prefix, encoded = self.get_source_prefix(target), self.encode_text(sentences)
        segmented = [self._split_into_segments(pieces) for pieces in encoded]
        sources = [[*prefix, *segment] for segments in segmented for segment in segments]
        outputs = (
            [self._build_hypothesis(source, result, target) for result in results]
            for source, results in zip(sources, self._search(sources, with_scores), strict=True)
        )
        return [
            Translation(
                hypotheses=combine_hypotheses(
                    [next(outputs) for _ in segments],
                    join_sentences,
                    options.nbest,
                    options.sampling,
                ),
                source_length=len(pieces),
                segment_count=len(segments),
                unknown_tokens=[piece for piece in pieces if piece not in self._source_symbols],
            )
            for pieces, segments in zip(encoded, segmented, strict=True)
        ]

    def _search(self, sources: Sequence[Pieces], with_scores: bool) -> list[list[SearchResult]]:
        nbest, is_sampling = self.options.nbest, self.options.sampling
        if is_sampling:
            samples = iter(self.search_pieces([source for source in sources for _ in range(nbest)]))
            outputs = [[next(samples)[0] for _ in range(nbest)] for _ in sources]
        else:
            outputs = self.search_pieces(sources)
        is_ranked = nbest > 1 and not is_sampling
        if not (with_scores or is_ranked) or all(results[0].score for results in outputs):
            return outputs
        pairs = [
            (source, result.pieces)
            for source, results in zip(sources, outputs, strict=True)
            for result in results
        ]
        scores = iter(self._score_pieces(pairs))
        rescored = [[(result.pieces, next(scores)) for result in results] for results in outputs]
        if is_ranked:
            rescored = [sorted(results, key=lambda pair: -pair[1].value) for results in rescored]
        return [[SearchResult(*pair) for pair in results] for results in rescored]

    def score(
        self, pairs: Sequence[tuple[str, str]], target: str | None = None
    ) -> list[Score | None]:
        target = self._get_target_language(target)
        prefix = self.get_source_prefix(target)
        sources = self.encode_text([pair[0] for pair in pairs])
        targets = self.encode_text([pair[1] for pair in pairs], "target", target)
        scorable = {
            index: ([*prefix, *source], pieces)
            for index, (source, pieces) in enumerate(zip(sources, targets, strict=True))
            if len(source) <= self.max_source_length and len(pieces) <= self.max_target_length
        }
        scores = dict(zip(scorable, self._score_pieces(list(scorable.values())), strict=True))
        return [scores.get(index) for index in range(len(pairs))]

    def _score_pieces(self, pairs: Sequence[tuple[Pieces, Pieces]]) -> list[Score]:
        log_probs = self.compute_log_probs(pairs)
        if any(map(math.isnan, log_probs)):
            raise UserError(NAN_SCORE_MESSAGE)
        return [
            Score.from_log_prob(log_prob, len(pieces) + 1, self.options.lenpen)
            for (_, pieces), log_prob in zip(pairs, log_probs, strict=True)
        ]

    @cached_property
    def _source_symbols(self) -> Collection[str]:
        return read_symbol_counts(self.data_dir.get_dictionary_path(self.data_dir.source)).keys()

    def _split_into_segments(self, pieces: list[str]) -> list[list[str]]:
        """Cut `pieces` into segments of at most `max_source_length` subwords."""
        if len(pieces) <= self.max_source_length:
            return [pieces] if pieces else []
        # Half of the target positions, so that a translation longer than its source fits too.
        max_length = max(1, min(self.max_source_length, self.max_target_length // 2))
        return split_pieces(pieces, self.load_subwords().get_word_starts(pieces), max_length)

    def _build_hypothesis(self, source: Pieces, result: SearchResult, language: str) -> Hypothesis:
        length = len(result.pieces)
        truncated_length = length if length >= self.get_max_output_length(source) else None
        return Hypothesis(
            self._decode_text(result.pieces, language), truncated_length, result.score
        )
