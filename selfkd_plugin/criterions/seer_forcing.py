"""The objective of --seer-forcing."""

from typing import NamedTuple

from ..losses.cross_entropy import CrossEntropyOutput
from ..losses.joint_cross_entropy import JointLossWeights, fused_linear_joint_cross_entropy
from .output_objective import AUXILIARY_NLL_KEY, ForwardPass


class SeerForcingObjective(NamedTuple):
    """alpha CE(p) + CE(p_seer) - (1 - alpha) sum_v p_seer(v) log p(v), with p_seer(v) detached.

    The model must have a SeerDecoder as its `seer_decoder`.
    """

    alpha: float = 0.5

    def compute_loss(self, forward_pass: ForwardPass) -> CrossEntropyOutput:
        model, inputs, model_output = forward_pass[:3]
        features, weight = model_output.logits
        layout = inputs.target_layout
        seer_features = model.seer_decoder(
            model.decoder, inputs.prev_output_tokens, layout, model_output.encoder_output
        )
        loss_weights = JointLossWeights(2, weight)
        loss_weights.cross_entropy[0].fill_(self.alpha)
        loss_weights.add_soft_target(teacher=1, student=0, weight=1 - self.alpha)
        output, nll_sums = fused_linear_joint_cross_entropy(
            [features, seer_features],
            weight,
            layout.pack(inputs.target),
            forward_pass.label_smoothing,
            loss_weights,
            forward_pass.loss_scale,
            forward_pass.count_correct,
        )
        forward_pass.logging_output[AUXILIARY_NLL_KEY] = nll_sums[1]
        return output
