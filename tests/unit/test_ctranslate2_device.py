"""Device selection for a CTranslate2 export, against a mock of the library."""

import sys
from types import SimpleNamespace

import pytest

from selfkd_plugin import Translator
from selfkd_plugin.text.manifest import Manifest
from selfkd_plugin.text.subwords.sentencepiece_bpe import SentencePiece

CUBLAS_ERROR = "Library libcublas.so.12 is not found or cannot be loaded"


def make_mock_library(gpu_count, failing_call):
    """Return a `ctranslate2` whose models copy their input; `failing_call` raises on a GPU."""

    class MockTranslator:
        def __init__(self, directory, device, **options):
            self.device = device
            self.raise_if_failing("constructor")

        def translate_batch(self, sentences, **options):
            self.raise_if_failing("translate_batch")
            return [SimpleNamespace(hypotheses=[sentence]) for sentence in sentences]

        def raise_if_failing(self, call):
            if self.device == "cuda" and call == failing_call:
                raise RuntimeError(CUBLAS_ERROR)

    return SimpleNamespace(Translator=MockTranslator, get_cuda_device_count=lambda: gpu_count)


@pytest.fixture
def export_directory(data_dir, tmp_path):
    names = ["dict.src.txt", "dict.tgt.txt", SentencePiece.model_file]
    for name in names:
        (tmp_path / name).write_bytes((data_dir / name).read_bytes())
    settings = {"export": "ctranslate2", "directions": [], "limits": [1023, 1023]}
    Manifest("src", "tgt", "sentencepiece", settings, {}, 400, {}, names).write(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("gpu_count", "cpu", "failing_call", "expected_device"),
    [
        (1, False, None, "cuda"),
        (1, True, None, "cpu"),
        (0, False, None, "cpu"),
        (1, False, "constructor", "cpu"),
        (1, False, "translate_batch", "cpu"),
    ],
)
def test_export_runs_on_a_usable_gpu_and_otherwise_on_the_cpu(
    export_directory, monkeypatch, caplog, gpu_count, cpu, failing_call, expected_device
):
    monkeypatch.setitem(sys.modules, "ctranslate2", make_mock_library(gpu_count, failing_call))
    translator = Translator(export_directory, cpu=cpu)
    assert translator.engine.model.device == translator.engine.device == expected_device
    assert translator.translate(["Lo kano videt."]) == ["Lo kano videt."]
    assert (CUBLAS_ERROR in caplog.text) == (failing_call is not None)
