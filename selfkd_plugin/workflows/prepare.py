"""`selfkd prepare`: raw parallel text to a fairseq data directory."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import UserError, format_flag_name
from ..io.atomic import atomic_directory, is_empty_or_missing, remove_temp_directories
from ..io.locks import lock_output
from ..io.outputs import check_output_path
from ..text.binarization import write_split
from ..text.corpus import CorpusSplit
from ..text.corpus_stats import CorpusStats, compute_corpus_stats
from ..text.data_directory import DataDirectory, check_data_path
from ..text.manifest import MANIFEST_FILE, Manifest, is_test_entry
from ..text.overlap import collect_held_out_pairs, find_overlap
from ..text.pair_filter import PairFilter
from ..text.raw import CorpusArgument, RawText, list_input_files
from ..text.tags import TAGS_KEY, assign_tags
from ..text.vocabulary import Vocabulary, learn_vocabulary
from .vocabulary_options import VocabularyOptions
from .vocabulary_reuse import ReusedVocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Inputs:
    """The corpora and the vocabulary of one call, after one pass over the text."""

    text: RawText
    corpus_splits: Sequence[CorpusSplit]
    stats: Mapping[str, CorpusStats]
    word_counts: Mapping[str, int]
    reused: ReusedVocabulary | None
    paths: list[str | Path | None]


def prepare(
    source: str,
    target: str,
    train: CorpusArgument | Sequence[CorpusArgument],
    valid: CorpusArgument | None,
    out: str | Path,
    test: CorpusArgument | None = None,
    subword: str | None = None,
    vocab_size: int | None = None,
    *,
    valid_size: int | None = None,
    clean: bool = False,
    data_seed: int | None = None,
    **options: Any,
) -> DataDirectory:
    """Learn joint subwords, clean the training pairs, and write the data directory `out`.

    A corpus is a prefix of files PREFIX.LANG, a corpus file, a data directory or a `CorpusSpec`.
    `options` are those of `prepare_text`.
    """
    text = RawText([(source, target)], train, valid, test, False, valid_size, clean, data_seed)
    return prepare_text(text, out, subword, vocab_size, **options)


def prepare_text(
    text: RawText,
    out: str | Path,
    subword: str | None = None,
    vocab_size: int | None = None,
    *,
    vocab_from: str | Path | None = None,
    subword_model: str | Path | None = None,
    moses: bool | None = None,
    max_length: int = 256,
    max_ratio: float | None = None,
    keep_overlap: bool = False,
    overwrite: bool = False,
    update_test: bool = False,
    corpus_splits: Sequence[CorpusSplit] | None = None,
) -> DataDirectory:
    """Prepare one pair of languages, or several with one vocabulary.

    A directory that was made from the same text and settings is left unchanged; any other requires
    `overwrite`. Training pairs that are also in valid or test are dropped unless `keep_overlap`.
    With `update_test`, only the test set of an existing directory is replaced. A caller that has
    the result of `text.load_splits()` passes it as `corpus_splits`, so that it is not parsed again.
    """
    out, (source, target) = Path(out), text.pairs[0]
    check_data_path(out)
    vocabulary = VocabularyOptions(subword, vocab_size, vocab_from, subword_model, moses)
    if update_test and (overwrite or text.test is None):
        raise UserError("--update-test requires --test, and cannot be combined with --overwrite")
    reused = vocabulary.open_reused(text)
    corpus_splits = corpus_splits or text.load_splits(subword_model)
    with lock_output(out):
        previous = _read_previous_manifest(out)
        stats, word_counts = compute_corpus_stats(corpus_splits)
        paths: list[str | Path | None] = [
            *list_input_files(corpus_splits),
            vocab_from,
            subword_model,
        ]
        inputs = _Inputs(text, corpus_splits, stats, word_counts, reused, paths)
        settings: dict[str, object] = (
            reused.settings
            if reused
            else {"vocab_size": vocabulary.size, **vocabulary.moses_settings}
        )
        settings |= {"max_length": max_length, "max_ratio": max_ratio}
        # A manifest without this setting predates it: its training data keeps the overlap.
        predates_setting = previous and not overwrite and "keep_overlap" not in previous.settings
        if not predates_setting:
            settings["keep_overlap"] = keep_overlap
        manifest = Manifest(
            source,
            target,
            reused.subword if reused else vocabulary.backend,
            settings | text.settings,
            checksums={name: split_stats.checksum for name, split_stats in stats.items()},
            dictionary_size=0,
            pairs={},
            files=[],
            language_pairs=[list(pair) for pair in text.pairs] if text.multilingual else [],
        )
        if previous and not overwrite:
            _check_inputs_unchanged(out, previous, manifest, ignores_test=update_test)
        if update_test:
            _replace_test_set(out, inputs, manifest, previous)
        elif previous and not overwrite and previous.is_complete(out):
            logger.info("%s is already prepared from this text", out)
            remove_temp_directories(out)
        else:
            _write_directory(out, inputs, manifest, previous)
        if not keep_overlap and (predates_setting or update_test):
            _log_remaining_overlap(out, corpus_splits)
    return DataDirectory.open(out, source, target)


def _read_previous_manifest(out: Path) -> Manifest | None:
    previous = Manifest.read(out)
    is_prepared = previous and {"export", "distilled"}.isdisjoint(previous.settings)
    if not (is_prepared or is_empty_or_missing(out)):
        raise UserError(
            f"{out} exists and was not created by `selfkd prepare`; choose another --out"
        )
    return previous


def _write_directory(
    out: Path, inputs: _Inputs, manifest: Manifest, previous: Manifest | None
) -> None:
    """Write every file, and `manifest` completed with the tags, the sizes and the file names."""
    check_output_path(out, "--out", inputs.paths)
    settings = manifest.settings
    keep_overlap = settings.get("keep_overlap", True)
    held_out = collect_held_out_pairs(inputs.corpus_splits)
    replaces = [*previous.files, MANIFEST_FILE] if previous else []
    with atomic_directory(out, replaces, index_file=MANIFEST_FILE) as temp_dir:
        vocabulary = _write_vocabulary(temp_dir, inputs, manifest)
        pair_counts = {}
        for corpus_split in inputs.corpus_splits:
            excluded = None if keep_overlap else held_out[corpus_split.pair]
            pair_filter = PairFilter(settings["max_length"], settings["max_ratio"], excluded)
            pair_counts[corpus_split.name] = write_split(
                temp_dir,
                corpus_split,
                inputs.stats[corpus_split.name].pair_counts,
                vocabulary,
                pair_filter if corpus_split.split == "train" else None,
                inputs.text.effective_seed,
            )
        if inputs.reused:
            inputs.reused.log_coverage(vocabulary, inputs.word_counts)
        replace(
            manifest,
            settings=settings | ({TAGS_KEY: vocabulary.tags} if vocabulary.tags else {}),
            dictionary_size=vocabulary.size,
            pairs=pair_counts,
            files=sorted(file.name for file in temp_dir.iterdir()),
        ).write(temp_dir)
    logger.info("wrote %s", out)


def _write_vocabulary(directory: Path, inputs: _Inputs, manifest: Manifest) -> Vocabulary:
    """Copy or learn the vocabulary, and assign a symbol to each tag of the training corpora."""
    if inputs.reused:
        inputs.reused.write(directory)
        vocabulary = inputs.reused.load(directory)
    else:
        vocab_size = manifest.settings["vocab_size"]
        vocabulary = learn_vocabulary(
            directory, inputs.text.languages, inputs.word_counts, manifest.subword, vocab_size
        )
    names = [
        corpus.tag
        for corpus_split in inputs.corpus_splits
        for corpus in corpus_split.corpora
        if corpus.tag and corpus_split.split == "train"
    ]
    tags = assign_tags(names, vocabulary.tags, vocabulary.spare_symbols)
    _check_tags(inputs.corpus_splits, tags)
    return replace(vocabulary, tags=tags)


def _check_tags(corpus_splits: Sequence[CorpusSplit], tags: Mapping[str, str]) -> None:
    for corpus_split in corpus_splits:
        for corpus in corpus_split.corpora:
            if corpus.tag and corpus.tag not in tags:
                raise UserError(
                    f"--tag {corpus.tag} of --{corpus_split.split} is not the tag of any --train"
                )


def _replace_test_set(
    out: Path, inputs: _Inputs, manifest: Manifest, previous: Manifest | None
) -> None:
    """Encode the test text with the subword model of `out`, and keep its other files."""
    if previous is None or not previous.is_complete(out, ignore_test=True):
        raise UserError(f"--update-test requires a complete data directory, and {out} is not one")
    check_output_path(out, "--out", inputs.paths)
    tokenizes = bool(inputs.reused and inputs.reused.uses_moses)
    vocabulary = ReusedVocabulary(out, inputs.text.languages, moses=tokenizes).load(out)
    _check_tags(inputs.corpus_splits, vocabulary.tags)
    stale_files = {name for name in previous.files if is_test_entry(name)}
    pair_counts = {
        name: counts for name, counts in previous.pairs.items() if not is_test_entry(name)
    }
    with atomic_directory(out, [*stale_files, MANIFEST_FILE], index_file=MANIFEST_FILE) as temp_dir:
        for corpus_split in inputs.corpus_splits:
            if corpus_split.split == "test":
                pair_counts[corpus_split.name] = write_split(
                    temp_dir, corpus_split, inputs.stats[corpus_split.name].pair_counts, vocabulary
                )
        files = sorted({*previous.files} - stale_files | {file.name for file in temp_dir.iterdir()})
        replace(previous, checksums=manifest.checksums, pairs=pair_counts, files=files).write(
            temp_dir
        )
    logger.info("replaced the test set of %s", out)


def _log_remaining_overlap(out: Path, corpus_splits: Sequence[CorpusSplit]) -> None:
    for corpus_split in corpus_splits:
        directory = DataDirectory.open(out, *corpus_split.pair)
        if corpus_split.split != "train" and (
            count := sum(find_overlap(directory, corpus_split.split))
        ):
            logger.warning(
                "%s: %d pairs also occur in the training data of %s, which is left unchanged",
                corpus_split.name,
                count,
                out,
            )


def _check_inputs_unchanged(
    out: Path, previous: Manifest, requested: Manifest, ignores_test: bool
) -> None:
    """Raise UserError if `requested` differs from `previous` in a setting or a corpus checksum."""

    def collect_inputs(manifest: Manifest) -> dict[str, object]:
        flags = {key: getattr(manifest, key) for key in ("source", "target", "subword")}
        checksums = {
            f"{name} text": checksum
            for name, checksum in manifest.checksums.items()
            if not (ignores_test and is_test_entry(name))
        }
        flags |= {key: value for key, value in manifest.settings.items() if key != TAGS_KEY}
        return {format_flag_name(key): value for key, value in flags.items()} | checksums

    old, new = collect_inputs(previous), collect_inputs(requested)
    if changed := [key for key in old | new if old.get(key) != new.get(key)]:
        raise UserError(
            f"{out} was prepared with different {', '.join(changed)}; "
            "choose another --out, or pass --overwrite"
        )
