"""Everything that release f97d26a stored still opens, decodes and resumes.

The files are described in tests/fixtures/README.md. Only commands and `Translator` are used here.
"""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from commands import REPO_ROOT, USER_DIR_FLAG, run_selfkd
from experiment_helpers import STORED_EXPERIMENT_COMMAND, STORED_SHAPE_FLAGS
from selfkd_plugin import Translator

TRAINING_FLAGS = (
    f"{USER_DIR_FLAG} --cpu --precision fp32 {STORED_SHAPE_FLAGS} "
    "--share-all-embeddings --dropout 0 "
    "--label-smoothing 0.1 --lr 0.01 --lr-scheduler inverse_sqrt --warmup-updates 40 "
    "--max-tokens 600 --num-workers 0 --seed 1 --no-epoch-checkpoints --validate-interval 1000 "
    "--log-format json --log-interval 1"
)
SELFKD = "--task selfkd_translation --arch selfkd_transformer --criterion selfkd_cross_entropy"
ADAM = f"{SELFKD} --optimizer adam --store-ema --ema-decay 0.9 --selfkd-warmup-updates 300"
MUON = (
    f"{SELFKD} --optimizer muon --selfkd-warmup-updates 150 --encoder-layers 1 "
    "--selfkd-encoder-layers none"
)


@pytest.fixture(autouse=True)
def unpack_stored_files(tmp_path, monkeypatch):
    """Unpack the archives into the working directory, since the files record relative paths."""
    for archive in (REPO_ROOT / "tests/fixtures/f97d26a").glob("*.tar.xz"):
        shutil.unpack_archive(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(REPO_ROOT))


def read_lines(path):
    return Path(path).read_text("utf-8").splitlines()


def read_files(*directories):
    paths = (path for directory in directories for path in Path(directory).rglob("*"))
    return {path: path.read_bytes() for path in paths if path.is_file()}


def run_training(cli_runner, data, flags, save_dir):
    save_dir, data = Path(save_dir).resolve(), Path(data).resolve()
    return cli_runner.start(
        "train", f"{TRAINING_FLAGS} {flags}", "--save-dir", save_dir, data=data
    )()


def test_stored_files_hold_no_local_path():
    pattern = re.compile(rb"/(?:home|Users|root|work|usr|opt|tmp)/(?!plasma)")
    files = read_files(".")
    assert Path("checkpoints/average.pt") in files
    assert [path for path, content in files.items() if pattern.search(content)] == []


@pytest.mark.parametrize(
    ("name", "data", "path", "options"),
    [
        ("adam", "data", "checkpoints/adam/checkpoint_last.pt", {}),
        ("adam-ema", "data", "checkpoints/adam/checkpoint_last.pt", {"ema": True}),
        ("average", "data", "checkpoints/average.pt", {}),
        ("muon", "data", "checkpoints/muon/checkpoint_last.pt", {}),
        ("mhplstm", "data", "checkpoints/mhplstm/checkpoint_last.pt", {}),
        ("multi-tgt", "data-multi", "checkpoints/multi/checkpoint_last.pt", {"target": "tgt"}),
        ("multi-rev", "data-multi", "checkpoints/multi/checkpoint_last.pt", {"target": "rev"}),
        ("nat", "data-distilled", "checkpoints/nat/checkpoint_last.pt", {}),
        ("experiment", "experiment/data", "experiment/baseline/seed1/model.pt", {}),
        ("export-fairseq", "export-fairseq", None, {}),
        ("export-ctranslate2", "export-ctranslate2", None, {}),
    ],
)
def test_stored_model_decodes_to_the_same_text(name, data, path, options):
    if name == "export-ctranslate2":
        pytest.importorskip("ctranslate2")
    translator = Translator(data, path, cpu=True, beam=1, precision="fp32", **options)
    assert translator.translate(read_lines("input.src")) == read_lines(f"expected/{name}.txt")


