"""Test sets of WMT and IWSLT: WMT's XML since 2021, and mteval SGML or XML."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...errors import UserError
from ..mteval_markup import Segments, Version, parse_segments
from ..reading import read_lines
from .columns import Side, Versions, match_labels, select_versions
from .languages import is_language
from .xml_elements import iterate_elements

_FILE_NAME = re.compile(r"(.*?)(?:([-.])(src|ref))?\.([\w-]+)(\.(?:sgml?|xml)(?:\.\w+)?)", re.I)


def read_wmt_xml(path: Path, sides: Sequence[Side]) -> Iterator[list[str]]:
    """Read the source and the first reference of each document. System outputs are ignored."""
    return select_versions(_parse_documents(path), sides, path)


def read_mteval(path: Path, sides: Sequence[Side]) -> Iterator[list[str]]:
    """Read a file, and the other language's file next to it if it holds only one language."""
    texts = _parse_texts(path)
    if len(texts) == 1 and len(sides) == 2:
        texts += _parse_texts(_find_counterpart(path, sides))
    texts.sort(key=lambda text: text[0].role != "src")
    keys = dict.fromkeys(key for _, segments in texts for key in segments)
    if len(texts) == 1 and not (texts[0][0].language and sides[0].language):
        return ([text] for text in texts[0][1].values())
    if len(keys) == sum(len(segments) for _, segments in texts) and len(texts) > 1:
        raise UserError(f"{path}: the two languages have no document and segment id in common")
    units = ([(x.language, segments.get(key, "")) for x, segments in texts] for key in keys)
    return select_versions(units, sides, path)


def _parse_documents(path: Path) -> Iterator[Versions]:
    for document in iterate_elements(path, "doc"):
        texts: dict[str, dict[str, str]] = {}
        for version in *document.iterchildren("{*}src"), *document.iterchildren("{*}ref"):
            segments = {
                segment.get("id") or f"#{index}": "".join(segment.itertext())
                for index, segment in enumerate(version.iter("{*}seg"))
            }
            texts.setdefault(version.get("lang") or version.tag, segments)
        for segment_id in next(iter(texts.values()), ()):
            yield [(language, text.get(segment_id, "")) for language, text in texts.items()]


def _parse_texts(path: Path) -> list[tuple[Version, Segments]]:
    """Return the first version of each role and language. The file name may give the language."""
    match = _FILE_NAME.fullmatch(path.name)
    versions = parse_segments(read_lines(path), str(path))
    texts: dict[Version, Segments] = {}
    for version, segments in versions.items():
        texts.setdefault(version._replace(author=""), segments)
    if len(texts) == 1 and match and is_language(match[4]):
        return [(version._replace(language=match[4]), text) for version, text in texts.items()]
    return list(texts.items())


def _find_counterpart(path: Path, sides: Sequence[Side]) -> Path:
    """Return NAME-ref.en.sgm for NAME-src.de.sgm, or NAME.en.xml for NAME.de.xml."""
    languages = [side.column or side.language or "" for side in sides]
    if match := _FILE_NAME.fullmatch(path.name):
        stem, _, role, language, _ = match.groups()
        other_languages = [x for x in languages if not match_labels([language], x)]
        if len(other_languages) != 1:
            raise UserError(f"{path} is in {language!r}, but expected {sides[0]} or {sides[1]}")
        for candidate in sorted(path.parent.iterdir()):
            other = _FILE_NAME.fullmatch(candidate.name)
            is_sibling = other and other[1] == stem and not (role and other[3] == role)
            if other and is_sibling and match_labels([other[4]], other_languages[0]):
                return candidate
    raise UserError(
        f"{path} holds one language; expected the other in the same directory, named as in "
        f"NAME-src.{languages[0]}.sgm and NAME-ref.{languages[1]}.sgm"
    )
