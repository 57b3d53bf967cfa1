"""The analyses that compare checkpoints."""

import json

import pytest
import sacrebleu
import torch

import reference
from factories import make_batch, make_model, make_pairs
from selfkd_plugin import Translator
from selfkd_plugin.analysis.contrastive import compute_mean_log_probs
from selfkd_plugin.analysis.length import compute_bleu_by_length
from selfkd_plugin.analysis.probe import LayerProbes
from selfkd_plugin.cli.main import main
from selfkd_plugin.errors import UserError
from selfkd_plugin.text.contrastive import read_contrastive_examples
from selfkd_plugin.workflows.analyze import analyze_contrastive, analyze_length, analyze_probe

SOURCE = "Lo kano grando las katas videt."
CORRECT, INCORRECT = "The big dog sees the cats.", "The big dog see the cats."


@pytest.fixture(scope="module")
def model_paths(demo_run):
    return demo_run[0] / "data", [demo_run[0] / "model.pt"]


def test_length_buckets_have_the_papers_edges():
    references = [f"a b c d {n}" for n in range(5)]
    lines = ["a b c d e", *references[1:]]
    table = compute_bleu_by_length([14, 15, 29, 45, 1], references, {"x": [lines]}, "13a")
    short = sacrebleu.corpus_bleu(lines[::4], [references[::4]]).score
    assert table.counts == [2, 2, 0, 1]
    assert table.systems["x"] == pytest.approx([short, 100, None, 100])


def test_length_analysis_scores_the_checkpoints_translations(model_paths, tmp_path):
    (table,) = analyze_length(*model_paths, tmp_path / "length.png")
    sides = [
        (model_paths[0] / f"reference.test.{x}").read_text().splitlines() for x in ("src", "tgt")
    ]
    translator = Translator(model_paths[0], model_paths[1])
    short = [p for p in zip(*sides, strict=True) if (translator.engine.count_tokens(p[:1])[0] < 15)]
    sources, references = zip(*short, strict=True)
    bleu = sacrebleu.corpus_bleu(translator.translate(sources), [references]).score
    assert next(iter(table.systems.values()))[0] == pytest.approx(bleu)
    assert (tmp_path / "length.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("pre_norm", [False, True])
def test_probes_and_sentence_scores_match_the_reference(pre_norm):
    model, pairs = make_model(depth=2, pre_norm=pre_norm).eval().requires_grad_(False), make_pairs()
    probes, batch = LayerProbes(model), make_batch(pairs)
    for weight in probes.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    padded = batch["net_input"]["src_tokens"], batch["target"]
    loss = torch.stack([output.loss for output in probes(model, padded)]).sum()
    reference_model = reference.ReferenceTransformer(
        reference.to_float64(model.state_dict()), 2, pre_norm
    )
    expected, means = 0, []
    for source, target in pairs:
        encoder = reference_model.run_stack("encoder", source)
        logits, decoder = reference_model.compute_logits(encoder[2], target)
        means.append(-reference.label_smoothed_loss(logits, target, 0).item() / len(target))
        heads = [
            head
            for k in (0, 1)
            for head in reference_model.attention_weights[f"decoder.layers.{k}.encoder_attn"]
        ]
        if pre_norm:
            encoder[1] = reference_model.apply_norm("encoder.layer_norm", encoder[1])
            decoder[1] = reference_model.apply_norm("decoder.layer_norm", decoder[1])
        states = [
            sum(w * head for w, head in zip(scores.double().softmax(0), heads, strict=True)) @ rows
            for scores, rows in zip(probes.head_scores, encoder.values(), strict=True)
        ]
        for rows, matrix in zip([*states, *decoder.values()], probes.matrices, strict=True):
            logits = (
                rows
                @ matrix.double()
                @ reference_model.weights["decoder.output_projection.weight"].T
            )
            expected += reference.label_smoothed_loss(logits, target, 0)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = (torch.autograd.grad(x, list(probes.parameters())) for x in (loss, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    actual = compute_mean_log_probs(model, *padded)
    assert actual == pytest.approx([means[i] for i in batch["id"]], rel=1e-5)


def test_probe_training_raises_the_encoder_accuracy(model_paths, tmp_path):
    def compute_accuracies(updates):
        tables = analyze_probe(*model_paths, tmp_path / "probe.svg", updates=updates)
        return [next(iter(table.systems.values())) for table in tables]

    (before, _), (encoder, decoder) = compute_accuracies(1), compute_accuracies(30)
    assert encoder[-1] > before[-1] + 10
    assert decoder[-1] > 95


def test_contrastive_accuracy_by_type_and_distance(model_paths, tmp_path, capsys):
    def make_entry(reference, *errors):
        keys = "contrastive", "type", "distance"
        errors = [dict(zip(keys, error, strict=False)) for error in errors]
        return {"source": SOURCE, "reference": reference, "origin": "test", "errors": errors}

    agreement = "subj_verb_agreement"
    entries = [
        make_entry(
            CORRECT, (INCORRECT, agreement, 1), (INCORRECT, agreement, 16), (CORRECT, "$a tie$")
        ),
        make_entry(
            INCORRECT, (CORRECT, agreement, 15), (CORRECT, agreement, 40), (CORRECT, agreement)
        ),
    ]
    (tmp_path / "set.json").write_text(json.dumps(entries), "utf-8-sig")
    by_type, by_distance = analyze_contrastive(
        *model_paths, tmp_path / "set.json", tmp_path / "c.pdf"
    )
    assert (by_type.rows, *by_type.systems.values()) == (["$a tie$", agreement], [0, 40])
    assert [*by_distance.systems.values()] == [[100, *[None] * 13, 0, 50]]

    (tmp_path / "verbs").mkdir()
    for name, line in ("src.x", SOURCE), ("tgt.correct.y", CORRECT), ("tgt.incorrect.y", INCORRECT):
        (tmp_path / "verbs" / name).write_text(line)
    flags = "--path", model_paths[1][0], "--set", tmp_path, "--out", tmp_path / "c.png"
    assert main(["analyze", "contrastive", *map(str, (model_paths[0], *flags))]) == 0
    assert capsys.readouterr().out.splitlines()[2].split() == ["verbs", "1", "100.00"]


def test_shared_contrastive_files_yield_every_example(corpora_dir):
    examples = read_contrastive_examples(corpora_dir / "contrastive")
    assert len(examples) == 1000
    assert all(example.correct != example.incorrect for example in examples)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[{", "not JSON"),
        ("{}", "not a JSON list"),
        ("[]", "no contrastive pair"),
        ('[{"source": "a", "reference": "b"}]', "entry 1.*lacks 'errors'"),
        ('[{"source": "a", "reference": 1, "errors": []}]', "reference must be a string, got int"),
    ],
)
def test_malformed_contrastive_set_is_rejected(tmp_path, text, message):
    (tmp_path / "set.json").write_text(text)
    with pytest.raises(UserError, match=message):
        read_contrastive_examples(tmp_path / "set.json")
