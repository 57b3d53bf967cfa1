"""Learning curves, from the logs of training runs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from ..fairseq_train import parse_log_line
from .measures import summarize_scores
from .schema import Curve, LearningCurves
from .texts import TrainingRun

DIAGNOSTIC_KEYS = "kd_pearson", "kd_weight", "kd_grad", "mt_grad"
MAX_POINTS = 40

MetricLog = list[tuple[int, list[float]]]  # (update, one value per seed)


def get_learning_curves(runs: Sequence[TrainingRun]) -> LearningCurves:
    """Return the curves, and the last validation NLL unless a run has none or diverged."""
    logs = _read_logs(runs)
    # Seeds that trained until they converged end at different updates.
    nll_logs = (_read_logs([run]).get("valid_nll_loss") for run in runs)
    final_nlls = [log[-1][1][0] if log else math.nan for log in nll_logs]
    return {
        "valid_nll": summarize_scores(final_nlls) if all(map(math.isfinite, final_nlls)) else None,
        "curves": {key: _sample_curve(log) for key, log in logs.items()},
    }


def _read_logs(runs: Sequence[TrainingRun]) -> dict[str, MetricLog]:
    """Return each logged quantity, at the updates where every seed has it."""
    values: dict[str, dict[int, dict[Path, float]]] = defaultdict(lambda: defaultdict(dict))
    for run in runs:  # if a resumed run repeats an update, its later record wins
        for line in (run.directory / "train.log").read_text("utf-8", "replace").splitlines():
            for tag, prefix, keys in (
                ("valid", "valid_", ["nll_loss"]),
                ("train_inner", "", DIAGNOSTIC_KEYS),
            ):
                stats = parse_log_line(line, tag) or {}
                for key in (prefix + key for key in keys if prefix + key in stats):
                    update = int(stats[f"{prefix}num_updates"])
                    if update <= (run.updates or update):  # a killed process may have gone further
                        values[key][update][run.directory] = stats[key]
    return {
        key: [
            (update, [*by_run.values()])
            for update, by_run in sorted(points.items())
            if len(by_run) == len(runs)
        ]
        for key, points in values.items()
    }


def _sample_curve(log: MetricLog) -> Curve:
    """Return the mean over the seeds at up to MAX_POINTS evenly spaced updates, with the last."""
    stride = math.ceil(len(log) / MAX_POINTS) or 1
    return [(update, round(fmean(seeds), 5)) for update, seeds in log[::-stride][::-1]]
