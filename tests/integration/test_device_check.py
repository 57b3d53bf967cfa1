"""`selfkd check-device` and `--gpu-path auto`, with injected faults. A CPU fakes the graphs."""

import json
from dataclasses import replace

import pytest
import torch

import fake_cuda_graphs
from commands import REPO_ROOT
from selfkd_plugin import registration  # noqa: F401
from selfkd_plugin.cli.main import main
from selfkd_plugin.losses import self_distillation
from selfkd_plugin.modules import dropout
from selfkd_plugin.ops import padded_attention
from selfkd_plugin.training import cuda_graphs, gpu_path
from selfkd_plugin.training.device_check import operators, runner, training, worker, workload
from selfkd_plugin.training.device_check.cases import CheckCase
from selfkd_plugin.workflows import check_device

MODEL = {
    "encoder_embed_dim": 16,
    "encoder_ffn_embed_dim": 24,
    **{f"{stack}_layers": 2 for stack in ("encoder", "decoder")},
    **{f"{stack}_attention_heads": 2 for stack in ("encoder", "decoder")},
}
CASE = CheckCase("training", "cpu", "bf16", "graphs", {**MODEL, "attention_dropout": 0.1}, [], 150)
AUTO = "--selfkd-warmup-updates 0 --max-update 2 --max-tokens 150"
FAKE_GRAPHS = f"""
import sys; sys.path.append({str(REPO_ROOT / "tests")!r})
import fairseq, fake_cuda_graphs; fake_cuda_graphs.install()
"""
SHORT_TIMING = """
from selfkd_plugin.training.device_check import training, workload
workload.MIN_TIMED_SECONDS, workload.MIN_TIMED_ROUNDS, training.TIMED_BATCH_COUNT = 0, 1, 1
"""
WRONG_GRADIENT = """
from selfkd_plugin.training import cuda_graphs
copy_tensors = cuda_graphs._copy_tensors
def copy_and_clear_one(targets, sources):
    copy_tensors(targets, sources)
    if not targets[-1].requires_grad:
        targets[-1].zero_()
cuda_graphs._copy_tensors = copy_and_clear_one
"""


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def check_in_process(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_path, "supports_cuda_graphs", lambda device: True)
    monkeypatch.setattr(
        cuda_graphs.GraphCapturer, "capture", fake_cuda_graphs.FakeGraphCapturer.capture
    )
    monkeypatch.setattr(workload, "MIN_TIMED_SECONDS", 0)
    monkeypatch.setattr(workload, "MIN_TIMED_ROUNDS", 1)
    monkeypatch.setattr(training, "TIMED_BATCH_COUNT", 1)
    monkeypatch.setattr(cuda_graphs, "_copy_tensors", cuda_graphs._copy_tensors)  # restored later
    return lambda case: worker.check_case(case, tmp_path)


def inject_wrong_gradient(monkeypatch):
    exec(WRONG_GRADIENT, {})


def inject_stale_weights(monkeypatch):
    copy_tensors, copied = cuda_graphs._copy_tensors, set()

    def copy_weights_once(targets, sources):
        if not targets[0].requires_grad or targets[0] not in copied:
            copy_tensors(targets, sources)
        copied.add(targets[0])

    monkeypatch.setattr(cuda_graphs, "_copy_tensors", copy_weights_once)


def inject_new_attention_mask_in_backward(monkeypatch):
    compute_grads = fake_cuda_graphs._compute_grads
    monkeypatch.setattr(
        fake_cuda_graphs, "_compute_grads", lambda *args: compute_grads(*args[:-1], args[-1] + 1)
    )


def inject_constant_dropout_mask(monkeypatch):
    draw_mask = dropout._draw_mask

    def draw_constant_mask(*args):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return draw_mask(*args)

    monkeypatch.setattr(dropout, "_draw_mask", draw_constant_mask)


def inject_missing_distillation_gradient(monkeypatch):
    adapt, capture = self_distillation._adapt_gradient, cuda_graphs.GraphCapturer.capture

    def capture_faulty(capturer, function):
        def replay():
            with monkeypatch.context() as patch:
                patch.setattr(self_distillation, "_adapt_gradient", lambda *a: (a[2], adapt(*a)[1]))
                function()

        return capture(capturer, replay)

    monkeypatch.setattr(cuda_graphs.GraphCapturer, "capture", capture_faulty)


@pytest.mark.parametrize(
    ("inject_fault", "expected_detail"),
    [
        (inject_wrong_gradient, "batch 1: decoder."),
        (inject_stale_weights, "batch 1: "),
        (inject_new_attention_mask_in_backward, "attention dropout uses different masks"),
        (inject_constant_dropout_mask, "dropout repeats its mask"),
        (inject_missing_distillation_gradient, "the distillation gradient"),
    ],
)
def test_training_case_detects_a_fault(
    inject_fault, expected_detail, check_in_process, monkeypatch
):
    inject_fault(monkeypatch)
    result = check_in_process(CASE)
    assert result.status == "mismatch" and expected_detail in result.detail, result


