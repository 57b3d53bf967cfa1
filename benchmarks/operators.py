"""Profile a module's torch operators on one CPU thread, and count its matrix products' FLOPs.

    python benchmarks/operators.py fairseq_cli.train DATA --max-update 5 ...

torch.profiler would distort the times: its records fragment the heap, which causes page faults.
Time outside torch's operators, such as Python's and numpy's, is not counted.
"""

import runpy
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# The index of each product's left operand, whose last dimension is the one summed over.
LEFT_OPERAND_INDICES = {"mm": 0, "bmm": 0, "_linear_pointwise": 0, "addmm": 1, "baddbmm": 1}
PRODUCTS, MAX_ROWS = "matrix products", 10


class OperatorTimer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: Counter[str] = Counter()
        self.flop_count = 0

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        start = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        seconds, name = time.perf_counter() - start, func.__name__.partition(".")[0].rstrip("_")
        if (index := LEFT_OPERAND_INDICES.get(name)) is not None:
            self.flop_count += 2 * result.numel() * args[index].size(-1)
            name = PRODUCTS
        self.seconds[name] += seconds
        return result

    def format_table(self) -> str:
        total, gflops = self.seconds.total(), self.flop_count / 1e9
        rows = [
            f"| {name} | {seconds:.2f} | {seconds / total:.0%} |"
            for name, seconds in self.seconds.most_common(MAX_ROWS)
        ]
        summary = f"{total:.2f} seconds in operators; {gflops:,.1f} GFLOP in {PRODUCTS}"
        return "\n".join([summary, "", "| Operator | Seconds | Share |", "|---|--:|--:|", *rows])


def main() -> None:
    del sys.argv[0]
    torch.set_num_threads(1)  # the timer sees only this thread
    timer = OperatorTimer()
    try:
        with timer:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    finally:
        print(timer.format_table(), file=sys.stderr)


if __name__ == "__main__":
    main()
