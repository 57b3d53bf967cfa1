"""Expand an experiment into jobs: commands with their dependencies."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...processes import count_available_cores
from ...text.corpus import CorpusSplit
from ...text.data_directory import DataDirectory, get_hypothesis_filename
from ..fairseq_train import USER_DIR
from .cost import estimate_update_cost
from .design import ExperimentSetup
from .history import read_record
from .job import ExperimentJob, sort_longest_first
from .lengths import get_convergence_rule, has_checkpoint, list_archived_runs, resolve_run
from .metadata import compute_digest, get_system_fingerprint, get_translation_key
from .preparation import get_language_flags
from .systems import BERT_TEACHER_PREFIX, System, parse_teacher_options, remove_flags

MAX_THREADS = 16


class ExperimentPlan:
    def __init__(self, setup: ExperimentSetup) -> None:
        self.setup, self.data = setup, setup.training_data
        self.device_flags = [] if setup.gpus else ["--cpu"]
        self.jobs: list[ExperimentJob] = []
        self.training_jobs: dict[tuple[str, int], ExperimentJob] = {}  # by (system name, seed)
        self._shared_jobs: dict[Path, ExperimentJob] = {}
        self._average_jobs: dict[tuple[str, int], ExperimentJob] = {}
        for seed in setup.seeds:
            for system in sorted(setup.systems, key=lambda system: system.name != "baseline"):
                self._add_run(system, seed)
        self.jobs = sort_longest_first(self.jobs)
        jobs_per_stage = Counter(job.stage for job in self.jobs if job.update_range)
        for job in self.jobs:
            num_concurrent_jobs = min(
                setup.jobs,
                jobs_per_stage[job.stage] if job.update_range else len(self.training_jobs),
            )
            job.num_threads = min(
                MAX_THREADS, max(1, count_available_cores() // num_concurrent_jobs)
            )

    def _add_shared_job(self, job: ExperimentJob) -> None:
        job.is_shared = True
        self._shared_jobs[job.directory] = job
        self.jobs.append(job)

    def _add_run(self, system: System, seed: int) -> None:
        directory = self.setup.get_run_directory(system.name, seed)
        train_job = self._build_train_job(system, seed, directory)
        model, key = directory / "model.pt", train_job.cache_key
        last_checkpoint = directory / "checkpoints" / "checkpoint_last.pt"
        command = ["selfkd", "average", str(last_checkpoint), "--ema", "--out", str(model)]
        average_job = ExperimentJob(
            directory, "average", command, [train_job], outputs=[model], cache_key=key
        )
        self.training_jobs[system.name, seed] = train_job
        self._average_jobs[system.name, seed] = average_job
        self.jobs += [train_job, average_job]
        self.jobs += self._build_translate_jobs(system, directory, key, [average_job])
        for archive in list_archived_runs(directory).values():
            archive_key = str(read_record(archive / "train.json").get("key"))
            if archive_key != key and (archive / "model.pt").is_file():
                self.jobs += self._build_translate_jobs(system, archive, archive_key, [])

    def _build_train_job(self, system: System, seed: int, directory: Path) -> ExperimentJob:
        request = resolve_run(self.setup, system, seed)
        data, teacher_flags, dependencies = self._resolve_teacher(system, seed)
        warmup_job = self._get_warmup_job(system, seed, data, teacher_flags, dependencies)
        start = warmup_job.update_range.stop if warmup_job else 0
        flags, initial_updates = [*system.flags, *teacher_flags], system.settings.max_update - start
        command = self._build_train_command(system, data, flags, seed, directory, initial_updates)
        if request.key:
            command += ["--max-update", str(request.max_update)]
            if has_checkpoint(directory) and not request.restarts:
                warmup_job, start = None, request.trained_updates
        rule = get_convergence_rule(directory, system.flags)
        return ExperimentJob(
            directory,
            "train",
            command,
            [warmup_job] if warmup_job else dependencies,
            range(start, request.max_update),
            warmup_job,
            cache_key=request.key,
            update_cost=estimate_update_cost(system.flags),
            restarts=request.restarts,
            convergence_rule=rule if request.length.until_converged else None,
            min_update=request.length.updates,
        )

    def _build_translate_jobs(
        self, system: System, run_directory: Path, run_key: str, dependencies: list[ExperimentJob]
    ) -> Iterator[ExperimentJob]:
        """Yield one job for the splits of data/, and one for each named test set."""
        setup, beam = self.setup, self.setup.design.beam
        bert_jobs = [self._get_bert_job(system)] if system.uses_bert else []

        def build_job(
            data: Path, directory: Path, corpus_splits: Sequence[CorpusSplit], text_key: object
        ) -> ExperimentJob:
            held_out = [split for split in corpus_splits if split.split != "train"]
            splits = sorted({split.split for split in held_out}, reverse=True)
            command = ["selfkd", "translate", str(data)]
            if bert_jobs:
                command[-1:] = [str(bert_jobs[0].directory / "data"), "--split-data", str(data)]
            command += ["--path", str(run_directory / "model.pt")]
            command += ["--beam", str(beam), "--split", *splits, "--output", str(directory)]
            return ExperimentJob(
                directory,
                "translate",
                [*command, *self.device_flags],
                [*dependencies, *bert_jobs],
                outputs=[directory / name for name in self._list_hypothesis_files(held_out)],
                cache_key=get_translation_key(beam, text_key, run_key),
            )

        yield build_job(
            setup.out / "data", run_directory, setup.corpus_splits, setup.test_checksums
        )
        for test in setup.test_sets.values():
            directory = run_directory / test.path.relative_to(setup.out)
            text_key = [test.checksums, test.uses_moses]
            yield build_job(test.path, directory, test.corpus_splits, text_key)

    def _list_hypothesis_files(self, corpus_splits: Sequence[CorpusSplit]) -> list[str]:
        multilingual, systems = self.setup.text.multilingual, self.setup.systems
        if multilingual and any("--directions" in " ".join(system.flags) for system in systems):
            return []  # only the checkpoint lists the trained directions
        return [
            get_hypothesis_filename(split.split, direction)
            for split in corpus_splits
            for direction in ((split.pair, split.pair[::-1]) if multilingual else [None])
        ]

    def _get_teacher_keys(self, system: System, seed: int) -> list[str]:
        """Return the key of the teacher's length, unless it has its first length."""
        key = self.training_jobs["baseline", seed].cache_key if system.needs_baseline else ""
        return [key] * bool(key)

    def _resolve_teacher(
        self, system: System, seed: int
    ) -> tuple[Path, list[str], list[ExperimentJob]]:
        """Return the data directory, teacher flags and dependencies for training `system`."""
        teacher, flags, dependencies = system.settings.teacher_path, [], []
        if system.needs_baseline:
            dependencies = [self._average_jobs["baseline", seed]]
            teacher = dependencies[0].outputs[0]
            flags = ["--teacher-path", str(teacher)] * system.uses_teacher
        if system.uses_bert:
            bert_job = self._get_bert_job(system)
            return bert_job.directory / "data", flags, [*dependencies, bert_job]
        if not system.uses_distilled_data:
            return self.data, flags, dependencies
        fingerprint = get_system_fingerprint(self.setup, system)
        teacher_key = (
            [fingerprint["teacher"], seed, *self._get_teacher_keys(system, seed)]
            if dependencies
            else [fingerprint["files that its flags name"], fingerprint["text"]]
        )
        directory = self.setup.out / "shared" / f"distilled-{compute_digest(teacher_key)}"
        if directory not in self._shared_jobs:
            command = ["selfkd", "distill", str(self.data), "--path", str(teacher)]
            command += ["--out", str(directory / "data"), *self.device_flags]
            command += get_language_flags(self.setup.text) * bool(self.setup.design.data_path)
            self._add_shared_job(
                ExperimentJob(
                    directory, "distill", command, dependencies, outputs=[directory / "data"]
                )
            )
        return directory / "data", flags, [self._shared_jobs[directory]]

    def _get_bert_job(self, system: System) -> ExperimentJob:
        """Return the job that writes the data of a --bert-kd `system`, for all seeds."""
        design, text = self.setup.design, self.setup.text
        flags = parse_teacher_options(system.flags).build_flags()
        directory = self.setup.out / "shared" / f"bert-{compute_digest(flags)}"
        if directory not in self._shared_jobs:
            command = ["selfkd", "bert-teacher", str(self.data), *get_language_flags(text), *flags]
            command += ["--out", str(directory / "data"), *self.device_flags]
            if design.data_path and design.subword_model:
                command += ["--subword-model", str(design.subword_model)]
            logits_path = DataDirectory(directory / "data", *text.pairs[0]).teacher_logits_path
            key = compute_digest(self.setup.data["text"])  # the command rejects another text
            self._add_shared_job(
                ExperimentJob(
                    directory, "bert-teacher", command, outputs=[logits_path], cache_key=key
                )
            )
        return self._shared_jobs[directory]

    def _get_warmup_job(
        self,
        system: System,
        seed: int,
        data: Path,
        teacher_flags: list[str],
        dependencies: list[ExperimentJob],
    ) -> ExperimentJob | None:
        """Return the job that trains the updates common to `system` and other systems, if any."""
        shareable_updates = [
            other.baseline_updates
            for other in self.setup.systems
            if (other.baseline_flags, other.uses_distilled_data)
            == (system.baseline_flags, system.uses_distilled_data)
            and other.baseline_updates
        ]
        updates = min(shareable_updates, default=0)
        if (
            not system.baseline_updates
            or len(shareable_updates) < 2
            or updates >= system.settings.max_update
        ):
            return None
        flags = [*system.baseline_flags, "--selfkd-alpha", "0", "--max-update", str(updates)]
        fingerprint = get_system_fingerprint(self.setup, system, flags)
        name = f"warm-up-{compute_digest(fingerprint, *self._get_teacher_keys(system, seed))}"
        directory = self.setup.out / "shared" / name / f"seed{seed}"
        if directory not in self._shared_jobs:
            max_update = system.settings.max_update
            command = self._build_train_command(
                system, data, [*flags, *teacher_flags], seed, directory, max_update
            )
            last_checkpoint = directory / "checkpoints" / "checkpoint_last.pt"
            self._add_shared_job(
                ExperimentJob(
                    directory,
                    "train",
                    command,
                    dependencies,
                    range(updates),
                    outputs=[last_checkpoint],
                    update_cost=estimate_update_cost(flags),
                )
            )
        return self._shared_jobs[directory]

    def _build_train_command(
        self, system: System, data: Path, flags: list[str], seed: int, directory: Path, updates: int
    ) -> list[str]:
        text, flags = self.setup.text, remove_flags(flags, BERT_TEACHER_PREFIX)
        if not system.uses_teacher:  # a teacher, if any, is used only to distill the data
            flags = remove_flags(flags, "--teacher-path")
        command = [
            *("fairseq-train", data, "--user-dir", USER_DIR, *get_language_flags(text)),
            *("--log-interval", 100 if updates > 20_000 else 20 if updates > 200 else 1),
            *("--num-workers", int(bool(self.setup.gpus)), *flags, "--seed", seed),
            *("--save-dir", directory / "checkpoints", "--log-format", "json"),
            *("--distributed-world-size", 1, *self.device_flags),
        ]
        return [str(argument) for argument in command]
