"""--seer-forcing: the flags, and the seer decoder that training adds to the model."""

from dataclasses import dataclass
from typing import Optional

from fairseq.dataclass import FairseqDataclass
from fairseq.trainer import Trainer

from ...criterions.seer_forcing import SeerForcingObjective
from ...errors import UserError
from ...flags import make_flag_field
from ...models.seer import SeerDecoder
from .base import TrainingMethod


@dataclass
class SeerForcingConfig(FairseqDataclass):
    seer_forcing: bool = make_flag_field(
        "Seer Forcing: learn from a second decoder that also reads the future target tokens", False
    )
    seer_forcing_alpha: Optional[float] = make_flag_field(
        "weight of the decoder's cross-entropy; the seer's soft targets get the rest (default: 0.5)"
    )


class SeerForcingMethod(TrainingMethod):
    name = "seer_forcing"
    options = ("alpha",)
    incompatible_fields = ("consistency_weight",)

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self.objective = SeerForcingObjective(**self.get_option_values(trainer.task.cfg))
        if self.objective.alpha > 1:
            raise UserError(f"--seer-forcing-alpha must be from 0 to 1, got {self.objective.alpha}")
        if trainer.is_fsdp:
            raise UserError("--seer-forcing does not support --ddp-backend fully_sharded")
        model = trainer.get_model()
        weight = next(model.parameters())
        model.seer_decoder = SeerDecoder(model.decoder).to(weight.device, weight.dtype)

    def build_objective(self, update_num: int, is_dry_run: bool) -> SeerForcingObjective:
        return self.objective
