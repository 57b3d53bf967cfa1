"""`--eval-bleu` and `fairseq-generate --scoring sacrebleu` give the BLEU of `selfkd score`."""

import re

import pytest
import torch

from selfkd_plugin.workflows.prepare import prepare
from selfkd_plugin.workflows.score import score

TRAIN = ["今天的天气很好", "我们明天去北京", "这个句子不太长", "他们喜欢喝绿茶"]
REFERENCES = ["今天的天气很好 😀", "我们明天去东京", "这个句子不太长 😀🎉"]
HYPOTHESES = ["今天的天气很好 😁", "我们明天去东京", "这个句子很长 😀🎉"]

# The sources are HYPOTHESES, and generation copies them, so no trained model is needed.
COPY_SOURCE_PRELUDE = """
import torch
from fairseq.tasks import FairseqTask

def copy_source(task, generator, models, sample, **kwargs):
    rows = [row[row != task.src_dict.pad()] for row in sample["net_input"]["src_tokens"]]
    scores = {"score": 0.0, "alignment": None, "positional_scores": torch.zeros(1)}
    return [[{"tokens": row, **scores}] for row in rows]

FairseqTask.inference_step = copy_source
"""


def prepare_and_score(directory, subword, language):
    """Return the data directory, and the scores of HYPOTHESES from `selfkd score`."""
    texts = {"train": (TRAIN, TRAIN), "valid": (HYPOTHESES, REFERENCES)}
    for split, sides in texts.items():
        for extension, lines in zip(("src", language), sides, strict=True):
            (directory / f"{split}.{extension}").write_text("\n".join(lines), encoding="utf-8")
    splits = directory / "train", directory / "valid"
    data = prepare("src", language, *splits, directory / "data", subword=subword, vocab_size=400)
    return data, score(directory / f"valid.{language}", [directory / "valid.src"])[0]


def get_valid_bleu(result):
    return float(result.get_log_records("valid")[-1]["valid_bleu"])


def test_eval_bleu_removes_subwords_unless_the_resumed_best_value_is_on_subwords(
    cli_runner, tmp_path
):
    data, expected = prepare_and_score(tmp_path, "sentencepiece", "zh")

    def train_to_update(update, flags=""):
        flags += " --eval-bleu --best-checkpoint-metric bleu --maximize-best-checkpoint-metric"
        flags += f" --selfkd-alpha 0 --max-update {update}"
        options = {"data": data.path, "prelude": COPY_SOURCE_PRELUDE}
        return get_valid_bleu(cli_runner.train(tmp_path, flags, **options))

    assert train_to_update(1) == train_to_update(2) == round(expected.bleu, 2)
    state = torch.load(tmp_path / "checkpoint_last.pt", weights_only=False)
    del state["extra_state"]["selfkd_run"]  # as in a checkpoint of fairseq
    torch.save(state, tmp_path / "checkpoint_last.pt")
    assert train_to_update(3) == train_to_update(4) != round(expected.bleu, 2)
    assert train_to_update(5, "--reset-meters") == round(expected.bleu, 2)


@pytest.mark.parametrize(
    ("subword", "post_process", "language"),
    [("sentencepiece", "sentencepiece", "zh_CN"), ("subword-nmt", "subword_nmt", "tgt")],
)
def test_bleu_of_chinese_with_unseen_emoji_equals_selfkd_score(
    cli_runner, tmp_path, subword, post_process, language
):
    data, expected = prepare_and_score(tmp_path, subword, language)
    assert 50 < expected.bleu < 100
    options = {"data": data.path, "prelude": COPY_SOURCE_PRELUDE}

    # Without a value, --eval-bleu-remove-bpe names the marker of subword-nmt.
    flags = "--max-update 1 --selfkd-alpha 0 --eval-bleu --eval-bleu-remove-bpe"
    trained = cli_runner.train(tmp_path, f"{flags} --batch-size-valid 2", **options)
    assert get_valid_bleu(trained) == round(expected.bleu, 2)
    assert expected.bleu_signature in trained.output

    def get_generate_bleu(flags):
        flags = f"--gen-subset valid --scoring sacrebleu {flags}"
        output = cli_runner.generate(tmp_path / "checkpoint_last.pt", flags, **options).output
        return re.search(r"BLEU = (\S+) .* (nrefs\S+)", output).groups()

    assert get_generate_bleu(f"--post-process {post_process}") == (
        f"{expected.bleu:.2f}",
        expected.bleu_signature,
    )
    if subword == "sentencepiece":
        assert get_generate_bleu("")[0] == f"{expected.bleu:.2f}"
    else:
        bleu, signature = get_generate_bleu(
            f"--post-process {post_process} --sacrebleu-tokenizer 13a"
        )
        assert (bleu, signature.split("|")[3]) == ("0.00", "tok:13a")
