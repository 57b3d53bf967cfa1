"""Batch iterators that keep the last batch, and that a resumed run reproduces."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from fairseq.data import FairseqDataset, data_utils
from fairseq.data.iterators import EpochBatchIterator
from fairseq.tasks import FairseqTask

from ..compat.patching import override_attribute

_original_get_batch_iterator = FairseqTask.get_batch_iterator
_original_batch_by_size = data_utils.batch_by_size


def install() -> None:
    FairseqTask.get_batch_iterator = _get_batch_iterator


def _get_batch_iterator(
    task: FairseqTask, dataset: FairseqDataset, *args: object, **kwargs: object
) -> EpochBatchIterator:
    """fairseq's main silently drops a last batch whose size is not a multiple of 8.

    training.lifecycle sets `task.training_split` on any task, and `task.first_complete_epoch` on
    the plugin's. A stock task's training and validation are left as they are.
    """
    split = getattr(task, "training_split", None)
    if split is not None and not hasattr(task, "first_complete_epoch"):
        return _original_get_batch_iterator(task, dataset, *args, **kwargs)
    if split is None or dataset is not task.datasets.get(split):
        kwargs.pop("required_batch_size_multiple", None)
        return _original_get_batch_iterator(task, dataset, *args, **kwargs)
    return _get_training_iterator(task, dataset, *args, **kwargs)


def _get_training_iterator(
    task: FairseqTask, dataset: FairseqDataset, *args: object, **kwargs: Any
) -> EpochBatchIterator:
    epoch = kwargs.get("epoch", 1)
    is_rebuilt = kwargs.get("disable_iterator_cache") or kwargs.get("update_epoch_batch_itr")
    if task.can_reuse_epoch_itr(dataset) and not is_rebuilt:
        # Batches are made once, seeded by the epoch in which the process starts, so a resumed run
        # would get other ones.
        kwargs["epoch"] = 1
    if epoch < task.first_complete_epoch:
        # One more batch would change the order of an epoch that has begun.
        kwargs["disable_iterator_cache"] = True
        iterator = _original_get_batch_iterator(task, dataset, *args, **kwargs)
    else:
        with override_attribute(data_utils, "batch_by_size", _batch_all_indices):
            iterator = _original_get_batch_iterator(task, dataset, *args, **kwargs)
    if iterator.iterations_in_epoch == 0:  # not a cached iterator, which counts epochs itself
        iterator.epoch = epoch
    return iterator


def _batch_all_indices(indices: Iterable[int], *args: object, **kwargs: object) -> list[np.ndarray]:
    """Return fairseq's batches, which are consecutive slices of `indices`, and the dropped one."""
    indices = indices if isinstance(indices, np.ndarray) else np.fromiter(indices, np.int64)
    batches = list(_original_batch_by_size(indices, *args, **kwargs))
    remainder = indices[sum(map(len, batches)) :]
    return [*batches, remainder] if len(remainder) else batches
