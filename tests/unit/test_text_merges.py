"""The BPE learner and segmenter match subword-nmt."""

import io
import random
from collections import Counter
from itertools import islice

import pytest
from subword_nmt import apply_bpe
from subword_nmt.learn_bpe import learn_bpe

from selfkd_plugin.text.subwords import load_external_model
from selfkd_plugin.text.subwords.bpe_merges import MergeLearner
from selfkd_plugin.text.subwords.subword_nmt_bpe import SubwordNmt


def make_words(alphabet, seed, count=60):
    rng = random.Random(seed)
    return ["".join(rng.choices(alphabet, k=rng.randint(1, 90))) for _ in range(count)]


def learn_reference_codes(words, merge_count):
    codes = io.StringIO()
    learn_bpe([f"{word} {n}" for word, n in words.items()], codes, merge_count, is_dict=True)
    return codes.getvalue()


@pytest.mark.parametrize("alphabet", ["ab", "aaab", "abcdefgh", "京都の寺は"])
@pytest.mark.parametrize("merge_count", [40, 5000])
def test_learnt_merges_equal_those_of_subword_nmt(alphabet, merge_count):
    words = Counter(make_words(alphabet, seed=1) + make_words(alphabet, seed=1, count=5))
    actual = [" ".join(pair) for pair in islice(MergeLearner(words).learn_merges(), merge_count)]
    assert actual == learn_reference_codes(words, merge_count).splitlines()[1:]


@pytest.mark.parametrize("alphabet", ["ab", "abcdefgh"])
@pytest.mark.parametrize("version", ["0.1", "0.2"])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_long_words_are_segmented_as_by_subword_nmt(tmp_path, alphabet, version, is_shuffled):
    merges = learn_reference_codes(Counter(make_words(alphabet, seed=1)), 200).splitlines()[1:]
    merges += ["a </w>"]
    if is_shuffled:  # A merge can then create a pair of a lower rank.
        random.Random(3).shuffle(merges)
    codes = "\n".join([f"#version: {version}", *merges])
    (tmp_path / "codes").write_text(codes)
    words, reference = make_words(alphabet, seed=2), apply_bpe.BPE(io.StringIO(codes))
    expected = [reference.segment_tokens([word]) for word in words]
    assert load_external_model(tmp_path / "codes").encode(words) == expected


def test_long_words_are_split_into_the_vocabulary_as_by_subword_nmt(tmp_path):
    subwords = SubwordNmt.learn(Counter(make_words("abcd", seed=1)), 700, tmp_path / "codes")
    codes = io.StringIO((tmp_path / "codes").read_text())
    reference = apply_bpe.BPE(codes, vocab=set(subwords.symbols))
    words = make_words("abcd", seed=2, count=300)
    assert subwords.encode(words) == [reference.segment_tokens([word]) for word in words]
