"""The state of incremental decoding."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .layout import DenseLayout, EncoderOutput

# The key-value buffer first holds this many steps more than the source has tokens.
INITIAL_EXTRA_STEPS = 8


class KVCache(NamedTuple):
    """The keys and values of one self-attention module, for one step."""

    qkv_parameters: tuple[Tensor, Tensor | None]  # the concatenated weight and bias
    # (2, batch, heads, num_steps * beam, head_dim). `append` writes the current step.
    keys_and_values: Tensor
    beam_ancestor_mask: Tensor | None  # (batch, 1, beam, num_steps * beam)

    def append(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store `k` and `v`, each (batch, heads, beam, head_dim), and return those of all steps."""
        keys, values = self.keys_and_values
        keys[:, :, -k.size(2) :] = k
        values[:, :, -v.size(2) :] = v
        return keys, values


class LayerCache(NamedTuple):
    """One layer's view of a DecoderCache, for one step."""

    self_attention_state: KVCache | Tensor  # a tensor for the MHPLSTM
    cross_attention_kv: Tensor  # (2, batch, heads, src_len, head_dim)


class DecoderCache:
    """The cross-attention keys and values. A subclass adds the self-attention state."""

    def __init__(
        self, cross_attention_kv: Tensor, encoder_output: EncoderOutput, beam_size: int
    ) -> None:
        """`cross_attention_kv` is (layers, 2, batch, heads, src_len, head_dim)."""
        self.cross_attention_kv = cross_attention_kv
        self.source_padding_bias = encoder_output.key_padding_bias
        self.language_ids = encoder_output.language_ids
        self.beam_size = beam_size
        self.num_steps = 0

    @property
    def layout(self) -> DenseLayout:
        """The layout of one step: batch x beam."""
        layout = DenseLayout(self.cross_attention_kv.size(2), self.beam_size)
        layout.set_language_ids(self.language_ids)
        return layout

    def begin_step(self) -> list[LayerCache]:
        """Increment `num_steps`, and return each layer's view."""
        self.num_steps += 1
        return list(map(LayerCache, self.get_layer_states(), self.cross_attention_kv))

    def get_layer_states(self) -> Sequence[KVCache | Tensor]:
        raise NotImplementedError

    def reorder_beams(self, parent_indices: Tensor) -> None:
        """Make each beam continue the beam at its entry of `parent_indices`, (batch, beam)."""
        raise NotImplementedError

    def select_sentences(self, indices: Tensor) -> None:
        """Keep only the sentences at `indices`, in that order."""
        self.cross_attention_kv = compact_sentences(self.cross_attention_kv, indices, 2)
        if self.source_padding_bias is not None:
            self.source_padding_bias = self.source_padding_bias[indices]
        if self.language_ids is not None:
            self.language_ids = self.language_ids[indices]


def compact_sentences(buffer: Tensor, indices: Tensor, dim: int) -> Tensor:
    """`index_select` in place: only the entries whose index changes are copied."""
    changed = (indices != torch.arange(len(indices), device=indices.device)).nonzero()[:, 0]
    buffer.index_copy_(dim, changed, buffer.index_select(dim, indices[changed]))
    return buffer.narrow(dim, 0, len(indices))


class _AttentionModule(Protocol):
    def get_qkv_parameters(self) -> tuple[Tensor, Tensor | None]: ...


class AttentionCache(DecoderCache):
    """The beams of a sentence share one buffer of keys and values.

    Reordering beams copies none of it: each beam attends to its ancestors through a mask.
    """

    def __init__(
        self,
        modules: Sequence[_AttentionModule],
        cross_attention_kv: Tensor,
        encoder_output: EncoderOutput,
        beam_size: int,
    ) -> None:
        super().__init__(cross_attention_kv, encoder_output, beam_size)
        _, _, batch_size, _, src_len, _ = cross_attention_kv.shape
        dtype = cross_attention_kv.dtype
        parameters = (module.get_qkv_parameters() for module in modules)
        self.qkv_parameters = [
            (weight.to(dtype), None if bias is None else bias.to(dtype))
            for weight, bias in parameters
        ]
        self.kv_buffer = self._allocate_buffer(src_len + INITIAL_EXTRA_STEPS)
        # Within one step, each beam attends only to itself.
        self.step_mask = cross_attention_kv.new_full((beam_size, beam_size), -torch.inf)
        self.step_mask.fill_diagonal_(0)
        self.beam_ancestor_mask = cross_attention_kv.new_empty(batch_size, 1, beam_size, 0)

    def get_layer_states(self) -> list[KVCache]:
        used_length = (self.num_steps - 1) * self.beam_size
        if used_length == self.kv_buffer.size(4):
            full_buffer, self.kv_buffer = self.kv_buffer, self._allocate_buffer(2 * self.num_steps)
            self.kv_buffer[..., :used_length, :] = full_buffer
        mask = None
        if self.beam_size > 1:
            step_mask = self.step_mask.expand(len(self.beam_ancestor_mask), 1, -1, -1)
            mask = self.beam_ancestor_mask = torch.cat([self.beam_ancestor_mask, step_mask], dim=-1)
        buffers = self.kv_buffer[..., : used_length + self.beam_size, :]
        return [
            KVCache(parameters, buffer, mask)
            for parameters, buffer in zip(self.qkv_parameters, buffers, strict=True)
        ]

    def reorder_beams(self, parent_indices: Tensor) -> None:
        indices = parent_indices[:, None, :, None]
        self.beam_ancestor_mask = self.beam_ancestor_mask.take_along_dim(indices, dim=2)

    def select_sentences(self, indices: Tensor) -> None:
        super().select_sentences(indices)
        compact_sentences(self.kv_buffer[..., : self.num_steps * self.beam_size, :], indices, 2)
        self.kv_buffer = self.kv_buffer[:, :, : len(indices)]
        self.beam_ancestor_mask = self.beam_ancestor_mask[indices]

    def _allocate_buffer(self, num_steps: int) -> Tensor:
        *outer_shape, _, head_dim = self.cross_attention_kv.shape
        return self.cross_attention_kv.new_empty(*outer_shape, num_steps * self.beam_size, head_dim)


class _RecurrentModule(Protocol):
    def get_initial_state(self) -> Tensor: ...


class RecurrentCache(DecoderCache):
    """The MHPLSTM's prefix sum and cell state, whose size is independent of `num_steps`."""

    def __init__(
        self,
        modules: Sequence[_RecurrentModule],
        cross_attention_kv: Tensor,
        encoder_output: EncoderOutput,
        beam_size: int,
    ) -> None:
        super().__init__(cross_attention_kv, encoder_output, beam_size)
        initial_state = torch.stack([module.get_initial_state() for module in modules])
        batch_size = cross_attention_kv.size(2)
        # (layers, 2, batch, beam, dim)
        self.state = initial_state[:, :, None, None].repeat(1, 1, batch_size, beam_size, 1)

    def get_layer_states(self) -> Sequence[Tensor]:
        return self.state.flatten(2, 3).unbind()

    def reorder_beams(self, parent_indices: Tensor) -> None:
        if self.beam_size > 1:
            offsets = torch.arange(
                0, parent_indices.numel(), self.beam_size, device=parent_indices.device
            )
            flat_indices = (parent_indices + offsets[:, None]).flatten()
            self.state = self.state.flatten(2, 3).index_select(2, flat_indices).view_as(self.state)

    def select_sentences(self, indices: Tensor) -> None:
        super().select_sentences(indices)
        self.state = self.state.index_select(2, indices)
