"""Generated data, and the tasks, models and trainers that fairseq builds for a case."""

import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from statistics import median

import numpy as np
import torch
from fairseq import checkpoint_utils, options, tasks
from fairseq.data import indexed_dataset
from fairseq.data.iterators import EpochBatchIterator
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer

from .cases import CheckCase, FlagValues

VOCABULARY_SIZE = 2048
SPECIAL_SYMBOL_COUNT, EOS = 4, 2
MAX_LENGTH = 150
LOSS_SCALE = 4
MIN_TIMED_SECONDS, MIN_TIMED_ROUNDS = 1.0, 3

PLUGIN_FLAGS = [
    *("--task=selfkd_translation", "--arch=selfkd_transformer"),
    *("--criterion=selfkd_cross_entropy", "--selfkd-warmup-updates=0"),
]
UPSTREAM_FLAGS = ["--arch=transformer", "--criterion=label_smoothed_cross_entropy"]
# The fp32 CPU path, padded on the other side so that it never equals the case itself.
REFERENCE_FLAGS = ["--cpu", "--precision=fp32", f"--max-tokens={MAX_LENGTH}"]
REFERENCE_OPTIONS: FlagValues = {"left_pad_source": False, "attention_dropout": 0.0}
PRECISION_FLAGS = {
    "fp32": ["--precision=fp32"],
    "bf16": ["--precision=bf16"],
    "fp16": ["--fp16", f"--fp16-init-scale={LOSS_SCALE}"],
    "amp": ["--amp", f"--amp-init-scale={LOSS_SCALE}"],
}

Lengths = Sequence[tuple[int, int]]  # of the source and the target of each pair


def sample_lengths(pair_count: int, seed: int) -> Lengths:
    """Return lengths with a mean of 25 tokens and a long tail, as in news text."""
    rng = np.random.default_rng(seed)
    lengths = rng.gamma(4, 6, (pair_count, 1)) * rng.normal(1, 0.1, (pair_count, 2))
    return [(source, target) for source, target in lengths.clip(2, 100).astype(int).tolist()]


class Workload:
    """A data directory of random sentences with these `lengths`, and trainers on it."""

    def __init__(self, case: CheckCase, directory: Path, lengths: Lengths) -> None:
        self.case, self.directory, self.run_ids = case, directory, count()
        rng = np.random.default_rng(0)
        symbols = "".join(f"w{i} 1\n" for i in range(VOCABULARY_SIZE - SPECIAL_SYMBOL_COUNT))
        for language, sizes in zip(("src", "tgt"), zip(*lengths, strict=True), strict=True):
            (directory / f"dict.{language}.txt").write_text(symbols, "utf-8")
            prefix = directory / f"train.src-tgt.{language}"
            builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", VOCABULARY_SIZE)
            for size in sizes:
                tokens = rng.integers(SPECIAL_SYMBOL_COUNT, VOCABULARY_SIZE, size)
                tokens[-1] = EOS
                builder.add_item(torch.from_numpy(tokens))
            builder.finalize(f"{prefix}.idx")

    @property
    def device_flags(self) -> list[str]:
        """The case's device, precision and batch size."""
        return [*self._common_flags, *PRECISION_FLAGS[self.case.precision]]

    @property
    def upstream_flags(self) -> list[str]:
        """Stock fairseq on the case's device. Its only half precision is --fp16 on a GPU."""
        is_half = self.case.device != "cpu" and self.case.precision != "fp32"
        return [*UPSTREAM_FLAGS, *self._common_flags, *PRECISION_FLAGS["fp16"] * is_half]

    @property
    def _common_flags(self) -> list[str]:
        max_tokens = max(self.case.max_tokens, MAX_LENGTH)
        cpu_flags = ["--cpu", "--fp16-no-flatten-grads"]  # fairseq flattens on a GPU only
        return [f"--max-tokens={max_tokens}", *cpu_flags * (self.case.device == "cpu")]

    def build_trainer(self, flags: list[str], defaults: FlagValues) -> Trainer:
        """Return fairseq's trainer for `flags`, with `defaults` for the other options."""
        arguments = [
            *(str(self.directory), f"--save-dir={self.directory / str(next(self.run_ids))}"),
            *("--optimizer=adam", "--lr=1e-5", "--label-smoothing=0.1", "--num-workers=0"),
            *("--distributed-world-size=1", "--no-save", *flags),
        ]
        args: Namespace = options.parse_args_and_arch(
            options.get_training_parser(),
            arguments,
            modify_parser=lambda parser: parser.set_defaults(**defaults),
        )
        cfg = convert_namespace_to_omegaconf(args)
        task = tasks.setup_task(cfg.task)
        torch.manual_seed(1)
        return Trainer(cfg, task, task.build_model(cfg.model), task.build_criterion(cfg.criterion))

    def start_trainer(
        self, flags: list[str], defaults: FlagValues
    ) -> tuple[Trainer, EpochBatchIterator]:
        """Return a trainer that is ready for `train_step`, and its epoch iterator."""
        trainer = self.build_trainer(flags, defaults)
        Path(trainer.cfg.checkpoint.save_dir).mkdir()
        return trainer, checkpoint_utils.load_checkpoint(trainer.cfg.checkpoint, trainer)[1]


def collate_pairs(task: FairseqTask, indices: Sequence[int]) -> dict[str, object]:
    """Return these pairs as one batch, without a precomputed layout."""
    dataset = task.dataset("train")
    return dataset.collater([dataset[index] for index in indices])


def time_interleaved(functions: Sequence[Callable[[], object]], device: str) -> list[float]:
    """Return each function's median seconds, over alternating calls after one warm-up call."""

    def time_call(function: Callable[[], object]) -> float:
        start = time.perf_counter()
        function()
        if device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    for function in functions:
        time_call(function)
    rounds: list[list[float]] = []
    while len(rounds) < MIN_TIMED_ROUNDS or sum(map(sum, rounds)) < MIN_TIMED_SECONDS:
        rounds.append([time_call(function) for function in functions])
    return [median(seconds) for seconds in zip(*rounds, strict=True)]
