"""Property tests of normalisation and subword models, on seeded random inputs."""

import io
import random
import unicodedata
from collections import Counter

import pytest

from selfkd_plugin.text.dictionary import CONTROL_TOKENS, write_dictionary
from selfkd_plugin.text.reading import decode_lines, normalize_line
from selfkd_plugin.text.subwords import SUBWORD_BACKENDS
from selfkd_plugin.text.subwords.length_limit import split_pieces

SPECIAL_STRINGS = [
    *CONTROL_TOKENS,
    "@@",
    "@",
    "</w>",
    "<0x20>",
    "<0x",
    "#version:",
    "\u2581",
    "\u2585",
]
SPACES = " \t\r\0\x85\xa0\u2028\u3000\ufeff\u200b"
CODE_POINT_RANGES = (
    (0x21, 0x7F),
    (0xA1, 0x250),
    (0x300, 0x370),
    (0x1100, 0x1200),
    (0xE000, 0x110000),
)


@pytest.fixture(params=range(8))
def rng(request):
    return random.Random(request.param)


def make_random_lines(rng, count):
    """Return lines over a small set of units, so that merges cross the units' boundaries."""
    units = [chr(rng.randrange(*rng.choice(CODE_POINT_RANGES))) for _ in range(rng.choice([3, 90]))]
    units += [*rng.sample(SPECIAL_STRINGS, 5), *rng.sample(SPACES, 2), *" " * (len(units) // 4)]
    return ["".join(rng.choices(units, k=rng.randrange(25))) for _ in range(count)]


def test_normalization_preserves_line_count_and_is_idempotent(rng):
    lines = [f"x{line}" for line in make_random_lines(rng, 100)]
    text = "".join(f"{line}\n" for line in lines)
    normalized = list(decode_lines(io.BytesIO(text.encode()), "text"))
    assert len(normalized) == len("\n".join(normalized).splitlines()) == len(lines)
    assert [normalize_line(line) for line in normalized] == normalized
    assert [normalize_line(unicodedata.normalize("NFD", line)) for line in lines] == normalized


@pytest.mark.parametrize("backend", SUBWORD_BACKENDS)
def test_subword_round_trip_is_lossless_for_seen_and_unseen_text(rng, backend, tmp_path):
    seen, unseen = ([*map(normalize_line, make_random_lines(rng, 60))] for _ in range(2))
    word_counts, size = Counter(" ".join(seen).split()), rng.randint(300, 600)
    learned = SUBWORD_BACKENDS[backend].learn(word_counts, size, tmp_path / "model")
    write_dictionary(tmp_path / "dict", learned.symbols, {})
    loaded = SUBWORD_BACKENDS[backend].load(tmp_path / "model", tmp_path / "dict")
    encoded = loaded.encode(seen + unseen)
    assert encoded == learned.encode(seen + unseen)
    assert [loaded.decode(pieces) for pieces in encoded] == seen + unseen
    assert {piece for line in encoded for piece in line} <= {*learned.symbols} - {*CONTROL_TOKENS}
    assert len(learned.symbols) + len(CONTROL_TOKENS) <= size
    for pieces in encoded:
        chunks = split_pieces(pieces, loaded.get_word_starts(pieces), limit := rng.randint(1, 9))
        assert [piece for chunk in chunks for piece in chunk] == pieces
        assert all(0 < len(chunk) <= limit for chunk in chunks)
