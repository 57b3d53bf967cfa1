"""Source tags: reserved symbols that mark the corpus of a sentence, as in tagged back-translation.

A tag is a name for a dictionary symbol that no text is encoded to. The dictionary is therefore the
same with and without tags, and an existing checkpoint can be fine-tuned on tagged text.
"""

from collections.abc import Iterable, Mapping, Sequence

from ..errors import UserError
from .dictionary import CONTROL_TOKENS, is_padding_symbol
from .subwords.alphabet import BYTE_PIECES

TAGS_KEY = "tags"
"""The key, in a manifest's settings, of the mapping from tag names to symbols."""

# Normalised text has no control characters. NUL, the SentencePiece backend's placeholder (0x01)
# and the whitespace characters (0x09 to 0x0D, 0x1C to 0x1F) are left out.
_CONTROL_BYTE_PIECES = frozenset((*BYTE_PIECES[0x02:0x09], *BYTE_PIECES[0x0E:0x1C]))
_BOS_SYMBOL = CONTROL_TOKENS[0]  # fairseq's translation tasks never put it in a source


def list_spare_symbols(symbols: Sequence[str], has_byte_fallback: bool) -> list[str]:
    """Return the symbols of a dictionary that can serve as tags, in the order of assignment."""
    if has_byte_fallback:
        return sorted(
            symbol for symbol in symbols if symbol.removesuffix("@@") in _CONTROL_BYTE_PIECES
        )
    return [*filter(is_padding_symbol, symbols), _BOS_SYMBOL]


def assign_tags(
    names: Iterable[str], existing: Mapping[str, str], spare_symbols: Sequence[str]
) -> dict[str, str]:
    """Return `existing`, extended with an unused symbol for each new name in `names`."""
    tags = dict(existing)
    for name in names:
        if name in tags:
            continue
        unused = [symbol for symbol in spare_symbols if symbol not in tags.values()]
        if not unused:
            raise UserError(
                f"--tag {name} exceeds the {len(spare_symbols)} tags that the dictionary has spare "
                f"symbols for; in use: {', '.join(tags)}"
            )
        tags[name] = unused[0]
    return tags
