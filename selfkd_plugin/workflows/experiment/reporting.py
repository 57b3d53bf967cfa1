"""`selfkd report`: write the report from the records of an experiment directory alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...errors import UserError
from ...inference.moses import has_raw_references
from ...io.locks import lock_output
from ...text.dictionary import read_symbols
from ...text.manifest import Manifest, is_test_entry
from ..comet import CometScorer
from ..report import ReportInputs, TrainingRun, write_report
from ..report.schema import ExperimentMetadata, Report
from .history import RECORD_FILE, SYSTEM_FILE, read_record
from .lengths import RunLength, get_convergence_rule, list_archived_runs, read_final_update
from .metadata import get_translation_key
from .report_scope import ReportScope, read_report_scope
from .systems import TEST_SETS_DIRECTORY, parse_settings


def rebuild_report(out: str | Path, comet: str | None = None, cpu: bool = False) -> Report:
    """Write the report of the last `selfkd experiment` in `out`, and return report.json."""
    out = Path(out)
    if not (out / RECORD_FILE).is_file():
        raise UserError(f"{out} is not an experiment directory: it has no {RECORD_FILE}")
    with lock_output(out):
        return write_experiment_report(out, comet, cpu)


def write_experiment_report(out: Path, comet: str | None, cpu: bool) -> Report:
    """Report the systems whose runs have all finished. The caller holds the lock on `out`."""
    scope = read_report_scope(out)
    reader = _RunReader(out, scope)
    runs, flags, archived_runs, omitted = {}, {}, {}, []
    for name, keys in scope.run_keys.items():
        directories = [out / name / f"seed{seed}" for seed in range(1, len(keys) + 1)]
        if not all(map(reader.is_finished, directories, keys)):
            omitted.append(name)
            continue
        runs[name] = [reader.read_run(name, directory) for directory in directories]
        flags[name] = _read_flags(out, name)
        final_update = max(map(read_final_update, directories))
        if final_update != parse_settings(flags[name]).max_update:
            flags[name] += ["--max-update", str(final_update)]
        archived_runs[name] = reader.read_archived_runs(name, directories, keys)
    if not runs:
        raise UserError(f"no system in {out} has finished; run `selfkd experiment` again")
    records = [
        read_record(run.directory / "train.json", device=str, versions=dict[str, str])
        for seeds in runs.values()
        for run in seeds
    ]
    metadata: ExperimentMetadata = {
        "device": " or ".join(sorted({record["device"] for record in records})),
        "beam": scope.beam,
        "versions": {
            name: " and ".join(sorted({record["versions"].get(name, "none") for record in records}))
            for name in records[0]["versions"]
        },
        "flags": flags,
    }
    training_data = Path(scope.training_data or out / "data")
    _check_training_data(training_data, out / "data")
    test_sets = {name: Path(TEST_SETS_DIRECTORY, name) for name in scope.test_sets}
    inputs = ReportInputs(training_data, test_sets, archived_runs, omitted)
    write = partial(write_report, out, scope.split, runs, metadata, inputs=inputs)
    results = write(None)  # first without COMET, whose model may not load
    comet = comet or scope.comet
    return write(CometScorer(comet, cpu)) if comet else results


def _check_training_data(training_data: Path, evaluation_data: Path) -> None:
    """The overlap is counted by token ids, so both directories must have the same dictionaries."""
    for copy in evaluation_data.glob("dict.*.txt"):
        original = training_data / copy.name
        if not original.is_file() or read_symbols(original) != read_symbols(copy):
            raise UserError(
                f"--data {training_data} has moved, or has another {copy.name}; "
                "run `selfkd experiment` with the path of the original"
            )


def _read_flags(out: Path, name: str) -> list[str]:
    return read_record(out / name / SYSTEM_FILE, flags=list[str]).get("flags", [])


class _RunReader:
    """Reads runs, and checks that each output belongs to the current model, text and beam."""

    def __init__(self, out: Path, scope: ReportScope) -> None:
        self._out, self._beam = out, scope.beam
        checksums = _read_checksums(out / "data")
        has_test = scope.split == "test"
        # By the translations' directory, relative to the run's.
        self._text_keys: dict[Path, object] = {
            Path(): {
                name: checksums[name] for name in checksums if has_test and is_test_entry(name)
            }
        }
        for name in scope.test_sets:
            path = Path(TEST_SETS_DIRECTORY, name)
            self._text_keys[path] = [_read_checksums(out / path), has_raw_references(out / path)]

    def is_finished(self, directory: Path, key: str) -> bool:
        expected_keys = {directory / "train.json": key, directory / "average.json": key}
        for path, text_key in self._text_keys.items():
            translation_key = get_translation_key(self._beam, text_key, key)
            expected_keys[directory / path / "translate.json"] = translation_key
        records = map(read_record, expected_keys)
        return all(
            record.get("done") and record.get("key") == expected_key
            for record, expected_key in zip(records, expected_keys.values(), strict=True)
        )

    def read_run(self, name: str, directory: Path) -> TrainingRun:
        flags, updates = _read_flags(self._out, name), read_final_update(directory)
        return TrainingRun(
            directory,
            _read_seconds(directory / "train.json"),
            sum(map(_read_seconds, self._list_teacher_records(name, directory))),
            updates,
            parse_settings(flags).max_update,
            get_convergence_rule(directory, flags).has_converged(updates),
        )

    def read_archived_runs(
        self, name: str, directories: Sequence[Path], keys: Sequence[str]
    ) -> dict[str, list[TrainingRun]]:
        """Return the earlier runs by the name of their length. A length may lack some seeds."""
        runs: dict[RunLength, list[TrainingRun]] = {}
        for directory, current_key in zip(directories, keys, strict=True):
            for length, path in list_archived_runs(directory).items():
                key = str(read_record(path / "train.json").get("key"))
                if key != current_key and self.is_finished(path, key):
                    run = replace(self.read_run(name, path), teacher_seconds=0)
                    runs.setdefault(length, []).append(run)
        lengths = sorted(runs, key=lambda length: length.updates)
        return {length.name: runs[length] for length in lengths}

    def _list_teacher_records(self, name: str, directory: Path) -> Iterator[Path]:
        if read_record(self._out / name / SYSTEM_FILE).get("teacher"):
            yield self._out / "baseline" / directory.name / "train.json"
        # Only the directory's name is used, because the experiment may have been moved.
        data = Path(read_record(directory / "train.json")["command"][1])
        if data.parent.name.startswith("distilled-"):
            yield self._out / "shared" / data.parent.name / "distill.json"
        if data.parent.name.startswith("bert-"):
            yield self._out / "shared" / data.parent.name / "bert-teacher.json"


def _read_checksums(directory: Path) -> dict[str, str]:
    manifest = Manifest.read(directory)
    if manifest is None or not manifest.is_complete(directory):
        raise UserError(f"{directory} is incomplete; run `selfkd experiment` again")
    return manifest.checksums


def _read_seconds(record_path: Path) -> float:
    return read_record(record_path, device_seconds=float).get("device_seconds", 0.0)
