"""--replace-unk on token ids.

fairseq replaces tokens in the output string. That needs a raw dataset, misaligns after
--post-process, and fails on the alignments that its own generator returns.
"""

from collections.abc import Sequence

import torch
from fairseq.data import Dictionary, FairseqDataset
from torch import Tensor

from ..errors import UserError
from ..text.reading import read_lines
from .hypothesis import Hypothesis, get_attention

_NO_FILE_VALUES = ("", "@@ ")  # the second is the value of the flag without an argument


class UnknownTokenReplacer:
    """Replaces each <unk> in a hypothesis with the source token that has the most attention."""

    def __init__(
        self, path: str, source_dictionary: Dictionary, target_dictionary: Dictionary
    ) -> None:
        self.source_dictionary, self.target_dictionary = source_dictionary, target_dictionary
        self.translations = {} if path in _NO_FILE_VALUES else _read_alignment_dictionary(path)

    def replace_tokens(self, hypothesis: Hypothesis, source: Tensor, num_tags: int) -> None:
        """Edit `hypothesis` in place. `source` is its padded source, with `num_tags` language tags.

        A replacement outside the target dictionary is appended to that dictionary.
        """
        dictionary = self.source_dictionary
        is_text = (source != dictionary.pad()) & (source != dictionary.eos())
        source_indices = is_text.nonzero()[num_tags:, 0]
        if len(source_indices) == 0:
            return
        attention = get_attention(hypothesis, "--replace-unk")[source_indices]
        aligned_ids = source[source_indices[attention.argmax(0)]].tolist()
        token_ids = hypothesis["tokens"]
        for position in (token_ids == self.target_dictionary.unk()).nonzero()[:, 0].tolist():
            token = dictionary[aligned_ids[position]]
            token = self.translations.get(token, token)
            token_ids[position] = self.target_dictionary.add_symbol(token, n=0)


def restore_unknown_tokens(
    rows: Tensor, ids: Sequence[int], dataset: FairseqDataset, dictionary: Dictionary
) -> None:
    """If `dataset` is raw text, give the <unk>s in `rows` new ids for their original tokens."""
    if hasattr(dataset, "get_original_text"):
        for row, sentence_id in zip(rows, ids, strict=True):
            token_ids = dictionary.encode_line(dataset.get_original_text(sentence_id))
            row[row != dictionary.pad()] = token_ids.to(row)


def mask_appended_ids(token_ids: Tensor, vocab_size: int, unk: int) -> Tensor:
    """Map to `unk` the ids that were appended to a dictionary after the model was built."""
    return torch.where(token_ids < vocab_size, token_ids, unk)


def _read_alignment_dictionary(path: str) -> dict[str, str]:
    try:
        rows = [line.split() for line in read_lines(path)]
    except (OSError, UserError) as error:
        raise UserError(f"--replace-unk {path}: {error}") from None
    for line_number, row in enumerate(rows, 1):
        if len(row) == 1:
            raise UserError(
                f"--replace-unk {path}, line {line_number}: expected a source and a target token"
            )
    return {row[0]: row[1] for row in rows if row}
