"""Training pairs that also occur in valid or test."""

import json
import unicodedata

import pytest

from selfkd_plugin.cli.main import main
from selfkd_plugin.text.data_directory import DataDirectory
from selfkd_plugin.text.indexed_dataset import DatasetReader
from selfkd_plugin.text.overlap import find_overlap

TRAIN = [("eins", "one"), ("fünf", "five"), ("drei", "three"), ("eins", "one"), ("vier", "four")]
VALID = [("eins", "one"), ("vier", "for")]
TEST = [("neun", "nine"), (unicodedata.normalize("NFD", " fünf\r"), "five")]


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split, pairs in ("train", TRAIN), ("valid", VALID), ("test", TEST):
        sources, targets = zip(*pairs, strict=True)
        french = [f"{split} {target}" for target in targets]
        for language, lines in ("de", sources), ("en", targets), ("fr", french):
            (tmp_path / f"{split}.{language}").write_bytes("\n".join(lines).encode())


def run_prepare(flags, languages="-s de -t en"):
    return main(f"prepare {languages} --train train --out data {flags}".split())


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_overlapping_training_pairs_are_dropped_and_counted(capsys):
    assert run_prepare("--valid valid --test test") == 0
    assert "3 that are also in valid or test" in capsys.readouterr().err
    directory = DataDirectory.open("data")
    counts = directory.manifest.pairs
    assert [counts[split]["kept"] for split in ("train", "valid", "test")] == [2, 2, 2]
    assert counts["train"]["overlap"] == 3
    assert len(DatasetReader(directory.get_dataset_prefix("train", "de"))) == 2
    assert find_overlap(directory, "valid") == find_overlap(directory, "test") == [False, False]


def test_keep_overlap_keeps_pairs_and_is_stored_in_the_manifest(capsys):
    assert run_prepare("--valid valid --test test --keep-overlap") == 0
    for languages in ("de", "en"), ("en", "de"):
        directory = DataDirectory.open("data", *languages)
        assert find_overlap(directory, "valid") == [True, False]
        assert find_overlap(directory, "test") == [False, True]
    assert run_prepare("--valid valid --test test") == 1
    assert "different --keep-overlap" in capsys.readouterr().err


def test_overlap_is_computed_for_each_language_pair():
    assert run_prepare("--valid valid --test test", "--pairs de-en de-fr") == 0
    counts = DataDirectory.open("data", "de", "en").manifest.pairs
    assert (counts["train.de-en"]["overlap"], counts["train.de-fr"]["overlap"]) == (3, 0)


def test_train_as_valid_is_an_error_that_names_the_flag(tmp_path, capsys):
    assert run_prepare("--valid train") == 1
    assert "--keep-overlap" in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("subword", ["sentencepiece", "subword-nmt"])
@pytest.mark.parametrize("languages", ["-s de -t en", "--pairs de-en de-fr"])
def test_update_test_changes_only_the_test_files(tmp_path, subword, languages):
    flags = f"--valid valid --subword {subword}"
    assert run_prepare(f"{flags} --test test --update-test", languages) == 1
    assert run_prepare(flags, languages) == 0
    before = read_files(tmp_path / "data")
    del before["selfkd.json"]
    for prefix, expected in ("valid", [False, False]), ("test", [False, True]):
        assert run_prepare(f"{flags} --test {prefix} --update-test", languages) == 0
        assert find_overlap(DataDirectory.open("data", "de", "en"), "test") == expected
    updated = read_files(tmp_path / "data")
    assert before.items() <= updated.items()

    assert run_prepare(f"{flags} --test test --overwrite", languages) == 0
    rebuilt = read_files(tmp_path / "data")
    assert rebuilt.keys() == updated.keys()
    test_files = [name for name in rebuilt if "test" in name]
    assert test_files
    assert all(rebuilt[name] == updated[name] for name in test_files)


def test_manifest_without_keep_overlap_keeps_its_training_pairs(tmp_path, capsys):
    assert run_prepare("--valid valid --keep-overlap") == 0
    manifest = json.loads((path := tmp_path / "data" / "selfkd.json").read_bytes())
    del manifest["settings"]["keep_overlap"]
    path.write_text(json.dumps(manifest, indent=2) + "\n")
    before = read_files(path.parent)
    (path.parent / "train.de-en.de.bin").unlink()
    assert run_prepare("--valid valid") == 0
    assert "valid: 1 pairs also occur in the training data" in capsys.readouterr().err
    assert read_files(path.parent) == before
