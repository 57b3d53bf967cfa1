"""Record an experiment's data and flags, and reject a rerun that conflicts with them."""

import hashlib
import json
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...errors import UserError
from ...io.atomic import is_empty_or_missing, write_json
from ...io.checksum import compute_checksum
from ...io.paths import split_checkpoint_paths
from .design import ExperimentSetup
from .history import (
    FORMAT_VERSION,
    RECORD_FILE,
    REQUEST_FILE,
    SYSTEM_FILE,
    ExperimentRecord,
    describe_request,
    has_results,
    read_record,
)
from .lengths import resolve_run
from .report_scope import SCOPE_KEY, ReportScope
from .systems import System


def get_system_fingerprint(
    setup: ExperimentSetup, system: System, flags: list[str] | None = None
) -> dict[str, object]:
    """Return everything that the models of `system` depend on, except the seed."""
    flags = flags or system.flags
    values = (
        argument.partition("=")[2] if argument.startswith("--") else argument for argument in flags
    )
    files = [
        Path(path) for value in values for path in split_checkpoint_paths(value) if _is_file(path)
    ]
    return {
        **setup.data,
        "flags": flags,
        "files that its flags name": [compute_checksum([file]) for file in files],
        "training targets": "distilled" if system.uses_distilled_data else "original",
        "teacher": get_system_fingerprint(setup, setup.baseline) if system.needs_baseline else None,
    }


def _is_file(argument: str) -> bool:
    # A bare value, such as `adam` in --optimizer adam, is not a path even if that file exists.
    return (
        len(argument) < 255
        and ("/" in argument or argument.endswith((".pt", ".txt")))
        and Path(argument).is_file()
    )


def compute_digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:8]


def get_translation_key(beam: int, text_key: object, run_key: str) -> str:
    """Return the cache key of a translation job. `text_key` identifies the text."""
    return compute_digest(str(beam), text_key, *filter(None, [run_key]))


def check_experiment_directory(setup: ExperimentSetup) -> None:
    """Raise UserError if `setup.out` has unrelated files, or results of other data or flags."""
    out, record = setup.out, setup.record
    if not record and not is_empty_or_missing(out):
        raise UserError(
            f"--out {out} is not empty and is not an experiment directory; choose another"
        )
    if (
        record
        and (out / "data").exists()
        and (changed := _describe_changes(record["data"], setup.data))
    ):
        raise UserError(f"{out} was created with different {changed}; choose another --out")
    if record and setup.has_data and record["keep_overlap"] != setup.keep_overlap:
        raise UserError(
            f"{out} was created {'with' if record['keep_overlap'] else 'without'} --keep-overlap; "
            "use the same setting, or choose another --out"
        )
    for system in setup.systems:
        directory = out / system.name
        previous = read_record(directory / SYSTEM_FILE, flags=list[str])
        if not previous and not is_empty_or_missing(directory):
            raise UserError(
                f"{directory} contains files of no system; rename the system in --systems"
            )
        changed = (
            _describe_changes(previous, get_system_fingerprint(setup, system)) if previous else ""
        )
        if changed and has_results(directory):
            raise UserError(
                f"{directory} was trained with different {changed}; "
                "give the system another name, delete that directory, or choose another --out"
            )


def write_experiment_metadata(setup: ExperimentSetup) -> None:
    """Write the experiment and system records. Call `check_experiment_directory` first."""
    record = ExperimentRecord(
        format_version=FORMAT_VERSION,
        data=setup.data,
        keep_overlap=setup.keep_overlap,
        excluded_tests=setup.excluded_tests,
    )
    write_json(setup.out / RECORD_FILE, {**record, SCOPE_KEY: asdict(_get_report_scope(setup))})
    for system in setup.systems:
        directory, fingerprint = setup.out / system.name, get_system_fingerprint(setup, system)
        if read_record(directory / SYSTEM_FILE) != fingerprint:
            for run_directory in directory.glob("seed*"):  # runs that saved no checkpoint
                shutil.rmtree(run_directory)
            directory.mkdir(exist_ok=True)
            write_json(directory / SYSTEM_FILE, fingerprint)
        request, max_update = setup.requests[system.name], setup.max_updates[system.name]
        write_json(directory / REQUEST_FILE, describe_request(request, system.flags, max_update))


def _get_report_scope(setup: ExperimentSetup) -> ReportScope:
    design = setup.design
    return ReportScope(
        {
            system.name: [resolve_run(setup, system, seed).key for seed in setup.seeds]
            for system in setup.systems
        },
        design.beam,
        setup.splits[-1],
        list(setup.test_sets),
        str(design.data_path.resolve()) if design.data_path else None,
        design.comet,
    )


def _describe_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    changed = [key for key in {**new, **old} if old.get(key) != new.get(key)]
    if "flags" in changed:
        old_flags, new_flags = (_group_flag_values(record["flags"]) for record in (old, new))
        differing = [
            shlex.join(new_flags.get(name) or old_flags[name])
            for name in old_flags | new_flags
            if old_flags.get(name) != new_flags.get(name)
        ]
        changed[changed.index("flags")] = f"flags (see {', '.join(differing[:3]) or 'their order'})"
    return ", ".join(changed)


def _group_flag_values(flags: list[str]) -> dict[str, list[str]]:
    """Map each flag name to the flag and its values. The last occurrence wins."""
    starts = [index for index, argument in enumerate(flags) if argument.startswith("--")]
    return {flags[start]: flags[start:end] for start, end in pairwise([*starts, len(flags)])}
