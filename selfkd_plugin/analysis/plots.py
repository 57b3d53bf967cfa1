"""Tables of metrics, and their figures. Labels are never parsed as mathtext."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..errors import UserError
from ..io.atomic import atomic_file

FIGURE_FORMATS = "png", "pdf", "svg"
STYLE: dict[Any, object] = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "selfkd",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}


@dataclass(frozen=True)
class Table:
    """The value of `measure` for each row and system; None for a row with no examples."""

    measure: str
    heading: str
    rows: Sequence[str] | Sequence[int]
    systems: Mapping[str, Sequence[float | None]]
    counts: Sequence[int] | None = None  # the number of examples in each row
    ordered: bool = True  # a line plot if True, else a bar chart


def check_figure_path(path: str | Path) -> None:
    if Path(path).suffix[1:] not in FIGURE_FORMATS:
        raise UserError(f"--out {path} must end in .{', .'.join(FIGURE_FORMATS)}")


@contextmanager
def open_figure(out: str | Path | TextIO, size: tuple[float, float]) -> Iterator[Figure]:
    """Yield a figure of `size` inches, then save it to `out`: a path, or a stream for SVG."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=size, layout="constrained")
        yield figure
        if not isinstance(out, str | Path):
            figure.savefig(out, format="svg", metadata={"Date": None})
            return
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(out) as temp_path:
            figure.savefig(temp_path, format=Path(out).suffix[1:], dpi=110)


def plot_tables(
    tables: Sequence[Table], out: str | Path | TextIO, color_order: Sequence[str] = ()
) -> None:
    """Plot one panel for each table. A system's index in `color_order` selects its colour."""
    names = list(color_order or tables[0].systems)
    with open_figure(out, (max(5.5, 3.8 * len(tables)), 3.3 + 0.1 * len(names))) as figure:
        handles: dict[str, Artist] = {}
        panels = figure.subplots(1, len(tables), squeeze=False)[0]
        for axes, table in zip(panels, tables, strict=True):
            plot_system = _plot_line if table.ordered else _plot_bars
            for name in table.systems:
                handles[name] = plot_system(axes, table, name, f"C{names.index(name) % 10}")
        figure.legend(handles.values(), handles, loc="outside lower center", frameon=False, ncols=3)


def _plot_line(axes: Axes, table: Table, system: str, color: str) -> Artist:
    axes.set(xlabel=table.heading, ylabel=table.measure)
    axes.grid(axis="y", alpha=0.25)
    # A categorical axis keeps its empty rows; a numeric one interpolates across them.
    points = [
        (row, math.nan if value is None else value)
        for row, value in zip(table.rows, table.systems[system], strict=True)
        if value is not None or isinstance(row, str)
    ]
    x_values, y_values = [x for x, _ in points], [y for _, y in points]
    marker = "o" if len(points) < 20 else ""
    return axes.plot(np.array(x_values), y_values, marker=marker, ms=3, color=color)[0]


def _plot_bars(axes: Axes, table: Table, system: str, color: str) -> Artist:
    row_count, system_count = len(table.rows), len(table.systems)
    axes.set_yticks(range(row_count), [str(row) for row in table.rows])
    axes.set(xlabel=table.measure, ylim=(row_count - 0.5, -0.5))
    height = 0.8 / system_count
    offset = (list(table.systems).index(system) - (system_count - 1) / 2) * height
    widths = [math.nan if value is None else value for value in table.systems[system]]
    return axes.barh([row + offset for row in range(row_count)], widths, height, color=color)[0]
