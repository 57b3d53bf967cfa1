import gzip
import json
import logging
import os
import shutil
import subprocess
import sys
import unicodedata
from itertools import chain
from pathlib import Path

import pytest
from fairseq import options
from fairseq.data import Dictionary, data_utils
from fairseq_cli import preprocess

import selfkd_plugin
from selfkd_plugin.cli.main import main
from selfkd_plugin.errors import UserError
from selfkd_plugin.text import corpus_stats, indexed_dataset
from selfkd_plugin.text.data_directory import DataDirectory
from selfkd_plugin.text.reading import read_lines
from selfkd_plugin.text.synthetic import write_corpus
from selfkd_plugin.workflows.prepare import prepare

GERMAN, ENGLISH = "Grüße aus Köln\nzwei Hunde\n", "greetings from Cologne\ntwo dogs\n"

for_each_backend = pytest.mark.parametrize("subword", ["sentencepiece", "subword-nmt"])


def prepare_corpus(directory, source=GERMAN, target=ENGLISH, **settings):
    """Run `prepare` with the same text as train, valid and test."""
    directory.mkdir(exist_ok=True)
    (directory / "raw.de").write_bytes(source.encode())
    (directory / "raw.en").write_bytes(target.encode())
    raw = directory / "raw"
    return prepare("de", "en", raw, raw, directory / "data", raw, keep_overlap=True, **settings)


def load_split_lines(data_dir, split, language):
    """Load one side of `split` with fairseq's loader, and decode it to lines."""
    dictionary = Dictionary.load(str(data_dir.get_dictionary_path(language)))
    dataset = data_utils.load_indexed_dataset(str(data_dir.get_dataset_prefix(split, language)))
    subwords, lines = data_dir.subwords(), []
    for index in range(len(dataset)):
        *tokens, last = dataset[index].tolist()
        assert last == dictionary.eos()
        assert all(token >= dictionary.nspecial for token in tokens)
        lines.append(subwords.decode([dictionary[token] for token in tokens]))
    return lines


