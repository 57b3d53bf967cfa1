"""--store-ema: the exponential moving average (EMA) of the weights."""

import torch
from fairseq.dataclass.configs import EMAConfig
from fairseq.models.ema import EMA
from fairseq.trainer import Trainer
from torch import nn


class FusedEMA(EMA):
    """fairseq's EMA, in fp32 and in one fused call.

    fairseq's own decays a tied embedding once for each of its names, rounds most updates away in
    fp16, and resets its --ema-update-freq counter on a resume.
    """

    def __init__(self, model: nn.Module, config: EMAConfig, device: torch.device) -> None:
        super().__init__(model, config, device)
        self.ema_state = self.model.state_dict()
        state = model.state_dict(keep_vars=True)
        # One entry for each tensor, however many names it has.
        canonical_names = {id(tensor): name for name, tensor in reversed(state.items())}
        aliases = {name: canonical_names[id(tensor)] for name, tensor in state.items()}
        self.model_tensors = {
            name: state[name]
            for name in canonical_names.values()
            if state[name].is_floating_point() and not name.endswith("version")
        }
        for name in self.fp32_params:
            self.fp32_params[name] = self.fp32_params[aliases[name]]

    @torch.no_grad()
    def step(self, new_model: nn.Module, updates: int) -> None:
        config = self.config
        self.decay = 0 if updates < config.ema_start_update else config.ema_decay
        if updates % config.ema_update_freq:
            return
        averages = [(self.fp32_params or self.ema_state)[name] for name in self.model_tensors]
        pairs = zip(self.model_tensors.values(), averages, strict=True)
        weights = [weight.to(average.dtype) for weight, average in pairs]
        torch._foreach_lerp_(averages, weights, 1 - self.decay)
        if self.fp32_params:
            torch._foreach_copy_([self.ema_state[name] for name in self.model_tensors], averages)


def install_fused_ema(trainer: Trainer) -> None:
    """Make the trainer build a FusedEMA where it would build fairseq's."""
    config = trainer.cfg.ema
    if not config.store_ema:
        return
    config.ema_fp32 = config.ema_fp32 or trainer.cfg.common.fp16

    def build_ema() -> None:
        trainer._ema = FusedEMA(trainer.get_model(), config, trainer.device)

    trainer._build_ema = build_ema
