"""The output format of a generator, as fairseq's commands read it."""

from collections.abc import Sequence
from typing import Protocol, TypedDict

import torch
from fairseq.models import BaseFairseqModel
from torch import Tensor

from ..data.collation import Sample
from ..errors import UserError

_EMPTY_TENSOR = torch.empty(0)


class Hypothesis(TypedDict):
    tokens: Tensor  # (length,), ending with EOS
    score: Tensor  # scalar
    positional_scores: Tensor  # (length,), the log-probability of each token
    attention: Tensor  # (source length, length), or empty
    alignment: Tensor | list[object]


Hypotheses = list[list[Hypothesis]]  # for each sentence, in descending order of score


class Generator(Protocol):
    """What FairseqTask.inference_step and fairseq's commands require of a generator."""

    @property
    def eos(self) -> int: ...

    def generate(
        self, models: Sequence[BaseFairseqModel], sample: Sample, **kwargs: object
    ) -> Hypotheses: ...


def build_hypothesis(score: float, tokens: Tensor, positional_scores: Tensor) -> Hypothesis:
    """Return a hypothesis without attention or alignment."""
    return {
        "tokens": tokens,
        "score": torch.tensor(score),
        "positional_scores": positional_scores,
        "attention": _EMPTY_TENSOR,
        "alignment": _EMPTY_TENSOR,
    }


def get_attention(hypothesis: Hypothesis, flag: str) -> Tensor:
    """Return the cross-attention that `flag` needs: (source length, target length)."""
    if hypothesis["attention"].numel() == 0:
        raise UserError(f"{flag} requires a model that returns its cross-attention")
    return hypothesis["attention"]
