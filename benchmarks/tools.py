"""Time each command as a subprocess, against its reference tool."""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial

from corpora import get_corpus_label
from report import ResultRow
from runner import (
    BENCHMARK_DIR,
    BenchmarkRunner,
)
from selfkd_plugin.text.data_directory import DataDirectory
from selfkd_plugin.text.reading import read_lines
from tool_commands import Commands, Systems, ToolCommands


def run_suite(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    tools = ToolCommands(runner)

    def build_case(
        build_pair: Callable[..., tuple[Commands, Commands]], *args: object
    ) -> Callable[[], Systems]:
        return lambda: dict(zip(("reference", ""), build_pair(*args), strict=True))

    cases: dict[str, Callable[[], Systems]] = {
        "tiny, 3,000 lines": partial(tools.build_decoding_systems, 3000),
        "fairseq-generate, base, 100 lines": build_case(tools.build_generate_pair, "base", 100),
    }
    if runner.device == "cpu":  # the GPU suite is kept short
        cases |= {
            "tiny, 10 lines": partial(tools.build_decoding_systems, 10),
            "distill, tiny, 3,000 lines": build_case(tools.build_distill_pair, 3000),
            "rescore, tiny, 3,000 pairs": build_case(tools.build_rescore_pair, 3000),
            **{
                f"prepare, {get_corpus_label(corpus)}": build_case(
                    tools.build_prepare_pair, corpus, size
                )
                for corpus, size in (("Multi30k", 29_000), ("Tatoeba", 165_000))
            },
            "score, 100 lines": build_case(tools.build_score_pair, 100),
            "score, 10,000 lines": build_case(tools.build_score_pair, 10_000),
            "average, 5 tiny": build_case(tools.build_average_pair, "tiny"),
            "average, 5 base": build_case(tools.build_average_pair, "base"),
        }
    rounds = runner.rounds or (3 if runner.device == "cpu" else 1)
    for case, build_systems in cases.items():
        if not runner.is_selected(case):
            continue
        with runner.record_failure(case):
            systems = build_systems()
            seconds: dict[str, list[float]] = {name: [] for name in systems}
            for _ in range(rounds):
                for name, commands in systems.items():
                    seconds[name].append(tools.measure_usage(commands).seconds)
            reference = seconds.pop(next(iter(systems)))
            for name, measured in seconds.items():
                title, measure = (
                    ", ".join(filter(None, (name, case))),
                    "seconds, reference : plugin",
                )
                yield ResultRow(title, measure, reference, measured, is_speedup=True, inverse=True)


def run_latency_suite(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Sentences at five quantiles of newstest's lengths, in the subwords of a 32k vocabulary."""
    text = ToolCommands(runner).write_text("newstest", 3003)
    subwords = DataDirectory.open(runner.prepare_data("newstest", 32000)).subwords()
    sides = (subwords.encode(list(read_lines(f"{text}.{side}"))) for side in ("en", "de"))
    pairs = sorted(
        (len(source) + 1, len(target) + 1) for source, target in zip(*sides, strict=True)
    )
    lengths = json.dumps(pairs[len(pairs) // 10 :: len(pairs) // 5])
    script = [sys.executable, BENCHMARK_DIR / "latency.py", runner.device, runner.rounds or 3]
    runner.run([*script, lengths, runner.case_filter])
    for case, seconds in json.loads(runner.read_last_line()).items():
        times = {name: [1000 * duration for duration in rounds] for name, rounds in seconds.items()}
        first, *others = times
        for name in others:
            measure = f"ms a sentence, {first} : this"
            yield ResultRow(
                f"{name}, {case}", measure, times[first], times[name], first == "fairseq", True
            )
