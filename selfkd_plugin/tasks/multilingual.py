"""`selfkd_multilingual_translation`: one model for many directions, selected by a language tag."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, count, takewhile
from pathlib import Path
from typing import Any

import torch
from fairseq.data import Dictionary, FairseqDataset
from fairseq.data.indexed_dataset import MMapIndexedDataset, infer_dataset_impl
from fairseq.models import BaseFairseqModel
from fairseq.tasks import register_task
from fairseq.trainer import Trainer
from omegaconf import DictConfig
from torch import Tensor

from ..checkpoint.files import PLUGIN_STATE_KEY
from ..data.multilingual_dataset import ConcatIndexedDataset, MultilingualPairDataset
from ..errors import UserError, format_flag_name
from ..flags import ConfigGroup, make_flag_field
from ..generation.options import format_option
from ..text.data_directory import DataDirectory, find_language_pairs
from ..text.directions import Direction, format_directions, format_language_tag, select_directions
from .translation import SelfKDTranslationConfig, SelfKDTranslationTask

logger = logging.getLogger(__name__)

# Flags of the translation task that must keep these defaults.
UNSUPPORTED_FLAG_DEFAULTS = {
    "load_alignments": False,
    "truncate_source": False,
    "num_batch_buckets": 0,
    "upsample_primary": -1,
    "required_seq_len_multiple": 1,
}


@dataclass
class MultilingualConfig(SelfKDTranslationConfig):
    directions: str = make_flag_field(
        "a list such as 'en-*,de-en' (default: both directions of each pair)", "*"
    )
    sampling_temperature: float = make_flag_field(
        "sample each direction in proportion to size ** (1 / T)", 1.0
    )


@register_task("selfkd_multilingual_translation", dataclass=MultilingualConfig)
class MultilingualTask(SelfKDTranslationTask):
    prepends_language_tag = True
    is_training = False

    @classmethod
    def setup_task(cls, cfg: ConfigGroup, **kwargs: object) -> "MultilingualTask":
        if not Path(cfg.data).is_dir():
            raise UserError(
                f"{cfg.data} is not a directory; the multilingual task takes exactly one"
            )
        _raise_open_file_limit()
        for name, default in UNSUPPORTED_FLAG_DEFAULTS.items():
            if getattr(cfg, name) != default:
                raise UserError(
                    f"the multilingual task does not take {format_option(name, getattr(cfg, name))}"
                )
        if not cfg.sampling_temperature > 0:
            raise UserError(f"--sampling-temperature must be > 0, got {cfg.sampling_temperature}")
        requested_direction = f"{cfg.source_lang or '*'}-{cfg.target_lang or '*'}"
        patterns = cfg.directions if requested_direction == "*-*" else requested_direction
        directions = select_directions(find_language_pairs(Path(cfg.data)), patterns)
        dictionary = cls.load_dictionary(str(_find_joint_dictionary(Path(cfg.data), directions)))
        task = cls(cfg, dictionary, dictionary)
        task.directions = directions
        return task

    @classmethod
    def load_dictionary(cls, filename: str) -> Dictionary:
        """Add a tag for each language that has a dictionary in the directory."""
        dictionary = super().load_dictionary(filename)
        for file in sorted(Path(filename).parent.glob("dict.*.txt")):
            if (
                symbol := format_language_tag(file.name[len("dict.") : -len(".txt")])
            ) in dictionary:
                raise UserError(f"{filename} holds {symbol}, which this task adds as a tag")
            dictionary.add_symbol(symbol)
        dictionary.pad_to_multiple_(8)
        return dictionary

    @property
    def languages(self) -> tuple[None, None]:
        return None, None

    def build_model(  # type: ignore[override]  # the mixins pass any arguments on
        self, cfg: ConfigGroup, from_checkpoint: bool = False
    ) -> BaseFairseqModel:
        if isinstance(cfg, DictConfig) and not from_checkpoint:
            for name in "language_aware_norm", "language_aware_transform":
                if cfg.get(name):  # fairseq drops the keys that it derives from a Hydra config
                    raise UserError(
                        f"model.{name} has no effect under fairseq-hydra-train; "
                        f"use fairseq-train with {format_flag_name(name)}"
                    )
        return super().build_model(cfg, from_checkpoint)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state[PLUGIN_STATE_KEY]["directions"] = [list(direction) for direction in self.directions]
        return state

    def on_before_load_checkpoint(self, trainer: Trainer) -> None:
        self.is_training = True
        super().on_before_load_checkpoint(trainer)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        trained_directions = state_dict.get(PLUGIN_STATE_KEY, {}).get("directions")
        if trained_directions and not self.is_training:
            targets = {target for _, target in trained_directions}
            self.directions = [
                (source, target) for source, target in self.directions if target in targets
            ]
            if not self.directions:
                raise UserError(f"the model translates only into {', '.join(sorted(targets))}")

    def load_dataset(self, split: str, epoch: int = 1, combine: bool = False, **_: object) -> None:
        data_dirs = [DataDirectory(Path(self.cfg.data), *pair) for pair in self.directions]
        data_dirs = [data_dir for data_dir in data_dirs if data_dir.has_split(split)]
        if not data_dirs:
            raise UserError(
                f"{self.cfg.data} has no {split} text for {format_directions(self.directions)}"
            )
        split_names = [_list_splits(data_dir, split, combine) for data_dir in data_dirs]
        parts = [
            (data_dir, name)
            for data_dir, names in zip(data_dirs, split_names, strict=True)
            for name in names
        ]
        source_paths, target_paths = (
            [str(data_dir.find_dataset_prefix(name, side)) for data_dir, name in parts]
            for side in ("source", "target")
        )
        if infer_dataset_impl(source_paths[0]) != "mmap":
            raise UserError(f"{source_paths[0]} must be binarised with --dataset-impl mmap")
        # The two directions of a language pair share their files.
        datasets = {path: MMapIndexedDataset(path) for path in {*source_paths, *target_paths}}
        tags = [self.src_dict.index(format_language_tag(data_dir.target)) for data_dir, _ in parts]
        source = ConcatIndexedDataset([datasets[path] for path in source_paths], tags)
        target = ConcatIndexedDataset([datasets[path] for path in target_paths])
        self.datasets[split] = dataset = MultilingualPairDataset(
            *(source, source.sizes, self.src_dict, target, target.sizes, self.tgt_dict),
            left_pad_source=self.cfg.left_pad_source,
            left_pad_target=self.cfg.left_pad_target,
            shuffle=split != "test",
        )
        dataset.direction_offsets = source.offsets[[0, *accumulate(map(len, split_names))]]
        if split == getattr(self, "training_split", None):
            dataset.temperature = self.cfg.sampling_temperature
        logger.info("%s: %d pairs in %d directions", split, len(dataset), len(data_dirs))

    def build_dataset_for_inference(
        self, src_tokens: list[Tensor], src_lengths: list[int], **kwargs: object
    ) -> FairseqDataset:
        targets = sorted({target for _, target in self.directions})
        if len(targets) > 1:
            raise UserError(f"name the target language with -t: one of {', '.join(targets)}")
        tag = torch.tensor([self.src_dict.index(format_language_tag(targets[0]))])
        tagged = [torch.cat([tag, tokens]) for tokens in src_tokens]
        return super().build_dataset_for_inference(tagged, list(map(len, tagged)), **kwargs)


def _find_joint_dictionary(data_path: Path, directions: Sequence[Direction]) -> Path:
    """Return the dictionary file, which must be identical for all languages of `directions`."""
    languages = sorted({language for direction in directions for language in direction})
    paths = [data_path / f"dict.{language}.txt" for language in languages]
    for path in paths:
        if not path.is_file() or path.read_bytes() != paths[0].read_bytes():
            raise UserError(
                f"{path} is missing or differs from that of {languages[0]}; the multilingual task "
                "needs one joint dictionary, as `selfkd prepare --pairs` writes it"
            )
    return paths[0]


def _list_splits(directory: DataDirectory, split: str, combine: bool) -> list[str]:
    """Return `split` and, with `combine`, its numbered continuations: train1, train2 and so on."""
    continuations = takewhile(directory.has_split, (f"{split}{number}" for number in count(1)))
    return [split, *continuations] if combine else [split]


def _raise_open_file_limit() -> None:
    """Raise the soft limit, usually 1,024, to the hard one: 100 languages open about 800 files."""
    with suppress(ImportError, ValueError):
        import resource

        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
