"""Run jobs concurrently in dependency order, and display their progress."""

import logging
import sys
import time
from collections import Counter

from tqdm import tqdm

from ...errors import UserError
from ...processes import count_available_cores
from ..fairseq_train import POLL_INTERVAL_SECONDS
from .design import ExperimentSetup
from .job import ExperimentJob
from .process import JobProcess, is_job_done

logger = logging.getLogger(__name__)

PROGRESS_LOG_INTERVAL_SECONDS = 60  # used when stderr is not a terminal


class TrainingProgress:
    """A progress bar over updates. The ETA uses the rate since each job's first log record."""

    def __init__(self, jobs: list[ExperimentJob]) -> None:
        self.jobs = jobs.copy()
        self.completed_updates: dict[ExperimentJob, int] = {}
        self.timed_updates, self.start_time = 0, time.monotonic()
        self.last_log_time = self.start_time
        bar_format = "{percentage:3.0f}%|{bar}| {desc}"
        self.bar = tqdm(
            total=self.total, bar_format=bar_format, disable=None if self.total else True
        )

    @property
    def total(self) -> int:
        """The planned updates, which grow under --until-converged."""
        return sum(len(job.update_range) for job in self.jobs)

    def record_updates(self, job: ExperimentJob, updates: int, is_finished: bool = False) -> None:
        count = min(len(job.update_range), max(0, updates - job.update_range.start))
        count = max(count, self.completed_updates.get(job, 0))  # a new process starts at 0
        if self.completed_updates.get(job):  # a resumed job's first record counts earlier updates
            self.timed_updates += count - self.completed_updates[job]
        self.completed_updates[job] = len(job.update_range) if is_finished else count

    def refresh(self, running: int) -> None:
        done, now = sum(self.completed_updates.values()), time.monotonic()
        text = f"{done:,} of {self.total:,} updates, {running} running"
        if self.timed_updates and done < self.total:
            seconds_left = (self.total - done) * (now - self.start_time) / self.timed_updates
            text += f", about {tqdm.format_interval(seconds_left)} left"
        self.bar.n, self.bar.total = done, self.total
        self.bar.set_description_str(text)
        if self.bar.disable and now > self.last_log_time + PROGRESS_LOG_INTERVAL_SECONDS:
            self.last_log_time = now
            logger.info("%s", text)


def get_pending_jobs(jobs: list[ExperimentJob]) -> list[ExperimentJob]:
    """Return the unfinished jobs, except shared jobs that no pending job depends on."""
    pending = [job for job in jobs if not is_job_done(job)]
    for job in reversed(pending.copy()):
        if job.is_shared and not any(job in other.dependencies for other in pending):
            pending.remove(job)
    return pending


def run_jobs(setup: ExperimentSetup, jobs: list[ExperimentJob], lock_fds: list[int]) -> None:
    """Run every job whose dependencies succeed, then raise UserError for the first failure."""
    pending, running = get_pending_jobs(jobs), list[JobProcess]()
    failures: dict[ExperimentJob, str] = {}
    progress, cores = TrainingProgress(pending), max(count_available_cores(), setup.jobs)
    try:
        while True:
            for job in pending.copy():
                unfinished = {*pending, *failures, *(process.job for process in running)}
                threads = job.num_threads + sum(process.job.num_threads for process in running)
                has_capacity = len(running) < setup.jobs and (setup.gpus or threads <= cores)
                if has_capacity and unfinished.isdisjoint(job.dependencies):
                    jobs_per_gpu = Counter(process.gpu for process in running)
                    gpu = min(setup.gpus, key=jobs_per_gpu.__getitem__, default=None)
                    running.append(JobProcess(job, gpu, setup.out, lock_fds))
                    pending.remove(job)
            if not running:
                break
            time.sleep(POLL_INTERVAL_SECONDS)
            for process in running.copy():
                status, job = process.poll(), process.job
                is_finished = status == 0 and not process.is_extended
                progress.record_updates(job, process.num_updates, is_finished)
                if status is None:
                    continue
                running.remove(process)
                if process.is_extended:
                    pending.insert(0, job)
                    continue
                if status:
                    failures[job] = process.describe_failure(job.name, status)
                if running or pending or not status:
                    progress.bar.write(
                        failures.get(job, f"{job.directory}: {job.name} done"), sys.stderr
                    )
            progress.refresh(len(running))
    finally:
        for process in running:
            process.close()
        progress.bar.close()
    if failures:
        raise UserError(next(iter(failures.values())))
