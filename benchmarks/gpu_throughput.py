"""Training speed and memory on a GPU against fairseq's --fp16, at two batch sizes."""

from collections.abc import Iterator

from report import ResultRow
from runner import BASE, TINY, UPSTREAM_MODEL_FLAGS, BenchmarkRunner
from throughput import SELF_KD_OFF_FLAGS, SELF_KD_ON_FLAGS, TrainingCase, compare_systems

# fairseq needs several workers to load a large batch. A low initial scale avoids overflows.
FAIRSEQ_FP16_FLAGS = [
    *UPSTREAM_MODEL_FLAGS,
    "--fp16",
    "--fp16-init-scale",
    "4",
    "--num-workers",
    "3",
]
PAPER_DROPOUT_FLAGS = ["--attention-dropout", "0.1", "--activation-dropout", "0.1"]
CORPUS = "all of IWSLT14"
# (case, flags for all its systems, --gpu-path values to time in addition to "compiled")
CASES = [
    (
        TrainingCase("tiny", TINY, "Multi30k", 6000, 30, 3, warmup_turns=8),
        [],
        ["eager", "graphs"],
    ),
    (TrainingCase("base", BASE, CORPUS, 32000, 30, 3, warmup_turns=10), [], ["eager", "graphs"]),
    (TrainingCase("base", BASE, CORPUS, 32000, 10, 3, 25000, warmup_turns=17), [], []),
    (
        TrainingCase("base, attention dropout", BASE, CORPUS, 32000, 30, 3, warmup_turns=10),
        PAPER_DROPOUT_FLAGS,
        [],
    ),
]


def run_suite(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    for case, shared_flags, other_gpu_paths in CASES:
        if runner.is_selected(case.name):
            systems = {
                "fairseq": FAIRSEQ_FP16_FLAGS,
                "on": [*SELF_KD_ON_FLAGS, "--gpu-path", "compiled"],
                "off": [*SELF_KD_OFF_FLAGS, "--gpu-path", "compiled"],
                **{path: [*SELF_KD_ON_FLAGS, "--gpu-path", path] for path in other_gpu_paths},
            }
            systems = {name: [*flags, *shared_flags] for name, flags in systems.items()}
            yield from compare_systems(runner, case, systems)
