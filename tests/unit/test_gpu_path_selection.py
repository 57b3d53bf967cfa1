"""How `--gpu-path auto` selects a path from the device check's results, and caches them."""

from dataclasses import replace

import pytest
import torch

from selfkd_plugin.training import gpu_path
from selfkd_plugin.training.device_check import cache, runner
from selfkd_plugin.training.device_check.cases import CaseResult, CheckCase

MODEL = {"encoder_embed_dim": 16}
CASE = CheckCase("training", "cpu", "bf16", "graphs", {**MODEL, "attention_dropout": 0.1})


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(
    ("source", "expected_reason"),
    [
        ("import os; os.abort()", "graphs: crash (exit status -6)"),
        ("import time; time.sleep(600)", "graphs: timeout (no result after 2 seconds)"),
    ],
)
def test_crash_or_hang_selects_eager_and_is_not_cached(
    source, expected_reason, cache_home, monkeypatch
):
    monkeypatch.setattr(runner, "WORKER_SOURCE", source)
    monkeypatch.setattr(runner, "TIMEOUT_SECONDS", 2 if "sleep" in source else 60)
    selected, reason = gpu_path.select_gpu_path(CASE)
    assert selected == "eager" and expected_reason in reason
    assert not cache_home.exists()


def stub_case_results(monkeypatch, **results):
    """Make the check return these results, and return the list of the paths that it ran."""
    checked = []

    def run_case(case):
        checked.append(case.gpu_path)
        return results[case.gpu_path]

    monkeypatch.setattr(gpu_path, "run_case", run_case)
    return checked


@pytest.mark.parametrize(
    ("compiled", "expected", "is_cached"),
    [
        (CaseResult("pass", "", 1.0), "compiled", True),
        (CaseResult("pass", "", 3.0), "graphs", True),
        (CaseResult("mismatch", ""), "graphs", True),
        (CaseResult("out of memory", ""), "graphs", False),
    ],
)
def test_fastest_passing_path_is_selected(compiled, expected, is_cached, monkeypatch):
    checked = stub_case_results(monkeypatch, graphs=CaseResult("pass", "", 2.0), compiled=compiled)
    assert [gpu_path.select_gpu_path(CASE)[0] for _ in range(2)] == [expected] * 2
    assert checked == ["graphs", "compiled", *["compiled"] * (not is_cached)]


def test_cache_entry_holds_for_one_configuration_only(monkeypatch):
    paths = {cache.get_cache_path(CASE), cache.get_cache_path(replace(CASE, max_tokens=999))}
    assert len(paths) == 1
    for change in {"precision": "fp16"}, {"options": MODEL}, {"teacher_options": [MODEL]}:
        paths.add(cache.get_cache_path(replace(CASE, **change)))
    for owner, name, value in (
        (torch, "__version__", "0"),
        (cache, "__version__", "0"),
        (cache, "get_device_name", lambda device: "another GPU"),
    ):
        monkeypatch.setattr(owner, name, value)
        paths.add(cache.get_cache_path(CASE))
    assert len(paths) == 7


@pytest.mark.parametrize("fault", ["unwritable", "corrupt"])
def test_broken_cache_only_repeats_the_check(fault, cache_home, monkeypatch):
    passed = CaseResult("pass", "", 1.0)
    checked = stub_case_results(monkeypatch, graphs=passed, compiled=passed)
    if fault == "unwritable":
        cache_home.write_text("a file, not a directory")
    gpu_path.select_gpu_path(CASE)
    if fault == "corrupt":
        for entry in cache_home.rglob("*.json"):
            entry.write_text('{"status": "pass"')
    assert gpu_path.select_gpu_path(CASE)[0] == "graphs"
    assert len(checked) == 4
