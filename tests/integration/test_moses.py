"""A model of Moses-tokenised text takes and returns raw text, from its directory or an export."""

import gzip
import shlex
import shutil
from collections import Counter

import pytest

from selfkd_plugin import Translator
from selfkd_plugin.cli.main import main
from selfkd_plugin.inference.fairseq_engine import FairseqEngine
from selfkd_plugin.inference.moses import MosesSettings
from selfkd_plugin.inference.subword_engine import SearchResult

RAW_LINE = "It's the \"Black Dog\", isn't it?"
TOKENIZED_LINE = "it &apos;s the &quot; black dog &quot; , isn &apos;t it ?"


def run_command(command):
    assert main(shlex.split(command)) == 0


@pytest.fixture(scope="module")
def model_dir(cli_runner, tmp_path_factory):
    """Holds `data` from `prepare --moses`, `plain`, which lacks the manifest, and a checkpoint."""
    root = tmp_path_factory.mktemp("moses")
    words = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
    for split, lines in (
        ("train", [f"{word} {TOKENIZED_LINE}" for word in words]),
        ("valid", ["a &apos;s ."]),
    ):
        for language in "en_US", "en_GB":
            (root / f"{split}.{language}").write_text("".join(f"{line}\n" for line in lines))
    run_command(
        f"prepare -s en_US -t en_GB --train {root}/train --valid {root}/valid --vocab-size 400 "
        f"--moses --out {root}/data"
    )
    shutil.copytree(root / "data", root / "plain", ignore=shutil.ignore_patterns("selfkd.json"))
    cli_runner.train(root, "--max-update 2 --selfkd-warmup-updates 0", data=root / "data")
    return root


def translate_by_copying(translator, line):
    """Return the text that the model receives for `line`, and the output if it copies that."""
    engine, inputs = translator.engine, []

    def copy_sources(sources):
        inputs.extend(map(engine.load_subwords().decode, sources))
        return [[SearchResult(list(source), None)] for source in sources]

    engine.search_pieces = copy_sources
    outputs = translator.translate([line])
    return (*inputs, *outputs)


@pytest.mark.parametrize("format", [None, "fairseq", "ctranslate2"])
@pytest.mark.parametrize("name", ["data", "plain"])
def test_raw_text_is_tokenized_and_detokenized(model_dir, tmp_path, name, format):
    data, path, options = model_dir / name, model_dir / "checkpoint_last.pt", {}
    if name == "plain":
        options = {"moses": True, "subword_model": data / "sentencepiece.model"}
    if format:
        if format == "ctranslate2":
            pytest.importorskip(format)
        flags = f"--moses --subword-model {options['subword_model']}" if options else ""
        run_command(f"export {data} --path {path} --format {format} --out {tmp_path}/x {flags}")
        data, path, options = tmp_path / "x", None, {}

    translator = Translator(data, path, cpu=True, **options)
    tokenized = Translator(data, path, cpu=True, **(options | {"moses": False}))
    expected = tokenized.rescore([TOKENIZED_LINE], ["the dog , it ?"])[0].score
    assert translator.rescore([RAW_LINE], ["The dog, it?"])[0].score == expected
    assert translate_by_copying(tokenized, TOKENIZED_LINE) == (TOKENIZED_LINE, TOKENIZED_LINE)
    for line in RAW_LINE, RAW_LINE.replace("'", "\u2019"):
        assert translate_by_copying(translator, line) == (TOKENIZED_LINE, RAW_LINE.lower())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("it &apos;s a dog", {"escape", "lowercase", "ascii_quotes"}),
        ("It 's a well @-@ fed \u201c dog \u201d", {"split_hyphens"}),
        ('\u2581" \u2581A \u2581" \u2581& \u2581B', {"ascii_quotes"}),
        ("<0x4A> __EN__ e@@ -@@ mail", {"lowercase"}),
        ("\u72ac \u732b", set()),
    ],
)
def test_settings_follow_the_dictionary(text, expected):
    settings = MosesSettings.from_symbol_counts(Counter(text.split()))
    assert {name for name, value in vars(settings).items() if value} == expected


