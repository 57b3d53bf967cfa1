"""The distillation warm-up, and the update count at which a run ends."""

import logging
import math

from fairseq.data.iterators import EpochBatchIterator
from fairseq.trainer import Trainer

from ..errors import UserError
from .shards import count_batches, count_shards

logger = logging.getLogger(__name__)


def get_final_update(trainer: Trainer, epoch_iterator: EpochBatchIterator) -> tuple[float, str]:
    """Return the update at which the run's limits end it, and the flag that does."""
    limits = trainer.cfg.optimization
    final_updates = [(math.inf, "")]
    if limits.max_update > 0:
        final_updates.append((limits.max_update, f"--max-update {limits.max_update}"))
    if limits.max_epoch > 0:
        final_updates.append(
            (_count_updates(trainer, epoch_iterator), f"--max-epoch {limits.max_epoch}")
        )
    return min(final_updates)


def _count_updates(trainer: Trainer, epoch_iterator: EpochBatchIterator) -> int:
    """Return the update count at the end of --max-epoch."""
    limits, first_epoch = trainer.cfg.optimization, epoch_iterator.next_epoch_idx
    round_updates = math.floor if limits.skip_remainder_batch else math.ceil

    def count_in_epoch(epoch: int) -> int:
        consumed = epoch_iterator.iterations_in_epoch if epoch == first_epoch else 0
        frequency = limits.update_freq[min(epoch, len(limits.update_freq)) - 1]
        return round_updates((count_batches(trainer, epoch_iterator, epoch) - consumed) / frequency)

    # From `periodic_start` on, --update-freq is constant, and the shards alternate.
    end, period = limits.max_epoch + 1, count_shards(trainer.task)
    periodic_start = min(max(first_epoch + 1, len(limits.update_freq)), end)
    total = trainer.get_num_updates() + sum(map(count_in_epoch, range(first_epoch, periodic_start)))
    for epoch in range(periodic_start, end)[:period]:
        total += count_in_epoch(epoch) * len(range(epoch, end, period))
    return total


class DistillationWarmup:
    """Disables distillation for `num_updates` updates: by default twice --warmup-updates."""

    def __init__(
        self, num_updates: int | None, trainer: Trainer, epoch_iterator: EpochBatchIterator
    ) -> None:
        lr_warmup_updates = getattr(trainer.cfg.lr_scheduler, "warmup_updates", 0)
        self.num_updates = 2 * lr_warmup_updates if num_updates is None else num_updates
        self._has_logged_end = self._has_warned = False
        end, flag = get_final_update(trainer, epoch_iterator)
        if end <= self.num_updates and num_updates is None:
            raise UserError(
                f"this run would never distil: {flag} ends it after {end} updates, but the "
                f"distillation warm-up takes {self.num_updates} (twice --warmup-updates). Train "
                "longer, lower --selfkd-warmup-updates, or pass --selfkd-alpha 0"
            )
        self.warn_if_never_reached(end, flag)

    def is_finished(self, update_count: int) -> bool:
        is_finished = update_count >= self.num_updates
        if is_finished and not self._has_logged_end:
            self._has_logged_end = True
            logger.info(
                "the warm-up of %d updates is over: self-distillation is on", self.num_updates
            )
        return is_finished

    def warn_if_never_reached(self, end: float, reason: str) -> None:
        """Warn, once, if a run that ends at update `end` has no distillation in it."""
        if end <= self.num_updates and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "no distillation in this run: %s ends it after %d updates, "
                "inside the distillation warm-up of %d",
                *(reason, end, self.num_updates),
            )
