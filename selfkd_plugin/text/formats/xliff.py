"""XLIFF 1.2 and 2.x."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .columns import Side, Versions, select_versions
from .xml_elements import XML_LANG, extract_text, get_local_name, iterate_elements

if TYPE_CHECKING:
    from lxml.etree import _Element as Element

_UNTRANSLATED_STATES = "new", "needs-translation", "initial"


def read_xliff(path: Path, sides: Sequence[Side]) -> Iterator[list[str]]:
    return select_versions(_parse_units(path), sides, path)


def _parse_units(path: Path) -> Iterator[Versions]:
    for unit in iterate_elements(path, "trans-unit", "unit"):
        attributes: dict[str, str] = {}
        for element in unit, *unit.iterancestors():
            attributes = dict(element.items()) | attributes
        source_language = attributes.get("source-language") or attributes.get("srcLang", "")
        target_language = attributes.get("target-language") or attributes.get("trgLang", "")
        segments = unit.iterchildren("{*}segment") if get_local_name(unit) == "unit" else [unit]
        for segment in segments:
            children = {get_local_name(child): child for child in segment}
            target = children.get("target")
            target_attributes = {} if target is None else dict(target.items())
            state = target_attributes.get("state") or segment.get("state")
            is_untranslated = state in _UNTRANSLATED_STATES or attributes.get("translate") == "no"
            language = target_language or target_attributes.get(XML_LANG, "")
            for source_text, target_text in _pair_sentences(children):
                # Editors fill an untranslated target with a copy of the source.
                is_copy = is_untranslated and source_text == target_text
                yield (source_language, source_text), (language, "" if is_copy else target_text)


def _pair_sentences(children: dict[str, "Element"]) -> list[tuple[str, str]]:
    """Pair the marked sentences of a segmented XLIFF 1.2 unit, or else its source and target."""
    sources = _get_marked_sentences(children.get("seg-source"))
    targets = _get_marked_sentences(children.get("target"))
    if sources and targets:
        return [(text, targets.get(marker_id, "")) for marker_id, text in sources.items()]
    return [(extract_text(children.get("source")), extract_text(children.get("target")))]


def _get_marked_sentences(element: "Element | None") -> dict[str, str]:
    markers = () if element is None or not len(element) else element.iter("{*}mrk")
    return {
        marker.get("mid") or f"#{index}": extract_text(marker)
        for index, marker in enumerate(x for x in markers if x.get("mtype") == "seg")
    }
