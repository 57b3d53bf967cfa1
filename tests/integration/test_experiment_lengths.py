"""Which runs an experiment continues, restarts and reports as it grows. No model is trained."""

import json
import shlex
import shutil
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from commands import REPO_ROOT
from experiment_helpers import build_experiment_command
from fake_jobs import FakeJobs
from selfkd_plugin.cli.main import main
from selfkd_plugin.text.reading import read_lines, write_lines
from selfkd_plugin.text.synthetic import write_corpus

OUT = Path("out")


@pytest.fixture(autouse=True)
def jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path, train=20, valid=3, test=3)
    fake_jobs, package = FakeJobs(), "selfkd_plugin.workflows"
    fake_subprocess = SimpleNamespace(Popen=fake_jobs, DEVNULL=None)
    monkeypatch.setattr(f"{package}.fairseq_train.subprocess", fake_subprocess)
    monkeypatch.setattr(f"{package}.experiment.scheduler.POLL_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(f"{package}.report.writing._render_html", lambda *_: "")
    monkeypatch.setattr("selfkd_plugin.metrics.significance.NUM_TRIALS", 10)
    return fake_jobs


def run_command(flags):
    """Run an experiment of 60 updates, with a validation every 5."""
    return main(build_experiment_command(Path(), OUT, "--cpu", "--jobs=1", *shlex.split(flags)))


def read_report():
    return json.loads((OUT / "report.json").read_bytes())


def read_models():
    """Return the model behind each test translation of seed 1, by directory."""
    paths = sorted(OUT.glob("**/seed1/test.hyp"))
    return {"/".join(path.parts[1:-2]): path.read_text().splitlines()[0] for path in paths}


def test_higher_updates_continue_runs_with_their_first_settings(jobs):
    assert run_command("--systems baseline selfkd") == 0
    first_flags = read_report()["flags"]
    shutil.rmtree(OUT / "shared")
    jobs.trained.clear()
    assert run_command("--systems baseline selfkd --updates 90") == 0
    assert jobs.trained == [("selfkd", 60, 90), ("baseline", 60, 90)]

    assert run_command("--systems baseline selfkd a=selfkd --updates 120 --seeds 2") == 0
    report = read_report()
    expected = {name: [*flags, "--max-update", "120"] for name, flags in first_flags.items()}
    assert report["flags"] == expected | {"a": expected["selfkd"]}
    assert [(entry["directory"], "gain" in entry["bleu"]) for entry in report["earlier"]] == [
        ("baseline/updates60", False),
        ("baseline/updates90", False),
        ("selfkd/updates60", True),
        ("selfkd/updates90", True),
    ]


def test_runs_that_depend_on_the_teacher_or_the_length_start_again(jobs):
    Path("teacher.pt").write_text("own")
    systems = (
        "--systems word-kd word-kd+selfkd sequence-kd 'own=word-kd --teacher-path teacher.pt' "
        "'nat=nat-ctc --teacher-path teacher.pt' 'cosine=--lr-scheduler cosine' "
        "'short=--max-update 30' 'student=word-kd --max-update 30'"
    )
    assert run_command(systems) == 0
    jobs.trained.clear()
    assert run_command(f"{systems} --updates 90") == 0
    assert sorted(jobs.trained) == [
        ("baseline", 60, 90),
        ("cosine", 0, 90),
        ("nat", 0, 90),
        ("own", 60, 90),
        ("sequence-kd", 0, 90),
        ("student", 0, 30),
        ("warm-up", 0, 20),
        ("word-kd", 20, 90),
        ("word-kd+selfkd", 20, 90),
    ]
    models = read_models()
    for name in "word-kd", "word-kd+selfkd", "sequence-kd":
        assert (models[name], models[f"{name}/updates60"]) == ("90 from 90", "60 from 60")
    assert (models["student"], models["student/updates30"]) == ("30 from 90", "30 from 60")


def test_interrupted_lengthening_resumes_and_reports_no_unfinished_system(jobs):
    command = "--systems sequence-kd --test news=valid"
    assert run_command(command) == 0
    finished = OUT.rename("finished")
    for interrupted_job in count(1):
        shutil.rmtree(OUT, ignore_errors=True)
        shutil.copytree(finished, OUT)
        jobs.job_count, jobs.interrupted_job = 0, interrupted_job
        if run_command(f"{command} --updates 90") == 0:
            break
        if main(["report", str(OUT)]) == 0:
            reported = [(entry["name"], entry["updates"]) for entry in read_report()["systems"]]
            assert (reported, read_report()["unfinished"]) == (
                [("baseline", [90])],
                ["sequence-kd"],
            )
            assert read_models()["baseline"] == "90"
        assert run_command(f"{command} --updates 90") == 0
        assert read_models() == {
            "baseline": "90",
            "baseline/updates60": "60",
            "sequence-kd": "90 from 90",
            "sequence-kd/updates60": "60 from 60",
        }
    assert interrupted_job == 10


def test_updates_below_the_trained_length_are_rejected(jobs, capsys):
    assert run_command("--systems baseline") == 0
    jobs.job_count, jobs.interrupted_job = 0, 1
    assert run_command("--systems baseline --updates 90") == 130
    record_path = OUT / "baseline/seed1/train.json"  # as if killed at 90 of 9,000 updates
    record_path.write_text(record_path.read_text().replace("updates90", "updates9000"))
    assert run_command("--systems baseline --updates 80") == 1
    assert "trained for 90 updates, and this command asks for 80" in capsys.readouterr().err
    assert run_command("--systems baseline --updates 100") == 0
    assert read_models() == {"baseline": "100", "baseline/updates60": "60"}


def test_model_that_is_another_systems_teacher_path_is_not_lengthened(capsys):
    assert run_command("--systems baseline") == 0
    systems = "--systems baseline 'a=word-kd --teacher-path out/baseline/seed1/model.pt'"
    assert run_command(f"{systems} --updates 90") == 1
    assert "the --teacher-path of a" in capsys.readouterr().err
    assert run_command(systems) == 0


def test_until_converged_stops_each_seed_five_validations_after_its_best(jobs, capsys):
    jobs.best_updates = {1: 10, 2: 110}
    command = "--systems baseline word-kd 'cosine=--lr-scheduler cosine' --seeds 3"
    assert run_command(command) == 0
    assert read_report()["systems"][0]["converged"] == [True, False, False]
    assert run_command(f"{command} --until-converged") == 0
    output = capsys.readouterr()
    assert "--until-converged does not apply to cosine" in output.err
    assert "2 of 3 seeds" in output.out
    baseline, student, cosine = read_report()["systems"]
    for system in baseline, student:
        assert (system["updates"], system["converged"]) == ([60, 135, 600], [True, True, False])
        assert system["valid_nll"]["by_seed"] == [50, 25, 9400]
    assert cosine["updates"] == [60] * 3
    assert (OUT / "word-kd/seed2/model.pt").read_text() == "135 from 135"
    assert not [*OUT.glob("*/updates*/seed1")]  # it had converged, and so had its teacher

    jobs.job_count = 0
    assert run_command(f"{command} --until-converged") == 0
    assert run_command(command) == 1
    assert "or --until-converged" in capsys.readouterr().err
    assert jobs.job_count == 0


def test_added_or_replaced_test_set_is_only_decoded(jobs):
    assert run_command("--systems baseline") == 0
    assert run_command("--systems baseline --updates 90") == 0
    jobs.trained.clear()
    for tests, sizes, job_count in (
        ("--test a=valid", [3], 2),
        ("--test a=valid --test b=train", [3, 20], 2),
        ("--test a=train --test b=train", [20, 20], 2),
    ):
        jobs.job_count = 0
        assert run_command(f"--systems baseline --updates 90 {tests}") == 0
        assert [test["sentences"] for test in read_report()["test_sets"]] == sizes
        assert (jobs.job_count, jobs.trained) == (job_count, [])


def test_lengthening_leaves_no_translation_of_the_earlier_model():
    assert run_command("--systems baseline --test news=valid") == 0
    assert run_command("--systems baseline --updates 90") == 0
    assert [*OUT.rglob("news/test.hyp")] == [
        OUT / "baseline/updates60/seed1/test-sets/news/test.hyp"
    ]


def test_earlier_scores_are_kept_after_the_weights_were_deleted():
    assert run_command("--systems baseline") == 0
    for path in list(OUT.rglob("*.pt")):
        path.unlink()
    assert run_command("--systems baseline --updates 90") == 0
    assert read_models() == {"baseline": "90", "baseline/updates60": "60"}
    assert [entry["updates"] for entry in read_report()["earlier"]] == [[60]]


def test_overlap_with_a_test_set_added_after_distillation_is_reported(jobs):
    Path("teacher.pt").write_text("own")
    command = shlex.split(
        "experiment -s src -t tgt --train train --valid valid --vocab-size 400 --updates 60 --cpu "
        "--out out --systems 'a=sequence-kd --teacher-path teacher.pt'"
    )
    jobs.interrupted_job = 1
    assert main(command) == 130
    assert not [*OUT.rglob("*.pt")]
    for language in "src", "tgt":
        write_lines(f"test.{language}", list(read_lines(f"train.{language}"))[:2])
    assert main([*command, "--test=test"]) == 0
    assert read_report()["overlap"]["sentences"] == 2


def test_report_counts_overlap_with_every_training_shard():
    prepare = "prepare -s src -t tgt --train train --valid valid --vocab-size 400 --out bin"
    assert main(prepare.split()) == 0
    for path in list(Path("bin").glob("valid.src-tgt.*")):
        shutil.copy(path, path.with_name(path.name.replace("valid", "train1")))
    command = "experiment --data bin --systems baseline --updates 60 --cpu --out out"
    assert main(command.split()) == 0
    assert read_report()["overlap"]["sentences"] == 3


def test_longest_chains_start_first(jobs):
    assert (
        run_command("--systems 'short=--max-update 30' 'long=--max-update 100' recommended word-kd")
        == 0
    )
    assert [name for name, *_ in jobs.trained] == [
        "baseline",
        "recommended",
        "long",
        "word-kd",
        "short",
    ]


def test_existing_directory_is_shared_and_a_change_in_it_is_rejected(capsys):
    prepare = shlex.split("prepare -s src -t tgt --valid valid --vocab-size 400 --out bin")
    assert main([*prepare, "--train=train"]) == 0
    command = shlex.split(
        "experiment --data bin --systems sequence-kd --updates 60 --cpu --out out"
    )
    assert main([*command, "--test=test"]) == 0
    assert (read_report()["split"], read_models()["sequence-kd"]) == ("test", "60 from 60")
    assert main([*prepare, "--train=test", "--overwrite"]) == 0
    assert main(command) == 1
    assert "was created with different text" in capsys.readouterr().err
    assert main(["report", "out"]) == 1
    assert "has moved, or has another dict." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--data . --train train", "--train cannot be combined with --data"),
        ("--data . --data-seed 0", "--data-seed cannot be combined with --data"),
        ("--data missing", "--data missing must be one existing directory"),
        ("--data {data} --vocab-size 400", "--vocab-size cannot be combined with --data"),
        ("--data {data} --moses", "apply only to --test NAME=CORPUS"),
        ("--data {data} --test valid=test", "must differ from 'valid'"),
        ("--data {data} --test a=test --test A=test", "and the other names"),
        ("--data {data} --flags=--disable-validation --until-converged", "no validation interval"),
        ("--data {data} --test a=missing", "found neither missing.src"),
        (
            "--data {data} --systems nat-tuned=--lr-scheduler=cosine --until-converged",
            "fixed length",
        ),
    ],
)
def test_invalid_request_writes_nothing(data_dir, capsys, command, message):
    arguments = [argument.format(data=data_dir) for argument in command.split()]
    assert main(["experiment", "--cpu", "--out=out", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not OUT.exists()


@pytest.mark.parametrize("has_report", [True, False])
def test_report_of_a_stored_experiment_needs_no_flag(capsys, has_report):
    shutil.unpack_archive(REPO_ROOT / "tests/fixtures/f97d26a/experiment.tar.xz", ".")
    out = Path("experiment").rename(OUT)
    stored = read_report()
    if not has_report:
        (out / "report.json").unlink()
    assert main(["report", str(out)]) == 0
    report = read_report()
    assert stored["systems"][0].items() <= report["systems"][0].items()
    assert (stored | {"systems": report["systems"]}).items() <= report.items()
    assert main(["report", "."]) == 1
    assert "is not an experiment directory" in capsys.readouterr().err
