import io
import random
from collections import Counter

import pytest
import sentencepiece
from subword_nmt.apply_bpe import BPE

from selfkd_plugin.errors import UserError
from selfkd_plugin.text.dictionary import CONTROL_TOKENS
from selfkd_plugin.text.reading import normalize_line
from selfkd_plugin.text.subwords import SUBWORD_BACKENDS, load_external_model
from selfkd_plugin.text.subwords.length_limit import split_pieces

PLAIN_LINES = ["the big dog sees the cat", "the cats see a small dog"]
EDGE_CASE_LINES = [
    "user@@host costs 5 €",
    "½ ﬁ ｘ ²",
    "<unk> </s> <s> <pad> a<unk>b madeupword0000",
    "@@ a@@ @@b @ @@@",
    "\u2581 a\u2581b \u2581\u2581c\u2581 \u2585",
    "<0x41> <0x20> a</w> </w>b #fairseq:overwrite",
    "漢字 🙂 \u200d \ufffd \u2047",
    "ab" * 400,
    "",
]


def learn_subwords(backend, lines, directory, vocab_size=600):
    return SUBWORD_BACKENDS[backend].learn(
        Counter(" ".join(lines).split()), vocab_size, directory / "model"
    )


@pytest.fixture(
    scope="module",
    params=[(backend, seen) for backend in SUBWORD_BACKENDS for seen in ("seen", "unseen")],
    ids="-".join,
)
def subwords(request, tmp_path_factory):
    backend, seen = request.param
    lines = PLAIN_LINES + (EDGE_CASE_LINES if seen == "seen" else [])
    return learn_subwords(backend, lines * 5, tmp_path_factory.mktemp("subwords"))


def assert_round_trip(subwords, lines):
    encoded = subwords.encode(lines)
    assert [subwords.decode(pieces) for pieces in encoded] == lines
    assert {piece for pieces in encoded for piece in pieces} <= set(subwords.symbols)
    assert not set(subwords.symbols) & set(CONTROL_TOKENS)


def test_edge_cases_round_trip_without_control_tokens(subwords):
    assert_round_trip(subwords, EDGE_CASE_LINES)


def test_random_text_round_trips_and_is_encoded_word_by_word(subwords):
    rng = random.Random(7)
    fragments = [*" ".join(PLAIN_LINES + EDGE_CASE_LINES[:-2]).split(), *"    @<>\u2581\u0301\t"]
    fragments += [chr(rng.randrange(0xD800)) for _ in range(40)]
    lines = [normalize_line("".join(rng.choices(fragments, k=size % 12))) for size in range(500)]
    assert_round_trip(subwords, lines)
    for line, pieces in zip(lines, subwords.encode(lines), strict=True):
        words = subwords.encode(line.split())
        assert pieces == [piece for word in words for piece in word]
        assert subwords.get_word_starts(pieces) == [i == 0 for w in words for i in range(len(w))]


def test_frequent_words_are_single_pieces(subwords):
    assert subwords.encode(["the dog"])[0] in (["▁the", "▁dog"], ["the", "dog"])


def test_decoded_byte_pieces_contain_no_newline(subwords):
    assert subwords.decode(["<0x41>", "<0x0A>", "<0xFF>"]) == "A \ufffd"


@pytest.mark.parametrize("backend", SUBWORD_BACKENDS)
@pytest.mark.parametrize("alphabet_size", [19, 20, 37, 38, 39, 40, 2000])
def test_alphabet_may_be_as_large_as_the_vocabulary_or_larger(tmp_path, backend, alphabet_size):
    lines = [chr(0x4E00 + offset) * 2 for offset in range(alphabet_size)]
    subwords = learn_subwords(backend, lines, tmp_path, vocab_size=300)
    assert len(CONTROL_TOKENS) + len(subwords.symbols) <= 300
    assert_round_trip(subwords, lines)


@pytest.mark.parametrize("backend", SUBWORD_BACKENDS)
@pytest.mark.parametrize("line", ["a b c", "\u2581", "@@"])
def test_corpus_without_merges_gives_a_lossless_model(tmp_path, backend, line):
    assert_round_trip(learn_subwords(backend, [line], tmp_path), [line, "other words"])


def test_external_model_matches_sentencepiece(tmp_path):
    with (tmp_path / "external").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PLAIN_LINES), model_writer=model, vocab_size=20, minloglevel=2
        )
    reference = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "external"))
    subwords = load_external_model(tmp_path / "external")
    assert subwords.encode(EDGE_CASE_LINES) == reference.encode(EDGE_CASE_LINES, out_type=str)
    assert subwords.decode(subwords.encode(PLAIN_LINES)[0]) == PLAIN_LINES[0]


def test_external_codes_match_subword_nmt(tmp_path):
    codes = "#version: 0.2\nt h\nth e</w>\n@ @\n< u\n"
    (tmp_path / "external").write_text(codes)
    subwords, reference = load_external_model(tmp_path / "external"), BPE(io.StringIO(codes))
    assert subwords.encode(EDGE_CASE_LINES) == [
        reference.process_line(line).split() for line in EDGE_CASE_LINES
    ]
    assert subwords.decode(["the", "d@@", "o@@", "g", "c@@"]) == "the dog c"


@pytest.mark.parametrize("content", [b"", b"three words here\n", b"\xff\xfe", b"\n\x0ecut"])
def test_invalid_subword_model_is_rejected(tmp_path, content):
    (tmp_path / "external").write_bytes(content)
    with pytest.raises(UserError, match=r"external is (not|neither) a"):
        load_external_model(tmp_path / "external")


def test_split_prefers_word_boundaries():
    pieces = list("AbCdEfghiJ")
    chunks = split_pieces(pieces, [piece.isupper() for piece in pieces], 3)
    assert ["".join(chunk) for chunk in chunks] == ["Ab", "Cd", "Efg", "hiJ"]


def test_split_preserves_multibyte_characters(subwords):
    line = "ᚠᚡᚢᚣᚤᚥᚦ"
    (pieces,) = subwords.encode([line])
    chunks = split_pieces(pieces, subwords.get_word_starts(pieces), 5)
    assert max(map(len, chunks)) <= 5
    assert "".join(map(subwords.decode, chunks)) == line
