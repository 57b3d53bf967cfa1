"""Replacements for the parts of fairseq's search that have no effect or crash."""

import math

import torch
from fairseq.search import Sampling
from torch import Tensor, nn

_MIN_LOG_PROBABILITY = -60.0  # exp() underflows to 0 in fp32 near -100


class NGramBlocker(nn.Module):
    """Without its CUDA extension, fairseq's compares n-grams with padding and blocks nothing."""

    def __init__(self, ngram_size: int) -> None:
        super().__init__()
        self.ngram_size = ngram_size

    def forward(self, tokens: Tensor, lprobs: Tensor, bsz: int, beam: int, step: int) -> Tensor:
        """tokens: (hypotheses, max length), a start token first. lprobs: (hypotheses, vocab)."""
        if step < self.ngram_size:
            return lprobs
        ngrams = tokens[:, 1 : step + 1].unfold(1, self.ngram_size, 1)  # (hypotheses, count, n)
        rows, starts = (ngrams[:, :, :-1] == ngrams[:, -1:, 1:]).all(-1).nonzero(as_tuple=True)
        blocked = lprobs.clone()
        blocked[rows, ngrams[rows, starts, -1]] = -math.inf
        # A token that --prefix-size forces is the only finite one, and stays.
        return torch.where(blocked.isfinite().any(-1, keepdim=True), blocked, lprobs)


class StableSampling(Sampling):
    """fairseq's fails when all allowed tokens underflow, as a forced EOS can."""

    def step(self, step: int, lprobs: Tensor, *args: object) -> tuple[Tensor, Tensor, Tensor]:
        maxima = lprobs.amax(-1)  # (sentences, beam)
        shift = torch.where(maxima < _MIN_LOG_PROBABILITY, maxima, 0.0)
        scores, token_ids, beam_ids = super().step(step, lprobs - shift[..., None], *args)
        return scores + shift.gather(1, beam_ids), token_ids, beam_ids
