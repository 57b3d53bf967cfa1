"""`selfkd bert-teacher` with a miniature random BERT, and --bert-kd on its output."""

import logging
import re
import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from bert_helpers import write_random_bert
from checkpoint_helpers import load_training_pairs, load_weights, parse_hypotheses
from selfkd_plugin import Translator
from selfkd_plugin.cli.main import main
from selfkd_plugin.data.teacher_logits import TeacherLogitsFile
from selfkd_plugin.errors import UserError
from selfkd_plugin.text.binarized_corpus import SideDecoder
from selfkd_plugin.text.data_directory import DataDirectory
from selfkd_plugin.text.dictionary import CONTROL_TOKENS, read_symbols, write_dictionary
from selfkd_plugin.text.subwords.wordpiece import WordPiece, convert_to_bert_pieces
from selfkd_plugin.workflows.bert_teacher.options import TeacherOptions
from selfkd_plugin.workflows.bert_teacher.run import build_bert_teacher
from selfkd_plugin.workflows.export import export

transformers = pytest.importorskip("transformers")

from selfkd_plugin.workflows.bert_teacher import finetuning  # noqa: E402

LOGITS_FILE = "teacher_logits.src-tgt.npy"


@pytest.fixture(scope="module")
def bert_dir(tmp_path_factory):
    extra_pieces = "shirt", "##shirt", "Sweat", "Sw", "猫", "##s", "1", "##1"
    return write_random_bert(tmp_path_factory.mktemp("bert"), extra_pieces)


@pytest.fixture(scope="module")
def student_dir(data_dir, bert_dir, tmp_path_factory):
    """The learning rate is so low that the teacher is the model in `bert_dir`."""
    out = tmp_path_factory.mktemp("student") / "data"
    flags = ["--updates", "1", "--lr", "1e-12", "--max-tokens", "400", "--cpu"]
    assert not main(["bert-teacher", str(data_dir), f"--model={bert_dir}", f"--out={out}", *flags])
    return out


def test_symbols_are_the_tokens_of_bert_and_lose_no_text(bert_dir, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert_dir)
    lines = ["Sweatshirt, T-shirt - shirts.", "a猫猫ko 1,11 „tak“ .ko"]
    model_path, dictionary_path = tmp_path / "model", tmp_path / "dict.txt"
    word_counts = dict.fromkeys(" ".join(lines).split(), 1)
    selected = WordPiece.select(tokenizer.get_vocab(), word_counts, model_path)
    write_dictionary(dictionary_path, selected.symbols, {})
    subwords = WordPiece.load(model_path, dictionary_path)
    for line, symbols in zip(lines, subwords.encode(lines), strict=True):
        actual = tokenizer.convert_tokens_to_ids(list(convert_to_bert_pieces(symbols)))
        assert actual == tokenizer(line, add_special_tokens=False).input_ids
    lines += ["shirt Sweat ☃x <unk> </s> a\u2581b \u2581 ##s <0x41>", ""]
    for line, symbols in zip(lines, subwords.encode(lines), strict=True):
        assert set(symbols) <= set(selected.symbols)
        assert subwords.decode(symbols) == line


@torch.no_grad()
def test_stored_logits_are_those_of_seven_masked_passes(data_dir, bert_dir, student_dir):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert_dir)
    bert = transformers.BertForMaskedLM.from_pretrained(bert_dir).double().eval()
    sides = [SideDecoder(DataDirectory.open(data_dir), "train", s) for s in ("source", "target")]
    encodings = [tokenizer(*(side.decode(index) for side in sides)) for index in range(24)]
    target_ids = [np.compress(e.token_type_ids, e.input_ids) for e in encodings]
    candidates = torch.tensor(np.unique(np.concatenate(target_ids)))
    targets = [target for _, target in load_training_pairs(student_dir)]
    assert max(map(len, targets)) > 7
    stored = TeacherLogitsFile.open(student_dir / LOGITS_FILE, np.array([*map(len, targets)]))
    symbols = [*CONTROL_TOKENS, *read_symbols(student_dir / "dict.tgt.txt")]
    for index in 0, 11, 23:
        encoding, (tokens, logits) = encodings[index], stored.read(np.array([index]))
        segment_ids = torch.tensor([encoding.token_type_ids])
        start = encoding.token_type_ids.index(1)
        for t, bert_id in enumerate(target_ids[index]):
            input_ids = torch.tensor([encoding.input_ids])
            input_ids[0, start + t % 7 :: 7] = tokenizer.mask_token_id
            output = bert(input_ids, token_type_ids=segment_ids).logits[0, start + t]
            expected_logits, ranks = output[candidates].topk(8)
            assert_close(logits[t].double(), expected_logits, atol=0.1, rtol=0.03)  # bf16 or fp32
            best_piece = tokenizer.convert_ids_to_tokens(int(candidates[ranks[0]]))
            best_text = best_piece.removeprefix("##").replace("[SEP]", "</s>")
            assert best_text in [symbols[token].lstrip("\u2581") for token in tokens[t]]
            if bert_id in candidates[ranks[:4]].tolist():
                assert targets[index][t] in tokens[t]


