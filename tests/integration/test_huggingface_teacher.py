"""Hugging Face models as teachers: tiny random ones, and their tokenisers' language codes."""

import json
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch

from selfkd_plugin.cli.main import main
from selfkd_plugin.errors import UserError
from selfkd_plugin.inference.huggingface_engine import HuggingFaceEngine
from selfkd_plugin.inference.options import EngineOptions
from selfkd_plugin.text.reading import read_pairs

transformers = pytest.importorskip("transformers")

SENTENCES = ["abc de", "a", "bad cab fed bead", "ed ca"]
PIECES = ["▁", *"abcdef", *"ghilmnorstEG:"]
SHAPE = {"d_model": 16, "max_position_embeddings": 40, "init_std": 0.5} | {
    f"{stack}_{name}": value
    for stack in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}
# The source text and the forced first token that select English to German.
PROMPTS = {
    "t5": ("translate English to German: {}", None),
    "marian": (">>deu<< {}", None),
    "m2m100": ("{}", "__de__"),
    "nllb": ("{}", "deu_Latn"),
    "mbart50": ("{}", "de_DE"),
}
SOURCE_CODES = {"m2m100": "en", "nllb": "eng_Latn", "mbart50": "en_XX"}


def build_tokenizer(family, directory):
    controls = ["<s>", "<pad>", "</s>", "<unk>"]
    vocabulary = {token: index for index, token in enumerate([*controls, *PIECES])}
    if family == "nllb":
        return transformers.NllbTokenizer(vocabulary, [], src_lang="fra_Latn")
    if family == "t5":
        entries = ["<pad>", "</s>", "<unk>", *PIECES]
        return transformers.T5Tokenizer([(token, -1.0) for token in entries], extra_ids=0)
    if family == "mbart50":
        entries = ["<unk>", "<s>", "</s>", *PIECES]
        return transformers.MBart50Tokenizer([(x, -1.0) for x in entries], src_lang="fr_XX")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES),
        model_prefix=directory / "spm",
        model_type="char",
        minloglevel=2,
    )
    spm_path, vocab_path = str(directory / "spm.model"), directory / "vocab.json"
    if family == "m2m100":
        vocab_path.write_text(json.dumps(vocabulary))
        return transformers.M2M100Tokenizer(str(vocab_path), spm_path, src_lang="fr")
    tags = {">>nld<<": len(vocabulary), ">>deu<<": len(vocabulary) + 1}
    vocab_path.write_text(json.dumps(vocabulary | tags))
    return transformers.MarianTokenizer(
        spm_path, spm_path, str(vocab_path), source_lang="eng", target_lang="gmw"
    )


def build_config(family, tokenizer):
    eos, pad = tokenizer.eos_token_id, tokenizer.pad_token_id
    options = {"vocab_size": len(tokenizer) + 110 * (family == "m2m100")}
    options |= {"eos_token_id": eos, "pad_token_id": pad}
    options["decoder_start_token_id"] = pad if family in ("t5", "marian") else eos
    if family == "t5":
        tasks = {"translation_en_to_de": {"prefix": PROMPTS["t5"][0].format("")}}
        shape = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        return transformers.T5Config(
            **shape, **options, task_specific_params=tasks, initializer_factor=3.0
        )
    model_type = {"marian": "marian", "mbart50": "mbart"}.get(family, "m2m_100")
    return transformers.AutoConfig.for_model(model_type, **SHAPE, **options)


@pytest.fixture(scope="module")
def model_dirs(tmp_path_factory):
    directories = {}
    for family in PROMPTS:
        directory = directories[family] = tmp_path_factory.mktemp(family)
        tokenizer = build_tokenizer(family, tmp_path_factory.mktemp("tokenizer"))
        torch.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(build_config(family, tokenizer))
        model.generation_config.forced_eos_token_id = None
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
    return directories


def load_engine(directory, **keywords):
    keywords = {"source": "en", "target": "de", "cpu": True, **keywords}
    return HuggingFaceEngine(str(directory), EngineOptions.from_keywords(keywords))


