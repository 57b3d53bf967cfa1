"""Benchmark selfkd_plugin against upstream fairseq, and write a table and a plot."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gpu_throughput
import memory
import quality
import scale
import throughput
import tools
import variants
from report import ResultRow, write_report
from runner import BenchmarkRunner


def run_training_suite(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    return (throughput if runner.device == "cpu" else gpu_throughput).run_suite(runner)


SUITES = {
    "training": run_training_suite,
    "variants": variants.run_suite,
    "tools": tools.run_suite,
    "scale": scale.run_suite,
    "latency": tools.run_latency_suite,
    "quality": quality.run_suite,
    "memory": memory.run_suite,
}
DEFAULT_SUITES = {
    "cpu": ["training", "variants", "tools", "scale", "latency"],
    "cuda": ["training", "tools", "latency"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--suite", nargs="+", choices=SUITES, help="default: all but the slowest")
    parser.add_argument("--only", default="", help="run the cases whose name contains this text")
    parser.add_argument("--rounds", type=int, help="measurements per system (default: by case)")
    parser.add_argument("--model", type=Path, help="a tiny Multi30k checkpoint to decode with")
    parser.add_argument("--data", type=Path, help="the data directory of --model")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_dir:
        runner = BenchmarkRunner(
            args.device, Path(temp_dir), args.only, args.rounds, args.model, args.data
        )
        rows = []
        for suite in args.suite or DEFAULT_SUITES[args.device]:
            with runner.record_failure(suite):
                for row in SUITES[suite](runner):
                    print(f"{row.case}: {row.measure}: {row.format_ratio()}", file=sys.stderr)
                    rows.append(row)
        if not rows and not runner.failures:
            sys.exit(f"--only {args.only!r} matches no case")
        print(write_report(rows, runner.failures, runner.machine, args.out))
        if runner.failures:
            sys.exit(f"failed: {'; '.join(runner.failures)}")


if __name__ == "__main__":
    main()
