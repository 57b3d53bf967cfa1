"""Decide from a training log whether validation has stopped improving."""

import math
from dataclasses import dataclass
from pathlib import Path

from ..fairseq_train import parse_log_line

PATIENCE = 5  # validations without a lower NLL, as in fairseq's --patience
MAX_LENGTH_FACTOR = 10  # --until-converged ends at this multiple of --updates


@dataclass(frozen=True)
class ConvergenceRule:
    """A run has converged when PATIENCE validations have followed its lowest NLL.

    The rule reads only the log, so it gives the same result after any number of resumes.
    """

    log_path: Path
    interval: int  # the updates between validations

    def has_converged(self, num_updates: int) -> bool | None:
        """Return the state after `num_updates`; None if no finite last NLL was logged."""
        nlls = {update: nll for update, nll in self._read_nlls().items() if update <= num_updates}
        if not nlls or not math.isfinite(nlls[max(nlls)]):
            return None
        return self._get_earliest_end(nlls) <= num_updates

    def get_max_update(self, min_update: int) -> int:
        """Return the first update from `min_update` on at which the run can have converged."""
        end = self._get_earliest_end(self._read_nlls())
        return min(max(min_update, end), MAX_LENGTH_FACTOR * min_update)

    def _get_earliest_end(self, nlls: dict[int, float]) -> int:
        finite = [(nll, update) for update, nll in nlls.items() if math.isfinite(nll)]
        return min(finite)[1] + PATIENCE * self.interval if finite else 0

    def _read_nlls(self) -> dict[int, float]:
        """Return the NLL by update, without the extra validation that ends each process."""
        if self.interval < 1 or not self.log_path.is_file():
            return {}
        lines = self.log_path.read_text("utf-8", "replace").splitlines()
        records = filter(None, (parse_log_line(line, "valid") for line in lines))
        return {
            int(stats["valid_num_updates"]): stats["valid_nll_loss"]
            for stats in records
            if "valid_nll_loss" in stats and stats["valid_num_updates"] % self.interval == 0
        }
