"""Command lines for `selfkd experiment` with a miniature model."""

import shlex

from commands import MODEL_SHAPE_FLAGS

SMALL_MODEL_FLAG = (
    f"--flags={MODEL_SHAPE_FLAGS} --encoder-layers 2 --decoder-layers 2 --batch-size 16 --lr 0.02"
)
# The model and the command of the experiment in fixtures/f97d26a.
STORED_SHAPE_FLAGS = (
    "--encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 16 --decoder-embed-dim 16 "
    "--encoder-ffn-embed-dim 16 --decoder-ffn-embed-dim 16 "
    "--encoder-attention-heads 2 --decoder-attention-heads 2"
)
STORED_EXPERIMENT_COMMAND = [
    *shlex.split(
        "experiment -s src -t tgt --train text/train --valid text/valid --test text/test "
        "--vocab-size 480 --updates 240 --beam 1 --jobs 1 --cpu --out experiment"
    ),
    f"--flags={STORED_SHAPE_FLAGS} --encoder-layers 1 --decoder-layers 1 "
    "--precision fp32 --dropout 0 --lr 0.01 --max-tokens 600",
]


def build_experiment_command(corpus, out, *extra_flags):
    splits = (f"--{split}={corpus / split}" for split in ("train", "valid", "test"))
    flags = (
        "-s",
        "src",
        "-t",
        "tgt",
        *splits,
        "--updates=60",
        "--vocab-size=400",
        "--beam=1",
        SMALL_MODEL_FLAG,
    )
    return ["experiment", *flags, f"--out={out}", *extra_flags]
