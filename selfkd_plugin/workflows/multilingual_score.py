"""BLEU of multilingual systems for each direction, and the aggregates of the OPUS-100 papers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean

from ..errors import UserError
from ..metrics.scorers import BleuScorer
from ..metrics.tokenizers import choose_tokenizer
from ..text.data_directory import DataDirectory, find_language_pairs, get_hypothesis_filename
from ..text.directions import Direction, select_directions
from ..text.manifest import Manifest
from ..text.references import References

_BLEU4_LANGUAGES = {"de", "zh", "br", "te"}  # the languages of BLEU4 in Zhang et al. (2020)
_PIVOT_LANGUAGE = "en"


@dataclass(frozen=True)
class ScoreRow:
    """Each system's BLEU, or its win ratio in percent against the first (None for the first).

    `with_own_tokenizer` uses the default tokenizer of the target language.
    """

    label: str
    with_13a: list[float | None]
    with_own_tokenizer: list[float | None]


@dataclass(frozen=True)
class MultilingualScores:
    systems: list[str]
    directions: list[ScoreRow]
    summary: list[ScoreRow]
    signatures: list[str]


def find_translated_directions(data: Path, system: Path, split: str) -> list[DataDirectory]:
    """Return `data` opened in each direction for which `system` contains a hypothesis file."""
    manifest = Manifest.read(data)
    if not (manifest and manifest.language_pairs):
        raise UserError(
            f"{data} is not a multilingual data directory from `selfkd prepare --pairs`"
        )
    available = select_directions(find_language_pairs(data), "*")
    translated = [
        direction
        for direction in available
        if (system / get_hypothesis_filename(split, direction)).is_file()
    ]
    if not translated:
        raise UserError(f"{system} has no file like {get_hypothesis_filename(split, available[0])}")
    return [DataDirectory(data, *direction, manifest) for direction in translated]


def score_directions(
    data: str | Path, systems: Sequence[str | Path], split: str = "test"
) -> MultilingualScores:
    """Score output directories of `selfkd translate --split` in the directions of `systems[0]`."""
    rows: dict[Direction, ScoreRow] = {}
    signatures: set[str] = set()
    for data_dir in find_translated_directions(Path(data), Path(systems[0]), split):
        direction = data_dir.source, data_dir.target
        references = References([data_dir.get_reference_path(split)])
        name = get_hypothesis_filename(split, direction)
        outputs = [references.read_hypotheses(Path(system) / name) for system in systems]
        target_tokenizer = choose_tokenizer(data_dir.target, references.texts[0])
        scores: dict[str, list[float | None]] = {}
        for tokenizer in {"13a", target_tokenizer}:
            scorer = BleuScorer(tokenizer)
            statistics = scorer.extract_statistics(references.texts, outputs)
            scores[tokenizer] = [
                scorer.compute_score(stats.compute_totals()) for stats in statistics
            ]
            signatures.add(str(scorer.get_signature()))
        rows[direction] = ScoreRow("-".join(direction), scores["13a"], scores[target_tokenizer])
    names = [str(system) for system in systems]
    return MultilingualScores(names, list(rows.values()), _summarize_rows(rows), sorted(signatures))


def _summarize_rows(rows: dict[Direction, ScoreRow]) -> list[ScoreRow]:
    """Return the aggregates of the directions from English, of those into English, and of all."""
    pivot = _PIVOT_LANGUAGE
    groups = {
        f"{pivot}-xx": {pair: row for pair, row in rows.items() if pair[0] == pivot},
        f"xx-{pivot}": {pair: row for pair, row in rows.items() if pair[1] == pivot},
        "all": rows,
    }
    return [row for name, group in groups.items() if group for row in _summarize_group(name, group)]


def _summarize_group(name: str, group: dict[Direction, ScoreRow]) -> Iterator[ScoreRow]:
    """Yield the mean, BLEU4 if `group` has its languages, and win ratios for several systems."""
    rows = list(group.values())
    yield _reduce_rows(f"{name}, mean of {len(rows)}", rows, _compute_means)
    bleu4_pairs = [pair for pair in group if _PIVOT_LANGUAGE in pair and _BLEU4_LANGUAGES & {*pair}]
    if _BLEU4_LANGUAGES.issubset(chain.from_iterable(bleu4_pairs)):
        bleu4_rows = [group[pair] for pair in bleu4_pairs]
        yield _reduce_rows(f"{name}, mean of de zh br te", bleu4_rows, _compute_means)
    if len(rows[0].with_13a) > 1:
        yield _reduce_rows(f"{name}, win ratio (%)", rows, _compute_win_ratios)


def _reduce_rows(
    label: str, rows: list[ScoreRow], reduce: Callable[..., list[float | None]]
) -> ScoreRow:
    tables = [row.with_13a for row in rows], [row.with_own_tokenizer for row in rows]
    return ScoreRow(label, *map(reduce, tables))


def _compute_means(table: list[list[float]]) -> list[float | None]:
    return [fmean(column) for column in zip(*table, strict=True)]


def _compute_win_ratios(table: list[list[float]]) -> list[float | None]:
    return [
        None,
        *_compute_means([[100.0 * (score > row[0]) for score in row[1:]] for row in table]),
    ]
