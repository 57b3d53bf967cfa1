"""`selfkd distill --input`: a parallel corpus from monolingual text and a teacher."""

import csv
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TextIO

from typing_extensions import Unpack

from ..errors import UserError
from ..inference.options import EngineKeywords, EngineOptions
from ..io.atomic import atomic_file, write_json
from ..io.locks import lock_output
from ..io.outputs import check_output_path
from ..io.paths import CheckpointPaths
from ..io.typed_json import read_json
from ..text.chunking import iter_chunks
from ..text.data_directory import DataDirectory
from ..text.directions import Direction
from ..text.formats import is_corpus_file, read_corpus_text
from ..text.formats.columns import Role
from ..text.manifest import Manifest
from ..text.reading import COMPRESSION_SUFFIXES
from ..text.sentence_splitting import is_blank
from .distill_chunks import (
    METADATA_FILE,
    check_metadata_matches,
    get_chunk_directory,
    get_stored_options,
    translate_chunks,
)
from .distill_teacher import TeacherSpec, resolve_teacher
from .distill_text import TextJob

logger = logging.getLogger(__name__)

CHUNK_SIZE = 4096  # lines; an interruption loses at most one chunk on each device
OUTPUT_SUFFIXES = ".tsv", ".csv", ".jsonl"
_OMISSION_REASONS = {
    "num_empty_lines": "empty lines",
    "num_truncated_translations": "whose translation reached the length limit",
    "num_empty_translations": "whose translation was empty",
}


def distill_monolingual(
    data: str | Path | None,
    path: CheckpointPaths | None,
    input_path: str | Path,
    out: str | Path,
    *,
    back_translate: bool = False,
    column: str | None = None,
    teacher_data: str | Path | None = None,
    devices: Sequence[str] | None = None,
    **options: Unpack[EngineKeywords],
) -> list[Path]:
    """Pair each line of `input_path` with its translation, and return the files of corpus `out`.

    `out` is a prefix, or a file with one of OUTPUT_SUFFIXES. The options `source` and `target` are
    the languages of the corpus: the input is its source side, or its target side with
    `back_translate`. Repeating the call resumes an interrupted run.
    """
    input_path, out = Path(input_path), Path(out)
    _check_arguments(input_path, out)
    spec = resolve_teacher(data, path, teacher_data, EngineOptions.from_keywords(options))
    spec = _apply_direction(spec, data, back_translate)
    with lock_output(out), ExitStack() as locks:
        input_language, output_language = _get_direction(spec)
        _check_input_language(input_path, input_language, output_language, back_translate)
        languages = (
            (output_language, input_language)
            if back_translate
            else (input_language, output_language)
        )
        is_file = is_corpus_file(out)
        outputs = [out] if is_file else [Path(f"{out}.{language}") for language in languages]
        metadata_path = Path(f"{out}.{METADATA_FILE}")
        for output in *outputs, metadata_path:
            check_output_path(output, "--out", [data, input_path, *spec.list_inputs()])
            if output != out:
                locks.enter_context(lock_output(output))
        role: Role = "target" if back_translate else "source"
        read_sources = partial(read_corpus_text, input_path, input_language, column, role)
        job = TextJob(spec, get_chunk_directory(out), CHUNK_SIZE, read_sources)
        line_count, input_checksum = _scan_input(read_sources(), input_path)
        metadata = {
            "format_version": 1,
            "teachers": spec.compute_checksums(),
            "input": input_checksum,
            "languages": list(languages),
            "input language": input_language,
            "options": get_stored_options(spec.options),
        }
        for output in filter(Path.exists, outputs):
            check_metadata_matches(output, metadata_path, metadata)
        if all(map(Path.is_file, outputs)):
            logger.info("%s is already distilled from this teacher", out)
        else:
            starts = job.list_pending_starts(line_count, metadata)
            translate_chunks(job, devices or spec.list_devices(), starts)
            _write_corpus(job, outputs, languages, back_translate, metadata_path, metadata)
        _log_counts(read_json(metadata_path))
        job.remove_chunks()
    return outputs


def _check_arguments(input_path: Path, out: Path) -> None:
    if not input_path.is_file():
        cause = "is not a regular file" if input_path.exists() else "does not exist"
        raise UserError(f"--input {input_path} {cause}")
    suffix = out.suffix.lower()
    if suffix not in OUTPUT_SUFFIXES and (is_corpus_file(out) or suffix in COMPRESSION_SUFFIXES):
        raise UserError(
            f"--out {out}: cannot write {suffix} files; "
            f"use a prefix, or one of {', '.join(OUTPUT_SUFFIXES)}"
        )
    if out.is_dir():
        raise UserError(f"--out {out} is a directory; with --input it is a prefix or a file")


