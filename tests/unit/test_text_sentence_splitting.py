"""Splitting lines into sentences, and joining translations."""

import pytest

from selfkd_plugin.text.sentence_splitting import is_blank, join_sentences, split_into_sentences


@pytest.mark.parametrize(
    ("language", "separator", "expected"),
    [
        ("de", " ", ["Dr. Müller kam am 3. Mai.", "Er aß z. B. Brot.", "Wer war da?"]),
        ("de_DE", " ", ["Am 3. Mai kam er.", "Gut."]),
        ("de", " ", ["zwei hunde spielen .", "ein mann geht !", "wer ist da ?", "ich ."]),
        ("ja", "", ["今日は晴れです。", "本当？", "はい"]),
        ("zh-Hans", "", ["你好。", "我很好！"]),
        ("hi", " ", ["यह है।", "वह है।"]),
        ("src", " ", ["... Lo kano videt. !!!", "La kato dormit."]),
        ("en", " ", ["See www.example.org/a?b=1 for 3.14."]),
        ("en", " ", ["..."]),
    ],
)
def test_line_is_split_at_sentence_ends(language, separator, expected):
    assert split_into_sentences(separator.join(expected), language) == expected


@pytest.mark.parametrize(
    ("language", "separator", "expected"),
    [
        ("en", " ", ['"Go home.', "Stay there.", 'Please."']),
        ("fr", " ", ["« Il pleut.", "Il fait froid. »"]),
        ("ja", "", ["「明日は雨。", "今日は晴れ。」"]),
        ("de", " ", ["Ein Hund läuft.", "ein Mann geht.", "3 Kinder essen."]),
    ],
)
def test_aggressive_split_ignores_quotes_and_case(language, separator, expected):
    assert split_into_sentences(separator.join(expected), language, aggressive=True) == expected


@pytest.mark.parametrize(
    ("sentences", "expected"),
    [
        (["One.", "", "Two."], "One. Two."),
        (["今日は晴れです。", "iPhone 15を買った。"], "今日は晴れです。iPhone 15を買った。"),
        (["你好。", "我很好！"], "你好。我很好！"),
        (["我们 喜欢 北京 。", "你 好 。"], "我们 喜欢 北京 。 你 好 。"),
        (["He went to 京都", "It was cold."], "He went to 京都 It was cold."),
        (["안녕하세요.", "반갑습니다."], "안녕하세요. 반갑습니다."),
        ([], ""),
    ],
)
def test_separator_follows_the_script(sentences, expected):
    assert join_sentences(sentences) == expected


def test_line_is_blank_only_without_a_visible_character():
    invisible = ["", "\u200b", "\xad", "\u2060 \ufeff", "\u200e\u202c", "\ufe0f", "\u3164"]
    assert all(map(is_blank, invisible))
    assert not any(map(is_blank, ["\u200ba", ".", "\u0301"]))
