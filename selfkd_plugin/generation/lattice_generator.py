"""The base of the generators whose search, not a length predictor, decides the output's length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from fairseq.models import BaseFairseqModel
from torch import Tensor

from ..data.collation import Sample
from ..models.decoder import DecoderOutput
from ..modules.layout import PackedLayout
from .hypothesis import Hypotheses, Hypothesis
from .nat_generator import NATGenerator
from .nat_options import NAT_OPTIONS


class Candidate(NamedTuple):
    tokens: list[int]  # ending with EOS
    log_probs: list[float]  # one for each token

    def truncate(self, max_length: int) -> "Candidate":
        """Keep the EOS, and at most `max_length` - 1 tokens before it."""
        end = min(max_length, len(self.tokens)) - 1
        return Candidate(
            [*self.tokens[:end], self.tokens[-1]], [*self.log_probs[:end], self.log_probs[-1]]
        )


@dataclass
class LatticeGenerator(NATGenerator):
    """Returns at most `num_candidates` distinct hypotheses for each sentence."""

    supported_options = NAT_OPTIONS - {"min_len"}

    def search_lattice(
        self,
        model: BaseFairseqModel,
        output: DecoderOutput,
        layout: PackedLayout,
        max_lengths: list[int],
    ) -> list[list[Candidate]]:
        """Return at least one candidate for each sentence, the best first."""
        raise NotImplementedError

    def generate(
        self, models: Sequence[BaseFairseqModel], sample: Sample, **kwargs: object
    ) -> Hypotheses:
        hypotheses = super().generate(models, sample, **kwargs)
        return hypotheses if self.num_candidates == 1 else list(map(_drop_duplicates, hypotheses))

    def compute_rescoring_normalizer(self, lengths: Tensor) -> Tensor:
        """Divide by the length, as the teacher's search does. GNMT's penalty picks short ones."""
        return lengths

    def generate_candidates(
        self, model: BaseFairseqModel, src_tokens: Tensor
    ) -> tuple[Tensor, Tensor, PackedLayout]:
        source = model.encode(src_tokens)
        layout, max_positions = model.build_decoder_layout(source), model.decoder.max_positions()
        limits = (layout.lengths[:, None] + 1).clamp_max(max_positions)
        limits = self.search.clamp_lengths(limits, source.layout.lengths, max_positions)
        max_lengths = limits[:, 0].tolist()
        results = self.search_lattice(
            model, model.decode_in_parallel(source, layout), layout, max_lengths
        )
        # The teacher needs equally many candidates for each sentence, so the last one is repeated.
        candidates = [
            result[min(rank, len(result) - 1)].truncate(max_length)
            for result, max_length in zip(results, max_lengths, strict=True)
            for rank in range(self.num_candidates)
        ]
        tokens = src_tokens.new_tensor([token for c in candidates for token in c.tokens])
        log_probs = torch.tensor([value for c in candidates for value in c.log_probs])
        lengths = src_tokens.new_tensor([len(c.tokens) for c in candidates])
        return tokens, log_probs.to(tokens.device), PackedLayout.from_lengths(lengths)


def _drop_duplicates(hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    distinct: dict[tuple[int, ...], Hypothesis] = {}
    for hypothesis in hypotheses:
        distinct.setdefault(tuple(hypothesis["tokens"].tolist()), hypothesis)
    return list(distinct.values())
