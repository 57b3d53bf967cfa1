"""`selfkd translate`: translating a file, a stream, or the splits of a data directory."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Literal

from typing_extensions import Unpack

from ..errors import UserError
from ..inference.engine import Engine
from ..inference.moses import has_raw_references
from ..inference.options import CheckpointPaths, EngineKeywords, list_input_paths
from ..inference.translator import Translator
from ..io.locks import lock_output
from ..io.outputs import check_output_path
from ..text.chunking import iter_chunks, iter_chunks_with_timeout
from ..text.data_directory import DataDirectory, get_hypothesis_filename
from ..text.manifest import Manifest
from ..text.reading import read_lines, read_standard_input, write_lines
from .streams import STANDARD_STREAM, format_json_line, format_score, open_output

OutputFormat = Literal["text", "scores", "nbest", "json"]


def translate_file(
    data: str | Path,
    path: CheckpointPaths | None,
    input_path: str,
    output_path: str,
    *,
    output_format: OutputFormat = "text",
    split_sentences: bool = False,
    **options: Unpack[EngineKeywords],
) -> None:
    """Translate `input_path` into `output_path`. Either may be STANDARD_STREAM."""
    chunks = _iter_input_chunks(input_path)
    if output_path != STANDARD_STREAM:
        reads_stdin = input_path == STANDARD_STREAM
        inputs = [*list_input_paths(data, path, options), None if reads_stdin else input_path]
        check_output_path(output_path, "--output", inputs, reads_stdin=reads_stdin)
    with open_output(output_path) as output:
        translator = Translator(data, path, split_sentences=split_sentences, **options)
        translator.translate([])  # rejects a missing --to before blocking on the input
        first_line = 1
        for lines in chunks:
            output.writelines(_format_results(translator, lines, first_line, output_format))
            output.flush()
            first_line += len(lines)


def translate_splits(
    data: str | Path,
    path: CheckpointPaths | None,
    splits: Sequence[str],
    output_dir: str | Path,
    *,
    split_sentences: bool = False,
    split_data: str | Path | None = None,
    **options: Unpack[EngineKeywords],
) -> list[Path]:
    """Translate the raw text of `splits` in each selected direction. Return the output paths.

    `split_data` is the data directory that has the splits, by default `data`.
    """
    text_dir = Path(split_data or data)
    moses = has_raw_references(text_dir)
    if split_data and options.get("moses") is not None:
        moses = bool(options["moses"])  # another directory's manifest does not describe the model
    elif options.get("moses") not in (None, moses):
        flag, state = ("--no-moses", "raw") if moses else ("--moses", "used as stored")
        raise UserError(
            f"{flag} cannot be combined with --split: the text of {text_dir} is {state}"
        )

    @cache
    def load_translator(tag: str | None) -> Translator:
        overrides: EngineKeywords = {"moses": moses, "tag": tag}
        return Translator(data, path, split_sentences=split_sentences, **(options | overrides))

    translator = load_translator(options.get("tag"))
    jobs = {}
    for split in splits:
        for data_dir in _find_directions(translator.engine, text_dir, split):
            direction = (data_dir.source, data_dir.target) if translator.engine.directions else None
            jobs[Path(output_dir) / get_hypothesis_filename(split, direction)] = split, data_dir
    with ExitStack() as locks:
        for output_path in jobs:
            check_output_path(output_path, "--output", list_input_paths(data, path, options))
            locks.enter_context(lock_output(output_path))
        for output_path, (split, data_dir) in jobs.items():
            lines = read_lines(data_dir.get_reference_path(split, data_dir.source))
            translator = load_translator(options.get("tag") or data_dir.read_split_tag(split))
            outputs = translator.translate(lines, to=data_dir.target, source=data_dir.source)
            write_lines(output_path, outputs)
    return list(jobs)


def _find_directions(engine: Engine, text_dir: Path, split: str) -> list[DataDirectory]:
    """Return `text_dir` once for each selected direction that has raw text for `split`."""
    data_dirs = [replace(engine.data_dir, path=text_dir, manifest=Manifest.read(text_dir))]
    if engine.directions:
        data_dirs = [
            replace(data_dirs[0], source=source, target=target)
            for source, target in engine.selected_directions
        ]
    data_dirs = [
        data_dir for data_dir in data_dirs if data_dir.manifest and data_dir.has_split(split)
    ]
    if not data_dirs:
        raise UserError(f"--split {split}: {text_dir} has no raw {split} text")
    return data_dirs


def _iter_input_chunks(input_path: str) -> Iterator[list[str]]:
    if input_path == STANDARD_STREAM:
        lines, can_block = read_standard_input(), sys.stdin.isatty() or not sys.stdin.seekable()
    elif Path(input_path).exists():
        lines, can_block = read_lines(input_path), not Path(input_path).is_file()
    else:
        raise UserError(f"--input {input_path} does not exist")
    # The chunks of a regular file determine its batches, so they must not depend on timing.
    return iter_chunks_with_timeout(lines) if can_block else iter_chunks(lines)


def _format_results(
    translator: Translator, lines: list[str], first_line: int, output_format: OutputFormat
) -> Iterator[str]:
    if output_format == "text":
        yield from (f"{line}\n" for line in translator.translate(lines, first_line))
        return
    results = zip(lines, translator.translate_nbest(lines, first_line), strict=True)
    for line_number, (line, hypotheses) in enumerate(results, first_line):
        if output_format == "json":
            record = {"line": line_number, "source": line, "translation": hypotheses[0].text}
            record |= {"score": hypotheses[0].score, "hypotheses": list(map(asdict, hypotheses))}
            yield format_json_line(record)
            continue
        prefix = f"{line_number}\t" if output_format == "nbest" else ""
        for hypothesis in hypotheses:
            yield f"{prefix}{format_score(hypothesis.score)}\t{hypothesis.text}\n"
