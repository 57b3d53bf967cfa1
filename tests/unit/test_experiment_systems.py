"""The fairseq-train flags that a system definition expands to."""

from itertools import pairwise

import pytest

from selfkd_plugin.errors import UserError
from selfkd_plugin.workflows.experiment.presets import SIZE_PRESETS
from selfkd_plugin.workflows.experiment.systems import parse_system


def parse_tiny_system(text, shared_flags=""):
    return parse_system(text, SIZE_PRESETS["tiny"], 60, shared_flags.split(), False)


def get_last_value(flags, name):
    return dict(pairwise(flags)).get(name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nat-hints", ["hint_nat_tiny", "hint_nat_loss"]),
        ("nat-ctc", ["ctc_nat_tiny", "ctc_nat_loss"]),
        ("nat-dag", ["dag_nat_tiny", "dag_nat_loss"]),
    ],
)
def test_non_autoregressive_system_has_its_own_criterion(name, expected):
    system = parse_tiny_system(name)
    assert [get_last_value(system.flags, flag) for flag in ("--arch", "--criterion")] == expected
    assert system.settings.task == "hint_nat_translation"
    assert system.needs_baseline
    assert not parse_tiny_system(f"a={name} --teacher-path teacher.pt").needs_baseline


def test_dag_system_has_no_label_smoothing():
    system = parse_tiny_system("nat-dag", "--label-smoothing 0.2")
    assert get_last_value(system.flags, "--label-smoothing") == "0"


@pytest.mark.parametrize(
    ("text", "shared_flags", "expected_alpha"),
    [
        ("nat-ctc", "", None),
        ("nat-ctc", "--selfkd-alpha 2", 0),
        ("nat-ctc+selfkd", "", 1),
        ("selfkd+nat", "--selfkd-alpha 2", 2),
        ("a=nat-dag --selfkd-beta 0", "", 1),
        ("a=nat-dag+selfkd --selfkd-alpha=0.5", "", 0.5),
    ],
)
def test_non_autoregressive_system_joins_selfkd(text, shared_flags, expected_alpha):
    assert parse_tiny_system(text, shared_flags).settings.selfkd_alpha == expected_alpha


@pytest.mark.parametrize("text", ["nat-ctc+nat-dag", "nat-ctc+word-kd", "mhplstm+nat+selfkd"])
def test_non_autoregressive_system_joins_no_other_preset(text):
    with pytest.raises(UserError, match="cannot be combined"):
        parse_tiny_system(text)
