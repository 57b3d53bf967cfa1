"""A dry run of the largest training step, which detects an out-of-memory error early.

Distillation first needs its memory after the warm-up, where fairseq would skip every batch that
does not fit, and continue.
"""

from collections.abc import Callable

import numpy as np
import torch
from fairseq.data.iterators import EpochBatchIterator
from fairseq.modules import LayerDropModuleList
from fairseq.trainer import Trainer
from torch import nn

from ..errors import UserError
from .parameter_overrides import ModuleOverrides, build_parameter_overrides, override_parameters


def run_memory_check_step(
    trainer: Trainer, epoch_iterator: EpochBatchIterator, train_step: Callable[..., object]
) -> None:
    """Run `train_step` on the largest batch of `epoch_iterator`.

    Parameters and buffers are not modified, and gradients are zeroed afterwards. Raises UserError
    if the step runs out of memory.
    """
    optimizer, model = trainer.optimizer, trainer.get_model()  # outside DDP: no rank waits
    model.train()
    sample, _ = trainer._prepare_sample(_collate_largest_batch(epoch_iterator))
    try:
        with override_parameters(_make_parameter_aliases(model)):
            placeholders = _allocate_optimizer_placeholders(trainer)
            train_step(sample, model, trainer.get_criterion(), optimizer, trainer.get_num_updates())
            del placeholders
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise UserError(
                f"the largest training step does not fit in memory ({sample['ntokens']} target "
                "tokens): lower --max-tokens and raise --update-freq, "
                "or add --checkpoint-activations"
            ) from error
        raise
    optimizer.zero_grad()


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error`, or the exception that caused it, is a failed allocation."""
    if error is None:
        return False
    markers = "out of memory", "allocate memory", "ALLOC_FAILED"
    if isinstance(error, MemoryError) or any(marker in str(error) for marker in markers):
        return True
    return is_out_of_memory(error.__cause__)


def _make_parameter_aliases(model: nn.Module) -> ModuleOverrides:
    """Return overrides that alias the parameters, copy the buffers and disable LayerDrop.

    torch's DDP would mark each original parameter as used, and fail if the first update dropped it.
    """
    aliases = {p: nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()}
    overrides = build_parameter_overrides(model, aliases, torch.clone)
    for module, attributes in overrides.items():
        if isinstance(module, LayerDropModuleList):
            attributes["p"] = 0.0
    return overrides


def _collate_largest_batch(epoch_iterator: EpochBatchIterator) -> dict[str, object]:
    dataset = epoch_iterator.dataset
    sizes = getattr(dataset, "sizes", None)

    def count_tokens(batch: np.ndarray) -> int:
        if isinstance(sizes, np.ndarray):
            return sizes[batch].sum()
        return len(batch) * dataset.num_tokens(batch[-1])

    return epoch_iterator.collate_fn(
        [dataset[i] for i in max(epoch_iterator.frozen_batches, key=count_tokens)]
    )


def _allocate_optimizer_placeholders(trainer: Trainer) -> list[torch.Tensor]:
    """Allocate the memory of Adam's moments, the accumulated gradients and the EMA."""
    cfg = trainer.cfg
    copy_count = 0 if trainer.optimizer.optimizer.state else 2
    copy_count += max(cfg.optimization.update_freq) > 1
    copy_count += cfg.ema.store_ema and trainer._ema is None
    parameter_count = sum(p.numel() for p in trainer.get_model().parameters() if p.requires_grad)
    return [torch.zeros(parameter_count, device=trainer.device) for _ in range(copy_count)]
