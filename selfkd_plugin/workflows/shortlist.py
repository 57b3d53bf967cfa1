"""`selfkd shortlist`: select each source subword's target candidates by co-occurrence."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from ..errors import UserError
from ..inference.datasets import load_dataset
from ..io.outputs import check_output_path
from ..text.data_directory import DataDirectory
from ..text.dictionary import CONTROL_TOKENS, read_vocabulary
from ..text.shortlist import Shortlist

MAX_SAMPLED_TOKENS = 20_000_000  # of both sides; a larger corpus is sampled at a constant stride
_BLOCK_SIZE = 256  # source subwords whose co-occurrence counts are in memory at once
_SIDES = "source", "target"


def write_shortlist(
    data: Path,
    out: Path,
    source: str | None,
    target: str | None,
    candidate_count: int,
    frequent_count: int,
) -> None:
    """Write the shortlist of the training text in the data directory `data` to `out`."""
    data_dir = DataDirectory.open(data, source, target)
    if data_dir.manifest and data_dir.manifest.language_pairs:
        raise UserError(f"{data} is multilingual, and a shortlist requires a bilingual model")
    if out.is_dir():
        raise UserError(f"--out {out} is a directory; expected a file")
    check_output_path(out, "--out", [data])
    source_symbols, target_symbols = symbols = [
        read_vocabulary(data_dir.get_dictionary_path(language))
        for language in (data_dir.source, data_dir.target)
    ]
    sources, targets = _read_occurrences(data_dir, list(map(len, symbols)))
    frequent_ids = _rank_positive(targets.sum(0), frequent_count)
    candidates = {
        symbol: [target_symbols[index] for index in _rank_positive(scores, candidate_count)]
        for symbol, scores in zip(
            source_symbols, _iter_scores(sources, targets, frequent_ids), strict=True
        )
    }
    out.parent.mkdir(parents=True, exist_ok=True)
    Shortlist(
        data_dir.source,
        data_dir.target,
        [target_symbols[index] for index in frequent_ids],
        {symbol: row for symbol, row in candidates.items() if row},
    ).write(out)


def _read_occurrences(data_dir: DataDirectory, vocab_sizes: list[int]) -> list[csr_array]:
    """Return, for each side, the 0/1 matrix (pairs, vocab_size) without the control tokens."""
    shards = data_dir.list_training_shards() or ["train"]
    source_shards, target_shards = datasets = [
        [load_dataset(data_dir.find_dataset_prefix(shard, side)) for shard in shards]
        for side in _SIDES
    ]
    if list(map(len, source_shards)) != list(map(len, target_shards)):
        raise UserError(f"the two sides of the training text in {data_dir.path} differ in length")
    token_count = sum(int(shard.sizes.sum()) for shard in source_shards + target_shards)
    stride, matrices = math.ceil(token_count / MAX_SAMPLED_TOKENS), []
    for side, side_shards, vocab_size in zip(_SIDES, datasets, vocab_sizes, strict=True):
        sentences = (
            shard[i].numpy() for shard in side_shards for i in range(0, len(shard), stride)
        )
        tokens = np.frombuffer(b"".join(row.tobytes() for row in sentences), np.int64)
        if tokens.max() >= vocab_size:
            raise UserError(
                f"the {side} text in {data_dir.path} has the token id {tokens.max()}, but its "
                f"dictionary has only {vocab_size} entries"
            )
        sizes = np.concatenate([[0], *(shard.sizes[::stride] for shard in side_shards)])
        is_text = tokens >= len(CONTROL_TOKENS)
        matrix = csr_array(
            (is_text, tokens.astype(np.int32), sizes.cumsum()), (len(sizes) - 1, vocab_size)
        )
        matrix.sum_duplicates()  # a logical or
        matrix.eliminate_zeros()
        matrices.append(matrix.astype(np.int32))
    return matrices


def _iter_scores(
    sources: csr_array, targets: csr_array, frequent_ids: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield each source subword's co-occurrence counts, minus those expected under independence.

    They are multiplied by the pair count, so that they are integers and ties are exact.
    """
    pair_count, target_counts = targets.shape[0], targets.sum(0)
    pairs_by_subword = sources.T.tocsr()
    for start in range(0, sources.shape[1], _BLOCK_SIZE):
        block = pairs_by_subword[start : start + _BLOCK_SIZE]
        counts = (block @ targets).toarray().astype(np.int64)
        scores = counts * pair_count - np.outer(block.sum(1), target_counts)
        scores[:, frequent_ids] = 0
        yield from scores


def _rank_positive(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest positive `scores`. The lower index wins a tie."""
    indices = np.flatnonzero(scores > 0)
    return indices[np.argsort(-scores[indices], kind="stable")[:count]]
