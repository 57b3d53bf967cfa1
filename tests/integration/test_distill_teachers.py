"""`selfkd distill` on monolingual text, and with teachers that have another vocabulary."""

import json
import shutil
from pathlib import Path

import pytest

from checkpoint_helpers import unpack_stored_models
from selfkd_plugin import Translator
from selfkd_plugin.cli.main import main
from selfkd_plugin.inference.hypotheses import Hypothesis
from selfkd_plugin.io.locks import lock_output
from selfkd_plugin.text.binarized_corpus import open_binarized_corpora
from selfkd_plugin.text.formats import read_corpus_pairs
from selfkd_plugin.text.reading import read_lines, read_pairs
from selfkd_plugin.workflows import distill as distill_module
from selfkd_plugin.workflows import distill_monolingual as monolingual_module
from selfkd_plugin.workflows.distill_monolingual import distill_monolingual
from selfkd_plugin.workflows.prepare import prepare

CHECKPOINT = "checkpoints/adam/checkpoint_last.pt"
ENSEMBLE = f"{CHECKPOINT}:checkpoints/average.pt"
MULTILINGUAL = "checkpoints/multi/checkpoint_last.pt"
GREEDY_OPTIONS = {"beam": 1, "precision": "fp32", "cpu": True}


@pytest.fixture(scope="module")
def stored_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    unpack_stored_models(directory)
    return directory


