"""`selfkd analyze length`, `probe` and `contrastive`: analyses that compare checkpoints."""

import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import cycle, islice
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from typing_extensions import Unpack

from ..analysis.contrastive import build_accuracy_tables, compute_mean_log_probs
from ..analysis.length import compute_bleu_by_length
from ..analysis.plots import Table, check_figure_path, plot_tables
from ..analysis.probe import PaddedBatch, build_probe_tables, compute_probe_accuracies
from ..errors import UserError
from ..inference.datasets import load_dataset
from ..inference.engine import Engine
from ..inference.fairseq_engine import FairseqEngine
from ..inference.moses import has_raw_references
from ..inference.options import EngineKeywords, EngineOptions, list_input_paths
from ..inference.translator import Translator
from ..io.locks import lock_output
from ..io.outputs import check_output_path
from ..metrics.tokenizers import choose_tokenizer
from ..models.transformer import SelfKDTransformer
from ..text.contrastive import read_contrastive_examples
from ..text.data_directory import DataDirectory
from ..text.reading import read_pairs

logger = logging.getLogger(__name__)

TokenPair = tuple[Tensor, Tensor]  # the token ids of a source and its target, each with EOS
MAX_BATCH_TOKENS = 2000
PROBE_PAIRS_PER_UPDATE = 200


def analyze_length(
    data: str | Path,
    paths: Sequence[str | Path],
    out: str | Path,
    *,
    split: str = "test",
    files: Sequence[str | Path] | None = None,
    **options: Unpack[EngineKeywords],
) -> list[Table]:
    """Return BLEU by source length on `split`, or on `files`: a source and a reference."""
    with lock_figure_output(out, data, paths, options, *(files or [])):
        if not files:
            options["moses"] = has_raw_references(data)
        translators = {str(path): Translator(data, path, **options) for path in paths}
        engines = [translator.engine for translator in translators.values()]
        data_dir = _get_common_data_directory(engines)
        if not (files or (data_dir.manifest and data_dir.has_split(split))):
            raise UserError(f"{data} has no raw {split} text; pass a test set with --files")
        files = files or [
            data_dir.get_reference_path(split, data_dir.source),
            data_dir.get_reference_path(split),
        ]
        pairs = list(read_pairs(*map(Path, files)))
        sources, references = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        systems = {
            name: [translator.translate(sources)] for name, translator in translators.items()
        }
        lengths = engines[0].count_tokens(sources)
        tokenizer = choose_tokenizer(data_dir.target, references)
        tables = [compute_bleu_by_length(lengths, references, systems, tokenizer)]
        plot_tables(tables, out)
        return tables


def analyze_probe(
    data: str | Path,
    paths: Sequence[str | Path],
    out: str | Path,
    *,
    split: str = "test",
    updates: int = 1000,
    **options: Unpack[EngineKeywords],
) -> list[Table]:
    """Return each layer's accuracy on `split` by a linear probe fitted to the training set."""
    with lock_figure_output(out, data, paths, options):
        accuracies = {}
        for name, engine in _load_scoring_engines(data, paths, options).items():
            eval_batches = (batch for _, batch in _iter_batches(engine, _load_pairs(engine, split)))
            train_pairs = _load_pairs(engine, "train", PROBE_PAIRS_PER_UPDATE * updates)
            train_batches = [batch for _, batch in _iter_batches(engine, train_pairs)]
            random.Random(1).shuffle(train_batches)
            progress = tqdm(islice(cycle(train_batches), updates), name, updates, disable=None)
            accuracies[name] = compute_probe_accuracies(
                engine.models[0], progress, updates, eval_batches
            )
        tables = build_probe_tables(accuracies)
        plot_tables(tables, out)
        return tables


def analyze_contrastive(
    data: str | Path,
    paths: Sequence[str | Path],
    test_set: str | Path,
    out: str | Path,
    **options: Unpack[EngineKeywords],
) -> list[Table]:
    """Return how often the reference has a strictly higher mean log-probability than its copy."""
    with lock_figure_output(out, data, paths, options, test_set):
        examples = read_contrastive_examples(Path(test_set))
        # Each distinct pair is scored once, so that identical sentences tie exactly.
        texts = list(
            dict.fromkeys((x.source, text) for x in examples for text in (x.correct, x.incorrect))
        )
        is_correct = {}
        for name, engine in _load_scoring_engines(data, paths, options).items():
            batches = _iter_batches(engine, _encode_pairs(engine, texts, test_set, name))
            scores: dict[tuple[str, str], float] = {}
            for indices, batch in tqdm(batches, name, unit=" batches", disable=None):
                log_probs = compute_mean_log_probs(engine.models[0], *batch)
                scores.update(zip((texts[index] for index in indices), log_probs, strict=True))
            is_correct[name] = [
                scores[x.source, x.correct] > scores[x.source, x.incorrect] for x in examples
            ]
        tables = build_accuracy_tables(examples, is_correct)
        plot_tables(tables, out)
        return tables


