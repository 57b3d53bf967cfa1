"""Run the real commands, each in a separate process.

The processes are forked from a server that has imported fairseq but not the plugin. That saves
fairseq's import time, and `--user-dir` still has to load the plugin.
"""

import json
import multiprocessing
import os
import runpy
import shlex
import subprocess
import sys
from argparse import ArgumentParser
from dataclasses import dataclass
from importlib import import_module
from itertools import count
from pathlib import Path

REPO_ROOT = Path(__file__).parent.parent
USER_DIR_FLAG = f"--user-dir {shlex.quote(str(REPO_ROOT / 'selfkd_plugin'))}"
PLUGIN_MODEL_FLAGS = (
    f"{USER_DIR_FLAG} --task selfkd_translation --arch selfkd_transformer "
    "--criterion selfkd_cross_entropy --precision fp32"
)
UPSTREAM_MODEL_FLAGS = "--arch transformer --criterion label_smoothed_cross_entropy"
MODEL_SHAPE_FLAGS = (
    "--encoder-layers 3 --decoder-layers 3 --encoder-embed-dim 16 --encoder-ffn-embed-dim 24 "
    "--encoder-attention-heads 2 --decoder-attention-heads 2"
)
COMMON_FLAGS = (
    f"{MODEL_SHAPE_FLAGS} --label-smoothing 0.1 --dropout 0 --batch-size 4 "
    "--required-batch-size-multiple 1 "
    "--num-workers 0 --log-format json --log-interval 1 --distributed-world-size 1"
)
# The large epsilon keeps Adam from amplifying the rounding error of a zero gradient.
ADAM_FLAGS = (
    "--optimizer adam --adam-eps 1e-4 --lr 0.01 --lr-scheduler inverse_sqrt --warmup-updates 3"
)

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a process that has initialised CUDA cannot fork
FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(["fairseq.trainer", "torch._dynamo", "pytest"])
COMMAND_TIMEOUT_SECONDS = 300
TASKS_WITH_GPU_PATH = "selfkd_translation", "selfkd_multilingual_translation"


def add_eager_flag(arguments):
    """Add `--gpu-path eager` to `fairseq-train` arguments that could start a device check.

    The default, `auto`, would check the GPU once for each configuration of a miniature model.
    """
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--task")
    parser.add_argument("--gpu-path")
    parser.add_argument("--cpu", action="store_true")
    args, _ = parser.parse_known_args(arguments)
    if args.task in TASKS_WITH_GPU_PATH and not args.gpu_path and not args.cpu:
        return [*arguments, "--gpu-path", "eager"]
    return arguments


def run_entry_point(module_name, arguments, log_path, prelude, default_to_eager=True):
    """In a forked process, execute the source `prelude` and then the command `module_name`."""
    os.environ["OMP_NUM_THREADS"] = "1"
    import_module("torch").set_num_threads(1)
    with open(log_path, "w") as log_file:
        os.dup2(log_file.fileno(), 1)
        os.dup2(log_file.fileno(), 2)
    import_module("logging").root.handlers.clear()
    if default_to_eager and module_name == "fairseq_cli.train":
        arguments = add_eager_flag(arguments)
    sys.argv = [module_name, *arguments]
    try:
        if module_name.endswith("__main__"):
            exec(prelude, {})
            runpy.run_module(module_name, run_name="__main__")
        module = import_module(module_name)
        exec(prelude, {})
        module.cli_main()
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)


@dataclass
class CommandResult:
    returncode: int
    output: str  # stdout and stderr

    def get_log_records(self, tag="train_inner"):
        messages = (line.partition(f"| {tag} | ")[2] for line in self.output.splitlines())
        return [json.loads(message) for message in messages if message.startswith("{")]

    def assert_user_error(self, *fragments):
        """Assert an exit before any update, with no traceback and `fragments` in its last line."""
        assert self.returncode != 0
        assert "Traceback" not in self.output, self.output[-3000:]
        assert not self.get_log_records()
        last_line = self.output.splitlines()[-1]
        assert all(fragment in last_line for fragment in fragments), last_line


class FairseqRunner:
    """Runs fairseq's commands on `data_dir`, or on the directory given as `data`."""

    def __init__(self, data_dir, device, log_dir):
        self.data_dir = data_dir
        self.device_flags = ["--cpu"] if device.type == "cpu" else []
        self._log_paths = (log_dir / f"{index}.log" for index in count())

    def start(self, name, flags, *arguments, data=None, prelude="", default_to_eager=True):
        """Start `fairseq-{name}`, and return a function that waits for its CommandResult."""
        log_path = next(self._log_paths)
        argv = [data or self.data_dir, *shlex.split(flags), *arguments, *self.device_flags]
        process = FORKSERVER.Process(
            target=run_entry_point,
            args=(f"fairseq_cli.{name}", list(map(str, argv)), log_path, prelude, default_to_eager),
        )
        process.start()

        def wait_for_result(check=True):
            process.join(COMMAND_TIMEOUT_SECONDS)
            process.kill()
            result = CommandResult(process.exitcode, log_path.read_text())
            assert not check or result.returncode == 0, result.output[-1500:]
            return result

        return wait_for_result

    def train(
        self, save_dir, flags="", base=f"{PLUGIN_MODEL_FLAGS} {ADAM_FLAGS}", check=True, **options
    ):
        flags = f"{COMMON_FLAGS} {base} {flags}"
        return self.start("train", flags, "--save-dir", save_dir, **options)(check)

    def train_distributed(
        self,
        save_dir,
        flags,
        updates,
        base=f"{PLUGIN_MODEL_FLAGS} {ADAM_FLAGS}",
        check=True,
        **options,
    ):
        """Train on two ranks until update `updates`, and return the result of rank 0."""
        flags = f"{COMMON_FLAGS} {base} {flags} --max-update {updates} --distributed-world-size 2"
        flags += " --distributed-backend gloo --distributed-no-spawn --device-id 0"
        rendezvous_file = f"{save_dir}{updates}.rendezvous"
        arguments = "--save-dir", save_dir, "--distributed-init-method", f"file://{rendezvous_file}"
        wait_for_rank_0, wait_for_rank_1 = [
            self.start("train", flags, *arguments, "--distributed-rank", rank, **options)
            for rank in (0, 1)
        ]
        wait_for_rank_1(check)
        return wait_for_rank_0(check)

    def generate(
        self,
        checkpoint,
        flags="",
        base=f"{USER_DIR_FLAG} --task selfkd_translation",
        check=True,
        **options,
    ):
        flags = f"{base} --beam 2 --max-len-b 12 --num-workers 0 {flags}"
        return self.start("generate", flags, "--path", checkpoint, **options)(check)


def run_selfkd(*arguments, stdin="", cwd=REPO_ROOT, check=True):
    """Run the `selfkd` command in a new interpreter."""
    command = [sys.executable, "-m", "selfkd_plugin", *map(str, arguments)]
    result = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", cwd=cwd)
    assert not check or result.returncode == 0, result.stderr
    return result