def test_iwslt14_is_escaped_and_lowercased(corpora_dir):
    with gzip.open(corpora_dir / "iwslt14/valid.en.gz", "rt", encoding="utf-8") as file:
        counts = Counter(file.read().split())
    assert MosesSettings.from_symbol_counts(counts) == MosesSettings(True, False, True, True)


def test_split_is_tokenized_only_if_it_is_stored_raw(model_dir, tmp_path, monkeypatch):
    for language in "en_US", "en_GB":
        (tmp_path / f"train.{language}").write_text("One dog.\n")
        (tmp_path / f"valid.{language}").write_text(f"{RAW_LINE}\n")
    run_command(
        f"prepare -s en_US -t en_GB --train {tmp_path}/train --valid {tmp_path}/valid "
        f"--vocab-from {model_dir}/data --out {tmp_path}/data"
    )
    monkeypatch.setattr(
        FairseqEngine,
        "search_pieces",
        lambda _, sources: [[SearchResult(x, None)] for x in sources],
    )
    for root, expected in (model_dir, "a &apos;s ."), (tmp_path, RAW_LINE.lower()):
        path = model_dir / "checkpoint_last.pt"
        run_command(f"translate {root}/data --path {path} --split valid --output {tmp_path}")
        assert (tmp_path / "valid.hyp").read_text() == f"{expected}\n"


def test_tokenized_references_are_not_tokenized_again(model_dir, tmp_path):
    data = model_dir / "data"
    run_command(
        f"prepare -s en_US -t en_GB --train {data} --valid {data} --vocab-from {data} "
        f"--out {tmp_path}/out"
    )
    name = "valid.en_US-en_GB.en_GB.bin"
    assert (tmp_path / "out" / name).read_bytes() == (data / name).read_bytes()
    assert (tmp_path / "out/reference.valid.en_GB").read_text() == "a's.\n"


def test_distill_applies_text_options_to_the_directory_without_a_manifest(
    model_dir, tmp_path, monkeypatch
):
    teacher_inputs = []

    def copy_sources(engine, sources):
        teacher_inputs.extend(map(engine.load_subwords().decode, sources))
        return [[SearchResult(list(source), None)] for source in sources]

    monkeypatch.setattr(FairseqEngine, "search_pieces", copy_sources)
    for student, teacher in ("data", "plain"), ("plain", "data"):
        teacher_inputs.clear()
        run_command(
            f"distill {model_dir / student} --teacher-data {model_dir / teacher} --cpu --moses "
            f"--path {model_dir}/checkpoint_last.pt --out {tmp_path / student} "
            f"--subword-model {model_dir}/data/sentencepiece.model"
        )
        assert teacher_inputs == (model_dir / "train.en_US").read_text().splitlines()
        name = "train.en_US-en_GB.en_GB.bin"
        assert (tmp_path / student / name).read_bytes() == (model_dir / "data" / name).read_bytes()


def test_moses_flag_tokenizes_the_split_of_another_directory(model_dir, tmp_path, monkeypatch):
    for language in "en_US", "en_GB":
        (tmp_path / f"raw.{language}").write_text(f"{RAW_LINE}\n")
    run_command(
        f"prepare -s en_US -t en_GB --train {tmp_path}/raw --valid {tmp_path}/raw --keep-overlap "
        f"--vocab-size 300 --out {tmp_path}/data"
    )
    monkeypatch.setattr(
        FairseqEngine, "search_pieces", lambda _, lines: [[SearchResult(x, None)] for x in lines]
    )
    run_command(
        f"translate {model_dir}/data --path {model_dir}/checkpoint_last.pt --split valid --moses "
        f"--split-data {tmp_path}/data --output {tmp_path}"
    )
    assert (tmp_path / "valid.hyp").read_text() == f"{RAW_LINE.lower()}\n"
