"""`Translator` with a stub engine that has no subword model and no dictionary."""

from dataclasses import fields
from pathlib import Path

import pytest

from selfkd_plugin.inference import translator as translator_module
from selfkd_plugin.inference.engine import Translation
from selfkd_plugin.inference.hypotheses import Hypothesis
from selfkd_plugin.inference.options import EngineKeywords, EngineOptions
from selfkd_plugin.text.data_directory import DataDirectory


class UppercaseEngine:
    """Its tokens are whitespace-separated words."""

    data_dir = DataDirectory(Path("unused"), "en", "de")
    max_source_length = 100
    training_length = 4

    def __init__(self):
        self.sentences = []

    def count_tokens(self, sentences):
        return [len(sentence.split()) for sentence in sentences]

    def translate(self, sentences, target=None, with_scores=False):
        self.sentences += sentences
        return [
            Translation([Hypothesis(sentence.upper(), None)], len(sentence.split()), 1, [])
            for sentence in sentences
        ]


def test_translator_passes_sentences_to_its_engine_as_text(monkeypatch):
    engine = UppercaseEngine()
    monkeypatch.setattr(translator_module, "load_engine", lambda *args: engine)
    lines = ["Go. Stop.", "", "The dog barks. The cat sleeps."]
    assert translator_module.Translator("unused").translate(lines) == [*map(str.upper, lines)]
    assert engine.sentences == ["Go. Stop.", "The dog barks.", "The cat sleeps."]


def test_keywords_match_the_fields_of_engine_options():
    assert EngineKeywords.__annotations__ == {f.name: f.type for f in fields(EngineOptions)}


def test_unknown_keyword_is_rejected():
    with pytest.raises(TypeError, match="beam_size"):
        translator_module.Translator("unused", beam_size=4)
