"""How a Hugging Face model is told its translation direction. No torch."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import UserError
from ..text.formats.languages import get_language_code, is_language, matches_language

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_T5_TASK = re.compile(r"translation_(.+)_to_(.+)")
_SOURCE_TAG = re.compile(r">>(.+)<<|<2([a-z]{2,3}(?:[-_]\w+)?)>")  # Marian's; MADLAD's
_LANGUAGE_TOKEN = re.compile(r"[a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3}")  # mBART's; NLLB's


@dataclass(frozen=True)
class DirectionPrompt:
    """What selects one direction. It is empty for a bilingual model."""

    text_prefix: str = ""  # precedes the source text
    source_tag_id: int | None = None  # precedes the source tokens
    source_code: str | None = None  # the tokeniser's `src_lang`
    target_token_id: int | None = None  # the forced first output token


def build_direction_prompt(
    name: str,
    config: "PreTrainedConfig",
    tokenizer: "PreTrainedTokenizerBase",
    source: str,
    target: str,
) -> DirectionPrompt:
    """Return the prompt of the model `name`. Raise UserError if it lacks the direction."""
    if language_ids := _get_language_token_ids(tokenizer):
        return DirectionPrompt(
            source_code=_select_code(name, language_ids, source, "source"),
            target_token_id=language_ids[_select_code(name, language_ids, target, "target")],
        )
    for side, language in ("source", source), ("target", target):
        # Marian's may also be a group of languages, such as ROMANCE or en+de.
        code = getattr(tokenizer, f"{side}_lang", None)
        if code and is_language(code):
            _select_code(name, [code], language, side)
    matches = ((_SOURCE_TAG.fullmatch(token), id_) for token, id_ in tokenizer.get_vocab().items())
    if tag_ids := {match[1] or match[2]: id_ for match, id_ in matches if match}:
        return DirectionPrompt(source_tag_id=tag_ids[_select_code(name, tag_ids, target, "target")])
    return DirectionPrompt(text_prefix=_get_task_prefix(name, config, source, target))


def _get_language_token_ids(tokenizer: "PreTrainedTokenizerBase") -> Mapping[str, int]:
    """Return the token id of each language code of M2M100, NLLB or mBART; else nothing."""
    if hasattr(tokenizer, "get_lang_id"):
        return {code: tokenizer.get_lang_id(code) for code in tokenizer.lang_code_to_token}
    if not hasattr(tokenizer, "src_lang"):
        return {}
    vocabulary = tokenizer.get_vocab()
    return {token: id_ for token, id_ in vocabulary.items() if _LANGUAGE_TOKEN.fullmatch(token)}


def _get_task_prefix(name: str, config: "PreTrainedConfig", source: str, target: str) -> str:
    """Return T5's prefix for the direction, or "" if `config` lists no translation task."""
    tasks = getattr(config, "task_specific_params", None) or {}
    prefixes = {
        (match[1], match[2]): parameters.get("prefix", "")
        for task, parameters in tasks.items()
        if (match := _T5_TASK.fullmatch(task))
    }
    for (source_code, target_code), prefix in prefixes.items():
        if _has_same_language(source_code, source) and _has_same_language(target_code, target):
            return prefix
    if prefixes:
        raise UserError(
            f"{name} does not translate {source} to {target}; "
            f"its directions are {', '.join(map('-'.join, prefixes))}"
        )
    return ""


def _get_primary_code(code: str) -> str:
    return get_language_code(re.split("[-_]", code.lower())[0])


def _has_same_language(first: str, second: str) -> bool:
    return _get_primary_code(first) == _get_primary_code(second)


def _select_code(name: str, codes: Collection[str], language: str, side: str) -> str:
    """Return the one of `codes` that denotes `language`, such as `deu_Latn` for `de`."""
    if language in codes:
        return language
    candidates = sorted(code for code in codes if _has_same_language(code, language))
    if not candidates:
        raise UserError(
            f"{name} has no {side} language {language}; its codes are {', '.join(sorted(codes))}"
        )
    if len(candidates) > 1:
        script = _get_script(language)
        matching = [code for code in candidates if matches_language(code, language)]
        matching = [code for code in matching if code.endswith(f"_{script}")] or matching
        if len(matching) != 1:
            raise UserError(
                f"--{side} {language} is ambiguous for {name}; use one of {', '.join(candidates)}"
            )
        return matching[0]
    return candidates[0]


def _get_script(language: str) -> str | None:
    """Return the usual script of `language`, such as Hans for `zh` and Hant for `zh-TW`."""
    from babel.core import get_global

    code, likely_locales = _get_primary_code(language), get_global("likely_subtags")
    region = re.split("[-_]", language)[-1].upper()
    locale = likely_locales.get(f"{code}_{region}") or likely_locales.get(code)
    return locale and locale.split("_")[1]
