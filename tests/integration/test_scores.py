"""Scores, n-best lists, sampling and `selfkd rescore`, on the trained models of tests/fixtures."""

import json
import math
import re
import shlex
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from checkpoint_helpers import unpack_stored_models
from selfkd_plugin import Translator
from selfkd_plugin.cli.main import main
from selfkd_plugin.errors import UserError

ADAM, MUON, NAT, MULTI = (
    f"checkpoints/{name}/checkpoint_last.pt" for name in ("adam", "muon", "nat", "multi")
)
EXPORTS = ["export-fairseq", "export-ctranslate2"]
SOURCES = ["Las musas nigras la vulpa nigra sekven.", "Los kanos felisos los viros amen."]


@pytest.fixture(scope="module")
def stored_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    unpack_stored_models(directory)
    return directory


@pytest.fixture(autouse=True)
def enter_stored_dir(stored_dir, monkeypatch):
    monkeypatch.chdir(stored_dir)


@pytest.fixture
def run_command(capsys):
    """Return a function that runs `selfkd` in process, and returns its stdout lines and stderr."""

    def run(command, *arguments, status=0):
        actual_status = main([*shlex.split(command), *map(str, arguments), "--precision", "fp32"])
        stdout, stderr = capsys.readouterr()
        assert actual_status == status, stderr
        return stdout.splitlines(), stderr

    return run


def load_translator(data, path=None, **options):
    if data == "export-ctranslate2":
        pytest.importorskip("ctranslate2")
    return Translator(data, path, cpu=True, precision="fp32", **options)


def list_fields(results, name):
    return [getattr(result, name) for result in results]


@pytest.mark.parametrize("lenpen", [0, 1])
def test_engines_return_the_same_nbest_list_and_scores(lenpen):
    translators = [load_translator(data, nbest=3, lenpen=lenpen) for data in EXPORTS]
    outputs = [translator.translate_nbest(SOURCES) for translator in translators]
    for expected, actual in zip(*outputs, strict=True):
        assert len(set(list_fields(expected, "text"))) == 3
        assert list_fields(actual, "text")[:2] == list_fields(expected, "text")[:2]
        scores = list_fields(expected, "score")
        assert scores == sorted(scores, reverse=True)
        assert list_fields(actual, "score")[:2] == pytest.approx(scores[:2], abs=1e-4)
        assert scores == pytest.approx([x.log_prob / x.length**lenpen for x in expected], abs=1e-5)
    assert translators[1].translate(SOURCES) == [hypotheses[0].text for hypotheses in outputs[1]]


@pytest.mark.parametrize(
    ("data", "path", "options"),
    [
        ("data", ADAM, {"lenpen": 0.6}),
        ("data", f"{ADAM}:{MUON}", {}),
        ("data", "checkpoints/mhplstm/checkpoint_last.pt", {}),
        ("data-multi", MULTI, {"target": "rev"}),
        ("export-fairseq", None, {}),
        ("export-ctranslate2", None, {}),
        ("export-fairseq", None, {"sampling": True, "temperature": 0.3}),
        ("export-ctranslate2", None, {"sampling": True, "temperature": 0.3}),
    ],
)
def test_rescore_equals_the_score_of_the_search(data, path, options):
    translator = load_translator(data, path, **options)
    expected = [hypotheses[0] for hypotheses in translator.translate_nbest(SOURCES)]
    actual = translator.rescore(SOURCES, list_fields(expected, "text"))
    for name in "score", "log_prob", "length":
        assert list_fields(actual, name) == pytest.approx(list_fields(expected, name), abs=1e-4)


