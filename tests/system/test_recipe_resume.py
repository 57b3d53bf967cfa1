"""A run that has started keeps its training flags when its recipe changes.

`fairseq-train` is replaced by a script that prints its arguments and creates a checkpoint.
"""

import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from commands import REPO_ROOT

FAKE_TRAIN = r"""#!/bin/bash
printf 'argument: %s\n' "$@"
while [[ $1 != --save-dir ]]; do shift; done
mkdir -p "$2" && touch "$2/checkpoint_last.pt"
"""
FAKE_SELFKD = '#!/bin/bash\necho selfkd "$@"\n'
RECIPE = """NAME=example
source "$(dirname "$0")/../common.sh"
stage_train() {{
  set_batch_flags {tokens}
  launch_training fairseq-train "$DATA" --user-dir "$PLUGIN_DIR" --save-dir "$RUN/checkpoints" \\
    --teacher-path "$WORK/teacher.pt" --adam-betas '(0.9,0.98)' {flags} \\
    --max-update 100 --keep-interval-updates "$AVERAGE"
}}
run_stages train average
"""
# A command as release f97d26a wrote it to train.log, for 25,000 tokens on three GPUs.
LOGGED_COMMAND = (
    r"fairseq-train old\ work/data --user-dir old/selfkd_plugin "
    r"--save-dir old\ work/selfkd/checkpoints --teacher-path old\ work/teacher.pt "
    r"--adam-betas \(0.9\,0.98\) --dropout 0.1 --max-update 100 --keep-interval-updates 5 "
    "--max-tokens 4166 --update-freq 2 --distributed-world-size 3 --seed 7 \n"
)
NEW_FLAGS = "--dropout 0.3 --attention-dropout 0.1"


@pytest.fixture
def run_recipe(tmp_path):
    (tmp_path / "example").mkdir()
    shutil.copy(REPO_ROOT / "examples/common.sh", tmp_path)
    for name, script in ("fairseq-train", FAKE_TRAIN), ("selfkd", FAKE_SELFKD):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    search_path = os.pathsep.join(map(str, (tmp_path, Path(sys.executable).parent, os.defpath)))

    def run(flags="--dropout 0.1", tokens=25000, check=True, **variables):
        (tmp_path / "example/run.sh").write_text(RECIPE.format(flags=flags, tokens=tokens))
        environment = {**os.environ, "PATH": search_path, "PYTHONPATH": str(REPO_ROOT)}
        environment |= {"WORK": "my work", "GPUS": "1", "STAGES": "train", **variables}
        command = [shutil.which("bash"), "example/run.sh"]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert not check or result.returncode == 0, result.stderr
        return result

    return run


def get_arguments(result):
    lines = result.stdout.splitlines()
    return [line.removeprefix("argument: ") for line in lines if line.startswith("argument: ")]


def get_value(result, flag):
    """Return the last value of `flag`, which is the one that fairseq uses."""
    arguments = get_arguments(result)
    return dict(pairwise(arguments))[flag]


def test_started_run_keeps_its_flags_and_batch_size(run_recipe):
    first, unchanged, changed = run_recipe(), run_recipe(), run_recipe(NEW_FLAGS, tokens=4000)
    assert get_value(first, "--dropout") == "0.1"
    assert get_arguments(first) == get_arguments(unchanged) == get_arguments(changed)
    assert "recipe has changed" in changed.stderr
    assert "recipe has changed" not in first.stderr + unchanged.stderr


def test_run_without_a_checkpoint_uses_the_new_recipe(run_recipe, tmp_path):
    run_recipe()
    assert get_value(run_recipe(NEW_FLAGS, SYSTEM="other"), "--dropout") == "0.3"
    shutil.rmtree(tmp_path / "my work/selfkd/checkpoints")
    assert get_value(run_recipe(NEW_FLAGS), "--dropout") == "0.3"


def test_paths_and_gpu_count_follow_the_current_command(run_recipe, tmp_path):
    run_recipe()
    (tmp_path / "my work").rename(tmp_path / "moved")
    result = run_recipe(NEW_FLAGS, WORK="moved", GPUS="8", AVERAGE="10")
    assert get_arguments(result) == [
        *("moved/data", "--user-dir", str(REPO_ROOT / "selfkd_plugin")),
        *("--save-dir", "moved/selfkd/checkpoints", "--teacher-path", "moved/teacher.pt"),
        *("--adam-betas", "(0.9,0.98)", "--dropout", "0.1", "--max-update", "100"),
        *("--keep-interval-updates", "10", "--max-tokens", "3125", "--update-freq", "1"),
        *("--distributed-world-size", "8"),
    ]


@pytest.mark.parametrize(
    ("prefix", "tokens", "max_tokens"),
    [
        ("", 25000, "3125"),
        ("", 4000, "3124"),  # only the logged, rounded total of 24,996 is known
        ("srun --nodes 3 torchrun --nnodes 3 --no-python ", 25000, "3125"),
        ("a log line cut by a ki", 25000, "3125"),
    ],
)
def test_run_of_the_previous_release_keeps_its_logged_flags(
    run_recipe, tmp_path, prefix, tokens, max_tokens
):
    run_directory = tmp_path / "my work/selfkd"
    (run_directory / "checkpoints").mkdir(parents=True)
    (run_directory / "checkpoints/checkpoint_last.pt").touch()
    (run_directory / "flags.txt").write_text("--seed 7\n")
    failed_attempt = LOGGED_COMMAND.replace("--dropout 0.1", "--dropout 9")
    log = f"{failed_attempt}usage: fairseq-train [-h]\n{prefix}{LOGGED_COMMAND}epoch 001\n"
    (run_directory / "train.log").write_text(log)

    result = run_recipe(NEW_FLAGS, tokens, FLAGS="--seed 7", GPUS="8")
    expected = run_recipe(tokens=8 * int(max_tokens), FLAGS="--seed 7", GPUS="8", SYSTEM="fresh")
    assert get_value(result, "--max-tokens") == max_tokens
    assert get_arguments(result) == [
        argument.replace("/fresh/", "/selfkd/") for argument in get_arguments(expected)
    ]


def test_flags_may_change_only_in_the_stopping_limit(run_recipe, tmp_path):
    run_recipe(FLAGS="--seed 7", STAGES="")
    extended = run_recipe(NEW_FLAGS, FLAGS="--max-update 200 --seed 7", STAGES="")
    assert get_value(extended, "--max-update") == "200"
    assert get_value(extended, "--dropout") == "0.1"
    reseeded = run_recipe(FLAGS="--max-update 200 --seed 8", check=False)
    assert (reseeded.returncode, "other FLAGS" in reseeded.stderr) == (1, True)

    # Without a checkpoint, a higher limit would train from scratch and replace model.pt.
    run_directory = tmp_path / "my work/selfkd"
    (run_directory / "checkpoints/checkpoint_last.pt").rename(run_directory / "model.pt")
    restarted = run_recipe(FLAGS="--max-update 300 --seed 7", check=False)
    assert (restarted.returncode, "other FLAGS" in restarted.stderr) == (1, True)
