"""The translating commands lose neither input text nor files."""

import json
import shutil
import sys

import numpy as np
import pytest
import sentencepiece
from fairseq import options
from fairseq_cli import preprocess
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import checkpoint_helpers
from selfkd_plugin import Translator
from selfkd_plugin.cli.main import main
from selfkd_plugin.errors import UserError
from selfkd_plugin.export.formats import FORMATS
from selfkd_plugin.io.locks import lock_output
from selfkd_plugin.workflows import distill as distill_module
from selfkd_plugin.workflows.export import export

GREEDY_OPTIONS = {"beam": 1, "precision": "fp32", "cpu": True}


@pytest.fixture(scope="module")
def sentences(demo_run):
    return (demo_run[0] / "synthetic" / "test.src").read_text().splitlines()[:6]


@pytest.fixture
def workspace(model_paths, tmp_path, monkeypatch):
    """A working directory with copies of the data directory and the model."""
    shutil.copytree(model_paths[0], tmp_path / "data")
    for name in "model.pt", "other.pt":
        shutil.copy(model_paths[1], tmp_path / name)
    (tmp_path / "input.txt").write_text("Lo kano videt.\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_sentences_are_translated_separately(translator, sentences):
    expected = " ".join(translator.translate(sentences))
    assert translator.translate([" ".join(sentences)]) == [expected]


def test_line_longer_than_the_training_sources_is_split(model_paths, sentences):
    translator = Translator(*model_paths, **GREEDY_OPTIONS)
    assert_sentences_are_translated_separately(translator, sentences)
    quoted = [f'"{sentences[0]}', *sentences[1:-1], f'{sentences[-1]}"']
    assert_sentences_are_translated_separately(translator, quoted)


@pytest.mark.parametrize("format", FORMATS)
def test_export_splits_long_lines_with_or_without_a_stored_length(
    model_paths, sentences, tmp_path, format
):
    translator = Translator(export(*model_paths, tmp_path, format), **GREEDY_OPTIONS)
    assert translator.engine.training_length == Translator(*model_paths).engine.training_length
    assert_sentences_are_translated_separately(translator, sentences)
    manifest = json.loads((tmp_path / "selfkd.json").read_text())
    del manifest["settings"]["training_length"]  # as selfkd_plugin 0.2.0 exported it
    (tmp_path / "selfkd.json").write_text(json.dumps(manifest))
    assert_sentences_are_translated_separately(Translator(tmp_path, **GREEDY_OPTIONS), sentences)


@pytest.mark.parametrize("implementation", ["mmap", "lazy"])
def test_fairseq_preprocess_directory_splits_long_lines_and_counts_unknown_pieces(
    model_paths, sentences, tmp_path, caplog, implementation
):
    model = model_paths[0] / "sentencepiece.model"
    encoded = sentencepiece.SentencePieceProcessor(str(model)).encode(sentences, out_type=str)
    for language in "src", "tgt":
        (tmp_path / f"text.{language}").write_text("".join(f"{' '.join(x)}\n" for x in encoded))
    flags = f"-s src -t tgt --joined-dictionary --dataset-impl {implementation}".split()
    flags += ["--trainpref", str(tmp_path / "text"), "--destdir", str(tmp_path / "data")]
    flags += ["--srcdict", str(model_paths[0] / "dict.src.txt")]
    preprocess.main(options.get_preprocessing_parser().parse_args(flags))
    translator = Translator(
        tmp_path / "data", model_paths[1], subword_model=model, **GREEDY_OPTIONS
    )
    assert translator.engine.training_length == max(map(len, encoded))
    assert_sentences_are_translated_separately(translator, sentences)
    distill_module.distill(
        tmp_path / "data", model_paths[1], tmp_path / "distilled", **GREEDY_OPTIONS
    )
    assert json.loads((tmp_path / "distilled/distilled.json").read_text())["num_pairs"] == 6

    assert "<unk>" not in caplog.text
    proto = ModelProto.FromString(model.read_bytes())
    proto.pieces.add(piece="€", score=-1e6)  # in the model, but not in the dictionary
    (tmp_path / "external.model").write_bytes(proto.SerializeToString())
    translator = Translator(
        tmp_path / "data", model_paths[1], subword_model=tmp_path / "external.model"
    )
    translator.translate([sentences[0], "€ €"])
    assert f"2 of {len(encoded[0]) + 4} input subwords are not in the dictionary" in caplog.text
    assert "line 2: '€'" in caplog.text


def test_split_sentences_applies_to_short_lines(workspace, capsys):
    translator, line = Translator("data", "model.pt", **GREEDY_OPTIONS), "Lo kano. La kato."
    expected = " ".join(translator.translate(["Lo kano.", "La kato."]))
    assert translator.translate([line]) != [expected]
    (workspace / "input.txt").write_text(line)
    flags = "--path model.pt --beam 1 --precision fp32 --input input.txt --split-sentences"
    assert main(["translate", "data", *flags.split()]) == 0
    assert capsys.readouterr().out == f"{expected}\n"


def test_line_of_invisible_characters_gives_an_empty_line(model_paths):
    assert Translator(*model_paths).translate(["\u200b", "\xad", "\u2060 \u200e"]) == ["", "", ""]


@pytest.mark.parametrize("format", FORMATS)
def test_export_holds_no_path_of_an_external_sentencepiece_model(workspace, format):
    (workspace / "data" / "selfkd.json").unlink()
    proto = ModelProto.FromString((workspace / "data" / "sentencepiece.model").read_bytes())
    proto.trainer_spec.input.append(str(workspace / "train.txt"))
    proto.trainer_spec.model_prefix = str(workspace / "external")
    (workspace / "external.model").write_bytes(proto.SerializeToString())
    export("data", "model.pt", "export", format, subword_model="external.model")
    for path, content in read_files(workspace / "export").items():
        assert str(workspace).encode() not in content, path


@pytest.mark.parametrize(
    ("command", "link", "protected"),
    [
        ("translate data --path model.pt --output model.pt", None, None),
        ("translate data --path model.pt --output other.pt", None, None),
        ("translate data --path model.pt --output input.txt", None, None),  # on stdin
        ("translate data --path model.pt --output data/reference.test.tgt", None, None),
        ("translate data --path model.pt --subword-model codes --output link", "link", "codes"),
        ("translate data --path model.pt:other.pt --output link", "link", "other.pt"),
        ("translate data --path model.pt --split valid test --output .", "test.hyp", "model.pt"),
        ("analyze length data --path model.pt --out link.png", "link.png", "model.pt"),
        ("analyze probe data --path model.pt --out link.png", "link.png", "data/dict.src.txt"),
        ("distill data --path model.pt --out link", "link", "data"),
    ],
)
def test_output_never_replaces_a_protected_file(
    workspace, monkeypatch, capsys, command, link, protected
):
    (workspace / "codes").write_text("a b\n")
    if link:
        (workspace / link).symlink_to(protected)
    before = read_files(workspace)
    with open("input.txt") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert main(command.split()) == 1
    assert "would replace" in capsys.readouterr().err.splitlines()[-1]
    assert read_files(workspace) == before


def test_export_never_replaces_its_input_checkpoint(workspace):
    export("data", "model.pt", "export")
    with pytest.raises(UserError, match="would replace the input"):
        export("data", "export/model.pt", "export", "ctranslate2")
    assert (workspace / "export" / "model.pt").is_file()


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("translate data --input input.txt --output out", "out"),
        ("translate data --split test --output out", "out/test.hyp"),
        ("distill data --out out", "out"),
        ("export data --format fairseq --out out", "out"),
        ("analyze length data --out out.png", "out.png"),
        ("analyze hints data --teacher-path model.pt --sentence Lo --out out.png", "out.png"),
    ],
)
def test_second_writer_is_rejected(workspace, capsys, command, output):
    with lock_output(output):
        assert main([*command.split(), "--path", "model.pt"]) == 1
    assert "another process is writing" in capsys.readouterr().err
    assert not (workspace / output).exists()


