"""The network flags of the recipes. `fairseq-train` is replaced as in test_recipe_resume.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from commands import REPO_ROOT

FAKE_TRAIN = r"""#!/bin/bash
printf '%s\n' "$@"
while [[ $1 != --save-dir ]]; do shift; done
mkdir -p "$2" && touch "$2/checkpoint_last.pt"
"""
NETWORK_FLAGS = {"--normalize-residual", "--no-projection-bias", "--fan-in-init"}
PAPER_RECIPES = "iwslt14_de_en", "wmt14_en_de", "wmt14_en_fr", "wmt15_cs_en", "opus100"


@pytest.fixture
def get_network_flags(tmp_path):
    """Return a function that runs a recipe's train stage, and returns the flags that it added."""
    (tmp_path / "fairseq-train").write_text(FAKE_TRAIN)
    (tmp_path / "fairseq-train").chmod(0o755)
    search_path = os.pathsep.join(map(str, (tmp_path, Path(sys.executable).parent, os.defpath)))

    def run_train_stage(name, **variables):
        environment = {**os.environ, "PATH": search_path, "PYTHONPATH": str(REPO_ROOT)}
        environment |= {"GPUS": "1", "STAGES": "train", **variables}
        command = [REPO_ROOT / "examples" / name / "run.sh"]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        if result.returncode:
            raise RuntimeError(result.stderr)
        return NETWORK_FLAGS & set(result.stdout.splitlines())

    return run_train_stage


@pytest.mark.parametrize(
    ("name", "variables", "expected"),
    [
        *((name, {}, NETWORK_FLAGS) for name in PAPER_RECIPES),
        ("multi30k", {}, set()),
        ("multi30k", {"PAPER_NETWORK": "1"}, NETWORK_FLAGS),
        ("wmt14_en_de", {"PAPER_NETWORK": "0"}, set()),
        ("wmt14_en_de", {"FLAGS": "--arch selfkd_mhplstm"}, NETWORK_FLAGS),
        ("wmt14_en_de", {"FLAGS": "--seed 2 --arch=transformer"}, set()),
        ("wmt14_en_de", {"FLAGS": "--encoder-normalize-before"}, set()),
    ],
)
def test_recipe_selects_its_network(get_network_flags, name, variables, expected):
    assert get_network_flags(name, **variables) == expected


def test_started_run_keeps_its_network(get_network_flags):
    get_network_flags("wmt14_en_de", PAPER_NETWORK="0")
    assert get_network_flags("wmt14_en_de") == set()
    with pytest.raises(RuntimeError, match="trained with PAPER_NETWORK=0; set another SYSTEM"):
        get_network_flags("wmt14_en_de", PAPER_NETWORK="1")
    with pytest.raises(RuntimeError, match="PAPER_NETWORK must be 0 or 1, got yes"):
        get_network_flags("wmt14_en_de", PAPER_NETWORK="yes")


@pytest.mark.parametrize("paper_network", ["0", "1"])
def test_student_that_copies_the_encoder_has_the_teachers_network(get_network_flags, paper_network):
    teacher_flags = get_network_flags("wmt14_en_de", PAPER_NETWORK=paper_network)
    assert get_network_flags("wmt14_nat") == set()
    tuned_flags = get_network_flags("wmt14_nat", SYSTEM="tuned", FLAGS="--nat-preset tuned")
    assert tuned_flags == teacher_flags
