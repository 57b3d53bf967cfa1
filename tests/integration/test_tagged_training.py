"""Training on data that `selfkd prepare` tagged."""

from commands import FairseqRunner
from selfkd_plugin.cli.main import main
from selfkd_plugin.text.synthetic import write_corpus


def test_tagged_pairs_are_never_swapped(device, tmp_path):
    write_corpus(tmp_path, train=12, valid=2, test=2)
    corpus = ["--train", f"{tmp_path}/train", "--tag", "bt", "--valid", f"{tmp_path}/valid"]
    assert main(["prepare", "-s", "src", "-t", "tgt", *corpus, "--out", f"{tmp_path}/data"]) == 0
    runner = FairseqRunner(tmp_path / "data", device, tmp_path)
    losses = []
    for updates in 0, 3:
        flags = f"--selfkd-alpha 0 --max-update 3 --both-directions-updates {updates}"
        log = runner.train(tmp_path / str(updates), flags).get_log_records()
        losses.append([float(stats["nll_loss"]) for stats in log])
    assert losses[0] == losses[1] and len(losses[0]) == 3
