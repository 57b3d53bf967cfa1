"""The non-autoregressive student through fairseq's commands."""

import shutil

import pytest
import torch
from torch.testing import assert_close

import reference_nat
from checkpoint_helpers import (
    load_training_pairs,
    load_weights,
    parse_hypotheses,
    swap_dictionary_entries,
)
from commands import ADAM_FLAGS, UPSTREAM_MODEL_FLAGS, USER_DIR_FLAG, run_selfkd
from factories import compute_max_relative_error
from selfkd_plugin import Translator
from selfkd_plugin.checkpoint.files import read_checkpoint
from selfkd_plugin.workflows.analyze_hints import analyze_hints

STUDENT_FLAGS = (
    f"{USER_DIR_FLAG} --task hint_nat_translation --arch hint_nat --criterion hint_nat_loss "
    "--precision fp32"
)
NO_HINT_FLAGS = "--hint-hidden-weight 0 --hint-alignment-weight 0"
EXTENSION_FLAGS = "--nat-glancing --nat-predict-length --nat-init-from-teacher"


@pytest.fixture(scope="module")
def teacher(cli_runner, tmp_path_factory):
    """An upstream model, which stores no dictionaries."""
    directory = tmp_path_factory.mktemp("teacher")
    cli_runner.train(directory, "--max-update 6", f"{UPSTREAM_MODEL_FLAGS} {ADAM_FLAGS}")
    return directory / "checkpoint_last.pt"


def train_student(cli_runner, save_dir, teacher, flags, optimizer=ADAM_FLAGS, **options):
    flags += f" --teacher-path '{teacher}'" * bool(teacher)
    return cli_runner.train(save_dir, flags, f"{STUDENT_FLAGS} {optimizer}", **options)


def test_one_update_equals_the_reference(cli_runner, teacher, tmp_path):
    train_student(cli_runner, tmp_path / "start", None, f"{NO_HINT_FLAGS} --max-update 2")
    flags = f"--finetune-from-model '{tmp_path}/start/checkpoint_last.pt' --batch-size 12"
    flags += " --update-freq 2 --max-update 1"
    (log,) = train_student(
        cli_runner, tmp_path / "end", teacher, flags, "--optimizer sgd --lr 1"
    ).get_log_records()
    before, after = (
        load_weights(tmp_path / "start"),
        load_weights(tmp_path / "end"),
    )
    pairs, weights = (
        load_training_pairs(cli_runner.data_dir),
        {"hint_hidden": 5, "hint_alignment": 1},
    )
    expected, totals = reference_nat.compute_gradients(
        before, read_checkpoint(teacher)["model"], pairs, weights, 2
    )
    num_tokens = sum(len(target) for _, target in pairs)
    assert (
        compute_max_relative_error(
            {name: (before[name].double() - after[name]) * num_tokens for name in expected},
            expected,
        )
        < 5e-5
    )
    for name in weights:
        assert float(log[name]) == pytest.approx(totals[name] / num_tokens, abs=1e-4)
    assert after["length_offset"] == round(
        (num_tokens - sum(len(source) for source, _ in pairs)) / len(pairs)
    )
    assert after.keys() == before.keys()  # with a teacher or without, the checkpoint holds none


def test_resume_is_exact_with_glancing_and_length_prediction(cli_runner, teacher, tmp_path, device):
    flags = f"{EXTENSION_FLAGS} --dropout 0.2 --store-ema --max-epoch 2 --save-interval-updates 4"
    train_student(cli_runner, tmp_path / "uninterrupted", teacher, flags)
    restore_file = tmp_path / "uninterrupted" / "checkpoint_1_4.pt"
    resumed = train_student(
        cli_runner, tmp_path / "resumed", teacher, f"{flags} --restore-file '{restore_file}'"
    )
    assert len(resumed.get_log_records()) == 8
    assert_close(
        load_weights(tmp_path / "resumed"),
        load_weights(tmp_path / "uninterrupted"),
        atol=0 if device.type == "cpu" else 1e-3,
        rtol=0,
    )


