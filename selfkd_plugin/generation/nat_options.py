"""The generation options that every non-autoregressive generator implements."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import UserError
from .options import (
    COMMAND_OPTIONS,
    DEFAULT_OPTIONS,
    LENGTH_OPTIONS,
    SCORE_OPTIONS,
    GenerationOptions,
    check_options,
    check_supported,
)

# Positions are independent, so the argmax is what a beam search of any width would return.
NAT_OPTIONS = frozenset({"beam", "nbest", *LENGTH_OPTIONS, *SCORE_OPTIONS, *COMMAND_OPTIONS})


def check_nat_options(options: GenerationOptions) -> None:
    check_supported(options, NAT_OPTIONS, "a non-autoregressive model")
    check_options(options)


@dataclass(frozen=True)
class NATSearchConfig:
    length_penalty: float = 1.0  # the exponent of the length normalizer
    unk_penalty: float = 0.0
    temperature: float = 1.0
    min_length: int = 1
    max_length: tuple[float, float] | None = None  # (a, b) of a * source length + b
    beam_size: int = DEFAULT_OPTIONS["beam"]  # only selects the search of a dag_nat model

    @classmethod
    def from_options(cls, options: GenerationOptions) -> "NATSearchConfig":
        """fairseq's default maximum of 200 tokens does not apply: the model chooses the length."""
        values = {**DEFAULT_OPTIONS, **options}
        has_max_length = "max_len_a" in options or "max_len_b" in options
        return cls(
            0.0 if values["unnormalized"] else values["lenpen"],
            values["unkpen"],
            values["temperature"],
            values["min_len"],
            (values["max_len_a"], values["max_len_b"]) if has_max_length else None,
            values["beam"],
        )

    def clamp_lengths(self, lengths: Tensor, source_lengths: Tensor, max_positions: int) -> Tensor:
        """Apply the length limits to (batch, candidates). All lengths include the EOS."""
        if self.min_length >= max_positions:
            raise UserError(
                f"--min-len must be from 1 to {max_positions - 1} for a model with "
                f"{max_positions} target positions, got {self.min_length}"
            )
        if self.max_length is not None:
            max_len_a, max_len_b = self.max_length
            max_lengths = (max_len_a * source_lengths.double() + max_len_b).long() + 1
            lengths = lengths.minimum(max_lengths[:, None])
        return lengths.clamp_min(self.min_length + 1)

    def compute_log_probs(self, logits: Tensor, unk: int) -> Tensor:
        """(tokens, vocabulary) -> fp32 log-probabilities, with the temperature and the penalty."""
        if self.temperature != 1:
            logits = logits.float() / self.temperature
        log_probs = logits.log_softmax(-1, torch.float32)
        log_probs[:, unk] -= self.unk_penalty
        return log_probs
