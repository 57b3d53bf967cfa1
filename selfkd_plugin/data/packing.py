"""Batches without padding, on the host, and their conversion to padded and static batches."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..modules.varlen import StaticBatchShape
from .collation import Sample

# A `max_seqlen` below the attention kernel's tile size would save no computation.
ATTENTION_TILE_SIZE = 64


class PackedSequences(NamedTuple):
    """The source or target sentences of a batch, concatenated."""

    tokens: np.ndarray  # (num_tokens,); each sentence ends with EOS
    lengths: np.ndarray  # (batch,)

    @classmethod
    def concatenate(cls, parts: Iterable["PackedSequences"]) -> "PackedSequences":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def offsets(self) -> np.ndarray:
        """The index in `tokens` of each sentence's first token: (batch,)."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def positions(self) -> np.ndarray:
        return compute_positions(self.lengths)

    @property
    def prev_output_tokens(self) -> "PackedSequences":
        """The decoder input, in which each EOS is moved to the start of its sentence."""
        tokens, offsets = np.roll(self.tokens, 1), self.offsets
        tokens[offsets] = self.tokens[offsets + self.lengths - 1]
        return PackedSequences(tokens, self.lengths)

    def select_sentences(self, mask: np.ndarray) -> "PackedSequences":
        """Return the sentences at which `mask`, of shape (batch,), is True."""
        return PackedSequences(self.tokens[np.repeat(mask, self.lengths)], self.lengths[mask])

    def to_padded(self, pad: int, left_pad: bool) -> Tensor:
        """(num_tokens,) -> (batch, maximum length)"""
        non_pad_mask = np.arange(self.lengths.max()) < self.lengths[:, None]
        padded = np.full(non_pad_mask.shape, pad, dtype=np.int64)
        padded[non_pad_mask[:, ::-1] if left_pad else non_pad_mask] = self.tokens
        return torch.from_numpy(padded)


class PackedPair(NamedTuple):
    """The source and target sentences of one forward pass."""

    source: PackedSequences
    target: PackedSequences


def compute_positions(lengths: np.ndarray) -> np.ndarray:
    """Return each token's index within its sentence: (batch,) -> (num_tokens,)."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def add_padding(pair: PackedPair, pad: int, left_pad_source: bool, left_pad_target: bool) -> Sample:
    """Return the batch that LanguagePairDataset.collater builds from `pair`, without `id`."""
    source, target = pair
    return {
        "nsentences": len(target.lengths),
        "ntokens": len(target.tokens),
        "net_input": {
            "src_tokens": source.to_padded(pad, left_pad_source),
            "src_lengths": torch.from_numpy(source.lengths),
            "prev_output_tokens": target.prev_output_tokens.to_padded(pad, left_pad_target),
        },
        "target": target.to_padded(pad, left_pad_target),
    }


def remove_padding(sample: Sample, pad: int) -> PackedPair:
    """Return the source and target sentences of a padded batch."""
    sides = []
    for tokens in sample["net_input"]["src_tokens"], sample["target"]:
        token_ids = tokens.cpu().numpy()
        non_pad_mask = token_ids != pad
        sides.append(PackedSequences(token_ids[non_pad_mask], non_pad_mask.sum(1)))
    return PackedPair(*sides)


def add_static_batch(sample: Sample, pad: int) -> Sample:
    """Return a copy of `sample` with `static_batch`."""
    if not sample:
        return sample
    return {**sample, "static_batch": pack_static_batch([remove_padding(sample, pad)], pad)}


def pack_static_batch(passes: Sequence[PackedPair], pad: int) -> tuple[StaticBatchShape, Tensor]:
    """Return the static shape of `passes` and the flat tensor that its `unpack_inputs` reads.

    All passes have the same sentence lengths. To limit the number of distinct shapes, filler
    sentences round the token counts up, and empty sentences round the sentence count up.
    """
    source, target = passes[0]
    multiple = max(
        512, _round_up_to_power_of_two(max(len(source.tokens), len(target.tokens))) // 32
    )
    # A filler sentence has at least one token on each side, and at most one tile of tokens.
    num_fillers = 2 * multiple // ATTENTION_TILE_SIZE
    source_padding, target_padding = (
        num_fillers + -(len(side.tokens) + num_fillers) % multiple for side in (source, target)
    )
    num_sentences = _round_up_to_power_of_two(len(passes) * (len(source.lengths) + num_fillers))

    def join_passes(arrays: list[np.ndarray], num_padding: int, value: int = pad) -> np.ndarray:
        filler = np.full(num_padding, value)
        return np.concatenate([part for array in arrays for part in (array, filler)])

    def compute_cu_seqlens(lengths: np.ndarray, num_padding: int) -> np.ndarray:
        filler_lengths = (np.arange(num_fillers) + num_padding) // num_fillers
        ends = np.tile(np.concatenate([lengths, filler_lengths]), len(passes)).cumsum()
        return np.concatenate([[0], ends, np.full(num_sentences - len(ends), ends[-1])])

    segments = [
        join_passes([pair.source.tokens for pair in passes], source_padding),
        join_passes([source.positions] * len(passes), source_padding, 0),
        join_passes([pair.target.prev_output_tokens.tokens for pair in passes], target_padding),
        join_passes([pair.target.tokens for pair in passes], target_padding),
        join_passes([target.positions] * len(passes), target_padding, 0),
        compute_cu_seqlens(source.lengths, source_padding),
        compute_cu_seqlens(target.lengths, target_padding),
    ]
    max_seqlen = _round_up_to_power_of_two(
        max(ATTENTION_TILE_SIZE, source.lengths.max(), target.lengths.max())
    )
    shape = StaticBatchShape(len(segments[0]), len(segments[2]), num_sentences, max_seqlen)
    return shape, torch.from_numpy(np.concatenate(segments))


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << (int(value) - 1).bit_length()