def _apply_direction(
    spec: TeacherSpec, data: str | Path | None, back_translate: bool
) -> TeacherSpec:
    """Turn the languages of the corpus, which default to those of `data`, into the teacher's."""
    source, target = spec.options.source, spec.options.target
    manifest = Manifest.read(Path(data)) if data else None
    is_teacher_export = spec.is_in(data) and (
        spec.kind != "fairseq" or bool(manifest and "export" in manifest.settings)
    )
    # A checkpoint of `data` knows its own direction, which settles a forward translation.
    if data and not is_teacher_export and (back_translate or not spec.is_in(data)):
        data_dir = DataDirectory.open(data, source, target)
        source, target = data_dir.source, data_dir.target
    return spec.with_direction(*((target, source) if back_translate else (source, target)))


def _get_direction(spec: TeacherSpec) -> Direction:
    """Return the languages that the teacher translates from and into."""
    engine, source, target = spec.translator.engine, spec.options.source, spec.options.target
    spec.translator.translate([])  # rejects a missing or unsupported target language
    if not source and len({direction[0] for direction in engine.selected_directions}) > 1:
        raise UserError(f"{spec.directory} has several language pairs; pass -s and -t")
    source, target = source or engine.data_dir.source, target or engine.data_dir.target
    if source == target:
        raise UserError(f"-s and -t must differ, got {source} for both")
    return source, target


def _check_input_language(
    input_path: Path, input_language: str, output_language: str, back_translate: bool
) -> None:
    is_compressed = input_path.suffix.lower() in COMPRESSION_SUFFIXES
    if Path(input_path.stem if is_compressed else input_path).suffix == f".{output_language}":
        raise UserError(
            f"--input {input_path} is named as {output_language} text, but the teacher translates "
            f"{input_language} to {output_language}; the input is the corpus's "
            f"{'target side with' if back_translate else 'source side without'} --back-translate"
        )


def _scan_input(lines: Iterable[str], input_path: Path) -> tuple[int, str]:
    """Return the count and checksum of `lines`. This rejects a bad file before any translation."""
    digest, line_count, has_text = hashlib.sha256(), 0, False
    for chunk in iter_chunks(lines):
        digest.update("".join(f"{line}\n" for line in chunk).encode())
        line_count, has_text = line_count + len(chunk), has_text or not all(map(is_blank, chunk))
    if not has_text:
        raise UserError(f"--input {input_path} contains no text")
    return line_count, digest.hexdigest()


def _iter_pairs(job: TextJob, counts: Counter[str]) -> Iterator[tuple[str, str]]:
    """Yield each usable (input line, translation), and count all lines in `counts`."""
    for index, lines in enumerate(iter_chunks(job.read_sources(), job.chunk_size)):
        counts["num_lines"] += len(lines)
        for line, text in zip(lines, job.read_translations(index * job.chunk_size), strict=True):
            if is_blank(line):
                counts["num_empty_lines"] += 1
            elif text is None:
                counts["num_truncated_translations"] += 1
            elif is_blank(text):
                counts["num_empty_translations"] += 1
            else:
                counts["num_pairs"] += 1
                yield line, text


def _write_corpus(
    job: TextJob,
    outputs: list[Path],
    languages: Direction,
    back_translate: bool,
    metadata_path: Path,
    metadata: Mapping[str, object],
) -> None:
    counts = Counter(dict.fromkeys(["num_lines", "num_pairs", *_OMISSION_REASONS], 0))
    pairs = (pair[::-1] if back_translate else pair for pair in _iter_pairs(job, counts))
    with ExitStack() as stack:
        temp_paths = [stack.enter_context(atomic_file(output)) for output in outputs]
        with ExitStack() as open_files:
            files = [
                open_files.enter_context(path.open("w", encoding="utf-8", newline=""))
                for path in temp_paths
            ]
            _write_pairs(files, outputs[0].suffix.lower(), languages, pairs)
        if not counts["num_pairs"]:
            job.remove_chunks()
            raise UserError(f"no pairs remain: {_format_counts(counts)}")
        # Before the outputs are renamed, so that none exists without its metadata.
        write_json(metadata_path, {**metadata, **counts})
    logger.info("wrote %s", " and ".join(map(str, outputs)))


def _write_pairs(
    files: Sequence[TextIO], suffix: str, languages: Direction, pairs: Iterable[Sequence[str]]
) -> None:
    if len(files) > 1:
        for pair in pairs:
            for file, text in zip(files, pair, strict=True):
                file.write(f"{text}\n")
    elif suffix == ".jsonl":
        records = (dict(zip(languages, pair, strict=True)) for pair in pairs)
        files[0].writelines(f"{json.dumps(record, ensure_ascii=False)}\n" for record in records)
    else:
        writer = csv.writer(
            files[0], delimiter="\t" if suffix == ".tsv" else ",", lineterminator="\n"
        )
        writer.writerow(languages)
        writer.writerows(pairs)


def _format_counts(counts: Mapping[str, object]) -> str:
    omissions = ", ".join(f"{counts.get(key)} {text}" for key, text in _OMISSION_REASONS.items())
    return f"kept {counts.get('num_pairs')} of {counts.get('num_lines')} lines; dropped {omissions}"


def _log_counts(counts: Mapping[str, object]) -> None:
    is_complete = counts.get("num_pairs") == counts.get("num_lines")
    logger.log(logging.INFO if is_complete else logging.WARNING, "%s", _format_counts(counts))
