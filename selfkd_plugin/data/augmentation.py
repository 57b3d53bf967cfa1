"""Augmentation of training batches on the host: duplication for R-Drop, and swapped pairs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.tasks.translation import TranslationTask

from ..errors import UserError
from ..flags import check_non_negative, make_flag_field
from .collation import Sample, add_layouts
from .packing import PackedPair, PackedSequences, add_padding, pack_static_batch, remove_padding


@dataclass
class AugmentationConfig(FairseqDataclass):
    consistency_weight: float = make_flag_field(
        "weight of the symmetric KL divergence between two forward passes (R-Drop)", 0.0
    )
    consistency_warmup_updates: int = make_flag_field("updates before R-Drop begins", 0)
    both_directions_updates: int = make_flag_field(
        "initial updates in which source and target are swapped in half of the pairs", 0
    )


class BatchAugmenter:
    def __init__(
        self, task: TranslationTask, max_positions: tuple[int, int], tag_ids: Sequence[int] = ()
    ) -> None:
        """`max_positions` is the model's maximum source length and maximum target length.

        A pair whose source begins with one of `tag_ids` is never swapped, since the model would
        learn to output the tag.
        """
        self.tag_ids = tag_ids
        self.cfg = cfg = task.cfg
        self.pad, self.max_swapped_length = task.tgt_dict.pad(), min(max_positions)
        check_non_negative(
            cfg, "consistency_weight", "consistency_warmup_updates", "both_directions_updates"
        )
        if cfg.consistency_warmup_updates and not cfg.consistency_weight:
            raise UserError(
                f"--consistency-warmup-updates {cfg.consistency_warmup_updates} "
                "needs --consistency-weight"
            )
        if cfg.both_directions_updates and task.prepends_language_tag:
            raise UserError(
                "the multilingual task takes --directions, not --both-directions-updates"
            )
        if cfg.both_directions_updates and task.src_dict != task.tgt_dict:
            raise UserError("--both-directions-updates needs one dictionary for both languages")
        self.is_enabled = bool(cfg.consistency_weight or cfg.both_directions_updates)
        if self.is_enabled and cfg.load_alignments:
            raise UserError(
                "--load-alignments cannot be combined with --consistency-weight or "
                "--both-directions-updates: it needs unchanged batches"
            )

    def make_pairs(self, sample: Sample, update_num: int, duplicate: bool) -> list[PackedPair]:
        """Return the input of each forward pass: two if `duplicate` is set, otherwise one."""
        # The seed comes from torch, which fairseq reseeds before each update, so a resume is exact.
        seed = int(torch.randint(2**62, ())) if self.is_enabled else 0
        pair = remove_padding(sample, self.pad)
        if update_num < self.cfg.both_directions_updates:
            rng = np.random.default_rng([seed, int(sample["id"][0])])
            pair = self._swap_source_target(pair, rng)
        return [pair] * (2 if duplicate else 1)

    def collate(self, passes: Sequence[PackedPair], varlen: bool) -> Sample:
        """Return `passes` as one static batch if `varlen` is set, otherwise as one padded batch.

        `nsentences` and `ntokens` count the first pass only.
        """
        tokens, lengths = passes[0].target
        counts: Sample = {"nsentences": len(lengths), "ntokens": len(tokens)}
        if varlen:
            return {**counts, "static_batch": pack_static_batch(passes, self.pad)}
        pair = PackedPair(*map(PackedSequences.concatenate, zip(*passes, strict=True)))
        sample = add_padding(pair, self.pad, self.cfg.left_pad_source, self.cfg.left_pad_target)
        return add_layouts({**sample, **counts}, self.pad)

    def _swap_source_target(self, pair: PackedPair, rng: np.random.Generator) -> PackedPair:
        """Swap the sides of each pair with probability 0.5. Swapped pairs move to the end."""
        source, target = pair
        lengths = np.maximum(source.lengths, target.lengths)
        swap_mask = (rng.random(len(lengths)) < 0.5) & (lengths <= self.max_swapped_length)
        swap_mask &= ~np.isin(source.tokens[source.offsets], self.tag_ids)

        def merge_sides(side: PackedSequences, opposite: PackedSequences) -> PackedSequences:
            return PackedSequences.concatenate(
                [side.select_sentences(~swap_mask), opposite.select_sentences(swap_mask)]
            )

        return PackedPair(merge_sides(source, target), merge_sides(target, source))
