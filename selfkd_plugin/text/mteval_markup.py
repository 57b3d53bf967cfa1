"""The test-set markup of WMT and IWSLT: mteval SGML or XML, and WMT's XML since 2021."""

import re
from collections.abc import Iterable
from html import escape
from html.parser import HTMLParser
from typing import NamedTuple

from ..errors import UserError
from .reading import normalize_line

_OPENING = re.compile(r"<(\?xml|!doctype|!--|mteval|(src|ref|tst)set|dataset|doc)[\s>]", re.I)
_SEGMENT_TAG = re.compile(r"<seg[\s>]", re.I)
# Released .sgm files do not escape "&" or "<", so XML parsers reject them.
_LITERAL_AMPERSAND = re.compile(r"&(?!(?:amp|lt|gt|quot|apos|nbsp|#\d{1,7}|#x[\da-fA-F]{1,6});)")
_LITERAL_BRACKET = re.compile(
    r"<(?!/?(?:seg|p|hl|h1|doc|src|ref|hyp|(?:src|ref|tst)set)(?:\s[^<>]*)?(?:/?>|$))", re.I
)
_CDATA = re.compile(r"<!\[CDATA\[(.*?)\]\]>")
_ROLES = {"srcset": "src", "refset": "ref", "tstset": "hyp"} | {x: x for x in ("src", "ref", "hyp")}
_AUTHOR_ATTRIBUTES = "sysid", "refid", "translator", "system"


class Version(NamedTuple):
    """One of the parallel texts in a file."""

    role: str  # "src", "ref" or "hyp"; "" if unspecified
    author: str  # the system or translator; "" if unspecified
    language: str = ""


SegmentKey = tuple[str, str]  # the document id and the segment id
Segments = dict[SegmentKey, str]


def is_markup(lines: Iterable[str]) -> bool:
    """Return whether the text starts with a test-set tag and contains a <seg> element."""
    iterator = filter(None, lines)
    first = next(iterator, "")
    if not _OPENING.match(f"{first} "):
        return False
    return bool(_SEGMENT_TAG.search(first)) or any(map(_SEGMENT_TAG.search, iterator))


def parse_segments(lines: Iterable[str], name: str) -> dict[Version, Segments]:
    """Return the segments of each version, in file order. Errors cite `name`."""
    parser = _SegmentParser()
    try:
        for line in lines:
            escaped = _LITERAL_AMPERSAND.sub("&amp;", _CDATA.sub(lambda x: escape(x[1]), line))
            parser.feed(_LITERAL_BRACKET.sub("&lt;", escaped) + "\n")
        parser.close()
    except ValueError as error:
        raise UserError(f"{name}, line {parser.getpos()[0]}: invalid markup ({error})") from error
    if not parser.versions:
        raise UserError(f"{name} is markup, but has no <seg> element inside a <doc>")
    return parser.versions


class _SegmentParser(HTMLParser):
    """Receives only the tags that _LITERAL_BRACKET leaves; all other markup arrives as text."""

    def __init__(self) -> None:
        super().__init__()
        self.versions: dict[Version, Segments] = {}
        self._role = self._set_author = self._author = self._language = ""
        self._document: str | None = None
        self._segment_id = ""
        self._parts: list[str] | None = None  # the text of the open <seg>

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = {key: value or "" for key, value in attrs}
        author = next(filter(None, map(attributes.get, _AUTHOR_ATTRIBUTES)), "")
        if self._parts is not None:
            if tag in ("seg", "doc"):
                raise ValueError(f"<seg> {self._segment_id} is not closed")
            self._parts.append(self.get_starttag_text() or "")
        elif tag in _ROLES:
            self._role, self._set_author, self._author = _ROLES[tag], author, author
            keys = "lang", "language", "srclang" if self._role == "src" else "trglang"
            language = next(filter(None, map(attributes.get, keys)), "")
            self._language = "" if language == "any" else language
        elif tag == "doc":
            self._document = attributes.get("docid") or attributes.get("id", "")
            self._author = self._set_author or author
        elif tag == "seg" and self._document is not None:
            self._segment_id, self._parts = attributes.get("id", ""), []

    def handle_data(self, data: str) -> None:
        if self._parts is not None:
            self._parts.append(data)

    def handle_endtag(self, tag: str) -> None:
        if self._parts is None:
            return
        if tag != "seg":
            self._parts.append(f"</{tag}>")
            return
        version = Version(self._role, self._author, self._language)
        segments = self.versions.setdefault(version, {})
        key = self._document or "", self._segment_id or f"#{len(segments) + 1}"
        if key in segments:
            raise ValueError(f"document {key[0]} has two segments with id {key[1]}")
        segments[key], self._parts = normalize_line("".join(self._parts)), None

    def close(self) -> None:
        super().close()
        if self._parts is not None:
            raise ValueError(f"<seg> {self._segment_id} is not closed")
