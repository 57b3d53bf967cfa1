"""Splitting a line into sentences, and joining the sentences' translations."""

from collections.abc import Iterable
from itertools import accumulate

import regex

_INVISIBLE = regex.compile(r"[\s\p{Cf}\p{Default_Ignorable_Code_Point}\u2800]*")
_ALPHANUMERIC = regex.compile(r"[\p{L}\p{N}]")
# sentencex finds no boundary inside quotes or brackets, nor always before a lower-case word.
_OPENING_MARK = regex.compile(r"""\p{Ps}|(?<!\S)["'\p{Pi}\p{Pf}]""")
_UNCAPITALIZED_START = regex.compile(r"(?<=\p{Sentence_Terminal} )[\p{Ll}\p{Nd}]")

# Scripts that put no space between sentences. Thai and Lao put none between words, but one there.
_UNSPACED = r"\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Yi}\uff01-\uff60"
_UNSPACED_CHARACTER = regex.compile(f"[{_UNSPACED}]")
_INNER_SPACE = regex.compile(f"(?<=[{_UNSPACED}]) (?=[{_UNSPACED}])")
_OTHER_WORD = regex.compile(rf"[^\s{_UNSPACED}]+")


def is_blank(line: str) -> bool:
    """Return whether `line` has only whitespace and invisible characters, such as U+200B."""
    return _INVISIBLE.fullmatch(line) is not None


def split_into_sentences(line: str, language: str, aggressive: bool = False) -> list[str]:
    """Return the sentences of `line`. Only the whitespace between them is dropped.

    `language` is a code such as "de" or "de_DE"; an unknown one gets the rules of English. With
    `aggressive`, a sentence may also end inside quotes or brackets and before a lower-case word.
    """
    from sentencex import segment

    # Each substitution keeps the length, so an offset in `masked` is the same offset in `line`.
    masked = _OPENING_MARK.sub("X", line) if aggressive else line
    if aggressive or line.islower():
        masked = _UNCAPITALIZED_START.sub(_capitalize_character, masked)
    primary_subtag = regex.split("[-_]", language.lower())[0]
    ends = list(accumulate(map(len, segment(primary_subtag, masked))))[:-1]
    segments = zip([0, *ends], [*ends, len(line)], strict=True)
    # A segment of punctuation alone, such as a closing quote, stays with its neighbour.
    starts = [start for start, end in segments if _ALPHANUMERIC.search(line, start, end)][1:]
    spans = zip([0, *starts], [*starts, len(line)], strict=True)
    return [line[start:end].strip() for start, end in spans]


def _capitalize_character(match: "regex.Match[str]") -> str:
    return match[0].upper()[0] if match[0].isalpha() else "X"


def join_sentences(sentences: Iterable[str]) -> str:
    """Join with spaces, or with none if the text is Chinese or Japanese and is not tokenised."""
    nonempty = [sentence for sentence in sentences if sentence]
    if len(nonempty) < 2:
        return "".join(nonempty)
    text = "\n".join(nonempty)
    unspaced_count = len(_UNSPACED_CHARACTER.findall(text))
    is_unspaced_script = unspaced_count > len(_OTHER_WORD.findall(text))
    # Tokenised text has a space after every second character or so.
    is_tokenised = 4 * len(_INNER_SPACE.findall(text)) > unspaced_count
    return ("" if is_unspaced_script and not is_tokenised else " ").join(nonempty)
