"""Store experiments' scores in results/, and generate the tables of docs/results.md from them.

A marker in the page names a JSON file, or a directory whose files share one table.
"""

import argparse
import json
import re
from pathlib import Path

from selfkd_plugin.workflows.report.tables import build_scores_table, format_markdown_table

ROOT = Path(__file__).resolve().parent.parent
RESULTS_DIRECTORY = ROOT / "results"
PAGE_PATH = ROOT / "docs" / "results.md"
TABLE_PATTERN = re.compile(r"(<!-- results/([\w.-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def store_scores(experiment: Path, include_times: bool) -> None:
    """Copy the scores, flags and versions of a report to the file named after `experiment`."""
    keys = ["name", "bleu", "chrf", "valid_bleu", "valid_nll"]
    keys += ["minutes", "teacher_minutes"] * include_times
    report = json.loads((experiment / "report.json").read_bytes())
    summary = {
        key: report[key]
        for key in ("directions", "split", "seeds", "beam", "device", "signatures", "versions")
    }
    summary["systems"] = [
        {key: system[key] for key in keys} | {"flags": " ".join(report["flags"][system["name"]])}
        for system in report["systems"]
    ]
    rounded = json.loads(json.dumps(summary), parse_float=lambda number: round(float(number), 4))
    text = json.dumps({**rounded, "systems": []}, indent=1)
    rows = ",\n".join(f"  {json.dumps(system)}" for system in rounded["systems"])
    name = f"{experiment.resolve().name}.json"
    path = next(RESULTS_DIRECTORY.rglob(name), RESULTS_DIRECTORY / name)
    path.write_text(text.replace("[]", f"[\n{rows}\n ]") + "\n")


def render_table(path: Path) -> str:
    """Return the table of a JSON file, or of a directory's files under one heading row each."""
    if path.is_file():
        return format_markdown_table(build_scores_table(json.loads(path.read_bytes())))
    files = sorted(path.glob("*.json"), key=lambda file: file.stem)
    tables = {file.stem: build_scores_table(json.loads(file.read_bytes())) for file in files}
    headers = sorted((table[0] for table in tables.values()), key=len, reverse=True)
    columns = list(dict.fromkeys(column for header in headers for column in header))
    cells = [columns]
    for name, (header, *rows) in tables.items():
        cells.append([name, *[""] * (len(columns) - 1)])
        for row in rows:
            values = dict(zip(header, row, strict=True))
            cells.append([values.get(column, "") for column in columns])
    text = format_markdown_table(cells)
    for name in tables:  # after format_markdown_table, which escapes asterisks
        text = text.replace(f"| {name} |", f"| **{name}** |")
    return text


def render_page() -> str:
    """Return docs/results.md with each marked table regenerated."""

    def replace_table(match: re.Match[str]) -> str:
        return f"{match[1]}{render_table(RESULTS_DIRECTORY / match[2])}\n{match[3]}"

    return TABLE_PATTERN.sub(replace_table, PAGE_PATH.read_text("utf-8"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", type=Path, help="each is stored under its name")
    parser.add_argument("--timed", action="store_true", help="store training times too")
    args = parser.parse_args()
    for directory in args.experiments:
        store_scores(directory, args.timed)
    PAGE_PATH.write_text(render_page(), "utf-8")