def test_two_ranks_equal_gradient_accumulation(cli_runner, teacher, tmp_path):
    flags = f"--batch-size 5 --nat-predict-length --teacher-path '{teacher}'"
    train_student(cli_runner, tmp_path / "one", None, f"{flags} --update-freq 2 --max-update 4")
    cli_runner.train_distributed(tmp_path / "two", flags, 4, f"{STUDENT_FLAGS} {ADAM_FLAGS}")
    assert_close(
        load_weights(tmp_path / "two"),
        load_weights(tmp_path / "one"),
        atol=2e-5,
        rtol=0,
    )


def test_init_from_teacher_copies_the_encoder_and_output_projection(cli_runner, teacher, tmp_path):
    flags = f"{NO_HINT_FLAGS} --nat-init-from-teacher --max-update 1 --seed 9"
    train_student(cli_runner, tmp_path, teacher, flags, "--optimizer sgd --lr 1e-12")
    student_weights, teacher_weights = (
        load_weights(tmp_path),
        load_weights(teacher.parent),
    )
    for name in teacher_weights:
        copied = not name.startswith(("decoder.layers", "decoder.embed_tokens"))
        assert torch.allclose(student_weights[name], teacher_weights[name], atol=1e-8) == copied, (
            name
        )


def test_init_decoder_from_teacher_copies_evenly_matched_layers(cli_runner, teacher, tmp_path):
    flags = f"{NO_HINT_FLAGS} --nat-init-decoder-from-teacher --decoder-layers 2 --max-update 1"
    train_student(cli_runner, tmp_path, teacher, f"{flags} --seed 9", "--optimizer sgd --lr 1e-12")
    student_weights, teacher_weights = load_weights(tmp_path), load_weights(teacher.parent)
    for student_index, teacher_index in (0, 0), (1, 2):
        for name in "self_attn.q_proj.weight", "encoder_attn.k_proj.weight", "fc2.weight":
            actual = student_weights[f"decoder.layers.{student_index}.{name}"]
            assert_close(actual, teacher_weights[f"decoder.layers.{teacher_index}.{name}"])
    name = "encoder.layers.0.fc1.weight"
    assert not torch.allclose(student_weights[name], teacher_weights[name])


def test_fp16_checkpoint_with_eval_bleu_decodes_without_its_teacher(cli_runner, teacher, tmp_path):
    teacher_copy = shutil.move(shutil.copy(teacher, tmp_path), tmp_path / "teacher.pt")
    flags = "--eval-bleu --best-checkpoint-metric bleu --maximize-best-checkpoint-metric "
    flags += "--precision auto --fp16 --fp16-no-flatten-grads --fp16-init-scale 1 --max-update 3"
    assert (
        "valid_bleu"
        in train_student(cli_runner, tmp_path, teacher_copy, flags).get_log_records("valid")[0]
    )
    teacher_copy.unlink()
    result = cli_runner.generate(tmp_path / "checkpoint_best.pt", base=USER_DIR_FLAG)
    assert len(parse_hypotheses(result)) == 6


@pytest.mark.parametrize(
    ("flags", "fragments"),
    [
        ("--decoder-layers 4", ["teacher has --decoder-layers 3 and the student 4"]),
        ("--decoder-attention-heads 4", ["--decoder-attention-heads 2 and the student 4"]),
        ("--nat-init-from-teacher --encoder-layers 1", ["--encoder-layers 3 and the student 1"]),
        ("--nat-init-decoder-from-teacher --decoder-ffn-embed-dim 8", ["--decoder-ffn-embed-dim"]),
        ("-s tgt -t src", ["translates src to tgt, not tgt to src"]),
        ("--teacher-path ''", ["need --teacher-path"]),
        ("--hint-hidden-weight -1", ["--hint-hidden-weight must be 0 or more"]),
        ("--criterion label_smoothed_cross_entropy", ["needs --criterion hint_nat_loss"]),
        ("--arch transformer", ["needs a hint_nat model"]),
    ],
)
def test_incompatible_flag_is_rejected_by_name(cli_runner, teacher, tmp_path, flags, fragments):
    flags = f"--teacher-path '{teacher}' --max-update 2 {flags}"
    train_student(cli_runner, tmp_path, None, flags, check=False).assert_user_error(*fragments)


