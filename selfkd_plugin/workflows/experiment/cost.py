"""A rough estimate of a system's time per update, which decides the order of the jobs."""

import math
from argparse import ArgumentError, ArgumentParser
from collections.abc import Sequence

# Relative to the baseline. A wrong value delays the end of an experiment, and changes no result.
_CRITERION_COSTS = {"hint_nat_loss": 1.2, "ctc_nat_loss": 2.5, "dag_nat_loss": 5.0}
_KD_METHOD_COSTS = {None: 1.0, "annealing": 1.2, "tie": 4.0}
_DEFAULT_KD_METHOD_COST = 1.5
_SWITCH_COSTS = {"--aio-kd": 3.0, "--seer-forcing": 2.0}
_CONSISTENCY_COST = 1.7
_SELF_DISTILLATION_COST = 1.1
_NUMERIC_FLAGS = (
    "encoder-layers",
    "decoder-layers",
    "update-freq",
    "consistency-weight",
    "selfkd-alpha",
)


def estimate_update_cost(flags: Sequence[str]) -> float:
    """Return a number that is proportional to the time of an update with `flags`."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in _NUMERIC_FLAGS:
        parser.add_argument(f"--{name}", type=float)
    for name in "arch", "criterion", "kd-method":
        parser.add_argument(f"--{name}")
    try:
        args = parser.parse_known_args(flags)[0]
    except ArgumentError:  # such as --update-freq 1,2; fairseq-train validates the values
        return 1.0
    default_layers = 4 if str(args.arch).endswith("_tiny") else 6
    num_layers = (args.encoder_layers or default_layers) + (args.decoder_layers or default_layers)
    cost = num_layers / (2 * default_layers) * (args.update_freq or 1)
    cost *= _CRITERION_COSTS.get(args.criterion, 1.0)
    cost *= _KD_METHOD_COSTS.get(args.kd_method, _DEFAULT_KD_METHOD_COST)
    cost *= _CONSISTENCY_COST if args.consistency_weight else 1.0
    cost *= math.prod(_SWITCH_COSTS.get(flag, 1.0) for flag in set(flags))
    return cost * (1.0 if args.selfkd_alpha == 0 else _SELF_DISTILLATION_COST)
