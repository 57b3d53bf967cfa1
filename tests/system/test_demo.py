"""`selfkd demo`, and the installation methods."""

import os
import shlex
import shutil
import subprocess
import sys

import sacrebleu

import checkpoint_helpers
from commands import (
    ADAM_FLAGS,
    COMMON_FLAGS,
    PLUGIN_MODEL_FLAGS,
    REPO_ROOT,
    USER_DIR_FLAG,
    run_selfkd,
)


def test_demo_learns_synthetic_corpus_with_self_distillation(demo_run):
    directory, stdout = demo_run
    references = (directory / "synthetic" / "test.tgt").read_text().splitlines()
    translations = (directory / "test.hyp").read_text().splitlines()
    bleu = sacrebleu.corpus_bleu(translations, [references]).score
    assert bleu > 90
    assert f"{bleu:.2f}" in stdout
    assert "synthetic" in stdout
    assert references[0] in stdout
    assert "self-distillation is on" in (directory / "train.log").read_text()


def test_demo_nat_student_improves_with_rescoring(demo_run):
    directory, stdout = demo_run
    references = (directory / "synthetic" / "test.tgt").read_text().splitlines()
    nat_bleu, rescored_bleu = (
        sacrebleu.corpus_bleu(
            (directory / "nat" / name).read_text().splitlines(), [references]
        ).score
        for name in ("one-pass.hyp", "rescored.hyp")
    )
    assert 50 < nat_bleu < rescored_bleu
    assert rescored_bleu > 90
    assert f"{nat_bleu:.2f}" in stdout


def test_demo_rejects_non_empty_output_directory(tmp_path):
    (tmp_path / "model.pt").write_text("user data")
    result = run_selfkd("demo", "--out", tmp_path, check=False)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert os.listdir(tmp_path) == ["model.pt"]


def test_installed_wheel_runs_demo_on_user_corpus(cli_runner, corpora_dir, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(REPO_ROOT / "selfkd_plugin", source / "selfkd_plugin")
    for name in "setup.py", "pyproject.toml", "README.md":
        shutil.copy(REPO_ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install"]
    pip += ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", site, source], check=True, capture_output=True)
    for language in "de", "en":
        lines = (corpora_dir / "multi30k" / f"valid.{language}").read_text().splitlines(True)
        (tmp_path / f"train.{language}").write_text("".join(lines[:200]))
        (tmp_path / f"valid.{language}").write_text("".join(lines[-5:]))

    command = [site / "bin" / "selfkd", "demo", "-s", "de", "-t", "en", "--updates", "4"]
    command += ["--train", "train", "--valid", "valid", *cli_runner.device_flags]
    environment = {**os.environ, "PYTHONPATH": str(site)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "BLEU" in result.stdout
    assert "synthetic" not in result.stdout
    assert f"--user-dir {site}" in (tmp_path / "selfkd-demo" / "train.log").read_text()


def test_user_dir_works_without_installation_or_optional_packages(cli_runner, tmp_path):
    shutil.copytree(REPO_ROOT / "selfkd_plugin", tmp_path / "a copy" / "selfkd_plugin")
    script = (
        "import sys; sys.modules.update(sentencepiece=None, subword_nmt=None); "
        "from fairseq_cli.train import cli_main; cli_main(); "
        "assert 'a copy' in sys.modules['selfkd_plugin'].__file__"
    )
    model_flags = PLUGIN_MODEL_FLAGS.replace(USER_DIR_FLAG, "--user-dir 'a copy/selfkd_plugin/'")
    flags = shlex.split(f"{COMMON_FLAGS} {model_flags} {ADAM_FLAGS} --max-update 7")
    command = [sys.executable, "-c", script, cli_runner.data_dir, *flags, *cli_runner.device_flags]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "hydra" not in result.stderr.lower()
    assert checkpoint_helpers.load_num_updates(tmp_path / "checkpoints") == 7
