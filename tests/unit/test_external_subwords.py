"""An external subword model with a dictionary from fairseq-preprocess."""

import io
from collections import Counter

import pytest
import sentencepiece
from subword_nmt.apply_bpe import BPE
from subword_nmt.learn_bpe import learn_bpe

from selfkd_plugin.errors import UserError
from selfkd_plugin.inference.subwords import load_subwords, read_without_paths
from selfkd_plugin.text.data_directory import DataDirectory
from selfkd_plugin.text.subwords import load_external_model
from selfkd_plugin.text.synthetic import write_corpus

BACKENDS = ["bpe", "unigram", "subword-nmt"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    write_corpus(directory, train=200, valid=1, test=1)
    (directory / "rules.tsv").write_text("51\t71\n")  # Q -> q
    for language in "src", "tgt":
        text = directory / f"train.{language}"
        with text.open() as lines, (directory / f"subword-nmt.{language}.model").open("w") as codes:
            learn_bpe(lines, codes, 60)
        for model_type in "bpe", "unigram":
            sentencepiece.SentencePieceTrainer.train(
                input=[str(text)],
                model_prefix=str(directory / f"{model_type}.{language}"),
                normalization_rule_tsv=str(directory / "rules.tsv"),
                model_type=model_type,
                vocab_size=90,
                hard_vocab_limit=False,
                num_threads=1,
                minloglevel=2,
            )
    return directory, (directory / "train.src").read_text().splitlines()


def count_pieces(model, lines):
    return Counter(piece for pieces in load_external_model(model).encode(lines) for piece in pieces)


def make_data_directory(directory, counts, model):
    entries = (f"{symbol} {count}\n" for symbol, count in counts.items())
    (directory / "dict.src.txt").write_text("".join(entries))
    return DataDirectory(directory, "src", "tgt", subword_model=model)


@pytest.mark.parametrize("backend", BACKENDS)
def test_matching_model_encodes_its_training_text_unchanged(corpus, tmp_path, backend):
    model, lines = corpus[0] / f"{backend}.src.model", corpus[1]
    counts = {**count_pieces(model, lines), "__de__": len(lines), "madeupword0000": 0}
    subwords = load_subwords(make_data_directory(tmp_path, counts, model), "src")
    assert subwords.encode(lines) == load_external_model(model).encode(lines)


@pytest.mark.parametrize("backend", BACKENDS)
def test_piece_outside_the_dictionary_is_split_into_known_pieces(corpus, tmp_path, backend):
    model, lines = corpus[0] / f"{backend}.src.model", corpus[1]
    counts = count_pieces(model, lines)
    del counts[max(counts, key=len)]
    characters = {*"".join(lines).replace(" ", "")}
    suffixes = ["", "@@"] if backend == "subword-nmt" else [""]
    counts.update(character + suffix for character in characters for suffix in suffixes)
    counts.update(["▁"])
    subwords = load_subwords(make_data_directory(tmp_path, counts, model), "src")
    encoded = subwords.encode(lines)
    assert {piece for pieces in encoded for piece in pieces} <= counts.keys()
    assert [subwords.decode(pieces) for pieces in encoded] == lines
    if backend == "subword-nmt":
        reference = BPE(io.StringIO(model.read_text()), vocab=set(counts))
        assert encoded == [reference.segment(line).split() for line in lines]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("other_backend", ["bpe", "subword-nmt"])
def test_model_of_another_corpus_or_backend_is_rejected(corpus, tmp_path, backend, other_backend):
    counts = count_pieces(corpus[0] / f"{backend}.src.model", corpus[1])
    language = "tgt" if backend == other_backend else "src"
    data_dir = make_data_directory(
        tmp_path, counts, corpus[0] / f"{other_backend}.{language}.model"
    )
    with pytest.raises(UserError, match=r"--subword-model .* does not match .*dict\.src\.txt"):
        load_subwords(data_dir, "src")


def test_read_without_paths_keeps_the_normalization_rules(corpus, tmp_path):
    directory, lines = corpus[0], [*corpus[1], "Quo"]
    original, copy = directory / "bpe.src.model", tmp_path / "copy.model"
    copy.write_bytes(read_without_paths(original))
    assert str(directory).encode() in original.read_bytes()
    assert str(directory).encode() not in copy.read_bytes()
    assert load_external_model(copy).encode(lines) == load_external_model(original).encode(lines)


def test_source_model_decodes_the_pieces_of_a_separate_target_model(corpus, tmp_path):
    directory, source_lines = corpus
    model, line = directory / "bpe.src.model", (directory / "train.tgt").read_text().split("\n")[0]
    subwords = load_subwords(
        make_data_directory(tmp_path, count_pieces(model, source_lines), model), "src"
    )
    (pieces,) = load_external_model(directory / "bpe.tgt.model").encode([line])
    assert subwords.decode(pieces) == line
