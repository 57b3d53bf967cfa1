"""Beam search with the plugin's KV cache. Its hypotheses equal those of SequenceGenerator."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from fairseq.models import BaseFairseqModel
from fairseq.search import BeamSearch
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor

from ..data.collation import Sample
from ..errors import UserError
from ..models.transformer import SelfKDTransformer
from ..ops.fused_linear_loss import get_chunk_size
from ..ops.topk import select_top_candidates
from .hypothesis import Generator, Hypotheses, build_hypothesis
from .output_layers import OutputLayer, ShortlistOutputLayer
from .sequence_generator import CheckedSequenceGenerator
from .shortlist_table import ShortlistTable

SHORTLIST_SEARCH_MESSAGE = (
    "--shortlist requires the plain beam search of an autoregressive selfkd_* architecture: no "
    "sampling, diverse search, prefix, constraints, alignments, n-gram blocking, language model "
    "or --score-reference"
)


@dataclass(frozen=True)
class BeamSearchConfig:
    beam_size: int
    pad: int
    eos: int
    unk: int
    length_penalty: float = 1.0  # a final score is divided by length ** length_penalty
    min_length: int = 1
    unk_penalty: float = 0.0
    temperature: float = 1.0


class BeamGenerator:
    """Runs `beam_search` with the settings of `fallback`, which handles other requests."""

    shortlist: ShortlistTable | None = None

    def __init__(self, fallback: SequenceGenerator) -> None:
        self.fallback = fallback
        self.eos = fallback.eos
        self.symbols_to_strip_from_output = fallback.symbols_to_strip_from_output
        self.search = BeamSearchConfig(
            fallback.beam_size,
            fallback.pad,
            fallback.eos,
            fallback.unk,
            length_penalty=fallback.len_penalty if fallback.normalize_scores else 0.0,
            min_length=fallback.min_len,
            unk_penalty=fallback.unk_penalty,
            temperature=fallback.temperature,
        )

    @torch.no_grad()
    def generate(
        self, models: Sequence[BaseFairseqModel], sample: Sample, **kwargs: object
    ) -> Hypotheses:
        fallback = self.fallback
        if any(value is not None for value in kwargs.values()):  # a prefix, or constraints
            if self.shortlist:
                raise UserError(SHORTLIST_SEARCH_MESSAGE)
            return fallback.generate(models, sample, **kwargs)
        net_input = sample["net_input"]
        # Each sentence's limit uses its unpadded length, so it does not depend on the batch.
        max_lengths = fallback.max_len_a * net_input["src_lengths"].double() + fallback.max_len_b
        max_lengths = max_lengths.long().clamp(fallback.min_len, fallback.max_len - 1)
        return beam_search(
            fallback.model.models, net_input["src_tokens"], max_lengths, self.search, self.shortlist
        )


def maybe_use_fast_beam_search(generator: SequenceGenerator) -> Generator:
    """Return a BeamGenerator if it implements the options and models of `generator`."""
    is_supported = (
        type(generator) is CheckedSequenceGenerator
        and not generator.needs_attention
        and type(generator.search) is BeamSearch
        and generator.repeat_ngram_blocker is None
        and generator.lm_model is None
        and getattr(generator, "token_indices_to_suppress", None) is None
        and 2 * generator.beam_size <= generator.vocab_size
        and all(isinstance(model, SelfKDTransformer) for model in generator.model.models)
    )
    return BeamGenerator(generator) if is_supported else generator


def beam_search(
    models: Sequence[SelfKDTransformer],
    src_tokens: Tensor,
    max_lengths: Tensor,
    config: BeamSearchConfig,
    shortlist: ShortlistTable | None = None,
) -> Hypotheses:
    """Decode `src_tokens`, (batch, length). `max_lengths`, (batch,), does not count the EOS."""
    beam, eos, batch_size, device = config.beam_size, config.eos, len(src_tokens), src_tokens.device
    caches = [
        model.decoder.init_cache(model.encoder.encode(src_tokens)[0], beam) for model in models
    ]
    output_layers = [
        ShortlistOutputLayer(model.decoder, shortlist, src_tokens)
        if shortlist
        else OutputLayer(model.decoder)
        for model in models
    ]
    # The score, tokens and positional scores of each sentence's finished hypotheses.
    finished: list[list[tuple[float, Tensor, Tensor]]] = [[] for _ in range(batch_size)]
    max_steps = max_lengths.tolist()
    active_ids = list(range(batch_size))  # the unfinished sentences
    # Both are (len(active_ids), beam, step + 1).
    tokens = src_tokens.new_full((batch_size, beam, 1), eos)
    cumulative_scores = torch.zeros(batch_size, beam, 1, device=device)
    cumulative_scores[:, 1:] = -math.inf  # all beams start identical, so only one is expanded

    for step in range(max(max_steps) + 1):
        last_tokens = tokens[:, :, -1].flatten()
        features = [
            model.decoder.decode_step(last_tokens, kv_cache)[0].unflatten(0, (-1, beam))
            for model, kv_cache in zip(models, caches, strict=True)
        ]
        scores, beam_indices, columns = _select_candidates(
            output_layers,
            features,
            cumulative_scores[:, :, -1],
            step < config.min_length,
            [step >= max_steps[i] for i in active_ids],
            config,
        )
        next_tokens = output_layers[0].get_token_ids(columns)
        tokens = _extend_beams(tokens, beam_indices, next_tokens)
        cumulative_scores = _extend_beams(cumulative_scores, beam_indices, scores)
        eos_mask = next_tokens == eos

        rows, ranks = (eos_mask & scores.isfinite())[:, :beam].nonzero(as_tuple=True)
        if len(rows):
            candidates = zip(
                (scores[rows, ranks] / (step + 1) ** config.length_penalty).tolist(),
                tokens[rows, ranks, 1:],
                cumulative_scores[rows, ranks].diff(),
                strict=True,
            )
            for row, candidate in zip(rows.tolist(), candidates, strict=True):
                if len(finished[active_ids[row]]) < beam:
                    finished[active_ids[row]].append(candidate)

        continuing_ranks = eos_mask.byte().argsort(dim=1, stable=True)[:, :beam, None]
        tokens = tokens.take_along_dim(continuing_ranks, 1)
        cumulative_scores = cumulative_scores.take_along_dim(continuing_ranks, 1)
        for kv_cache in caches:
            kv_cache.reorder_beams(beam_indices.gather(1, continuing_ranks[..., 0]))
        is_active = [len(finished[i]) < beam and step < max_steps[i] for i in active_ids]
        if not any(is_active):
            break
        if not all(is_active):
            order = _get_compaction_order(is_active)
            active_ids, active_rows = (
                [active_ids[row] for row in order],
                torch.tensor(order, device=device),
            )
            tokens, cumulative_scores = tokens[active_rows], cumulative_scores[active_rows]
            for kv_cache in caches:
                kv_cache.select_sentences(active_rows)
            for layer in output_layers:
                layer.select_sentences(active_rows)

    ranked = (sorted(sentence, key=lambda candidate: -candidate[0]) for sentence in finished)
    return [[build_hypothesis(*candidate) for candidate in sentence] for sentence in ranked]


def _select_candidates(
    output_layers: Sequence[OutputLayer],
    features: Sequence[Tensor],
    beam_scores: Tensor,
    forbids_eos: bool,
    forces_eos: list[bool],
    config: BeamSearchConfig,
) -> Iterator[Tensor]:
    """Return the result of `select_top_candidates` for each model's (batch, beam, dim) features.

    It takes a chunk of sentences at a time, so that the logits stay in a CPU's cache.
    """
    beam, eos, chunks = config.beam_size, config.eos, []
    chunk_size = max(1, get_chunk_size(output_layers[0].decoder.output_projection.weight) // beam)
    for start in range(0, len(beam_scores), chunk_size):
        sentences = slice(start, start + chunk_size)
        model_log_probs = [
            _normalize_logits(layer.compute_logits(x, sentences), config.temperature)
            for layer, x in zip(output_layers, features, strict=True)
        ]
        log_probs = _average_distributions(model_log_probs)
        log_probs[:, :, config.pad] = -math.inf
        log_probs[:, :, config.unk] -= config.unk_penalty
        if forbids_eos:
            log_probs[:, :, eos] = -math.inf
        if rows := [row for row, is_forced in enumerate(forces_eos[sentences]) if is_forced]:
            log_probs[rows, :, :eos] = -math.inf
            log_probs[rows, :, eos + 1 :] = -math.inf
        # Of 2 * beam candidates at most `beam` end with EOS, so at least `beam` can continue.
        chunks.append(select_top_candidates(log_probs, beam_scores[sentences], 2 * beam))
    return iter(chunks[0]) if len(chunks) == 1 else map(torch.cat, zip(*chunks, strict=True))


def _normalize_logits(logits: Tensor, temperature: float) -> Tensor:
    """Overwrite `logits` with their log-probabilities."""
    if temperature != 1:
        logits /= temperature
    return torch.log_softmax(logits, -1, out=logits)


def _average_distributions(log_probs: list[Tensor]) -> Tensor:
    """Return the log of the mean probability over the models of an ensemble."""
    if len(log_probs) == 1:
        return log_probs[0]
    return torch.stack(log_probs).logsumexp(0) - math.log(len(log_probs))


def _extend_beams(prefixes: Tensor, beam_indices: Tensor, values: Tensor) -> Tensor:
    """(batch, beam, length), (batch, k), (batch, k) -> (batch, k, length + 1)"""
    return torch.cat([prefixes.take_along_dim(beam_indices[..., None], 1), values[..., None]], -1)


def _get_compaction_order(is_active: list[bool]) -> list[int]:
    """Return the active rows. To minimise copies, trailing rows replace the inactive ones."""
    num_active = sum(is_active)
    trailing_rows = (row for row in range(num_active, len(is_active)) if is_active[row])
    return [row if is_active[row] else next(trailing_rows) for row in range(num_active)]
