"""`selfkd distill`: a data directory whose training targets are a teacher's translations."""

import logging
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from typing_extensions import Unpack

from ..errors import UserError
from ..inference.datasets import load_dataset
from ..inference.moses import has_moses_tokenizer
from ..inference.options import EngineKeywords, EngineOptions
from ..io.atomic import atomic_directory, is_empty_or_missing, remove_temp_directories, write_json
from ..io.checksum import compute_checksum
from ..io.locks import lock_output
from ..io.outputs import check_output_path
from ..io.paths import CheckpointPaths
from ..io.typed_json import read_json
from ..text.data_directory import DataDirectory, check_data_path
from ..text.indexed_dataset import open_dataset_writer
from ..text.manifest import MANIFEST_FILE, Manifest
from .distill_chunks import (
    METADATA_FILE,
    ChunkJob,
    check_metadata_matches,
    get_chunk_directory,
    get_stored_options,
    translate_chunks,
)
from .distill_targets import TargetSource, TextTargets, TokenIdJob, read_training_sources
from .distill_teacher import TeacherSpec, resolve_teacher
from .distill_text import TextJob

logger = logging.getLogger(__name__)

CHUNK_SIZE = 4096  # pairs; an interruption loses at most one chunk on each device


def distill(
    data: str | Path,
    path: CheckpointPaths,
    out: str | Path,
    *,
    teacher_data: str | Path | None = None,
    devices: Sequence[str] | None = None,
    **options: Unpack[EngineKeywords],
) -> DataDirectory:
    """Write `out`: a copy of `data` with the translations of teacher `path` as training targets.

    A pair keeps its original target if the translation reaches the length limit or is empty.
    Repeating the call resumes an interrupted run. `options` are those of `Translator`.
    `teacher_data` is the data directory of checkpoints that have another vocabulary.
    """
    check_data_path(Path(out))
    spec = resolve_teacher(data, path, teacher_data, EngineOptions.from_keywords(options))
    check_output_path(out, "--out", [data, *spec.list_inputs()])
    out = Path(out).resolve()
    with lock_output(out):
        job, targets = _build_job(Path(data), spec, get_chunk_directory(out))
        return _run_job(job, targets, spec.options, devices or spec.list_devices(), out)


def _build_job(data: Path, spec: TeacherSpec, chunk_dir: Path) -> tuple[ChunkJob, TargetSource]:
    """Load the teacher, which rejects an incompatible one before any work."""
    if shards := sorted(data.glob("train[0-9]*.idx")):
        raise UserError(f"{shards[0]} is a second training set; `selfkd distill` supports only one")
    if spec.kind == "fairseq" and spec.is_in(data):
        for name in "moses", "tag":
            if getattr(spec.options, name) is not None:
                raise UserError(
                    f"--{name} applies to raw text, but a checkpoint of {data} translates its "
                    "binarised sources; omit it"
                )
        token_job = TokenIdJob(spec, chunk_dir, CHUNK_SIZE)
        token_job.check_teacher()
        return token_job, token_job
    data_options, teacher_options = _assign_text_options(data, spec)
    data_dir = DataDirectory.open(
        data, data_options.source, data_options.target, data_options.subword_model
    )
    uses_moses = data_options.moses or has_moses_tokenizer(data_dir)
    spec = replace(spec, options=teacher_options).with_direction(data_dir.source, data_dir.target)
    job = TextJob(spec, chunk_dir, CHUNK_SIZE, partial(read_training_sources, data_dir, uses_moses))
    targets = TextTargets(job, data_dir, uses_moses)
    spec.translator.translate([])  # rejects an unsupported direction
    return job, targets


def _assign_text_options(data: Path, spec: TeacherSpec) -> tuple[EngineOptions, EngineOptions]:
    """Return the options of `data`, and those of the teacher.

    --subword-model and --moses describe each directory that is from `fairseq-preprocess`.
    """
    options = spec.options
    if Manifest.read(data):
        return replace(options, subword_model=None, moses=None), options
    if spec.kind == "fairseq" and not Manifest.read(spec.directory):
        return options, options
    # --no-moses still reaches the teacher, which then takes the tokenised text as it is.
    teacher_moses = False if options.moses is False else None
    return options, replace(options, subword_model=None, moses=teacher_moses)


