"""A replacement for an experiment's subprocesses, whose outputs name what they were made from."""

import json
from argparse import ArgumentParser
from pathlib import Path
from types import SimpleNamespace

import torch

from selfkd_plugin.text.reading import read_lines, write_lines


class FakeJobs:
    """Call it as `subprocess.Popen`. A model's text is "UPDATES", or "UPDATES from TEACHER"."""

    def __init__(self):
        self.trained = []  # (directory of the system or the warm-up, first update, last update)
        self.job_count, self.interrupted_job = 0, None
        self.best_updates = {}  # by seed; by default the validation NLL never stops falling

    def __call__(self, arguments, stdout, **_):
        _, _, _, module, *arguments = arguments
        name = "train" if module == "fairseq_cli.train" else arguments.pop(0)
        parser = ArgumentParser(allow_abbrev=False)
        for flag in "input", "--save-dir", "--out", "--output", "--path", "--teacher-path":
            parser.add_argument(flag, type=Path)
        for flag in "--max-update", "--save-interval-updates", "--seed":
            parser.add_argument(flag, type=int)
        parser.add_argument("--split", nargs="+")
        parser.set_defaults(log=stdout)
        getattr(self, f"_run_{name}")(parser.parse_known_args(arguments)[0])
        self.job_count += 1
        if self.job_count == self.interrupted_job:  # after the work, before its record
            raise KeyboardInterrupt
        return SimpleNamespace(poll=lambda: 0, kill=lambda: None, wait=lambda: 0)

    def _run_train(self, args):
        teacher_file = args.teacher_path or args.input / "teacher"
        teacher = teacher_file.read_text() if teacher_file.exists() else None
        checkpoint, start = args.save_dir / "checkpoint_last.pt", 0
        if checkpoint.exists():
            state = torch.load(checkpoint)
            start = state["optimizer_history"][-1]["num_updates"]
            assert state["extra_state"]["teacher"] == teacher
        assert start <= args.max_update
        for update in range(start + 1, args.max_update + 1):
            if update % args.save_interval_updates == 0 or update == args.max_update:
                nll = abs(update - self.best_updates.get(args.seed, 10_000))
                stats = json.dumps({"valid_nll_loss": nll, "valid_num_updates": update})
                args.log.write(f"now | INFO | valid | {stats}\n".encode())
        state = {"model": {}, "cfg": {}, "optimizer_history": [{"num_updates": args.max_update}]}
        args.save_dir.mkdir(exist_ok=True)
        torch.save({**state, "extra_state": {"teacher": teacher}}, checkpoint)
        name = args.save_dir.parts[-3]
        self.trained.append(("warm-up" if "warm-up" in name else name, start, args.max_update))

    def _run_average(self, args):
        state = torch.load(args.input)
        updates, teacher = (
            state["optimizer_history"][-1]["num_updates"],
            state["extra_state"]["teacher"],
        )
        args.out.write_text(f"{updates} from {teacher}" if teacher else str(updates))

    def _run_distill(self, args):
        args.out.mkdir(exist_ok=True)
        (args.out / "teacher").write_text(args.path.read_text())

    def _run_translate(self, args):
        for split in args.split:
            sources = read_lines(args.input / f"reference.{split}.src")
            write_lines(args.output / f"{split}.hyp", [args.path.read_text() for _ in sources])
