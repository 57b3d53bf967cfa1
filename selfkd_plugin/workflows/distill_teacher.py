"""Resolving the teacher of `selfkd distill`: checkpoints, an export or a Hugging Face model."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from ..errors import UserError
from ..inference.engine import Engine
from ..inference.huggingface_engine import HuggingFaceEngine, is_huggingface_directory
from ..inference.loading import load_engine
from ..inference.options import DEFAULT_CHECKPOINT_FILE, EngineOptions
from ..inference.translator import Translator
from ..io.checksum import compute_checksum
from ..io.paths import CheckpointPaths, split_checkpoint_paths
from ..text.manifest import Manifest

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_CHECKPOINT_SUFFIXES = ".pt", ".pth", ".ckpt", ".bin"


@dataclass(frozen=True)
class TeacherSpec:
    """What a process needs to load the teacher."""

    kind: Literal["fairseq", "ctranslate2", "export", "huggingface"]  # "export": any other format
    directory: Path  # a data directory, an export, or a Hugging Face model's directory or name
    checkpoints: list[str]  # empty unless `kind` is "fairseq"
    options: EngineOptions

    @cached_property
    def translator(self) -> Translator:
        """The teacher on the current device, which is loaded on first use."""
        engine: Engine
        if self.kind == "huggingface":
            engine = HuggingFaceEngine(str(self.directory), self.options)
        else:
            engine = load_engine(self.directory, self.checkpoints or None, self.options)
        return Translator.from_engine(engine, self.options)

    def with_direction(self, source: str | None, target: str | None) -> "TeacherSpec":
        return replace(self, options=replace(self.options, source=source, target=target))

    def is_in(self, directory: str | Path | None) -> bool:
        """Return whether the teacher's vocabulary is read from `directory`."""
        return directory is not None and self.directory.resolve() == Path(directory).resolve()

    def list_inputs(self) -> list[str | Path | None]:
        """Return the paths that the teacher is read from, for `check_output_path`."""
        options = self.options
        files = [] if self.checkpoints else self._list_directory_files()
        return [
            self.directory,
            *files,
            *self.checkpoints,
            options.teacher_path,
            options.subword_model,
        ]

    def _list_directory_files(self) -> list[Path]:
        manifest = Manifest.read(self.directory)
        paths = self.directory.glob("[!.]*")
        return sorted(
            path
            for path in paths
            if path.is_file() and (not manifest or path.name in manifest.files)
        )

    def compute_checksums(self) -> list[str]:
        """Identify the weights. A model from the Hub must have been loaded, and so be cached."""
        if self.checkpoints:
            return [compute_checksum([Path(path)]) for path in self.checkpoints]
        if self.directory.is_dir():
            return [compute_checksum(self._list_directory_files())]
        from transformers.utils import cached_file

        config_path = cached_file(str(self.directory), "config.json", local_files_only=True)
        return [f"{self.directory}@{Path(str(config_path)).parent.name}"]  # the commit hash

    def list_devices(self) -> list[str]:
        """Return every visible GPU, or the CPU. CTranslate2 selects one device by itself."""
        if self.kind == "ctranslate2":
            return ["CTranslate2"]
        if self.options.cpu:
            return ["cpu"]
        import torch

        gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return [f"cuda:{index}" for index in range(gpu_count)] or ["cpu"]


def resolve_teacher(
    data: str | Path | None,
    path: CheckpointPaths | None,
    teacher_data: str | Path | None,
    options: EngineOptions,
) -> TeacherSpec:
    """Return the teacher that `path` names, or the export `data` if `path` is None.

    Checkpoints use the vocabulary of `teacher_data`, or else of `data`.
    """
    if options.nbest != 1:
        raise UserError(f"distillation keeps one translation a line; got nbest={options.nbest}")
    if not (path := path or data):
        raise UserError("--path is missing; name the teacher")
    checkpoints = split_checkpoint_paths(path)
    name = Path(checkpoints[0])
    if len(checkpoints) > 1 or not (name.is_dir() or _is_hub_name(checkpoints[0])):
        if not (directory := teacher_data or data):
            raise UserError(f"--path {name} is read as a checkpoint, which needs its data DIR")
        return TeacherSpec("fairseq", Path(directory), checkpoints, options)
    if teacher_data:
        raise UserError(f"--teacher-data {teacher_data} needs a checkpoint, got --path {name}")
    if not name.is_dir() or is_huggingface_directory(name):
        return TeacherSpec("huggingface", name, [], options)
    manifest = Manifest.read(name)
    export_format = manifest.settings.get("export", "fairseq") if manifest else "fairseq"
    if export_format != "fairseq":
        return TeacherSpec(
            "ctranslate2" if export_format == "ctranslate2" else "export", name, [], options
        )
    if not (name / DEFAULT_CHECKPOINT_FILE).is_file():
        raise UserError(
            f"{name} is not an export or a Hugging Face model; name the teacher with --path"
        )
    return TeacherSpec("fairseq", name, [str(name / DEFAULT_CHECKPOINT_FILE)], options)


def _is_hub_name(name: str) -> bool:
    """A mistyped local path is not sent to the Hub: its first part exists, or it has a suffix."""
    return (
        _HUB_NAME.fullmatch(name) is not None
        and not name.endswith(_CHECKPOINT_SUFFIXES)
        and not Path(name.partition("/")[0]).exists()
    )
