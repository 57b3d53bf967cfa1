"""`selfkd experiment`, and its report."""

import io
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import redirect_stdout
from html.parser import HTMLParser
from itertools import islice
from statistics import fmean, stdev
from types import SimpleNamespace

import pytest
import sacrebleu
from torch.testing import assert_close

import checkpoint_helpers
from commands import REPO_ROOT
from experiment_helpers import SMALL_MODEL_FLAG, build_experiment_command
from selfkd_plugin.cli.main import main
from selfkd_plugin.text.data_directory import DataDirectory
from selfkd_plugin.text.reading import read_lines, write_lines
from selfkd_plugin.text.synthetic import write_corpus

MARKUP_NAME = "<script>{{x}}&_"
SYSTEM_FLAGS = ["--systems", "baseline", f"{MARKUP_NAME}=--selfkd-alpha 50"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    root = tmp_path_factory.mktemp("raw text")
    write_corpus(root, train=200, valid=8, test=8)
    for file in root / "test.src", root / "test.tgt":
        file.write_text(file.read_text().replace("\n", " <img>{{y}}\n"))
    return root


def override_flags(command, *flags):
    """Append `flags` to `command`. A repeated --out or --train replaces the original."""
    names = {flag.partition("=")[0] for flag in flags} & {"--out", "--train"}
    return [*(argument for argument in command if argument.partition("=")[0] not in names), *flags]


@pytest.fixture(scope="module")
def finished_experiment(cli_runner, run_experiment, corpus, tmp_path_factory):
    """Two systems and two seeds, killed once in training and run again."""
    out = tmp_path_factory.mktemp("experiment") / "my runs"
    command = build_experiment_command(
        corpus, out, *SYSTEM_FLAGS, "--seeds=2", *cli_runner.device_flags
    )
    with subprocess.Popen(
        [sys.executable, "-m", "selfkd_plugin", *command], cwd=REPO_ROOT
    ) as process:
        while process.poll() is None and not any(out.glob("*/seed1/*/checkpoint_*_30.pt")):
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    assert not (out / "report.html").exists()
    with redirect_stdout(io.StringIO()) as stdout:
        assert run_experiment([*command, "--jobs=2"]) == 0
    return SimpleNamespace(out=out, command=command, stdout=stdout.getvalue())


def test_shared_warmup_and_resume_match_uninterrupted_training(
    cli_runner, finished_experiment, tmp_path
):
    out = finished_experiment.out
    (warmup_checkpoints,) = out.glob("shared/*/seed2/checkpoints")
    assert checkpoint_helpers.load_num_updates(warmup_checkpoints) == 20
    for system, seed in ("baseline", 1), (MARKUP_NAME, 2):
        run_directory = out / system / f"seed{seed}"
        record = json.loads((run_directory / "train.json").read_text())
        assert record["versions"]["torch"]
        _, data, *flags = record["command"]
        cli_runner.start(
            "train", shlex.join(flags), "--save-dir", tmp_path / str(seed), data=data
        )()
        actual = checkpoint_helpers.load_weights_and_ema(run_directory / "checkpoints")
        assert_close(
            actual, checkpoint_helpers.load_weights_and_ema(tmp_path / str(seed)), atol=1e-5, rtol=0
        )


def test_report_scores_match_hypothesis_files(corpus, finished_experiment):
    out, stdout = finished_experiment.out, finished_experiment.stdout
    report = json.loads((out / "report.json").read_text())
    references = [(corpus / "test.tgt").read_text().splitlines()]
    for system in report["systems"]:
        files = [out / system["name"] / f"seed{seed}" / "test.hyp" for seed in (1, 2)]
        scores = [
            sacrebleu.corpus_chrf(path.read_text().splitlines(), references).score for path in files
        ]
        assert system["chrf"]["by_seed"] == pytest.approx(scores)
        assert f"{fmean(scores):.2f} ± {stdev(scores):.2f}" in stdout
        assert [update for update, _ in system["curves"]["valid_nll_loss"]] == [*range(5, 61, 5)]
        nll = system["valid_nll"]
        assert nll["mean"] == pytest.approx(system["curves"]["valid_nll_loss"][-1][1], abs=1e-5)
        assert f"{nll['mean']:.2f} ± {nll['spread']:.2f}" in stdout
        records = [json.loads(path.with_name("train.json").read_text()) for path in files]
        seconds = fmean(record["device_seconds"] for record in records)
        assert seconds > 0
        assert system["minutes"] == round(seconds / 60, 2)
    baseline, other = report["systems"]
    assert len({*baseline["chrf"]["by_seed"], *other["chrf"]["by_seed"]}) > 1
    assert (other["curves"]["kd_pearson"][0][0], "kd_pearson" in baseline["curves"]) == (21, False)
    assert other["verdict"] in stdout


def test_report_escapes_markup_in_names_and_sentences(finished_experiment):
    tags, texts, page = set(), [], HTMLParser()
    page.handle_starttag = lambda tag, pairs: tags.add((tag, dict(pairs).get("src", "")[:5]))
    page.handle_data = texts.append
    page.feed((finished_experiment.out / "report.html").read_text())
    assert {entry for entry in tags if entry[0] in ("script", "img", "link")} == {("img", "data:")}
    assert MARKUP_NAME in texts
    assert any(text.endswith("<img>{{y}}") for text in texts)
    assert r"| \<script\>\{\{x\}\}\&\_ |" in (finished_experiment.out / "report.md").read_text()
    assert (
        r"\textless{}script\textgreater{}\{\{x\}\}\&\_ & "
        in (finished_experiment.out / "report.tex").read_text()
    )


def test_moved_directory_runs_only_new_jobs(finished_experiment, tmp_path, capsys):
    moved = shutil.copytree(finished_experiment.out, tmp_path / "moved")
    for file in list(moved.rglob("checkpoint*.pt")):
        file.unlink()
    command = override_flags(finished_experiment.command, f"--out={moved}", "--dry-run")
    assert (main(command), capsys.readouterr().out) == (0, "")
    assert main([*command, "--beam=2"]) == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["translate"] * 4
    assert main([*command, "--seeds=3"]) == 0
    assert capsys.readouterr().out.count("--seed 3") == 3
    assert main([*command, *SYSTEM_FLAGS, "selfkd"]) == 0
    assert capsys.readouterr().out.count("fairseq-train") == 4  # with the warm-ups again


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--updates=59"], "--max-update 59"),
        (
            ["--systems", f"{MARKUP_NAME}=--selfkd-alpha 5"],
            "different flags (see --selfkd-alpha 5)",
        ),
        (["--keep-overlap"], "created without --keep-overlap"),
        (["--vocab-size=408"], "different --vocab-size"),
        (["--train", "{corpus}/valid"], "different text"),
        (["--out", "{corpus}"], "is not an experiment directory"),
        (["--systems", "better"], "there is no system 'better'"),
        (["--systems", "../up=selfkd"], "cannot name a system"),
        (["--systems", "nat+shallow"], "cannot be combined"),
        (["--systems", "language-aware"], "needs --pairs"),
        (["--systems", "a=--max-epoch 3"], "use --updates"),
        (["--systems", "mhplstm", "--flags=--arch transformer"], "would replace that of mhplstm"),
        (["--systems", "a=--seed 3"], "--seed is reserved"),
        (["--systems", "selfkd", "selfkd=--lr 1"], "two systems are named"),
    ],
)
def test_conflicting_or_invalid_flags_are_rejected(
    corpus, finished_experiment, capsys, flags, message
):
    before = (finished_experiment.out / "commands.jsonl").read_bytes()
    flags = [argument.replace("{corpus}", str(corpus)) for argument in flags]
    assert main(override_flags(finished_experiment.command, *flags)) == 1
    assert message in capsys.readouterr().err
    assert (finished_experiment.out / "commands.jsonl").read_bytes() == before