@pytest.mark.parametrize("family", PROMPTS)
def test_output_and_score_equal_those_of_the_documented_calls(family, model_dirs):
    directory, (template, forced_token) = model_dirs[family], PROMPTS[family]
    codes = {"src_lang": SOURCE_CODES[family]} if forced_token else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, **codes)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    forced_id = forced_token and tokenizer.convert_tokens_to_ids(forced_token)
    engine = load_engine(directory, beam=1)
    translations = engine.translate(SENTENCES, with_scores=True)
    for sentence, translation in zip(SENTENCES, translations, strict=True):
        (hypothesis,) = translation.hypotheses
        inputs = tokenizer(template.format(sentence), return_tensors="pt")
        prefix_length, length = 1 + bool(forced_token), hypothesis.score.length - 1
        (output,) = model.generate(
            **inputs, forced_bos_token_id=forced_id, max_length=prefix_length + length + 1
        )
        assert output[-1] == tokenizer.eos_token_id or hypothesis.truncated_length == length
        text = tokenizer.decode(output[prefix_length:-1], skip_special_tokens=True)
        assert hypothesis.text == " ".join(text.split())
        labels = torch.tensor([*output[prefix_length:-1], tokenizer.eos_token_id])
        logits = model(**inputs, decoder_input_ids=output[None, :-1]).logits[0, prefix_length - 1 :]
        expected = -torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        assert hypothesis.score.log_prob == pytest.approx(expected, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(
    ("language", "code"),
    [("zh", "zho_Hans"), ("zh-TW", "zho_Hant"), ("ar", "arb_Arab"), ("pt_BR", "por_Latn")],
)
def test_language_selects_the_code_with_its_script(language, code, model_dirs):
    engine = load_engine(model_dirs["nllb"], source=language)
    assert engine.tokenizer.src_lang == code


@pytest.mark.parametrize(
    ("family", "keywords", "fragment"),
    [
        ("t5", {"source": "de", "target": "en"}, "its directions are en-de"),
        ("t5", {"source": None}, "pass -s and -t"),
        ("t5", {"ema": True}, "does not support --ema"),
        ("marian", {"source": "fr"}, "has no source language fr"),
        ("marian", {"target": "fr"}, "its codes are deu, nld"),
        ("mbart50", {"target": "xx"}, "has no target language xx"),
    ],
)
def test_unsupported_direction_or_option_is_rejected(family, keywords, fragment, model_dirs):
    with pytest.raises(UserError, match=fragment):
        load_engine(model_dirs[family], **keywords)


def test_samples_follow_the_seed_and_nbest_is_ranked(model_dirs):
    engine = load_engine(model_dirs["marian"], sampling=True, temperature=5.0)
    random_state, samples = torch.get_rng_state(), []
    for seed in 1, 2, 1:
        engine.set_seed(seed)
        samples.append(engine.translate(SENTENCES))
    assert samples[0] == samples[2] != samples[1]
    assert torch.get_rng_state().equal(random_state)
    (translation,) = load_engine(model_dirs["marian"], nbest=3).translate(["abc"])
    values = [hypothesis.score.value for hypothesis in translation.hypotheses]
    assert len(set(values)) == 3
    assert values == sorted(values, reverse=True)


def test_source_over_the_positions_is_translated_in_segments(model_dirs):
    engine = load_engine(model_dirs["nllb"], beam=1)
    assert all(x.segment_count > 2 for x in engine.translate(["abc " * 30 + "a", "abc" * 30]))
    fitting, too_long = engine.score([("a", "b"), ("abc " * 30, "b")])
    assert (fitting.length, too_long) == (3, None)


def test_distill_back_translates_with_a_model_directory(model_dirs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = SENTENCES * 5
    Path("mono.en").write_text("\n".join(lines))
    flags = "--input mono.en --back-translate -s de -t en --sampling --temperature 9 --cpu --out bt"
    assert main(["distill", "--path", str(model_dirs["marian"]), *flags.split()]) == 0
    pairs = list(read_pairs(Path("bt.de"), Path("bt.en")))
    counts = json.loads(Path("bt.distilled.json").read_text())
    assert 0 < len(pairs) == counts["num_pairs"]
    assert 0 < counts["num_truncated_translations"] < len(lines)
    assert {english for _, english in pairs} <= set(SENTENCES)


def test_remote_code_is_not_run(tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="custom code"):
        load_engine(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_missing_extra_is_named(model_dirs, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"selfkd_plugin\[huggingface\]"):
        load_engine(model_dirs["t5"])
