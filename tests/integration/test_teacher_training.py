"""The teacher-based methods and the recurrent decoder, through fairseq's commands."""

import shutil

import pytest
from torch.testing import assert_close

from checkpoint_helpers import load_weights, parse_hypotheses
from commands import ADAM_FLAGS, PLUGIN_MODEL_FLAGS, UPSTREAM_MODEL_FLAGS, USER_DIR_FLAG


@pytest.fixture(scope="module")
def teacher(cli_runner, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("teacher")
    cli_runner.train(
        save_dir,
        "--max-update 4 --encoder-layers 1 --decoder-embed-dim 8",
        f"{UPSTREAM_MODEL_FLAGS} {ADAM_FLAGS}",
    )
    return save_dir / "checkpoint_last.pt"


@pytest.mark.parametrize(
    "method",
    [
        "--kd-method word",
        "--kd-method selective",
        "--kd-method annealing --kd-annealing-updates 5",
        "--kd-method tie --arch selfkd_mhplstm --eval-bleu --best-checkpoint-metric bleu",
    ],
)
def test_method_resumes_exactly_and_decodes_without_its_teacher(
    cli_runner, teacher, tmp_path, method
):
    teacher_copy = shutil.copy(teacher, tmp_path / "teacher.pt")
    flags = f"{method} --teacher-path {teacher_copy} --selfkd-warmup-updates 2"
    flags += " --dropout 0.1 --max-update 8"
    flags += """ --eval-bleu-args '{"max_len_b": 4}'"""
    uninterrupted = cli_runner.train(
        tmp_path / "uninterrupted", f"{flags} --save-interval-updates 3"
    )
    (tmp_path / "resumed").mkdir()
    shutil.copy(
        tmp_path / "uninterrupted/checkpoint_1_3.pt", tmp_path / "resumed/checkpoint_last.pt"
    )
    assert len(cli_runner.train(tmp_path / "resumed", flags).get_log_records()) == 5
    assert_close(
        *(load_weights(tmp_path / name) for name in ("uninterrupted", "resumed")),
        atol=0,
        rtol=0,
    )
    assert "kd_pearson" in uninterrupted.get_log_records()[-1]
    teacher_copy.unlink()
    result = cli_runner.generate(tmp_path / "uninterrupted/checkpoint_last.pt")
    assert len(parse_hypotheses(result)) == 6


def test_annealing_switches_to_cross_entropy_after_its_first_stage(cli_runner, teacher, tmp_path):
    flags = f"--selfkd-alpha 0 --max-update 4 --kd-method annealing --teacher-path {teacher}"
    flags += " --kd-annealing-updates 2"
    distilled = cli_runner.train(
        tmp_path / "distilled", f"{flags} --save-interval-updates 2"
    ).get_log_records()
    (tmp_path / "resumed").mkdir()
    shutil.copy(tmp_path / "distilled/checkpoint_1_2.pt", tmp_path / "resumed/checkpoint_last.pt")
    cli_runner.train(tmp_path / "resumed", "--selfkd-alpha 0 --max-update 4")
    assert_close(
        *(load_weights(tmp_path / name) for name in ("distilled", "resumed")),
        atol=0,
        rtol=0,
    )
    (baseline_record,) = cli_runner.train(
        tmp_path / "baseline", "--selfkd-alpha 0 --max-update 1"
    ).get_log_records()
    assert baseline_record["loss"] == distilled[0]["loss"]
    assert baseline_record["gnorm"] != distilled[0]["gnorm"]


def test_two_ranks_equal_gradient_accumulation(cli_runner, teacher, tmp_path):
    flags = f"--kd-method tie --teacher-path {teacher} --arch selfkd_mhplstm --selfkd-alpha 0"
    cli_runner.train_distributed(tmp_path / "two", flags, 2)
    cli_runner.train(tmp_path / "one", f"{flags} --update-freq 2 --max-update 2")
    assert_close(
        *(load_weights(tmp_path / name) for name in ("one", "two")),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize(
    ("flags", "fragments"),
    [
        ("--kd-method word", ["--teacher-path"]),
        ("--teacher-path {}", ["--kd-method"]),
        ("--kd-method word --teacher-path {} --arch transformer", ["selfkd_* architecture"]),
        ("--kd-method word --teacher-path {}.absent", ["cannot read", ".absent"]),
        ("--kd-method annealing --teacher-path {}", ["--kd-annealing-updates"]),
        (
            "--kd-method annealing --teacher-path {} --kd-annealing-updates 9 --max-update 9",
            ["would end"],
        ),
    ],
)
def test_invalid_kd_flags_are_rejected(cli_runner, teacher, tmp_path, flags, fragments):
    cli_runner.train(
        tmp_path, flags.format(teacher), f"{PLUGIN_MODEL_FLAGS} {ADAM_FLAGS}", check=False
    ).assert_user_error(*fragments)


def test_ensemble_teaches_the_mean_of_its_members(cli_runner, teacher, tmp_path):
    def train(name, teacher_path):
        flags = f"--kd-method word --teacher-path {teacher_path} --selfkd-alpha 0 --max-update 1"
        return float(cli_runner.train(tmp_path / name, flags).get_log_records()[0]["gnorm"])

    single = train("single", teacher)
    assert train("twice", f"{teacher}:{teacher}") == pytest.approx(single, abs=1e-3)
    wider_teacher = tmp_path / "single/checkpoint_last.pt"
    assert train("mixed", f"{teacher}:{wider_teacher}") != pytest.approx(single, abs=1e-2)


def test_hints_reject_an_ensemble(cli_runner, teacher, tmp_path):
    flags = "--task hint_nat_translation --arch hint_nat_tiny --criterion hint_nat_loss"
    cli_runner.train(
        tmp_path,
        f"--teacher-path {teacher}:{teacher}",
        f"{USER_DIR_FLAG} {flags} {ADAM_FLAGS}",
        check=False,
    ).assert_user_error("is an ensemble", "--kd-method")
