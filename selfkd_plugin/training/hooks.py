"""The interface through which the lifecycle of a run calls a task."""

from typing import Protocol, runtime_checkable

from fairseq.data.iterators import EpochBatchIterator
from fairseq.trainer import Trainer


@runtime_checkable
class TrainerHooks(Protocol):
    """fairseq gives a task neither the trainer nor the run's length. These hooks receive both."""

    def on_before_load_checkpoint(self, trainer: Trainer) -> None:
        """Called before the checkpoint is loaded."""

    def on_train_begin(self, trainer: Trainer, epoch_iterator: EpochBatchIterator) -> None:
        """Called after the checkpoint is loaded, if there is training left to do."""

    def on_train_end(self, num_updates: int, reason: str) -> None:
        """Called when a limit other than --max-epoch ends the run. `reason` is its flag."""