@pytest.fixture(autouse=True)
def sentences(stored_files, tmp_path, monkeypatch):
    """Work beside the stored models, in chunks of 4 lines. Return the lines of `mono.txt`."""
    shutil.copytree(stored_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for module in distill_module, monolingual_module:
        monkeypatch.setattr(module, "CHUNK_SIZE", 4)
    lines = list(read_lines("text/train.src"))[:10]
    Path("mono.txt").write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return lines


def run_distill(flags):
    return main(["distill", *flags.split(), "--precision", "fp32", "--cpu"])


def read_prefix(prefix, source="src", target="tgt"):
    return list(read_pairs(Path(f"{prefix}.{source}"), Path(f"{prefix}.{target}")))


def read_training_pairs(directory):
    (corpus,) = open_binarized_corpora(Path(directory), "train", ("src", "tgt"), 1, None, 1, None)
    return list(corpus.iter_pairs())


def skip_without_engine(teacher):
    if "ctranslate2" in teacher:
        pytest.importorskip("ctranslate2")


@pytest.mark.parametrize(
    ("flags", "data", "path"),
    [
        (f"data --path {CHECKPOINT}", "data", CHECKPOINT),
        (f"data --path {ENSEMBLE}", "data", ENSEMBLE),
        ("export-fairseq", "export-fairseq", None),
        ("--path export-ctranslate2", "export-ctranslate2", None),
    ],
)
def test_forward_translation_is_the_target_side(flags, data, path, sentences):
    skip_without_engine(data)
    assert run_distill(f"{flags} --input mono.txt --out corpus --beam 1") == 0
    expected = Translator(data, path, **GREEDY_OPTIONS).translate(sentences)
    assert read_prefix("corpus") == list(zip(sentences, expected, strict=True))
    assert not list(Path().glob(".*"))


def test_huggingface_export_teaches_as_its_checkpoint_does():
    pytest.importorskip("transformers")
    assert main(["export", "data", "--path", CHECKPOINT, "--format=huggingface", "--out=hf"]) == 0
    for out, teacher in ("from_checkpoint", CHECKPOINT), ("from_export", "hf"):
        assert run_distill(f"data --path {teacher} --input mono.txt --out {out} --beam 1") == 0
    assert read_prefix("from_export") == read_prefix("from_checkpoint")


def test_back_translation_is_the_source_side_and_is_prepared(sentences):
    flags = f"data --path {CHECKPOINT} --input mono.txt --back-translate -s tgt -t src --beam 1"
    assert run_distill(f"{flags} --out corpus.tsv") == 0
    expected = Translator("data", CHECKPOINT, **GREEDY_OPTIONS).translate(sentences)
    assert Path("corpus.tsv").read_text().splitlines()[:2] == [
        "tgt\tsrc",
        f"{expected[0]}\t{sentences[0]}",
    ]
    prepare("tgt", "src", "corpus.tsv", "text/valid", "prepared", vocab_size=400)
    assert read_training_pairs("prepared") == list(zip(sentences, expected, strict=True))


@pytest.mark.parametrize("out", ["corpus", "corpus.tsv", "corpus.csv", "corpus.jsonl"])
def test_omitted_lines_are_counted_and_the_rest_stays_aligned(out, monkeypatch, capsys):
    def translate_hypotheses(self, lines, *args):
        special = {"long": Hypothesis("cut", 9), "silent": Hypothesis("", None)}
        return [[special.get(line, Hypothesis(line.upper(), None))] for line in lines]

    monkeypatch.setattr(Translator, "translate_hypotheses", translate_hypotheses)
    lines = ["a\tb\u2028c", "", "long", '"quoted"', "\u200b", "silent", 'NA, "x', "007"]
    Path("mono.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert run_distill(f"export-fairseq --input mono.txt --out {out}") == 0
    pairs = read_prefix(out) if out == "corpus" else list(read_corpus_pairs(out, "src", "tgt"))
    assert pairs == [(line, line.upper()) for line in ("a b c", '"quoted"', 'NA, "x', "007")]
    assert (
        "kept 4 of 8 lines; dropped 2 empty lines, 1 whose translation reached the length limit, "
        "1 whose translation was empty"
    ) in capsys.readouterr().err
    assert json.loads(Path(f"{out}.distilled.json").read_text())["num_pairs"] == 4


@pytest.mark.parametrize("teacher", ["export-fairseq", "export-ctranslate2"])
def test_samples_depend_on_the_seed_and_not_on_an_interruption(teacher, monkeypatch, capsys):
    skip_without_engine(teacher)
    translate_hypotheses, first_lines = Translator.translate_hypotheses, []

    def interrupt_once(self, lines, first_line=1, *args, **kwargs):
        if lines:
            first_lines.append(first_line)
            if first_lines == [1, 5]:
                raise KeyboardInterrupt
        return translate_hypotheses(self, lines, first_line, *args, **kwargs)

    monkeypatch.setattr(Translator, "translate_hypotheses", interrupt_once)
    flags = f"{teacher} --input mono.txt --sampling --temperature 1.5"
    assert run_distill(f"{flags} --out resumed") == 130
    assert not list(Path().glob("resumed*"))
    assert run_distill(f"{flags} --out resumed --seed 2") == 1
    assert "different options" in capsys.readouterr().err
    assert run_distill(f"{flags} --out resumed") == 0
    assert first_lines == [1, 5, 5, 9]
    assert run_distill(f"{flags} --out whole") == run_distill(f"{flags} --out other --seed 2") == 0
    assert read_prefix("resumed") == read_prefix("whole") != read_prefix("other")


def test_two_processes_write_the_corpus_of_one():
    pytest.importorskip("ctranslate2")
    for out, devices in ("one", ["cpu"]), ("two", ["cpu", "cpu"]):
        distill_monolingual(
            "export-ctranslate2", None, "mono.txt", out, devices=devices, sampling=True, cpu=True
        )
    assert read_prefix("one") == read_prefix("two")


def test_finished_corpus_is_kept_and_other_files_are_not_replaced(capsys):
    flags = "export-fairseq --beam 1 --input"
    assert run_distill(f"{flags} mono.txt --out corpus") == 0
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for other_flags, status, fragment in [
        ("mono.txt --out corpus", 0, "already distilled"),
        ("text/test.src --out corpus", 1, "different input"),
        ("mono.txt --out text/train", 1, "was not created by"),
        ("text/train.src --out text/train", 1, "would replace the input"),
        ("mono.txt --out data/reference.test", 1, "would replace a file of the data directory"),
    ]:
        assert run_distill(f"{flags} {other_flags}") == status
        assert fragment in capsys.readouterr().err
    with lock_output("new.tgt"):
        assert run_distill(f"{flags} mono.txt --out new") == 1
    assert "another process is writing" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("flags", "fragment"),
    [
        (f"data --path {CHECKPOINT} --input mono.txt --back-translate", "translates src to tgt"),
        ("data --path export-fairseq --input mono.txt --back-translate", "src to tgt"),
        (f"data --path {CHECKPOINT} --input text/test.tgt", "is named as tgt text"),
        (f"data --path {CHECKPOINT} --back-translate", "requires --input"),
        (f"data --path {CHECKPOINT} --tag x", "--tag applies to raw text"),
        (f"data-multi --path {MULTILINGUAL} --input mono.txt", "--to is missing"),
        (f"--path {CHECKPOINT} --input mono.txt", "needs its data DIR"),
        ("data --input mono.txt", "name the teacher with --path"),
        ("data --path checkpoints/absent --input mono.txt", "cannot read"),
        ("data --path export-fairseq --teacher-data data", "needs a checkpoint"),
        ("export-fairseq --input absent.txt", "does not exist"),
        ("export-fairseq --input mono.txt --seed 3", "requires --sampling"),
    ],
)
def test_invalid_flags_are_rejected(flags, fragment, capsys):
    assert run_distill(f"{flags} --out out") == 1
    assert fragment in capsys.readouterr().err
    assert not list(Path().glob("*out*"))


@pytest.mark.parametrize(
    ("flags", "data", "path"),
    [
        ("--path export-ctranslate2", "export-ctranslate2", None),
        (f"--path {ENSEMBLE} --teacher-data data", "data", ENSEMBLE),
        (f"--path {MULTILINGUAL} --teacher-data data-multi", "data-multi", MULTILINGUAL),
    ],
)
def test_data_directory_is_distilled_from_another_vocabulary(flags, data, path, sentences):
    skip_without_engine(data)
    shutil.copy("mono.txt", "small.src")
    Path("small.tgt").write_text("original\n" * len(sentences))
    prepare("src", "tgt", "small", "text/valid", "student", vocab_size=300, subword="subword-nmt")
    assert run_distill(f"student {flags} --beam 1 --out distilled") == 0
    expected = Translator(data, path, target="tgt", **GREEDY_OPTIONS).translate(sentences)
    assert read_training_pairs("distilled") == list(zip(sentences, expected, strict=True))


def test_pair_keeps_its_target_if_the_translation_exceeds_max_length(sentences, monkeypatch):
    def translate_hypotheses(self, lines, *args):
        outputs = {"a": Hypothesis("x " * 21, None), "b": Hypothesis("x", 9)}
        return [[outputs.get(line, Hypothesis("new", None))] for line in lines]

    monkeypatch.setattr(Translator, "translate_hypotheses", translate_hypotheses)
    Path("small.src").write_text("a\nb\nc\n")
    Path("small.tgt").write_text("A\nB\nC\n")
    prepare("src", "tgt", "small", "text/valid", "student", vocab_size=300, max_length=20)
    assert run_distill("student --path export-fairseq --out distilled") == 0
    assert read_training_pairs("distilled") == [("a", "A"), ("b", "B"), ("c", "new")]
    assert json.loads(Path("distilled/distilled.json").read_text())["num_original_targets"] == 2
