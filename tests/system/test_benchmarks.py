import json
import runpy
import subprocess
import sys
from dataclasses import replace

import pytest

from commands import REPO_ROOT


def test_benchmark_writes_table_and_plot_without_corpora(tmp_path, monkeypatch):
    monkeypatch.delenv("SELFKD_DATA", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(REPO_ROOT))
    flags = "--suite", "tools", "--only", "score, 100 lines", "--rounds", "2", "--out", tmp_path
    subprocess.run([sys.executable, REPO_ROOT / "benchmarks" / "run.py", *flags], check=True)
    (row,) = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert len(row["reference"]) == len(row["measured"]) == 2
    assert "| score, 100 lines |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_benchmark_keeps_other_results_when_a_system_fails(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(REPO_ROOT / "benchmarks")
    import runner
    import throughput

    # A fake fairseq-train that logs 500 updates, or 2 if it is given the argument "broken".
    script = """
import sys, time
for _ in range(2 if "broken" in sys.argv else 500):
    print('time | INFO | train_inner | {"wpb": "100", "num_updates": "1"}', flush=True)
    time.sleep(0.01)
"""
    monkeypatch.setattr(
        runner.BenchmarkRunner,
        "build_fairseq_command",
        lambda _, *args: [sys.executable, "-c", script, *map(str, args)],
    )
    monkeypatch.setattr(runner.BenchmarkRunner, "prepare_data", lambda *_: tmp_path)
    monkeypatch.setattr(runner.BenchmarkRunner, "machine", {"gpu_gigabytes": 0, "gflops": 1})
    benchmark_runner, case = runner.BenchmarkRunner("cpu", tmp_path, rounds=2), throughput.CASES[0]
    for failing_system in "off", "on":
        systems = {
            name: ["broken"] * (name == failing_system)
            for name in ("fairseq", "on", "off", "eager")
        }
        case = replace(
            case, updates=1 if failing_system == "off" else 5
        )  # in a round; in the warm-up
        rows = list(throughput.compare_systems(benchmark_runner, case, systems))
        assert [len(row.measured) for row in rows if row.case.endswith("eager")] == [2]
        assert not any("off : on" in row.measure for row in rows)
    assert list(benchmark_runner.failures) == [f"{case.name}, off", f"{case.name}, on"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_suite_can_be_started(tmp_path, monkeypatch, device):
    """The filter matches no case, so only the suites' entry points run."""
    monkeypatch.syspath_prepend(REPO_ROOT / "benchmarks")
    script = runpy.run_path(REPO_ROOT / "benchmarks" / "run.py")
    runner = script["BenchmarkRunner"](device, tmp_path, "no such case")
    for suite in "training", "variants", "tools", "scale", "memory":
        assert list(script["SUITES"][suite](runner)) == []


def test_results_page_has_the_stored_scores():
    page = runpy.run_path(REPO_ROOT / "benchmarks" / "results.py")["render_page"]()
    assert page == (REPO_ROOT / "docs" / "results.md").read_text("utf-8")
    assert all(
        f"results/{file.name} -->\n| System" in page for file in (REPO_ROOT / "results").iterdir()
    )


def test_plotted_scores_are_those_of_the_results_page():
    models = json.loads((REPO_ROOT / "benchmarks" / "students.json").read_bytes())["models"]
    page = (REPO_ROOT / "docs" / "results.md").read_text("utf-8")
    section = page.partition("## CTC and the DA-Transformer")[2].partition("###")[0]
    rows = [line.split("|") for line in section.splitlines() if line.startswith("| ")]
    published = {cell.strip() for row in rows for cell in (row[4], row[6])}
    plotted = {f"{bleu:.2f}" for model in models.values() for bleu in model["bleu"].values()}
    assert plotted and plotted <= published


def test_operator_profile_counts_the_flops_of_forward_and_backward():
    import torch

    timer = runpy.run_path(REPO_ROOT / "benchmarks" / "operators.py")["OperatorTimer"]()
    x, layer = torch.ones(3, 5, requires_grad=True), torch.nn.Linear(5, 7)
    with timer:
        layer(x).sum().backward()
    assert timer.flop_count == 3 * (2 * 3 * 5 * 7)
    assert "| matrix products |" in timer.format_table()
