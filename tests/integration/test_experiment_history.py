"""An experiment that has started keeps its training data and its flags."""

import shutil
from dataclasses import replace

import pytest

from selfkd_plugin.cli.main import main
from selfkd_plugin.errors import UserError
from selfkd_plugin.text.data_directory import DataDirectory
from selfkd_plugin.text.overlap import find_overlap
from selfkd_plugin.text.raw import RawText
from selfkd_plugin.text.synthetic import write_corpus
from selfkd_plugin.workflows.experiment import metadata, presets, systems
from selfkd_plugin.workflows.experiment.design import Design, resolve_design
from selfkd_plugin.workflows.experiment.run import list_pending_commands


@pytest.fixture
def design(tmp_path):
    """The first two of the three test pairs are also training pairs."""
    write_corpus(tmp_path, train=20, valid=3, test=1)
    for language in "src", "tgt":
        train, test = (tmp_path / f"{split}.{language}" for split in ("train", "test"))
        test.write_text("".join(train.read_text().splitlines(True)[:2]) + test.read_text())
    text = RawText([("src", "tgt")], *(tmp_path / split for split in ("train", "valid", "test")))
    names = "baseline", "selfkd", "custom=shallow+word-kd --dropout 0.2"
    return Design(text, tmp_path / "runs", names, flags="--clip-norm 1", cpu=True)


def replace_test_prefix(design, prefix):
    return replace(design, text=replace(design.text, test=prefix))


def prepare_experiment(design, has_checkpoint=True):
    """Write the records and run the printed `selfkd prepare` commands, but train nothing."""
    planned = list_pending_commands(design)
    design.out.mkdir(exist_ok=True)
    metadata.write_experiment_metadata(resolve_design(design))
    for command in planned:
        if command[1] == "prepare":
            assert main(command[1:]) == 0
    for name in ("baseline", "custom") if has_checkpoint else ():
        (design.out / name / "seed1").mkdir(exist_ok=True)
        (design.out / name / "seed1" / "model.pt").touch()
    train_files = {path.name: path.read_bytes() for path in design.out.glob("data/train.*")}
    assert train_files
    return train_files


def find_test_overlap(design):
    return find_overlap(DataDirectory.open(design.out / "data"), "test")


def change_presets(monkeypatch):
    tiny = replace(
        presets.SIZE_PRESETS["tiny"], vocab_size=500, updates=900, flags="--max-tokens 99"
    )
    monkeypatch.setitem(presets.SIZE_PRESETS, "tiny", tiny)
    monkeypatch.setitem(
        systems.SYSTEM_PRESETS, "shallow", systems.SystemPreset("--encoder-layers 2")
    )


@pytest.mark.parametrize("keep_overlap", [False, True])
def test_overlap_is_removed_unless_keep_overlap_is_set(design, keep_overlap):
    prepare_experiment(replace(design, keep_overlap=keep_overlap))
    assert find_test_overlap(design) == [keep_overlap, keep_overlap, False]


def test_test_set_added_before_training_is_dropped_from_it(design):
    prepare_experiment(replace_test_prefix(design, None), has_checkpoint=False)
    prepare_experiment(design)
    assert find_test_overlap(design) == [False, False, False]


@pytest.mark.parametrize("is_data_deleted", [False, True])
def test_test_set_added_after_training_changes_no_training_pair(design, is_data_deleted):
    expected = prepare_experiment(replace_test_prefix(design, None))
    if is_data_deleted:
        shutil.rmtree(design.out / "data")
    assert prepare_experiment(design) == expected
    assert find_test_overlap(design) == [True, True, False]


def test_replaced_test_set_restores_no_training_pair(design):
    expected, other = prepare_experiment(design), replace_test_prefix(design, design.text.valid)
    assert prepare_experiment(other) == expected
    shutil.rmtree(design.out / "data")
    with pytest.raises(UserError, match="the --test that the experiment began with"):
        list_pending_commands(other)
    assert prepare_experiment(design) == expected


@pytest.mark.parametrize("has_request_files", [True, False], ids=["current", "version 0.2.0"])
def test_changed_preset_does_not_affect_started_experiment(design, monkeypatch, has_request_files):
    prepare_experiment(design)
    expected = list_pending_commands(replace(design, seeds=2))
    for path in () if has_request_files else design.out.glob("*/request.json"):
        path.unlink()
    change_presets(monkeypatch)
    for change in {"flags": ""}, {"updates": 7}, {"systems": ["custom=word-kd --dropout 0.2"]}:
        with pytest.raises(UserError, match="was trained with different flags"):
            list_pending_commands(replace(design, **change))
    assert list_pending_commands(replace(design, seeds=2)) == expected
    prepare_experiment(design)
    assert list_pending_commands(replace(design, seeds=2)) == expected


def test_changed_preset_applies_until_training_begins(design, monkeypatch):
    prepare_experiment(design, has_checkpoint=False)
    change_presets(monkeypatch)
    train_commands = [
        " ".join(command)
        for command in list_pending_commands(design)
        if command[0] == "fairseq-train"
    ]
    assert {"--max-tokens 99" in command for command in train_commands} == {True}
