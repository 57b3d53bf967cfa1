"""Translating a corpus in resumable chunks, on one or more devices."""

import multiprocessing
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from tqdm import tqdm

from ..errors import UserError
from ..inference.options import DEFAULT_SEED, EngineOptions
from ..io.atomic import atomic_file, write_json
from ..io.typed_json import read_json
from ..processes import exit_with_parent
from .distill_teacher import TeacherSpec

METADATA_FILE = "distilled.json"

_STORED_OPTIONS = "beam", "lenpen", "ema", "precision"
# These are stored only if they are set, which keeps the metadata of selfkd_plugin 0.2.0 valid.
_OPTIONAL_OPTIONS = "sampling_topk", "sampling_topp", "temperature", "moses", "tag"


@dataclass(frozen=True)
class ChunkJob(ABC):
    """The translation of a corpus, with one file in `chunk_dir` for each finished chunk."""

    chunk_suffix: ClassVar[str]

    teacher_spec: TeacherSpec
    chunk_dir: Path
    chunk_size: int  # in lines

    @abstractmethod
    def iter_chunk_contents(self, device: str, starts: list[int]) -> Iterator[bytes]:
        """Translate the chunks whose first line indices are `starts`, which is sorted."""

    def get_chunk_path(self, start: int) -> Path:
        return self.chunk_dir / f"{start}-{self.chunk_size}.{self.chunk_suffix}"

    def get_chunk_seed(self, start: int) -> int:
        """Return a seed that depends on no other chunk, so that resuming changes no sample."""
        seed = self.teacher_spec.options.seed
        return ((DEFAULT_SEED if seed is None else seed) << 48) + start

    def list_pending_starts(self, line_count: int, metadata: Mapping[str, object]) -> list[int]:
        """Create `chunk_dir`, or check that it has `metadata`. Return the unfinished chunks."""
        if any(self.chunk_dir.glob("[!.]*")):  # a kill while writing metadata leaves a hidden file
            check_metadata_matches(self.chunk_dir, self.chunk_dir / METADATA_FILE, metadata)
        self.chunk_dir.mkdir(parents=True, exist_ok=True)
        write_json(self.chunk_dir / METADATA_FILE, metadata)
        starts = range(0, line_count, self.chunk_size)
        return [start for start in starts if not self.get_chunk_path(start).exists()]

    def remove_chunks(self) -> None:
        for chunk_path in self.chunk_dir.glob("[0-9]*"):  # before the metadata that identifies them
            chunk_path.unlink()
        shutil.rmtree(self.chunk_dir, ignore_errors=True)


def get_chunk_directory(out: Path) -> Path:
    return out.with_name(f".{out.name}.chunks")


def get_stored_options(options: EngineOptions) -> dict[str, object]:
    """Return the options that determine the translations."""
    stored = {name: getattr(options, name) for name in _STORED_OPTIONS}
    optional = {name: getattr(options, name) for name in _OPTIONAL_OPTIONS}
    if options.sampling:  # a sample depends on the other sentences of its batch
        seed = DEFAULT_SEED if options.seed is None else options.seed
        optional |= {"sampling": True, "seed": seed, "batch_size": options.batch_size}
        stored["beam"] = options.beam_size
    return stored | {name: value for name, value in optional.items() if value is not None}


def check_metadata_matches(
    output: Path, metadata_path: Path, metadata: Mapping[str, object]
) -> None:
    """Raise UserError unless `metadata_path`, which describes `output`, contains `metadata`."""
    if not metadata_path.is_file():
        raise UserError(
            f"{output} exists and was not created by `selfkd distill`; choose another --out"
        )
    stored = read_json(metadata_path)
    if changed_keys := [key for key in metadata if stored.get(key) != metadata[key]]:
        raise UserError(
            f"{output} was distilled with different {' and '.join(changed_keys)}; "
            "delete it, or choose another --out"
        )


def translate_chunks(job: ChunkJob, devices: Sequence[str], starts: list[int]) -> None:
    """Write the chunks whose first line indices are `starts`, with one process for each device."""
    if len(devices) == 1:
        _translate_on_device(job, devices[0], starts, 0)
        return
    job = replace(job, teacher_spec=replace(job.teacher_spec))  # without the loaded teacher
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(devices), context, exit_with_parent) as pool:
        futures = [
            pool.submit(_translate_on_device, job, device, starts[rank :: len(devices)], rank)
            for rank, device in enumerate(devices)
        ]
    for future in futures:
        future.result()


def _translate_on_device(job: ChunkJob, device: str, starts: list[int], rank: int) -> None:
    chunks = zip(starts, job.iter_chunk_contents(device, starts), strict=True)
    description = f"translating on {device}"
    for start, contents in tqdm(
        chunks, description, len(starts), unit=" chunks", position=rank, disable=None
    ):
        with atomic_file(job.get_chunk_path(start)) as temp_path:
            temp_path.write_bytes(contents)
