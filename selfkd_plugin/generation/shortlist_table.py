"""A shortlist as token ids, and the selection of each sentence's target vocabulary."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from fairseq.data import Dictionary
from torch import Tensor

from ..errors import UserError
from ..text.shortlist import Shortlist

COLUMN_MULTIPLE = 32  # so that `select_top_candidates` can form groups
PADDING_ID = -1


class ShortlistTable:
    def __init__(
        self, path: Path, languages: Sequence[str], source: Dictionary, target: Dictionary
    ) -> None:
        """Read the shortlist `path`, for a model of `languages` with these two dictionaries."""
        shortlist = Shortlist.read(path)
        if [shortlist.source, shortlist.target] != list(languages):
            raise UserError(
                f"--shortlist {path} is for {shortlist.source}-{shortlist.target}, but the model "
                f"translates {'-'.join(languages)}"
            )

        def get_ids(symbols: Sequence[str], dictionary: Dictionary) -> list[int]:
            try:
                return [dictionary.indices[symbol] for symbol in symbols]
            except KeyError as error:
                raise UserError(
                    f"--shortlist {path} has the subword {error}, which the model's dictionary "
                    "lacks; run `selfkd shortlist` on the model's data directory"
                ) from None

        # The special tokens come first, so that each is in the column of its own id.
        common_ids = dict.fromkeys([*range(target.nspecial), *get_ids(shortlist.frequent, target)])
        self.common_ids = torch.tensor(list(common_ids))
        # Each row starts with the source subword itself, so that a name or a number can be copied.
        rows = [[target.index(symbol)] for symbol in source.symbols]
        keys = get_ids(list(shortlist.candidates), source)
        for index, symbols in zip(keys, shortlist.candidates.values(), strict=True):
            rows[index] += get_ids(symbols, target)
        width = max(map(len, rows))
        ids = torch.from_numpy(np.array([row + [PADDING_ID] * (width - len(row)) for row in rows]))
        self.candidate_ids = ids.masked_fill_(torch.isin(ids, self.common_ids), PADDING_ID)

    def select_token_ids(self, src_tokens: Tensor) -> Tensor:
        """Return each sentence's distinct ids beyond `common_ids`, padded: (batch, columns)."""
        ids = self.candidate_ids[src_tokens.cpu()].flatten(1).sort().values
        ids[:, 1:].masked_fill_(ids.diff() == 0, PADDING_ID)
        width = int((ids != PADDING_ID).sum(1).max())
        ids = ids.sort(descending=True).values[:, :width]
        padding = -(len(self.common_ids) + width) % COLUMN_MULTIPLE
        return F.pad(ids, (0, padding), value=PADDING_ID).to(src_tokens.device)
