"""The filter that drops training pairs by length, length ratio and held-out overlap."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class PairFilter:
    """The criteria for dropping a pair. Lengths are in subword tokens, excluding EOS."""

    max_length: int
    max_ratio: float | None
    held_out: Set[tuple[str, str]] | None
    """The valid and test pairs. None under --keep-overlap."""

    def get_drop_masks(
        self, pairs: Sequence[tuple[str, str]], lengths: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return a boolean mask over `pairs` for each reason. Only a pair's first reason is set.

        `lengths` has shape (2, len(pairs)).
        """
        shorter, longer = lengths.min(axis=0), lengths.max(axis=0)
        drop_masks = {"empty": shorter == 0, "too_long": longer > self.max_length}
        if self.max_ratio is not None:
            drop_masks["ratio"] = longer > self.max_ratio * shorter
        if self.held_out is not None:
            drop_masks["overlap"] = np.array([pair in self.held_out for pair in pairs])
        keep_mask = np.ones(len(pairs), dtype=bool)
        for mask in drop_masks.values():
            mask &= keep_mask
            keep_mask &= ~mask
        return drop_masks

    def format_drop_counts(self, counts: dict[str, int]) -> str:
        """Format the number of dropped pairs for each reason in `counts`."""
        reasons = {
            "duplicate": "duplicates",
            "copy": "untranslated copies",
            "length_ratio": "with an extreme length ratio",
            "held_out": "for --valid-size",
            "unsampled": "outside the sample of --weight",
            "empty": "with an empty side",
            "too_long": f"over --max-length {self.max_length}",
            "ratio": f"over --max-ratio {self.max_ratio}",
            "overlap": "that are also in valid or test (--keep-overlap keeps them)",
        }
        return ", ".join(f"{counts[key]} {text}" for key, text in reasons.items() if key in counts)
