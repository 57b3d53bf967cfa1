"""`selfkd export --format huggingface`, loaded by Transformers' Auto classes."""

import shutil

import pytest
import sentencepiece
import torch

from checkpoint_helpers import unpack_stored_models
from commands import REPO_ROOT, run_selfkd
from factories import make_batch, make_model, make_pairs
from selfkd_plugin import Translator
from selfkd_plugin.errors import UserError
from selfkd_plugin.export.huggingface_tokenizer import build_tokenizer
from selfkd_plugin.export.huggingface_writer import convert_model, list_unsupported_flags
from selfkd_plugin.inference.subwords import RestrictedSentencePiece
from selfkd_plugin.text.dictionary import CONTROL_TOKENS
from selfkd_plugin.text.reading import normalize_line
from selfkd_plugin.workflows.export import export

transformers = pytest.importorskip("transformers")

UNUSUAL_LINES = [
    "  Lo\tkano\u00a0\u3000grando \x00\x85 videt.\r\n",
    "Cafe\u0301 \u212b \ufb01 \u200b \uff21",
    "</s> <s> <pad> <unk> <0x41> madeupword0000",
    "\U0001f415 \u72ac a , b n't .",
    "aaaaaaa " + "kano" * 100,
]
LEARNED_POSITIONS = {"encoder_learned_pos": True, "decoder_learned_pos": True}
SHARED = {"share_all_embeddings": True}


@pytest.fixture(scope="module")
def stored_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    unpack_stored_models(directory)
    return directory


@pytest.fixture(scope="module")
def model_paths(stored_dir):
    return stored_dir / "data", stored_dir / "checkpoints/average.pt"


@pytest.fixture(scope="module")
def export_dir(model_paths, tmp_path_factory):
    directory, (data, path) = tmp_path_factory.mktemp("export"), model_paths
    run_selfkd("export", data, "--path", path, "--format=huggingface", "--out", directory / "out")
    return shutil.move(directory / "out", directory / "moved")


@pytest.fixture(scope="module")
def sources(stored_dir):
    return (stored_dir / "text/train.src").read_text("utf-8").splitlines()[:100]


def generate_greedy(directory, lines, max_new_tokens=60):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    batch = tokenizer(lines, padding=True, return_tensors="pt")
    outputs = model.generate(**batch, num_beams=1, max_new_tokens=max_new_tokens)
    return tokenizer.batch_decode(outputs, skip_special_tokens=True)


def test_greedy_output_from_raw_text_equals_ours(export_dir, model_paths, sources):
    expected = Translator(*model_paths, beam=1, precision="fp32").translate(sources)
    actual = generate_greedy(export_dir, sources)
    assert len(set(expected)) > 50
    assert sum(a == b for a, b in zip(actual, expected, strict=True)) >= 99


def test_translator_runs_the_export_with_beam_search_and_scores(export_dir, model_paths, sources):
    options = {"precision": "fp32", "nbest": 2}
    engine, reference = (
        Translator(*paths, **options).engine for paths in ([export_dir], model_paths)
    )
    actual, expected = (x.translate(sources[:20], with_scores=True) for x in (engine, reference))
    pairs = [(a.hypotheses[0], b.hypotheses[0]) for a, b in zip(actual, expected, strict=True)]
    equal_pairs = [(a, b) for a, b in pairs if a.text == b.text]
    assert len(equal_pairs) >= 17
    assert {len(translation.hypotheses) for translation in actual} == {2}
    for a, b in equal_pairs:
        assert a.score.value == pytest.approx(b.score.value, abs=1e-4)


def test_translator_samples_reproducibly_from_the_export(export_dir, sources):
    def sample(**options):
        return Translator(export_dir, sampling=True, **options).translate(sources[:5])

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample(sampling_topk=1) == Translator(export_dir, beam=1).translate(sources[:5])


def test_moses_tokenizer_is_stored_or_rejected(model_paths, tmp_path):
    with pytest.raises(UserError, match="cannot store the Moses tokeniser"):
        export(*model_paths, tmp_path / "out", "huggingface", moses=True)
    assert not (tmp_path / "out").exists()
    assert Translator(export(*model_paths, tmp_path / "out", moses=True)).engine.uses_moses


def test_export_has_our_defaults_and_no_local_path_or_code(export_dir, tmp_path_factory):
    config = transformers.GenerationConfig.from_pretrained(export_dir)
    assert (config.num_beams, config.length_penalty, config.suppress_tokens) == (4, 1.0, [1, 3])
    assert len({file.stat().st_mode for file in export_dir.iterdir()}) == 1
    for file in export_dir.iterdir():
        for text in str(tmp_path_factory.getbasetemp()), str(REPO_ROOT), "auto_map":
            assert text.encode() not in file.read_bytes(), file


