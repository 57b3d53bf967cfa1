"""Selecting and constructing the engine for a model. fairseq is imported only if it is needed."""

from pathlib import Path

from ..errors import UserError
from ..text.manifest import Manifest
from .ctranslate2_engine import CTranslate2Engine
from .engine import Engine
from .huggingface_engine import HuggingFaceEngine, is_huggingface_directory
from .huggingface_export_engine import HuggingFaceExportEngine
from .options import DEFAULT_CHECKPOINT_FILE, CheckpointPaths, EngineOptions


def load_engine(data: Path, path: CheckpointPaths | None, options: EngineOptions) -> Engine:
    """Return the engine for the checkpoints `path`, or for the export `data` if `path` is None."""
    manifest = Manifest.read(data)
    if path is None and manifest and manifest.settings.get("export") == "ctranslate2":
        return CTranslate2Engine(data, manifest, options)
    if path is None and manifest and manifest.settings.get("export") == "huggingface":
        return HuggingFaceExportEngine(data, manifest, options)
    if path is None and is_huggingface_directory(data):
        return HuggingFaceEngine(str(data), options)
    if path is None:
        path = data / DEFAULT_CHECKPOINT_FILE
        if not path.is_file():
            raise UserError(f"{path} does not exist; name a checkpoint with --path")
    from .fairseq_engine import FairseqEngine

    return FairseqEngine(data, path, options)