def test_upstream_teacher_dictionary_is_checked_if_its_data_directory_exists(
    cli_runner, teacher, tmp_path
):
    data = shutil.copytree(cli_runner.data_dir, tmp_path / "data")
    fragments = swap_dictionary_entries(data / "dict.tgt.txt")
    result = train_student(cli_runner, tmp_path, teacher, "--max-update 1", data=data, check=False)
    result.assert_user_error(str(teacher), "entry 4", *fragments)
    state = read_checkpoint(teacher)
    state["cfg"]["task"]["data"] = str(tmp_path / "moved")
    torch.save(state, tmp_path / "teacher.pt")
    result = train_student(cli_runner, tmp_path, tmp_path / "teacher.pt", "--max-update 1")
    assert "only their sizes were checked" in result.output


@pytest.mark.parametrize(
    ("flags", "rescore"),
    [
        ("", False),
        ("--task selfkd_translation --precision fp32", False),
        ("--task hint_nat_translation --precision fp32 --teacher-path '{}'", True),
    ],
)
def test_fairseq_generate_output_equals_translator_output(
    cli_runner, demo_run, device, flags, rescore
):
    directory, flags = demo_run[0], flags.format(demo_run[0] / "model.pt")
    student, data = directory / "nat" / "model.pt", directory / "data"
    flags += " --post-process sentencepiece --max-len-a 3 --max-len-b 20"
    actual = cli_runner.generate(student, flags, USER_DIR_FLAG, data=data)
    options = {"teacher_path": directory / "model.pt"} if rescore else {}
    translator = Translator(data, student, precision="fp32", cpu=device.type == "cpu", **options)
    sources = (directory / "synthetic" / "test.src").read_text().splitlines()
    assert parse_hypotheses(actual) == translator.translate(sources)


def test_fairseq_interactive_decodes_with_no_flags(cli_runner, demo_run):
    directory = demo_run[0]
    flags = f"{USER_DIR_FLAG} --bpe sentencepiece --buffer-size 100 --batch-size 50"
    files = ["--sentencepiece-model", directory / "data" / "sentencepiece.model"]
    files += [
        "--path",
        directory / "nat" / "model.pt",
        "--input",
        directory / "synthetic" / "test.src",
    ]
    result = cli_runner.start("interactive", flags, *files, data=directory / "data")()
    actual = [line.split("\t")[2] for line in result.output.splitlines() if line.startswith("D-")]
    translator = Translator(directory / "data", directory / "nat" / "model.pt", precision="fp32")
    assert actual == translator.translate(
        (directory / "synthetic" / "test.src").read_text().splitlines()
    )


def test_hint_analysis_applies_ema_to_the_student_only(cli_runner, teacher, tmp_path):
    train_student(cli_runner, tmp_path, teacher, "--store-ema --max-update 4")
    models = cli_runner.data_dir, teacher, [tmp_path / "checkpoint_last.pt"]
    without_ema, with_ema = (
        analyze_hints(*models, "Lo kano videt.", tmp_path / "hints.png", ema=ema)
        for ema in (False, True)
    )
    assert without_ema[0] == with_ema[0] and without_ema[1] != with_ema[1]


def test_hint_analysis_escapes_the_sentence_and_counts_repeats(demo_run, tmp_path):
    directory, figure_path = demo_run[0], tmp_path / "hints.svg"
    models = "--teacher-path", directory / "model.pt", "--path", directory / "nat" / "model.pt"
    text = "--sentence", r"Lo kano $\x{ $ <script> videt."
    result = run_selfkd(
        "analyze", "hints", directory / "data", *models, *text, "--out", figure_path
    )
    _, teacher, student = (line.rsplit(maxsplit=3) for line in result.stdout.splitlines())
    assert teacher[:2] == [str(directory / "model.pt"), "0.0%"]
    assert teacher[2:] != student[2:]
    assert "DEBUG" not in result.stderr
    assert figure_path.read_text().count("<image") == 6  # four heatmaps and two colour bars
    assert "<script" not in figure_path.read_text()
