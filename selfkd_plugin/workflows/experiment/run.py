"""`selfkd experiment`: prepare the data, run the jobs and write the report."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import UserError
from ...io.locks import lock_output
from ...io.outputs import check_output_path
from ...io.paths import split_checkpoint_paths
from ...text.data_directory import check_data_path
from ...text.raw import list_input_files
from . import metadata
from .design import Design, ExperimentSetup, resolve_design
from .lengths import archive_superseded_runs
from .plan import ExperimentPlan
from .preparation import list_evaluation_data, plan_preparations
from .process import append_command_history
from .scheduler import get_pending_jobs, run_jobs

if TYPE_CHECKING:
    from ..report.schema import Report


def list_pending_commands(design: Design) -> list[list[str]]:
    """Return the pending commands in dependency order, without writing any file."""
    setup = _resolve_and_check_design(design)
    prepare_commands = [preparation.command for preparation in plan_preparations(setup)]
    return prepare_commands + [job.command for job in get_pending_jobs(ExperimentPlan(setup).jobs)]


def experiment(design: Design) -> "Report":
    """Run the pending jobs, write the report, and return the contents of report.json."""
    with _lock_directory(Path(design.out)) as lock_fds:
        setup = _resolve_and_check_design(design)
        preparations = plan_preparations(setup)
        setup.out.mkdir(exist_ok=True)
        metadata.write_experiment_metadata(setup)
        for preparation in preparations:
            append_command_history(setup.out, preparation.command)
            preparation.run()
        for evaluation_data in list_evaluation_data(setup):
            if not evaluation_data.is_written:
                evaluation_data.write()
        archive_superseded_runs(setup)
        run_jobs(setup, ExperimentPlan(setup).jobs, lock_fds)

        from .reporting import write_experiment_report  # it imports matplotlib

        return write_experiment_report(setup.out, design.comet, design.cpu)


def _resolve_and_check_design(design: Design) -> ExperimentSetup:
    setup = resolve_design(design)
    check_data_path(setup.out)
    metadata.check_experiment_directory(setup)
    test_splits = [split for test in setup.test_sets.values() for split in test.corpus_splits]
    corpus_files = list_input_files([*setup.corpus_splits, *test_splits])
    inputs = [*corpus_files, design.vocab_from, design.subword_model]
    job_outputs = [
        path for job in get_pending_jobs(ExperimentPlan(setup).jobs) for path in job.outputs
    ]
    _check_teacher_paths(setup, job_outputs)
    data_paths = [data.path for data in list_evaluation_data(setup) if not data.is_written]
    for path in *setup.out.glob("report.*"), *job_outputs, *data_paths:
        check_output_path(path, "--out", inputs, replaces_checkpoint=path.suffix == ".pt")
    return setup


def _check_teacher_paths(setup: ExperimentSetup, job_outputs: list[Path]) -> None:
    """Raise UserError if a pending job would replace a system's own --teacher-path."""
    replaced = {path.resolve() for path in job_outputs if path.is_file()}
    for system in setup.systems:
        for path in split_checkpoint_paths(system.settings.teacher_path or []):
            if Path(path).resolve() in replaced:
                raise UserError(
                    f"this command would replace {path}, the --teacher-path of {system.name}; "
                    "leave one of the two systems out of --systems"
                )


@contextmanager
def _lock_directory(directory: Path) -> Iterator[list[int]]:
    """Block until `directory` is locked, and yield file descriptors for the jobs to inherit."""
    with lock_output(directory, wait=True) as descriptors:
        duplicates = [os.dup(descriptor) for descriptor in descriptors]
        try:
            yield duplicates
        finally:
            for duplicate in duplicates:
                os.close(duplicate)
