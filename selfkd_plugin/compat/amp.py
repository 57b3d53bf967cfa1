"""fairseq's --amp optimizer."""

from fairseq.optim import AMPOptimizer, FairseqOptimizer


def fix_double_unscaling(optimizer: FairseqOptimizer) -> None:
    """--amp passes its scaler the optimizer under two names, so gradients are unscaled twice."""

    def step() -> None:
        optimizer.scaler.step(optimizer.optimizer)
        optimizer.scaler.update()

    if isinstance(optimizer, AMPOptimizer):
        optimizer.step = step
