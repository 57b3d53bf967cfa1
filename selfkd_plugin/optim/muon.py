"""`--optimizer muon`: Muon (Jordan et al. 2024) for the layers' matrices, and Adam for the rest.

The arithmetic is that of `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`. That class
takes one matrix at a time and always in bf16; here all matrices of a shape share each product.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from fairseq.optim import FairseqOptimizer, register_optimizer
from fairseq.optim.adam import FairseqAdam, FairseqAdamConfig
from fairseq.trainer import Trainer
from torch import Tensor, nn

from ..errors import UserError
from ..flags import make_flag_field
from ..ops.dtypes import has_native_bf16
from .fused_adam import AdamParamGroup, FusedAdam, clip_grad_norm

MUON_GROUP = "muon"  # a parameter's `param_group`, which --fp16 passes on to its fp32 copy
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
NEWTON_SCHULZ_STEPS = 5


def orthogonalize_newton_schulz(x: Tensor) -> Tensor:
    """Bring the singular values of (matrices, rows, columns) near 1, by Newton-Schulz iteration."""
    if x.size(1) > x.size(2):
        return orthogonalize_newton_schulz(x.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_min(1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class MuonParamGroup(AdamParamGroup):
    momentum: float


class MuonWithAdam(FusedAdam):
    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:
        muon_group, adam_group = self.param_groups
        self.step_group(adam_group)
        params_by_shape = defaultdict(list)
        for p in muon_group["params"]:
            if p.grad is not None:
                params_by_shape[p.shape].append(p)
                if not self.state[p]:
                    self.state[p]["momentum_buffer"] = torch.zeros_like(p)
        for params in params_by_shape.values():
            self._step_matrices(params, muon_group)

    def _step_matrices(self, params: list[Tensor], group: MuonParamGroup) -> None:
        lr, momentum = group["lr"], group["momentum"]
        grads = [p.grad for p in params if p.grad is not None]
        momentum_buffers = [self.state[p]["momentum_buffer"] for p in params]
        torch._foreach_lerp_(momentum_buffers, grads, 1 - momentum)
        nesterov_grads = torch.stack(grads).lerp_(torch.stack(momentum_buffers), momentum)
        update = orthogonalize_newton_schulz(
            nesterov_grads.bfloat16() if has_native_bf16(nesterov_grads.device) else nesterov_grads
        )
        if group["weight_decay"]:
            torch._foreach_mul_(params, 1 - lr * group["weight_decay"])
        # Scaled to the RMS of Adam's updates, so that one learning rate serves both.
        update_scale = 0.2 * math.sqrt(max(params[0].shape))
        torch._foreach_add_(params, nesterov_grads.copy_(update).unbind(), alpha=-lr * update_scale)


@dataclass
class MuonConfig(FairseqAdamConfig):
    muon_momentum: float = make_flag_field("Muon's momentum", 0.95)


@register_optimizer("muon", dataclass=MuonConfig)
class FairseqMuon(FairseqOptimizer):
    def __init__(self, cfg: MuonConfig, params: list[Tensor]) -> None:
        super().__init__(cfg)
        if not 0 <= (momentum := cfg.muon_momentum) < 1:
            raise UserError(f"--muon-momentum must be >= 0 and < 1, got {momentum}")
        muon_params = [p for p in params if getattr(p, "param_group", None) == MUON_GROUP]
        adam_params = [p for p in params if getattr(p, "param_group", None) != MUON_GROUP]
        if not muon_params:
            raise UserError(
                "--optimizer muon requires a selfkd_plugin task and at least one trainable layer"
            )
        hyperparameters = self.optimizer_config
        groups = (
            {"params": muon_params, "momentum": hyperparameters.pop("momentum")},
            {"params": adam_params},
        )
        self._optimizer = MuonWithAdam(groups, **hyperparameters)
        self.clip_grad_norm = partial(clip_grad_norm, self)

    @property
    def optimizer_config(self) -> dict[str, object]:
        return {**FairseqAdam.optimizer_config.fget(self), "momentum": self.cfg.muon_momentum}


def mark_muon_parameters(trainer: Trainer) -> None:
    """Set `param_group` on the layers' weight matrices, since an optimiser receives no names."""
    cfg = trainer.cfg
    if cfg.optimizer._name != "muon":
        return
    if cfg.common.memory_efficient_fp16 or trainer.is_fsdp:
        raise UserError(
            "--optimizer muon requires unsharded fp32 weights, which --memory-efficient-fp16 "
            "and --ddp-backend fully_sharded lack; use --fp16 or --precision"
        )
    cfg.common.fp16_no_flatten_grads = True
    for name, module in trainer.get_model().named_modules():
        if isinstance(module, nn.Linear) and ".layers." in name:
            module.weight.param_group = MUON_GROUP  # type: ignore[attr-defined]
