"""The jobs that `selfkd experiment` plans. No test here trains a model."""

import os
import shlex

import pytest

from experiment_helpers import build_experiment_command
from selfkd_plugin.cli.main import main
from selfkd_plugin.text.corpus_stats import compute_split_stats
from selfkd_plugin.text.raw import RawText
from selfkd_plugin.text.reading import write_lines
from selfkd_plugin.text.synthetic import write_corpus
from selfkd_plugin.workflows.experiment.design import Design, resolve_design
from selfkd_plugin.workflows.experiment.plan import ExperimentPlan
from selfkd_plugin.workflows.experiment.systems import SYSTEM_PRESETS


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    root = tmp_path_factory.mktemp("raw text")
    write_corpus(root, train=20, valid=2, test=2)
    return root


def test_annealing_kd_shares_no_warmup(corpus, tmp_path, capsys):
    systems = "--systems", "annealing-kd", "annealing-kd+selfkd", "--dry-run"
    assert main(build_experiment_command(corpus, tmp_path, *systems)) == 0
    stdout = capsys.readouterr().out
    assert stdout.count("fairseq-train") == 3  # the teacher and both systems
    assert "warm-up-" not in stdout


def test_corpus_size_counts_words_in_text_without_spaces(tmp_path):
    write_lines(tmp_path / "train.ja", ["京都の寺を見ました"])
    write_lines(tmp_path / "train.de", ["Ich sah Kyōtos Tempel"])
    _, train = RawText([("ja", "de")], tmp_path / "train", tmp_path / "train").find_splits()
    assert compute_split_stats(train).word_count == 5 + 4


def test_dry_run_plans_every_preset_and_writes_nothing(corpus, tmp_path, capsys):
    names = [name for name in SYSTEM_PRESETS if name != "language-aware"]
    assert (
        main(build_experiment_command(corpus, tmp_path / "out", "--dry-run", "--systems", *names))
        == 0
    )
    lines = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    assert lines[0][:2] == ["selfkd", "prepare"]
    assert sum(line[0] == "fairseq-train" for line in lines) == len(names) + 1
    assert sum(line[1] == "distill" for line in lines) == 1
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("systems", "shared"),
    [
        (["baseline", "selfkd", "a=--selfkd-warmup-updates=7"], 7),
        (["selfkd", "a=--selfkd-no-gradient-adaptation --selfkd-beta 0"], 20),
        (["baseline", "a=selfkd --dropout 0.3"], 0),
        (["baseline", "a=--selfkd-warmup-updates 0"], 0),
        (["a=--lr-scheduler cosine", "b=selfkd --lr-scheduler cosine"], 0),
        (["baseline", "longer=selfkd --max-update 90"], 0),
    ],
)
def test_systems_share_only_identical_updates(corpus, tmp_path, systems, shared):
    text = RawText([("src", "tgt")], corpus / "train", corpus / "valid")
    plan = ExperimentPlan(resolve_design(Design(text, tmp_path, systems, updates=60, cpu=True)))
    assert {job.update_range.start for job in plan.training_jobs.values()} == {shared}


def test_max_update_and_teacher_path_reach_the_right_jobs(corpus, tmp_path):
    text = RawText([("src", "tgt")], corpus / "train", corpus / "valid")
    systems = ["a=sequence-kd --max-update 120 --teacher-path teacher.pt"]
    distill_job, train_job, *_ = ExperimentPlan(
        resolve_design(Design(text, tmp_path, systems, size="base", cpu=True))
    ).jobs
    assert ("teacher.pt" in distill_job.command, "teacher.pt" in train_job.command) == (True, False)
    for flag in "--ema-decay 0.9 ", "--warmup-updates 20 ", "--lr 2.5e-06 ":
        assert flag in " ".join(train_job.command)


def test_held_out_validation_set_is_an_output_of_decoding(corpus, tmp_path):
    text = RawText([("src", "tgt")], corpus / "train", None, corpus / "test", valid_size=2)
    plan = ExperimentPlan(resolve_design(Design(text, tmp_path, systems=["baseline"])))
    outputs = {path.name for job in plan.jobs for path in job.outputs}
    assert {"valid.hyp", "test.hyp"} <= outputs
