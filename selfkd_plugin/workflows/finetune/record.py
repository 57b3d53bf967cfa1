"""finetune.json: the inputs of a fine-tuning run and, once it has finished, its result."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from ...errors import UserError
from ...io.atomic import write_json
from ...io.typed_json import check_fields, read_json

# The entries that a run adds to its data directory, beside model.pt.
RECORD_FILE, INITIAL_FILE, LOG_FILE = "finetune.json", "initial.pt", "train.log"
SAVE_DIRECTORY = "checkpoints"
FORMAT_VERSION = 1

Scores = dict[str, dict[str, float]]  # by evaluation set, and then by metric


@dataclass(frozen=True)
class FinetuneResult:
    before: Scores  # of the original model
    after: Scores  # of model.pt
    num_updates: int  # of model.pt; 0 if training did not improve on the initial weights


@dataclass(frozen=True)
class FinetuneRecord:
    inputs: dict[str, str]  # by flag; the data directory's manifest records the text
    result: FinetuneResult | None = None

    @classmethod
    def read(cls, directory: Path) -> "FinetuneRecord | None":
        if not (path := directory / RECORD_FILE).is_file():
            return None
        record = read_json(path)
        check_fields(path, record, {"format_version": int})
        if (version := record["format_version"]) > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}; upgrade selfkd_plugin")
        check_fields(path, record, {"inputs": dict[str, str], "result": dict | None})
        if (result := record["result"]) is None:
            return cls(record["inputs"])
        field_types = {"before": Scores, "after": Scores, "num_updates": int}
        check_fields(path, result, field_types)
        return cls(record["inputs"], FinetuneResult(*(result[name] for name in field_types)))

    def write(self, directory: Path) -> None:
        write_json(directory / RECORD_FILE, {"format_version": FORMAT_VERSION, **asdict(self)})

    def check_inputs(self, inputs: Mapping[str, str], directory: Path) -> None:
        """Raise UserError unless `inputs` are those of this record, which is in `directory`."""
        for name, value in inputs.items():
            if (previous := self.inputs.get(name)) != value:
                raise UserError(
                    f"{directory} was fine-tuned with {name} {previous!r}, but the command has "
                    f"{value!r}; choose another --out"
                )
