"""Whether the resident memory of fairseq-train grows in a long run."""

import subprocess
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from corpora import get_corpus_label
from report import ResultRow
from runner import PLUGIN_MODEL_FLAGS, TRAINING_FLAGS, BenchmarkRunner, CommandError, ModelShape
from selfkd_plugin.workflows.fairseq_train import parse_log_line

MAX_UPDATE, LOG_INTERVAL = 5000, 500
# The model is small, so that a leak of a few kB per update is measurable.
SHAPE, VOCAB_SIZE = ModelShape(3, 32, 64, 2), 1000
FLAGS = f"""
    --selfkd-warmup-updates 0 --dropout 0.1 --store-ema --max-tokens 500 --lr 0.003
    --max-update {MAX_UPDATE} --log-interval {LOG_INTERVAL} --num-workers 0
    --save-interval-updates {LOG_INTERVAL // 2} --keep-interval-updates 1 --keep-last-epochs 1
"""


def read_resident_megabytes(pid: int) -> float:
    """Linux only."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


def run_suite(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    case = f"{get_corpus_label('Multi30k')}, {MAX_UPDATE:,} updates with validations and saves"
    if not runner.is_selected(case):
        return
    arguments = [
        runner.prepare_data("Multi30k", VOCAB_SIZE),
        *PLUGIN_MODEL_FLAGS,
        *TRAINING_FLAGS,
        *SHAPE.get_flags(),
        *FLAGS.split(),
    ]
    command = runner.build_fairseq_command(
        "train", *arguments, "--save-dir", runner.temp_dir / "long run"
    )
    megabytes_by_update: dict[int, float] = {}
    log_tail: deque[str] = deque(maxlen=30)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=runner.environment
    ) as process:
        for line in process.stdout or ():
            log_tail.append(line)
            if stats := parse_log_line(line, "train_inner"):
                megabytes_by_update[int(stats["num_updates"])] = read_resident_megabytes(
                    process.pid
                )
    if process.returncode:
        raise CommandError("fairseq-train\n" + "".join(log_tail))
    initial_megabytes = megabytes_by_update.pop(LOG_INTERVAL)
    for update, resident in megabytes_by_update.items():
        yield ResultRow(
            case,
            f"resident MB, update {LOG_INTERVAL} : {update:,}",
            [initial_megabytes],
            [resident],
        )
