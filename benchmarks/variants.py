"""Training speed of each model and loss variant, relative to the plugin's transformer."""

from collections.abc import Iterator

from corpora import MULTILINGUAL_CORPUS
from report import ResultRow
from runner import BASE, PLUGIN_MODEL_FLAGS, TINY, BenchmarkRunner
from selfkd_plugin.workflows.experiment.systems import SYSTEM_PRESETS
from throughput import SELF_KD_ON_FLAGS, TrainingCase, measure_interleaved
from tool_commands import ToolCommands

MULTILINGUAL_FLAGS = [*SELF_KD_ON_FLAGS, "--task", "selfkd_multilingual_translation"]
NAT_FLAGS = [
    *PLUGIN_MODEL_FLAGS,
    "--task",
    "hint_nat_translation",
    "--arch",
    "hint_nat",
    "--criterion",
    "hint_nat_loss",
]
LANGUAGE_AWARE_SYSTEMS = {
    "language-aware": [*MULTILINGUAL_FLAGS, "--language-aware-norm", "--language-aware-transform"]
}
MHPLSTM_SYSTEMS = {"MHPLSTM": [*SELF_KD_ON_FLAGS, "--arch", "selfkd_mhplstm"]}
PAPER_SYSTEMS = {
    name: [*SELF_KD_ON_FLAGS, *SYSTEM_PRESETS[name].flags.format(half=0).split()]
    for name in ("paper-network", "aio-kd", "seer-forcing")
}


def build_teacher_systems() -> dict[str, list[str]]:
    """Return the flags of the systems that need a --teacher-path, without it."""
    methods = "word", "selective", "annealing", "tie"
    systems = {f"{name} KD": [*SELF_KD_ON_FLAGS, "--kd-method", name] for name in methods}
    systems["annealing KD"] += ["--kd-annealing-updates", "1000000"]
    systems |= {"NAT, hints": NAT_FLAGS, "NAT, tuned preset": [*NAT_FLAGS, "--nat-preset", "tuned"]}
    for name, arch in ("CTC", "ctc_nat"), ("DAG", "dag_nat"):
        flags = [*NAT_FLAGS, "--arch", arch, "--criterion", f"{arch}_loss", "--nat-glancing"]
        flags += ["--label-smoothing", "0", "--nat-upsample-factor", "3"] * (name == "DAG")
        systems[f"{name}, glancing and hints"] = flags
        systems[f"{name}, glancing"] = [
            *flags,
            "--hint-hidden-weight=0",
            "--hint-alignment-weight=0",
        ]
    return systems


def run_suite(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    teacher_systems = build_teacher_systems()
    for size, shape, updates, rounds in ("tiny", TINY, 2, 5), ("base", BASE, 1, 3):
        updates *= 10 if runner.device == "cuda" else 1
        for corpus, baseline_flags, variants in (
            ("Multi30k", SELF_KD_ON_FLAGS, MHPLSTM_SYSTEMS),
            (MULTILINGUAL_CORPUS, MULTILINGUAL_FLAGS, LANGUAGE_AWARE_SYSTEMS),
        ):
            case = TrainingCase(
                size, shape, corpus, 8000 if size == "tiny" else 32000, updates, rounds
            )
            if (size, corpus) == ("tiny", "Multi30k"):
                variants = variants | PAPER_SYSTEMS | teacher_systems
            variants = {
                name: flags
                for name, flags in variants.items()
                if runner.is_selected(f"{case.name}, {name}")
            }
            if not variants:
                continue
            for name in variants.keys() & teacher_systems.keys():  # both calls reuse their output
                data = runner.prepare_data(corpus, case.vocab_size)
                teacher = ToolCommands(runner).train_model(shape, data, 1)
                variants[name] = [*variants[name], "--teacher-path", str(teacher)]
            systems = {"baseline": baseline_flags, **variants}
            speeds, _ = measure_interleaved(runner, case, systems)
            for name in filter(speeds.__contains__, variants if "baseline" in speeds else ()):
                yield ResultRow(
                    f"{case.name}, {name}",
                    "tokens/s, baseline : variant",
                    speeds["baseline"],
                    speeds[name],
                )
