"""The plugin's beam search and KV cache, compared with fairseq's search on fairseq's model."""

from argparse import Namespace

import pytest
import torch

from factories import assert_hypotheses_equal, make_batch, make_model, make_pairs, make_task
from selfkd_plugin.generation import beam_search
from selfkd_plugin.generation.beam_search import BeamGenerator
from selfkd_plugin.ops.topk import select_top_candidates, topk_rows

PAIRS = make_pairs([(length, 4) for length in (9, 2, 5, 5, 1, 7, 3, 12)])


def run_search(arch, device, pairs=PAIRS, seeds=(1,), pre_norm=False, prefix=False, **flags):
    models = [make_model(arch, device, seed, pre_norm=pre_norm).eval() for seed in seeds]
    for model in models:
        with torch.no_grad():  # so that sentences end, at different steps
            model.decoder.output_projection.weight[2] *= 2.5
    task, batch = make_task(), make_batch(pairs, device)
    generator = task.build_generator(models, Namespace(**{"beam": 4, "max_len_b": 30, **flags}))
    torch.manual_seed(0)
    tokens = batch["target"][:, :2] if prefix else None
    actual = task.inference_step(generator, models, batch, prefix_tokens=tokens)
    return generator, [actual[row] for row in batch["id"].argsort()]


@pytest.mark.parametrize(
    "flags",
    [
        {"beam": 1},
        {},
        {"beam": 7, "lenpen": 0.6, "pre_norm": True},
        {"seeds": (2,), "unnormalized": True, "min_len": 4},
        {"seeds": (3,), "temperature": 0.7, "unkpen": 2},
        {"seeds": (1, 2), "max_len_b": 5},
    ],
    ids=str,
)
def test_beam_search_returns_the_upstream_hypotheses(flags, device):
    generator, actual = run_search("selfkd_transformer", device, **flags)
    assert isinstance(generator, BeamGenerator)
    assert_hypotheses_equal(actual, run_search("transformer", device, **flags)[1])


@pytest.mark.parametrize(
    "flags",
    [
        {"no_repeat_ngram_size": 2},
        {"sampling": True},
        {"diverse_beam_groups": 2},
        {"prefix": True},
        {"print_alignment": "hard"},
    ],
    ids=str,
)
def test_fallback_search_strategies_match_upstream(flags, device):
    actual, expected = (
        run_search(arch, device, **flags)[1] for arch in ("selfkd_transformer", "transformer")
    )
    assert_hypotheses_equal(actual, expected)
    if "print_alignment" in flags:
        assert [h[0]["alignment"] for h in actual] == [h[0]["alignment"] for h in expected]


def test_hypotheses_do_not_depend_on_the_batch(device):
    limits = {"max_len_a": 2, "max_len_b": 3}
    _, batched = run_search("selfkd_transformer", device, **limits)
    assert len({len(hypotheses[-1]["tokens"]) for hypotheses in batched}) > 2
    unbatched = [run_search("selfkd_transformer", device, [pair], **limits)[1][0] for pair in PAIRS]
    assert_hypotheses_equal(batched, unbatched)


@pytest.mark.parametrize("vocab_size", [8, 97, 600, 4096])
def test_grouped_top_k_equals_torch_topk(vocab_size, device):
    log_probs, beam_scores = (
        torch.randn(5, 4, vocab_size, device=device),
        torch.randn(5, 4, device=device),
    )
    scores, beam_indices, tokens = select_top_candidates(log_probs, beam_scores, 8)
    expected = (log_probs + beam_scores[..., None]).flatten(1).topk(8)
    assert torch.equal(scores, expected.values)
    assert torch.equal(beam_indices * vocab_size + tokens, expected.indices)


@pytest.mark.parametrize("k", [1, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_row_wise_top_k_equals_torch_topk(k, dtype, device):
    rows = torch.randn(7, 600, device=device).to(dtype)
    values, indices = topk_rows(rows, k)
    assert torch.equal(values, rows.topk(k).values)
    assert torch.equal(rows.gather(1, indices), values)
    assert topk_rows(rows[:0], k)[1].shape == (0, k)


def test_hypotheses_do_not_depend_on_the_chunks_of_the_output_layer(device, monkeypatch):
    limits = {"max_len_a": 2, "max_len_b": 3}
    _, expected = run_search("selfkd_transformer", device, **limits)
    monkeypatch.setattr(beam_search, "get_chunk_size", lambda weight: 1)
    assert_hypotheses_equal(run_search("selfkd_transformer", device, **limits)[1], expected)
