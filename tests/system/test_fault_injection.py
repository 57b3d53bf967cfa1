"""After a kill or a full disk, rerunning a command gives the files of a fault-free run.

`--kills N` sets the number of kills; there is one full-disk fault per four kills.
"""

import json
import random
import re
import shlex
import shutil
import signal

import pytest
from torch.testing import assert_close

from commands import ADAM_FLAGS, COMMON_FLAGS, MODEL_SHAPE_FLAGS, PLUGIN_MODEL_FLAGS
from fault_injection import FaultInjectedCommand
from selfkd_plugin.checkpoint.files import get_num_updates, read_checkpoint
from selfkd_plugin.text.synthetic import write_corpus
from selfkd_plugin.workflows.prepare import prepare

SELFKD_MODULE = "selfkd_plugin.__main__"
TRAINING_FLAGS = (
    f"{COMMON_FLAGS} {PLUGIN_MODEL_FLAGS} {ADAM_FLAGS} --selfkd-warmup-updates "
    f"2 --dropout 0.2 --store-ema --max-update 9 "
    "--encoder-layers 2 --decoder-layers 2 --batch-size 6 --save-interval-updates 3 "
    "--keep-interval-updates 1 --keep-best-checkpoints 2"
)
# fairseq deletes old checkpoints after a save, so a kill after the last one can leave some.
is_old_checkpoint = re.compile(r".*/checkpoint(_\d+_\d+|\.best_.+)\.pt").fullmatch


@pytest.fixture
def work_dir(tmp_path):
    return tmp_path / "work"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    write_corpus(root, train=60, valid=4, test=4)
    return root


@pytest.fixture(scope="module")
def teacher(cli_runner, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp("teacher")
    cli_runner.train(
        work_dir, "--selfkd-alpha 0 --max-update 2 --encoder-layers 1 --decoder-layers 1"
    )
    return work_dir / "checkpoint_last.pt"


def get_corpus_flags(corpus):
    splits = (f"--{split}={corpus / split}" for split in ("train", "valid", "test"))
    return "-s", "src", "-t", "tgt", *splits, "--vocab-size=400"


def read_comparable_content(file):
    """Return the content of `file` without its timings."""
    if file.suffix == ".pt":
        state = read_checkpoint(file)
        moments = state.get("last_optimizer_state", {}).get("state", {})
        return state["model"], state["extra_state"].get("ema", {}), moments, get_num_updates(state)
    if file.name == "report.json":
        return [{**system, "minutes": 0} for system in json.loads(file.read_text())["systems"]]
    if file.name == "commands.jsonl":
        return {shlex.join(json.loads(line)["command"]) for line in file.read_text().splitlines()}
    if file.is_dir() or file.suffix == ".log" or file.stem == "report":
        return None
    return re.sub(rb'"device_seconds": [\d.]+', b"", file.read_bytes())


@pytest.fixture
def check_recovery(request, device):
    def assert_directories_equal(work_dir, expected_dir, fault_point):
        actual, expected = (
            {str(path.relative_to(root)) for path in root.rglob("*")}
            for root in (work_dir, expected_dir)
        )
        leftover_checkpoints = [name for name in actual - expected if is_old_checkpoint(name)]
        assert expected
        assert len(leftover_checkpoints) <= 2, fault_point
        assert actual - {*leftover_checkpoints} == expected, fault_point
        for name in expected if device.type == "cpu" else ():  # GPU runs are not deterministic
            actual_content, expected_content = (
                read_comparable_content(work_dir / name),
                read_comparable_content(expected_dir / name),
            )
            if name.endswith(".pt"):
                assert_close(
                    actual_content,
                    expected_content,
                    atol=0,
                    rtol=0,
                    msg=f"{name} differs after {fault_point}",
                )
            else:
                assert actual_content == expected_content, (name, fault_point)

    def check_recovery(command, num_kills, path_fragment, setup=lambda: None):
        """The first kill and the first full disk fall in a file whose path has `path_fragment`."""
        num_kills = request.config.getoption("--kills") or num_kills
        work_dir, rng = command.directory, random.Random(request.node.name)
        work_dir.mkdir()
        setup()
        timeline = command.record_timeline()
        expected_dir = work_dir.rename(work_dir.with_name("expected"))
        full_disk_points = timeline.sample_write_points(
            -(-num_kills // 4), rng, path_fragment, full_disk=True
        )
        for fault_point in (
            *timeline.sample_kill_points(num_kills, rng, path_fragment),
            *full_disk_points,
        ):
            work_dir.mkdir()
            setup()
            result = command.run(fault_point)
            print(
                fault_point,
                timeline.files.get(fault_point.event_index),
                result.output.splitlines()[-1:],
            )
            assert result.returncode == (1 if fault_point.full_disk else -signal.SIGKILL), (
                fault_point
            )
            if fault_point.full_disk:
                assert "Traceback" not in result.output
                assert re.search(
                    f"error: .*{re.escape(str(work_dir))}", result.output.splitlines()[-1]
                )
            rerun = command.run()
            assert rerun.returncode == 0, rerun.output[-1500:]
            assert_directories_equal(work_dir, expected_dir, fault_point)
            shutil.rmtree(work_dir)

    return check_recovery


def test_training_recovers_from_faults(cli_runner, work_dir, check_recovery):
    flags = (
        cli_runner.data_dir,
        *shlex.split(TRAINING_FLAGS),
        "--save-dir",
        work_dir / "run",
        *cli_runner.device_flags,
    )
    check_recovery(
        FaultInjectedCommand("fairseq_cli.train", flags, work_dir), 1, "checkpoint.best_"
    )


@pytest.mark.parametrize("out", ["new", "existing"])
def test_prepare_recovers_from_faults(corpus, work_dir, check_recovery, out):
    def setup():
        if out == "existing":
            prepare(
                "src",
                "tgt",
                *[corpus / "valid"] * 2,
                work_dir / out,
                subword="subword-nmt",
                keep_overlap=True,
            )

    flags = "prepare", *get_corpus_flags(corpus), "--overwrite", "--out", work_dir / out
    check_recovery(FaultInjectedCommand(SELFKD_MODULE, flags, work_dir), 3, "/train.", setup)


@pytest.mark.parametrize("out", ["new", "empty"])
def test_distill_recovers_from_faults(cli_runner, teacher, work_dir, check_recovery, out):
    flags = "distill", cli_runner.data_dir, "--path", teacher, "--beam=1", "--out", work_dir / out
    three_chunks = "from selfkd_plugin.workflows import distill; distill.CHUNK_SIZE = 9"
    command = FaultInjectedCommand(
        SELFKD_MODULE, [*flags, *cli_runner.device_flags], work_dir, three_chunks
    )
    check_recovery(command, 2, ".tokens", (work_dir / "empty").mkdir)


def test_experiment_recovers_from_faults(cli_runner, corpus, work_dir, check_recovery, request):
    systems = ["baseline", "selfkd"] if request.config.getoption("--kills") else ["selfkd"]
    shape = f"--flags={MODEL_SHAPE_FLAGS} --encoder-layers 2 --decoder-layers 2 --batch-size 16"
    flags = (
        *get_corpus_flags(corpus),
        f"{shape} --save-interval-updates 2",
        "--updates=6",
        "--beam=1",
    )
    flags = "experiment", *flags, "--jobs=1", "--out", work_dir / "runs", *cli_runner.device_flags
    check_recovery(
        FaultInjectedCommand(SELFKD_MODULE, [*flags, "--systems", *systems], work_dir),
        1,
        "checkpoint_last.pt.partial",
    )