def test_fairseq_generate_decodes_a_stored_checkpoint(cli_runner):
    flags = "--cpu --precision fp32 --beam 1 --max-len-b 50 --post-process sentencepiece"
    checkpoint = Path("checkpoints/muon/checkpoint_last.pt").resolve()
    output = cli_runner.generate(checkpoint, flags, data=Path("data").resolve()).output
    hypotheses = dict(re.findall(r"^D-(\d+)\t\S+\t(.*)$", output, re.MULTILINE))
    assert [hypotheses[str(index)] for index in range(10)] == read_lines("expected/muon.txt")


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [  # the loss and the gradient norm that the release logs, to the end of the interrupted epoch
        ("adam", ADAM, {404: (1.461, 0.118), 405: (1.466, 0.133)}),
        (
            "muon",
            MUON,
            {204: (2.024, 1.109), 205: (1.758, 0.569), 206: (1.972, 1.352), 207: (1.906, 0.729)},
        ),
    ],
    ids=["adam", "muon"],
)
def test_stored_run_resumes_as_under_the_release(cli_runner, name, flags, expected):
    final_update = max(expected) + 1
    result = run_training(
        cli_runner, "data", f"{flags} --max-update {final_update}", f"checkpoints/{name}"
    )
    logged = {int(entry["num_updates"]): entry for entry in result.get_log_records()}
    assert list(logged) == [*expected, final_update]
    for update, values in expected.items():
        actual = float(logged[update]["loss"]), float(logged[update]["gnorm"])
        assert actual == pytest.approx(values, rel=0.01), update
        assert float(logged[update]["kd_grad"]) > 0
    checkpoint = torch.load(f"checkpoints/{name}/checkpoint_last.pt", weights_only=False)
    assert checkpoint["optimizer_history"][-1]["num_updates"] == final_update


def test_stored_finished_run_makes_no_further_update(cli_runner):
    before = Path("checkpoints/adam/checkpoint_last.pt").read_bytes()
    assert not run_training(
        cli_runner, "data", f"{ADAM} --max-update 403", "checkpoints/adam"
    ).get_log_records()
    assert Path("checkpoints/adam/checkpoint_last.pt").read_bytes() == before


def test_stored_subword_nmt_directory_trains_and_translates(cli_runner):
    flags = f"{SELFKD} --selfkd-alpha 0 --optimizer adam --max-update 2"
    assert len(run_training(cli_runner, "data-nmt", flags, "new").get_log_records()) == 2
    translator = Translator("data-nmt", "new/checkpoint_last.pt", cpu=True, beam=1)
    assert len(translator.translate(read_lines("input.src")[:2])) == 2


def test_stored_distilled_directory_trains_with_its_stored_teacher(cli_runner):
    teacher = shlex.quote(str(Path("checkpoints/average.pt").resolve()))
    flags = (
        "--task hint_nat_translation --arch hint_nat --criterion hint_nat_loss "
        f"--teacher-path {teacher} --optimizer adam --max-update 2"
    )
    assert len(run_training(cli_runner, "data-distilled", flags, "new").get_log_records()) == 2


def test_stored_distilled_directory_is_accepted_as_finished():
    before = read_files("data-distilled")
    flags = "--path checkpoints/average.pt --beam 1 --precision fp32 --cpu --out data-distilled"
    assert "already distilled" in run_selfkd("distill", "data", *flags.split(), cwd=".").stderr
    assert read_files("data-distilled") == before


def test_stored_experiment_keeps_its_data_and_retrains_nothing():
    before = read_files("experiment/data", "experiment/baseline/seed1")
    commands = read_lines("experiment/commands.jsonl")
    report = Path("experiment/report.json")
    expected_bleu = json.loads(report.read_bytes())["systems"][0]["bleu"]["mean"]
    report.unlink()

    run_selfkd(*STORED_EXPERIMENT_COMMAND, "--systems", "baseline", cwd=".")
    assert read_files("experiment/data", "experiment/baseline/seed1") == before
    assert read_lines("experiment/commands.jsonl") == commands
    assert json.loads(report.read_bytes())["systems"][0]["bleu"]["mean"] == expected_bleu


def test_stored_experiment_trains_only_a_new_seed_with_the_recorded_flags():
    output = run_selfkd(
        *STORED_EXPERIMENT_COMMAND, "--systems", "baseline", "--seeds", "2", "--dry-run", cwd="."
    )
    training, *others = map(shlex.split, output.stdout.splitlines())
    assert [command[:2] for command in others] == [["selfkd", "average"], ["selfkd", "translate"]]
    assert training[:2] == ["fairseq-train", "experiment/data"]
    assert "seed1" not in output.stdout
    recorded = json.loads(Path("experiment/baseline/system.json").read_bytes())["flags"]
    assert f"{shlex.join(recorded)} --seed 2" in shlex.join(training)
