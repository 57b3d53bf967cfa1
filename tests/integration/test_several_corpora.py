"""Corpus files, weights, tags, --valid-size and --clean."""

import json
import lzma
import shlex
from collections import Counter
from pathlib import Path

import pytest

from corpus_helpers import (
    make_pairs,
    read_files,
    read_pieces,
    read_split,
    run_prepare,
    write_prefix,
)
from selfkd_plugin.cli.main import main
from selfkd_plugin.text import corpus_sources
from selfkd_plugin.text.data_directory import DataDirectory
from selfkd_plugin.text.overlap import find_overlap
from selfkd_plugin.text.raw import RawText
from selfkd_plugin.workflows.experiment import run
from selfkd_plugin.workflows.prepare import prepare

A, B, VALID = make_pairs("a", 40), make_pairs("b", 20), make_pairs("v", 3)


@pytest.fixture(autouse=True)
def write_corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for prefix, pairs in ("a", A), ("b", B), ("valid", VALID):
        write_prefix(prefix, pairs)


def write_rows(path, rows, separator="\t"):
    Path(path).write_text("".join(separator.join(row) + "\n" for row in rows), "utf-8")


def get_train_counts(path="out"):
    return DataDirectory.open(path).manifest.pairs["train"]


def test_same_pairs_give_the_same_directory_in_every_form():
    write_rows("a.tsv", A)
    write_rows("a.csv", [("id", "EN", "de-DE"), *(("7", en, de) for de, en in A)], ",")
    rows = (json.dumps({"translation": {"de": de, "en": en}}) for de, en in A)
    Path("a.jsonl").write_text("\n".join(rows))
    write_rows("valid.tsv", VALID)
    for language in "de", "en":
        Path(f"xz.{language}.xz").write_bytes(lzma.compress(Path(f"a.{language}").read_bytes()))
    assert run_prepare("--train a --valid valid", "expected") == 0
    for index, train in enumerate(["a.tsv", "a.csv", "a.jsonl", "xz", "expected"]):
        assert run_prepare(f"--train {train} --valid valid.tsv", f"out{index}") == 0
        assert read_files(f"out{index}") == read_files("expected")


def test_one_columns_flag_applies_to_every_file_and_several_to_their_own():
    for name, pairs in ("a", A), ("valid", VALID):
        write_rows(f"{name}.tsv", [("x", "y", "z"), *((en, "-", de) for de, en in pairs)])
    write_rows("other.tsv", [("p", "q", "r"), *(("-", *pair) for pair in VALID)])
    assert run_prepare("--train a.tsv --train b --valid valid.tsv --columns z x") == 0
    assert (read_split("out", "train"), read_split("out", "valid")) == (A + B, VALID)
    flags = "--train a.tsv --columns z x --train b --valid other.tsv --columns q r"
    assert run_prepare(flags, "own") == 0
    assert read_files("own") == read_files("out")


def test_corpus_file_is_parsed_once(monkeypatch):
    calls = []
    monkeypatch.setattr(corpus_sources, "read_corpus_pairs", lambda *args: calls.append(args) or A)
    Path("a.tmx").touch()
    assert run_prepare("--train a.tmx --clean --valid-size 5") == 0
    assert (len(calls), get_train_counts()["kept"]) == (1, 35)


@pytest.mark.parametrize(
    ("weight", "expected"), [(0.25, {1: 10}), (2, {2: 40}), (2.1, {2: 36, 3: 4})]
)
def test_weight_is_the_number_of_copies(weight, expected):
    assert run_prepare(f"--train a --weight {weight} --train b --valid valid") == 0
    copies = Counter(read_split("out", "train"))
    assert Counter(copies[pair] for pair in A if pair in copies) == expected
    assert [copies[pair] for pair in B] == [1] * len(B)
    assert get_train_counts()["written"] == copies.total()


@pytest.mark.parametrize("flags", ["--weight 0.5 --valid valid", "--valid-size 10"])
def test_sample_depends_only_on_the_seed(flags):
    for out, seed in ("first", ""), ("second", "--data-seed 1"), ("third", "--data-seed 2"):
        assert run_prepare(f"--train a {flags} {seed}", out) == 0
    assert read_files("first") == read_files("second")
    assert read_split("first", "train") != read_split("third", "train")