def test_rescore_equals_upstream_score_reference(cli_runner, run_command, stored_dir):
    checkpoint, data = stored_dir / "export-fairseq/model.pt", stored_dir / "data"
    flags = "--score-reference --required-batch-size-multiple 1"
    output = cli_runner.generate(checkpoint, flags, base="", data=data).output
    log2_scores = dict(re.findall(r"^H-(\d+)\t(\S+)", output, re.MULTILINE))
    expected = [float(log2_scores[str(index)]) * math.log(2) for index in range(10)]
    for export in EXPORTS:
        load_translator(export)
        lines, _ = run_command(
            f"rescore {export} --input data/reference.test.src data/reference.test.tgt"
        )
        assert list(map(float, lines)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("data", EXPORTS)
def test_sampling_is_seeded(data):
    def draw_twice(seed):
        translator = load_translator(data, sampling=True, nbest=3, seed=seed, batch_size=2)
        return translator, [translator.translate_nbest(SOURCES) for _ in range(2)]

    translator, (first, second) = draw_twice(5)
    assert first != second
    assert draw_twice(5)[1] == [first, second] != draw_twice(6)[1]
    rng_state = torch.get_rng_state()
    translator.engine.set_seed(5)
    assert translator.translate_nbest(SOURCES) == first
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("data", EXPORTS)
def test_sample_frequency_matches_the_probability(data):
    translator = load_translator(data, sampling=True, nbest=400)
    (samples,) = translator.translate_nbest(SOURCES[:1])
    ((text, count),) = Counter(list_fields(samples, "text")).most_common(1)
    probability = math.exp(translator.rescore(SOURCES[:1], [text])[0].log_prob)
    assert 0.2 < probability < 0.5
    assert count / 400 == pytest.approx(probability, abs=0.1)  # four standard deviations


@pytest.mark.parametrize("data", EXPORTS)
@pytest.mark.parametrize(
    "options", [{"sampling_topk": 1}, {"sampling_topp": 0.01}, {"temperature": 0.01}]
)
def test_narrow_sampling_is_greedy(data, options):
    outputs = load_translator(data, sampling=True, nbest=8, **options).translate_nbest(SOURCES)
    expected = load_translator(data, beam=1).translate(SOURCES)
    assert [list_fields(samples, "text") for samples in outputs] == [[x] * 8 for x in expected]


def test_line_breaks_are_kept_and_sentence_scores_are_averaged():
    translator = load_translator("export-fairseq", nbest=2, split_sentences=True)
    first, second = (hypotheses[0] for hypotheses in translator.translate_nbest(SOURCES))
    texts = ["\n{}\r\n \n{}\n".format(*SOURCES), " ".join(SOURCES)]
    expected = [f"\n{first.text}\r\n\n{second.text}\n", f"{first.text} {second.text}"]
    assert translator.translate(texts) == expected
    for best, runner_up in translator.translate_nbest(texts):
        assert best.score == pytest.approx((first.score + second.score) / 2, abs=1e-5)
        assert best.length == first.length + second.length
        assert runner_up.score < best.score


def test_non_autoregressive_nbest_lists_the_candidates():
    translator = load_translator("data-distilled", NAT, teacher_path=ADAM, candidates=5, nbest=5)
    (hypotheses,) = translator.translate_nbest(SOURCES[:1])
    assert len(set(list_fields(hypotheses, "length"))) == 5
    scores = list_fields(hypotheses, "score")
    assert scores == sorted(scores, reverse=True)


def test_translate_output_formats(run_command, tmp_path):
    (tmp_path / "in").write_text(f"{SOURCES[0]}\n\n{SOURCES[1]}\n")
    command = "translate export-fairseq", "--input", tmp_path / "in"
    texts, _ = run_command(*command)
    records = list(map(json.loads, run_command(*command, "--json", "--nbest", 5)[0]))
    assert [record["translation"] for record in records] == texts
    assert [record["source"] for record in records] == [SOURCES[0], "", SOURCES[1]]
    assert [len(record["hypotheses"]) for record in records] == [5, 1, 5]
    assert records[1]["hypotheses"] == [{"text": "", "score": 0, "log_prob": 0, "length": 0}]
    assert run_command(*command, "--nbest", 5)[0] == [
        f"{record['line']}\t{hypothesis['score']:.6f}\t{hypothesis['text']}"
        for record in records
        for hypothesis in record["hypotheses"]
    ]
    scores, actual = zip(
        *(x.split("\t") for x in run_command(*command, "--scores")[0]), strict=True
    )
    assert list(actual) == texts
    assert list(map(float, scores)) == pytest.approx([x["score"] for x in records], abs=1e-4)


def test_rescore_output_is_aligned_with_its_input(run_command, tmp_path):
    sources = [SOURCES[1], "", "kanos " * 2000, SOURCES[1], "", SOURCES[1]]
    targets = [
        "The happy dogs love the men.",
        "The dog.",
        "Dogs.",
        "",
        "",
        "The cat sees the bird.",
    ]
    for name, lines in ("a", sources), ("b", targets):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
    rows = [("tgt", "src"), *zip(targets, sources, strict=True)]
    (tmp_path / "c.tsv").write_text("".join("\t".join(row) + "\r\n" for row in rows), "utf-8-sig")

    lines, stderr = run_command("rescore export-fairseq --input", tmp_path / "a", tmp_path / "b")
    assert [line == "nan" for line in lines] == [False, False, True, False, False, False]
    assert "line 3 exceeds" in stderr
    assert float(lines[0]) > -0.2 and all(float(lines[index]) < -1 for index in (1, 3, 4, 5))
    output, _ = run_command("rescore export-fairseq --json --input", tmp_path / "c.tsv")
    records = list(map(json.loads, output))
    assert [record["target"] for record in records] == targets
    assert [f"{record['score'] or math.nan:.6f}" for record in records] == lines


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("translate export-fairseq --nbest 3 --beam 2", "--nbest must be at most --beam 2, got 3"),
        ("translate export-fairseq --sampling --beam 4", "combined with --beam 4"),
        ("translate export-fairseq --temperature 2", "--temperature 2.0 requires --sampling"),
        ("translate export-fairseq --seed 2", "--seed 2 requires --sampling"),
        ("translate export-fairseq --sampling --seed -1", "--seed must be"),
        ("translate export-fairseq --sampling --sampling-topp 2", "--sampling-topp must be"),
        ("translate export-fairseq --sampling --sampling-topk 2 --sampling-topp 1", "combined"),
        ("translate export-fairseq --tag legal", "--tag legal is not a tag"),
        (f"translate data --path {ADAM} --split test --output x --json", "combined with --json"),
        (f"translate data-distilled --path {NAT} --sampling", "requires an autoregressive"),
        (f"translate data-distilled --path {NAT} --nbest 2", "at most --candidates (1)"),
        (f"rescore data-distilled --path {NAT} --input input.src input.src", "with its teacher"),
        ("rescore export-fairseq --input input.src text/train.tgt", "match line for line"),
        ("rescore export-fairseq --input input.src missing", "missing does not exist"),
        ("rescore export-fairseq --input input.src input.src --columns 1 2", "one corpus file"),
        ("rescore export-fairseq --input input.src input.src --output input.src", "--output"),
    ],
)
def test_invalid_flags_are_rejected(run_command, command, message):
    if "--input" not in command and "--split" not in command:
        command += " --input input.src"
    content = Path("input.src").read_bytes()
    stdout, stderr = run_command(command, status=1)
    assert message in stderr and not stdout
    assert Path("input.src").read_bytes() == content


def test_rescore_rejects_lists_of_different_lengths():
    with pytest.raises(UserError, match="2 lines but `targets` has 1"):
        load_translator("export-fairseq").rescore(SOURCES, ["The dog."])


def test_ctranslate2_does_not_pad_short_targets_to_a_long_one():
    translator, batch_sizes = load_translator("export-ctranslate2"), []
    model = translator.engine.model

    def score_batch(sources, targets, **options):
        batch_sizes.append(len(targets))
        return model.score_batch(sources, targets, **options)

    translator.engine.model = SimpleNamespace(score_batch=score_batch)
    sources, targets = ["Lo kano."] * 21, ["The dog."] * 10 + ["dog " * 300] + ["The cat."] * 10
    actual = list_fields(translator.rescore(sources, targets), "score")
    expected = list_fields(load_translator("export-fairseq").rescore(sources, targets), "score")
    assert batch_sizes == [1, 20]
    assert actual == pytest.approx(expected, abs=1e-3)
