"""One dataset for several translation directions, whose batches mix the directions."""

from collections.abc import Sequence

import numpy as np
import torch
from fairseq.data.indexed_dataset import MMapIndexedDataset

from .batched_dataset import BatchedLanguagePairDataset, gather_tokens


class ConcatIndexedDataset:
    """The concatenation of `parts`. If given, `tags[i]` precedes each sentence of `parts[i]`."""

    def __init__(self, parts: Sequence[MMapIndexedDataset], tags: Sequence[int] = ()) -> None:
        self.parts, self.tags = parts, np.array(tags, dtype=np.int64)
        self.offsets = np.cumsum([0, *map(len, parts)])
        self.sizes = np.concatenate([part.sizes for part in parts]) + np.int32(len(tags) > 0)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> torch.Tensor:
        length = self.sizes[index]
        return torch.from_numpy(self.gather_tokens(np.full(length, index), np.arange(length)))

    def gather_tokens(self, sentence_ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return `self[sentence_ids[i]][positions[i]]` for each i. All shapes are (num_tokens,)."""
        part_indices = self.offsets.searchsorted(sentence_ids, "right") - 1
        local_ids = sentence_ids - self.offsets[part_indices]
        has_tags = len(self.tags) > 0
        local_positions = np.maximum(positions - has_tags, 0)
        tokens = np.empty(len(positions), np.int64)
        for part_index in np.unique(part_indices):
            selected = np.flatnonzero(part_indices == part_index)
            part = self.parts[part_index]
            tokens[selected] = gather_tokens(part, local_ids[selected], local_positions[selected])
        return np.where(positions == 0, self.tags[part_indices], tokens) if has_tags else tokens


def compute_sample_counts(sizes: np.ndarray, temperature: float) -> np.ndarray:
    """Divide `sizes.sum()` among the directions in proportion to size ** (1 / temperature)."""
    weights = sizes ** (1 / temperature)
    return np.round(weights / weights.sum() * sizes.sum()).astype(np.int64)


class MultilingualPairDataset(BatchedLanguagePairDataset):
    """Both sides are ConcatIndexedDatasets. Each epoch samples directions with `temperature`."""

    direction_offsets: np.ndarray  # the index of each direction's first pair, then the pair count
    temperature = 1.0
    epoch = 1
    gather_tokens = staticmethod(ConcatIndexedDataset.gather_tokens)

    @property
    def can_reuse_epoch_itr_across_epochs(self) -> bool:
        return self.temperature == 1

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def ordered_indices(self) -> np.ndarray:
        if self.temperature == 1:
            return super().ordered_indices()
        # fairseq seeds NumPy before this call, but in 0.12.2 that seed does not include the epoch.
        rng = np.random.default_rng([np.random.randint(2**31), self.epoch])
        offsets, sizes = self.direction_offsets[:-1], np.diff(self.direction_offsets)
        counts = compute_sample_counts(sizes, self.temperature)
        # Sampling is without replacement until every pair of the direction has been drawn.
        ids_by_direction = [
            offset + np.resize(rng.permutation(size), count)
            for offset, size, count in zip(offsets, sizes, counts, strict=True)
        ]
        ids = rng.permutation(np.concatenate(ids_by_direction))
        return ids[np.lexsort((self.tgt_sizes[ids], self.src_sizes[ids]))]
