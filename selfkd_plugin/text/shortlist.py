"""The shortlist file: for each source subword, the target subwords that a search considers."""

from dataclasses import asdict, dataclass
from pathlib import Path

from ..errors import UserError
from ..io.atomic import write_json
from ..io.typed_json import check_fields, read_json

DEFAULT_CANDIDATE_COUNT, DEFAULT_FREQUENT_COUNT = 20, 1000
FORMAT_KEY, FORMAT_VERSION = "shortlist_format", 1
_FIELD_TYPES = {
    "source": str,
    "target": str,
    "frequent": list[str],
    "candidates": dict[str, list[str]],
}


@dataclass(frozen=True)
class Shortlist:
    """Subwords are stored as text, so that a file does not depend on a dictionary's order."""

    source: str
    target: str
    frequent: list[str]  # allowed for every sentence
    candidates: dict[str, list[str]]  # allowed for a sentence that contains the key

    @classmethod
    def read(cls, path: Path) -> "Shortlist":
        if not path.is_file():
            raise UserError(f"--shortlist {path} is not a file; create it with `selfkd shortlist`")
        record = read_json(path)
        if (version := record.get(FORMAT_KEY)) != FORMAT_VERSION:
            raise UserError(
                f"{path} is not an output of this version's `selfkd shortlist`: its {FORMAT_KEY} "
                f"is {version!r}, expected {FORMAT_VERSION}"
            )
        check_fields(path, record, _FIELD_TYPES)
        return cls(**{name: record[name] for name in _FIELD_TYPES})

    def write(self, path: Path) -> None:
        write_json(path, {FORMAT_KEY: FORMAT_VERSION, **asdict(self)})