@pytest.mark.parametrize("subword", ["sentencepiece", "subword-nmt"])
def test_tag_starts_only_the_sources_of_its_corpus(subword):
    write_prefix("plain", [("<0x02> \x02 <0x02>@@ bt", "<0x02>"), *A])
    flags = "--train plain --train b --tag bt --valid valid --test b --tag bt --keep-overlap"
    assert run_prepare(f"{flags} --subword {subword}") == 0
    data_dir = DataDirectory.open("out")
    symbol, sources = data_dir.get_tag_symbol("bt"), read_pieces("out", "train")
    assert [source.count(symbol) for source in sources] == [0] * 41 + [1] * 20
    assert {source[0] for source in sources[41:]} == {symbol}
    assert not any(symbol in target for target in read_pieces("out", "train", "target"))
    assert read_split("out", "train")[41:] == B
    assert [data_dir.read_split_tag(split) for split in ("valid", "test")] == [None, "bt"]


def test_overlap_is_found_across_tags():
    write_prefix("test", [B[0], VALID[0]])
    assert run_prepare("--train b --tag bt --valid valid --test test --keep-overlap") == 0
    assert find_overlap(DataDirectory.open("out"), "test") == [True, False]


def test_data_directory_as_a_corpus_keeps_its_tags_and_is_sampled():
    assert run_prepare("--train a --train b --tag bt --valid valid", "old") == 0
    write_prefix("new", make_pairs("n", 5))
    assert run_prepare("--train new --tag n --train old --weight 0.5 --valid old") == 0
    pairs, tags = read_split("out", "train"), DataDirectory.open("out").tags
    assert len(set(pairs[5:]) & {*A, *B}) == len(pairs[5:]) == 30
    is_tagged = [source[0] == tags["bt"] for source in read_pieces("out", "train")]
    assert any(is_tagged)
    assert is_tagged == [pair in B for pair in pairs]
    assert read_split("out", "valid") == VALID


def test_held_out_pairs_are_distinct_and_leave_every_corpus():
    write_prefix("repeated", [*A, *A, ("", "empty"), ("lang " * 300, "long")])
    flags = "--train repeated --weight 2 --train a --train b --valid-size 30 --keep-overlap"
    assert run_prepare(flags) == 0
    valid, train = read_split("out", "valid"), set(read_split("out", "train"))
    assert len(set(valid) & set(A)) == len(valid) == 30
    assert train == {*A, *B} - set(valid)
    assert Path("out/reference.valid.en").read_text().splitlines() == [en for _, en in valid]
    assert get_train_counts()["held_out"] == 90


def test_multilingual_corpora_may_each_have_some_pairs():
    write_rows("all.tsv", [("de", "en", "fr"), *((de, en, f"le {en}") for de, en in A)])
    flags = "--train all.tsv --train b --valid-size 4 --clean"
    assert run_prepare(flags, languages="--pairs de-en fr-en") == 0
    counts = DataDirectory.open("out", "de", "en").manifest.pairs
    expected = {"valid.de-en": 4, "train.de-en": 56, "valid.fr-en": 4, "train.fr-en": 36}
    assert {name: counts[name]["kept"] for name in counts} == expected


def test_clean_counts_and_lists_each_removed_pair(capsys):
    dirty = [A[3], ("Copyright ACME", "copyright Acme"), ("Ja.", "word " * 11 + "end"), ("", "")]
    write_prefix("dirty", [*dirty, ("Ja.", "Yes, I do."), ("", ""), *B])
    assert run_prepare("--train a --train dirty --train b --valid valid --clean") == 0
    assert read_split("out", "train") == [*A, ("Ja.", "Yes, I do."), *B]
    expected = {"read": 86, "duplicate": 21, "copy": 1, "length_ratio": 1, "empty": 2, "kept": 61}
    assert expected.items() <= get_train_counts().items()
    assert "21 duplicates, 1 untranslated copies, 1 with an extreme" in capsys.readouterr().err
    rows = [line.split("\t") for line in Path("out/removed.tsv").read_text().splitlines()]
    assert rows[:5] == [
        ["reason", "corpus", "pair", "de", "en"],
        ["duplicate", "dirty.de", "1", *dirty[0]],
        ["copy", "dirty.de", "2", *dirty[1]],
        ["length_ratio", "dirty.de", "3", *dirty[2]],
        ["duplicate", "b.de", "1", *B[0]],
    ]
    assert len(rows) == 24


