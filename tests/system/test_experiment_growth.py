"""Experiments that are lengthened, get more test sets, or read an existing data directory."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import sacrebleu
from torch.testing import assert_close

import checkpoint_helpers
from commands import REPO_ROOT
from experiment_helpers import SMALL_MODEL_FLAG, STORED_EXPERIMENT_COMMAND
from selfkd_plugin.cli.main import main
from selfkd_plugin.text.data_directory import DataDirectory
from selfkd_plugin.text.reading import read_lines, write_lines
from selfkd_plugin.text.synthetic import write_corpus
from selfkd_plugin.workflows.experiment.convergence import PATIENCE


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def compute_bleu(hypothesis_path, reference_path):
    hypotheses, references = (list(read_lines(path)) for path in (hypothesis_path, reference_path))
    return sacrebleu.corpus_bleu(hypotheses, [references]).score


def test_stored_experiment_is_lengthened_and_keeps_its_earlier_scores(
    cli_runner, run_experiment, tmp_path, monkeypatch, capsys
):
    for name in "data", "experiment":
        shutil.unpack_archive(REPO_ROOT / f"tests/fixtures/f97d26a/{name}.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    stored = read_json("experiment/report.json")["systems"][0]
    for language in "src", "tgt":  # two training pairs and ten others
        train, valid = ([*read_lines(f"text/{split}.{language}")] for split in ("train", "valid"))
        write_lines(tmp_path / f"news.{language}", train[:2] + valid)
    command = [*STORED_EXPERIMENT_COMMAND, "--systems=baseline", "--updates=280"]
    assert run_experiment([*command, "--test", "news=news"]) == 0

    report, run = read_json("experiment/report.json"), Path("experiment/baseline/seed1")
    (system,), (earlier,), (news,) = report["systems"], report["earlier"], report["test_sets"]
    assert (earlier["updates"], system["updates"], system["converged"]) == ([240], [280], [False])
    for key in "bleu", "chrf", "valid_bleu", "valid_nll":
        assert earlier[key] == stored[key]
    assert system["valid_nll"]["mean"] < earlier["valid_nll"]["mean"]
    assert system["bleu"]["mean"] == compute_bleu(run / "test.hyp", "text/test.tgt")
    assert system["bleu"] != earlier["bleu"]
    for directory, bleu in (
        (run, news["systems"][0]["bleu"]),
        (Path("experiment/baseline/updates240/seed1"), earlier["test_sets"]["news"]),
    ):
        assert bleu["mean"] == compute_bleu(directory / "test-sets/news/test.hyp", "news.tgt")
    assert news["overlap"]["sentences"] == 2
    log = (run / "train.log").read_text()
    assert log.count('"valid_num_updates": "240"') == log.count('"valid_num_updates": "280"') == 1
    printed = capsys.readouterr().out
    for text in (
        printed,
        *(Path(f"experiment/report.{kind}").read_text() for kind in ("md", "html")),
    ):
        assert "BLEU by test set" in text
        assert f"{stored['bleu']['mean']:.2f}" in text.partition("Scores at earlier lengths")[2]

    shutil.rmtree("text")
    moved = Path("experiment").rename("moved")
    (moved / "report.json").unlink()
    assert main(["report", "moved"]) == 0
    assert read_json(moved / "report.json") == report
    assert capsys.readouterr().out == printed.replace("experiment/report", "moved/report")


@pytest.fixture
def preprocessed(cli_runner, tmp_path):
    """A fairseq-preprocess directory with separate dictionaries, and its SentencePiece model."""
    data_dir, root = DataDirectory.open(cli_runner.data_dir), tmp_path / "corpus"
    root.mkdir()
    write_corpus(root, train=24, valid=6, test=6)
    for path in list(root.iterdir()):
        pieces = data_dir.subwords().encode(list(read_lines(path)))
        write_lines(root / f"pieces.{path.name}", map(" ".join, pieces))
    prefixes = (f"--{split}pref={root}/pieces.{split}" for split in ("train", "valid", "test"))
    flags = "-s src -t tgt --workers 1"
    destination = f"--destdir={tmp_path / 'bin'}"
    cli_runner.start("preprocess", flags, *prefixes, data=destination)()
    return tmp_path / "bin", data_dir.path / "sentencepiece.model"


def test_fairseq_preprocess_directory_trains_in_place_until_converged(
    cli_runner, run_experiment, preprocessed, tmp_path
):
    (data, subword_model), out = preprocessed, tmp_path / "out"
    before = read_files(data)
    command = ["experiment", f"--data={data}", f"--subword-model={subword_model}", f"--out={out}"]
    command += [SMALL_MODEL_FLAG, "--flags=--lr 0.2 --save-interval-updates 6", "--updates=12"]
    command += ["--systems=baseline", "--beam=1", "--until-converged", *cli_runner.device_flags]
    assert run_experiment(command) == 0
    assert read_files(data) == before
    assert not [*out.glob("data/train.*")]

    report, run = read_json(out / "report.json"), out / "baseline/seed1"
    (system,) = report["systems"]
    (final_update,), curve = system["updates"], system["curves"]["valid_nll_loss"]
    best_update = min(curve, key=lambda point: point[1])[0]
    assert (system["converged"], final_update) == ([True], best_update + PATIENCE * 6)
    assert report["sentences"] == 6

    _, training_data, *flags = read_json(run / "train.json")["command"]
    assert training_data == str(data)
    cli_runner.start("train", shlex.join(flags), "--save-dir", tmp_path / "direct", data=data)()
    actual, expected = map(
        checkpoint_helpers.load_weights_and_ema, (run / "checkpoints", tmp_path / "direct")
    )
    assert_close(actual, expected, atol=1e-5, rtol=0)

    history = (out / "commands.jsonl").read_bytes()
    assert run_experiment(command) == 0
    assert (out / "commands.jsonl").read_bytes() == history
