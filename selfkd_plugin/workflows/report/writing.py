"""Writing a report's four files."""

import io
import shlex
from base64 import b64encode
from pathlib import Path

import jinja2

from ...analysis.plots import Table, plot_tables
from ...io.atomic import write_json
from ...text.reading import write_lines
from ..comet import CometScorer
from .results import collect_results, find_largest_differences
from .schema import ExperimentMetadata, Report
from .tables import build_tables, format_latex_report, format_markdown_report, list_signatures
from .texts import EvaluationTexts, ReportInputs, RunsBySystem

DIAGNOSTIC_LABELS = {
    "kd_pearson": "correlation with the layer above",
    "kd_weight": "adaptation weight",
    "kd_share": "distillation gradient, % of the main one",
}


def write_report(
    out: Path,
    split: str,
    runs: RunsBySystem,
    metadata: ExperimentMetadata,
    comet: CometScorer | None,
    inputs: ReportInputs | None = None,
) -> Report:
    """Write report.json, .md, .tex and .html to `out`, and return the contents of the first."""
    texts = EvaluationTexts(out / "data", split, runs)
    results = collect_results(
        out, texts, runs, metadata, comet, inputs or ReportInputs(out / "data")
    )
    write_json(out / "report.json", results)
    for extension, text in (
        ("md", format_markdown_report(results)),
        ("tex", format_latex_report(results)),
        ("html", _render_html(results, texts)),
    ):
        write_lines(out / f"report.{extension}", [text.rstrip()])
    return results


def _render_html(results: Report, texts: EvaluationTexts) -> str:
    names = [system["name"] for system in results["systems"]]
    curves = {
        system["name"]: {k: dict(v) for k, v in system["curves"].items()}
        for system in results["systems"]
    }
    for system_curves in curves.values():
        kd_grad, mt_grad = system_curves.get("kd_grad", {}), system_curves.get("mt_grad", {})
        system_curves["kd_share"] = {
            k: 100 * value / mt_grad[k] for k, value in kd_grad.items() if mt_grad.get(k)
        }

    def build_curve_table(key: str, measure: str, skip_fraction: float = 0.0) -> Table:
        points_by_system = {
            name: system_curves[key]
            for name, system_curves in curves.items()
            if system_curves.get(key)
        }
        updates = sorted({update for points in points_by_system.values() for update in points})
        updates = updates[int(skip_fraction * len(updates)) :]
        return Table(
            measure,
            "updates",
            updates,
            {k: [*map(v.get, updates)] for k, v in points_by_system.items()},
        )

    def render_data_url(*tables: Table) -> str | None:
        if not all(table.systems for table in tables):
            return None
        plot_tables(tables, svg := io.StringIO(), names)
        return "data:image/svg+xml;base64," + b64encode(svg.getvalue().encode()).decode()

    nll_table = build_curve_table("valid_nll_loss", "validation NLL, bits")
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    return (
        jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        .get_template("page.html")
        .render(
            results,
            tables=build_tables(results),
            signatures=list_signatures(results),
            learning_curves=render_data_url(
                nll_table, build_curve_table("valid_nll_loss", "the same, in the second half", 0.5)
            ),
            diagnostics=render_data_url(
                *(build_curve_table(key, label) for key, label in DIAGNOSTIC_LABELS.items())
            ),
            by_length=render_data_url(Table(**results["length"])),
            examples={name: find_largest_differences(texts, name) for name in names[1:]},
            commands={name: shlex.join(flags) for name, flags in results["flags"].items()},
        )
    )
