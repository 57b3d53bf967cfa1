"""fairseq's dictionary files, read and written without fairseq."""

import re
from collections.abc import Mapping, Sequence
from itertools import count, islice
from pathlib import Path

from ..errors import UserError

CONTROL_TOKENS = ("<s>", "<pad>", "</s>", "<unk>")
"""fairseq puts these before the symbols of the file."""

EOS, UNK = CONTROL_TOKENS.index("</s>"), CONTROL_TOKENS.index("<unk>")

_PADDING_FACTOR = 8

is_padding_symbol = re.compile(r"madeupword\d{4}").fullmatch


def write_dictionary(path: Path, symbols: Sequence[str], counts: Mapping[str, int]) -> int:
    """Write `symbols`, padded to a multiple of 8 entries, and return the dictionary size."""
    existing = set(symbols)
    padding_symbols = (f"madeupword{number:04d}" for number in count())
    padding_count = -(len(CONTROL_TOKENS) + len(symbols)) % _PADDING_FACTOR
    entries = [
        *symbols,
        *islice((name for name in padding_symbols if name not in existing), padding_count),
    ]
    path.write_bytes("".join(f"{entry} {counts.get(entry, 0)}\n" for entry in entries).encode())
    return len(CONTROL_TOKENS) + len(entries)


def read_symbols(path: Path) -> list[str]:
    """Return the symbols of a dictionary file, in order."""
    try:
        with path.open(encoding="utf-8") as entries:
            return [
                entry.rstrip().removesuffix(" #fairseq:overwrite").rpartition(" ")[0]
                for entry in entries
            ]
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not a fairseq dictionary: it is not UTF-8") from error


def read_vocabulary(path: Path) -> list[str]:
    """Return the symbol of each token id: the control tokens, then the file's symbols."""
    return [*CONTROL_TOKENS, *read_symbols(path)]