def lock_figure_output(
    out: str | Path,
    data: str | Path,
    paths: Sequence[str | Path],
    options: EngineKeywords,
    *other_inputs: str | Path,
) -> AbstractContextManager[object]:
    """Check that the figure `out` replaces no input of the analysis, and return its lock."""
    check_figure_path(out)
    inputs = [input_path for path in paths for input_path in list_input_paths(data, path, options)]
    check_output_path(out, "--out", [*inputs, *other_inputs])
    return lock_output(out)


def _load_scoring_engines(
    data: str | Path, paths: Sequence[str | Path], options: EngineKeywords
) -> dict[str, FairseqEngine]:
    engines = {str(path): FairseqEngine(data, [path], EngineOptions(**options)) for path in paths}
    for path, engine in engines.items():
        if not isinstance(engine.models[0], SelfKDTransformer):
            raise UserError(f"--path {path} must be a standard transformer or a selfkd_mhplstm")
    _get_common_data_directory(list(engines.values()))
    return engines


def _get_common_data_directory(engines: Sequence[Engine]) -> DataDirectory:
    """Return the data directory. Raise UserError unless all `engines` select the same direction."""
    if any(engine.directions and len(engine.selected_directions) != 1 for engine in engines):
        raise UserError("select one of the multilingual model's directions with -s and -t")
    names = sorted({f"{engine.data_dir.source}-{engine.data_dir.target}" for engine in engines})
    if len(names) > 1:
        raise UserError(f"the checkpoints translate in different directions: {', '.join(names)}")
    return engines[0].data_dir


def _encode_pairs(
    engine: FairseqEngine, texts: Sequence[tuple[str, str]], test_set: str | Path, model_name: str
) -> list[TokenPair]:
    prefix, pairs = engine.get_source_prefix(), []
    sources = engine.encode_text([source for source, _ in texts])
    targets = engine.encode_text([target for _, target in texts], "target")
    for (text, _), source, target in zip(texts, sources, targets, strict=True):
        if len(source) > engine.max_source_length or len(target) > engine.max_target_length:
            raise UserError(f"{test_set}: the pair of {text[:40]!r} is too long for {model_name}")
        source_ids = engine.encode_pieces([*prefix, *source])
        pairs.append((source_ids, engine.encode_pieces(target, "target")))
    return pairs


def _load_pairs(engine: FairseqEngine, split: str, max_count: int | None = None) -> list[TokenPair]:
    """Return the pairs that fit the model, from a seeded sample of `max_count` pairs of `split`."""
    prefixes = (engine.data_dir.find_dataset_prefix(split, side) for side in ("source", "target"))
    sources, targets = map(load_dataset, prefixes)
    pair_count = len(sources)
    indices = random.Random(1).sample(range(pair_count), min(max_count or pair_count, pair_count))
    language_tag = engine.encode_pieces(engine.get_source_prefix())[:-1]
    pairs = [
        (torch.cat([language_tag, sources[index]]), targets[index].clone())
        for index in indices
        if sources.sizes[index] <= engine.max_source_length + 1
        and targets.sizes[index] <= engine.max_target_length + 1
    ]
    if skipped_count := len(indices) - len(pairs):
        logger.warning("%s: %d pairs are too long for the model", split, skipped_count)
    return pairs


def _iter_batches(
    engine: FairseqEngine, pairs: Sequence[TokenPair]
) -> Iterator[tuple[list[int], PaddedBatch]]:
    """Yield each batch's indices into `pairs`, and its padded sources and targets."""
    for indices in engine.iter_batches([max(map(len, pair)) for pair in pairs], MAX_BATCH_TOKENS):
        sources, targets = zip(*(pairs[index] for index in indices), strict=True)
        padded_targets = pad_sequence(list(targets), True, engine.task.tgt_dict.pad())
        yield indices, (engine.pad_sources(sources), padded_targets.to(engine.device))
