"""Factories of miniature tasks, models and batches, and the comparison of gradients."""

from argparse import Namespace

import torch
from fairseq import models, utils
from fairseq.data import Dictionary, LanguagePairDataset
from omegaconf import OmegaConf
from torch.testing import assert_close

from selfkd_plugin import registration  # noqa: F401
from selfkd_plugin.compat.fairseq_0_12_2 import is_fastpath_parameter
from selfkd_plugin.criterions.self_distillation import SelfKDCrossEntropy
from selfkd_plugin.criterions.step_context import StepContext
from selfkd_plugin.data.augmentation import BatchAugmenter
from selfkd_plugin.tasks.translation import SelfKDTranslationConfig, SelfKDTranslationTask

VOCAB_SIZE = 48
ARCHITECTURES = ["selfkd_transformer", "transformer"]


def make_task(**flags):
    dictionary = Dictionary()
    for index in range(VOCAB_SIZE - len(dictionary)):
        dictionary.add_symbol(f"w{index}")
    flags = {"precision": "fp32", "fp16": False, "amp": False, "bf16": False, **flags}
    cfg = OmegaConf.merge(SelfKDTranslationConfig(), flags)
    return SelfKDTranslationTask(cfg, dictionary, dictionary)


def make_model(
    arch="selfkd_transformer", device="cpu", seed=1, depth=3, pre_norm=False, task=None, **flags
):
    settings = {
        "encoder_embed_dim": 16,
        "encoder_ffn_embed_dim": 24,
        "dropout": 0.0,
        **{f"{stack}_layers": depth for stack in ("encoder", "decoder")},
        **{f"{stack}_attention_heads": 2 for stack in ("encoder", "decoder")},
        **{f"{stack}_normalize_before": pre_norm for stack in ("encoder", "decoder")},
        **flags,
    }
    torch.manual_seed(seed)
    model = models.build_model(Namespace(arch=arch, **settings), task or make_task())
    for name in filter(is_fastpath_parameter, model.state_dict()):  # on fairseq 0.12.2
        layer, _, attribute = name.rpartition(".")
        delattr(model.get_submodule(layer), attribute)
    return model.to(device)


def make_pairs(lengths=((5, 3), (2, 6), (7, 4), (1, 1)), seed=0):
    generator = torch.Generator().manual_seed(seed)

    def make_sentence(length):
        tokens = torch.randint(4, VOCAB_SIZE, (length - 1,), generator=generator)
        return torch.cat([tokens, torch.tensor([2])])

    return [(make_sentence(source), make_sentence(target)) for source, target in lengths]


def make_batch(pairs, device="cpu", **padding):
    sources, targets = zip(*pairs, strict=True)
    dictionary = make_task().src_dict
    sizes = [[len(sentence) for sentence in side] for side in (sources, targets)]
    dataset = LanguagePairDataset(
        sources, sizes[0], dictionary, targets, sizes[1], dictionary, **padding
    )
    batch = dataset.collater([dataset[i] for i in range(len(pairs))])
    batch["target"] = batch["target"].to(device)
    batch["net_input"] = {name: x.to(device) for name, x in batch["net_input"].items()}
    return batch


def make_augmenter(limits=(1024, 1024), **flags):
    return BatchAugmenter(make_task(**flags), limits)


def make_augmented_batch(pairs, device="cpu", varlen=False, distinct_passes=False, **flags):
    """Return a task's first batch, and the packed pairs of its forward passes.

    `distinct_passes` reverses the second pass's source, so that the passes differ without dropout.
    """
    augmenter = make_augmenter(**flags)
    passes = augmenter.make_pairs(make_batch(pairs), 0, duplicate="consistency_weight" in flags)
    if distinct_passes:
        source = passes[1].source
        passes[1] = passes[1]._replace(source=source._replace(tokens=source.tokens[::-1]))
    return utils.apply_to_sample(lambda x: x.to(device), augmenter.collate(passes, varlen)), passes


def compute_gradients(
    model,
    batches,
    self_kd_config,
    scale=1.0,
    autocast=None,
    criterion_class=SelfKDCrossEntropy,
    smoothing=0.1,
    **step_fields,
):
    """Return the gradients accumulated over `batches`, and the last logging output."""
    device = next(model.parameters()).device
    criterion = criterion_class(make_task(), False, smoothing)
    model.train().zero_grad()
    for batch in batches:
        with (
            criterion.use_step_context(StepContext(self_kd_config, scale or 1.0, **step_fields)),
            torch.autocast(device.type, autocast, enabled=autocast is not None),
        ):
            loss, _, logging_output = criterion(model, batch)
        loss *= scale  # 0 for a dummy batch, as in fairseq
        loss.backward()
    parameters = model.named_parameters(remove_duplicate=False)
    return {
        name: p.grad.cpu().double() for name, p in parameters if p.grad is not None
    }, logging_output


def compute_max_relative_error(actual, expected):
    """Return the maximum over tensors of max|actual - expected| / max|expected|.

    Both dicts must have the same keys, and an all-zero tensor in `actual` has an error of 1. A
    tensor whose true value is zero has no scale, so it is divided by the largest of any tensor.
    """
    assert expected, "no tensors to compare"
    assert actual.keys() == expected.keys()
    scales = {name: tensor.abs().max() for name, tensor in expected.items()}
    largest_scale, errors = max(scales.values()), []
    for name, scale in scales.items():
        # A key bias shifts all scores of a query equally, so its gradient is only rounding error.
        is_zero = scale == 0 or str(name).endswith("k_proj.bias")
        difference = (actual[name] - expected[name]).abs().max()
        errors.append(difference / (largest_scale if is_zero else scale))
    return float(torch.stack(errors).max())  # unlike Python's max, this propagates NaN


def assert_half_precision_close(actual, expected, tolerance):
    """Bound each tensor's error by 0.5, and the error of their concatenation by `tolerance`.

    Rounding can switch a ReLU on or off, which changes a miniature layer's gradient by up to 25%.
    """
    assert compute_max_relative_error(actual, expected) < 0.5
    concatenated = (
        {"all": torch.cat([tensors[name].flatten() for name in expected])}
        for tensors in (actual, expected)
    )
    assert compute_max_relative_error(*concatenated) < tolerance


def assert_hypotheses_equal(actual, expected):
    assert expected and all(expected)
    for actual_nbest, expected_nbest in zip(actual, expected, strict=True):
        assert [h["tokens"].tolist() for h in actual_nbest] == [
            h["tokens"].tolist() for h in expected_nbest
        ]
        for key in "score", "positional_scores":
            pair = ([h[key] for h in side] for side in (actual_nbest, expected_nbest))
            assert_close(*pair, atol=1e-4, rtol=1e-4, check_device=False)
