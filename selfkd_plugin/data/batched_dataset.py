"""LanguagePairDataset's batches, read from the memory-mapped files with one gather per side."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from fairseq.data import FairseqDataset, LanguagePairDataset
from fairseq.data.indexed_dataset import MMapIndexedDataset

from .collation import Sample
from .packing import PackedPair, PackedSequences, add_padding, compute_positions


def gather_tokens(
    dataset: MMapIndexedDataset, sentence_ids: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    """Return `dataset[sentence_ids[i]][positions[i]]` for each i. All shapes are (num_tokens,)."""
    index = dataset._index
    tokens = np.frombuffer(dataset._bin_buffer, dtype=index.dtype)
    return tokens[index._pointers[sentence_ids] // tokens.itemsize + positions].astype(np.int64)


class BatchedLanguagePairDataset(LanguagePairDataset):
    """The DataLoader calls `__getitems__` once per batch and passes the result to `collater`."""

    gather_tokens: Callable[..., np.ndarray] = staticmethod(gather_tokens)

    def __getitems__(self, indices: Sequence[int]) -> Sample:
        if len(indices) == 0:  # the epoch has no batch left for this rank
            return {}
        ids = np.asarray(indices, dtype=np.int64)
        order = torch.from_numpy(self.src_sizes[ids]).long().sort(descending=True).indices
        ids = ids[order.numpy()]
        pair = PackedPair(self._read_sentences(self.src, ids), self._read_sentences(self.tgt, ids))
        sample = add_padding(pair, self.src_dict.pad(), self.left_pad_source, self.left_pad_target)
        return {"id": torch.from_numpy(ids), **sample}

    def collater(self, samples: Sample | list[object], *args: object, **kwargs: object) -> Sample:
        return samples if isinstance(samples, dict) else super().collater(samples, *args, **kwargs)

    def _read_sentences(self, side: MMapIndexedDataset, ids: np.ndarray) -> PackedSequences:
        lengths = side.sizes[ids].astype(np.int64)
        tokens = self.gather_tokens(side, np.repeat(ids, lengths), compute_positions(lengths))
        return PackedSequences(tokens, lengths)


def maybe_use_batched_dataset(dataset: FairseqDataset) -> FairseqDataset:
    """Convert a memory-mapped LanguagePairDataset. Return any other `dataset` unchanged."""
    is_supported = (
        type(dataset) is LanguagePairDataset
        and type(dataset.src) is type(dataset.tgt) is MMapIndexedDataset
        and dataset.align_dataset is None
        and dataset.pad_to_multiple == 1
    )
    if not is_supported:
        return dataset
    batched = BatchedLanguagePairDataset.__new__(BatchedLanguagePairDataset)
    batched.__dict__.update(vars(dataset))
    return batched