def test_teacher_systems_run_after_invalid_flag_is_corrected(
    cli_runner, run_experiment, corpus, tmp_path, capsys
):
    command = build_experiment_command(
        corpus, tmp_path, "--updates=6", *cli_runner.device_flags, "--systems"
    )
    assert run_experiment([*command, "custom=--no-such-flag"]) == 1
    assert "unrecognized arguments: --no-such-flag" in capsys.readouterr().err
    command += "custom=mhplstm+word-kd+sequence-kd", "nat-tuned"
    assert run_experiment(command) == 0
    assert "length_predictor.weight" in checkpoint_helpers.load_weights(
        tmp_path / "nat-tuned/seed1", "model.pt"
    )

    seconds = {
        "baseline/seed1/train.json": 60.0,
        "shared/*/distill.json": 120.0,
        "custom/seed1/train.json": 240.0,
        "nat-tuned/seed1/train.json": 480.0,
    }
    for pattern, device_seconds in seconds.items():  # replace the measured times
        (file,) = tmp_path.glob(pattern)
        file.write_text(
            json.dumps(json.loads(file.read_text()) | {"device_seconds": device_seconds})
        )
    assert run_experiment(command) == 0
    systems = json.loads((tmp_path / "report.json").read_text())["systems"]
    minutes = [(entry["minutes"], entry["teacher_minutes"]) for entry in systems]
    assert minutes == [(1, 0), (4, 1 + 2), (8, 1 + 2)]