@pytest.mark.parametrize(
    "case",
    [
        replace(CASE, options={**CASE.options, "consistency_weight": 2.0}, time_upstream=True),
        CheckCase(
            "training", "cpu", "fp16", "eager", {**MODEL, "kd_method": "word"}, [MODEL] * 2, 150
        ),
        replace(CASE, gpu_path="eager", options={**MODEL, "selfkd_rank_reduction": "sum"}),
        CheckCase("beam search", "cpu", "fp32", options=MODEL, time_upstream=True),
        CheckCase("non-autoregressive decoding", "cpu", "bf16", options=MODEL),
    ],
    ids=lambda case: case.name,
)
def test_case_passes_without_a_fault(case, check_in_process):
    result = check_in_process(case)
    assert result.status == "pass" and result.seconds > 0, result
    assert (result.speedup is not None) == case.time_upstream


@pytest.mark.parametrize("job", check_device.DECODING_JOBS)
def test_decoding_case_detects_wrong_attention(job, check_in_process, monkeypatch):
    softmax = padded_attention._compute_softmax
    monkeypatch.setattr(
        padded_attention,
        "_compute_softmax",
        lambda x: softmax(x) * (-8 if torch.is_autocast_enabled("cpu") else 1),
    )
    assert check_in_process(CheckCase(job, "cpu", "bf16", options=MODEL)).status == "mismatch"


def test_dropout_is_checked_without_an_attention_dropout_kernel(check_in_process, monkeypatch):
    inject_constant_dropout_mask(monkeypatch)
    monkeypatch.setattr(operators, "supports_attention_dropout", lambda *args: False)
    result = check_in_process(replace(CASE, options=MODEL))
    assert result.status == "mismatch" and result.detail.startswith("dropout repeats its mask")


def test_out_of_memory_is_not_a_mismatch(check_in_process, monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(cuda_graphs, "_copy_tensors", fail)
    assert check_in_process(CASE).status == "out of memory"


def build_prelude(cache_home, device, fault=""):
    """Return the prelude of a `fairseq-train` whose check runs `fault` first, on graphs alone."""
    fake = FAKE_GRAPHS if device.type == "cpu" else "import fairseq\n"
    return f"""{fake}
import os; os.environ["XDG_CACHE_HOME"] = {str(cache_home)!r}
from selfkd_plugin.training import gpu_path, device_check
gpu_path.GRAPH_PATHS = ["graphs"]
runner = device_check.runner
runner.WORKER_SOURCE = {fake + fault + SHORT_TIMING!r} + runner.WORKER_SOURCE
"""


@pytest.mark.parametrize(
    ("fault", "expected_line"),
    [
        ("", "GPU path: graphs, the fastest to pass"),
        (WRONG_GRADIENT, "GPU path: eager, because the device check failed: graphs: mismatch"),
    ],
    ids=["no fault", "wrong gradient"],
)
def test_training_checks_the_device_once(
    fault, expected_line, cli_runner, tmp_path, cache_home, device
):
    for run_number in range(2):
        prelude = build_prelude(cache_home, device, fault)
        result = cli_runner.train(
            tmp_path / str(run_number), AUTO, prelude=prelude, default_to_eager=False
        )
        assert result.output.count("GPU path") == result.output.count(expected_line) == 1
        assert ("running the device check" in result.output) == (run_number == 0)
        assert len(result.get_log_records()) == 2


def test_auto_is_eager_on_several_devices(cli_runner, tmp_path, cache_home, device):
    prelude = build_prelude(cache_home, device)
    result = cli_runner.train_distributed(
        tmp_path / "run", AUTO, 1, prelude=prelude, default_to_eager=False
    )
    assert "GPU path: eager, because graphs are untested on several GPUs" in result.output


@pytest.mark.parametrize("as_json", [False, True])
def test_command_reports_every_case_after_a_crash(as_json, monkeypatch, capsys):
    source = """
import json, sys
if json.load(open("case.json"))["job"] == "beam search":
    sys.exit("the kernel failed")
json.dump(dict(status="pass", detail="", seconds=1, stock_seconds=3), open("result.json", "w"))
"""
    monkeypatch.setattr(runner, "WORKER_SOURCE", source)
    assert main(["check-device", "--cpu", *["--json"] * as_json]) == 1
    output = capsys.readouterr().out
    cases = check_device.list_cases(torch.device("cpu"))
    assert torch.__version__ in output and "the kernel failed" in output
    if as_json:
        actual = [(case["status"], case["speedup"]) for case in json.loads(output)["cases"]]
        assert actual == [("crash", None) if c.job == "beam search" else ("pass", 3) for c in cases]
    else:
        assert output.count("3.00x") == sum(case.job != "beam search" for case in cases)
