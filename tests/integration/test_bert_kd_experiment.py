"""The system bert-kd of `selfkd experiment`. Its jobs run the real commands."""

import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from bert_helpers import write_random_bert
from commands import FairseqRunner
from experiment_helpers import build_experiment_command
from selfkd_plugin.cli.main import main
from selfkd_plugin.text.synthetic import write_corpus


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path, train=20, valid=2, test=3)


def run_experiment(flags):
    return main(build_experiment_command(Path(), "out", "--cpu", "--jobs=1", *shlex.split(flags)))


def test_student_is_trained_and_scored_on_word_pieces(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    runner, commands = FairseqRunner(None, SimpleNamespace(type="cpu"), tmp_path), []

    def run_job(arguments, stdout, **_):
        """Replace `subprocess.Popen`, since each new interpreter would import fairseq."""
        _, _, _, module, *arguments = arguments
        commands.append(arguments[0] if module != "fairseq_cli.train" else "train")
        if commands[-1] == "train":
            result = runner.start("train", "", *arguments[1:], data=arguments[0])()
            stdout.write(result.output.encode())
        else:
            assert main(arguments) == 0
        return SimpleNamespace(poll=lambda: 0, kill=lambda: None, wait=lambda: 0)

    fake_subprocess = SimpleNamespace(Popen=run_job, DEVNULL=None)
    monkeypatch.setattr("selfkd_plugin.workflows.fairseq_train.subprocess", fake_subprocess)
    monkeypatch.setattr("selfkd_plugin.workflows.report.writing._render_html", lambda *_: "")
    bert_dir = write_random_bert(tmp_path / "bert")
    system = f"a=bert-kd --max-update 2 --bert-teacher-model {bert_dir} --bert-teacher-updates=1"
    assert run_experiment(f"--systems '{system}'") == 0
    assert commands == ["bert-teacher", "train", "average", "translate"]
    assert len(Path("out/a/seed1/test.hyp").read_text().splitlines()) == 3
    report = json.loads(Path("out/report.json").read_bytes())
    assert any("per word piece of BERT" in note for note in report["notes"])

    assert run_experiment(f"--systems '{system}' --test news=valid") == 0
    assert commands[4:] == ["translate"]
    assert len(Path("out/a/seed1/test-sets/news/test.hyp").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("system", "message"),
    [
        ("bert-kd+sequence-kd", "with its original targets"),
        ("bert-kd+recommended", "cannot be combined"),
        ("a=--bert-teacher-updates 5", "which needs bert-kd"),
        ("a=bert-kd --bert-teacher-epochs 5", "--bert-teacher-epochs is not an option"),
        ("a=bert-kd --bert-teacher-lr 0", "--bert-teacher-lr must be > 0, got 0.0"),
    ],
)
def test_invalid_system_is_rejected(system, message, capsys):
    assert run_experiment(f"--systems '{system}'") == 1
    assert message in capsys.readouterr().err
