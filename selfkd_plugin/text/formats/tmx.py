"""TMX translation memories."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from .columns import Side, Versions, select_versions
from .xml_elements import XML_LANG, extract_text, iterate_elements


def read_tmx(path: Path, sides: Sequence[Side]) -> Iterator[list[str]]:
    return select_versions(_parse_units(path), sides, path)


def _parse_units(path: Path) -> Iterator[Versions]:
    default_source = ""
    for element in iterate_elements(path, "header", "tu"):
        source = element.get("srclang", default_source).casefold()
        if element.tag.endswith("header"):
            default_source = source
            continue
        versions = [
            # TMX 1.1 has `lang` where later versions have `xml:lang`.
            (
                variant.get(XML_LANG) or variant.get("lang", ""),
                extract_text(next(variant.iterchildren("{*}seg"), None)),
            )
            for variant in element.iterchildren("{*}tuv")
        ]
        yield sorted(versions, key=lambda version: version[0].casefold() != source)
