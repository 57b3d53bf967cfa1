"""The comparison of a checkpoint with a command or with another checkpoint.

Resuming, fine-tuning, averaging and decoding differ only in which `check_*` functions they call.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..errors import UserError, format_flag_name
from .dictionaries import (
    Dictionaries,
    Languages,
    find_data_directory,
    get_embedding_sizes,
    get_languages,
    get_stored_dictionaries,
    read_dictionaries,
)
from .files import get_plugin_state
from .settings import Settings, get_model_settings
from .state import CheckpointState

if TYPE_CHECKING:
    from fairseq.tasks import FairseqTask

PathT = TypeVar("PathT", bound=str | Path)


@dataclass(frozen=True)
class ModelSignature:
    """The metadata that a model's weights depend on. A field that is unknown is empty."""

    name: str  # for messages: a checkpoint's path, or "the command"
    dictionaries: Dictionaries
    dictionary_sizes: dict[str, int]
    languages: Languages | None
    settings: Settings
    shapes: dict[str, tuple[int, ...]]
    dictionary_directory: Path | None = None  # set if the checkpoint stores no dictionaries


def get_checkpoint_signature(state: CheckpointState, path: str | Path) -> ModelSignature:
    """Describe the checkpoint `state`, which was read from `path`.

    One that stores no dictionaries has them in the data directory that it records, which for an
    export is its parent. Files there that do not fit the embeddings are ignored.
    """
    dictionaries, sizes = get_stored_dictionaries(state), get_embedding_sizes(state["model"])
    directory = None if dictionaries else find_data_directory(state, path)
    languages = get_languages(state, directory)
    if directory and languages:
        recorded = read_dictionaries(directory, languages)
        dictionaries = {
            side: s for side, s in recorded.items() if sizes.get(side, len(s)) == len(s)
        }
    shapes = {name: tuple(tensor.shape) for name, tensor in state["model"].items()}
    settings = get_model_settings(state)
    return ModelSignature(str(path), dictionaries, sizes, languages, settings, shapes, directory)


def get_task_signature(task: "FairseqTask", name: str = "the data directory") -> ModelSignature:
    """Describe the dictionaries and the direction of a fairseq task."""
    sides = {"source": task.source_dictionary, "target": task.target_dictionary}
    dictionaries = {side: list(d.symbols) for side, d in sides.items() if d is not None}
    sizes = {side: len(symbols) for side, symbols in dictionaries.items()}
    is_plugin_task = hasattr(task, "languages")
    source, target = (
        task.languages if is_plugin_task else (task.cfg.source_lang, task.cfg.target_lang)
    )
    languages = (source, target) if source and target else None
    return ModelSignature(name, dictionaries, sizes, languages, {}, {})


def find_dictionary_mismatch(
    first: Dictionaries, second: Dictionaries, second_name: str
) -> str | None:
    """Describe the first entry that differs, on a side that both have."""
    for side in (side for side in first if side in second):
        for index, symbols in enumerate(zip_longest(first[side], second[side])):
            if symbols[0] != symbols[1]:
                actual, expected = (
                    "missing" if symbol is None else repr(symbol) for symbol in symbols
                )
                return (
                    f"another {side} dictionary: its entry {index} is {actual}, "
                    f"but that of {second_name} is {expected}"
                )
    return None


def find_setting_mismatches(first: Settings, second: Settings) -> list[str]:
    """Return the names of the settings that differ.

    argparse omits a flag that was not given, and older releases lack newer ones. So a missing
    setting differs only from a boolean flag that is set.
    """
    return [
        name
        for name in {**first, **second}
        if (
            first[name] != second[name]
            if name in first and name in second
            else first.get(name, second.get(name)) is True
        )
    ]


def format_setting(name: str, settings: Settings) -> str:
    """Return a setting as it is written on the command line."""
    value = settings.get(name)
    if value is None or value is False:
        return f"no {format_flag_name(name)}"
    text = ",".join(map(str, value)) if isinstance(value, list) else value
    return format_flag_name(name) if value is True else f"{format_flag_name(name)} {text}"


def check_dictionaries(first: ModelSignature, second: ModelSignature) -> None:
    if mismatch := find_dictionary_mismatch(first.dictionaries, second.dictionaries, second.name):
        origin = f" (read from {first.dictionary_directory})" * bool(first.dictionary_directory)
        raise UserError(f"{first.name}: the checkpoint was trained with {mismatch}{origin}")
    for side, size in first.dictionary_sizes.items():
        if (other_size := second.dictionary_sizes.get(side, size)) != size:
            raise UserError(
                f"{first.name}: the checkpoint was trained with another {side} dictionary: "
                f"it has {size} entries, but that of {second.name} has {other_size}"
            )


def check_languages(first: ModelSignature, second: ModelSignature) -> None:
    if first.languages and second.languages and first.languages != second.languages:
        actual, expected = (
            " to ".join(languages) for languages in (first.languages, second.languages)
        )
        raise UserError(
            f"{first.name} translates {actual}, not {expected} (--source-lang and --target-lang of "
            f"{second.name})"
        )


def check_model_settings(
    first: ModelSignature, second: ModelSignature, ignored: Iterable[str] = ()
) -> None:
    for name in find_setting_mismatches(first.settings, second.settings):
        if name not in ignored:
            raise UserError(
                f"{first.name} was trained with {format_setting(name, first.settings)}, "
                f"but {second.name} has {format_setting(name, second.settings)}"
            )


def check_shapes(first: ModelSignature, second: ModelSignature) -> None:
    if mismatches := sorted(first.shapes.items() ^ second.shapes.items()):
        key = mismatches[0][0]
        first_shape, second_shape = (
            signature.shapes.get(key, "missing") for signature in (first, second)
        )
        raise UserError(
            f"{first.name} and {second.name} are different models: "
            f"{key} is {first_shape} and {second_shape}"
        )


def check_task(state: CheckpointState, path: str | Path, task: "FairseqTask") -> None:
    """Raise UserError unless the checkpoint can decode the data of `task`."""
    checkpoint, data = get_checkpoint_signature(state, path), get_task_signature(task)
    # A joint dictionary fits every direction in its directory. A directory that lacks the
    # checkpoint's language codes may spell them differently, so only its dictionaries can tell.
    if checkpoint.languages and data.languages:
        directory = Path(str(getattr(task, "task_config", task.cfg).data).split(os.pathsep)[0])
        if all((directory / f"dict.{code}.txt").is_file() for code in checkpoint.languages):
            check_languages(checkpoint, data)
    check_dictionaries(checkpoint, data)


def check_ensemble(states: Mapping[PathT, CheckpointState]) -> None:
    """Raise UserError unless the checkpoints, by path, share their dictionaries and direction."""
    signatures = [get_checkpoint_signature(state, path) for path, state in states.items()]
    for first, second in combinations(signatures, 2):
        check_languages(second, first)
        check_dictionaries(second, first)
    multilingual = {path: "directions" in get_plugin_state(state) for path, state in states.items()}
    if len(set(multilingual.values())) > 1:
        bilingual_path, *_, multilingual_path = sorted(multilingual, key=multilingual.__getitem__)
        raise UserError(f"{multilingual_path} is multilingual, but {bilingual_path} is not")
