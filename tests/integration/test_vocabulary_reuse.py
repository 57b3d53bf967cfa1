"""`selfkd prepare --vocab-from`."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from fairseq import options
from fairseq_cli import preprocess

from checkpoint_helpers import unpack_stored_models
from corpus_helpers import read_files, read_pieces, read_split, run_prepare, write_prefix
from selfkd_plugin import Translator
from selfkd_plugin.cli.main import main
from selfkd_plugin.tasks.multilingual import MultilingualTask
from selfkd_plugin.text.data_directory import DataDirectory
from selfkd_plugin.text.reading import read_lines
from selfkd_plugin.text.subwords import load_external_model

LANGUAGES = "-s src -t tgt"
SPLITS = "--train text/train --valid text/valid"


@pytest.fixture(autouse=True)
def unpack_stored_files(tmp_path, monkeypatch):
    unpack_stored_models(tmp_path)
    monkeypatch.chdir(tmp_path)


def translate_input(data, checkpoint, **keywords):
    translator = Translator(data, checkpoint, cpu=True, beam=1, precision="fp32", **keywords)
    return translator.translate(list(read_lines("input.src")))


def run_fairseq_preprocess(model):
    """Write `external`, with one dictionary for each language."""
    subwords = load_external_model(Path(model))
    for language in "src", "tgt":
        encoded = subwords.encode(list(read_lines(f"text/train.{language}")))
        Path(f"pieces.{language}").write_text("".join(" ".join(line) + "\n" for line in encoded))
    flags = f"{LANGUAGES} --trainpref pieces --destdir external"
    preprocess.main(options.get_preprocessing_parser().parse_args(flags.split()))


@pytest.mark.parametrize("origin", ["data", "data-nmt", "data-distilled"])
def test_same_text_gives_the_same_binaries(origin):
    assert run_prepare(f"{SPLITS} --vocab-from {origin} --keep-overlap", "out", LANGUAGES) == 0
    expected = origin.removesuffix("-distilled")
    for pattern in "dict.*", "train.*", "valid.*", "*.model", "*.codes":
        assert read_files("out", pattern) == read_files(expected, pattern)


@pytest.mark.parametrize("origin", ["data", "export-fairseq", "export-ctranslate2"])
def test_new_tagged_text_keeps_the_dictionary_and_its_missing_characters_are_reported(
    origin, capsys
):
    pairs = [("ж 京都 ж", "ж"), ("a", "b")]
    write_prefix("new", pairs, ("src", "tgt"))
    flags = f"--train new --tag new --valid text/valid --vocab-from {origin}"
    assert run_prepare(flags, "out", LANGUAGES) == 0
    assert "encoded as bytes: 'ж' (3), '京' (1), '都' (1)" in capsys.readouterr().err
    assert read_split("out", "train") == pairs
    assert read_files("out", "dict.*") == read_files("data", "dict.*")
    if origin == "data":
        command = "export out --path checkpoints/average.pt --format fairseq --out export"
        assert main(command.split()) == 0
        assert DataDirectory.open("export").tags == {"new": "<0x02>"}
        flags = flags.replace("--tag new", "--tag newer").replace("from data", "from export")
        assert run_prepare(flags, "second", LANGUAGES) == 0
        assert DataDirectory.open("second").tags == {"new": "<0x02>", "newer": "<0x03>"}


@pytest.mark.parametrize("languages", [LANGUAGES, "--pairs src-tgt"])
def test_multilingual_checkpoint_works_with_one_of_its_pairs(languages):
    assert run_prepare(f"{SPLITS} --vocab-from data-multi", "out", languages) == 0
    actual = translate_input("out", "checkpoints/multi/checkpoint_last.pt", target="tgt")
    assert actual == Path("expected/multi-tgt.txt").read_text().splitlines()


def test_multilingual_export_gives_the_dictionaries_of_its_data():
    exported = Path("export")
    exported.mkdir()
    manifest = DataDirectory.open("data-multi", "src", "tgt").manifest
    settings = {"export": "fairseq", "directions": [["src", "tgt"]], "limits": [9, 9]}
    replace(manifest, settings=settings).write(exported)
    shutil.copy("data-multi/sentencepiece.model", exported)
    for language in "src", "tgt":
        dictionary = MultilingualTask.load_dictionary("data-multi/dict.src.txt")
        dictionary.save(f"export/dict.{language}.txt")
    assert run_prepare(f"{SPLITS} --vocab-from export", "out", LANGUAGES) == 0
    assert read_files("out", "dict.*") == read_files("data-multi", "dict.*")


@pytest.mark.parametrize("model", ["data/sentencepiece.model", "data-nmt/bpe.codes"])
def test_fairseq_preprocess_directory_is_reproduced_and_unknown_pieces_are_counted(model, capsys):
    run_fairseq_preprocess(model)
    write_prefix("new", [("ж", "ж ж")], ("src", "tgt"))
    flags = f"--valid new --vocab-from external --subword-model {model}"
    assert run_prepare(f"--train text/train {flags}", "out", LANGUAGES) == 0
    assert "which are encoded as <unk>" in capsys.readouterr().err
    assert "<unk>" in read_pieces("out", "valid")[0]
    for pattern in "dict.*", "train.*":
        assert read_files("out", pattern) == read_files("external", pattern)

    assert run_prepare(f"--train external --tag old {flags}", "mixed", LANGUAGES) == 0
    tag = DataDirectory.open("mixed").get_tag_symbol("old")
    assert read_pieces("mixed", "train") == [[tag, *line] for line in read_pieces("out", "train")]
    assert run_prepare(f"{SPLITS} --vocab-from out", "second", LANGUAGES) == 0
    assert read_files("second", "*.model") == read_files("out", "*.model")


def test_moses_tokenises_raw_text_once_and_is_inherited():
    write_prefix("tokenised", [("it &apos;s a dog .", "it &apos;s a dog .")] * 3, ("fr", "en"))
    write_prefix("raw", [("A dog.", "It's a dog.")], ("fr", "en"))
    languages, flags = "-s fr -t en", "--valid raw --keep-overlap"
    assert run_prepare(f"--train tokenised {flags} --moses", "old", languages) == 0
    assert DataDirectory.open("old").manifest.settings["moses"]
    update = f"--train tokenised {flags} --moses --test raw --update-test"
    assert run_prepare(update, "old", languages) == 0
    assert read_split("old", "test") == [("A dog.", "It's a dog.")]
    flags += " --train raw --train old"
    assert run_prepare(f"{flags} --vocab-from old --moses", "out", languages) == 0
    assert [target for _, target in read_split("out", "train")] == ["it &apos;s a dog ."] * 4
    assert Path("out/reference.valid.en").read_text() == "It's a dog.\n"
    assert run_prepare(f"{flags} --vocab-from out", "second", languages) == 0
    assert read_files("second") == read_files("out")
    assert run_prepare(f"{flags} --vocab-from out --no-moses", "third", languages) == 0
    assert read_split("third", "valid") == [("A dog.", "It's a dog.")]


def test_new_language_needs_a_joint_dictionary(capsys):
    assert run_prepare(f"{SPLITS} --vocab-from data", "out", "-s src -t rev") == 0
    assert Path("out/dict.rev.txt").read_bytes() == Path("data/dict.src.txt").read_bytes()
    run_fairseq_preprocess("data-nmt/bpe.codes")
    flags = f"{SPLITS} --vocab-from external --subword-model data-nmt/bpe.codes"
    assert run_prepare(flags, "second", "-s src -t rev") == 1
    assert "has no dictionary for rev, and no joint one" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "out", "message"),
    [
        ("data --vocab-size 500", "out", "--vocab-size 500 cannot be combined with --vocab-from"),
        ("data --subword subword-nmt", "out", "--subword subword-nmt cannot be combined"),
        ("text", "out", "--vocab-from text has no dict.LANG.txt"),
        ("data --subword-model data-nmt/bpe.codes", "out", "omit --subword-model"),
        ("data --overwrite", "data", "--out data would replace the input"),
    ],
)
def test_invalid_use_is_rejected_and_changes_nothing(capsys, flags, out, message):
    before = read_files("data")
    assert run_prepare(f"{SPLITS} --vocab-from {flags}", out, LANGUAGES) == 1
    assert message in capsys.readouterr().err
    assert read_files("data") == before
    assert not Path("out").exists()
