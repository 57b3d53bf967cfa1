"""Copying the subword model into an export."""

import logging
from pathlib import Path

from ..inference.fairseq_engine import FairseqEngine
from ..inference.subwords import get_external_model, read_without_paths
from ..text.subwords import EXTERNAL_BACKEND, EXTERNAL_MODEL_FILE, SUBWORD_FORMATS

logger = logging.getLogger(__name__)


def copy_subword_model(engine: FairseqEngine, directory: Path) -> tuple[str, Path | None]:
    """Return the backend's name and the path of the copy, or ("", None) if there is no model."""
    data_dir = engine.data_dir
    backend = data_dir.manifest.subword if data_dir.manifest else ""
    if not (backend or data_dir.subword_model):
        logger.warning("no --subword-model was given, so `selfkd translate` will need one")
        return "", None
    engine.load_subwords()  # rejects a corrupt model
    backend = backend or EXTERNAL_BACKEND
    is_external = backend == EXTERNAL_BACKEND
    filename = EXTERNAL_MODEL_FILE if is_external else SUBWORD_FORMATS[backend].model_file
    original_path = get_external_model(data_dir) or data_dir.path / filename
    (directory / filename).write_bytes(read_without_paths(original_path))
    return backend, directory / filename
