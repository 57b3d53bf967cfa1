"""A data directory's text in BERT's word pieces: writing it, and reading it as BERT's ids."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...inference.batching import iter_length_batches
from ...io.atomic import atomic_directory
from ...text.binarization import write_split
from ...text.corpus import CorpusSplit
from ...text.corpus_stats import CorpusStats
from ...text.data_directory import DataDirectory
from ...text.dictionary import read_vocabulary
from ...text.indexed_dataset import DatasetReader
from ...text.manifest import MANIFEST_FILE, Manifest
from ...text.pair_filter import PairFilter
from ...text.subwords.wordpiece import WordPiece, convert_to_bert_pieces
from ...text.vocabulary import write_vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def write_word_piece_directory(
    out: Path,
    manifest: Manifest,
    corpus_splits: Sequence[CorpusSplit],
    stats: Mapping[str, CorpusStats],
    word_counts: Mapping[str, int],
    bert_pieces: Collection[str],
    max_positions: int,
) -> None:
    """Write the data directory `out`, without the training pairs that may exceed BERT's length."""
    previous = Manifest.read(out)
    replaces = [*previous.files, MANIFEST_FILE] if previous else []
    pair_filter = PairFilter((max_positions - 3) // 2, None, None)  # [CLS] and two [SEP]
    with atomic_directory(out, replaces, index_file=MANIFEST_FILE) as temp_dir:
        subwords = WordPiece.select(bert_pieces, word_counts, temp_dir / WordPiece.model_file)
        languages = manifest.source, manifest.target
        vocabulary = write_vocabulary(temp_dir, languages, word_counts, subwords)
        pair_counts = {
            corpus_split.name: write_split(
                temp_dir,
                corpus_split,
                stats[corpus_split.name].pair_counts,
                vocabulary,
                pair_filter if corpus_split.split == "train" else None,
            )
            for corpus_split in corpus_splits
        }
        files = sorted(file.name for file in temp_dir.iterdir())
        replace(manifest, dictionary_size=vocabulary.size, pairs=pair_counts, files=files).write(
            temp_dir
        )


class BertCorpus:
    """One split of a word piece directory. Each of its tokens is one token of BERT."""

    def __init__(
        self, data_dir: DataDirectory, split: str, tokenizer: "PreTrainedTokenizerBase"
    ) -> None:
        self.source, self.target = (
            DatasetReader(data_dir.find_dataset_prefix(split, side))
            for side in ("source", "target")
        )
        dictionary_path = data_dir.get_dictionary_path(data_dir.target)
        self._symbols = read_vocabulary(dictionary_path)
        self._bert_ids: dict[str, int] = tokenizer.get_vocab()
        self._unk_id: int = tokenizer.unk_token_id
        self._sep_id: int = tokenizer.sep_token_id

    def list_batches(self, max_tokens: int, max_positions: int) -> list[list[int]]:
        """Return batches of the indices of the pairs that have at most `max_positions` tokens."""
        lengths = (1 + self.source.sizes + self.target.sizes).tolist()
        batches = iter_length_batches(lengths, max_tokens, None)
        fitting = ([i for i in batch if lengths[i] <= max_positions] for batch in batches)
        return [batch for batch in fitting if batch]

    def read_pairs(self, indices: Sequence[int]) -> list[tuple[list[int], list[int]]]:
        """Return BERT's ids of each source and target."""
        return [
            (self._read_bert_ids(self.source, index), self._read_bert_ids(self.target, index))
            for index in indices
        ]

    def read_target_tokens(self, indices: Sequence[int]) -> list[int]:
        """Return the student's ids of the concatenated targets."""
        return [token for index in indices for token in _read_tokens(self.target, index)]

    def build_student_id_table(self, bert_vocab_size: int) -> np.ndarray:
        """Return the student's most frequent target token for each id of BERT, or -1 for none."""
        counts = Counter[tuple[int, int]]()
        for index in range(len(self.target)):
            bert_ids = self._read_bert_ids(self.target, index)
            counts.update(zip(bert_ids, _read_tokens(self.target, index), strict=True))
        table = np.full(bert_vocab_size, -1)
        for (bert_id, token), _ in reversed(counts.most_common()):
            table[bert_id] = token
        return table

    def _read_bert_ids(self, side: DatasetReader, index: int) -> list[int]:
        symbols = map(self._symbols.__getitem__, _read_tokens(side, index)[:-1])
        pieces = convert_to_bert_pieces(symbols)
        return [*(self._bert_ids.get(piece, self._unk_id) for piece in pieces), self._sep_id]


def _read_tokens(side: DatasetReader, index: int) -> list[int]:
    return np.frombuffer(side[index], side.dtype).tolist()
