"""`add_self_distillation`: the method in an ordinary run of `transformers.Trainer`."""

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UserError
from ..losses.self_distillation import STATISTIC_NAMES, SelfDistillation, SelfKDSettings
from ..ops.dtypes import upcast_to_fp32
from .layer_outputs import build_recorders

if TYPE_CHECKING:
    from transformers import Trainer
    from transformers.utils import ModelOutput

_IGNORE_INDEX = -100  # the label of padding
_MAX_CHUNK_ROWS = 256  # of logits, when their loss is summed
# For STATISTIC_NAMES after "pairs", as in the logs of `fairseq-train`.
_LOG_KEYS = "kd_pearson", "kd_rank", "kd_weight", "kd_grad", "mt_grad"


def add_self_distillation(
    trainer: "Trainer",
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    warmup_steps: int | None = None,
    teacher: str = "next",
    adaptation: bool = True,
    rank_reduction: str = "mean",
    encoder_layers: Collection[int] | None = None,
    decoder_layers: Collection[int] | None = None,
) -> None:
    """Make `trainer.train()` distil. The parameters are the --selfkd-* flags of `fairseq-train`.

    `warmup_steps` counts optimiser steps, and defaults to twice the learning rate's warm-up.
    `encoder_layers` and `decoder_layers` are the 1-based student layers; None selects all.
    """
    settings = SelfKDSettings(
        alpha, beta, teacher, adaptation, rank_reduction, encoder_layers, decoder_layers
    )
    _check_trainer(trainer)
    _check_ranges(settings, warmup_steps)
    if alpha:
        _check_student_layers(settings, trainer)
        hooks = _TrainerHooks(trainer, settings, warmup_steps)
        # Instance attributes, so that a subclass's overrides still run and the model is unchanged.
        vars(trainer).update(compute_loss=hooks.compute_loss, log=hooks.log)


class _TrainerHooks:
    """Wraps `compute_loss` and `log` of one trainer."""

    def __init__(
        self, trainer: "Trainer", settings: SelfKDSettings, warmup_steps: int | None
    ) -> None:
        self._trainer, self._settings, self._warmup_steps = trainer, settings, warmup_steps
        self._original_compute_loss, self._original_log = trainer.compute_loss, trainer.log
        # Sums since the last log, and those of the last batch, which its backward pass writes.
        self._totals = torch.zeros(len(STATISTIC_NAMES), device=trainer.args.device)
        self._batch_totals = torch.zeros_like(self._totals)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Tensor],
        return_outputs: bool = False,
        **kwargs: Tensor | int | None,
    ) -> "Tensor | tuple[Tensor, ModelOutput]":
        if not (model.training and torch.is_grad_enabled() and self._is_warmup_finished()):
            return self._original_compute_loss(model, inputs, return_outputs, **kwargs)
        if "labels" not in inputs:
            raise UserError(f"self-distillation needs `labels` in each batch, got {list(inputs)}")
        labels = inputs["labels"]  # label smoothing removes them from `inputs`
        encoder, decoder = build_recorders(self._trainer.model)
        with encoder.record(), decoder.record():
            loss, outputs = self._original_compute_loss(model, inputs, True, **kwargs)

        logits = outputs["logits"] if isinstance(outputs, dict) else outputs["labels" in inputs]
        loss = upcast_to_fp32(loss)
        scale = _measure_loss_scale(loss, logits, labels, self._trainer.args.label_smoothing_factor)
        self._accumulate_batch_totals()
        # `attach` takes a sum over tokens, and scales distillation by the gradient that reaches it.
        loss = scale * SelfDistillation(self._settings, self._batch_totals).attach(
            loss / scale,
            encoder.get_layer_outputs(inputs.get("attention_mask")),
            decoder.get_layer_outputs(labels != _IGNORE_INDEX),
        )
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:  # a training log, which every process reaches
            self._accumulate_batch_totals()
            pair_count, *sums = self._trainer.accelerator.reduce(self._totals, "sum").tolist()
            self._totals.zero_()
            if pair_count:
                logs |= {key: x / pair_count for key, x in zip(_LOG_KEYS, sums, strict=True)}
        self._original_log(logs, start_time)

    def _accumulate_batch_totals(self) -> None:
        """Omit a batch whose fp16 gradients overflowed, since the optimiser skips it too."""
        self._totals += self._batch_totals.where(self._batch_totals.isfinite().all(), 0)
        self._batch_totals = torch.zeros_like(self._totals)

    def _is_warmup_finished(self) -> bool:
        state, warmup_steps = self._trainer.state, self._warmup_steps
        if warmup_steps is None:
            warmup_steps = 2 * self._trainer.args.get_warmup_steps(state.max_steps)
        if 0 < state.max_steps <= warmup_steps:
            raise UserError(
                f"this run would never distil: it ends after {state.max_steps} steps, and the "
                f"distillation warm-up takes {warmup_steps}; pass a lower warmup_steps to "
                "add_self_distillation"
            )
        return state.global_step >= warmup_steps


