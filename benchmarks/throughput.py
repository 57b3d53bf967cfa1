"""Training speed and memory of fairseq-train.

All systems of a case run as live processes on the same batches. They are interleaved: one runs a
few updates (a turn) while the others are suspended, so machine noise affects all equally.
"""

import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from tempfile import mkdtemp

from corpora import get_corpus_label
from report import ResultRow
from runner import (
    BASE,
    MID,
    PLUGIN_MODEL_FLAGS,
    SMALL,
    TINY,
    TRAINING_FLAGS,
    UPSTREAM_MODEL_FLAGS,
    BenchmarkRunner,
    CommandError,
    ModelShape,
    wait_for_peak_memory,
)
from selfkd_plugin.workflows.experiment.systems import SYSTEM_PRESETS
from selfkd_plugin.workflows.fairseq_train import parse_log_line


@dataclass(frozen=True)
class TrainingCase:
    size: str
    shape: ModelShape
    corpus: str
    vocab_size: int
    updates: int  # in one turn
    rounds: int = 7
    max_tokens: int = 4096
    warmup_turns: int = 1  # turns that are not timed

    @property
    def name(self) -> str:
        name = f"train {self.size}, {get_corpus_label(self.corpus)}, {self.vocab_size // 1000}k"
        return (
            name
            if self.max_tokens == TrainingCase.max_tokens
            else f"{name}, batch {self.max_tokens}"
        )


CASES = [
    TrainingCase("tiny", TINY, "Multi30k", 8000, 4),
    TrainingCase("tiny", TINY, "IWSLT14", 8000, 3),
    TrainingCase("tiny", TINY, "newstest", 8000, 3),
    TrainingCase("small", SMALL, "Multi30k", 8000, 2, 5),
    TrainingCase("mid", MID, "Multi30k", 8000, 1, 5),
    TrainingCase("mid", MID, "IWSLT14", 8000, 1, 5),
    TrainingCase("base", BASE, "IWSLT14", 32000, 1, 5),
]
SELF_KD_ON_FLAGS, SELF_KD_OFF_FLAGS = (
    [*PLUGIN_MODEL_FLAGS, "--selfkd-warmup-updates", "0"],
    [*PLUGIN_MODEL_FLAGS, "--selfkd-alpha", "0"],
)
RECOMMENDED_SYSTEMS = {
    f"recommended, {phase}": [
        *SELF_KD_OFF_FLAGS,
        *SYSTEM_PRESETS["recommended"].flags.format(third=third).split(),
    ]
    for phase, third in (("first third", 1_000_000), ("later", 0))
}


class SuspendedTraining:
    """A fairseq-train process that is suspended except during `measure_speed`."""

    def __init__(self, runner: BenchmarkRunner, case: TrainingCase, flags: list[str]) -> None:
        arguments: list[object] = [*TRAINING_FLAGS, *case.shape.get_flags(), *flags]
        arguments += ["--max-tokens", case.max_tokens, "--lr", 5e-4]
        arguments += ["--log-interval", 1, "--no-save", "--disable-validation"]
        data = runner.prepare_data(case.corpus, case.vocab_size)
        self.process = subprocess.Popen(
            runner.build_fairseq_command(
                "train", data, *arguments, "--save-dir", mkdtemp(dir=runner.temp_dir)
            ),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=runner.environment,
            start_new_session=True,
        )
        self.case, self.gpu_gigabytes = case, runner.machine["gpu_gigabytes"]
        self.peak_megabytes = 0.0

    def measure_speed(self, updates: int) -> float:
        """Resume for `updates` updates, and return the target tokens per second."""
        log_tail: deque[str] = deque(maxlen=30)
        num_tokens, start = 0.0, time.perf_counter()
        os.killpg(self.process.pid, signal.SIGCONT)
        for line in self.process.stdout or ():
            log_tail.append(line)
            if "recover from OOM" in line:
                break
            if stats := parse_log_line(line, "train_inner"):
                num_tokens, updates = num_tokens + stats["wpb"], updates - 1
                if "gb_free" in stats:
                    used_megabytes = (self.gpu_gigabytes - stats["gb_free"]) * 1024
                    self.peak_megabytes = max(self.peak_megabytes, used_megabytes)
                if updates == 0:
                    os.killpg(self.process.pid, signal.SIGSTOP)
                    return num_tokens / (time.perf_counter() - start)
        raise CommandError("fairseq-train ended early, or ran out of memory:\n" + "".join(log_tail))

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        resident = wait_for_peak_memory(self.process)
        self.peak_megabytes = self.peak_megabytes or resident


