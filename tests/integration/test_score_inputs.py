import json
import os
import random
import tracemalloc

import pytest
import sacrebleu

from selfkd_plugin.cli.main import main
from selfkd_plugin.errors import UserError
from selfkd_plugin.text.mteval_markup import parse_segments
from selfkd_plugin.text.reading import read_lines
from selfkd_plugin.workflows.score import score

SENTENCES = ["Standard & Poor's said 3 < 4 at AT&T.", "See a.html?x=1&copy=2 for <b>more</b> text."]
REFERENCE_SGM = f"""<refset setid="test" trglang="en">
<DOC sysid="ref" docid="first"><p>
<seg id="1">{SENTENCES[0]}</seg></p></DOC>
<doc sysid="ref"
     docid="second"><title>Not a segment</title>
<seg id="1">{SENTENCES[1]}</seg>
</doc></refset>"""
WMT_XML = """<?xml version="1.0"?>
<dataset><doc id="a">
<src lang="de"><p><seg id="1">eins zwei drei vier</seg></p></src>
<ref translator="A"><p><seg id="1">one two three four</seg></p></ref>
<ref translator="B"><p><seg id="1">1 &amp; 2 &#38; 3 and 4</seg></p></ref>
<hyp system="MT"><p><seg id="1"><![CDATA[1 & 2 & 3 and 4]]></seg></p></hyp>
</doc></dataset>"""


@pytest.fixture
def write_file(tmp_path):
    def write(name, *lines):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize(
    ("line", "signature"),
    [
        ("今天的天气很好", "tok:zh"),
        ("今日はとても良い天気ですね", ("tok:char", "tok:ja-mecab")),
        ("오늘은 날씨가 좋습니다", ("tok:char", "tok:ko-mecab")),
        ("วันนี้อากาศดีมาก", "tok:char"),
    ],
)
def test_reference_without_spaces_scores_100_against_itself(write_file, line, signature):
    (actual,) = score(write_file("ref", line), [write_file("hyp", line)])
    assert actual.bleu == pytest.approx(100)
    assert actual.bleu_signature.split("|")[3].startswith(signature)


def test_target_language_selects_the_tokenizer(write_file, capsys):
    path = write_file("ref", "mostly Latin letters 中文")
    assert main(["score", "--ref", path, "-t", "zh_Hans", path]) == 0
    assert "tok:zh" in capsys.readouterr().out


def test_several_references_score_as_in_sacrebleu(write_file, capsys):
    first, second = ["a b c d e", "f g h i"], ["v w x y z", "f g h i j k"]
    mixed = ["a b c x y z", "f g h i j"]
    flags = ["--ref", write_file("a", *first), "--ref", write_file("b", *second), "--json"]
    assert main(["score", *flags, write_file("same", *first), write_file("mixed", *mixed)]) == 0
    same, other = json.loads(capsys.readouterr().out)
    assert (same["bleu"], same["chrf"]) == pytest.approx((100, 100))
    assert same["bleu_signature"].startswith("nrefs:2|")
    assert other["bleu"] == sacrebleu.corpus_bleu(mixed, [first, second]).score
    assert other["chrf"] == sacrebleu.corpus_chrf(mixed, [first, second]).score
    with pytest.raises(UserError, match=r"short has 1 lines but .*a has 2"):
        score([flags[1], write_file("short", "a")], [flags[1]])


@pytest.mark.parametrize(
    ("pieces", "method"),
    [("▁the ▁c at ▁sat ▁down", "sentencepiece"), ("the c@@ at sat down", "subword_nmt")],
)
def test_subword_pieces_are_rejected_by_name(write_file, pieces, method):
    text, segmented = (
        write_file("text", *["the cat sat down"] * 3),
        write_file("bpe", *[pieces] * 3),
    )
    with pytest.raises(UserError, match=f"bpe is still in subword pieces.*--post-process {method}"):
        score(text, [segmented])
    with pytest.raises(UserError, match=r"bpe is still in subword pieces.*reference"):
        score(segmented, [text])


def test_markers_that_the_reference_contains_are_text(write_file):
    path = write_file("ref", "user@@ host draws ▁ and <0x41> here")
    assert score(path, [path])[0].chrf == 100


def test_byte_pieces_in_a_plain_file_are_decoded(write_file):
    hypothesis = write_file("hyp", "it costs 5 <0xE2><0x82><0xAC> a day")
    assert score(write_file("ref", "it costs 5 € a day"), [hypothesis])[0].chrf == 100


def test_sgm_gives_the_plain_text_and_is_aligned_by_id(write_file):
    reference, plain = write_file("ref.sgm", REFERENCE_SGM), write_file("plain", *SENTENCES)
    documents = zip(("second", "first"), reversed(SENTENCES), strict=True)
    lines = [f'<doc docid="{name}"><seg id=1>{text}</seg></doc>' for name, text in documents]
    reordered = write_file("hyp.sgm", "<tstset>", *lines, "</tstset>")
    assert [system.chrf for system in score(reference, [plain, reordered, reference])] == [100] * 3
    assert score(plain, [reference])[0].chrf == 100
    with pytest.raises(UserError, match="lacks segment 1 of document first"):
        score(reference, [write_file("partial.sgm", "<tstset>", lines[0])])


def test_wmt_xml_gives_every_reference_and_the_hypothesis(write_file):
    path = write_file("all.xml", WMT_XML)
    for system in score(path, [path, write_file("plain", "1 & 2 & 3 and 4")]):
        assert (system.chrf, system.chrf_signature[:7]) == (100, "nrefs:2")


@pytest.mark.parametrize(
    ("markup", "message"),
    [
        ("<doc>\n<seg id=1>a\n<seg id=2>b</seg>", "line 3.*<seg> 1 is not closed"),
        ("<doc><seg id=1>truncated", "<seg> 1 is not closed"),
        ("<doc docid=a><seg id=1>a</seg><seg id=1>b</seg>", "two segments with id 1"),
        ("<?xml ?><tmx><seg>a</seg></tmx>", "no <seg> element inside a <doc>"),
        ("<doc sysid=a><seg>a</seg></doc><doc sysid=b><seg>b</seg></doc>", "2 parallel texts"),
    ],
)
def test_invalid_markup_is_rejected(write_file, markup, message):
    with pytest.raises(UserError, match=rf"hyp\.sgm.*{message}"):
        score(write_file("ref", "a"), [write_file("hyp.sgm", markup)])


def test_released_sgm_equals_the_released_text(corpora_dir):
    path = corpora_dir / "wmt" / "original" / "newstest2014-deen-ref.de.sgm"
    (segments,) = parse_segments(read_lines(path), path.name).values()
    assert list(segments.values()) == list(read_lines(corpora_dir / "wmt" / "newstest2014.de"))


def test_reference_may_be_a_pipe(write_file):
    read_end, write_end = os.pipe()
    os.write(write_end, b"one two three four\n")
    os.close(write_end)
    (actual,) = score(f"/dev/fd/{read_end}", [write_file("hyp", "one two three four")])
    os.close(read_end)
    assert actual.chrf == 100


def test_memory_grows_by_less_than_a_kilobyte_per_line(write_file):
    rng, peaks = random.Random(0), []
    for line_count in 500, 1000, 3000:  # the first run includes the imports
        lines = [" ".join(f"{rng.random():.4f}" for _ in range(8)) for _ in range(line_count)]
        path = write_file("text", *lines)
        tracemalloc.start()
        score(path, [path], "intl")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 2000 * 1000
