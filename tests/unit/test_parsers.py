"""Fuzz tests: every parser either returns or raises UserError.

`--fuzz N` sets the number of mutated inputs for each parser.
"""

import gzip
import json
import os
import random
import shutil
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from fairseq.data import Dictionary, data_utils

from corpus_files import FORMATTERS, write_corpus_file
from fuzzing import limit_resources, mutate_bytes
from selfkd_plugin import Translator, registration  # noqa: F401
from selfkd_plugin.checkpoint.files import read_checkpoint
from selfkd_plugin.errors import UserError
from selfkd_plugin.inference.subword_engine import SearchResult
from selfkd_plugin.tasks.config import SelfDistillationConfig, build_self_kd_settings
from selfkd_plugin.text.contrastive import read_contrastive_examples
from selfkd_plugin.text.data_directory import DataDirectory
from selfkd_plugin.text.directions import parse_pair, select_directions
from selfkd_plugin.text.fairseq_output import parse_generate_output
from selfkd_plugin.text.formats import read_corpus_pairs
from selfkd_plugin.text.raw import RawText
from selfkd_plugin.text.reading import read_lines
from selfkd_plugin.text.subwords import load_external_model
from selfkd_plugin.workflows import distill_chunks
from selfkd_plugin.workflows.experiment import metadata
from selfkd_plugin.workflows.experiment.design import Design, resolve_design
from selfkd_plugin.workflows.experiment.plan import ExperimentPlan
from selfkd_plugin.workflows.experiment.presets import SIZE_PRESETS
from selfkd_plugin.workflows.experiment.process import is_job_done, read_device_seconds
from selfkd_plugin.workflows.experiment.systems import parse_system
from selfkd_plugin.workflows.fairseq_train import parse_log_line
from selfkd_plugin.workflows.prepare import prepare

CONTRASTIVE_ERROR = {"type": "t", "contrastive": "c", "distance": 2}
LINES = ["Grüße aus Köln", "zwei große Hunde aus Köln"]


@pytest.fixture
def fuzz(request):
    def fuzz(parse, valid_data):
        """Call `parse` on `valid_data`, then on mutations of it. It must reject at least one."""
        parse(valid_data)
        rng, accepted_count, count = random.Random(1), 0, request.config.getoption("--fuzz")
        for _ in range(count):
            mutated = mutate_bytes(valid_data, rng)
            try:
                with limit_resources(), suppress(UserError):
                    parse(mutated)
                    accepted_count += 1
            except BaseException:
                print("the input was", mutated)
                raise
        assert accepted_count < count

    return fuzz


@pytest.fixture
def fuzz_file(fuzz):
    def fuzz_file(path, parse_file):
        def parse(data):
            path.unlink()  # an earlier reader may still map it
            path.write_bytes(data)
            parse_file()

        fuzz(parse, path.read_bytes())

    return fuzz_file


@pytest.fixture
def corpus_prefix(tmp_path):
    for language in "de", "en":
        (tmp_path / f"raw.{language}").write_text("\n".join(LINES))
    return tmp_path / "raw"


def prepare_corpus(corpus_prefix, subword="subword-nmt"):
    return prepare(
        "de",
        "en",
        corpus_prefix,
        corpus_prefix,
        corpus_prefix.with_name("data"),
        subword=subword,
        vocab_size=320,
        keep_overlap=True,
    )


def check_subword_model(subwords):
    for pieces in subwords.encode([*LINES, "€"]):
        assert len(subwords.get_word_starts(pieces)) == len(pieces)
        assert "\n" not in subwords.decode(pieces)


def parse_layers(text):
    layer_indices = build_self_kd_settings(
        SelfDistillationConfig(selfkd_encoder_layers=text), 6, 6
    ).encoder_layers
    assert set(layer_indices) <= {1, 2, 3, 4, 5}


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (
            lambda text: parse_system(text, SIZE_PRESETS["tiny"], 60, [], False).baseline_updates,
            "a=mhplstm+selfkd --selfkd-warmup-updates 7 --lr '0.1' --max-update 9",
        ),
        (lambda text: parse_generate_output(text.split("\n"), 2, "log"), "H-1 -0.5 a\nH-0 -1 b"),
        (lambda text: select_directions([("de", "en")], text), "en-*,de-en"),
        (parse_pair, "de-en"),
        (parse_layers, "1,3-5"),
    ],
    ids=["system", "generated", "directions", "pair", "layers"],
)
def test_corrupt_flag_value_or_generate_output(fuzz, parse, text):
    fuzz(lambda data: parse(data.decode(errors="replace")), text.encode())


def test_corrupt_log_line_yields_floats_or_no_stats(fuzz):
    def parse(data):
        if not (stats := parse_log_line(f"INFO | valid | {os.fsdecode(data)}", "valid")):
            raise UserError
        int(stats["valid_num_updates"])
        assert all(isinstance(value, float) for value in stats.values())

    fuzz(parse, b'{"epoch": 1, "valid_loss": "2.5", "valid_num_updates": "1e+06"}')


@pytest.mark.parametrize("name", ["text", "text.gz"])
def test_corrupt_text_file(fuzz_file, tmp_path, name):
    path, text = tmp_path / name, "\n".join(LINES).encode()
    path.write_bytes(gzip.compress(text, mtime=0) if path.suffix else text)
    fuzz_file(path, lambda: list(read_lines(path)))


