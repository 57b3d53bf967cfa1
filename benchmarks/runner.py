"""Code common to the suites: machine information, data preparation and timed commands."""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypedDict

from corpora import MULTILINGUAL_CORPUS, get_raw_corpus, write_multilingual_corpus

Command = Sequence[object]  # each argument is converted with str()

BENCHMARK_DIR = Path(__file__).resolve().parent
USER_DIR_FLAGS = ["--user-dir", str(BENCHMARK_DIR.parent / "selfkd_plugin")]
SELFKD_COMMAND = [sys.executable, "-m", "selfkd_plugin"]
PLUGIN_MODEL_FLAGS = [
    *USER_DIR_FLAGS,
    *shlex.split("--task selfkd_translation --criterion selfkd_cross_entropy"),
]
PLUGIN_MODEL_FLAGS += ["--arch", "selfkd_transformer"]
UPSTREAM_MODEL_FLAGS = shlex.split("--arch transformer --criterion label_smoothed_cross_entropy")
TRAINING_FLAGS = shlex.split(
    "--share-all-embeddings --label-smoothing 0.1 --optimizer adam --adam-betas (0.9,0.98) "
    "--lr-scheduler inverse_sqrt --log-format json --distributed-world-size 1"
)


@dataclass(frozen=True)
class ModelShape:
    layers: int
    dim: int
    ffn_dim: int
    heads: int

    def get_flags(self) -> list[str]:
        sizes = {"layers": self.layers, "embed-dim": self.dim, "ffn-embed-dim": self.ffn_dim}
        sizes["attention-heads"] = self.heads
        return [f"--{side}-{k}={v}" for side in ("encoder", "decoder") for k, v in sizes.items()]


TINY, SMALL, MID, BASE = (
    ModelShape(4, 128, 256, 4),
    ModelShape(4, 192, 768, 4),
    ModelShape(6, 256, 1024, 4),
    ModelShape(6, 512, 2048, 8),
)


class MachineInfo(TypedDict):
    """The output of machine.py."""

    hardware: str
    gpu_gigabytes: float
    bf16: bool
    gflops: int
    torch: str
    python: str


class CommandError(Exception):
    """A measured command failed."""


@dataclass(frozen=True)
class ResourceUsage:
    seconds: float
    peak_megabytes: float


def wait_for_peak_memory(process: subprocess.Popen[str] | subprocess.Popen[bytes]) -> float:
    """Wait for a process, and return its peak resident memory in MB."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


@dataclass
class BenchmarkRunner:
    device: str
    temp_dir: Path
    case_filter: str = ""
    rounds: int | None = None
    model: Path | None = None
    model_data: Path | None = None
    failures: dict[str, str] = field(default_factory=dict)  # the error of each failed case

    @contextmanager
    def record_failure(self, case: str) -> Iterator[None]:
        """Record an exception in the block as a failure of `case`, so that the other cases run."""
        try:
            yield
        except Exception as error:
            self.failures[case] = f"{type(error).__name__}: {error}"
            print(f"{case} failed: {self.failures[case]}", file=sys.stderr)

    @cached_property
    def environment(self) -> dict[str, str]:
        device_variables = {"CUDA_VISIBLE_DEVICES": ""} if self.device == "cpu" else {}
        paths = os.pathsep.join(
            filter(None, [str(BENCHMARK_DIR.parent), os.environ.get("PYTHONPATH")])
        )
        return {**os.environ, **device_variables, "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}

    @cached_property
    def machine(self) -> MachineInfo:
        # A subprocess keeps torch out of this process, whose memory counts in each child's peak.
        self.run([sys.executable, BENCHMARK_DIR / "machine.py", self.device])
        return json.loads(self.read_last_line())

    def read_last_line(self) -> str:
        """Return the last line that the last command printed."""
        return (self.temp_dir / "log").read_text().splitlines()[-1]

    def is_selected(self, case: str) -> bool:
        return self.case_filter in case

    def run(self, *commands: Command, log: str = "log", **environment: str) -> ResourceUsage:
        """Run `commands` sequentially, and return their total time and peak memory."""
        start, peak_megabytes = time.perf_counter(), 0.0
        for command in commands:
            arguments = [str(argument) for argument in command]
            with (self.temp_dir / log).open("w") as output:
                process = subprocess.Popen(
                    arguments, stdout=output, stderr=output, env={**self.environment, **environment}
                )
                peak_megabytes = max(peak_megabytes, wait_for_peak_memory(process))
            if process.returncode:
                log_tail = (self.temp_dir / log).read_text()[-3000:]
                raise CommandError(f"{shlex.join(arguments)}\n{log_tail}")
        return ResourceUsage(time.perf_counter() - start, peak_megabytes)

    def build_fairseq_command(self, name: str, *arguments: object) -> list[str]:
        return [sys.executable, "-m", f"fairseq_cli.{name}", *map(str, arguments)]

    def build_prepare_command(
        self, train: Path, valid: Path, vocab_size: int, out: Path
    ) -> Command:
        splits = "--train", train, "--valid", valid, "--test", valid, "--keep-overlap"
        sizes = "--vocab-size", vocab_size
        return [*SELFKD_COMMAND, "prepare", "-s", "de", "-t", "en", *splits, *sizes, "--out", out]

    def prepare_data(self, corpus: str, vocab_size: int) -> Path:
        """Return the data directory of `corpus`, which is prepared on the first call."""
        directory = self.temp_dir / f"{corpus}-{vocab_size}"
        if not directory.exists() and corpus == MULTILINGUAL_CORPUS:
            pairs = write_multilingual_corpus(
                get_raw_corpus("Multi30k", self.temp_dir)[0], self.temp_dir / "many"
            )
            splits = (f"--{split}={self.temp_dir}/many.{{pair}}" for split in ("train", "valid"))
            command: list[object] = [*SELFKD_COMMAND, "prepare", "--pairs", *pairs, *splits]
            self.run([*command, "--keep-overlap", "--vocab-size", vocab_size, "--out", directory])
        elif not directory.exists():
            self.run(
                self.build_prepare_command(
                    *get_raw_corpus(corpus, self.temp_dir), vocab_size, directory
                )
            )
        return directory
