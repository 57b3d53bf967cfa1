"""The manifest of a data directory or an export."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..io.outputs import MANIFEST_FILE
from ..io.typed_json import FileName, check_fields, read_json
from .tags import TAGS_KEY

FORMAT_VERSION = 2
MOSES_KEY = "moses"  # in the settings: true if the training text is Moses-tokenised

_FIELD_TYPES = {
    "source": FileName,
    "target": FileName,
    "subword": str,
    "settings": dict,
    "checksums": dict[str, str],
    "dictionary_size": int,
    "pairs": dict[str, dict[str, int]],
    "files": list[FileName],
    "language_pairs": list[tuple[FileName, FileName]],
}
_EXPORT_SETTING_TYPES = {
    "export": str,
    "directions": list[tuple[FileName, FileName]],
    "limits": tuple[int, int],
}


@dataclass(frozen=True)
class Manifest:
    """A directory's inputs, settings and files. It contains no path outside the directory."""

    source: str
    target: str
    subword: str
    settings: dict[str, Any]
    checksums: dict[str, str]
    """SHA-256 of each split's normalised text."""
    dictionary_size: int
    pairs: dict[str, dict[str, int]]
    """For each split: pairs `read` and `kept`, and those dropped for each reason."""
    files: list[str]
    language_pairs: list[list[str]] = field(default_factory=list)
    """Non-empty in a multilingual directory (format 2), whose splits are keyed as `train.de-en`."""

    @classmethod
    def read(cls, directory: Path) -> "Manifest | None":
        """Return the manifest of `directory`, or None if it has none."""
        path = directory / MANIFEST_FILE
        if not path.is_file():
            return None
        record = read_json(path)
        record.setdefault("language_pairs", [])
        check_fields(path, record, {"format_version": int})
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {record['format_version']}, and this selfkd reads "
                f"up to {FORMAT_VERSION}; upgrade selfkd_plugin"
            )
        check_fields(path, record, _FIELD_TYPES)
        if _EXPORT_SETTING_TYPES.keys() & record["settings"]:
            check_fields(path, record["settings"], _EXPORT_SETTING_TYPES)
        if TAGS_KEY in record["settings"]:
            check_fields(path, record["settings"], {TAGS_KEY: dict[str, str]})
        return cls(**{name: record[name] for name in _FIELD_TYPES})

    def write(self, directory: Path) -> None:
        record = {"format_version": 2 if self.language_pairs else 1, **asdict(self)}
        (directory / MANIFEST_FILE).write_bytes(f"{json.dumps(record, indent=2)}\n".encode())

    @property
    def has_tokenized_references(self) -> bool:
        """Whether the stored text is Moses-tokenised. `prepare --vocab-from` stores it raw."""
        return bool(self.settings.get(MOSES_KEY)) and "vocab_from" not in self.settings

    def is_complete(self, directory: Path, ignore_test: bool = False) -> bool:
        """Return whether all of `files` exist. `ignore_test` exempts the test set."""
        return all(
            (directory / name).is_file() or (ignore_test and is_test_entry(name))
            for name in self.files
        )


def is_test_entry(name: str) -> bool:
    """Return whether `name`, a file name or a split name of a manifest, belongs to the test set."""
    return name.removeprefix("reference.").partition(".")[0] == "test"
