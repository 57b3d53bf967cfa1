import gzip
import io
import queue
import unicodedata

import pytest

from selfkd_plugin.errors import UserError
from selfkd_plugin.text.chunking import iter_chunks_with_timeout
from selfkd_plugin.text.reading import MAX_LINE_BYTES, decode_lines, normalize_line, read_lines

CLEAN = "Grüße aus Köln\nzwei\n"


def decode_bytes(data):
    return list(decode_lines(io.BytesIO(data), "input"))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "  \n"),
        CLEAN.replace(" ", "  "),
        unicodedata.normalize("NFD", CLEAN),
    ],
)
def test_whitespace_bom_and_nfd_variants_are_normalized(text):
    assert decode_bytes(text.encode()) == ["Grüße aus Köln", "zwei"]


@pytest.mark.parametrize("character", "\r\t\0\f\v\x1c\x85\xa0\u2028\u2029")
def test_only_lf_ends_a_line(character):
    assert decode_bytes(f"a{character}b\n\n{character}\nc\n".encode()) == ["a b", "", "", "c"]


@pytest.mark.parametrize(("encoding", "line"), [("latin-1", 2), ("utf-16", 1)])
def test_non_utf8_is_rejected_with_file_and_line(tmp_path, encoding, line):
    (tmp_path / "a.de").write_bytes("eins\nfünf\n".encode(encoding))
    with pytest.raises(UserError, match=rf"a\.de, line {line}: not UTF-8"):
        list(read_lines(tmp_path / "a.de"))


def test_gzip_is_read_and_corrupt_gzip_is_rejected(tmp_path):
    path, compressed = tmp_path / "a.gz", gzip.compress(CLEAN.encode())
    path.write_bytes(compressed)
    assert list(read_lines(path)) == ["Grüße aus Köln", "zwei"]
    for corrupt in (compressed[:-12], CLEAN.encode()):
        path.write_bytes(corrupt)
        with pytest.raises(UserError, match=r"a\.gz: truncated or damaged gzip"):
            list(read_lines(path))


def test_missing_file_error_includes_the_path(tmp_path):
    with pytest.raises(UserError, match=r"absent\.de: No such file"):
        list(read_lines(tmp_path / "absent.de"))


def test_oversized_line_is_rejected_after_a_bounded_read():
    assert len(decode_bytes(b"a" * MAX_LINE_BYTES + b"\nb\n")) == 2
    stream = io.BytesIO(b"ok\n" + b"a" * 8 * MAX_LINE_BYTES)
    with pytest.raises(UserError, match="line 2: longer than"):
        list(decode_lines(stream, "input"))
    assert stream.tell() < 2 * MAX_LINE_BYTES


def test_chunks_are_full_when_input_does_not_block():
    assert list(iter_chunks_with_timeout("abcde", size=2, timeout=30)) == [
        ["a", "b"],
        ["c", "d"],
        ["e"],
    ]


def test_partial_chunk_is_flushed_on_timeout():
    input_queue = queue.Queue()
    chunks = iter_chunks_with_timeout(iter(lambda: input_queue.get(timeout=10), None))
    for line in ("Hallo", "", "Welt"):
        input_queue.put(line)
        assert next(chunks) == [line]
    input_queue.put(None)
    assert list(chunks) == []


def test_lines_before_a_reading_error_are_delivered_first():
    chunks = iter_chunks_with_timeout(decode_lines(io.BytesIO(b"gut\n\xff\n"), "input"))
    assert next(chunks) == ["gut"]
    with pytest.raises(UserError, match="line 2"):
        next(chunks)


@pytest.mark.parametrize(
    "marks", ["\u0301\u0316", "\u0f73", "\u0344\u0323\u0f75", "\u0301\u0316é한"]
)
def test_combining_marks_are_sorted_before_the_quadratic_normaliser(monkeypatch, marks):
    line, original = "a" + marks * 600, unicodedata.normalize
    expected = original("NFC", line)

    def normalize_sorted_text(form, text):
        assert len(text) == 1 or unicodedata.is_normalized("NFD", text)
        return original(form, text)

    monkeypatch.setattr(unicodedata, "normalize", normalize_sorted_text)
    assert normalize_line(line) == expected
