"""`ctc_nat` and `dag_nat` through fairseq's commands and the Translator."""

import pytest
from torch.testing import assert_close

from checkpoint_helpers import load_weights, parse_hypotheses
from commands import ADAM_FLAGS, USER_DIR_FLAG
from selfkd_plugin import Translator
from selfkd_plugin.inference.fairseq_engine import FairseqEngine
from selfkd_plugin.inference.options import EngineOptions

ARCHITECTURES = ["ctc_nat", "dag_nat"]
NO_HINT_FLAGS = "--hint-hidden-weight 0 --hint-alignment-weight 0"
SELF_KD_FLAGS = "--selfkd-alpha 1 --selfkd-warmup-updates 1"


def get_student_flags(arch):
    return (
        f"{USER_DIR_FLAG} --task hint_nat_translation --arch {arch} --criterion {arch}_loss "
        f"--precision fp32 --label-smoothing {0.1 * (arch != 'dag_nat')} --decoder-layers 2 "
        f"{ADAM_FLAGS}"
    )


@pytest.fixture(scope="module")
def teacher(cli_runner, tmp_path_factory):
    directory = tmp_path_factory.mktemp("teacher")
    cli_runner.train(directory, "--max-update 2 --selfkd-alpha 0")
    return directory / "checkpoint_last.pt"


@pytest.fixture(scope="module", params=ARCHITECTURES)
def student(request, cli_runner, teacher, tmp_path_factory):
    """The directory, flags and result of a run with every training feature."""
    directory = tmp_path_factory.mktemp(request.param)
    flags = f"{get_student_flags(request.param)} --teacher-path '{teacher}' --nat-preset tuned "
    flags += f"{SELF_KD_FLAGS} --dropout 0.1 --eval-bleu --max-update 4 --save-interval-updates 2 "
    flags += "--nat-upsample-factor 3"
    return directory, flags, cli_runner.train(directory, base=flags)


def test_log_has_hints_self_distillation_unaligned_pairs_and_bleu(student):
    first, second, *_ = student[2].get_log_records()
    assert {"hint_hidden", "hint_alignment", "unaligned_pairs"} <= first.keys()
    assert "kd_pearson" not in first and "kd_pearson" in second
    assert {"valid_bleu", "valid_unaligned_pairs"} <= student[2].get_log_records("valid")[0].keys()


def test_resume_is_exact_and_rejects_another_upsample_factor(cli_runner, student, tmp_path, device):
    directory, flags, _ = student
    flags += f" --restore-file '{directory}/checkpoint_1_2.pt'"
    result = cli_runner.train(tmp_path, "--nat-upsample-factor 4", flags, check=False)
    result.assert_user_error("--nat-upsample-factor 3", "--nat-upsample-factor 4")
    assert len(cli_runner.train(tmp_path, base=flags).get_log_records()) == 2
    tolerance = 0 if device.type == "cpu" else 1e-3
    assert_close(load_weights(tmp_path), load_weights(directory), atol=tolerance, rtol=0)


def test_fairseq_commands_and_translator_agree(cli_runner, student, teacher, device):
    checkpoint, data = student[0] / "checkpoint_last.pt", cli_runner.data_dir
    source_path = data.parent / "test.src"
    sources = source_path.read_text().splitlines()
    options = {"precision": "fp32", "cpu": device.type == "cpu"}
    flags = f"{USER_DIR_FLAG} --task hint_nat_translation --precision fp32 --unkpen inf"

    result = cli_runner.start("interactive", flags, "--path", checkpoint, "--input", source_path)()
    actual = [line.split("\t")[2] for line in result.output.split("\n") if line.startswith("D-")]
    assert any(actual) and actual == Translator(data, checkpoint, **options).translate(sources)

    flags += f" --teacher-path '{teacher}' --max-len-b 200"
    actual = parse_hypotheses(cli_runner.generate(checkpoint, flags, ""))
    engine = FairseqEngine(data, checkpoint, EngineOptions(teacher_path=teacher, **options))
    expected = engine.translate_pieces(engine.load_subwords().encode(sources))
    assert any(actual) and actual == list(map(" ".join, expected))


def test_two_ranks_equal_gradient_accumulation(cli_runner, teacher, tmp_path):
    """The third update has a dummy batch."""
    flags = f"--batch-size 5 --teacher-path '{teacher}' {SELF_KD_FLAGS} --disable-validation"
    base = get_student_flags("dag_nat")
    cli_runner.train(tmp_path / "one", f"{flags} --update-freq 2 --max-update 3", base)
    cli_runner.train_distributed(tmp_path / "two", flags, 3, base)
    assert_close(load_weights(tmp_path / "two"), load_weights(tmp_path / "one"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("arch", "flags", "message"),
    [
        ("ctc_nat", "--criterion hint_nat_loss", "a ctc_nat model needs --criterion ctc_nat_loss"),
        ("ctc_nat", "--nat-upsample-factor 1", "--nat-upsample-factor must be an integer from 2"),
        ("ctc_nat", "--report-accuracy", "does not take --report-accuracy"),
        ("dag_nat", "--label-smoothing 0.1", "needs --label-smoothing 0, got 0.1"),
        ("hint_nat", "--selfkd-beta 2", "--selfkd-beta needs --selfkd-alpha"),
    ],
)
def test_incompatible_flag_is_rejected_by_name(cli_runner, tmp_path, arch, flags, message):
    flags = f"{NO_HINT_FLAGS} --max-update 1 {flags}"
    result = cli_runner.train(tmp_path, flags, get_student_flags(arch), check=False)
    result.assert_user_error(message)
