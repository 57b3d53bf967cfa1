"""The training case: gradients against the fp32 CPU path, dropout masks, and speed."""

from functools import partial
from itertools import accumulate, chain, pairwise
from pathlib import Path

import torch
from fairseq.data.iterators import EpochBatchIterator
from fairseq.trainer import Trainer
from torch import Tensor

from ..cuda_graphs import GraphCapturer
from .cases import CaseResult, CheckCase, FlagValues
from .comparison import TOLERANCES, compare_tensors
from .operators import check_distillation, check_dropout
from .workload import (
    LOSS_SCALE,
    MAX_LENGTH,
    PLUGIN_FLAGS,
    REFERENCE_FLAGS,
    REFERENCE_OPTIONS,
    Workload,
    collate_pairs,
    sample_lengths,
    time_interleaved,
)

# The first two batches share one graph, the third needs another, and the last replays the first.
BATCH_LENGTHS = [
    [(20, 23), (31, 17), (1, 1), (9, 40), (25, 25), (14, 12)],
    [(12, 30), (45, 38), (27, 21), (3, 7)],
    [(MAX_LENGTH, 70), (66, MAX_LENGTH), *sample_lengths(16, seed=1)],
    [(33, 29), (18, 22), (40, 44)],
]
LOGGED_KEYS = "loss", "nll_loss", "kd_pairs", "kd_pearson", "kd_rank", "kd_main"
TIMED_BATCH_COUNT = 3
# Rounding reorders the sort in the rank term, so a large weight would cause a false mismatch.
# The logged values and `check_distillation` cover distillation.
NEGLIGIBLE_ALPHA = 1e-4
# This rate drops nothing, and still selects the attention kernel that has dropout.
NEGLIGIBLE_DROPOUT = 1e-9


def check_training(case: CheckCase, directory: Path) -> CaseResult:
    timed_lengths = sample_lengths(case.max_tokens // 4, seed=2)
    workload = Workload(case, directory, [*chain(*BATCH_LENGTHS), *timed_lengths])
    options = dict(case.options)
    teacher_paths = [str(directory / f"teacher{i}.pt") for i in range(len(case.teacher_options))]
    for teacher_path, teacher_options in zip(teacher_paths, case.teacher_options, strict=True):
        teacher = workload.build_trainer([*PLUGIN_FLAGS, "--cpu"], teacher_options)
        teacher.consolidate_optimizer()
        teacher.save_checkpoint(teacher_path, {})
    if teacher_paths:
        options["teacher_path"] = ":".join(teacher_paths)
    flags = [*PLUGIN_FLAGS, *workload.device_flags, f"--gpu-path={case.gpu_path}"]
    max_error = _check_gradients(workload, flags, options)

    trainer, epoch_iterator = workload.start_trainer(flags, options)
    build_capturer = None
    if case.gpu_path != "eager":
        build_capturer = partial(GraphCapturer, trainer.device, case.gpu_path == "compiled")
    check_dropout(trainer, build_capturer)
    check_distillation(trainer, build_capturer)

    steps = [_prepare_timed_steps(trainer, epoch_iterator)]
    if case.time_upstream:
        steps.append(
            _prepare_timed_steps(*workload.start_trainer(workload.upstream_flags, options))
        )
    seconds = [total / TIMED_BATCH_COUNT for total in time_interleaved(steps, case.device)]
    detail = f"largest gradient error {max_error:.1e}"
    return CaseResult("pass", detail, seconds[0], seconds[1] if case.time_upstream else None)


def _check_gradients(workload: Workload, flags: list[str], options: FlagValues) -> float:
    """Return the largest relative error of a parameter's gradient, with dropout off."""
    options = {**options, "dropout": 0.0, "activation_dropout": 0.0, "relu_dropout": 0.0}
    if options.get("attention_dropout"):
        options["attention_dropout"] = NEGLIGIBLE_DROPOUT
    if options.get("selfkd_alpha") != 0:
        options["selfkd_alpha"] = NEGLIGIBLE_ALPHA
    trainer, _ = workload.start_trainer(flags, options)
    reference_flags = [*PLUGIN_FLAGS, *REFERENCE_FLAGS, "--gpu-path=eager"]
    reference, _ = workload.start_trainer(reference_flags, options | REFERENCE_OPTIONS)
    model, tolerance = trainer.get_model(), TOLERANCES[workload.case.precision]
    errors = []
    bounds = pairwise(accumulate(map(len, BATCH_LENGTHS), initial=0))
    for batch_number, (start, end) in enumerate(bounds, 1):
        with torch.no_grad():  # so that a replay with stale weights fails
            for parameter in model.parameters():
                if parameter.dim() == 2:
                    parameter.copy_(parameter.roll(1, 1))
        reference.get_model().load_state_dict(model.state_dict())
        actual, actual_log = _compute_gradients(trainer, range(start, end))
        expected, expected_log = _compute_gradients(reference, range(start, end))
        errors.append(compare_tensors(actual, expected, tolerance, f"batch {batch_number}"))
        for key in LOGGED_KEYS:
            pair = {key: actual_log[key]}, {key: expected_log[key]}
            compare_tensors(*pair, tolerance / 4, f"batch {batch_number}")
    if (
        workload.case.gpu_path == "compiled"
        and not trainer.task.graph_runner.capturer.compile_layers
    ):
        raise RuntimeError("torch.compile failed; it needs Triton and a C compiler")
    return max(errors)


def _compute_gradients(
    trainer: Trainer, indices: range
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the unscaled gradients for these pairs, and the logging output."""
    task, model = trainer.task, trainer.model.train()
    trainer.zero_grad()
    sample = task.get_layout_fn(task.dataset("train"))(collate_pairs(task, indices))
    sample, _ = trainer._prepare_sample(sample)
    _, _, logging_output = task.train_step(sample, model, trainer.criterion, trainer.optimizer, 0)
    scale = LOSS_SCALE if trainer.cfg.common.fp16 or trainer.cfg.common.amp else 1
    parameters = model.named_parameters()
    grads = {name: p.grad.float() / scale for name, p in parameters if p.grad is not None}
    return grads, logging_output


def _prepare_timed_steps(trainer: Trainer, epoch_iterator: EpochBatchIterator) -> partial[None]:
    """Return a function that makes one update on each of TIMED_BATCH_COUNT batches."""
    dataset, batches = epoch_iterator.dataset, epoch_iterator.frozen_batches
    stride = len(batches) // (TIMED_BATCH_COUNT + 1)
    samples = [
        epoch_iterator.collate_fn([dataset[index] for index in batches[stride * (number + 1)]])
        for number in range(TIMED_BATCH_COUNT)
    ]
    return partial(_run_updates, trainer, samples)


def _run_updates(trainer: Trainer, samples: list[dict[str, object]]) -> None:
    for sample in samples:
        trainer.train_step([sample], raise_oom=True)