@pytest.mark.parametrize("name", FORMATTERS)
def test_corrupt_corpus_file(fuzz_file, tmp_path, name):
    path = write_corpus_file(tmp_path, name, [(LINES[0], '"a", b')])
    fuzz_file(path, lambda: list(read_corpus_pairs(path, "de", "en")))


def test_corrupt_contrastive_set(fuzz_file, tmp_path):
    path = tmp_path / "set.json"
    path.write_text(json.dumps([{"source": "a", "reference": "b", "errors": [CONTRASTIVE_ERROR]}]))
    fuzz_file(path, lambda: read_contrastive_examples(path))


def test_corrupt_manifest(fuzz_file, corpus_prefix):
    def parse_file():
        data_dir = DataDirectory.open(data)
        check_subword_model(data_dir.subwords())
        data_dir.manifest.is_complete(data)
        data_dir.get_reference_path("valid")
        prepare_corpus(corpus_prefix)

    data = prepare_corpus(corpus_prefix).path
    fuzz_file(data / "selfkd.json", parse_file)


def test_corrupt_export_manifest(fuzz_file, corpus_prefix, monkeypatch):
    def search_pieces(engine, sources):
        outputs = (list(source[: engine.get_max_output_length(source)]) for source in sources)
        return [[SearchResult(pieces, None)] for pieces in outputs]

    # Only the GPU path calls the model while loading it, so `cpu=True` allows this stub.
    monkeypatch.setattr("ctranslate2.Translator", lambda *_, **__: None)
    monkeypatch.setattr(
        "selfkd_plugin.inference.ctranslate2_engine.CTranslate2Engine.search_pieces", search_pieces
    )
    data_dir = prepare_corpus(corpus_prefix)
    settings = {"export": "ctranslate2", "directions": [["de", "en"]], "limits": [9, 9]}
    replace(data_dir.manifest, settings=settings, checksums={}, pairs={}).write(data_dir.path)
    fuzz_file(
        data_dir.path / "selfkd.json", lambda: Translator(data_dir.path, cpu=True).translate(LINES)
    )


@pytest.mark.parametrize(
    ("subword", "name"),
    [
        ("subword-nmt", "bpe.codes"),
        ("subword-nmt", "dict.de.txt"),
        ("sentencepiece", "sentencepiece.model"),
    ],
)
def test_corrupt_learned_subword_model(fuzz_file, corpus_prefix, subword, name):
    data_dir = prepare_corpus(corpus_prefix, subword)
    fuzz_file(data_dir.path / name, lambda: check_subword_model(data_dir.subwords()))


@pytest.mark.parametrize(
    ("subword", "name"), [("subword-nmt", "bpe.codes"), ("sentencepiece", "sentencepiece.model")]
)
def test_corrupt_external_subword_model(fuzz_file, corpus_prefix, subword, name):
    path = prepare_corpus(corpus_prefix, subword).path / name
    fuzz_file(path, lambda: check_subword_model(load_external_model(path)))


def test_corrupt_dictionary(fuzz_file, corpus_prefix):
    path = prepare_corpus(corpus_prefix).get_dictionary_path("de")
    fuzz_file(path, lambda: Dictionary.load(str(path)))


@pytest.mark.parametrize("suffix", ["idx", "bin"])
def test_corrupt_indexed_dataset(fuzz_file, corpus_prefix, suffix):
    def parse_file():
        dataset = data_utils.load_indexed_dataset(str(prefix))
        assert [len(dataset[i]) for i in range(len(dataset))] == dataset.sizes.tolist()

    prefix = prepare_corpus(corpus_prefix).get_dataset_prefix("train", "de")
    fuzz_file(prefix.with_name(f"{prefix.name}.{suffix}"), parse_file)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_corrupt_checkpoint(fuzz_file, tmp_path):
    path = tmp_path / "model.pt"
    torch.save(state := {"model": {"weight": torch.ones(2)}}, path)
    with pytest.raises(UserError, match="not a fairseq checkpoint"):
        read_checkpoint(path)
    torch.save({**state, "cfg": {}, "optimizer_history": [], "extra_state": {"best": 1.5}}, path)
    fuzz_file(path, lambda: read_checkpoint(path))


def test_corrupt_distillation_record(fuzz_file, tmp_path):
    record = {"format_version": 1, "teachers": ["ab"], "data": "cd", "options": {"beam": 4}}
    (path := tmp_path / distill_chunks.METADATA_FILE).write_text(json.dumps(record))
    fuzz_file(path, lambda: distill_chunks.check_metadata_matches(tmp_path, path, record))


@pytest.mark.parametrize(
    "name",
    [
        "experiment.json",
        "baseline/system.json",
        "baseline/request.json",
        "baseline/seed1/train.json",
    ],
)
def test_corrupt_experiment_record(fuzz_file, corpus_prefix, name):
    def parse_file():
        metadata.check_experiment_directory(resolve_design(setup.design))
        is_job_done(job)
        round(read_device_seconds(job) / 60, 2)

    out = corpus_prefix.with_name("runs")
    setup = resolve_design(
        Design(RawText([("de", "en")], corpus_prefix, corpus_prefix), out, ["baseline"], cpu=True)
    )
    job = ExperimentPlan(setup).training_jobs["baseline", 1]
    shutil.copytree(prepare_corpus(corpus_prefix).path, out / "data")
    metadata.write_experiment_metadata(setup)
    job.directory.mkdir()
    (job.directory / "model.pt").touch()
    record = {"done": True, "key": "", "device": "core", "device_seconds": 1.5, "versions": {}}
    job.record_path.write_text(json.dumps(record))
    fuzz_file(out / name, parse_file)
