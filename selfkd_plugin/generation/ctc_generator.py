"""Decoding of `ctc_nat`: the argmax alignment, and prefix beam search for further candidates."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..models.ctc_nat import CTCNAT
from ..models.decoder import DecoderOutput
from ..modules.layout import PackedLayout
from ..ops.topk import topk_rows
from .lattice_generator import Candidate, LatticeGenerator
from .nat_generator import build_nat_generator

MAX_SYMBOLS_PER_POSITION = 8  # in prefix beam search

Prefix = tuple[int, ...]


@dataclass
class CTCGenerator(LatticeGenerator):
    """EOS counts as a blank wherever the model emits it, and is appended to the output."""

    def search_lattice(
        self, model: CTCNAT, output: DecoderOutput, layout: PackedLayout, max_lengths: list[int]
    ) -> list[list[Candidate]]:
        blank, eos = self.dictionary.bos(), self.eos
        num_symbols = min(self.num_candidates, MAX_SYMBOLS_PER_POSITION, len(self.dictionary) - 1)
        chunks = [
            topk_rows(chunk, num_symbols) for chunk in self.iter_log_probs(model, output.features)
        ]
        values, indices = (torch.cat(parts).cpu() for parts in zip(*chunks, strict=True))
        indices.masked_fill_(indices == eos, blank)
        results, sizes = [], layout.lengths.tolist()
        for symbols, log_probs in zip(indices.split(sizes), values.split(sizes), strict=True):
            best = collapse_alignment(symbols[:, 0].tolist(), log_probs[:, 0].tolist(), blank, eos)
            results.append([best])
            if self.num_candidates > 1:
                prefixes = search_prefixes(
                    symbols.tolist(), log_probs.double().exp().tolist(), blank, self.num_candidates
                )
                # The teacher replaces the log-probabilities.
                others = (Candidate([*p, eos], [0.0] * (len(p) + 1)) for p in prefixes)
                results[-1] += [other for other in others if other.tokens != best.tokens]
        return results


def collapse_alignment(
    symbols: Sequence[int], log_probs: Sequence[float], blank: int, eos: int
) -> Candidate:
    """Merge equal neighbours, drop blanks and append `eos`.

    A token gets the log-probability of all positions since the previous token, so that the
    candidate's sum is the alignment's.
    """
    tokens, token_log_probs, previous = [], [0.0], blank
    for symbol, log_prob in zip(symbols, log_probs, strict=True):
        token_log_probs[-1] += log_prob
        if symbol not in (blank, previous):
            tokens.append(symbol)
            token_log_probs.append(0.0)
        previous = symbol
    return Candidate([*tokens, eos], token_log_probs)


def search_prefixes(
    symbols: Sequence[Sequence[int]],
    probabilities: Sequence[Sequence[float]],
    blank: int,
    beam_size: int,
) -> list[Prefix]:
    """Return up to `beam_size` outputs, by descending probability summed over their alignments.

    `symbols[t]` are the symbols that position t may emit, with `probabilities[t]`.
    """
    # For each prefix, the probability of its alignments that end in a blank, and in a token.
    beam: dict[Prefix, tuple[float, float]] = {(): (1.0, 0.0)}
    for position_symbols, position_probabilities in zip(symbols, probabilities, strict=True):
        extended: dict[Prefix, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for prefix, (after_blank, after_token) in beam.items():
            for symbol, probability in zip(position_symbols, position_probabilities, strict=True):
                if symbol == blank:
                    extended[prefix][0] += (after_blank + after_token) * probability
                elif prefix and symbol == prefix[-1]:
                    extended[prefix][1] += after_token * probability
                    extended[(*prefix, symbol)][1] += after_blank * probability
                else:
                    extended[(*prefix, symbol)][1] += (after_blank + after_token) * probability
        best = heapq.nlargest(beam_size, extended.items(), key=lambda item: sum(item[1]))
        scale = max(sum(best[0][1]), math.ulp(0)) if best else 1  # rescaling avoids underflow
        beam = {prefix: (p[0] / scale, p[1] / scale) for prefix, p in best if sum(p) > 0}
    return list(beam)


build_nat_generator.register(CTCNAT, CTCGenerator.from_options)