def test_finetuning_lowers_the_loss_and_resumes_exactly(
    data_dir, bert_dir, tmp_path, monkeypatch, caplog
):
    options = TeacherOptions(str(bert_dir), updates=12, lr=0.02, max_tokens=800)
    with caplog.at_level(logging.INFO):
        build_bert_teacher(data_dir, tmp_path / "whole", options, cpu=True)
    first_loss, last_loss = map(float, re.findall(r"validation NLL (\S+)", caplog.text))
    assert last_loss < first_loss

    run_update, update_calls = finetuning.TeacherTrainer._run_update, []

    def interrupt_eighth_update(*arguments):
        update_calls.append(run_update(*arguments))
        if len(update_calls) == 8:
            raise KeyboardInterrupt

    monkeypatch.setattr(finetuning, "SAVE_INTERVAL", 5)
    monkeypatch.setattr(finetuning.TeacherTrainer, "_run_update", interrupt_eighth_update)
    with pytest.raises(KeyboardInterrupt):
        build_bert_teacher(data_dir, tmp_path / "resumed", options, cpu=True)
    for _ in range(2):  # the second call finds a finished directory
        build_bert_teacher(data_dir, tmp_path / "resumed", options, cpu=True)
        assert len(update_calls) == 8 + 12 - 5
    whole, resumed = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("whole", "resumed")
    )
    assert whole == resumed


def test_invalid_teacher_or_output_is_rejected(data_dir, bert_dir, student_dir, tmp_path):
    uncased_dir = write_random_bert(tmp_path / "uncased", do_lower_case=True)
    for model_dir, out, message in (
        (uncased_dir, tmp_path / "out", "must have a cased WordPiece tokeniser"),
        (data_dir, tmp_path / "out", "cannot be loaded as a Hugging Face model"),
        (bert_dir, data_dir, "would replace the input"),
        (bert_dir, uncased_dir, "was not created by `selfkd bert-teacher`"),
        (bert_dir, student_dir, "was created with --updates 1, not 2"),
    ):
        with pytest.raises(UserError, match=message):
            build_bert_teacher(data_dir, out, TeacherOptions(str(model_dir), updates=2))
    assert not (tmp_path / "out").exists()
    with pytest.raises(UserError, match="but the training set has 3 target tokens"):
        TeacherLogitsFile.open(student_dir / LOGITS_FILE, np.array([3]))


def test_student_resumes_exactly_and_translates_raw_text(cli_runner, student_dir, tmp_path):
    flags = "--bert-kd --selfkd-warmup-updates 2 --dropout 0.1 --max-update 4"
    cli_runner.train(tmp_path / "whole", f"{flags} --save-interval-updates 2", data=student_dir)
    shutil.copy(tmp_path / "whole/checkpoint_1_2.pt", tmp_path / "checkpoint_last.pt")
    assert len(cli_runner.train(tmp_path, flags, data=student_dir).get_log_records()) == 2
    assert_close(load_weights(tmp_path), load_weights(tmp_path / "whole"), atol=0, rtol=0)
    path = tmp_path / "checkpoint_last.pt"
    assert len(parse_hypotheses(cli_runner.generate(path, data=student_dir))) == 6
    exported = export(student_dir, path, tmp_path / "export")
    expected, actual = (
        Translator(*model, beam=1, precision="fp32").translate(["Ka, ☃"])
        for model in ((student_dir, path), (exported,))
    )
    assert actual == expected


def test_directory_without_logits_is_rejected(cli_runner, tmp_path):
    result = cli_runner.train(tmp_path, "--bert-kd --max-update 9", check=False)
    result.assert_user_error("--bert-kd needs", LOGITS_FILE, "selfkd bert-teacher")


def test_teacher_that_predicts_the_reference_gives_plain_training(
    cli_runner, student_dir, tmp_path
):
    """This fails unless each record reaches the target token that it was stored for."""
    data = shutil.copytree(student_dir, tmp_path / "data")
    records = np.load(data / LOGITS_FILE, mmap_mode="r+")
    records["token_ids"] = torch.cat([target for _, target in load_training_pairs(data)])[:, None]
    records.flush()
    flags = "--label-smoothing 0 --selfkd-alpha 0 --max-update 2"
    cli_runner.train(tmp_path / "plain", flags, data=data)
    cli_runner.train(tmp_path / "distilled", f"{flags} --bert-kd", data=data)
    actual, expected = (load_weights(tmp_path / name) for name in ("distilled", "plain"))
    assert_close(actual, expected, atol=2e-5, rtol=0)