def test_multilingual_report_by_direction_and_test_set_added_later(
    run_experiment, corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "selfkd_plugin.workflows.experiment.design._list_visible_gpus", lambda: ["3", "5"]
    )
    splits = (f"--{split}={corpus / split}" for split in ("train", "valid"))
    flags = (
        "--pairs=src-tgt",
        *splits,
        SMALL_MODEL_FLAG,
        "--updates=6",
        "--beam=1",
        f"--out={tmp_path}",
    )
    command = ["experiment", *flags, "--systems=language-aware+selfkd", "--seeds=2"]
    assert run_experiment(command) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["split"], report["sentences"]) == ("valid", 16)
    assert [row["label"] for row in report["by_direction"]] == [
        "src-tgt",
        "tgt-src",
        "all, mean of 2",
    ]

    (deleted_path,) = tmp_path.glob("*/seed1/valid*tgt-src*.hyp")
    translation = deleted_path.read_bytes()
    deleted_path.unlink()
    assert run_experiment(command) == 0
    assert deleted_path.read_bytes() == translation

    assert run_experiment([*command, f"--test={corpus / 'test'}"]) == 0
    assert json.loads((tmp_path / "report.json").read_text())["split"] == "test"
    history = map(json.loads, (tmp_path / "commands.jsonl").read_text().splitlines())
    train_entries = [entry for entry in history if entry["command"][0] == "fairseq-train"]
    assert [entry["environment"]["CUDA_VISIBLE_DEVICES"] for entry in train_entries] == ["3", "5"]


@pytest.mark.parametrize(
    ("source", "target", "subword", "tokenizer"),
    [("ja", "en", "subword-nmt", "tok:13a"), ("en", "ja", "sentencepiece", "tok:(char|ja-mecab)")],
)
def test_japanese_corpus_runs_end_to_end(
    cli_runner, run_experiment, corpora_dir, tmp_path, source, target, subword, tokenizer
):
    for split, line_count in ("train", 200), ("valid", 4):
        for language in source, target:
            lines = islice(read_lines(corpora_dir / "kftt" / f"{split}.{language}.gz"), line_count)
            write_lines(tmp_path / f"{split}.{language}", lines)
    out, splits = tmp_path / "out", [f"--{s}={tmp_path / s}" for s in ("train", "valid")]
    command = ["experiment", "-s", source, "-t", target, *splits, f"--out={out}", SMALL_MODEL_FLAG]
    command += ["--systems=baseline", "--updates=2", "--beam=1", "--vocab-size=2000"]
    command += [f"--subword={subword}", *cli_runner.device_flags]
    assert run_experiment(command) == 0
    assert "undertrained" in (out / "report.md").read_text()

    # The references, through the subword model and back, are a perfect translation.
    subwords = DataDirectory.open(out / "data").subwords()
    references = list(read_lines(tmp_path / f"valid.{target}"))
    hypotheses = map(subwords.decode, subwords.encode(references))
    write_lines(out / "baseline/seed1/valid.hyp", hypotheses)
    assert run_experiment(command) == 0
    report = json.loads((out / "report.json").read_text())
    assert report["systems"][0]["bleu"]["mean"] == pytest.approx(100)
    assert re.search(tokenizer, report["signatures"]["BLEU"])
