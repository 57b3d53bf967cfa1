"""The text of a fine-tuning run: its default validation set, and the original data in the mix."""

import math
from dataclasses import replace
from itertools import islice

from ...errors import UserError
from ...inference.datasets import load_dataset
from ...inference.moses import has_raw_references
from ...text.corpus import Corpus
from ...text.corpus_sources import MAX_WEIGHT, CorpusSpec, open_corpora
from ...text.data_directory import DataDirectory
from ...text.raw import RawText
from .pretrained import PretrainedModel

MAX_VALID_SIZE = 1000


def choose_valid_size(text: RawText, model: PretrainedModel) -> int:
    """Return a tenth of the pairs of the first training corpus, from 1 to MAX_VALID_SIZE."""
    pair_count = _count_pairs(_open_training_corpora(text, model)[0], 10 * MAX_VALID_SIZE)
    return max(1, pair_count // 10)


def mix_original_data(text: RawText, model: PretrainedModel, ratio: float) -> RawText:
    """Add `ratio` training pairs of the model's data directory for each pair of `text`."""
    if not 0 < ratio < math.inf:
        raise UserError(f"--mix must be > 0, got {ratio:g}")
    data_dir = DataDirectory(model.data, *model.direction)
    if not data_dir.has_split("train"):
        raise UserError(
            f"--mix {ratio:g} needs the original training data, and {model.data} has none for "
            f"{'-'.join(model.direction)}; pass the model's data directory, or add a --train"
        )
    original_count = len(load_dataset(data_dir.find_dataset_prefix("train", "source")))
    new_count = sum(
        _count_pairs(corpus) * corpus.weight for corpus in _open_training_corpora(text, model)
    )
    if not new_count:
        return text  # `prepare_text` reports the empty corpus
    original = CorpusSpec(model.data, min(ratio * new_count / original_count, MAX_WEIGHT))
    return replace(text, train=[*text.get_specs("train"), original])


def open_original_valid(model: PretrainedModel) -> list[Corpus]:
    """Return the validation text of the model's data directory, if it has any."""
    data_dir = DataDirectory.open(model.data, *model.direction)
    if not data_dir.has_split("valid"):
        return []
    spec = CorpusSpec(model.data, tag=data_dir.read_split_tag("valid"))
    return [
        replace(corpus, is_decoded=not has_raw_references(model.data))
        for corpus in open_corpora(spec, "valid", model.direction, 0, model.subword_model)
    ]


def _open_training_corpora(text: RawText, model: PretrainedModel) -> list[Corpus]:
    splits = text.find_splits(model.subword_model)
    return [corpus for split in splits if split.split == "train" for corpus in split.corpora]


def _count_pairs(corpus: Corpus, max_count: int | None = None) -> int:
    return sum(1 for _ in islice(corpus.iter_pairs(), max_count))
