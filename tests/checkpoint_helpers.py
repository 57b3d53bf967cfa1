"""Readers for the checkpoints, data and hypotheses that the commands write."""

import shutil

from fairseq.data import data_utils

from commands import REPO_ROOT
from selfkd_plugin.checkpoint.files import get_num_updates, read_checkpoint
from selfkd_plugin.compat.fairseq_0_12_2 import is_fastpath_parameter


def unpack_stored_models(directory):
    """Unpack the data directories, checkpoints and exports of tests/fixtures."""
    for name in "data", "checkpoints", "adam":
        shutil.unpack_archive(REPO_ROOT / f"tests/fixtures/f97d26a/{name}.tar.xz", directory)


def load_last_checkpoint(save_dir):
    return read_checkpoint(save_dir / "checkpoint_last.pt")


def drop_unused_weights(state_dict):
    """Omit the tensors that fairseq 0.12.2 stores and never reads."""
    return {
        k: w
        for k, w in state_dict.items()
        if not (is_fastpath_parameter(k) or k.endswith("_float_tensor"))
    }


def load_weights(save_dir, filename="checkpoint_last.pt"):
    return drop_unused_weights(read_checkpoint(save_dir / filename)["model"])


def load_weights_and_ema(save_dir):
    """Return the last weights, and the EMA weights, which are empty only without --store-ema."""
    state = load_last_checkpoint(save_dir)
    ema = state["extra_state"].get("ema", {})
    assert bool(ema) == state["cfg"]["ema"]["store_ema"]
    return drop_unused_weights(state["model"]), drop_unused_weights(ema)


def load_num_updates(save_dir):
    return get_num_updates(load_last_checkpoint(save_dir))


def load_training_pairs(data_dir):
    sides = [str(data_dir / f"train.src-tgt.{language}") for language in ("src", "tgt")]
    source, target = map(data_utils.load_indexed_dataset, sides)
    return [(source[i].clone(), target[i].clone()) for i in range(len(source))]


def parse_hypotheses(result):
    """Return the text of fairseq-generate's hypotheses, in the order of its input."""
    rows = [line.split("\t") for line in result.output.splitlines() if line.startswith("H-")]
    return [row[2] for row in sorted(rows, key=lambda row: int(row[0][2:]))]


def swap_dictionary_entries(dictionary):
    """Swap a dictionary's first two entries, and return them as an error would quote them."""
    first, second, *rest = dictionary.read_text().splitlines(keepends=True)
    dictionary.write_text("".join([second, first, *rest]))
    return repr(first.split()[0]), repr(second.split()[0])
