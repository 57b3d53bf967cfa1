"""Reports on translations that the test writes, so that no model is trained."""

import json

import pytest
import sacrebleu

from selfkd_plugin.text.raw import RawText
from selfkd_plugin.workflows.prepare import prepare_text
from selfkd_plugin.workflows.report import TrainingRun, write_report

METADATA = {"device": "CPU", "beam": 1, "versions": {}, "flags": {}}
TEXTS = {
    "en": [f"sentence number {index} is here" for index in range(8)],
    "de": [f"der Satz Nummer {index} steht hier" for index in range(8)],
    "zh": [f"这是第{number}个句子" for number in "一二三四五六七八"],
}
SPLITS = {"train": slice(0, 4), "valid": slice(6, 8), "test": slice(2, 6)}


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def prepare_experiment(out, pairs):
    """Prepare a data directory in which the first 2 of 4 test pairs are training pairs too."""
    for language, lines in TEXTS.items():
        for split, span in SPLITS.items():
            write_lines(out / f"{split}.{language}", lines[span])
    text = RawText(pairs, *(out / split for split in SPLITS), multilingual=len(pairs) > 1)
    prepare_text(text, out / "data", "sentencepiece", 400, keep_overlap=True)


def write_run(directory, hypotheses, training_data="data"):
    for name, lines in hypotheses.items():
        write_lines(directory / name, lines)
    (directory / "train.log").touch()
    (directory / "train.json").write_text(json.dumps({"command": ["fairseq-train", training_data]}))
    return [TrainingRun(directory, 0, 0)]


def test_report_counts_overlap_and_length_limit_and_scores_the_other_lines(tmp_path):
    prepare_experiment(tmp_path, [("en", "zh")])
    references, valid = TEXTS["zh"][2:6], {"valid.hyp": TEXTS["zh"][6:]}
    memorized = [*references[:2], "这是第五个词", "那是第六个句子"]
    counts = {"num_pairs": 4, "num_original_targets": 3}
    write_lines(tmp_path / "shared/distilled-0/data/distilled.json", [json.dumps(counts)])
    runs = {
        "a": write_run(tmp_path / "a", {"test.hyp": references, **valid}),
        "b": write_run(
            tmp_path / "b", {"test.hyp": memorized, **valid}, "moved/shared/distilled-0/data"
        ),
    }
    write_report(tmp_path, "test", runs, METADATA, None)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["systems"][0]["bleu"]["mean"] == pytest.approx(100)
    assert "tok:zh" in report["signatures"]["BLEU"]
    expected = sacrebleu.corpus_bleu(memorized[2:], [references[2:]], tokenize="zh").score
    assert report["overlap"]["sentences"] == 2
    assert report["overlap"]["systems"][1]["bleu"]["mean"] == expected
    assert report["systems"][1]["bleu"]["mean"] > expected
    assert report["systems"][0]["distillation"] is None
    for extension in "md", "html", "tex":
        text = (tmp_path / f"report.{extension}").read_text()
        assert "2 of 4 test pairs also occur in the training data" in text
        assert "b: 3 of 4 distilled pairs keep their original target" in text
        assert f"{expected:.2f}" in text.partition("not in the training data")[2]


def test_multilingual_report_tokenizes_each_direction_for_its_language(tmp_path):
    prepare_experiment(tmp_path, [("de", "en"), ("en", "zh")])
    outputs = {language: [line[:-1] for line in TEXTS[language]] for language in ("de", "zh")}
    hypotheses = {
        f"{split}.en-{language}.hyp": lines[SPLITS[split]]
        for language, lines in outputs.items()
        for split in ("valid", "test")
    }
    runs = {"a": write_run(tmp_path / "a", hypotheses)}
    report = write_report(tmp_path, "test", runs, METADATA, None)
    references, lines = (
        [*texts["de"][2:6], *map(" ".join, texts["zh"][2:6])] for texts in (TEXTS, outputs)
    )
    assert report["systems"][0]["bleu"]["mean"] == sacrebleu.corpus_bleu(lines, [references]).score
    assert "tok:13a+zh" in report["signatures"]["BLEU"]
    assert report["overlap"]["sentences"] == 4
