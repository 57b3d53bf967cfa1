"""Rejecting a model that an export format cannot represent."""

from pathlib import Path

from fairseq.models.transformer import TransformerModel

from ..errors import UserError
from ..inference.fairseq_engine import FairseqEngine
from ..models.transformer import LANGUAGE_AWARE_OPTIONS, SelfKDTransformer
from .formats import load_writer
from .upstream_network import list_unconvertible_flags


def check_exportable(engine: FairseqEngine, path: str | Path, format: str) -> None:
    (model,) = engine.models
    if type(model) not in (SelfKDTransformer, TransformerModel):
        raise UserError(
            f"--format {format} does not support {path}: its architecture is "
            f"{engine.architecture}, and only a standard transformer runs without the plugin"
        )
    unsupported_flags = [
        f"--language-aware-{option}"
        for option in LANGUAGE_AWARE_OPTIONS
        if getattr(model.cfg, f"{option}_languages", 0)
    ]
    unsupported_flags += list_unconvertible_flags(model)
    unsupported_flags += load_writer(format).list_unsupported_flags(model)
    if unsupported_flags:
        raise UserError(
            f"--format {format} does not support {path}: it was trained with {unsupported_flags[0]}"
        )
