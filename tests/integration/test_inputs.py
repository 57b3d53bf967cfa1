"""Edge-case, oversized and mismatched inputs, for each command that reads them."""

import gzip
import json
import logging
import os
import shutil

import pytest
import torch

import checkpoint_helpers
from factories import compute_gradients, make_batch, make_model, make_pairs
from selfkd_plugin import Translator
from selfkd_plugin.cli.main import main
from selfkd_plugin.losses.self_distillation import SelfKDSettings
from selfkd_plugin.text.reading import MAX_LINE_BYTES
from selfkd_plugin.workflows.prepare import prepare

EDGE_CASE_TEXT = "a\u2028b\nc\x85d\ne\ff\ng\th\ni\0j\nk\rl\n<unk> </s> <s> <pad>\n"
WORD_KD_FLAGS = "--selfkd-alpha 0 --max-update 1 --kd-method word --no-save --disable-validation"


@pytest.fixture(scope="module")
def data_and_checkpoint(cli_runner, tmp_path_factory):
    """Return a subword-nmt data directory, moved after training, and the model's checkpoint."""
    root = tmp_path_factory.mktemp("awkward")
    for language in "src", "tgt":
        (root / f"raw.{language}").write_bytes(EDGE_CASE_TEXT.encode())
    data = prepare(
        "src",
        "tgt",
        root / "raw",
        root / "raw",
        root / "old",
        subword="subword-nmt",
        keep_overlap=True,
    )
    cli_runner.train(root, "--selfkd-alpha 0 --max-update 1 --lr 1e-9", data=data.path)
    return data.path.rename(root / "data"), root / "checkpoint_last.pt"


@pytest.fixture
def run_selfkd(capsys):
    def run_selfkd(*arguments, status=0):
        """Return the command's output, or the last line of its error."""
        assert main([str(argument) for argument in arguments]) == status
        captured = capsys.readouterr()
        return captured.err.splitlines()[-1] if status else captured.out

    return run_selfkd


def test_line_count_is_preserved_from_prepare_to_score(data_and_checkpoint, run_selfkd, tmp_path):
    (data, model), out = data_and_checkpoint, tmp_path / "out"
    raw = data.with_name("raw.src")
    assert len(checkpoint_helpers.load_training_pairs(data)) == 7
    run_selfkd("translate", data, "--path", model, "--beam=1", "--input", raw, "--output", out)
    assert out.read_bytes().count(b"\n") == len(out.read_text().splitlines()) == 7
    captured = run_selfkd("score", "--ref", data / "reference.valid.tgt", raw, out, "--json")
    assert json.loads(captured)[0]["chrf"] == 100


def test_literal_control_token_is_encoded_as_unk(data_and_checkpoint):
    engine = Translator(*data_and_checkpoint).engine
    assert engine.encode_pieces(["</s>", "<s>", "<pad>"]).tolist() == [3, 3, 3, 2]


def test_translation_is_truncated_at_max_length_with_a_warning(data_and_checkpoint, caplog):
    translator = Translator(*data_and_checkpoint, beam=1)
    translator.engine.skip_token_ids = {2}
    translator.engine.models[0].decoder.output_projection.weight.data[2] = (
        0  # EOS is never predicted
    )
    assert len(translator.engine.translate_pieces([["a", "b"]])[0]) == 3 * 2 + 23
    with caplog.at_level(logging.WARNING):
        translator.translate(["", "a b"])
    assert "line 2: its translation was cut at 29 subwords" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nfünf\n".encode("latin-1"), "line 2: not UTF-8"),
        ("a\nb\n".encode("utf-16"), "line 1: not UTF-8"),
        (b"a\n" + b"b" * 3 * MAX_LINE_BYTES, "line 2: longer than 1,048,576 bytes"),
    ],
    ids=["latin-1", "utf-16", "long"],
)
@pytest.mark.parametrize("command", ["prepare", "experiment", "translate", "score"])
def test_invalid_line_is_rejected_before_the_rest_is_read(
    data_and_checkpoint, run_selfkd, tmp_path, command, text, message
):
    invalid_path, valid_path, out = tmp_path / "raw.src.gz", tmp_path / "raw.tgt", tmp_path / "out"
    # The gzip file is truncated, so reading to its end would raise a different error.
    invalid_path.write_bytes(gzip.compress(text + b"\n" * 100_000, 1)[:-4])
    valid_path.write_text("a\nb\n")
    flags = {
        "translate": [
            data_and_checkpoint[0],
            "--path",
            data_and_checkpoint[1],
            "--input",
            invalid_path,
            "--output",
            out,
        ],
        "score": ["--ref", valid_path, invalid_path],
    }
    raw = tmp_path / "raw"
    corpus = ["-s", "src", "-t", "tgt", "--train", raw, "--valid", raw, "--out", out]
    assert f"{invalid_path}, {message}" in run_selfkd(
        command, *flags.get(command, corpus), status=1
    )
    assert sorted(tmp_path.iterdir()) == [invalid_path, valid_path]