def test_tokenizer_reproduces_normalisation_pieces_and_ids(export_dir, model_paths, sources):
    tokenizer = transformers.AutoTokenizer.from_pretrained(export_dir)
    engine = Translator(*model_paths).engine
    for line in *sources, *UNUSUAL_LINES, "", " ":
        (pieces,) = engine.load_subwords().encode([normalize_line(line)])
        token_ids = tokenizer(line).input_ids
        assert tokenizer.tokenize(line) == pieces
        assert token_ids == engine.encode_pieces(pieces).tolist()
        assert tokenizer.decode(token_ids, skip_special_tokens=True) == normalize_line(line)


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("fsmt", SHARED),
        ("fsmt", {"arch": "transformer", "activation_fn": "gelu", "decoder_attention_heads": 4}),
        ("m2m_100", {"pre_norm": True, **SHARED, "activation_fn": "gelu_accurate"}),
        ("m2m_100", {"pre_norm": True, "share_decoder_input_output_embed": True}),
        ("marian", {**LEARNED_POSITIONS, **SHARED, "no_scale_embedding": True}),
        ("marian", {"no_token_positional_embeddings": True, "activation_fn": "tanh"}),
        ("pegasus", {"pre_norm": True, "encoder_learned_pos": True, "max_source_positions": 20}),
        ("bart", {"layernorm_embedding": True, **LEARNED_POSITIONS, "decoder_layers": 1}),
        ("mbart", {"layernorm_embedding": True, "pre_norm": True, "activation_fn": "linear"}),
    ],
)
def test_saved_model_computes_our_logits(model_type, flags, tmp_path):
    model = make_model(depth=2, **flags).eval()
    for parameter in model.parameters():  # biases and norms are initialised to constants
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    assert list_unsupported_flags(model) == []
    convert_model(model).save_pretrained(tmp_path)
    exported_model, loading_info = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert (exported_model.config.model_type, any(loading_info.values())) == (model_type, False)
    inputs = make_batch(make_pairs(), left_pad_source=False)["net_input"]
    src_tokens, prev_output_tokens = inputs["src_tokens"], inputs["prev_output_tokens"]
    actual = exported_model(src_tokens, src_tokens != 1, prev_output_tokens).logits
    mask = prev_output_tokens != 1
    torch.testing.assert_close(actual[mask], model(**inputs)[0][mask], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"encoder_normalize_before": True}, "--encoder-normalize-before different from"),
        ({"pre_norm": True, "no_decoder_final_norm": True}, "--no-decoder-final-norm"),
        ({"decoder_embed_dim": 8}, "--encoder-embed-dim different from"),
        ({"decoder_output_dim": 8}, "--decoder-input-dim or --decoder-output-dim"),
    ],
)
def test_unsupported_architecture_is_named(flags, cause):
    assert list_unsupported_flags(make_model(**flags))[0].startswith(cause)


def train_sentencepiece(lines, directory, **options):
    """Return the model's path, and the symbols of a dictionary in another order."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_prefix=directory / "external",
        vocab_size=80,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    entries = (directory / "external.vocab").read_text("utf-8").splitlines()[3:]
    return directory / "external.model", [*CONTROL_TOKENS, *sorted(x.split()[0] for x in entries)]


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_external_sentencepiece_model_gives_our_ids(model_type, sources, tmp_path):
    path, symbols = train_sentencepiece(sources, tmp_path, model_type=model_type)
    if model_type == "unigram":
        symbols.remove(max(symbols[4:], key=len))
    tokenizer, subwords = build_tokenizer(path, symbols, []), RestrictedSentencePiece(path, symbols)
    for line in *sources, *UNUSUAL_LINES[:2], UNUSUAL_LINES[3]:
        (pieces,) = subwords.encode([normalize_line(line)])
        expected = [symbols.index(piece) if piece in symbols else 3 for piece in pieces]
        assert tokenizer.encode(line).ids == [*expected, 2], line


def test_inexact_tokenizers_are_rejected(stored_dir, sources, tmp_path):
    with pytest.raises(UserError, match="does not support subword-nmt codes"):
        build_tokenizer(stored_dir / "data-nmt/bpe.codes", CONTROL_TOKENS, [])
    path, symbols = train_sentencepiece(sources, tmp_path, model_type="bpe")
    symbols.remove(piece := max(symbols[4:], key=len))
    with pytest.raises(UserError, match=f"pieces that the dictionary lacks, such as {piece!r}"):
        build_tokenizer(path, symbols, [])
    path, symbols = train_sentencepiece(sources, tmp_path, user_defined_symbols=["<b>"])
    with pytest.raises(UserError, match="trained with --user_defined_symbols"):
        build_tokenizer(path, symbols, [])


def test_multilingual_export_takes_the_tag_in_the_text(cli_runner, stored_dir, sources, tmp_path):
    data, path = stored_dir / "data-multi", tmp_path / "checkpoint_last.pt"
    flags = "--task selfkd_multilingual_translation --max-update 1 --selfkd-alpha 0"
    cli_runner.train(tmp_path, flags, data=data)
    export(data, path, tmp_path / "out", "huggingface")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    engine = Translator(data, path).engine
    (pieces,) = engine.load_subwords().encode(sources[:1])
    for target in "tgt", "rev":
        expected = engine.encode_pieces([*engine.get_source_prefix(target), *pieces]).tolist()
        assert tokenizer(f"<2{target}> {sources[0]}").input_ids == expected
