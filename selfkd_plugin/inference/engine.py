"""The protocols of an inference engine, and the results that it returns. No torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ..text.data_directory import DataDirectory
from ..text.directions import Direction
from .hypotheses import Hypothesis, Score


@dataclass(frozen=True)
class Translation:
    """The result for one source sentence."""

    hypotheses: list[Hypothesis]  # at most `nbest`, best first; or `nbest` independent samples
    source_length: int  # in the engine's tokens
    segment_count: int  # over 1 if the source exceeded `max_source_length` and was cut
    unknown_tokens: list[str]  # the source tokens that were read as <unk>


class Engine(Protocol):
    """Translates detokenised text. Tokenisation is private to the engine."""

    data_dir: DataDirectory  # its languages are the default direction
    directions: list[Direction]  # of a multilingual model; empty for a bilingual one
    selected_directions: list[Direction]  # those that match the options `source` and `target`
    max_source_length: int  # in tokens, without EOS and the language tag

    @property
    def training_length(self) -> int | None:
        """The token count that nearly all training sources fit in, or None if unknown."""

    def count_tokens(self, sentences: Sequence[str]) -> list[int]:
        """Return the token count of each source sentence."""

    def translate(
        self, sentences: Sequence[str], target: str | None = None, with_scores: bool = False
    ) -> list[Translation]:
        """Translate non-empty sentences into `target`, by default the option of that name.

        Raise UserError if the model does not support `target`, even if `sentences` is empty.
        """

    def score(
        self, pairs: Sequence[tuple[str, str]], target: str | None = None
    ) -> list[Score | None]:
        """Return the score of each (source, target) pair, or None if it exceeds the positions."""

    def set_seed(self, seed: int) -> None:
        """Restart sampling: the same calls after the same seed return the same samples."""