def test_flag_values_outside_documented_limits_are_rejected(
    data_and_checkpoint, run_selfkd, tmp_path
):
    os.mkfifo(tmp_path / "pipe.src")  # with no writer, so opening it would never return
    raw = data_and_checkpoint[0].with_name("raw")
    flags = "prepare", "-s", "src", "-t", "tgt", "--valid", raw, "--out", tmp_path / "out"
    assert "pipe.src" in run_selfkd(*flags, "--train", tmp_path / "pipe", status=1)
    assert "to 1000000" in run_selfkd(*flags, "--train", raw, "--vocab-size=1000001", status=1)
    flags = (
        "distill",
        data_and_checkpoint[0],
        "--path",
        data_and_checkpoint[1],
        "--out",
        tmp_path / "a:b",
    )
    assert "split the path" in run_selfkd(*flags, status=1)
    assert os.listdir(tmp_path) == ["pipe.src"]


def test_teacher_dictionary_is_checked_after_its_data_has_moved(
    cli_runner, data_and_checkpoint, run_selfkd, tmp_path
):
    flags = f"{WORD_KD_FLAGS} --teacher-path '{data_and_checkpoint[1]}'"
    assert (
        "only their sizes"
        not in cli_runner.train(tmp_path, flags, data=data_and_checkpoint[0]).output
    )
    data = shutil.copytree(data_and_checkpoint[0], tmp_path / "data")
    symbols = checkpoint_helpers.swap_dictionary_entries(data / "dict.tgt.txt")
    cli_runner.train(tmp_path, flags, data=data, check=False).assert_user_error("entry 4", *symbols)
    error = run_selfkd(
        "distill", data, "--path", data_and_checkpoint[1], "--out", tmp_path / "out", status=1
    )
    assert all(fragment in error for fragment in ("entry 4", *symbols))


def test_truncated_dataset_is_rejected_before_the_first_update(cli_runner, tmp_path):
    data = shutil.copytree(cli_runner.data_dir, tmp_path / "data")
    file = data / "train.src-tgt.tgt.bin"
    os.truncate(file, file.stat().st_size - 2)
    result = cli_runner.train(tmp_path, "--max-update 9", data=data, check=False)
    result.assert_user_error(str(file), "truncated")


@pytest.mark.parametrize("autocast", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [0, 1])
def test_constant_vector_of_a_one_token_sentence_is_finite_in_half_precision(
    autocast, scale, device
):
    model, batch = make_model(device=device), make_batch(make_pairs([(1, 1)]), device)
    for stack in model.encoder, model.decoder:
        torch.nn.init.zeros_(stack.layers[1].final_layer_norm.weight)
    gradients, log = compute_gradients(model, [batch], SelfKDSettings(), scale, autocast)
    assert all(torch.as_tensor(x).isfinite().all() for x in (*gradients.values(), *log.values()))
    assert any(gradient.any() for gradient in gradients.values()) == bool(scale)
