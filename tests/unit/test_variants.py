"""The recurrent decoder and the language-aware layers, against the reference."""

from argparse import Namespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import reference
from factories import (
    VOCAB_SIZE,
    assert_half_precision_close,
    compute_gradients,
    compute_max_relative_error,
    make_batch,
    make_model,
    make_pairs,
    make_task,
)
from selfkd_plugin.errors import UserError
from selfkd_plugin.generation.beam_search import BeamGenerator
from selfkd_plugin.losses.self_distillation import SelfKDSettings
from selfkd_plugin.modules.layout import PackedLayout

FIRST_TAG = VOCAB_SIZE - 4
LANGUAGE_AWARE = {"language_aware_norm": True, "language_aware_transform": True}
VARIANTS = {
    "mhplstm": {"arch": "selfkd_mhplstm"},
    "mhplstm, pre-norm": {"arch": "selfkd_mhplstm", "pre_norm": True},
    "language-aware": LANGUAGE_AWARE,
    "language-aware, pre-norm": {**LANGUAGE_AWARE, "pre_norm": True},
    "both": {"arch": "selfkd_mhplstm", **LANGUAGE_AWARE},
}
PAIRS = [
    (torch.cat([torch.tensor([FIRST_TAG + language]), source]), target)
    for language, (source, target) in zip((2, 0, 2, 3), make_pairs(), strict=True)
]


def make_perturbed_model(device, **flags):
    task = make_task()
    task.prepends_language_tag = True
    task.src_dict.symbols[FIRST_TAG:] = [f"<2{name}>" for name in "abcd"]
    model = make_model(device=device, task=task, **flags)
    with torch.no_grad():  # the initial values are equal for all languages and cells
        for name, weight in model.named_parameters():
            if any(part in name for part in ("norm", "transform", "first_cell", "bias")):
                weight += 0.2 * torch.randn_like(weight)
    return model


@pytest.fixture(params=VARIANTS.values(), ids=VARIANTS)
def flags(request):
    return request.param


@pytest.mark.parametrize("left_pad", [False, True])
def test_gradients_with_distillation_match_the_reference(flags, left_pad, device):
    model = make_perturbed_model(device, **flags)
    batch = make_batch(PAIRS, device, left_pad_source=left_pad, left_pad_target=left_pad)
    actual, log = compute_gradients(model, [batch], SelfKDSettings())
    shape = {"heads": 2, "pre_norm": flags.get("pre_norm", False)}
    expected, totals = reference.compute_gradients(
        model.state_dict(), PAIRS, reference.ReferenceSettings(), FIRST_TAG, **shape
    )
    assert compute_max_relative_error(actual, expected) < 5e-5
    assert float(log["kd_pearson"]) == pytest.approx(totals["pearson"], rel=1e-4)


def test_half_precision_gradients_are_close_to_fp32(flags, device):
    model, batch = make_perturbed_model(device, **flags), make_batch(PAIRS, device)
    expected, _ = compute_gradients(model, [batch], None)
    bf16_gradients, _ = compute_gradients(model, [batch], None, autocast=torch.bfloat16)
    assert_half_precision_close(bf16_gradients, expected, 0.25)
    fp16_gradients, _ = compute_gradients(model.half(), [batch], None)
    assert_half_precision_close(fp16_gradients, expected, 0.1)


@pytest.mark.parametrize("search", [{}, {"beam": 1}, {"no_repeat_ngram_size": 2}], ids=str)
def test_incremental_scores_match_teacher_forced_scores(flags, search, device):
    """Beams are reordered, and sentences leave the batch at different steps."""
    model, task, batch = (
        make_perturbed_model(device, **flags).eval(),
        make_task(),
        make_batch(PAIRS, device),
    )
    settings = {"beam": 4, "max_len_a": 2, "max_len_b": 4, **search}
    generator = task.build_generator([model], Namespace(**settings))
    assert isinstance(generator, BeamGenerator) == ("no_repeat_ngram_size" not in search)
    batch_hypotheses = task.inference_step(generator, [model], batch)
    assert all(batch_hypotheses)
    for source, hypotheses in zip(batch["net_input"]["src_tokens"], batch_hypotheses, strict=True):
        encoder_output = model.encoder.encode(source[None])[0]
        for tokens, scores in ((h["tokens"], h["positional_scores"]) for h in hypotheses):
            layout = PackedLayout.from_lengths(tokens.new_tensor([len(tokens)]))
            expected = model.decoder.forward_teacher_forced(
                tokens, layout, encoder_output
            ).gather_log_probs(tokens)
            assert_close(scores, expected, atol=1e-4, rtol=1e-4)


class OutputSizeRecorder(TorchDispatchMode):
    """Records the number of elements that each operation returns."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.sizes += [result.numel()] if torch.is_tensor(result) else []
        return result


@torch.no_grad()
def test_recurrent_step_cost_is_constant(device):
    model, source = (
        make_perturbed_model(device, arch="selfkd_mhplstm").eval(),
        PAIRS[0][0][None].to(device),
    )
    cache, steps = model.decoder.init_cache(model.encoder.encode(source)[0], 2), []
    for _ in range(30):
        with OutputSizeRecorder() as recorder:
            model.decoder.decode_step(source[0, :2], cache)
            cache.reorder_beams(source.new_tensor([[1, 1]]))
        steps.append(recorder.sizes)
    assert steps[0] == steps[-1] != []


def test_language_transform_allocates_no_per_token_matrix(device):
    transform = make_perturbed_model(device, **LANGUAGE_AWARE).encoder.transform
    rows = torch.randn(200, 16, device=device, requires_grad=True)
    with OutputSizeRecorder() as recorder:
        transform(rows, torch.arange(200, device=device) % 4, None).sum().backward()
    assert max(recorder.sizes) == rows.numel()


def test_language_aware_layers_need_the_multilingual_task():
    with pytest.raises(UserError, match="--language-aware-norm needs --task selfkd_multi"):
        make_model(**LANGUAGE_AWARE)
