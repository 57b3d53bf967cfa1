"""What the last command asked the report to cover, as experiment.json records it."""

from dataclasses import dataclass, field
from pathlib import Path

from ...errors import UserError
from ...io.typed_json import FileName, check_fields
from .history import RECORD_FILE, read_record

SCOPE_KEY = "report"

_FIELD_TYPES = {
    "run_keys": dict[str, list[str]],
    "beam": int,
    "split": str,
    "test_sets": list[FileName],
    "training_data": str | None,
    "comet": str | None,
}


@dataclass(frozen=True)
class ReportScope:
    run_keys: dict[str, list[str]]  # by system name: the key of each seed's length
    beam: int
    split: str  # of the main scores
    test_sets: list[str] = field(default_factory=list)
    training_data: str | None = None  # the absolute path of --data
    comet: str | None = None


def read_report_scope(out: Path) -> ReportScope:
    path = out / RECORD_FILE
    record = read_record(path)
    if SCOPE_KEY not in record:
        return _infer_scope(out)
    check_fields(path, record, {SCOPE_KEY: dict})
    check_fields(path, record[SCOPE_KEY], _FIELD_TYPES)
    return ReportScope(**{name: record[SCOPE_KEY][name] for name in _FIELD_TYPES})


def _infer_scope(out: Path) -> ReportScope:
    """For an earlier release's directory: cover what report.json does, or else every system."""
    report = read_record(
        out / "report.json", flags=dict[str, list[str]], seeds=int, beam=int, split=str
    )
    if report:
        run_keys = {name: [""] * report["seeds"] for name in report["flags"]}
        return ReportScope(run_keys, report["beam"], report["split"])
    names = [path.parts[-3] for path in sorted(out.glob("*/seed1/translate.json"))]
    names.sort(key=lambda name: name != "baseline")
    if not names:
        raise UserError(f"no system in {out} has finished; run `selfkd experiment` again")
    seed_count = min(len([*(out / name).glob("seed*/translate.json")]) for name in names)
    command = read_record(out / names[0] / "seed1/translate.json", command=list[str])["command"]
    beam = int(command[command.index("--beam") + 1])
    split = command[command.index("--output") - 1]
    return ReportScope({name: [""] * seed_count for name in names}, beam, split)
