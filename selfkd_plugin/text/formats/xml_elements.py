"""Streaming XML, and the text of a segment without its inline codes."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import UserError
from ..reading import open_binary

if TYPE_CHECKING:
    from lxml.etree import _Element as Element

XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"

_CHUNK_BYTES = 1 << 16
_ROOT_TAG = re.compile(rb"<!--.*?-->|<(?:[\w.-]+:)?([A-Za-z][\w.-]*)", re.S)
# Elements of TMX and XLIFF whose content is the original document's markup, not text.
_FORMATTING_CODES = frozenset({"bpt", "ept", "it", "ut", "bx", "ex", "sc", "ec"})
_PLACEHOLDER_CODES = frozenset({"ph", "x"})
_PLACEHOLDER = "\0"  # cannot occur in XML
# Placeholders between two words are typically line breaks. Scripts from U+2E80 use no spaces.
_WORD_SEPARATOR = re.compile(r"(?<=[\w.,:;!?])\0+(?=[^\W\u2e80-\ua4cf])")


def read_root_name(path: Path) -> str:
    """Return the name of the first element, even if the file is not well-formed XML."""
    with open_binary(path) as stream:
        head = stream.read(_CHUNK_BYTES).replace(b"\0", b"")  # ASCII names, also in UTF-16
    return next(filter(None, _ROOT_TAG.findall(head)), b"").decode().lower()


def iterate_elements(path: Path, *names: str) -> Iterator["Element"]:
    """Yield each complete element with one of `names`, in any namespace, and then free it.

    Its ancestors are available. No DTD is loaded and no external entity is resolved.
    """
    from lxml import etree

    parser = etree.XMLPullParser(
        tag=[f"{{*}}{name}" for name in names],
        resolve_entities="internal",
        load_dtd=False,
        no_network=True,
        remove_comments=True,
        remove_pis=True,
    )
    with open_binary(path) as stream:
        try:
            # Whitespace before the XML declaration is invalid, but common.
            head = stream.read(_CHUNK_BYTES).lstrip()
            for chunk in chain([head], iter(partial(stream.read, _CHUNK_BYTES), b""), [None]):
                if chunk is None:
                    parser.close()
                else:
                    parser.feed(chunk)
                for _, element in parser.read_events():
                    yield element
                    element.clear(keep_tail=True)
                    for node in element, *element.iterancestors():
                        while node.getprevious() is not None:
                            del node.getparent()[0]
            # An undefined entity is not fatal in a file with a DTD, but its text would be lost.
            for entry in parser.feed_error_log:
                if "ENTITY" in entry.type_name:
                    raise UserError(f"{path}, line {entry.line}: invalid XML ({entry.message})")
        except etree.XMLSyntaxError as error:
            raise UserError(f"{path}: invalid XML ({' '.join(error.msg.split())})") from error


def get_local_name(element: "Element") -> str:
    return str(element.tag).rpartition("}")[2]


def extract_text(element: "Element | None") -> str:
    """Return the translatable text of a TMX or XLIFF segment; "" for None."""
    if element is None:
        return ""
    if not len(element):
        return element.text or ""
    return _WORD_SEPARATOR.sub(" ", "".join(_iterate_text(element))).replace(_PLACEHOLDER, "")


def _iterate_text(element: "Element") -> Iterator[str]:
    yield element.text or ""
    for child in element:
        name = get_local_name(child)
        if name in _PLACEHOLDER_CODES:
            equivalent = child.get("equiv") or child.get("equiv-text") or ""
            yield " " if equivalent.isspace() else _PLACEHOLDER
        elif name == "cp":  # a control character
            yield " "
        elif name not in _FORMATTING_CODES and child.get("mtype") != "x-sdl-deleted":
            yield from _iterate_text(child)
        yield child.tail or ""