def estimate_flops_per_token(case: TrainingCase) -> float:
    """Count the linear layers' FLOPs, assuming one source token per target token."""
    shape = case.shape
    layers = shape.layers * (12 * shape.dim**2 + 4 * shape.dim * shape.ffn_dim)
    return 6 * (layers + shape.dim * case.vocab_size)


def measure_interleaved(
    runner: BenchmarkRunner, case: TrainingCase, systems: dict[str, list[str]]
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """Return each system's speed in each round, and its peak memory. A failed one is left out."""
    speeds: dict[str, list[float]] = {}
    runs: dict[str, SuspendedTraining] = {}
    runner.prepare_data(case.corpus, case.vocab_size)
    with ExitStack() as stack:

        def start_system(name: str) -> None:
            with runner.record_failure(f"{case.name}, {name}"):
                runs[name] = stack.enter_context(
                    closing(SuspendedTraining(runner, case, systems[name]))
                )
                runs[name].measure_speed(case.warmup_turns * case.updates + 1)
                speeds[name] = []

        # Start the systems concurrently on a GPU only; on a CPU they would compete for cores.
        with ThreadPoolExecutor(len(systems) if runner.machine["gpu_gigabytes"] else 1) as pool:
            list(pool.map(start_system, systems))
        for _ in range(runner.rounds or case.rounds):
            for name in filter(speeds.__contains__, systems):
                with runner.record_failure(f"{case.name}, {name}"):
                    speeds[name] = [*speeds.pop(name), runs[name].measure_speed(case.updates)]
    return speeds, {name: runs[name].peak_megabytes for name in speeds}


def compare_systems(
    runner: BenchmarkRunner, case: TrainingCase, systems: dict[str, list[str]]
) -> Iterator[ResultRow]:
    """Yield a row against "fairseq" for each system except "off" (self-distillation off)."""
    name = case.name
    with runner.record_failure(name):
        speeds, peak_megabytes = measure_interleaved(runner, case, systems)
        for system in speeds if "fairseq" in speeds else ():
            if system not in ("fairseq", "off"):
                title = name if system == "on" else f"{name}, {system}"
                yield ResultRow(
                    title, "tokens/s, fairseq : plugin", speeds["fairseq"], speeds[system], True
                )
        if speeds.keys() >= {"on", "off"}:
            measure = "tokens/s, distillation off : on"
            yield ResultRow(name, measure, speeds["off"], speeds["on"], inverse=True)
        if speeds.keys() >= {"on", "fairseq"}:
            yield ResultRow(
                name,
                "peak MB, fairseq : plugin",
                [peak_megabytes["fairseq"]],
                [peak_megabytes["on"]],
            )
        if "on" in speeds:
            gflops = [speed * estimate_flops_per_token(case) / 1e9 for speed in speeds["on"]]
            yield ResultRow(
                name, "GFLOP/s, peak : plugin", [runner.machine["gflops"]] * len(gflops), gflops
            )


def run_suite(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    for case in CASES:
        if runner.is_selected(case.name):
            systems = {
                "fairseq": UPSTREAM_MODEL_FLAGS,
                "on": SELF_KD_ON_FLAGS,
                "off": SELF_KD_OFF_FLAGS,
            }
            if case is CASES[0]:
                systems |= RECOMMENDED_SYSTEMS
            if runner.machine["bf16"]:
                systems["fp32"] = [*SELF_KD_ON_FLAGS, "--precision", "fp32"]
            yield from compare_systems(runner, case, systems)
