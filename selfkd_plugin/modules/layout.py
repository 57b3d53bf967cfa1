"""Batch layouts: conversions between packed rows and attention heads."""

import math
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..ops.head_padding import PadHeadsFunction, UnpadHeadsFunction
from ..ops.padded_attention import padded_attention
from .dropout import Dropout


class BatchLayout(Protocol):
    """How the rows of a packed tensor, (num_tokens, dim), form a batch.

    DenseLayout, PackedLayout and VarlenLayout implement it. The layout chooses the format of the
    heads and of `key_padding_bias`, which only its own `compute_attention` interprets.
    """

    batch_size: int
    seq_len: int
    language_ids: Tensor | None  # (num_tokens,): the target language, in a language-aware model
    valid_token_mask: Tensor | None  # (num_tokens,): False at rows that pad to a static shape

    @property
    def key_padding_bias(self) -> Tensor | None:
        """The `bias` of `compute_attention` when this layout's tokens are the keys."""

    def set_language_ids(self, language_ids: Tensor | None) -> None:
        """Expand `language_ids` from (batch,) to (num_tokens,) and store it, unless it is None."""

    def pack(self, x: Tensor) -> Tensor:
        """(batch, seq_len, ...) -> (num_tokens, ...)"""

    def split_heads(self, x: Tensor, num_parts: int, num_heads: int) -> tuple[Tensor, ...]:
        """Split (num_tokens, num_parts * num_heads * head_dim) into `num_parts` head tensors."""

    def merge_heads(self, x: Tensor) -> Tensor:
        """Turn a head tensor into (num_tokens, num_heads * head_dim)."""

    def compute_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        causal: bool,
        dropout: Dropout,
        need_scores: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """Return a head tensor, and with `need_scores` (batch, heads, q_len, k_len) scores."""


class SequenceLayout(BatchLayout, Protocol):
    """A BatchLayout of complete sentences, not of one decoding step: packed or varlen."""

    positions: Tensor  # (num_tokens,): the index of each token in its sentence
    first_tokens: np.ndarray | None  # (num_tokens,), on the host: each sentence's first token

    @property
    def lengths(self) -> Tensor:
        """The number of tokens in each sentence."""

    def unpack(self, x: Tensor) -> Tensor:
        """(num_tokens, dim) -> (batch, seq_len, dim), the inverse of `pack`."""


class DenseLayout:
    """A BatchLayout with no padding. Head tensors are (batch, heads, seq_len, head_dim)."""

    def __init__(self, batch_size: int, seq_len: int) -> None:
        self.batch_size = batch_size
        self.seq_len = seq_len
        self.language_ids: Tensor | None = None
        self.valid_token_mask: Tensor | None = None

    @property
    def key_padding_bias(self) -> Tensor | None:
        return None

    def set_language_ids(self, language_ids: Tensor | None) -> None:
        if language_ids is not None:
            self.language_ids = self.pack(language_ids[:, None].expand(-1, self.seq_len))

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1)

    def split_heads(self, x: Tensor, num_parts: int, num_heads: int) -> tuple[Tensor, ...]:
        x = x.view(self.batch_size, self.seq_len, num_parts, num_heads, -1)
        return x.permute(2, 0, 3, 1, 4).unbind()

    def merge_heads(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).reshape(self.batch_size * self.seq_len, -1)

    def compute_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        causal: bool,
        dropout: Dropout,
        need_scores: bool,
    ) -> tuple[Tensor, Tensor | None]:
        return padded_attention(q, k, v, bias, causal, dropout, dropout.rate, need_scores)


