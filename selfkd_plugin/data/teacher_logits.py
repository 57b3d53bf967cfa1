"""The file of a teacher's highest logits for each target token of the training set."""

from pathlib import Path

import numpy as np
import torch

from ..errors import UserError
from ..losses.bert_kd import TopLogits
from .packing import compute_positions

TOP_LOGIT_COUNT = 8
# One record for each target token, EOS included, in the order of the binarised corpus.
RECORD_DTYPE = np.dtype(
    [("token_ids", "<i4", (TOP_LOGIT_COUNT,)), ("logits", "<f2", (TOP_LOGIT_COUNT,))]
)


class TeacherLogitsFile:
    """The memory-mapped records of a corpus whose targets have `target_lengths` tokens."""

    def __init__(self, records: np.ndarray, target_lengths: np.ndarray) -> None:
        self._records, self._lengths = records, target_lengths.astype(np.int64)
        self._offsets = np.cumsum(self._lengths) - self._lengths

    @classmethod
    def create(cls, path: Path, target_lengths: np.ndarray) -> "TeacherLogitsFile":
        shape = (int(target_lengths.sum(dtype=np.int64)),)
        return cls(np.lib.format.open_memmap(path, "w+", RECORD_DTYPE, shape), target_lengths)

    @classmethod
    def open(cls, path: Path, target_lengths: np.ndarray) -> "TeacherLogitsFile":
        try:
            records = np.lib.format.open_memmap(path, "r")
        except (ValueError, EOFError) as error:
            raise UserError(f"{path} is truncated, or is not a NumPy array") from error
        token_count = int(target_lengths.sum(dtype=np.int64))
        if records.dtype != RECORD_DTYPE or records.shape != (token_count,):
            raise UserError(
                f"{path} has {records.size} records, but the training set has {token_count} target "
                "tokens; --bert-kd needs the unchanged output of `selfkd bert-teacher`"
            )
        return cls(records, target_lengths)

    def read(self, sentence_ids: np.ndarray) -> TopLogits:
        """Return the records of the sentences' tokens, in the order of `sentence_ids`."""
        records = self._records[self._get_record_indices(sentence_ids)]
        token_ids, logits = records["token_ids"].astype(np.int64), records["logits"].copy()
        return TopLogits(torch.from_numpy(token_ids), torch.from_numpy(logits))

    def write(self, sentence_ids: np.ndarray, top_logits: TopLogits) -> None:
        indices = self._get_record_indices(sentence_ids)
        for name, values in top_logits._asdict().items():
            self._records[name][indices] = values.numpy()

    def _get_record_indices(self, sentence_ids: np.ndarray) -> np.ndarray:
        lengths = self._lengths[sentence_ids]
        return np.repeat(self._offsets[sentence_ids], lengths) + compute_positions(lengths)
