"""Checks that the comparison of parameter gradients cannot make.

That comparison runs with dropout off, and in it the distillation gradient is smaller than the
rounding error of half precision.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from fairseq.trainer import Trainer
from torch import Tensor

from ...losses.self_distillation import (
    STATISTIC_NAMES,
    LayerOutputs,
    SelfDistillation,
    SelfKDSettings,
)
from ...modules.attention import Attention
from ...modules.dropout import Dropout
from ...modules.layout import DenseLayout, PackedLayout
from ...modules.varlen import VarlenLayout
from ...ops.compilation import maybe_compile
from ...ops.varlen_attention import supports_attention_dropout
from ..cuda_graphs import GraphCapturer
from ..precision import get_training_dtype
from .cases import MismatchError
from .comparison import compare_tensors

CapturerFactory = Callable[[], GraphCapturer] | None  # None in eager mode

DROPOUT_RATE, RATE_TOLERANCE = 0.3, 0.03
HEADS, HEAD_DIM = 2, 32
# Masks are read from the sentences of LENGTH tokens. The last one makes a padded batch need a mask.
SENTENCE_COUNT, LENGTH, LAST_LENGTH = 12, 24, 5
DISTILLATION_TOKENS, DISTILLATION_TOLERANCE = 200, 0.05


def _capture_function(
    function: Callable[[], None], build_capturer: CapturerFactory
) -> Callable[[], None]:
    return function if build_capturer is None else build_capturer().capture(function)


@maybe_compile
def _apply_dropouts(
    qkv: Tensor, x: Tensor, attention: Attention, dropout: Dropout, layout: DenseLayout
) -> tuple[Tensor, Tensor]:
    q, k, v = layout.split_heads(qkv, 3, HEADS)
    attended = layout.merge_heads(attention.attend(layout, q, k, v, layout.key_padding_bias)[0])
    return attended, dropout(x)


def check_dropout(trainer: Trainer, build_capturer: CapturerFactory) -> None:
    """Check that each mask is the same forward and backward, and is new on each replay.

    With one-hot values, attention outputs its dropped weights. With a one-hot output gradient,
    the gradient of the values is their transpose.
    """
    device, dtype = trainer.device, get_training_dtype(trainer.task.cfg, trainer.get_model())
    if build_capturer and not supports_attention_dropout(device, dtype, HEAD_DIM):
        attention_rate = 0.0
    else:
        attention_rate = DROPOUT_RATE
    attention = Attention(HEADS * HEAD_DIM, HEADS, attention_rate, HEADS * HEAD_DIM)
    dropout = Dropout(DROPOUT_RATE)
    expected_rates = {"dropout": DROPOUT_RATE, "attention dropout": attention_rate}
    lengths = [*[LENGTH] * SENTENCE_COUNT, LAST_LENGTH]
    padded_layout = PackedLayout.from_lengths(torch.tensor(lengths, device=device))
    layout: DenseLayout = padded_layout
    if build_capturer:
        offsets = torch.tensor([*accumulate(lengths, initial=0)], device=device).int()
        is_token = torch.ones_like(padded_layout.positions, dtype=torch.bool)
        layout = VarlenLayout(offsets, padded_layout.positions, is_token, 64, 64)
    one_hot = F.one_hot(padded_layout.positions, HEAD_DIM).repeat(1, HEADS).to(dtype)
    qkv = torch.cat([torch.rand_like(one_hot), torch.rand_like(one_hot), one_hot], 1)
    x, results = torch.ones_like(one_hot), one_hot.new_empty(4, *one_hot.shape)

    def run_forward_and_backward() -> None:
        inputs = qkv.detach().requires_grad_(), x.detach().requires_grad_()
        outputs = _apply_dropouts(*inputs, attention, dropout, layout)
        qkv_grad, x_grad = torch.autograd.grad(outputs, inputs, (one_hot, x))
        with torch.no_grad():
            torch.stack([*outputs, qkv_grad.chunk(3, 1)[2], x_grad], out=results)

    replay = _capture_function(run_forward_and_backward, build_capturer)

    def draw_masks() -> dict[str, Tensor]:
        replay()
        kept = (results[:, : SENTENCE_COUNT * LENGTH] != 0).cpu()
        weights = kept.view(4, SENTENCE_COUNT, LENGTH, HEADS, HEAD_DIM)[..., :LENGTH]
        masks = {
            "dropout": (kept[1], kept[3]),
            "attention dropout": (weights[0], weights[2].transpose(1, 3)),
        }
        for name, (forward_mask, backward_mask) in masks.items():
            if not forward_mask.equal(backward_mask):
                raise MismatchError(f"{name} uses different masks forward and backward")
        return {name: forward_mask for name, (forward_mask, _) in masks.items()}

    torch.manual_seed(1)
    first_masks, second_masks = draw_masks(), draw_masks()
    torch.manual_seed(1)
    for name, reseeded_mask in draw_masks().items():
        rate, expected_rate = 1 - float(reseeded_mask.float().mean()), expected_rates[name]
        if abs(rate - expected_rate) > RATE_TOLERANCE:
            raise MismatchError(f"{name} drops {rate:.2f} of its input, not {expected_rate}")
        if expected_rate and first_masks[name].equal(second_masks[name]):
            raise MismatchError(f"{name} repeats its mask on the next replay")
        if not first_masks[name].equal(reseeded_mask):
            raise MismatchError(f"{name} draws another mask from the same seed")


def check_distillation(trainer: Trainer, build_capturer: CapturerFactory) -> None:
    """Compare the gradient that the distillation hook adds with the CPU's, on equal inputs."""
    if (settings := trainer.task.self_kd_settings) is None:
        return
    # With a small alpha, the added gradient would be below the rounding error of fp16.
    settings = replace(settings, alpha=1.0)
    model = trainer.get_model()
    shape = DISTILLATION_TOKENS, model.decoder.embed_dim
    # Distinct values, since ties in the teacher would leave the order of the features open.
    teacher = (torch.rand(shape).argsort(1) - shape[1] // 2) / 256
    states = torch.stack([teacher + torch.randn(shape), teacher, torch.randn(shape) / 1024])
    states = states.to(next(model.parameters()))
    actual, expected = torch.empty_like(states[0]), torch.empty(shape)
    _capture_function(
        lambda: _compute_distillation_grad(states, settings, actual), build_capturer
    )()
    _compute_distillation_grad(states.to("cpu", torch.float32), settings, expected)
    name = "the distillation gradient"
    compare_tensors({name: actual}, {name: expected}, DISTILLATION_TOLERANCE, "one layer")


def _compute_distillation_grad(states: Tensor, settings: SelfKDSettings, out: Tensor) -> None:
    """Write to `out` what distillation adds to the translation gradient `states[2]`."""
    leaf = states[0].detach().requires_grad_()
    student, teacher, mt_grad = leaf.clone(), states[1], states[2]
    # Under these numbers, any choice of layers has one student and one teacher.
    numbers = settings.encoder_layers or settings.decoder_layers or (1,)
    stack = LayerOutputs({min(numbers): student, max(numbers) + 1: teacher}, teacher)
    stacks = stack, LayerOutputs({}, teacher)
    distillation = SelfDistillation(
        settings, states.new_zeros(len(STATISTIC_NAMES), dtype=torch.float32)
    )
    loss = distillation.attach(
        (student * mt_grad).sum().float(), *stacks[:: 1 if settings.encoder_layers else -1]
    )
    torch.sub(torch.autograd.grad(loss, leaf)[0], mt_grad, out=out)
