"""The batch type, and its layouts, which are computed on the host to avoid a device sync."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from ..modules.varlen import StaticBatchShape


class NetInput(TypedDict, total=False):
    src_tokens: Tensor  # (batch, source length)
    src_lengths: Tensor  # (batch,)
    prev_output_tokens: Tensor  # (batch, target length); absent if there are no targets


class LayoutArguments(TypedDict, total=False):
    """The keyword arguments of PackedLayout, each of shape (num_tokens,)."""

    token_indices: Tensor
    first_tokens: np.ndarray  # fairseq moves tensors to the device and leaves arrays on the host


class Sample(TypedDict, total=False):
    """A batch of fairseq's LanguagePairDataset, plus the last four keys. It may be empty."""

    id: Tensor  # (batch,)
    nsentences: int
    ntokens: int
    net_input: NetInput
    target: Tensor  # (batch, target length)
    source_layout: LayoutArguments
    target_layout: LayoutArguments
    static_batch: tuple[StaticBatchShape, Tensor]  # the input of a CUDA graph
    teacher_logits: tuple[Tensor, Tensor]  # a TopLogits; fairseq would make it a plain tuple


def add_layouts(sample: Sample, pad: int) -> Sample:
    """Return a copy of `sample` with `source_layout` and `target_layout`."""
    net_input = sample.get("net_input", {})
    if "prev_output_tokens" not in net_input:  # an empty batch, or one without targets
        return sample
    return {
        **sample,
        "source_layout": _compute_layout_arguments(net_input["src_tokens"], pad),
        "target_layout": _compute_layout_arguments(net_input["prev_output_tokens"], pad),
    }


def _compute_layout_arguments(tokens: Tensor, pad: int) -> LayoutArguments:
    token_ids = tokens.numpy()
    non_pad_mask = token_ids != pad
    first_tokens = token_ids[np.arange(len(token_ids)), non_pad_mask.argmax(1)]
    return {
        "token_indices": torch.from_numpy(np.flatnonzero(non_pad_mask)),
        "first_tokens": np.repeat(first_tokens, non_pad_mask.sum(1)),
    }


@dataclass
class LayoutCollater:
    """A dataset's collater followed by `add_layouts`. It runs in the data loader's workers."""

    collate: Callable[[object], Sample]
    add_layouts: Callable[[Sample], Sample]

    def __call__(self, samples: object) -> Sample:
        return self.add_layouts(self.collate(samples))
