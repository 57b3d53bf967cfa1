import random
import statistics

import pytest
from sacrebleu.metrics import BLEU, CHRF

from selfkd_plugin.metrics import scorers, significance, tokenizers
from selfkd_plugin.metrics.comparison import compare_systems
from selfkd_plugin.metrics.scorers import BleuScorer, ChrfScorer
from selfkd_plugin.metrics.tokenizers import choose_tokenizer
from selfkd_plugin.text.reading import read_lines

TEXT = "a b ab the 3 3.5 1,000 4-5 x. .x a.. .,5 (a) &amp; &quot;a <skipped> é 猫 犬。 😀 a-b '"


def make_random_lines(rng, count):
    return [" ".join(rng.choices(TEXT.split(), k=rng.randrange(12))) for _ in range(count)]


@pytest.mark.parametrize("num_references", [1, 3])
@pytest.mark.parametrize("tokenizer", ["13a", "zh", "char", "intl", "none", None])
@pytest.mark.parametrize("vectorized", [False, True])
def test_statistics_match_sacrebleu(monkeypatch, vectorized, tokenizer, num_references):
    monkeypatch.setattr(scorers, "BATCH_CHARACTERS", 3000)
    monkeypatch.setattr(scorers, "MIN_VECTORIZED_CHARACTERS", 0 if vectorized else 10**9)
    rng = random.Random(0)
    references = [make_random_lines(rng, 120) for _ in range(num_references)]
    similar = [line.replace("the", "a") for line in references[-1]]
    systems = [make_random_lines(rng, 120), similar, [""] * 120]
    scorer = BleuScorer(tokenizer) if tokenizer else ChrfScorer()
    metric = BLEU(tokenize=tokenizer, force=True) if tokenizer else CHRF()
    for lines, actual in zip(systems, scorer.extract_statistics(references, systems), strict=True):
        expected = metric._extract_corpus_statistics(lines, references)
        assert [actual.get_row(index) for index in range(len(actual))] == expected
    assert str(scorer.get_signature()) == str(metric.get_signature())


def test_vectorized_batch_may_be_empty_text(monkeypatch):
    monkeypatch.setattr(scorers, "MIN_VECTORIZED_CHARACTERS", 0)
    for scorer in BleuScorer("13a"), ChrfScorer():
        assert scorer.score_corpus(["", ""], ["", ""]) == 0


@pytest.mark.parametrize(
    ("languages", "expected"),
    [
        ("zh ZH zh-CN zh_Hans zh-Hant-TW zho zho_Hans cmn yue chi cn", "zh"),
        ("ja ja_XX ja-JP jpn jpn_Jpan jp", "ja-mecab"),
        ("ko ko-KR kor kor_Hang", "ko-mecab"),
        ("th tha_Thai lo km khm my mya bo dz", "char"),
        ("en de-CH tgt zh-Latn ja_Latn kok", "13a"),
    ],
)
def test_tokenizer_follows_the_language(monkeypatch, languages, expected):
    monkeypatch.setattr(tokenizers, "find_spec", lambda name: True)
    assert {choose_tokenizer(language) for language in languages.split()} == {expected}


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("今天的天气很好。", "zh"),
        ("我在 GitHub 上使用 Python 写程序。", "zh"),
        ("京都府京都市左京区にある寺院。", "ja-mecab"),
        ("오늘은 날씨가 좋습니다.", "ko-mecab"),
        ("วันนี้อากาศดีมาก", "char"),
        ("ថ្ងៃនេះអាកាសធាតុល្អ", "char"),
        ("Kyoto (京都) was the capital of Japan for a thousand years.", "13a"),
        ("Сегодня хорошая погода.", "13a"),
        ("123 ...", "13a"),
    ],
)
def test_tokenizer_follows_the_script(monkeypatch, reference, expected):
    monkeypatch.setattr(tokenizers, "find_spec", lambda name: True)
    assert choose_tokenizer("tgt", ["", reference]) == expected


def test_japanese_and_korean_use_characters_without_mecab(monkeypatch):
    monkeypatch.setattr(tokenizers, "find_spec", lambda name: None)
    assert [choose_tokenizer(language) for language in ("ja", "ko", "zh")] == ["char", "char", "zh"]


@pytest.mark.parametrize("num_sentences", [10, 300])
def test_false_positive_rate_is_five_percent(monkeypatch, corpora_dir, num_sentences):
    """Two WMT17 outputs with lines swapped at random are equal in expectation."""
    monkeypatch.setattr(significance, "NUM_TRIALS", 199)
    names = "reference.de", "newstest2017.uedin-nmt.4722.en-de", "newstest2017.online-A.0.en-de"
    reference, *systems = (read_lines(corpora_dir / "wmt17_systems" / name) for name in names)
    scorer, rng = BleuScorer("13a"), random.Random(1)
    combined, second = scorer.extract_statistics([reference], systems)
    line_count = len(combined)
    combined.values += second.values
    rejections = 0
    for _ in range(300):
        indices = rng.sample(range(line_count), num_sentences)
        pairs = [rng.sample([index, index + line_count], 2) for index in indices]
        mixed = [[combined.select_rows(rows)] for rows in zip(*pairs, strict=True)]
        rejections += compare_systems(scorer, mixed).p_values[1] <= 0.05
    assert 7 <= rejections <= 24  # the central 98% of Binomial(300, 0.05)


def test_one_sentence_is_never_significant():
    scorer = ChrfScorer()
    good, bad = scorer.extract_statistics([["a b c"]], [["a b c"], ["x"]])
    assert compare_systems(scorer, [[good], [bad]]).p_values == [None, 1]


def test_systems_are_compared_by_their_mean_over_seeds():
    scorer, references = ChrfScorer(), [f"sentence {index}" for index in range(30)]
    good, bad = scorer.extract_statistics([references], [references, ["x"] * 30])
    comparison = compare_systems(scorer, [[good, bad], [bad, good], [good, good]])
    assert comparison.scores == [[100, 0], [0, 100], [100, 100]]
    assert comparison.p_values == [None, 1, 1 / 1001]


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (3, 4.303), (5, 2.776), (31, 2.042)])
def test_seed_p_value_matches_student_t_critical_values(count, t):
    noise = [random.Random(seed).random() for seed in range(count)]
    shift = t * statistics.stdev(noise) / count**0.5 - statistics.fmean(noise)
    p_value = significance.compute_seed_p_value([value + shift for value in noise])
    assert p_value == pytest.approx(0.05, abs=1e-4)
    assert significance.compute_seed_p_value([0.0] * count) == 1
