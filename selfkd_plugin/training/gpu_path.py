"""--gpu-path: whether training steps are replayed as CUDA graphs, and whether they are compiled."""

import logging
from argparse import ArgumentParser
from dataclasses import replace
from enum import Enum

import torch
from fairseq.trainer import Trainer

from ..criterions.self_distillation import SelfKDCrossEntropy
from ..errors import UserError, format_flag_name
from ..models.transformer import SelfKDTransformer
from ..ops.varlen_attention import supports_attention_dropout
from .cuda_graphs import CUDAGraphRunner
from .device_check.cache import cache_result, load_cached_result
from .device_check.cases import CaseResult, CheckCase, FlagValues
from .device_check.runner import run_case
from .precision import get_training_dtype

logger = logging.getLogger(__name__)

GRAPH_PATHS = "graphs", "compiled"
# The task's options that change the kernels of a step.
TASK_OPTIONS = (
    *("selfkd_alpha", "selfkd_beta", "selfkd_teacher", "selfkd_rank_reduction"),
    *("selfkd_encoder_layers", "selfkd_decoder_layers", "selfkd_no_gradient_adaptation"),
    *("consistency_weight", "kd_method"),
)
# Suffixes of the model's options that do not change them.
IGNORED_OPTION_SUFFIXES = "_embed_path", "_layers_to_keep", "_positions"


def supports_cuda_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def build_cuda_graph_runner(
    trainer: Trainer, has_custom_train_step: bool
) -> CUDAGraphRunner | None:
    """Return the runner for the task's --gpu-path, or None in eager mode."""
    cfg, model = trainer.task.cfg, trainer.get_model()
    gpu_path = str(cfg.gpu_path)
    if gpu_path == "eager":
        return None
    incompatibility = get_cuda_graph_incompatibility(trainer, has_custom_train_step)
    if gpu_path != "auto" and incompatibility:
        raise UserError(f"--gpu-path {gpu_path} does not support {incompatibility}")
    if gpu_path != "auto":
        reason = "as requested"
    elif not (trainer.cuda or supports_cuda_graphs(trainer.device)):
        return None
    elif incompatibility:
        gpu_path, reason = "eager", f"because graphs do not support {incompatibility}"
    elif trainer.data_parallel_world_size > 1:
        gpu_path, reason = "eager", "because graphs are untested on several GPUs"
    else:
        gpu_path, reason = select_gpu_path(build_matching_case(trainer))
    logger.info("GPU path: %s, %s", gpu_path, reason)
    if gpu_path == "eager":
        return None
    return CUDAGraphRunner(
        model, get_training_dtype(cfg, model), compile_layers=gpu_path == "compiled"
    )


def select_gpu_path(case: CheckCase) -> tuple[str, str]:
    """Return the fastest path that passes the device check for `case`, and the reason."""
    results: dict[str, CaseResult] = {}
    for gpu_path in GRAPH_PATHS:
        path_case = replace(case, gpu_path=gpu_path)
        if (result := load_cached_result(path_case)) is None:
            logger.info("running the device check for --gpu-path %s", gpu_path)
            result = run_case(path_case)
            cache_result(path_case, result)
        results[gpu_path] = result
        if result.status in ("timeout", "out of memory"):
            break  # the next path would wait or fail in the same way
    failures = "; ".join(
        f"{gpu_path}: {result.status} ({result.detail})"
        for gpu_path, result in results.items()
        if result.status != "pass"
    )
    seconds = {path: r.seconds or 0.0 for path, r in results.items() if r.status == "pass"}
    if not seconds:
        return "eager", f"because the device check failed: {failures}"
    reason = "the fastest to pass the device check"
    return min(seconds, key=seconds.__getitem__), f"{reason}; {failures}" if failures else reason


def build_matching_case(trainer: Trainer) -> CheckCase:
    """Return the training case with the device, precision and options of `trainer`."""
    task, model = trainer.task, trainer.get_model()
    options = _get_model_options(model) | _get_options(task.cfg, TASK_OPTIONS)
    if task.cfg.kd_annealing_updates is not None:
        options["kd_annealing_updates"] = 10**6
    dtype_names = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
    return CheckCase(
        "training",
        f"cuda:{torch.cuda.current_device()}" if trainer.cuda else "cpu",
        "amp" if task.cfg.amp else dtype_names[get_training_dtype(task.cfg, model)],
        options=options,
        teacher_options=[_get_model_options(teacher) for teacher in _list_teachers(trainer)],
        max_tokens=min(
            trainer.cfg.dataset.max_tokens or CheckCase.max_tokens, CheckCase.max_tokens
        ),
    )


def _list_teachers(trainer: Trainer) -> list[SelfKDTransformer]:
    return list(trainer.task.teachers) if trainer.task.cfg.kd_method else []


def _get_model_options(model: SelfKDTransformer) -> FlagValues:
    parser = ArgumentParser(add_help=False)
    model.add_args(parser)
    names = (action.dest for action in parser._actions)
    options = _get_options(
        model.args, tuple(name for name in names if not name.endswith(IGNORED_OPTION_SUFFIXES))
    )
    # One check serves every dropout rate above 0.
    return options | {name: 0.1 for name in options if name.endswith("dropout") and options[name]}


def _get_options(cfg: object, names: tuple[str, ...]) -> FlagValues:
    values = {name: getattr(cfg, name, None) for name in names}
    return {
        name: str(value) if isinstance(value, Enum) else value
        for name, value in values.items()
        if value is not None
    }


def get_cuda_graph_incompatibility(trainer: Trainer, has_custom_train_step: bool) -> str | None:
    """Return a setting under which a replayed step would differ from an eager one."""
    task, criterion = trainer.task, trainer.get_criterion()
    models = [trainer.get_model(), *_list_teachers(trainer)]
    if other_models := [model for model in models if type(model) is not SelfKDTransformer]:
        return f"the model {type(other_models[0]).__name__}"
    # AIO-KD's layers change with every update. The others read layouts or tensors that a static
    # batch lacks.
    if method := task.training_method:
        return format_flag_name(method.name)
    head_dims = [
        stack.embed_dim // stack.attention_heads
        for model in models
        for stack in (model.cfg.encoder, model.cfg.decoder)
    ]
    cfg, dtype = models[0].cfg, get_training_dtype(task.cfg, models[0])
    max_positions = zip(*(model.max_positions() for model in models), strict=True)
    has_attention_kernel = not cfg.attention_dropout or supports_attention_dropout(
        trainer.device, dtype, max(head_dims[:2])
    )
    conditions = {
        f"the criterion {type(criterion).__name__}": type(criterion) is not SelfKDCrossEntropy,
        "an overridden train_step": has_custom_train_step,
        "--ignore-prefix-size": getattr(criterion, "ignore_prefix_size", 0),
        "--attention-dropout in fp32, before Ampere or with heads over 192 wide": (
            not has_attention_kernel
        ),
        "a teacher with fewer positions": any(min(side) < side[0] for side in max_positions),
        "LayerDrop": cfg.encoder.layerdrop or cfg.decoder.layerdrop,
        "--checkpoint-activations": cfg.checkpoint_activations,
        "language-aware layers": any(getattr(model.cfg, "first_tag", None) for model in models),
        "a head size that is not a multiple of 8": any(dim % 8 for dim in head_dims),
        "fully sharded training": trainer.is_fsdp,
        "a device other than an NVIDIA GPU": not supports_cuda_graphs(trainer.device),
    }
    return next((name for name, applies in conditions.items() if applies), None)
