"""One update of fairseq-train against the float64 reference."""

import pytest

import checkpoint_helpers
import reference
from commands import ADAM_FLAGS, PLUGIN_MODEL_FLAGS, UPSTREAM_MODEL_FLAGS
from factories import compute_max_relative_error
from reference import ReferenceSettings

TOLERANCE = 5e-5
# With a learning rate of 1, the change in the weights is the gradient.
ONE_UPDATE_FLAGS = (
    "--optimizer sgd --lr 1 --max-update 1 --selfkd-warmup-updates 0 --disable-validation"
)
PRE_NORM = "--encoder-normalize-before --decoder-normalize-before"


def run_one_update(cli_runner, directory, flags, shape=""):
    """Fine-tune a stock checkpoint for a step. Return its weights, the gradient, and the log."""
    cli_runner.train(
        directory / "start", f"{shape} --max-update 2", base=f"{UPSTREAM_MODEL_FLAGS} {ADAM_FLAGS}"
    )
    start = f"--finetune-from-model '{directory}/start/checkpoint_last.pt'"
    result = cli_runner.train(
        directory / "end",
        f"--batch-size 24 {shape} {start} {flags}",
        PLUGIN_MODEL_FLAGS + " " + ONE_UPDATE_FLAGS,
    )
    before, after = (
        checkpoint_helpers.load_weights(directory / "start"),
        checkpoint_helpers.load_weights(directory / "end"),
    )
    token_count = sum(
        len(target) for _, target in checkpoint_helpers.load_training_pairs(cli_runner.data_dir)
    )
    names = [name for name in before if not name.endswith("version")]
    gradient = {
        name: (before[name].double() - after[name].double()) * token_count for name in names
    }
    return before, gradient, result.get_log_records()[0]


@pytest.fixture(scope="module")
def default_update(cli_runner, tmp_path_factory):
    return run_one_update(cli_runner, tmp_path_factory.mktemp("update"), "")


def compute_reference(cli_runner, weights, settings, **shape):
    return reference.compute_gradients(
        weights,
        checkpoint_helpers.load_training_pairs(cli_runner.data_dir),
        settings,
        heads=2,
        **shape,
    )


def test_default_update_and_its_log_equal_the_reference(cli_runner, default_update):
    weights, gradient, log = default_update
    expected, totals = compute_reference(cli_runner, weights, ReferenceSettings())
    assert compute_max_relative_error(gradient, expected) < TOLERANCE
    names = {"kd_pearson": "pearson", "kd_rank": "rank", "kd_weight": "weight"}
    for key, name in {**names, "kd_grad": "applied", "mt_grad": "main"}.items():
        assert float(log[key]) == pytest.approx(totals[name] / totals["pairs"], abs=1e-4), key


@pytest.mark.parametrize(
    "changed_setting",
    [
        {"alpha": 0},
        {"adaptation": False},
        {"detach": False},
        {"beta": 0},
        {"reduction": "sum"},
        {"teacher": "last"},
    ],
    ids=str,
)
def test_comparison_detects_a_changed_setting(cli_runner, default_update, changed_setting):
    weights, gradient, _ = default_update
    assert (
        compute_max_relative_error(
            gradient,
            compute_reference(cli_runner, weights, ReferenceSettings(**changed_setting))[0],
        )
        > 10 * TOLERANCE
    )


def test_comparison_detects_distilled_padding(cli_runner, tmp_path):
    """Padding has no translation gradient, so its distillation shows only without adaptation."""
    weights, gradient, _ = run_one_update(cli_runner, tmp_path, "--selfkd-no-gradient-adaptation")
    correct, incorrect = (
        ReferenceSettings(adaptation=False, distil_padding=padded) for padded in (False, True)
    )
    assert (
        compute_max_relative_error(gradient, compute_reference(cli_runner, weights, correct)[0])
        < TOLERANCE
    )
    assert (
        compute_max_relative_error(gradient, compute_reference(cli_runner, weights, incorrect)[0])
        > 10 * TOLERANCE
    )


@pytest.mark.parametrize(
    ("shape", "flags", "settings"),
    [
        (
            "--share-all-embeddings",
            "--selfkd-alpha 1.5 --selfkd-beta 0.7 --selfkd-teacher last --selfkd-encoder-layers "
            "none --batch-size 8 --update-freq 3",
            ReferenceSettings(alpha=1.5, beta=0.7, teacher="last", encoder_layers=()),
        ),
        (
            PRE_NORM,
            "--selfkd-rank-reduction sum --selfkd-encoder-layers 1,3 --selfkd-decoder-layers 2-3",
            ReferenceSettings(reduction="sum", encoder_layers=(1,), decoder_layers=(2,)),
        ),
        (
            PRE_NORM,
            "--arch transformer --selfkd-no-gradient-adaptation",
            ReferenceSettings(adaptation=False),
        ),
    ],
    ids=["weights, last, micro-batches", "pre-norm, sum, chosen layers", "stock layers"],
)
def test_flags_match_the_reference_settings(cli_runner, tmp_path, shape, flags, settings):
    weights, gradient, _ = run_one_update(cli_runner, tmp_path, flags, shape)
    expected, _ = compute_reference(cli_runner, weights, settings, pre_norm=shape == PRE_NORM)
    assert compute_max_relative_error(gradient, expected) < TOLERANCE
