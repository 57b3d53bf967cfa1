"""The dictionaries and the languages that a checkpoint was trained with."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..errors import UserError
from ..text.dictionary import CONTROL_TOKENS
from .files import PLUGIN_STATE_KEY, get_plugin_state
from .settings import get_config_group
from .state import CheckpointState

if TYPE_CHECKING:
    from fairseq.data import Dictionary

FORMAT_VERSION = 1
SIDES = "source", "target"
EMBEDDING_KEYS = {"source": "encoder.embed_tokens.weight", "target": "decoder.embed_tokens.weight"}

Dictionaries = dict[str, list[str]]  # the symbols of each side that is known
Languages = tuple[str, str]


def serialize_dictionaries(
    source: "Dictionary | None", target: "Dictionary | None", languages: Sequence[str | None]
) -> dict[str, dict[str, Any]]:
    """Return the entry of a checkpoint's `task_state` for two fairseq dictionaries."""
    sides = zip(SIDES, (source, target), strict=True)
    # One string loads far faster than a list of them. No symbol holds a line break.
    symbols = {side: "\n".join(d.symbols) for side, d in sides if d is not None}
    return {
        PLUGIN_STATE_KEY: {
            "version": FORMAT_VERSION,
            "dictionaries": symbols,
            "languages": [*languages],
        }
    }


def get_stored_dictionaries(state: CheckpointState) -> Dictionaries:
    """Return the dictionaries in `task_state`. A stock checkpoint has none."""
    entry = get_plugin_state(state)
    if (version := entry.get("version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise UserError(f"this checkpoint has format {version}; upgrade selfkd_plugin to read it")
    return {side: symbols.split("\n") for side, symbols in entry.get("dictionaries", {}).items()}


def find_data_directory(state: CheckpointState, path: str | Path) -> Path | None:
    """Return the data directory that the checkpoint at `path` records, if it still exists."""
    recorded = get_config_group(state, "task").get("data")
    first_shard = str(recorded[0] if isinstance(recorded, list) else recorded).split(os.pathsep)[0]
    is_export = first_shard == "." and not state["extra_state"].get("train_iterator")
    directory = Path(path).resolve().parent if is_export else Path(first_shard)
    return directory if recorded and os.path.isdir(directory) else None


def get_languages(state: CheckpointState, data_directory: Path | None) -> Languages | None:
    """Return the direction. Without -s and -t, it is the one pair in `data_directory`."""
    config = get_config_group(state, "task")
    configured = [config.get(f"{side}_lang") for side in SIDES]
    source, target = get_plugin_state(state).get("languages", configured)
    if source and target:
        return source, target
    if get_plugin_state(state) or data_directory is None:
        return None
    pairs = {tuple(file.name.split(".")[1].split("-")) for file in data_directory.glob("*.*-*.*")}
    (only_pair,) = pairs if len(pairs) == 1 else [()]
    return (only_pair[0], only_pair[1]) if len(only_pair) == 2 else None


def read_dictionaries(directory: Path, languages: Languages) -> Dictionaries:
    """Return the symbols of those of the two dictionary files that exist."""
    dictionaries = {}
    for side, language in zip(SIDES, languages, strict=True):
        if os.path.isfile(file := directory / f"dict.{language}.txt"):
            with file.open(encoding="utf-8", errors="replace") as lines:
                entries = (line.rstrip().removesuffix(" #fairseq:overwrite") for line in lines)
                symbols = [entry.rpartition(" ")[0] for entry in entries]
            dictionaries[side] = [*CONTROL_TOKENS, *symbols]
    return dictionaries


def get_embedding_sizes(weights: Mapping[str, Tensor]) -> dict[str, int]:
    return {side: len(weights[key]) for side, key in EMBEDDING_KEYS.items() if key in weights}