def _run_job(
    job: ChunkJob, targets: TargetSource, options: EngineOptions, devices: Sequence[str], out: Path
) -> DataDirectory:
    data_dir = targets.data_dir
    metadata = {
        "format_version": 1,
        "teachers": job.teacher_spec.compute_checksums(),
        "data": compute_checksum(_list_copied_files(data_dir)),
        "options": get_stored_options(options),
    }
    if not is_empty_or_missing(out):
        check_metadata_matches(out, out / METADATA_FILE, metadata)
    if all((out / name).is_file() for name in _list_output_filenames(data_dir)):
        logger.info("%s is already distilled from this teacher", out)
        remove_temp_directories(out)
    else:
        pair_count = len(load_dataset(_get_target_prefix(data_dir)))
        translate_chunks(job, devices, job.list_pending_starts(pair_count, metadata))
        _write_output_directory(targets, job.chunk_size, metadata, out)
    _log_original_target_count(read_json(out / METADATA_FILE))
    job.remove_chunks()
    return DataDirectory.open(out, data_dir.source, data_dir.target)


def _log_original_target_count(metadata: Mapping[str, object]) -> None:
    if "num_original_targets" in metadata:  # selfkd_plugin 0.2.0 stored no count
        logger.log(
            logging.WARNING if metadata["num_original_targets"] else logging.INFO,
            "%s of %s pairs keep their original target: the teacher's translation reached the "
            "length limit, or was empty",
            metadata["num_original_targets"],
            metadata.get("num_pairs"),
        )


def _get_target_prefix(data_dir: DataDirectory) -> Path:
    return data_dir.find_dataset_prefix("train", "target")


def _list_copied_files(data_dir: DataDirectory) -> list[Path]:
    """Return the files of `data_dir` except for its training targets."""
    if data_dir.manifest:
        names = data_dir.manifest.files
    else:
        pattern = re.compile(r"dict\..+\.txt|.+\.(bin|idx)")
        names = [file.name for file in data_dir.path.iterdir() if pattern.fullmatch(file.name)]
    target_stem = _get_target_prefix(data_dir).name
    return [data_dir.path / name for name in sorted(names) if Path(name).stem != target_stem]


def _list_output_filenames(data_dir: DataDirectory) -> list[str]:
    target_stem = _get_target_prefix(data_dir).name
    names = [METADATA_FILE, f"{target_stem}.bin", f"{target_stem}.idx"]
    if data_dir.manifest:
        names.append(MANIFEST_FILE)
    return names + [file.name for file in _list_copied_files(data_dir)]


def _write_targets(source: TargetSource, chunk_size: int, prefix: Path) -> dict[str, int]:
    """Write the chunks as the dataset `prefix`, and return the counts for the metadata."""
    originals, original_count = load_dataset(_get_target_prefix(source.data_dir)), 0
    with open_dataset_writer(prefix, source.dtype) as append:
        for start in range(0, len(originals), chunk_size):
            targets = source.read_targets(start)
            original_count += targets.count(None)
            append(
                [
                    target or originals[index].numpy().astype(source.dtype).tobytes()
                    for index, target in enumerate(targets, start)
                ]
            )
    return {"num_pairs": len(originals), "num_original_targets": original_count}


def _write_output_directory(
    targets: TargetSource, chunk_size: int, metadata: Mapping[str, object], out: Path
) -> None:
    data_dir = targets.data_dir
    filenames = _list_output_filenames(data_dir)
    with atomic_directory(out, filenames, index_file=METADATA_FILE) as temp_dir:
        for file in _list_copied_files(data_dir):
            shutil.copyfile(file, temp_dir / file.name)
        counts = _write_targets(targets, chunk_size, temp_dir / _get_target_prefix(data_dir).name)
        write_json(temp_dir / METADATA_FILE, {**metadata, **counts})
        if data_dir.manifest:
            # The marker keeps `selfkd prepare` from treating this directory as its output.
            settings = {**data_dir.manifest.settings, "distilled": True}
            names = sorted(file.name for file in temp_dir.iterdir() if file.name != MANIFEST_FILE)
            replace(data_dir.manifest, settings=settings, files=names).write(temp_dir)
    logger.info("wrote %s", out)
