"""The teacher-free methods and the GPU paths, through fairseq-train."""

from functools import cache

import pytest
from torch.testing import assert_close

from checkpoint_helpers import load_weights_and_ema
from commands import ADAM_FLAGS, PLUGIN_MODEL_FLAGS

ALL_METHOD_FLAGS = (
    "--share-all-embeddings --dropout 0.1 --optimizer muon --weight-decay 0.1 --store-ema "
    "--consistency-weight 2 --consistency-warmup-updates 2 "
    "--both-directions-updates 5 --selfkd-warmup-updates 3"
)
GRAPH_TEST_FLAGS = "--selfkd-warmup-updates 2 --update-freq 2 --max-update 4 --report-accuracy"


@pytest.fixture
def graph_prelude(device):
    """Return the code that installs fake CUDA graphs, if `device` has no real ones."""
    return "import fake_cuda_graphs; fake_cuda_graphs.install()" if device.type == "cpu" else ""


def test_resume_is_exact_with_every_method(cli_runner, tmp_path, device):
    cli_runner.train(tmp_path / "uninterrupted", f"{ALL_METHOD_FLAGS} --max-update 8")
    for updates in 2, 4, 8:
        result = cli_runner.train(
            tmp_path / "resumed", f"{ALL_METHOD_FLAGS} --max-update {updates}"
        )
        assert ("no second pass in this run" in result.output) == (updates == 2)
    actual, expected = (
        load_weights_and_ema(tmp_path / "resumed"),
        load_weights_and_ema(tmp_path / "uninterrupted"),
    )
    assert_close(actual, expected, atol=0 if device.type == "cpu" else 1e-3, rtol=0)
    assert "\nH-" in cli_runner.generate(tmp_path / "uninterrupted" / "checkpoint_last.pt").output


def test_each_method_first_changes_the_loss_at_the_expected_update(cli_runner, tmp_path, device):
    @cache
    def get_losses(flags):
        common_flags = "--share-all-embeddings --selfkd-alpha 0 --max-update 4"
        result = cli_runner.train(tmp_path / flags.replace(" ", ""), f"{common_flags} {flags}")
        return [float(stats["nll_loss"]) for stats in result.get_log_records()]

    # On a CPU, R-Drop leaves the first pass's dropout masks unchanged, so the logged loss first
    # differs one update later.
    rdrop_flags = "--dropout 0.1 --consistency-weight 9 --consistency-warmup-updates"
    for flags, control, first in (
        ("--optimizer muon --warmup-init-lr 0.01", "--dropout 0", {1}),
        ("--both-directions-updates 2", "--dropout 0", {0}),
        (f"{rdrop_flags} 2", f"{rdrop_flags} 4", {3} if device.type == "cpu" else {2, 3}),
    ):
        is_equal = [a == b for a, b in zip(get_losses(flags), get_losses(control), strict=True)]
        assert is_equal.index(False) in first, flags


def test_muon_trains_in_fp16(cli_runner, tmp_path):
    base = (
        f"{PLUGIN_MODEL_FLAGS.replace('--precision fp32', '--fp16 --fp16-init-scale 4')} "
        f"{ADAM_FLAGS}"
    )
    actual, expected = (
        [
            float(record["loss"])
            for record in cli_runner.train(
                tmp_path / name, f"{ALL_METHOD_FLAGS} --dropout 0 --max-update 6", **options
            ).get_log_records()
        ]
        for name, options in (("fp16", {"base": base}), ("fp32", {}))
    )
    assert actual == pytest.approx(expected, abs=0.05) and len(actual) == 6


def test_graph_path_matches_eager_training(cli_runner, tmp_path, graph_prelude):
    eager = cli_runner.train(tmp_path / "eager", f"{GRAPH_TEST_FLAGS} --gpu-path eager")
    replayed = cli_runner.train(
        tmp_path / "graphs", f"{GRAPH_TEST_FLAGS} --gpu-path graphs", prelude=graph_prelude
    )
    assert_close(
        load_weights_and_ema(tmp_path / "graphs"),
        load_weights_and_ema(tmp_path / "eager"),
        atol=1e-4,
        rtol=0,
    )
    assert len(eager.get_log_records()) == 4
    assert "kd_pearson" in eager.get_log_records()[-1]
    for actual, expected in zip(replayed.get_log_records(), eager.get_log_records(), strict=True):
        assert actual.keys() == expected.keys()
        for key in {"loss", "accuracy", "wpb", "bsz", "gnorm", *({"kd_pearson"} & actual.keys())}:
            assert float(actual[key]) == pytest.approx(float(expected[key]), abs=2e-3)


def test_graph_path_supports_attention_dropout_in_half_precision_only(
    cli_runner, tmp_path, graph_prelude
):
    flags = "--gpu-path graphs --attention-dropout 0.1 --selfkd-warmup-updates 0 --max-update 2"
    rejected = cli_runner.train(tmp_path / "fp32", flags, prelude=graph_prelude, check=False)
    rejected.assert_user_error("--gpu-path graphs does not support --attention-dropout in fp32")
    trained = cli_runner.train(
        tmp_path / "bf16", f"{flags} --precision bf16", prelude=graph_prelude
    )
    assert "GPU path: graphs" in trained.output and len(trained.get_log_records()) == 2


def test_graph_path_matches_eager_training_on_two_ranks(cli_runner, tmp_path, graph_prelude):
    flags = "--selfkd-warmup-updates 2 --batch-size 5 --gpu-path"  # an epoch ends in a dummy batch
    cli_runner.train_distributed(tmp_path / "eager", f"{flags} eager", 4)
    cli_runner.train_distributed(tmp_path / "graphs", f"{flags} graphs", 4, prelude=graph_prelude)
    assert_close(
        load_weights_and_ema(tmp_path / "graphs"),
        load_weights_and_ema(tmp_path / "eager"),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize(
    ("flags", "fragments"),
    [
        ("--consistency-warmup-updates 1", ["needs --consistency-weight"]),
        ("--consistency-weight 1 --arch transformer", ["--consistency-weight", "selfkd_*"]),
        ("--consistency-weight 1 --load-alignments", ["--load-alignments", "unchanged"]),
        ("--optimizer muon --muon-momentum 1", ["--muon-momentum", "< 1"]),
    ],
)
def test_invalid_flag_combination_is_rejected(cli_runner, tmp_path, flags, fragments):
    cli_runner.train(
        tmp_path, f"--selfkd-alpha 0 --max-update 1 {flags}", check=False
    ).assert_user_error(*fragments)
