"""The length of each run: whether a request continues it or restarts it, and its earlier models.

A run's flags never change. A request for more updates appends a --max-update to them, and the
name of that length becomes the cache key of the run's jobs.
"""

import filecmp
import logging
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from ...errors import UserError
from ...io.atomic import atomic_directory
from .convergence import ConvergenceRule
from .design import ExperimentSetup
from .history import read_record
from .systems import System, get_validation_interval, parse_settings

logger = logging.getLogger(__name__)

_LENGTH_NAME = re.compile(r"updates(\d{1,18})(-converged)?(?:-teacher-(.+))?")


@dataclass(frozen=True)
class RunLength:
    updates: int
    until_converged: bool = False  # if set, `updates` is the minimum
    teacher_key: str = ""  # the key of the `baseline` run that is its teacher

    @property
    def name(self) -> str:
        teacher_suffix = f"-teacher-{self.teacher_key}" * bool(self.teacher_key)
        return f"updates{self.updates}{'-converged' * self.until_converged}{teacher_suffix}"

    @classmethod
    def parse(cls, name: str) -> "RunLength | None":
        match = _LENGTH_NAME.fullmatch(name)
        return cls(int(match[1]), bool(match[2]), match[3] or "") if match else None


@dataclass(frozen=True)
class RunRequest:
    """What one run has to do to reach `length`."""

    length: RunLength
    key: str  # `length.name`, or "" for the length in the system's own flags
    max_update: int  # of the next fairseq-train process
    trained_updates: int = 0  # where it continues from, if that is known
    restarts: bool = False  # whether its checkpoints must be discarded


def get_convergence_rule(directory: Path, flags: list[str]) -> ConvergenceRule:
    return ConvergenceRule(directory / "train.log", get_validation_interval(flags))


def read_final_update(directory: Path) -> int:
    """Return the --max-update of the last fairseq-train process of the run in `directory`."""
    path = directory / "train.json"
    max_update = parse_settings(read_record(path, command=list[str]).get("command", [])).max_update
    if max_update is None:
        raise UserError(f"{path} is damaged (it records no --max-update)")
    return max_update


def has_checkpoint(directory: Path) -> bool:
    return any((directory / "checkpoints").glob("*.pt"))


def resolve_run(setup: ExperimentSetup, system: System, seed: int) -> RunRequest:
    """Compare the requested length with the run's record. Raises UserError if it is lower."""
    directory = setup.get_run_directory(system.name, seed)
    teacher_key = resolve_run(setup, setup.baseline, seed).key if system.needs_baseline else ""
    until_converged = setup.design.until_converged and system.can_train_until_converged
    length = RunLength(setup.max_updates[system.name], until_converged, teacher_key)
    rule = get_convergence_rule(directory, system.flags)
    max_update = rule.get_max_update(length.updates) if until_converged else length.updates
    request = RunRequest(length, _get_key(system, length), max_update)
    recorded = _read_length(directory, system)
    if recorded is None or recorded == length:
        return request

    is_done = read_record(directory / "train.json").get("done")
    trained_updates = read_final_update(directory) if is_done else _count_saved_updates(directory)
    has_same_teacher = recorded.teacher_key == teacher_key
    is_long_enough = (
        max_update <= trained_updates if until_converged else max_update == trained_updates
    )
    if is_done and has_same_teacher and is_long_enough:
        return RunRequest(recorded, _get_key(system, recorded), trained_updates)
    minimum = min(recorded.updates, trained_updates) if until_converged else trained_updates
    if length.updates < minimum and not system.has_own_length:
        alternative = ", or --until-converged" * (recorded.until_converged and not until_converged)
        raise UserError(
            f"{directory} has been trained for {trained_updates} updates, and this command asks "
            f"for {length.updates}; pass --updates {minimum} or more{alternative}"
        )
    if has_same_teacher and not system.depends_on_length and has_checkpoint(directory):
        return replace(request, trained_updates=trained_updates)
    return replace(request, max_update=length.updates, restarts=True)


def _get_key(system: System, length: RunLength) -> str:
    return "" if length == RunLength(system.settings.max_update) else length.name


def _read_length(directory: Path, system: System) -> RunLength | None:
    """Return the length that the run was last started with, or None if it never was."""
    key = read_record(directory / "train.json").get("key")
    if key is None:
        return None
    if length := RunLength.parse(str(key)) if key else RunLength(system.settings.max_update):
        return length
    raise UserError(f"{directory / 'train.json'} is damaged (its key is malformed)")


def _count_saved_updates(directory: Path) -> int:
    from ...checkpoint.files import get_num_updates, read_checkpoint  # imports torch

    # A kill during a save leaves checkpoint_last.pt older than a numbered checkpoint.
    paths = (directory / "checkpoints").glob("checkpoint*.pt")
    return max((get_num_updates(read_checkpoint(path)) for path in paths), default=0)


def archive_superseded_runs(setup: ExperimentSetup) -> None:
    """Copy each finished run that is about to change, without checkpoints, to SYSTEM/LENGTH/."""
    for system in setup.systems:
        for seed in setup.seeds:
            directory = setup.get_run_directory(system.name, seed)
            request, recorded = resolve_run(setup, system, seed), _read_length(directory, system)
            if recorded is None or recorded == request.length:
                continue
            action = "is trained again from update 0" if request.restarts else "continues"
            logger.info("%s %s, as %s", directory, action, request.length.name)
            archive = directory.parent / recorded.name / directory.name
            if _is_averaged(directory) and not archive.exists():
                with atomic_directory(archive) as temp_path:
                    ignored = shutil.ignore_patterns("checkpoints", ".*")
                    shutil.copytree(directory, temp_path, ignore=ignored, dirs_exist_ok=True)
            _remove_archived_hypotheses(directory, archive)


def _remove_archived_hypotheses(directory: Path, archive: Path) -> None:
    """A test set that the next command omits would keep its old translation beside a new model."""
    for path in list(directory.rglob("*.hyp")):
        copy = archive / path.relative_to(directory)
        if copy.is_file() and filecmp.cmp(path, copy, shallow=False):
            path.unlink()


def _is_averaged(directory: Path) -> bool:
    """Return whether training and averaging have finished. model.pt may have been deleted since."""
    train, average = (read_record(directory / f"{name}.json") for name in ("train", "average"))
    is_done = train.get("done") and average.get("done")
    return bool(is_done) and train.get("key") == average.get("key")


def list_archived_runs(directory: Path) -> dict[RunLength, Path]:
    """Return the earlier copies of the run in `directory`, shortest first."""
    archives = directory.parent.glob(f"updates*/{directory.name}")
    by_length = {RunLength.parse(path.parent.name): path for path in sorted(archives)}
    lengths = sorted(filter(None, by_length), key=lambda length: length.updates)
    return {length: by_length[length] for length in lengths}


def discard_run(directory: Path) -> None:
    """Delete a run's files. The record goes last, so that a rerun after a kill repeats this."""
    for path in sorted(directory.iterdir(), key=lambda path: path.name == "train.json"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
