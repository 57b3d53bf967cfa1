"""The registry of export formats. No torch, so that the command line can list them."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ..errors import UserError

if TYPE_CHECKING:
    from fairseq.models.transformer import TransformerModel

    from ..inference.fairseq_engine import FairseqEngine

# Format name -> the module of this package that implements `ExportWriter`.
FORMATS = {
    "fairseq": "fairseq_writer",
    "ctranslate2": "ctranslate2_writer",
    "huggingface": "huggingface_writer",
}


class ExportWriter(Protocol):
    SUPPORTS_INT8: bool

    def list_unsupported_flags(self, model: "TransformerModel") -> list[str]:
        """Return the training flags of `model` that the format cannot represent."""

    def write_model(
        self, engine: "FairseqEngine", directory: Path, subword_path: Path | None, int8: bool
    ) -> None:
        """Write the model into `directory`, which has the dictionaries and `subword_path`."""


def load_writer(format: str) -> ExportWriter:
    if format not in FORMATS:
        raise UserError(f"--format must be one of {', '.join(FORMATS)}, got {format!r}")
    return import_module(f".{FORMATS[format]}", __package__)
