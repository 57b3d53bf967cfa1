"""Sequence-level distillation of a data directory."""

import shutil

import pytest

import checkpoint_helpers
from selfkd_plugin.errors import UserError
from selfkd_plugin.inference.fairseq_engine import FairseqEngine
from selfkd_plugin.inference.options import EngineOptions
from selfkd_plugin.workflows import distill as distill_module
from selfkd_plugin.workflows.distill import distill


@pytest.fixture
def distill_args(demo_run, tmp_path, monkeypatch):
    monkeypatch.setattr(distill_module, "CHUNK_SIZE", 900)
    return demo_run[0] / "data", demo_run[0] / "model.pt", tmp_path / "distilled"


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def test_only_training_targets_are_replaced_by_the_teachers_translations(demo_run, device):
    data, out = demo_run[0] / "data", demo_run[0] / "nat" / "data"
    before, after = read_files(data), read_files(out)
    changed = {name for name in before | after if before.get(name) != after.get(name)}
    targets = {"train.src-tgt.tgt.bin", "train.src-tgt.tgt.idx"}
    assert changed - targets == {"selfkd.json", "distilled.json"}
    pairs = checkpoint_helpers.load_training_pairs(out)[::40]
    translations = FairseqEngine(
        data, demo_run[0] / "model.pt", EngineOptions(), device.type
    ).decode([s for s, _ in pairs])
    assert pairs
    assert [target.tolist() for _, target in pairs] == [[*tokens, 2] for tokens in translations]


def test_interrupted_run_resumes_on_two_devices(distill_args, monkeypatch):
    calls = []

    def generate(self, sources):
        if len(calls) == 2:
            raise KeyboardInterrupt
        calls.append(sources)
        return [row.tolist() for row in sources]  # copying the source marks these chunks

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FairseqEngine, "generate", generate)
        distill(*distill_args, beam=1, devices=["cpu"])
    assert not distill_args[2].exists()
    with pytest.raises(UserError, match="different options"):
        distill(*distill_args, beam=2)

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    distill(*distill_args, beam=1, devices=["cpu", "cpu"])
    pairs, originals = (
        checkpoint_helpers.load_training_pairs(distill_args[2]),
        checkpoint_helpers.load_training_pairs(distill_args[0]),
    )
    assert all(source.equal(target) for source, target in pairs[:1800])
    matches = [pair[1].equal(original[1]) for pair, original in zip(pairs, originals, strict=True)]
    assert sum(matches[1800:]) > 0.95 * 2200
    assert [file.name for file in distill_args[2].parent.iterdir()] == ["distilled"]


def test_output_of_another_teacher_or_command_is_not_replaced(distill_args, demo_run):
    data, teacher, out = distill_args
    shutil.copytree(demo_run[0] / "nat" / "data", out)
    before = read_files(out)
    distill(*distill_args)
    with pytest.raises(UserError, match="different teachers"):
        distill(data, demo_run[0] / "checkpoints" / "checkpoint_last.pt", out)
    with pytest.raises(UserError, match="was not created by"):
        distill(data, teacher, demo_run[0] / "synthetic")
    assert read_files(out) == before
