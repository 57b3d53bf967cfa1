"""A report's tables, as cells and in Markdown and LaTeX."""

import re
from collections.abc import Sequence
from typing import Literal

from .schema import MetricSummary, Report, SystemResults

Cells = list[list[str]]  # the first row is the header

TEST_SET_BLEU_TITLE, EARLIER_TITLE = "BLEU by test set", "Scores at earlier lengths"

_LATEX_ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | {"±": r"$\pm$", "[": "{[}", "*": "{*}"}
_LATEX_ESCAPES |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


def build_tables(results: Report) -> dict[str, Cells]:
    """Return the tables by their titles, the main one first."""
    names, length = [system["name"] for system in results["systems"]], results["length"]
    tables = {f"Scores on {results['split']}": build_scores_table(results)}
    if results.get("test_sets"):
        tables[TEST_SET_BLEU_TITLE] = _build_test_set_table(results, "bleu")
        tables["chrF by test set"] = _build_test_set_table(results, "chrf")
    if earlier := results.get("earlier"):
        tables[EARLIER_TITLE] = build_scores_table({**results, "systems": earlier})
    if systems := results.get("overlap", {}).get("systems"):
        title = f"Scores on the {results['split']} pairs that are not in the training data"
        tables[title] = build_scores_table({**results, "systems": systems})
    if rows := results["by_direction"]:
        header = [f"{name} ({kind})" for kind in ("13a", "own tokenizer") for name in names]
        body = [
            [row["label"], *map(_format_number, row["with_13a"] + row["with_own_tokenizer"])]
            for row in rows
        ]
        tables["BLEU by direction"] = [["Direction", *header], *body]
    columns = zip(length["rows"], length["counts"], *length["systems"].values(), strict=True)
    body = [[label, str(count), *map(_format_number, values)] for label, count, *values in columns]
    tables["BLEU by length"] = [["Source subwords", "Sentences", *names], *body]
    return tables


def build_scores_table(results: Report) -> Cells:
    rows = []
    for system in results["systems"]:
        bleu, chrf = system["bleu"], system["chrf"]
        rows.append(
            {
                "System": system["name"],
                "Directory": system.get("directory", ""),
                "BLEU": _format_mean_and_std(bleu),
                "Gain": _format_number(bleu.get("gain"), "+.2f"),
                "p, sentences": _format_number(bleu.get("p_sentences"), ".3f"),
                "p, seeds": _format_number(bleu.get("p_seeds"), ".3f"),
                "chrF": _format_mean_and_std(chrf),
                "p, chrF": _format_number(chrf.get("p_sentences"), ".3f"),
                "COMET": _format_mean_and_std(system.get("comet")),
                **{
                    f"BLEU, {name}": _format_mean_and_std(summary)
                    for name, summary in system.get("test_sets", {}).items()
                },
                "Valid BLEU": _format_mean_and_std(system.get("valid_bleu"))
                * (results["split"] != "valid"),
                "Valid NLL": _format_mean_and_std(system.get("valid_nll")),
                "Updates": _format_updates(system.get("updates", ())),
                "Converged": _format_convergence(system.get("converged", ())),
                f"Training, {results['device']}-minutes": _format_number(
                    system.get("minutes"), ".1f"
                ),
                "Teacher's": _format_number(system.get("teacher_minutes") or None, ".1f"),
            }
        )
    return _remove_empty_columns(rows)


def _build_test_set_table(results: Report, metric: Literal["bleu", "chrf"]) -> Cells:
    """Return the main text's scores, and those of each named test set beside them."""
    systems_by_text: dict[str, list[SystemResults]] = {results["split"]: results["systems"]}
    systems_by_text |= {test["name"]: test["systems"] for test in results["test_sets"]}
    cells = [["System"], *([system["name"]] for system in results["systems"])]
    for name, systems in systems_by_text.items():
        has_gains = len(systems) > 1
        cells[0] += [name, *["Gain", "p, sentences"] * has_gains]
        for row, summary in zip(cells[1:], (system[metric] for system in systems), strict=True):
            gain = _format_number(summary.get("gain"), "+.2f")
            p_value = _format_number(summary.get("p_sentences"), ".3f")
            row += [_format_mean_and_std(summary), *[gain, p_value] * has_gains]
    return cells


def list_signatures(results: Report) -> dict[str, str]:
    """Return the main signatures, and those of the named test sets that differ from them."""
    return results["signatures"] | {
        f"{metric}, {test['name']}": signature
        for test in results["test_sets"]
        for metric, signature in test["signatures"].items()
        if signature != results["signatures"][metric]
    }


def _format_updates(updates_by_seed: Sequence[int | None]) -> str:
    counts = [f"{updates:,}" for updates in updates_by_seed if updates]
    return counts[0] if len(set(counts)) == 1 else " / ".join(counts)


def _format_convergence(states_by_seed: Sequence[bool | None]) -> str:
    if all(state is None for state in states_by_seed):
        return ""
    count, total = states_by_seed.count(True), len(states_by_seed)
    return {0: "no", total: "yes"}.get(count, f"{count} of {total} seeds")


def _remove_empty_columns(rows: list[dict[str, str]]) -> Cells:
    header = [key for key in rows[0] if any(row[key] for row in rows)]
    return [header, *([row[key] for key in header] for row in rows)]


def _format_number(value: float | None, format_spec: str = ".2f") -> str:
    return "" if value is None else format(value, format_spec)


def _format_mean_and_std(summary: MetricSummary | None) -> str:
    if summary is None:
        return ""
    return " ± ".join(
        _format_number(value) for value in (summary["mean"], summary["spread"]) if value is not None
    )


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_{}\[\]<>|&~#$]", r"\\\g<0>", text)


def format_markdown_table(cells: Cells) -> str:
    lines = [f"| {' | '.join(map(_escape_markdown, row))} |" for row in cells]
    lines.insert(1, "|---|" + "--:|" * (len(cells[0]) - 1))
    return "\n".join(lines)


def format_markdown_report(results: Report) -> str:
    blocks = []
    for title, cells in build_tables(results).items():
        blocks += [f"## {title}", format_markdown_table(cells)]
    verdicts = [verdict for system in results["systems"] if (verdict := system["verdict"])]
    blocks[2:2] = map(_escape_markdown, [*verdicts, *results.get("notes", ())])
    signatures = "\n".join(f"    {name}: {text}" for name, text in list_signatures(results).items())
    return "\n\n".join([*blocks, signatures]) + "\n"


def format_latex_report(results: Report) -> str:
    lines = [
        r"% \usepackage{booktabs}",
        *(f"% {name}: {signature}" for name, signature in list_signatures(results).items()),
    ]
    lines += [f"% {note}" for note in results.get("notes", ())]
    for title, cells in build_tables(results).items():
        header, *body = (
            " & ".join(cell.translate(str.maketrans(_LATEX_ESCAPES)) for cell in row) + r" \\"
            for row in cells
        )
        lines += ["", f"% {title}", rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}"]
        lines += [r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"
