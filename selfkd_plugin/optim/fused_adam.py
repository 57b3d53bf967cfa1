"""fairseq's Adam and its gradient clipping, in a few fused calls."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TypedDict

import torch
from fairseq.optim import FairseqOptimizer
from fairseq.optim.adam import Adam, FairseqAdam
from torch import Tensor
from torch.optim.adamw import adamw


class AdamParamGroup(TypedDict):
    params: list[Tensor]
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float


class FusedAdam(Adam):
    """The arithmetic and the saved state of fairseq's Adam, so either resumes the other's run."""

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        params_with_grad = [p for g in self.param_groups for p in g["params"] if p.grad is not None]
        if closure or any(p.dtype != torch.float32 or p.grad.is_sparse for p in params_with_grad):
            return super().step(closure)
        for group in self.param_groups:
            self.step_group(group)
        return None

    def step_group(self, group: AdamParamGroup) -> None:
        # Under LayerDrop, parameters have different step counts.
        params_by_step = defaultdict(list)
        for p in group["params"]:
            if p.grad is not None:
                state = self.state[p]
                if not state:
                    state.update(step=0, exp_avg=torch.zeros_like(p))
                    state.update(exp_avg_sq=torch.zeros_like(p))
                params_by_step[state["step"]].append(p)
                state["step"] += 1
        for num_steps, params in params_by_step.items():
            self._update_params(params, num_steps, group)

    def _update_params(self, params: list[Tensor], num_steps: int, group: AdamParamGroup) -> None:
        beta1, beta2 = group["betas"]
        adamw(
            params,
            [p.grad for p in params],  # type: ignore[misc]
            [self.state[p]["exp_avg"] for p in params],
            [self.state[p]["exp_avg_sq"] for p in params],
            [],
            list(params[0].new_full((len(params),), num_steps).unbind()),
            fused=True,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            # fairseq adds epsilon before the bias correction, torch after it.
            eps=group["eps"] / math.sqrt(1 - beta2 ** (num_steps + 1)),
            maximize=False,
        )


def install_fused_adam(optimizer: FairseqOptimizer) -> None:
    """Make `--optimizer adam` use FusedAdam, also inside an fp16 wrapper. Ignore others."""
    inner = getattr(optimizer, "fp32_optimizer", optimizer)
    if type(inner) is not FairseqAdam or type(inner.optimizer) is not Adam:
        return
    if not inner.cfg.use_old_adam:
        fused = FusedAdam(inner.param_groups)  # the groups carry their hyperparameters
        fused.state = inner.optimizer.state
        inner.optimizer = fused
        inner.clip_grad_norm = partial(clip_grad_norm, inner)


def clip_grad_norm(
    optimizer: FairseqOptimizer,
    max_norm: float,
    aggregate_norm_fn: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    params_with_grad = [p for p in optimizer.params if p.grad is not None]
    is_unsupported = any(hasattr(p, "expert") or p.dtype != torch.float32 for p in params_with_grad)
    if aggregate_norm_fn or is_unsupported:
        return FairseqAdam.clip_grad_norm(optimizer, max_norm, aggregate_norm_fn)
    norm = torch.nn.utils.get_total_norm([p.grad for p in params_with_grad], foreach=True)
    if max_norm > 0:
        torch.nn.utils.clip_grads_with_norm_(params_with_grad, max_norm, norm, foreach=True)
    return norm
