"""What a run accepts and rejects in its --save-dir, its pretrained model and its shards."""

import os
import shutil
import time

import pytest
from fairseq.data import Dictionary
from torch.testing import assert_close

import checkpoint_helpers
from commands import ADAM_FLAGS, COMMON_FLAGS, PLUGIN_MODEL_FLAGS, UPSTREAM_MODEL_FLAGS
from selfkd_plugin.checkpoint.files import read_checkpoint
from selfkd_plugin.io.locks import lock_output
from selfkd_plugin.text.synthetic import write_corpus
from selfkd_plugin.workflows.export import export
from selfkd_plugin.workflows.prepare import prepare

BASELINE_FLAGS = "--selfkd-alpha 0 --max-epoch 2"
ZERO_LR_FLAGS = "--selfkd-alpha 0 --max-update 1 --lr 0 --disable-validation"


@pytest.fixture(scope="module")
def baseline(cli_runner, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("baseline")
    cli_runner.train(save_dir, f"{BASELINE_FLAGS} --share-all-embeddings")
    return save_dir


@pytest.fixture
def save_dir(baseline, tmp_path):
    return shutil.copytree(baseline, tmp_path / "run")


def prepare_corpus(root, pair_count, **options):
    write_corpus(root, train=pair_count, valid=2, test=2)
    splits = root / "train", root / "valid"
    return prepare("src", "tgt", *splits, root / "data", keep_overlap=True, **options).path


def get_batch_sizes(result):
    return [int(float(log["bsz"])) for log in result.get_log_records()]


@pytest.mark.parametrize(
    ("flags", "fragments"),
    [
        ("--max-epoch 3 -s tgt -t src", ["translates src to tgt, not tgt to src"]),
        ("--max-epoch 3 --activation-fn gelu", ["--activation-fn relu", "--activation-fn gelu"]),
        ("--max-epoch 3 --optimizer muon", ["--reset-optimizer", "FairseqMuon"]),
        ("--max-epoch 3 --arch selfkd_mhplstm", ["selfkd_transformer", "selfkd_mhplstm"]),
        (
            "--selfkd-alpha 1 --seed 7 --dropout 0.5",
            ["--selfkd-alpha 0.0", "--selfkd-alpha 1.0", "--seed 1", "--seed 7", "--dropout 0.5"],
        ),
    ],
)
def test_command_for_another_model_is_rejected(cli_runner, save_dir, flags, fragments):
    before = (save_dir / "checkpoint_last.pt").read_bytes()
    result = cli_runner.train(
        save_dir, f"{BASELINE_FLAGS} --share-all-embeddings {flags}", check=False
    )
    result.assert_user_error(*fragments)
    assert (save_dir / "checkpoint_last.pt").read_bytes() == before


def test_finished_run_accepts_moved_data_and_rejects_other_data(cli_runner, save_dir, tmp_path):
    data = shutil.copytree(cli_runner.data_dir, tmp_path / "moved")
    flags = f"{BASELINE_FLAGS} --share-all-embeddings --log-interval 5 --patience 9 -s src -t tgt"
    assert "already finished" in cli_runner.train(save_dir, flags, data=data).output
    tokens_path = data / "train.src-tgt.tgt.bin"
    content = tokens_path.read_bytes()
    tokens_path.write_bytes(content[2:4] + content[:2] + content[4:])  # swaps two 16-bit token IDs
    cli_runner.train(save_dir, flags, data=data, check=False).assert_user_error(
        "other training data"
    )


def test_rollback_is_kept_regardless_of_modification_times(cli_runner, save_dir):
    shutil.copy(save_dir / "checkpoint1.pt", save_dir / "checkpoint_last.pt")
    os.utime(save_dir / "checkpoint2.pt", (time.time() + 1000,) * 2)
    flags = f"{BASELINE_FLAGS} --share-all-embeddings --max-update 7 --disable-validation"
    result = cli_runner.train(save_dir, flags)
    assert result.get_log_records()[0]["num_updates"] == "7"


def test_locked_save_directory_is_rejected_on_every_rank(cli_runner, save_dir):
    flags = (
        f"{COMMON_FLAGS} {PLUGIN_MODEL_FLAGS} {ADAM_FLAGS} {BASELINE_FLAGS} "
        f"--distributed-world-size 2 --device-id 0"
    )
    flags += " --distributed-backend gloo --distributed-no-spawn"
    flags += f" --distributed-init-method 'file://{save_dir.parent}/rendezvous'"
    with lock_output(save_dir):
        ranks = [
            cli_runner.start("train", f"{flags} --distributed-rank {rank}", "--save-dir", save_dir)
            for rank in (0, 1)
        ]
        for wait in ranks:
            wait(check=False).assert_user_error("another process is writing", str(save_dir))


@pytest.fixture(scope="module")
def exported(cli_runner, baseline, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("export") / "export"
    return (
        export(cli_runner.data_dir, baseline / "checkpoint_last.pt", output_directory) / "model.pt"
    )


@pytest.fixture(scope="module")
def other_data_dir(tmp_path_factory):
    return prepare_corpus(tmp_path_factory.mktemp("other"), 60, vocab_size=500)


@pytest.mark.parametrize("is_export", [False, True])
def test_finetuning_maps_embeddings_by_token(
    cli_runner, baseline, exported, other_data_dir, tmp_path, is_export
):
    pretrained = baseline / "checkpoint_last.pt"
    old_weights = read_checkpoint(pretrained)["model"]
    if is_export:
        pretrained = exported
    data = other_data_dir
    flags = f"{ZERO_LR_FLAGS} --store-ema --finetune-from-model '{pretrained}'"
    result = cli_runner.train(tmp_path / "run", flags, data=data)

    old, new = (Dictionary.load(str(path / "dict.tgt.txt")) for path in (cli_runner.data_dir, data))
    tokens = [token for token in new.symbols if not token.startswith("madeupword")]
    known = [token for token in tokens if token in old]
    assert len(old) != len(new) and 0 < len(known) < len(tokens)
    assert f"{len(known)} tokens are mapped, {len(tokens) - len(known)} new" in result.output
    new_weights = checkpoint_helpers.load_weights(tmp_path / "run")
    for name in "encoder.embed_tokens", "decoder.embed_tokens", "decoder.output_projection":
        actual, expected = new_weights[f"{name}.weight"], old_weights[f"{name}.weight"]
        assert_close(actual[[*map(new.index, known)]], expected[[*map(old.index, known)]])
        assert actual[[new.index(token) for token in tokens if token not in old]].std() > 0.1


def test_export_is_rejected_with_another_dictionary(cli_runner, exported, tmp_path):
    data = shutil.copytree(cli_runner.data_dir, tmp_path / "data")
    symbols = checkpoint_helpers.swap_dictionary_entries(data / "dict.tgt.txt")
    cli_runner.generate(exported, data=data, check=False).assert_user_error(str(exported), *symbols)


def test_shards_with_different_dictionaries_are_rejected(cli_runner, tmp_path):
    shard = shutil.copytree(cli_runner.data_dir, tmp_path / "shard")
    symbols = checkpoint_helpers.swap_dictionary_entries(shard / "dict.src.txt")
    result = cli_runner.train(
        tmp_path / "run", BASELINE_FLAGS, data=f"{cli_runner.data_dir}:{shard}", check=False
    )
    result.assert_user_error(str(shard), "source dictionary", *symbols)


def test_run_length_counts_each_shard_and_each_training_file(cli_runner, tmp_path):
    small, large = (
        shutil.copytree(cli_runner.data_dir, tmp_path / name) for name in ("small", "large")
    )
    for file in cli_runner.data_dir.glob("valid.src-tgt.*"):
        shutil.copy(file, small / file.name.replace("valid", "train"))
        shutil.copy(file, large / file.name.replace("valid", "train1"))
    flags = "--batch-size 6 --max-epoch 2 --warmup-updates 2 --disable-validation"
    result = cli_runner.train(tmp_path / "run", flags, data=f"{small}:{large}")
    assert get_batch_sizes(result) == [6] * (1 + 5)
    assert ["kd_weight" in log for log in result.get_log_records()] == [False] * 4 + [True] * 2
    flags += " --max-epoch 5 --warmup-updates 7"
    result = cli_runner.train(tmp_path / "short", flags, data=f"{small}:{large}", check=False)
    result.assert_user_error("after 13 updates")


def test_corpus_smaller_than_the_batch_size_multiple_trains(cli_runner, tmp_path):
    flags = f"{BASELINE_FLAGS} --required-batch-size-multiple 32 --batch-size 32 --no-save"
    flags += " --disable-validation"
    assert get_batch_sizes(cli_runner.train(tmp_path, flags)) == [24, 24]


def test_continued_stock_run_gets_every_pair_from_the_next_epoch(cli_runner, tmp_path):
    """24 pairs make batches of 7, 7, 7 and 3, of which fairseq's main drops the last."""
    flags = "--required-batch-size-multiple 7 --batch-size 7 --disable-validation"
    stock = f"{flags} --max-epoch 1 --save-interval-updates 1"
    expected = get_batch_sizes(
        cli_runner.train(tmp_path / "stock", stock, f"{UPSTREAM_MODEL_FLAGS} {ADAM_FLAGS}")
    )
    (save_dir := tmp_path / "run").mkdir()
    shutil.copy(tmp_path / "stock" / "checkpoint_1_1.pt", save_dir / "checkpoint_last.pt")
    cli_runner.train(save_dir, f"{flags} --selfkd-alpha 0 --max-update 2")
    sizes = get_batch_sizes(cli_runner.train(save_dir, f"{flags} --selfkd-alpha 0 --max-epoch 3"))
    first_epoch = (
        checkpoint_helpers.load_weights(path, "checkpoint1.pt")
        for path in (save_dir, tmp_path / "stock")
    )
    assert_close(*first_epoch, atol=2e-5, rtol=0)
    assert sizes[:-8] == expected[2:]
    assert sum(sizes[-8:-4]) == sum(sizes[-4:]) == 24


def test_decoding_needs_no_file_or_flag_of_training(cli_runner, tmp_path):
    write_corpus(tmp_path, train=8, valid=2, test=1)
    word = (tmp_path / "train.src").read_text().split()[0]
    (tmp_path / "test.src").write_text(f"{word} " * 1100 + "\n")
    splits = tmp_path / "train", tmp_path / "valid"
    data = prepare("src", "tgt", *splits, tmp_path / "data", tmp_path / "test", vocab_size=400).path
    (embeddings := tmp_path / "embeddings.txt").write_text(f"1 16\n<unk>{' 0.5' * 16}\n")
    flags = f"{ZERO_LR_FLAGS} --max-source-positions 9000 --encoder-embed-path '{embeddings}'"
    cli_runner.train(tmp_path / "run", flags, data=data)
    embeddings.unlink()
    for task in "selfkd_translation", "translation":
        result = cli_runner.generate(
            tmp_path / "run" / "checkpoint_last.pt",
            f"--task {task} --beam 1 --max-len-b 2",
            data=data,
        )
        assert len(checkpoint_helpers.parse_hypotheses(result)) == 1
