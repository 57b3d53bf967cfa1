"""Fixes for fairseq's bugs, each with its reason. None edits fairseq's files.

Those that `install` applies act on every task, and change no training arithmetic.
"""

from . import checkpoint_io, datasets, distributed, fairseq_0_12_2, hydra_warnings


def install() -> None:
    for module in checkpoint_io, datasets, distributed, fairseq_0_12_2, hydra_warnings:
        module.install()
