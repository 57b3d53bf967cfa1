"""The objective of --bert-kd."""

from typing import NamedTuple

from ..losses.bert_kd import BertKDSettings, TopLogits, bert_kd_loss
from ..losses.cross_entropy import CrossEntropyOutput
from .output_objective import ForwardPass


class BertKDObjective(NamedTuple):
    """The batch must have `teacher_logits`."""

    settings: BertKDSettings = BertKDSettings()

    def compute_loss(self, forward_pass: ForwardPass) -> CrossEntropyOutput:
        inputs = forward_pass.inputs
        return bert_kd_loss(
            forward_pass.output.logits,
            TopLogits(*forward_pass.sample["teacher_logits"]),
            inputs.target_layout.pack(inputs.target),
            forward_pass.label_smoothing,
            self.settings,
            forward_pass.loss_scale,
            forward_pass.count_correct,
        )
