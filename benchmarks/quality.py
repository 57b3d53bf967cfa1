"""Validation loss of the plugin and of upstream fairseq after the same number of updates."""

import os
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from corpora import get_corpus_label
from report import ResultRow
from runner import PLUGIN_MODEL_FLAGS, TINY, TRAINING_FLAGS, UPSTREAM_MODEL_FLAGS, BenchmarkRunner
from selfkd_plugin.workflows.fairseq_train import parse_log_line

SEEDS = 1, 2, 3
FLAGS = shlex.split(
    "--dropout 0.2 --lr 0.003 --warmup-updates 200 --max-tokens 1200 --max-update 800 "
    "--no-save --num-workers 0"
)
# Without distillation the two differ only in their dropout masks and their rounding.
SYSTEMS = {"fairseq": UPSTREAM_MODEL_FLAGS, "plugin": [*PLUGIN_MODEL_FLAGS, "--selfkd-alpha", "0"]}


def run_suite(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    data = runner.prepare_data("Multi30k", 6000)

    def measure_valid_loss(system: str, seed: int) -> float:
        name = f"{system}{seed}"
        arguments = [*TRAINING_FLAGS, *TINY.get_flags(), *FLAGS, *SYSTEMS[system], "--seed", seed]
        command = runner.build_fairseq_command(
            "train", data, *arguments, "--save-dir", runner.temp_dir / name
        )
        runner.run(command, log=f"{name}.log", OMP_NUM_THREADS="1")
        lines = (runner.temp_dir / f"{name}.log").read_text().splitlines()
        return [stats["valid_loss"] for line in lines if (stats := parse_log_line(line, "valid"))][
            -1
        ]

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 6)) as pool:
        jobs = {
            (name, seed): pool.submit(measure_valid_loss, name, seed)
            for name in SYSTEMS
            for seed in SEEDS
        }
    for seed in SEEDS:
        fairseq_loss, plugin_loss = (jobs[name, seed].result() for name in SYSTEMS)
        case = f"tiny, {get_corpus_label('Multi30k')}, seed {seed}"
        yield ResultRow(case, "validation loss, fairseq : plugin", [fairseq_loss], [plugin_loss])
