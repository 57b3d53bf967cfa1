"""Non-autoregressive generation, with the teacher's rescoring of several candidate lengths."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from typing import ClassVar

import torch
from fairseq.data import Dictionary
from fairseq.models import BaseFairseqModel
from torch import Tensor

from ..data.collation import Sample
from ..errors import UserError
from ..models.nat import NonAutoregressiveModel
from ..models.teacher import Teacher
from ..modules.layout import PackedLayout
from ..ops.fused_linear_loss import get_chunk_size
from ..ops.topk import topk_rows
from .hypothesis import Generator, Hypotheses, build_hypothesis
from .nat_options import NAT_OPTIONS, NATSearchConfig
from .options import GenerationOptions, check_supported

TeacherGetter = Callable[[BaseFairseqModel], Teacher]  # student -> teacher on the student's device


@singledispatch
def build_nat_generator(
    model: NonAutoregressiveModel,
    dictionary: Dictionary,
    options: GenerationOptions,
    num_candidates: int = 1,
    get_teacher: TeacherGetter | None = None,
    collapse_repeats: bool = False,
) -> Generator:
    """Return the generator of `model`. Every task calls this for a non-autoregressive model.

    A model class with another decoding algorithm calls `build_nat_generator.register`.
    """
    return NATGenerator.from_options(
        model, dictionary, options, num_candidates, get_teacher, collapse_repeats
    )


@dataclass
class NATGenerator:
    """Takes the argmax at each position, for each of `num_candidates` predicted lengths."""

    dictionary: Dictionary
    num_candidates: int = 1
    get_teacher: TeacherGetter | None = None  # required if num_candidates > 1
    collapse_repeats: bool = False
    search: NATSearchConfig = field(default_factory=NATSearchConfig)
    supported_options: ClassVar[frozenset[str]] = NAT_OPTIONS

    @classmethod
    def from_options(
        cls,
        model: BaseFairseqModel,
        dictionary: Dictionary,
        options: GenerationOptions,
        num_candidates: int = 1,
        get_teacher: TeacherGetter | None = None,
        collapse_repeats: bool = False,
    ) -> "NATGenerator":
        """Check `options` and build the generator. The signature is `build_nat_generator`'s."""
        check_supported(options, cls.supported_options, f"a {type(model).__name__} model")
        if options.get("nbest", 1) > num_candidates:
            raise UserError(
                f"--nbest must be from 1 to --nat-candidates ({num_candidates}) for a "
                f"non-autoregressive model, got {options['nbest']}"
            )
        search = NATSearchConfig.from_options(options)
        return cls(dictionary, num_candidates, get_teacher, collapse_repeats, search)

    @property
    def eos(self) -> int:
        return self.dictionary.eos()

    @torch.no_grad()
    def generate(
        self, models: Sequence[BaseFairseqModel], sample: Sample, **kwargs: object
    ) -> Hypotheses:
        """Decode `sample`, without reading its target."""
        if len(models) > 1 or any(value is not None for value in kwargs.values()):
            raise UserError(
                "non-autoregressive decoding takes one model, and no prefix or constraints"
            )
        (model,), src_tokens = models, sample["net_input"]["src_tokens"]
        tokens, log_probs, layout = self.generate_candidates(model, src_tokens)
        num_candidates = layout.batch_size // len(src_tokens)
        if self.collapse_repeats or model.collapses_repeats:
            tokens, log_probs, layout = _collapse_repeats(tokens, log_probs, layout)
        normalizer = layout.lengths.float()
        if num_candidates > 1:
            assert self.get_teacher is not None
            log_probs = _score_with_teacher(self.get_teacher(model), src_tokens, tokens, layout)
            normalizer = self.compute_rescoring_normalizer(normalizer)
        scores = layout.sum_per_sentence(log_probs) / normalizer**self.search.length_penalty

        sizes = layout.lengths.tolist()
        hypotheses = list(
            map(build_hypothesis, scores.tolist(), tokens.split(sizes), log_probs.split(sizes))
        )
        order = scores.view(-1, num_candidates).argsort(dim=1, descending=True, stable=True)
        return [
            [hypotheses[row * num_candidates + index] for index in candidate_indices]
            for row, candidate_indices in enumerate(order.tolist())
        ]

    def compute_rescoring_normalizer(self, lengths: Tensor) -> Tensor:
        """Return the divisor of the teacher's log-probability: GNMT's length penalty."""
        return ((5 + lengths) / 6) ** 0.6

    def generate_candidates(
        self, model: BaseFairseqModel, src_tokens: Tensor
    ) -> tuple[Tensor, Tensor, PackedLayout]:
        """Return packed tokens, their log-probabilities and their layout.

        Each source has equally many consecutive candidates, each of which ends with EOS.
        """
        source = model.encode(src_tokens)
        lengths = self.search.clamp_lengths(  # (batch, num_candidates)
            model.predict_candidate_lengths(source, self.num_candidates),
            source.encoder_output.layout.lengths,
            model.decoder.max_positions(),
        )
        layout = PackedLayout.from_lengths(lengths.flatten())
        features = model.decoder.decode(source.with_num_repeats(lengths.size(1)), layout).features
        return *self.select_tokens(model, features, layout), layout

    def iter_log_probs(self, model: BaseFairseqModel, features: Tensor) -> Iterator[Tensor]:
        """Yield (positions, vocabulary) in chunks, with -inf for the padding token."""
        for chunk in features.split(_get_logits_chunk_size(model)):
            logits = model.decoder.output_layer(chunk)
            log_probs = self.search.compute_log_probs(logits, self.dictionary.unk())
            log_probs[:, self.dictionary.pad()] = -torch.inf
            yield log_probs

    def select_tokens(
        self, model: BaseFairseqModel, features: Tensor, layout: PackedLayout
    ) -> tuple[Tensor, Tensor]:
        """Return the argmax tokens and their log-probabilities, each of shape (num_tokens,).

        EOS is forced at the last position of each sentence, and excluded elsewhere.
        """
        is_last = layout.positions == layout.lengths[layout.token_indices // layout.seq_len] - 1
        tokens, log_probs = [], []
        for scores, eos_mask in zip(
            self.iter_log_probs(model, features),
            is_last.split(_get_logits_chunk_size(model)),
            strict=True,
        ):
            eos_scores = scores[:, self.eos].clone()
            scores[:, [self.dictionary.bos(), self.eos]] = -torch.inf
            maxima, indices = topk_rows(scores, 1)
            tokens.append(indices[:, 0].masked_fill(eos_mask, self.eos))
            log_probs.append(torch.where(eos_mask, eos_scores, maxima[:, 0]))
        return torch.cat(tokens), torch.cat(log_probs)


def _get_logits_chunk_size(model: BaseFairseqModel) -> int:
    return get_chunk_size(model.decoder.output_projection.weight)


def _score_with_teacher(
    teacher: Teacher, src_tokens: Tensor, tokens: Tensor, layout: PackedLayout
) -> Tensor:
    """Return the teacher's log-probability of `tokens`, with all candidates in one batch."""
    encoder_output = teacher.encoder.encode(src_tokens)[0]
    encoder_output = encoder_output._replace(num_repeats=layout.batch_size // len(src_tokens))
    logits = teacher.decoder.forward_teacher_forced(tokens, layout, encoder_output)
    return logits.gather_log_probs(tokens)


def _collapse_repeats(
    tokens: Tensor, log_probs: Tensor, layout: PackedLayout
) -> tuple[Tensor, Tensor, PackedLayout]:
    """Remove each token that equals its predecessor."""
    keep_mask = (tokens != tokens.roll(1)) | (layout.positions == 0)
    lengths = layout.sum_per_sentence(keep_mask)
    return tokens[keep_mask], log_probs[keep_mask], PackedLayout.from_lengths(lengths)