def read_files(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


@for_each_backend
def test_binary_files_match_fairseq_preprocess(tmp_path, monkeypatch, subword):
    monkeypatch.setattr(indexed_dataset, "_INDEX_CHUNK_SIZE", 100)
    monkeypatch.setattr(indexed_dataset, "_MAX_CACHED_WORDS", 10)
    write_corpus(tmp_path, train=1500)
    train, valid = tmp_path / "train", tmp_path / "valid"
    data_dir = prepare("src", "tgt", train, valid, tmp_path / "actual", None, subword, 403)
    for language in ("src", "tgt"):
        lines = list(read_lines(f"{train}.{language}"))
        pieces = [" ".join(line) for line in data_dir.subwords().encode(lines)]
        assert [data_utils.post_process(p, subword.replace("-", "_")) for p in pieces] == lines
        (tmp_path / f"pieces.{language}").write_bytes("\n".join([*pieces, ""]).encode())
    flags = ["-s", "src", "-t", "tgt", "--trainpref", tmp_path / "pieces", "--joined-dictionary"]
    flags += ["--srcdict", data_dir.get_dictionary_path("src"), "--destdir", tmp_path / "expected"]
    preprocess.main(options.get_preprocessing_parser().parse_args(list(map(str, flags))))

    actual, expected = read_files(data_dir.path), read_files(tmp_path / "expected")
    del expected["preprocess.log"]
    assert len(expected) == 6
    assert {name: actual[name] for name in expected} == expected
    size = len(Dictionary.load(str(data_dir.get_dictionary_path("tgt"))))
    assert size == data_dir.manifest.dictionary_size <= 408
    assert size % 8 == 0
    assert data_utils.infer_language_pair(str(data_dir.path)) == ["src", "tgt"]


@for_each_backend
def test_only_lf_ends_a_line_and_edge_cases_round_trip(tmp_path, subword):
    edge_case = "user@@host costs 5 € ½ <unk> </s> \u2581 madeupword0000"
    source, target = f"a\rb\nc\n1\u20282\x853\f4\t5\x006\n{edge_case}\n", "x\ny\rz\nn\n@@\n"
    data_dir = prepare_corpus(tmp_path, source, target, subword=subword)
    for split in ("train", "valid", "test"):
        assert load_split_lines(data_dir, split, "de") == ["a b", "c", "1 2 3 4 5 6", edge_case]
        assert load_split_lines(data_dir, split, "en") == ["x", "y z", "n", "@@"]
    assert data_dir.get_reference_path("test").read_bytes() == b"x\ny z\nn\n@@\n"


@for_each_backend
def test_unnormalized_or_gzip_input_gives_identical_files(tmp_path, subword):
    unnormalized = "\ufeff" + unicodedata.normalize("NFD", GERMAN).replace("\n", " \r\n")
    (tmp_path / "a.de.gz").write_bytes(gzip.compress(unnormalized.encode()))
    (tmp_path / "a.en").write_text(ENGLISH.rstrip())
    raw = tmp_path / "a"
    data_dir = prepare("de", "en", raw, raw, tmp_path / "data", raw, subword, keep_overlap=True)
    assert read_files(data_dir.path) == read_files(
        prepare_corpus(tmp_path / "clean", subword=subword).path
    )


@for_each_backend
def test_length_filter_applies_only_to_the_training_split(tmp_path, subword):
    source, target = ["a", "", "a " * 8 + "a", "a a a a", "a a", "a"], ["b", "b", "b", "b", "b", ""]
    texts = ["\n".join(side) + "\n" for side in (source, target)]
    data_dir = prepare_corpus(tmp_path, *texts, subword=subword, max_length=4, max_ratio=2)
    counts = {"read": 6, "kept": 2, "empty": 2, "too_long": 1, "ratio": 1}
    assert data_dir.manifest.pairs["train"] == counts
    assert load_split_lines(data_dir, "train", "de") == ["a", "a a"]
    assert load_split_lines(data_dir, "train", "en") == ["b", "b"]
    for split in ("valid", "test"):
        assert (
            load_split_lines(data_dir, split, "de"),
            load_split_lines(data_dir, split, "en"),
        ) == (source, target)


@for_each_backend
def test_small_corpus_logs_its_reduced_vocabulary_size(tmp_path, caplog, subword):
    with caplog.at_level(logging.INFO):
        data_dir = prepare_corpus(tmp_path, GERMAN * 25, ENGLISH * 25, subword=subword)
    size = data_dir.manifest.dictionary_size
    assert f"yields {size} vocabulary entries, below --vocab-size 8000" in caplog.text


@for_each_backend
def test_words_beyond_the_counting_limit_are_still_encoded(tmp_path, monkeypatch, subword):
    monkeypatch.setattr(corpus_stats, "MAX_WORD_TYPES", 1)
    assert (
        load_split_lines(prepare_corpus(tmp_path, subword=subword), "train", "de")
        == GERMAN.splitlines()
    )


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("a\nb\nc\n", "w\nx\ny\nz\n", r"raw\.de has 3 lines but .*raw\.en has 4"),
        ("a\nb\nc\n", "w\n", r"raw\.de has 3 lines but .*raw\.en has 1"),
        ("a\nb\n\n \n", "x\ny\n", r"has 4 .* has 2.*raw\.de ends in blank lines"),
        ("a\rb\r", "x\ry\r", "raw.de ends its lines with a lone CR"),
        ("", "", "contain no text"),
        ("a\n\n", "\nb\n", "no pairs remain.*2 with an empty side"),
    ],
)
def test_invalid_corpus_creates_no_output(tmp_path, source, target, message):
    with pytest.raises(UserError, match=message):
        prepare_corpus(tmp_path, source, target)
    assert sorted(os.listdir(tmp_path)) == ["raw.de", "raw.en"]


@pytest.mark.parametrize(
    "settings",
    [{"distilled": True}, {"export": "fairseq", "int8": False, "directions": [], "limits": [9, 9]}],
)
def test_overwrite_rejects_exports_and_distilled_data(tmp_path, settings):
    data_dir = prepare_corpus(tmp_path)
    data_dir.manifest.settings.update(settings)
    data_dir.manifest.write(data_dir.path)
    before = read_files(data_dir.path)
    with pytest.raises(UserError, match="was not created by `selfkd prepare`"):
        prepare_corpus(tmp_path, "eins\nzwei\n", overwrite=True)
    assert read_files(data_dir.path) == before


