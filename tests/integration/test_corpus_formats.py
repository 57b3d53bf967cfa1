import json

import pytest

from corpus_files import FORMATTERS, format_segments, write_corpus_file
from selfkd_plugin.cli.main import main
from selfkd_plugin.errors import UserError
from selfkd_plugin.text.reading import write_lines
from selfkd_plugin.workflows import score as score_module
from selfkd_plugin.workflows.prepare import prepare
from selfkd_plugin.workflows.score import score

PAIRS = [(f'Satz {x}, "in" Köln & Bonn', f'sentence {x}, "in" Cologne & Bonn') for x in range(20)]


@pytest.fixture
def text_prefix(tmp_path):
    for index, language in enumerate(["de", "en"]):
        write_lines(tmp_path / f"text.{language}", (pair[index] for pair in PAIRS))
    return tmp_path / "text"


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_prepare_writes_the_same_files_from_every_format(tmp_path):
    pairs_by_split = {"train": [*PAIRS[3:], ("ohne Ziel", ""), ("NA", "007")], "valid": PAIRS[:3]}
    for split, pairs in pairs_by_split.items():
        (tmp_path / split).mkdir()
        for index, language in enumerate(["de", "en"]):
            write_lines(tmp_path / split / f"text.{language}", (pair[index] for pair in pairs))
        for name in FORMATTERS:
            write_corpus_file(tmp_path / split, name, pairs, ".bz2")

    def prepare_files(name):
        output_directory = tmp_path / f"from-{name}"
        corpora = tmp_path / "train" / name, tmp_path / "valid" / name
        prepare("de", "en", *corpora, output_directory, subword="subword-nmt", vocab_size=300)
        return read_directory(output_directory)

    expected = prepare_files("text")
    assert "train.de-en.de.bin" in expected
    for name in FORMATTERS:
        assert prepare_files(f"{name}.bz2") == expected, name


@pytest.mark.parametrize("name", FORMATTERS)
def test_score_reads_references_from_every_format(tmp_path, text_prefix, name):
    path = write_corpus_file(tmp_path, name, PAIRS, ".xz")
    for source_language in None, "de":
        hypotheses = [f"{text_prefix}.en", f"{text_prefix}.de", path]
        scores = score(path, hypotheses, language="en", source_language=source_language)
        expected = score(hypotheses[0], hypotheses[1:2])[0].bleu
        assert [x.bleu for x in scores] == pytest.approx([100, expected, 100]) and expected < 60


def test_score_takes_columns(tmp_path, text_prefix, capsys):
    write_lines(tmp_path / "a.tsv", (f"7\t{en}\t{de}" for de, en in PAIRS))
    arguments = [f"{text_prefix}.en", "--ref", str(tmp_path / "a.tsv"), "--columns", "3", "2"]
    main(["score", *arguments, "--json"])
    assert json.loads(capsys.readouterr().out)[0]["bleu"] == pytest.approx(100)


def test_score_selects_the_references_in_the_target_language(tmp_path, text_prefix):
    source, target = format_segments(PAIRS)
    versions = f'<ref lang="de">{source}</ref><ref lang="en">{target}</ref>'
    write_lines(tmp_path / "a.xml", [f'<dataset><doc id="a">{versions}</doc></dataset>'])
    english, german = score(
        tmp_path / "a.xml", [f"{text_prefix}.en", f"{text_prefix}.de"], language="en"
    )
    assert english.bleu == pytest.approx(100) and german.bleu < 60


def test_comet_takes_its_source_from_the_reference_file(tmp_path, text_prefix, monkeypatch):
    received = []

    class RecordingScorer:
        label = "COMET"

        def __init__(self, model):
            pass

        def score(self, sources, hypotheses, references):
            received.extend(zip(sources, references, strict=True))
            return 0.0

    monkeypatch.setattr(score_module, "CometScorer", RecordingScorer)
    path = write_corpus_file(tmp_path, "flat.jsonl", PAIRS)
    score(path, [f"{text_prefix}.en"], language="en", source_language="de", comet="model")
    assert received == PAIRS


@pytest.mark.parametrize(
    ("option", "flag"),
    [({"source_language": "de"}, "--source-lang de"), ({"columns": ("1", "2")}, "--columns 1 2")],
)
def test_score_rejects_a_selection_from_plain_text(text_prefix, option, flag):
    with pytest.raises(UserError, match=f"{flag} requires"):
        score(f"{text_prefix}.en", [f"{text_prefix}.en"], **option)