@pytest.mark.parametrize(("name", "value"), [("lenpen", 400), ("candidates", 100_000_000)])
def test_option_out_of_range_is_rejected_before_the_checkpoint_is_read(model_paths, name, value):
    with pytest.raises(UserError, match=f"--{name} must be .* from .* to .*, got {value}"):
        Translator(model_paths[0], "absent.pt", **{name: value})


def test_resumed_chunk_with_a_truncated_translation_gets_the_original_target(
    workspace, monkeypatch
):
    def write_chunk_of_earlier_release(job, devices, starts):
        """Copy each source, but reach the length limit on the second."""
        targets = [source.tolist() for source, _ in originals]
        targets[1] = [10] * (3 * len(targets[1]) + 20) + [2]
        np.concatenate(targets).astype("<u2").tofile(job.get_chunk_path(0))

    originals = checkpoint_helpers.load_training_pairs(workspace / "data")
    monkeypatch.setattr(distill_module, "translate_chunks", write_chunk_of_earlier_release)
    distill_module.distill("data", "model.pt", "out")
    actual = [
        target.tolist() for _, target in checkpoint_helpers.load_training_pairs(workspace / "out")
    ]
    assert actual == [pair[index == 1].tolist() for index, pair in enumerate(originals)]
    assert json.loads((workspace / "out/distilled.json").read_text())["num_original_targets"] == 1