class PackedLayout(DenseLayout):
    """A SequenceLayout of a padded batch, whose non-padding tokens are packed in row-major order.

    Head tensors are left-aligned, whichever side the batch is padded on, so a causal mask alone
    keeps tokens from attending to padding.
    """

    def __init__(
        self,
        non_pad_mask: Tensor,
        token_indices: Tensor | None = None,
        first_tokens: np.ndarray | None = None,
    ) -> None:
        """`non_pad_mask` is (batch, seq_len), False at padding.

        The data loader supplies the other two, each of shape (num_tokens,): the flat indices of
        the non-padding tokens, and the first token of each one's sentence. Computing either here
        would synchronise with the device.
        """
        super().__init__(*non_pad_mask.shape)
        self.non_pad_mask = non_pad_mask
        self.token_indices = (
            non_pad_mask.flatten().nonzero()[:, 0] if token_indices is None else token_indices
        )
        self.first_tokens = first_tokens
        self.positions = (non_pad_mask.cumsum(1) - 1).flatten()[self.token_indices]
        self.has_padding = len(self.token_indices) < non_pad_mask.numel()
        self._gather_indices: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    @classmethod
    def from_lengths(cls, lengths: Tensor) -> "PackedLayout":
        return cls(torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None])

    def upsample(self, factor: int) -> "PackedLayout":
        """Return the layout with `factor` tokens for each of this one's, without synchronising."""
        mask = self.non_pad_mask[:, :, None].expand(-1, -1, factor).flatten(1)
        offsets = torch.arange(factor, device=mask.device)
        return PackedLayout(mask, (self.token_indices[:, None] * factor + offsets).flatten())

    @cached_property
    def lengths(self) -> Tensor:
        return self.non_pad_mask.sum(1)

    @cached_property
    def left_aligned_mask(self) -> Tensor:
        """(batch, seq_len): `non_pad_mask` with the padding moved to the right."""
        return torch.arange(self.seq_len, device=self.non_pad_mask.device) < self.lengths[:, None]

    @cached_property
    def key_padding_bias(self) -> Tensor | None:
        """(batch, 1, 1, seq_len): -inf at padding and 0 elsewhere. None without padding."""
        if not self.has_padding:
            return None
        return torch.where(self.left_aligned_mask, 0.0, -torch.inf)[:, None, None]

    @cached_property
    def no_self_attention_bias(self) -> Tensor:
        """(batch, 1, seq_len, seq_len): -inf at padding, and on the diagonal if length > 1."""
        diagonal = torch.eye(self.seq_len, dtype=torch.bool, device=self.non_pad_mask.device)
        masked = ~self.left_aligned_mask[:, None] | (diagonal & (self.lengths > 1)[:, None, None])
        return torch.where(masked, -torch.inf, 0.0)[:, None]

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.token_indices)

    def unpack(self, x: Tensor) -> Tensor:
        """(num_tokens, dim) -> (batch, seq_len, dim), with zeros at padding."""
        zeros = x.new_zeros(self.batch_size * self.seq_len, x.size(1))
        return zeros.index_copy(0, self.token_indices, x).view(self.batch_size, self.seq_len, -1)

    def sum_per_sentence(self, values: Tensor) -> Tensor:
        """(num_tokens,) -> (batch,)"""
        return self.unpack(values[:, None]).sum((1, 2))

    def to_left_aligned(self, x: Tensor) -> Tensor:
        """(num_tokens, dim) -> (batch, seq_len, dim). The caller must mask the padding."""
        return self.split_heads(x, 1, 1)[0].squeeze(1)

    def pack_left_aligned(self, x: Tensor) -> Tensor:
        """(batch, seq_len, dim) -> (num_tokens, dim), the inverse of `to_left_aligned`."""
        return self.merge_heads(x[:, None])

    def restore_padding(self, x: Tensor) -> Tensor:
        """Move the left-aligned last axis of (batch, *, seq_len) to the batch's padding side."""
        positions = (self.non_pad_mask.cumsum(1) - 1).clamp_min(0)[:, None].expand_as(x)
        return x.gather(2, positions) * self.non_pad_mask[:, None]

    def split_heads(self, x: Tensor, num_parts: int, num_heads: int) -> tuple[Tensor, ...]:
        head_dim = x.size(1) // (num_parts * num_heads)
        indices = self._get_gather_indices(num_parts, num_heads)
        x = PadHeadsFunction.apply(x.view(-1, head_dim), *indices)
        x = x.view(num_parts, self.batch_size, num_heads, self.seq_len, head_dim)
        return (x.squeeze(0),) if num_parts == 1 else x.unbind()

    def merge_heads(self, x: Tensor) -> Tensor:
        indices = self._get_gather_indices(1, x.size(1))
        mask = self.left_aligned_mask[:, None, :, None] if self.has_padding else None
        return UnpadHeadsFunction.apply(x, *indices, mask).view(len(self.token_indices), -1)

    def _get_gather_indices(self, num_parts: int, num_heads: int) -> tuple[Tensor, Tensor]:
        """Return `pad_indices` and `unpad_indices`, which gather one order from the other.

        The packed order is (token, part, head) and the padded one (part, batch, head, position).
        `pad_indices` is 0 at padding.
        """
        key = num_parts, num_heads
        if key not in self._gather_indices:
            shape = num_parts, self.batch_size, num_heads, self.seq_len
            indices = torch.arange(math.prod(shape), device=self.non_pad_mask.device)
            head_offsets = indices.view(shape)[:, 0, :, 0].flatten()
            sentence_indices = self.token_indices // self.seq_len
            token_offsets = sentence_indices * num_heads * self.seq_len + self.positions
            unpad_indices = (token_offsets[:, None] + head_offsets).flatten()
            pad_indices = torch.zeros_like(indices)
            pad_indices.scatter_(0, unpad_indices, indices[: len(unpad_indices)])
            self._gather_indices[key] = pad_indices, unpad_indices
        return self._gather_indices[key]


class EncoderOutput(NamedTuple):
    """The encoder's output, as cross-attention uses it."""

    hidden_states: Tensor  # (num_source_tokens, dim)
    layout: SequenceLayout
    num_repeats: int = 1  # the number of consecutive target sentences for each source sentence
    language_ids: Tensor | None = None  # (batch,), in a language-aware model

    def repeat_for_candidates(self, x: Tensor) -> Tensor:
        """(batch, ...) -> (batch * num_repeats, ...)"""
        return x if self.num_repeats == 1 else x.repeat_interleave(self.num_repeats, 0)

    @property
    def key_padding_bias(self) -> Tensor | None:
        bias = self.layout.key_padding_bias
        return None if bias is None else self.repeat_for_candidates(bias)
