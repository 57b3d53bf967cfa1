"""Batches with no padding inside sentences and few distinct shapes, as CUDA graphs require."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..ops.varlen_attention import varlen_attention
from .dropout import Dropout
from .layout import DenseLayout, SequenceLayout


class VarlenLayout(DenseLayout):
    """A SequenceLayout of concatenated sentences. Heads are (1, num_tokens, heads, head_dim)."""

    first_tokens: np.ndarray | None = None

    def __init__(
        self,
        cu_seqlens: Tensor,
        positions: Tensor,
        valid_token_mask: Tensor,
        max_seqlen: int,
        max_positions: int,
    ) -> None:
        """`max_seqlen` bounds both source and target lengths; `max_positions` is the stack's."""
        super().__init__(1, min(max_seqlen, max_positions))
        self.cu_seqlens = cu_seqlens
        self.positions = positions
        self.valid_token_mask = valid_token_mask
        self.max_seqlen = max_seqlen

    @property
    def lengths(self) -> Tensor:
        return self.cu_seqlens.diff()

    @property
    def key_padding_bias(self) -> Tensor:
        """The sentence offsets, which replace a bias in this layout."""
        return self.cu_seqlens

    def unpack(self, x: Tensor) -> Tensor:
        return x[None]

    def split_heads(self, x: Tensor, num_parts: int, num_heads: int) -> tuple[Tensor, ...]:
        x = x.view(1, x.size(0), num_parts, num_heads, -1)
        return (x.squeeze(2),) if num_parts == 1 else x.unbind(2)

    def merge_heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.size(1), -1)

    def compute_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        causal: bool,
        dropout: Dropout,
        need_scores: bool,
    ) -> tuple[Tensor, None]:
        """`bias` is the keys' `cu_seqlens`, or None for the queries'. No scores are returned."""
        offsets = self.cu_seqlens, self.cu_seqlens if bias is None else bias
        return varlen_attention(q, k, v, *offsets, self.max_seqlen, dropout.rate, causal), None


class ModelInputs(NamedTuple):
    """A batch on the device. The token tensors are (batch, seq_len)."""

    src_tokens: Tensor
    prev_output_tokens: Tensor
    target: Tensor
    source_layout: SequenceLayout
    target_layout: SequenceLayout


@dataclass(frozen=True)
class StaticBatchShape:
    source_tokens: int
    target_tokens: int
    num_sentences: int
    max_seqlen: int

    def unpack_inputs(
        self, buffer: Tensor, padding_idx: int, max_positions: tuple[int, int]
    ) -> ModelInputs:
        """Return views of the `buffer` that `pack_static_batch` wrote.

        `max_positions` has the encoder's and the decoder's limit.
        """
        sizes = [self.source_tokens] * 2 + [self.target_tokens] * 3 + [self.num_sentences + 1] * 2
        source, source_positions, previous, target, target_positions, *offsets = buffer.split(sizes)
        sides = offsets, (source_positions, target_positions), (source, target), max_positions
        layouts = (
            VarlenLayout(cu_seqlens.int(), positions, tokens != padding_idx, self.max_seqlen, limit)
            for cu_seqlens, positions, tokens, limit in zip(*sides, strict=True)
        )
        return ModelInputs(source[None], previous[None], target[None], *layouts)
