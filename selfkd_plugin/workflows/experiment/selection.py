"""Resolve --systems and --updates against the systems that an experiment has recorded."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...errors import UserError
from .history import SystemRequest, restore_system
from .systems import System

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SystemSelection:
    systems: list[System]
    max_updates: dict[str, int]  # by system name, as are the requests
    requests: dict[str, SystemRequest]


def select_systems(
    definitions: Sequence[str],
    parse: Callable[..., System],
    updates: int,
    request: SystemRequest,
    multilingual: bool,
    started_out: Path | None,
) -> SystemSelection:
    """Parse `definitions`, and add the teacher `baseline` if it is needed.

    `parse(definition, updates=...)` expands one. `started_out` is the experiment directory, if it
    has results. A new system takes the first length of the recorded ones, and with it their
    warm-up and EMA, so that it is comparable with them after they were lengthened.
    """
    systems = [parse(definition, updates=updates) for definition in definitions]
    requests = _index_requests(systems, definitions, request)
    if any(system.needs_baseline for system in systems) and "baseline" not in requests:
        requests = {"baseline": replace(request, system="baseline"), **requests}

    def restore(request: SystemRequest) -> tuple[System, int] | None:
        def parse_for_length(length: int) -> System:
            return parse(request.system, updates=length)

        if started_out is None:
            return None
        return restore_system(started_out, parse_for_length, updates, request, multilingual)

    restored = {name: restore(requests[name]) for name in requests}
    first_lengths = (
        system.settings.max_update
        for system, max_update in filter(None, restored.values())
        if max_update == updates and not system.has_own_length
    )
    first_length = next(first_lengths, updates)
    systems, max_updates = [], {}
    for name, entry in restored.items():
        system, max_update = entry or (parse(requests[name].system, updates=first_length), updates)
        if name == "baseline" and system.needs_baseline:
            raise UserError(
                "the system 'baseline' is the default teacher, "
                "so it needs --teacher-path to distill"
            )
        systems.append(system)
        max_updates[name] = system.settings.max_update if system.has_own_length else max_update
    return SystemSelection(systems, max_updates, requests)


def _index_requests(
    systems: Sequence[System], definitions: Sequence[str], request: SystemRequest
) -> dict[str, SystemRequest]:
    names = [system.name for system in systems]
    for name in names:
        if [*map(str.casefold, names)].count(name.casefold()) > 1:
            raise UserError(f"two systems are named {name}; the names in --systems must differ")
    return {
        name: replace(request, system=definition)
        for name, definition in zip(names, definitions, strict=True)
    }


def check_until_converged(systems: Sequence[System]) -> None:
    """Warn about the systems that have a fixed length. Raises UserError if all have one."""
    if names := [system.name for system in systems if not system.can_train_until_converged]:
        message = (
            f"--until-converged does not apply to {', '.join(names)}: a system with its own "
            "--max-update, with glancing, with no validation interval, or with an --lr-scheduler "
            "other than inverse_sqrt and fixed has a fixed length"
        )
        if len(names) == len(systems):
            raise UserError(message)
        logger.warning("%s", message)
