"""Beam search with a shortlist, compared with fairseq's search on masked logits."""

import random
from argparse import Namespace

import pytest
import torch

from factories import assert_hypotheses_equal, make_batch, make_model, make_pairs, make_task
from selfkd_plugin.errors import UserError
from selfkd_plugin.generation import beam_search
from selfkd_plugin.text.shortlist import Shortlist

PAIRS = make_pairs([(length, 4) for length in (9, 2, 5, 5, 1, 7, 3, 12)])


def make_shortlist(frequent_count=3, candidate_count=2):
    generator, symbols = random.Random(0), make_task().tgt_dict.symbols[4:]
    candidates = {symbol: generator.sample(symbols, candidate_count) for symbol in symbols[::2]}
    return Shortlist("de", "en", generator.sample(symbols, frequent_count), candidates)


def make_models(arch, device, seeds):
    models = [make_model(arch, device, seed).eval() for seed in seeds]
    for model in models:
        with torch.no_grad():  # so that sentences end, at different steps
            model.decoder.output_projection.weight[2] *= 1.5
    return models


def search(models, pairs, device, path=None, prefix_tokens=None, precision="fp32", **flags):
    task = make_task(
        source_lang="de", target_lang="en", shortlist=path and str(path), precision=precision
    )
    generator = task.build_generator(models, Namespace(**{"beam": 3, "max_len_b": 15, **flags}))
    batch = make_batch(pairs, device)
    hypotheses = task.inference_step(generator, models, batch, prefix_tokens=prefix_tokens)
    return [hypotheses[row] for row in batch["id"].argsort()]


def list_allowed_ids(shortlist, source):
    dictionary = make_task().tgt_dict
    symbols = {*dictionary.symbols[:4], *shortlist.frequent}
    for symbol in map(dictionary.__getitem__, source):
        symbols.update([symbol], shortlist.candidates.get(symbol, ()))
    return list(map(dictionary.index, symbols))


@pytest.mark.parametrize(
    ("sizes", "seeds", "flags"),
    [
        ((3, 2), (1,), {}),
        ((3, 2), (1,), {"beam": 1}),
        ((6, 0), (2,), {"temperature": 0.7, "unkpen": 2, "min_len": 3}),
        ((3, 2), (1, 2), {"lenpen": 0.5}),
    ],
    ids=str,
)
def test_batch_returns_the_upstream_hypotheses_of_each_sentence(
    sizes, seeds, flags, device, tmp_path, monkeypatch
):
    monkeypatch.setattr(beam_search, "get_chunk_size", lambda _: 9)
    shortlist, path = make_shortlist(*sizes), tmp_path / "shortlist.json"
    shortlist.write(path)
    actual = search(make_models("selfkd_transformer", device, seeds), PAIRS, device, path, **flags)

    expected, bias = [], torch.zeros(len(make_task().tgt_dict), device=device)
    models = make_models("transformer", device, seeds)
    for model in models:
        model.decoder.output_projection.register_forward_hook(lambda _, __, x: x + bias)
    for pair in PAIRS:
        bias.fill_(-torch.inf)[list_allowed_ids(shortlist, pair[0])] = 0
        expected += search(models, [pair], device, **flags)
    assert_hypotheses_equal(actual, expected)
    assert len({len(nbest[-1]["tokens"]) for nbest in actual}) > 1  # sentences left the batch


def test_complete_shortlist_changes_nothing(device, tmp_path):
    models, path = make_models("selfkd_mhplstm", device, (1,)), tmp_path / "shortlist.json"
    make_shortlist(len(make_task().tgt_dict) - 4).write(path)
    assert_hypotheses_equal(search(models, PAIRS, device, path), search(models, PAIRS, device))


def test_bf16_search_emits_only_allowed_tokens(device, tmp_path):
    shortlist, path = make_shortlist(), tmp_path / "shortlist.json"
    shortlist.write(path)
    models = make_models("selfkd_transformer", device, (1,))
    results = search(models, PAIRS, device, path, precision="bf16")
    for (source, _), nbest in zip(PAIRS, results, strict=True):
        assert nbest[0]["score"].isfinite()
        assert {*nbest[0]["tokens"].tolist()} <= {*list_allowed_ids(shortlist, source)}


@pytest.mark.parametrize(
    ("arch", "flags"),
    [
        ("transformer", {}),
        ("selfkd_transformer", {"sampling": True}),
        ("selfkd_transformer", {"no_repeat_ngram_size": 2}),
        ("selfkd_transformer", {"score_reference": True}),
        ("selfkd_transformer", {"prefix_tokens": torch.full((len(PAIRS), 1), 5)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "".join(value),
)
def test_other_searches_are_rejected(arch, flags, device, tmp_path):
    make_shortlist().write(tmp_path / "shortlist.json")
    with pytest.raises(UserError, match="--shortlist requires the plain beam search"):
        search(make_models(arch, device, (1,)), PAIRS, device, tmp_path / "shortlist.json", **flags)
