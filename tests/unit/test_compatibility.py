"""The comparison of checkpoints, on states that hold only what is compared."""

from argparse import Namespace

import pytest
import torch
from torch import nn

from selfkd_plugin.checkpoint import compatibility
from selfkd_plugin.checkpoint.run_record import RunRecord, is_same_run, read_run_record
from selfkd_plugin.errors import UserError
from selfkd_plugin.modules.norm import LanguageNorm
from selfkd_plugin.training.vocabulary import check_mappable, map_vocabulary

MODEL = {"encoder_attention_heads": 2, "activation_fn": "relu", "decoder_normalize_before": False}


def build_state(model=None, task=None, seed=1, save_dir="a", update_counts=(4,), position=(2, 0)):
    config = {"model": model or Namespace(**MODEL), "task": task or {}, "common": {"seed": seed}}
    return {
        "cfg": {**config, "checkpoint": {"save_dir": save_dir}},
        "model": {
            f"{stack}.embed_tokens.weight": torch.zeros(6, 1) for stack in ("encoder", "decoder")
        },
        "optimizer_history": [{"num_updates": count} for count in update_counts],
        "extra_state": {
            "train_iterator": position
            and {"epoch": position[0], "iterations_in_epoch": position[1]}
        },
    }


def build_signature(path="a.pt", **options):
    return compatibility.get_checkpoint_signature(build_state(**options), path)


def write_dictionaries(directory, symbols):
    directory.mkdir()
    for name in "dict.de.txt", "dict.en.txt":
        (directory / name).write_text("".join(f"{symbol} 1\n" for symbol in symbols))
    (directory / "train.de-en.de.idx").touch()
    return str(directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"encoder_attention_heads": 4},
            "--encoder-attention-heads 2, .* --encoder-attention-heads 4",
        ),
        ({"decoder_normalize_before": True}, "with no --decoder-normalize-before"),
        ({"no_scale_embedding": True}, "b.pt has --no-scale-embedding"),
        ({"share_all_embeddings": True}, "--share-all-embeddings"),
    ],
)
def test_setting_that_changes_the_architecture_is_reported(change, message):
    changed = build_signature("b.pt", model=Namespace(**MODEL | change))
    with pytest.raises(UserError, match=message):
        compatibility.check_model_settings(build_signature(), changed)


def test_nested_config_and_regularization_do_not_change_the_model_settings():
    nested = {"encoder": {"attention_heads": 2, "layerdrop": 0.1, "embed_path": "x"}}
    nested |= {"activation_fn": "relu", "decoder_normalize_before": False, "dropout": 0.3}
    assert build_signature(model=nested).settings == build_signature().settings == MODEL


def test_sequence_setting_equals_its_text():
    text, items = (build_signature(model={"encoder_layers": x}) for x in ("(3, 7)", [3, 7]))
    assert text.settings == items.settings


def test_stock_checkpoints_are_compared_by_their_recorded_data_directories(tmp_path):
    states = {
        name: build_state(task={"data": write_dictionaries(tmp_path / name, name)})
        for name in ("xy", "yx")
    }
    with pytest.raises(UserError, match="entry 4 is 'y', but that of xy is 'x'"):
        compatibility.check_ensemble(states)
    states["yx"]["cfg"]["task"] = {"source_lang": "en", "target_lang": "de"}
    with pytest.raises(UserError, match="translates en to de, not de to en"):
        compatibility.check_ensemble(states)


def test_recorded_dictionary_of_another_size_is_ignored(tmp_path):
    signature = build_signature(task={"data": write_dictionaries(tmp_path / "data", "xyz")})
    assert signature.dictionaries == {}


def test_export_without_stored_dictionaries_reads_them_from_its_directory(tmp_path):
    write_dictionaries(tmp_path / "export", "xy")
    task = {"data": ".", "source_lang": "de", "target_lang": "en"}
    signature = build_signature(tmp_path / "export" / "model.pt", task=task, position=None)
    assert signature.dictionaries["target"][4:] == ["x", "y"]


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ({}, True),
        ({"seed": 2}, False),
        ({"save_dir": "b"}, False),
        ({"save_dir": "b", "update_counts": (4, 8)}, True),
        ({"save_dir": "b", "update_counts": (2, 8)}, False),
        ({"seed": None}, False),
    ],
)
def test_runs_without_a_record_are_compared_by_seed_and_history(later, expected):
    assert is_same_run(build_state(), build_state(**later)) is expected


def test_recorded_run_id_takes_precedence():
    first, second = build_state(), build_state(seed=2, save_dir="b")
    read_run_record(first).write(second)
    assert is_same_run(first, second)
    RunRecord("another").write(first)
    assert not is_same_run(first, second)


@pytest.mark.parametrize(("position", "expected"), [((3, 0), 3), ((3, 1), 4)])
def test_epoch_that_a_stock_run_has_begun_stays_incomplete(position, expected):
    assert read_run_record(build_state(position=position)).first_complete_epoch == expected


def test_record_with_missing_and_unknown_fields_is_read():
    state = build_state()
    state["extra_state"]["selfkd_run"] = {"run_id": "a", "data_size": 9}
    assert read_run_record(state) == RunRecord("a")


def build_vocabulary_signature(symbols):
    sizes = {"source": len(symbols)}
    return compatibility.ModelSignature("model", {"source": symbols}, sizes, None, {}, {})


def test_language_parameters_follow_their_tags():
    old, new = map(build_vocabulary_signature, (["<2de>", "<2en>"], ["<2cs>", "<2de>", "<2en>"]))
    weights = {"norm.weight": torch.tensor([[2.0], [3.0]])}
    map_vocabulary(weights, old, new, nn.ModuleDict({"norm": LanguageNorm(1, 3)}))
    assert weights["norm.weight"].tolist() == [[1.0], [2.0], [3.0]]


def test_unknown_dictionary_of_another_size_cannot_be_mapped():
    with pytest.raises(UserError, match=r"has 6 entries.* has 1; .*stores no dictionaries"):
        check_mappable(build_signature(), build_vocabulary_signature(["x"]))
