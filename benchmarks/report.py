"""Measurements as a table, a plot and JSON."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

from runner import MachineInfo


@dataclass
class ResultRow:
    """One value for each round. Every ratio is of two values from the same round."""

    case: str
    measure: str
    reference: list[float]
    measured: list[float]
    is_speedup: bool = False  # whether the ratio is a speed-up over fairseq; only those are plotted
    inverse: bool = False  # whether the ratio is reference / measured, as for durations

    def compute_ratios(self) -> list[float]:
        pairs = zip(self.reference, self.measured, strict=True)
        return [a / b if self.inverse else b / a for a, b in pairs]

    def format_ratio(self) -> str:
        compute_ratios = self.compute_ratios()
        ratio_range = (
            f" ({min(compute_ratios):.3g} to {max(compute_ratios):.3g})"
            if len(compute_ratios) > 1
            else ""
        )
        return f"{median(compute_ratios):.3g}{ratio_range}"


def _format_median(values: list[float]) -> str:
    value = median(values)
    return f"{value:,.0f}" if value >= 100 else f"{value:.4g}"


def write_report(
    rows: list[ResultRow], failures: dict[str, str], machine: MachineInfo, out: Path
) -> str:
    """Write results.md, results.json and results.png, and return the table."""
    precision = "with" if machine["bf16"] else "without"
    title = f"{machine['hardware']}, {precision} bf16; torch {machine['torch']}"
    lines = [
        title,
        "",
        "| Case | Measure | Reference | Measured | Ratio (range) |",
        "|---" * 5 + "|",
    ]
    for row in rows:
        cells = (
            row.case,
            row.measure,
            _format_median(row.reference),
            _format_median(row.measured),
            row.format_ratio(),
        )
        lines.append(f"| {' | '.join(cells)} |")
    lines += [f"| {case} | failed | | | |" for case in failures]
    table = "\n".join(lines)
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.md").write_text(table + "\n", encoding="utf-8")
    record = {"machine": machine, "rows": [asdict(row) for row in rows], "failures": failures}
    (out / "results.json").write_text(json.dumps(record, indent=1), encoding="utf-8")
    if plotted := [row for row in rows if row.is_speedup]:
        _plot_speedups(plotted, title, out / "results.png")
    return table


def _plot_speedups(rows: list[ResultRow], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # late, to keep this process small while it measures

    figure = Figure(figsize=(9, 1.3 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    medians = [median(row.compute_ratios()) for row in rows]
    lower_errors = [
        median_ratio - min(row.compute_ratios())
        for row, median_ratio in zip(rows, medians, strict=True)
    ]
    upper_errors = [
        max(row.compute_ratios()) - median_ratio
        for row, median_ratio in zip(rows, medians, strict=True)
    ]
    bars = axes.barh(range(len(rows)), medians, xerr=[lower_errors, upper_errors], color="#4c78a8")
    axes.bar_label(bars, fmt="%.2fx", padding=4)
    axes.set_yticks(range(len(rows)), [row.case for row in rows])
    axes.axvline(1, color="black", linewidth=1, linestyle="--")
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.set_xlabel("speed-up over the reference tool (median and range)")
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)
