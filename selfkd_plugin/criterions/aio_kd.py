"""The objective of --aio-kd, whose students are the first layers of the model."""

from typing import NamedTuple

from torch import Tensor

from ..losses.aio_kd import NUM_STUDENTS, AIOKDSettings, build_aio_kd_weights
from ..losses.cross_entropy import CrossEntropyOutput
from ..losses.joint_cross_entropy import fused_linear_joint_cross_entropy
from ..models.transformer import SelfKDTransformer
from ..modules.layout import PackedLayout, SequenceLayout
from ..modules.varlen import ModelInputs
from .output_objective import AUXILIARY_NLL_KEY, ForwardPass


class AIOKDObjective(NamedTuple):
    student_depths: tuple[tuple[int, int], ...]  # (encoder layers, decoder layers) of each student
    settings: AIOKDSettings = AIOKDSettings()

    def compute_loss(self, forward_pass: ForwardPass) -> CrossEntropyOutput:
        """Under R-Drop the whole model makes two passes, and each student still makes one."""
        inputs, (teacher_features, weight) = forward_pass.inputs, forward_pass.output.logits
        teacher_passes = [teacher_features]
        if forward_pass.rdrop_weight:
            inputs, teacher_passes = _slice_first_half(inputs), list(teacher_features.chunk(2))
        student_passes = [
            _run_student(forward_pass.model, inputs, *depths) for depths in self.student_depths
        ]
        features = [teacher_passes[0], *student_passes, *teacher_passes[1:]]
        target = inputs.target_layout.pack(inputs.target)
        arguments = features, weight, target, forward_pass.label_smoothing
        loss_weights = build_aio_kd_weights(*arguments, self.settings, forward_pass.rdrop_weight)
        output, nll_sums = fused_linear_joint_cross_entropy(
            *arguments, loss_weights, forward_pass.loss_scale, forward_pass.count_correct
        )
        forward_pass.logging_output[AUXILIARY_NLL_KEY] = nll_sums[1 : 1 + NUM_STUDENTS].mean()
        return output


def _run_student(
    model: SelfKDTransformer, inputs: ModelInputs, encoder_depth: int, decoder_depth: int
) -> Tensor:
    """Return the input of the output projection, (num_tokens, dim)."""
    encoder_output, _, _ = model.encoder.encode(
        inputs.src_tokens, inputs.source_layout, depth=encoder_depth
    )
    return model.decoder.decode(
        inputs.prev_output_tokens, inputs.target_layout, encoder_output, depth=decoder_depth
    ).features


def _slice_first_half(inputs: ModelInputs) -> ModelInputs:
    """Return the first copy of a batch that contains each sentence pair twice."""
    batch_size = len(inputs.target) // 2

    def slice_layout(layout: SequenceLayout) -> PackedLayout:
        assert isinstance(layout, PackedLayout)
        num_tokens = len(layout.token_indices) // 2
        return PackedLayout(
            layout.non_pad_mask[:batch_size],
            layout.token_indices[:num_tokens],
            None if layout.first_tokens is None else layout.first_tokens[:num_tokens],
        )

    return ModelInputs(
        inputs.src_tokens[:batch_size],
        inputs.prev_output_tokens[:batch_size],
        inputs.target[:batch_size],
        slice_layout(inputs.source_layout),
        slice_layout(inputs.target_layout),
    )
