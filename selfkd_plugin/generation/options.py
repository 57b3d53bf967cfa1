"""Validation of fairseq's generation options that does not depend on the model's weights."""

import json
from argparse import Namespace
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from fairseq.dataclass.configs import GenerationConfig

from ..errors import UserError, format_flag_name
from ..flags import ConfigGroup
from .option_ranges import RANGES, check_ranges

GenerationOptions = Mapping[str, Any]  # field name in GenerationConfig -> value

DEFAULT_OPTIONS: GenerationOptions = {
    field.name: field.default for field in fields(GenerationConfig)
}

# At most one of these selects the search strategy.
STRATEGIES = "sampling", "diverse_beam_groups", "diversity_rate", "match_source_len", "constraints"
LENGTH_OPTIONS = frozenset({"min_len", "max_len_a", "max_len_b"})
SCORE_OPTIONS = frozenset({"lenpen", "unnormalized", "unkpen", "temperature"})
# Applied by fairseq's commands, so they work with any generator.
COMMAND_OPTIONS = frozenset(
    {"sacrebleu", "no_seed_provided", "retain_dropout", "retain_dropout_modules"}
)
# Applied by an autoregressive generator alone, so they work in --eval-bleu-args too.
SEARCH_OPTIONS = frozenset(
    {"beam", "no_repeat_ngram_size", "sampling_topk", "sampling_topp", "diverse_beam_strength"}
    | {*STRATEGIES, *LENGTH_OPTIONS, *SCORE_OPTIONS} - {"constraints"}
)
AUTOREGRESSIVE_OPTIONS = frozenset(
    {"nbest", "constraints", "prefix_size", "print_alignment", "replace_unk", "score_reference"}
    | {"lm_path", "lm_weight", *SEARCH_OPTIONS, *COMMAND_OPTIONS}
)
# The beam and the maximum length bound a search, and do not apply to a conflicting reference.
_REFERENCE_SCORING_OPTIONS = COMMAND_OPTIONS.union(
    {"score_reference", "print_alignment", "beam", "max_len_a", "max_len_b"}
)

_REQUIRES = {
    "sampling_topk": "sampling",
    "sampling_topp": "sampling",
    "diverse_beam_strength": "diverse_beam_groups",
    "retain_dropout_modules": "retain_dropout",
    "lm_weight": "lm_path",
    "lm_path": "lm_weight",
}
_MUTUALLY_EXCLUSIVE = (
    STRATEGIES,
    ("sampling_topk", "sampling_topp"),
    ("unnormalized", "lenpen"),
    *(("match_source_len", name) for name in (*sorted(LENGTH_OPTIONS), "prefix_size")),
)


def get_options(args: ConfigGroup) -> dict[str, object]:
    """Return the generation options in `args` that differ from fairseq's defaults."""
    values = {name: getattr(args, name, None) for name in DEFAULT_OPTIONS}
    return {
        name: value
        for name, value in values.items()
        if value is not None and value is not False and value != DEFAULT_OPTIONS[name]
    }


def format_option(name: str, value: object) -> str:
    return format_flag_name(name) if value is True else f"{format_flag_name(name)} {value}"


def check_supported(options: GenerationOptions, supported: Collection[str], subject: str) -> None:
    """Raise UserError for the first of `options` that `subject` does not implement."""
    for name, value in options.items():
        if name not in supported:
            raise UserError(f"{subject} does not support {format_option(name, value)}")


def check_options(options: GenerationOptions) -> None:
    """Check each option's range, and the options against each other."""
    check_ranges(**{name: value for name, value in options.items() if name in RANGES})
    for name, required in _REQUIRES.items():
        if name in options and required not in options:
            raise UserError(
                f"{format_option(name, options[name])} requires {format_flag_name(required)}"
            )
    for group in _MUTUALLY_EXCLUSIVE:
        conflicting = [format_option(name, options[name]) for name in group if name in options]
        if len(conflicting) > 1:
            raise UserError(f"{conflicting[0]} cannot be combined with {conflicting[1]}")
    values = {**DEFAULT_OPTIONS, **options}
    if values["max_len_a"] == 0 and values["min_len"] > values["max_len_b"]:
        raise UserError(
            f"--min-len must be from 0 to --max-len-b ({values['max_len_b']}), "
            f"got {values['min_len']}"
        )
    if values["beam"] % (groups := options.get("diverse_beam_groups", 1)):
        raise UserError(
            f"--diverse-beam-groups must be a divisor of --beam ({values['beam']}), got {groups}"
        )
    if "score_reference" in options:
        check_supported(options, _REFERENCE_SCORING_OPTIONS, "--score-reference")
        if values["print_alignment"] == "soft":
            raise UserError("--score-reference does not support --print-alignment soft")


def check_eval_bleu_args(text: str) -> None:
    """Check the JSON object of --eval-bleu-args, in which fairseq ignores unknown keys."""
    try:
        values = json.loads(text)
    except ValueError:
        values = None
    if not isinstance(values, dict):
        raise UserError(f"--eval-bleu-args must be a JSON object, got {text!r}")
    for name, value in values.items():
        if name not in DEFAULT_OPTIONS:
            raise UserError(
                f"--eval-bleu-args has the unknown key {name!r}; "
                f"expected one of {', '.join(sorted(SEARCH_OPTIONS))}"
            )
        is_mistyped = (
            isinstance(value, bool) != isinstance(DEFAULT_OPTIONS[name], bool) or value is None
        )
        if name in SEARCH_OPTIONS and is_mistyped:
            raise UserError(
                f"--eval-bleu-args: {name} must have the type of its default, "
                f"{json.dumps(DEFAULT_OPTIONS[name])}, got {json.dumps(value)}"
            )
    options = get_options(Namespace(**values))
    check_supported(options, SEARCH_OPTIONS, "--eval-bleu-args")
    try:
        check_options(options)
    except UserError as error:
        raise UserError(f"--eval-bleu-args: {error}") from None
