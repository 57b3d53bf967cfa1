"""Checks of the generation options against the loaded models."""

from collections.abc import Sequence

from fairseq.data import Dictionary
from fairseq.models import BaseFairseqModel, FairseqLanguageModel
from fairseq.models.nat import FairseqNATModel

from ..errors import UserError, format_flag_name
from ..models.nat import NonAutoregressiveModel
from .options import (
    AUTOREGRESSIVE_OPTIONS,
    DEFAULT_OPTIONS,
    GenerationOptions,
    check_options,
    check_supported,
)


def check_models(models: Sequence[BaseFairseqModel], options: GenerationOptions) -> None:
    """Check the ensemble and --retain-dropout-modules, for any model family."""
    if len(models) > 1 and any(isinstance(model, NonAutoregressiveModel) for model in models):
        raise UserError(
            f"--path names {len(models)} models; a non-autoregressive one cannot be in an ensemble"
        )
    if (names := options.get("retain_dropout_modules")) is not None:
        modules = (module for model in models for module in model.modules())
        module_names = sorted(
            filter(None, {getattr(module, "module_name", None) for module in modules})
        )
        if not names or not set(names) <= set(module_names):
            raise UserError(
                f"--retain-dropout-modules must list some of {', '.join(module_names)}, got {names}"
            )


def check_autoregressive_options(
    options: GenerationOptions, models: Sequence[BaseFairseqModel], vocab_size: int
) -> None:
    """Raise UserError for an option that `models` cannot implement."""
    for model in models:
        if isinstance(model, FairseqNATModel):
            raise UserError(f"a {type(model).__name__} requires --task translation_lev")
    check_supported(options, AUTOREGRESSIVE_OPTIONS, "an autoregressive model")
    check_options(options)
    # These two strategies take 2 * beam candidates from a single distribution.
    candidates_per_beam = 2 if {"diversity_rate", "constraints"} & options.keys() else 1
    max_positions = min(model.max_decoder_positions() for model in models)
    limits = {
        "beam": ((vocab_size - 1) // candidates_per_beam, f"a vocabulary of {vocab_size}"),
        "nbest": (beam := options.get("beam", DEFAULT_OPTIONS["beam"]), f"--beam {beam}"),
        "sampling_topk": (vocab_size, f"a vocabulary of {vocab_size}"),
        "min_len": (max_positions - 1, f"a model with {max_positions} target positions"),
    }
    for name, (maximum, reason) in limits.items():
        if options.get(name, 0) > maximum:
            raise UserError(
                f"{format_flag_name(name)} must be from 1 to {maximum} "
                f"for {reason}, got {options[name]}"
            )


def check_language_model(language_model: object, path: str, dictionary: Dictionary) -> None:
    """Raise UserError unless the model of --lm-path predicts the tokens of `dictionary`."""
    if not isinstance(language_model, FairseqLanguageModel):
        raise UserError(f"--lm-path {path} is not a language model")
    if language_model.decoder.dictionary.symbols != dictionary.symbols:
        raise UserError(f"--lm-path {path}: dict.txt differs from the task's target dictionary")
