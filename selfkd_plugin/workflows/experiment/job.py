"""A command of an experiment with its dependencies, and the order in which jobs start."""

from dataclasses import dataclass, field
from pathlib import Path

from .convergence import ConvergenceRule


@dataclass(eq=False)
class ExperimentJob:
    directory: Path
    name: str  # its log is NAME.log, and its record NAME.json
    command: list[str]
    dependencies: list["ExperimentJob"] = field(default_factory=list)
    update_range: range = range(0)  # empty unless it is a training job
    parent_job: "ExperimentJob | None" = None  # the job whose checkpoint it resumes from
    outputs: list[Path] = field(default_factory=list)  # the job reruns if one is missing
    cache_key: str = ""  # the job reruns if this differs from the recorded key
    num_threads: int = 1
    is_shared: bool = False  # if set, it runs only when a pending job depends on it
    update_cost: float = 1.0  # the estimated time of an update, relative to other jobs'
    restarts: bool = False  # if set, the files in `directory` are deleted before it starts
    convergence_rule: ConvergenceRule | None = None  # if set, `command` ends with --max-update N
    min_update: int = 0  # for `convergence_rule`

    @property
    def log_path(self) -> Path:
        return self.directory / f"{self.name}.log"

    @property
    def record_path(self) -> Path:
        return self.directory / f"{self.name}.json"

    @property
    def stage(self) -> int:
        """The number of training runs that must finish, one after another, before this starts."""
        return max((job.stage + bool(job.update_range) for job in self.dependencies), default=0)

    def extend_if_improving(self) -> bool:
        """Raise --max-update if the run has not converged at it. Return whether it was raised."""
        if self.convergence_rule is None:
            return False
        max_update = self.convergence_rule.get_max_update(self.min_update)
        if max_update <= self.update_range.stop:
            return False
        self.update_range = range(self.update_range.start, max_update)
        self.command = [*self.command[:-1], str(max_update)]
        return True


def sort_longest_first(jobs: list[ExperimentJob]) -> list[ExperimentJob]:
    """Sort by the cost of the longest chain of training that each job starts.

    `jobs` is in dependency order. So is the result, because the sort is stable.
    """
    chain_costs = dict.fromkeys(jobs, 0.0)
    for job in reversed(jobs):
        chain_costs[job] += len(job.update_range) * job.update_cost
        for dependency in job.dependencies:
            chain_costs[dependency] = max(chain_costs[dependency], chain_costs[job])
    return sorted(jobs, key=lambda job: -chain_costs[job])
