"""`selfkd shortlist` and --shortlist, on the trained models of tests/fixtures."""

import json
import re
import shlex
from collections import Counter
from pathlib import Path

import pytest

from checkpoint_helpers import unpack_stored_models
from selfkd_plugin import Translator
from selfkd_plugin.cli.main import main
from selfkd_plugin.inference.datasets import load_dataset
from selfkd_plugin.text.dictionary import CONTROL_TOKENS, read_symbols
from selfkd_plugin.workflows import shortlist as workflow

ADAM, NAT, MULTI = (f"checkpoints/{name}/checkpoint_last.pt" for name in ("adam", "nat", "multi"))
SOURCES = ["Las musas nigras la vulpa nigra sekven.", "Los kanos felisos los viros amen."]


@pytest.fixture(scope="module")
def stored_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    unpack_stored_models(directory)
    (directory / "input").write_text("\n".join(SOURCES))
    return directory


@pytest.fixture(autouse=True)
def enter_stored_dir(stored_dir, monkeypatch):
    monkeypatch.chdir(stored_dir)


def learn_shortlist(path, flags=""):
    assert main(["shortlist", "data", "--out", str(path), *shlex.split(flags)]) == 0
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize("stride", [1, 3])
def test_candidates_are_ranked_by_observed_minus_expected_co_occurrence_count(
    stride, tmp_path, monkeypatch
):
    datasets = [load_dataset(Path(f"data/train.src-tgt.{side}")) for side in ("src", "tgt")]
    token_count = sum(dataset.sizes.sum() for dataset in datasets)
    monkeypatch.setattr(workflow, "MAX_SAMPLED_TOKENS", token_count // stride + 1)
    monkeypatch.setattr(workflow, "_BLOCK_SIZE", 7)
    record = learn_shortlist(tmp_path / "new/shortlist.json", "--frequent 4 --candidates 3")

    symbols = [*CONTROL_TOKENS, *read_symbols(Path("data/dict.tgt.txt"))]
    sources, targets = (
        [{*dataset[index].tolist()[:-1]} for index in range(0, len(dataset), stride)]
        for dataset in datasets
    )
    counts = Counter(token for target in targets for token in target)
    frequent = sorted(counts, key=lambda token: (-counts[token], token))[:4]
    expected = {}
    for key in set().union(*sources):
        matches = [target for source, target in zip(sources, targets, strict=True) if key in source]
        scores = {
            token: sum(token in target for target in matches) * len(targets) - len(matches) * count
            for token, count in counts.items()
            if token not in frequent
        }
        ranked = sorted(scores, key=lambda token: (-scores[token], token))[:3]
        expected[symbols[key]] = [symbols[token] for token in ranked if scores[token] > 0]
    assert record["frequent"] == [symbols[token] for token in frequent]
    assert record["candidates"] == {key: row for key, row in expected.items() if row}


def test_every_interface_applies_the_shortlist(tmp_path, capsys, cli_runner):
    path, options = tmp_path / "shortlist.json", {"cpu": True, "precision": "fp32", "beam": 2}
    record = learn_shortlist(path, "--frequent 20 --candidates 8")
    unrestricted = Translator("data", ADAM, **options).translate(SOURCES)
    assert Translator("data", ADAM, shortlist=path, **options).translate(SOURCES) == unrestricted

    path.write_text(json.dumps({**record, "candidates": {}}))
    expected = Translator("data", ADAM, shortlist=path, **options).translate(SOURCES)
    assert expected != unrestricted
    command = f"translate data --path {ADAM} --input input --beam 2 --cpu --precision fp32"
    assert main([*command.split(), "--shortlist", str(path)]) == 0
    assert capsys.readouterr().out.splitlines() == expected

    output = cli_runner.generate(
        Path(ADAM).resolve(), f"--shortlist {path}", data=Path("data").resolve()
    ).output
    sources, hypotheses = (re.findall(rf"^{kind}-.*\t(.*)$", output, re.M) for kind in "SH")
    assert sources
    for source, hypothesis in zip(sources, hypotheses, strict=True):
        assert {*hypothesis.split()} <= {*source.split(), *record["frequent"]}


@pytest.mark.parametrize(
    ("command", "changes", "message"),
    [
        (f"data --path {ADAM}", {"source": "tgt", "target": "src"}, "is for tgt-src"),
        (f"data --path {ADAM}", {"frequent": ["absent"]}, "has the subword 'absent'"),
        (f"data --path {ADAM}", {"candidates": {"absent": []}}, "has the subword 'absent'"),
        (f"data --path {ADAM}", {"candidates": [1]}, "candidates is missing or malformed"),
        (f"data --path {ADAM}", {"shortlist_format": 2}, "shortlist_format is 2, expected 1"),
        (f"data --path {ADAM} --sampling", {}, "requires the plain beam search"),
        (f"data --path {ADAM} --output list.json", {}, "would replace the input list.json"),
        (f"data --path {NAT}", {}, "requires the plain beam search"),
        (f"data-multi --path {MULTI} --to rev", {}, "requires a bilingual model"),
        ("export-ctranslate2", {}, "does not support --shortlist"),
    ],
)
def test_unusable_shortlist_is_rejected(command, changes, message, capsys):
    Path("list.json").write_text(json.dumps({**learn_shortlist("list.json"), **changes}))
    assert main(f"translate {command} --input input --shortlist list.json".split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"shortlist data --out {ADAM}", "would replace a checkpoint"),
        ("shortlist data --out data/dict.src.txt", "would replace the input"),
        ("shortlist data --out checkpoints", "checkpoints is a directory"),
        ("shortlist data-multi -s src -t tgt --out x.json", "is multilingual"),
        ("shortlist export-fairseq --out x.json", "has no binarised train text"),
        (f"translate data --path {ADAM} --input input --shortlist absent", "is not a file"),
    ],
)
def test_invalid_path_is_rejected(command, message, capsys):
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err


def test_training_rejects_the_flag(cli_runner, tmp_path):
    result = cli_runner.train(tmp_path, "--shortlist list.json", check=False)
    result.assert_user_error("--shortlist list.json applies to decoding")
