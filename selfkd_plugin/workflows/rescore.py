"""`selfkd rescore`: the model's score of each pair of a parallel text."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from typing_extensions import Unpack

from ..errors import UserError
from ..inference.options import EngineKeywords, list_input_paths
from ..inference.translator import ScoredText, Translator
from ..io.outputs import check_output_path
from ..io.paths import CheckpointPaths
from ..text.chunking import iter_chunks
from ..text.formats import is_corpus_file, read_corpus_pairs
from ..text.reading import read_pairs
from .streams import STANDARD_STREAM, format_json_line, format_score, open_output


def rescore_files(
    data: str | Path,
    path: CheckpointPaths | None,
    input_paths: Sequence[Path],
    output_path: str | Path = STANDARD_STREAM,
    *,
    columns: tuple[str, str] | None = None,
    as_json: bool = False,
    **options: Unpack[EngineKeywords],
) -> None:
    """Write one line for each pair of `input_paths`: two aligned files, or one corpus file."""
    _check_inputs(input_paths, columns)
    if output_path != STANDARD_STREAM:
        inputs = [*list_input_paths(data, path, options), *input_paths]
        check_output_path(output_path, "--output", inputs)
    with open_output(output_path) as output:
        translator = Translator(data, path, **options)
        translator.rescore([], [])  # rejects a model that cannot rescore, whatever the input
        first_line = 1
        for pairs in iter_chunks(_read_input_pairs(translator, input_paths, columns)):
            sources, targets = zip(*pairs, strict=True)
            results = translator.rescore(sources, targets, first_line)
            for line_number, (source, result) in enumerate(
                zip(sources, results, strict=True), first_line
            ):
                output.write(
                    _format_record(line_number, source, result)
                    if as_json
                    else f"{format_score(result.score)}\n"
                )
            first_line += len(pairs)


def _check_inputs(input_paths: Sequence[Path], columns: tuple[str, str] | None) -> None:
    if len(input_paths) not in (1, 2):
        raise UserError(
            f"--input takes one corpus file, or a source and a target file, got {len(input_paths)}"
        )
    for input_path in input_paths:
        if not input_path.exists():
            raise UserError(f"--input {input_path} does not exist")
        if len(input_paths) == 2 and is_corpus_file(input_path):
            raise UserError(f"--input {input_path} is a corpus file, so it must be the only input")
    if columns and len(input_paths) == 2:
        raise UserError(f"--columns {' '.join(columns)} requires one corpus file as --input")


def _read_input_pairs(
    translator: Translator, input_paths: Sequence[Path], columns: tuple[str, str] | None
) -> Iterator[tuple[str, str]]:
    if len(input_paths) == 2:
        return read_pairs(*input_paths)
    engine, options = translator.engine, translator.options
    source: str | None = options.source or engine.data_dir.source
    target = options.target or engine.data_dir.target
    if not options.source and len({direction[0] for direction in engine.selected_directions}) > 1:
        source = None  # a multilingual model's default source language is arbitrary
    return read_corpus_pairs(input_paths[0], source, target, columns, keep_empty_rows=True)


def _format_record(line_number: int, source: str, result: ScoredText) -> str:
    scores = {"score": result.score, "log_prob": result.log_prob, "length": result.length}
    record = {"line": line_number, "source": source, "target": result.text}
    return format_json_line(
        record | (dict.fromkeys(scores) if math.isnan(result.score) else scores)
    )
