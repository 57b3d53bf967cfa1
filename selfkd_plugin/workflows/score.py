"""Scoring files of translations against references."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import UserError
from ..metrics.comparison import SystemScore, compare_systems
from ..metrics.moses import compute_tokenized_bleu, load_moses_tokenizer
from ..metrics.scorers import BleuScorer, ChrfScorer
from ..metrics.tokenizers import choose_tokenizer
from ..text.formats import is_corpus_file
from ..text.references import ColumnSelection, References, get_display_name, has_columns
from ..text.spooling import SpooledLines
from .comet import CometScorer


def score(
    reference: str | Path | Sequence[str | Path],
    hypotheses: Sequence[str | Path],
    tokenize: str | None = None,
    *,
    language: str | None = None,
    paired_bootstrap: bool = False,
    moses: str | None = None,
    comet: str | None = None,
    source: str | Path | None = None,
    source_language: str | None = None,
    columns: Sequence[str] | None = None,
) -> list[SystemScore]:
    """Return BLEU and chrF for each file, with p-values against the first. `-` is stdin.

    `reference` is one file or several. `tokenize` defaults to the tokenizer for `language`, or
    else for the reference's script. `paired_bootstrap` selects sacreBLEU's significance test.
    `moses`, a language, adds the tokenized BLEU of older papers. `comet`, a model, adds COMET.
    `source_language` and `language`, or else `columns`, select the two sides of a corpus file.
    """
    reference_paths = [reference] if isinstance(reference, str | os.PathLike) else list(reference)
    if not hypotheses or not reference_paths:
        raise UserError("scoring requires at least one reference and one system")
    if [*reference_paths, *hypotheses, source].count("-") > 1:
        raise UserError("standard input, '-', can be only one of the input files")
    if comet and not source and has_columns(reference_paths[0]):
        source = reference_paths[0]
    if bool(comet) != bool(source):
        raise UserError(
            f"--comet and --src require each other, got --comet {comet} and --src {source}"
        )
    corpus_paths = [path for path in (*reference_paths, source) if path and is_corpus_file(path)]
    if source_language and not corpus_paths:
        raise UserError(
            f"--source-lang {source_language} requires a corpus file, "
            f"got --ref {reference_paths[0]}"
        )
    if columns and not any(map(has_columns, corpus_paths)):
        raise UserError(
            f"--columns {' '.join(columns)} requires a table, TMX or XLIFF, "
            f"got --ref {reference_paths[0]}"
        )
    if tokenize and language and not corpus_paths and not any(map(is_corpus_file, hypotheses)):
        raise UserError(f"--tokenize {tokenize} overrides --target-lang {language}; give only one")
    if paired_bootstrap and len(hypotheses) < 2:
        raise UserError("--paired-bs requires at least 2 systems, got 1")
    references = References(reference_paths, ColumnSelection(source_language, language, columns))
    if comet and len(references.texts) > 1:
        raise UserError(f"--comet takes 1 reference, got {len(references.texts)}")
    systems = [references.read_hypotheses(path) for path in hypotheses]
    bleu_scorer = BleuScorer(tokenize or choose_tokenizer(language, references.texts[0]))

    other_scores: dict[str, list[float]] = {}
    if moses:
        tokenize_line = load_moses_tokenizer(moses)
        other_scores |= compute_tokenized_bleu(
            [SpooledLines(map(tokenize_line, lines)) for lines in references.texts],
            [SpooledLines(map(tokenize_line, lines)) for lines in systems],
        )
    if comet and source:
        sources, model = references.read_source(source), CometScorer(comet)
        other_scores[model.label] = [
            model.score(sources, lines, references.texts[0]) for lines in systems
        ]
    bleu, chrf = (
        compare_systems(
            scorer,
            [[statistics] for statistics in scorer.extract_statistics(references.texts, systems)],
            paired_bootstrap,
        )
        for scorer in (bleu_scorer, ChrfScorer())
    )
    return [
        SystemScore(
            name=get_display_name(path),
            bleu=bleu.scores[index][0],
            chrf=chrf.scores[index][0],
            bleu_signature=bleu.signature,
            chrf_signature=chrf.signature,
            bleu_p_value=bleu.p_values[index],
            chrf_p_value=chrf.p_values[index],
            others={label: scores[index] for label, scores in other_scores.items()} or None,
        )
        for index, path in enumerate(hypotheses)
    ]
