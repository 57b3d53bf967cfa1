"""Translating lines of raw text with any engine."""

import logging
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from typing_extensions import Unpack

from ..errors import UserError
from ..text.reading import normalize_line
from ..text.sentence_splitting import is_blank, join_sentences, split_into_sentences
from .engine import Engine, Translation
from .hypotheses import Hypothesis, Score, combine_hypotheses
from .loading import load_engine
from .options import CheckpointPaths, EngineKeywords, EngineOptions

logger = logging.getLogger(__name__)

_DEFAULT_TRAINING_LENGTH = 32  # tokens
_LINE_BREAK = re.compile(r"\r\n?|\n")


@dataclass(frozen=True)
class ScoredText:
    """A translation, or a given target, and the model's score of it."""

    text: str
    score: float  # log_prob / length ** lenpen; the mean of that over a text's sentences
    log_prob: float  # the sum of the natural log-probabilities of the subwords and EOS
    length: int  # the subword count, with EOS

    @classmethod
    def from_score(cls, text: str, score: Score | None) -> "ScoredText":
        """A missing `score` gives NaN."""
        score = score or Score(math.nan, math.nan, 0)
        return cls(text, score.value, score.log_prob, score.length)


class Translator:
    """Translates with an export, or with a data directory and one or more checkpoints."""

    def __init__(
        self,
        data: str | Path,
        path: CheckpointPaths | None = None,
        *,
        split_sentences: bool = False,
        **options: Unpack[EngineKeywords],
    ) -> None:
        """`options` are the flags of `selfkd translate`, such as `beam=4` or `ema=True`."""
        engine_options = EngineOptions.from_keywords(options)
        engine = load_engine(Path(data), path, engine_options)
        self._set_engine(engine, engine_options, split_sentences)

    @classmethod
    def from_engine(
        cls, engine: Engine, options: EngineOptions, split_sentences: bool = False
    ) -> "Translator":
        """Wrap an engine that was constructed with `options`."""
        translator = cls.__new__(cls)
        translator._set_engine(engine, options, split_sentences)
        return translator

    def _set_engine(self, engine: Engine, options: EngineOptions, split_sentences: bool) -> None:
        engine.count_tokens([])  # loads the tokeniser, so that a missing one is rejected now
        self.engine, self.options, self.split_sentences = engine, options, split_sentences

    def translate(
        self,
        lines: Iterable[str],
        first_line: int = 1,
        *,
        to: str | None = None,
        source: str | None = None,
    ) -> list[str]:
        """Return the translation of each of `lines`. Warnings number them from `first_line`.

        A string with line breaks is translated line by line, and keeps its breaks.
        `to` and `source` override a multilingual model's target and source languages. The source
        language only selects the rules of sentence splitting.
        """
        outputs = self.translate_hypotheses(lines, first_line, to, source)
        return [hypotheses[0].text for hypotheses in outputs]

    def translate_nbest(
        self,
        lines: Iterable[str],
        first_line: int = 1,
        *,
        to: str | None = None,
        source: str | None = None,
    ) -> list[list[ScoredText]]:
        """As `translate`, but return up to `nbest` scored hypotheses for each line, best first.

        With `sampling` they are independent samples, and are not sorted.
        """
        outputs = self.translate_hypotheses(lines, first_line, to, source, with_scores=True)
        return [
            [ScoredText.from_score(hypothesis.text, hypothesis.score) for hypothesis in hypotheses]
            for hypotheses in outputs
        ]

    def rescore(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        first_line: int = 1,
        *,
        to: str | None = None,
    ) -> list[ScoredText]:
        """Return the score of each of `targets` as the translation of its source.

        A pair is scored whole. One that exceeds the model's positions gets NaN, with a warning.
        """
        sources, targets = _list_texts(sources, "sources"), _list_texts(targets, "targets")
        if len(sources) != len(targets):
            raise UserError(f"`sources` has {len(sources)} lines but `targets` has {len(targets)}")
        pairs = list(zip(map(_normalize_text, sources), map(_normalize_text, targets), strict=True))
        scores = self.engine.score(pairs, to)
        for line_number, score in enumerate(scores, first_line):
            if score is None:
                logger.warning("line %d exceeds the model's positions: no score", line_number)
        return list(map(ScoredText.from_score, targets, scores))

    def translate_hypotheses(
        self,
        texts: Iterable[str],
        first_line: int = 1,
        target: str | None = None,
        source: str | None = None,
        with_scores: bool = False,
    ) -> list[list[Hypothesis]]:
        """Return each text's hypotheses, combined over its lines and sentences."""
        texts, language = _list_texts(texts, "lines"), source or self.engine.data_dir.source
        lines = [
            (index, _normalize_text(line))
            for index, text in enumerate(texts)
            for line in _LINE_BREAK.split(text)
        ]
        lengths = self.engine.count_tokens([line for _, line in lines])
        sentence_counts: list[list[int]] = [[] for _ in texts]  # of each line of each text
        line_numbers, sentences = [], []
        for (index, line), length in zip(lines, lengths, strict=True):
            line_sentences = self._split_line(line, length, language)
            sentence_counts[index].append(len(line_sentences))
            line_numbers += [first_line + index] * len(line_sentences)
            sentences += line_sentences
        translations = self.engine.translate(sentences, target, with_scores)

        _warn_about_unknown_tokens(translations, line_numbers)
        for line_number, translation in zip(line_numbers, translations, strict=True):
            self._warn_about_length(translation, line_number)
        outputs = (translation.hypotheses for translation in translations)
        return [
            combine_hypotheses(
                list(islice(outputs, sum(counts))),
                partial(_join_lines, counts, _LINE_BREAK.findall(text)),
                self.options.nbest,
                self.options.sampling,
            )
            for text, counts in zip(texts, sentence_counts, strict=True)
        ]

    def _split_line(self, line: str, length: int, language: str) -> list[str]:
        """Return the sentences of `line`, which has `length` tokens, or `[line]` if it is short."""
        if not length:
            return []
        # If the training length is unknown, every line is split, which loses no text.
        max_length = self.engine.training_length
        if not (self.split_sentences or max_length is None or length > max_length):
            return [line]
        max_length = max_length or _DEFAULT_TRAINING_LENGTH
        candidates, sentences = split_into_sentences(line, language), []
        for sentence, count in zip(candidates, self.engine.count_tokens(candidates), strict=True):
            if count > max_length:  # such as a quotation of several sentences
                sentences += split_into_sentences(sentence, language, True)
            else:
                sentences.append(sentence)
        return sentences

    def _warn_about_length(self, translation: Translation, line_number: int) -> None:
        if translation.segment_count > 1:
            logger.warning(
                "line %d has a sentence of %d subwords, over the model's %d: "
                "translated in %d segments",
                line_number,
                translation.source_length,
                self.engine.max_source_length,
                translation.segment_count,
            )
        if (length := translation.hypotheses[0].truncated_length) is not None:
            logger.warning("line %d: its translation was cut at %d subwords", line_number, length)


def _list_texts(texts: Iterable[str], name: str) -> list[str]:
    if isinstance(texts, str):
        raise TypeError(f"`{name}` must be a list of lines, not one string")
    return list(texts)


def _normalize_text(text: str) -> str:
    line = normalize_line(text)
    return "" if is_blank(line) else line


def _join_lines(sentence_counts: list[int], line_breaks: list[str], sentences: list[str]) -> str:
    """Join `sentences` into lines of `sentence_counts` sentences, separated by `line_breaks`."""
    remaining = iter(sentences)
    return "".join(
        join_sentences(islice(remaining, count)) + line_break
        for count, line_break in zip(sentence_counts, [*line_breaks, ""], strict=True)
    )


def _warn_about_unknown_tokens(
    translations: Sequence[Translation], line_numbers: Sequence[int]
) -> None:
    occurrences = [
        (line_number, token)
        for line_number, translation in zip(line_numbers, translations, strict=True)
        for token in translation.unknown_tokens
    ]
    if occurrences:
        logger.warning(
            "%d of %d input subwords are not in the dictionary and were read as <unk>; "
            "the first is in line %d: %r",
            len(occurrences),
            sum(translation.source_length for translation in translations),
            *occurrences[0],
        )
