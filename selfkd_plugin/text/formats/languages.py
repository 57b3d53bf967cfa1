"""Recognising a language in a column name or a language attribute."""

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

SOURCE_WORDS = frozenset({"source", "src", "original", "input"})
TARGET_WORDS = frozenset({"target", "tgt", "trg", "reference", "ref", "translation", "output"})
TEXT_WORDS = frozenset({"text", "sentence", "segment"})

_GENERIC_WORDS = SOURCE_WORDS | TARGET_WORDS | TEXT_WORDS
_LABEL = re.compile(r"[\w ._()\[\]-]{0,60}[\w)\]]")
_SUBTAG = re.compile(r"[a-z]{2}|[a-z]{4}|\d{3}")


class LanguageTag(NamedTuple):
    language: str  # a code or a name, in lower case
    subtags: tuple[str, ...]  # the script and the region


def split_words(label: str) -> list[str]:
    """Return the lower-case words of a column name; none if `label` is punctuated as a sentence."""
    label = label.strip().lstrip("#").strip()
    return re.findall(r"[^\W_]+", label.casefold()) if _LABEL.fullmatch(label) else []


def parse_language_tag(label: str) -> LanguageTag | None:
    """Parse labels such as `de`, `DE-at`, `deu_Latn`, `text_de` and `German (Austria)`."""
    words = split_words(label)
    language, *subtags = [word for word in words if word not in _GENERIC_WORDS] or [""]
    if not language:
        return None
    if all(map(_SUBTAG.fullmatch, subtags)):
        return LanguageTag(language, tuple(subtags))
    return LanguageTag(language, ()) if re.fullmatch(r"\w+ ?\(.*\)", label.strip()) else None


def matches_language(label: str, language: str) -> bool:
    """Return whether `label` denotes `language`, and has no other script or region than it."""
    actual, expected = parse_language_tag(label), parse_language_tag(language)
    if not actual or not expected:
        return False
    # A region has 2 or 3 characters and a script has 4.
    if any(x != y and len(x) // 4 == len(y) // 4 for x in actual.subtags for y in expected.subtags):
        return False
    return get_language_code(actual.language) == get_language_code(expected.language)


def translate_language_name(label: str, languages: Iterable[str | None]) -> str:
    """Return the code for a language name written in one of `languages`; else `label` itself."""
    for tag in filter(None, map(parse_language_tag, filter(None, languages))):
        if code := _load_localized_names(get_language_code(tag.language)).get(
            label.strip().casefold()
        ):
            return code
    return label


def is_language(label: str) -> bool:
    """Return whether `label` denotes a language that has a two-letter code."""
    tag = parse_language_tag(label)
    code = get_language_code(tag.language) if tag else ""
    return len(code) == 2 and code in _load_language_codes()


def get_language_code(word: str) -> str:
    """Return the shortest code for a language code or an English name; else `word` itself."""
    return _load_language_codes().get(word, word)


@cache
def _load_language_codes() -> dict[str, str]:
    from babel import Locale
    from babel.core import get_global

    names = {code: name for code, name in Locale("en").languages.items() if "_" not in code}
    aliases = {x: code.split("_")[0] for x, code in get_global("language_aliases").items()}
    codes = {name.casefold(): code for code, name in names.items()}
    return (
        codes | {code: code for code in names} | {x: y for x, y in aliases.items() if len(y) == 2}
    )


@cache
def _load_localized_names(language_code: str) -> dict[str, str]:
    from babel import Locale, localedata

    names = Locale(language_code).languages if localedata.exists(language_code) else {}
    return {name.casefold(): code for code, name in names.items()}