def test_clean_keeps_translations_in_a_script_without_spaces(corpora_dir):
    prefix = corpora_dir / "kftt" / "train"
    text = RawText([("ja", "en")], prefix, prefix, clean=True)
    _, train = text.load_splits()
    assert 0 < train.removed_counts["length_ratio"] < 0.02 * 15_000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--weight 2 --train a --valid valid", "--weight: must follow the corpus"),
        ("--train a --weight 2 --weight 3 --valid valid", "--weight: given twice for a"),
        ("--train a --weight 0 --valid valid", "--weight must be > 0"),
        ("--train a --valid valid --weight 2", "--weight 2 must follow a --train"),
        ("--train a --tag 'a b' --valid valid", "--tag 'a b' may contain only"),
        ("--train a --valid valid --tag x", "--tag x of --valid is not the tag of any --train"),
        ("--train a --valid valid --valid-size 2", "exactly one of --valid and --valid-size"),
        ("--train a --valid-size 40", "--valid-size 40 must be below the 40 distinct"),
        ("--train a --valid valid --data-seed 2", "--data-seed 2 needs --valid-size"),
        ("--train a --valid-size 2 --data-seed -1", "--data-seed must be from 0"),
        ("--train a --valid valid --columns x y", "--columns x y needs a corpus file"),
        ("--train a --valid valid --subword-model a.de", "--subword-model a.de needs --vocab-from"),
        ("--train a.de --valid valid", "without the suffix .de"),
        ("--train missing.tsv --valid valid", "missing.tsv does not exist"),
        ("--train a --train empty --valid-size 2", "empty.de and empty.en contain no text"),
    ],
)
def test_invalid_flags_are_rejected_by_name(capsys, flags, message):
    write_prefix("empty", [])
    assert run_prepare(flags) != 0
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not Path("out").exists()


BASE_FLAGS = "--train a --weight 1.5 --train b --tag bt --valid-size 5 --clean"
CHANGES = [
    ("--weight 1.5", "--weight 2", "--weight"),
    ("--tag bt", "", "--tag"),
    ("--valid-size 5", "--valid-size 6", "--valid-size"),
    ("--clean", "", "--clean"),
    ("--clean", "--clean --data-seed 5", "--data-seed"),
    ("--train b", "--train valid", "text"),
]


def test_prepare_notices_each_changed_input(capsys):
    assert run_prepare(BASE_FLAGS) == run_prepare(BASE_FLAGS) == 0
    for old, new, name in CHANGES:
        assert run_prepare(BASE_FLAGS.replace(old, new)) == 1
        assert name in capsys.readouterr().err.splitlines()[-1]


def test_experiment_prepares_as_its_printed_command_and_notices_changes(monkeypatch, capsys):
    def get_arguments(flags):
        return shlex.split(f"experiment -s de -t en {flags} --cpu --out runs")

    def stop_before_training(*_):
        raise KeyboardInterrupt

    prepare("de", "en", ["a", "b"], "valid", "vocabulary")
    prepare("de", "en", "a", "valid", "other")
    base_flags = f"{BASE_FLAGS} --test valid --vocab-from vocabulary"
    assert main([*get_arguments(base_flags), "--dry-run"]) == 0
    command = shlex.split(capsys.readouterr().out.splitlines()[0])
    assert main([*command[1:-1], "printed"]) == 0
    monkeypatch.setattr(run, "run_jobs", stop_before_training)
    assert main(get_arguments(base_flags)) == 130
    assert read_files("runs/data") == read_files("printed")

    assert main([*get_arguments(base_flags), "--dry-run"]) == 0
    assert "selfkd prepare" not in capsys.readouterr().out
    for old, new, name in *CHANGES, ("vocabulary", "other", "--vocab-from"):
        assert main([*get_arguments(base_flags.replace(old, new)), "--dry-run"]) == 1
        error = capsys.readouterr().err.splitlines()[-1]
        assert "was created with different" in error
        assert name in error