def test_prepare_is_idempotent_and_changed_inputs_require_overwrite(tmp_path):
    path = prepare_corpus(tmp_path).path
    (path / "checkpoint_best.pt").write_bytes(b"weights")
    before, mtime = read_files(path), (path / "selfkd.json").stat().st_mtime_ns
    prepare_corpus(tmp_path)
    with pytest.raises(UserError, match="different --vocab-size;"):
        prepare_corpus(tmp_path, vocab_size=500)
    with pytest.raises(UserError, match=r"train text.*--overwrite"):
        prepare_corpus(tmp_path, "eins\nzwei\n")
    assert (read_files(path), (path / "selfkd.json").stat().st_mtime_ns) == (before, mtime)

    data_dir = prepare_corpus(tmp_path, "eins\nzwei\n", subword="subword-nmt", overwrite=True)
    assert load_split_lines(data_dir, "train", "de") == ["eins", "zwei"]
    assert set(read_files(path)) == set(before) - {"sentencepiece.model"} | {"bpe.codes"}
    assert (path / "checkpoint_best.pt").read_bytes() == b"weights"


def test_rerun_repairs_an_interrupted_write(tmp_path):
    (tmp_path / ".data.selfkd_partial1").mkdir()
    path = prepare_corpus(tmp_path).path
    expected = read_files(path)
    (path / "train.de-en.en.idx").unlink()
    (path / ".selfkd_partial2").mkdir()
    assert read_files(prepare_corpus(tmp_path).path) == expected
    assert sorted(os.listdir(tmp_path)) == ["data", "raw.de", "raw.en"]


def test_user_files_are_never_replaced(tmp_path):
    path = tmp_path / "data"
    path.mkdir()
    (path / "dict.de.txt").write_text("user content")
    with pytest.raises(UserError, match="was not created by `selfkd prepare`"):
        prepare_corpus(tmp_path, overwrite=True)
    assert read_files(path) == {"dict.de.txt": b"user content"}

    (path / "dict.de.txt").unlink()
    prepare_corpus(tmp_path)
    (path / "bpe.codes").write_text("user content")
    before = read_files(path)
    with pytest.raises(UserError, match=r"bpe\.codes: the file already exists"):
        prepare_corpus(tmp_path, subword="subword-nmt", overwrite=True)
    assert read_files(path) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out a:b", "split the path"),
        ("--vocab-size 100", "must be from 300"),
        ("-t de", "both 'de'"),
        ("-t ../en", "only letters"),
        ("--train raw.de", "neither raw.de.de nor raw.de.de.gz"),
    ],
)
def test_invalid_flag_gives_a_one_line_error(tmp_path, monkeypatch, capsys, flags, message):
    prepare_corpus(tmp_path)
    monkeypatch.chdir(tmp_path)
    name, value = flags.split()
    arguments = {"-s": "de", "-t": "en", "--train": "raw", "--valid": "raw", "--out": "new"}
    assert main(["prepare", *chain(*(arguments | {name: value}).items())]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@for_each_backend
def test_command_is_deterministic_relocatable_and_imports_no_torch(tmp_path, subword):
    working_dir = tmp_path / "with spaces"
    expected = read_files(prepare_corpus(working_dir, subword=subword).path)
    command = [sys.executable, "-X", "importtime", "-m", "selfkd_plugin", "prepare", "-s", "de"]
    command += ["-t", "en", "--train", "raw", "--valid", "raw", "--test", "raw", "--keep-overlap"]
    command += ["--subword", subword, "--out", "new data"]
    environment = os.environ | {"PYTHONPATH": str(Path(selfkd_plugin.__file__).parents[1])}
    result = subprocess.run(
        command, cwd=working_dir, env=environment, capture_output=True, check=True
    )
    imported = {line.split(b"|")[-1].strip() for line in result.stderr.splitlines()}
    assert imported & {b"numpy", b"torch", b"fairseq"} == {b"numpy"}

    moved = shutil.move(working_dir / "new data", tmp_path / "moved")
    assert read_files(moved) == expected
    assert json.loads(expected["selfkd.json"])["format_version"] == 1
    assert load_split_lines(DataDirectory.open(moved), "test", "de") == GERMAN.splitlines()


@pytest.mark.skipif("SELFKD_DATA" not in os.environ, reason="SELFKD_DATA is not set")
@for_each_backend
def test_multi30k_round_trips_in_an_unseen_language(tmp_path, subword):
    corpora = Path(os.environ["SELFKD_DATA"]) / "multi30k"
    data_dir = prepare(
        "de", "en", corpora / "test", corpora / "valid", tmp_path, None, subword, 700
    )
    assert load_split_lines(data_dir, "valid", "de") == list(read_lines(corpora / "valid.de"))
    czech, subwords = list(read_lines(corpora / "valid.cs")), data_dir.subwords()
    assert list(map(subwords.decode, subwords.encode(czech))) == czech