@torch.no_grad()
def _measure_loss_scale(loss: Tensor, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Return `loss` divided by the cross-entropy summed over tokens.

    Transformers divides that sum by the token count of one batch or of all accumulated batches,
    depending on the model, on label smoothing and on its version, so the factor is measured.
    """
    logit_chunks = logits.flatten(0, -2).split(_MAX_CHUNK_ROWS)
    label_chunks = labels.flatten().split(_MAX_CHUNK_ROWS)
    loss_sum = sum(
        F.cross_entropy(upcast_to_fp32(x), target, reduction="sum", label_smoothing=smoothing)
        for x, target in zip(logit_chunks, label_chunks, strict=True)
    )
    scale = loss / loss_sum
    # A loss of exactly 0 does not determine the factor.
    mean_scale = 1 / (labels != _IGNORE_INDEX).sum().clamp_min(1)
    return scale.where(scale.isfinite() & (scale > 0), mean_scale)


def _check_trainer(trainer: "Trainer") -> None:
    if not hasattr(trainer, "compute_loss"):
        raise UserError(f"trainer must be a transformers.Trainer, got {type(trainer).__name__}")
    if isinstance(getattr(trainer.compute_loss, "__self__", None), _TrainerHooks):
        raise UserError("add_self_distillation was already called on this trainer")
    if trainer.args.torch_compile:
        raise UserError("self-distillation does not support torch_compile=True")
    if trainer.args.n_gpu > 1:
        raise UserError(
            f"self-distillation does not support DataParallel (n_gpu={trainer.args.n_gpu}): "
            "start the script with torchrun, or select one GPU with CUDA_VISIBLE_DEVICES"
        )


def _check_ranges(settings: SelfKDSettings, warmup_steps: int | None) -> None:
    numbers = {"alpha": settings.alpha, "beta": settings.beta, "warmup_steps": warmup_steps or 0}
    for name, number in numbers.items():
        if not 0 <= number < math.inf:
            raise UserError(f"{name} must be finite and >= 0, got {number}")
    if warmup_steps and warmup_steps % 1:
        raise UserError(f"warmup_steps must be an integer, got {warmup_steps}")
    for name, choices in ("teacher", ("next", "last")), ("rank_reduction", ("mean", "sum")):
        if (value := getattr(settings, name)) not in choices:
            raise UserError(f"{name} must be {choices[0]!r} or {choices[1]!r}, got {value!r}")


def _check_student_layers(settings: SelfKDSettings, trainer: "Trainer") -> None:
    student_count = 0
    names = "encoder_layers", "decoder_layers"
    for name, recorder in zip(names, build_recorders(trainer.model), strict=True):
        numbers, depth = getattr(settings, name), len(recorder.layers)
        if numbers is None:
            numbers = range(1, depth)
        if not (isinstance(numbers, Collection) and set(numbers) <= set(range(1, depth + 1))):
            raise UserError(f"{name} must be a list of layers from 1 to {depth}, got {numbers!r}")
        student_count += len(set(numbers) - {depth})
    if not student_count:
        raise UserError(
            "no layer has a layer above it to learn from: choose other encoder_layers or "
            "decoder_layers, or a deeper model"
        )
