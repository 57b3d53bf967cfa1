"""Read an experiment directory's records, which fix its settings once training has started."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, TypedDict

from ...errors import UserError
from ...io.typed_json import check_fields, read_json
from .presets import SIZE_PRESETS, SizePreset
from .systems import SYSTEM_PRESETS, System, parse_settings, parse_system, split_flags

logger = logging.getLogger(__name__)

RECORD_FILE, SYSTEM_FILE, REQUEST_FILE = "experiment.json", "system.json", "request.json"
FORMAT_VERSION = 1

# The presets of version 0.2.0, whose directories have no REQUEST_FILE. These never change.
_V020_LAST_PRESET_FLAG = "--skip-invalid-size-inputs-valid-test"
_V020_UPDATES = {"tiny": 2400, "iwslt": 50_000, "base": 200_000, "big": 200_000}
_V020_SCHEDULES = {"quick": 0.25, "standard": 1.0, "long": 3.0}
_V020_PRE_NORM = "--decoder-layers 6 --encoder-normalize-before --decoder-normalize-before"
_V020_PART_FLAGS = {
    "recommended": "--optimizer muon --weight-decay 0.2 --both-directions-updates {third} "
    "--consistency-weight 2.5 --consistency-warmup-updates {third}",
    "shallow": "--encoder-layers 3 --decoder-layers 3",
    "deep12": f"--encoder-layers 12 {_V020_PRE_NORM}",
    "deep18": f"--encoder-layers 18 {_V020_PRE_NORM}",
    "language-aware": "--language-aware-norm --language-aware-transform",
    "word-kd": "--kd-method word",
    "selective-kd": "--kd-method selective",
    "annealing-kd": "--kd-method annealing --kd-annealing-updates {half}",
    "tie-kd": "--kd-method tie",
    "nat": "--hint-hidden-weight 0 --hint-alignment-weight 0",
    "nat-tuned": "--nat-preset tuned",
}


# The data settings that training depends on. "text" maps each split to its checksum.
# The flags of `RawText.settings`, and --vocab-from (with a --vocab-size of 0), are added if set.
DataSettings = TypedDict(
    "DataSettings",
    {"languages": list[str], "--subword": str, "--vocab-size": int, "text": dict[str, str]},
)


class ExperimentRecord(TypedDict):
    """The contents of RECORD_FILE."""

    format_version: int
    data: DataSettings
    keep_overlap: bool | None
    excluded_tests: dict[str, str]


@dataclass(frozen=True)
class SystemRequest:
    """The command-line options of one system, before the presets expand them into flags."""

    system: str
    shared_flags: str
    size: str | None
    schedule: str | None
    updates: int | None


def read_record(path: Path, **field_types: object) -> dict[str, Any]:
    """Read a JSON record and check its fields against `field_types`; {} if `path` is missing."""
    if not path.is_file():
        return {}
    record = read_json(path)
    check_fields(path, record, field_types)
    return record


def read_experiment_record(out: Path) -> ExperimentRecord | None:
    """Read the RECORD_FILE of the experiment directory `out`; None if it has none."""
    record = read_record(out / RECORD_FILE, format_version=int)
    if not record:
        return None
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{out} has format {record['format_version']}; upgrade selfkd_plugin")
    # Version 0.2.0 wrote neither field. It kept the overlap, and None accepts either flag.
    record = {"keep_overlap": None, "excluded_tests": {}} | record
    field_types = {"data": dict, "keep_overlap": bool | None, "excluded_tests": dict[str, str]}
    check_fields(out / RECORD_FILE, record, field_types)
    check_fields(out / RECORD_FILE, record["data"], {"--vocab-size": int})
    return ExperimentRecord(
        format_version=record["format_version"],
        data=record["data"],
        keep_overlap=record["keep_overlap"],
        excluded_tests=record["excluded_tests"],
    )


def has_results(directory: Path) -> bool:
    """Return whether `directory` contains a checkpoint or a hypothesis file, at any depth."""
    return any(path.suffix in (".pt", ".hyp") for path in directory.rglob("*"))


def restore_system(
    out: Path,
    parse: Callable[[int], System],
    updates: int,
    request: SystemRequest,
    multilingual: bool,
) -> tuple[System, int] | None:
    """Return a system with the flags of its first length, and the length to train it to.

    `parse` expands the system's definition for a number of updates. Returns None if the system
    has no record, or if `request` can neither repeat nor lengthen it.
    """
    system = parse(updates)
    directory = out / system.name
    flags = read_record(directory / SYSTEM_FILE, flags=list[str]).get("flags")
    if not flags or (initial_updates := parse_settings(flags).max_update) is None:
        return None
    if recorded := read_record(directory / REQUEST_FILE):
        recorded = {"max_update": initial_updates} | recorded
        check_fields(directory / REQUEST_FILE, recorded, {"max_update": int})
        current = describe_request(request, flags, recorded["max_update"])
        changed = {key for key in current if recorded.get(key) != current[key]}
        is_same_request, is_same_definition = not changed, changed <= {"schedule", "updates"}
    else:
        is_same_request, is_same_definition = (
            flags in _expand_v020_request(candidate, flags, multilingual)
            for candidate in (request, replace(request, updates=initial_updates))
        )
    if is_same_request:
        updates = recorded.get("max_update", initial_updates)
    elif updates < initial_updates or not has_results(directory):
        return None
    system = parse(initial_updates)
    if (is_same_request or is_same_definition) and flags != system.flags:
        logger.warning(
            "%s keeps the flags that it began with; the presets have changed since, so a system "
            "added now may not be comparable with it",
            system.name,
        )
        system = replace(system, flags=flags)
    return system, updates


def describe_request(
    request: SystemRequest, flags: list[str], max_update: int
) -> dict[str, object]:
    """Return the contents of REQUEST_FILE. `max_update` is what `request` resolved to."""
    return vars(request) | {"flags": flags, "max_update": max_update}


def _expand_v020_request(
    request: SystemRequest, flags: list[str], multilingual: bool
) -> Iterator[list[str]]:
    """Yield version 0.2.0's flags for `request`, for each default size and schedule.

    The size preset's flags are copied from the recorded `flags`, except for --max-update.
    """
    if _V020_LAST_PRESET_FLAG not in flags:
        return
    # The task, the architecture and the criterion come first, and the size's preset next.
    size_flags = flags[6 : flags.index(_V020_LAST_PRESET_FLAG) + 1]
    system_presets = {
        name: replace(preset, flags=_V020_PART_FLAGS.get(name, ""))
        for name, preset in SYSTEM_PRESETS.items()
    }

    def get_preset_flags(_: SizePreset, max_update: int) -> list[str]:
        return [
            str(max_update) if previous == "--max-update" else argument
            for previous, argument in zip(["", *size_flags], size_flags, strict=False)
        ]

    shared_flags = split_flags(request.shared_flags)
    sizes = [request.size] if request.size else ["tiny", "iwslt", "base"]
    schedules = [request.schedule] if request.schedule else ["standard", "long"]
    for size, schedule in product(sizes, schedules):
        if size in _V020_UPDATES and schedule in _V020_SCHEDULES:
            updates = request.updates or round(_V020_UPDATES[size] * _V020_SCHEDULES[schedule])
            yield parse_system(
                request.system,
                SIZE_PRESETS[size],
                updates,
                shared_flags,
                multilingual,
                system_presets,
                get_preset_flags,
            ).flags
