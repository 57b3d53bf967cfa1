"""The directories in the data argument `a:b`, of which each epoch trains on one."""

import os
from pathlib import Path
from weakref import WeakKeyDictionary

from fairseq.data.iterators import EpochBatchIterator
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer

from ..checkpoint.compatibility import find_dictionary_mismatch
from ..checkpoint.dictionaries import read_dictionaries
from ..errors import UserError

_batch_counts: WeakKeyDictionary[Trainer, dict[int, int]] = WeakKeyDictionary()


def get_shard_directories(data: object) -> list[Path]:
    return [Path(path) for path in data.split(os.pathsep)] if isinstance(data, str) else []


def check_shards(task: FairseqTask) -> None:
    """fairseq reads the first shard's dictionaries, and uses them for the indices of all."""
    directories = get_shard_directories(getattr(task.task_config, "data", None))
    if len(directories) < 2 or not all(task.languages):
        return
    first, *others = directories
    expected = read_dictionaries(first, task.languages)
    for directory in others:
        if not directory.is_dir():
            raise UserError(f"the shard {directory} of {task.task_config.data} is not a directory")
        actual = read_dictionaries(directory, task.languages)
        if mismatch := find_dictionary_mismatch(actual, expected, str(first)):
            raise UserError(
                f"the shard {directory} has {mismatch}; all shards need the same dictionaries"
            )


def count_shards(task: FairseqTask) -> int:
    directories = get_shard_directories(getattr(task.task_config, "data", None))
    return len(directories) if directories and task.has_sharded_data("train") else 1


def count_batches(trainer: Trainer, epoch_iterator: EpochBatchIterator, epoch: int) -> int:
    """Return the number of batches on each rank in `epoch`, which may not have begun."""
    task, current_epoch = trainer.task, epoch_iterator.next_epoch_idx
    shard_count = count_shards(task)
    shard = (epoch - 1) % shard_count
    is_current_shard = shard == (current_epoch - 1) % shard_count
    if epoch == current_epoch or (is_current_shard and current_epoch >= task.first_complete_epoch):
        return len(epoch_iterator)
    counts = _batch_counts.setdefault(trainer, {})
    if shard not in counts:
        datasets, dummy_batch = dict(task.datasets), trainer._dummy_batch
        counts[shard] = len(trainer.get_train_iterator(epoch, disable_iterator_cache=True))
        task.datasets.update(datasets)
        trainer.reset_dummy_batch(dummy_batch)
    return counts[shard]
