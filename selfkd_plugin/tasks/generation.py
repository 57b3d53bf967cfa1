"""The task mixin for generation: option checks, subwords in fairseq-interactive, --replace-unk."""

from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from torch import Tensor

from ..data.collation import Sample
from ..errors import UserError, format_flag_name
from ..flags import ConfigGroup
from ..generation.beam_search import (
    SHORTLIST_SEARCH_MESSAGE,
    BeamGenerator,
    maybe_use_fast_beam_search,
)
from ..generation.command_line import GenerationCommand, prepare_command
from ..generation.hypothesis import Generator, Hypotheses
from ..generation.interactive_subwords import InteractiveSubwords
from ..generation.model_checks import check_models
from ..generation.options import GenerationOptions, check_eval_bleu_args, get_options
from ..generation.replace_unk import UnknownTokenReplacer, mask_appended_ids, restore_unknown_tokens
from ..generation.shortlist_table import ShortlistTable
from ..text.data_directory import DataDirectory
from ..text.manifest import Manifest
from ..training.allocator import configure_cpu_allocator
from ..training.precision import get_autocast_context
from ..training.weight_cache import use_inference_weights


class GenerationMixin(FairseqTask):
    prepends_language_tag = False  # whether each source starts with the target language's tag
    command = GenerationCommand()
    interactive_subwords: InteractiveSubwords | None = None
    unknown_replacer: UnknownTokenReplacer | None = None
    vocab_sizes: tuple[int, int] | None = None  # source and target, before the first input line
    rescoring_models: Sequence[object] = ()  # the teacher, if the generator runs one

    @classmethod
    def on_generation_args_parsed(cls, args: Namespace, explicit_names: Collection[str]) -> None:
        """Check the parsed command line, unless the base task overrides `build_generator`."""
        if super().build_generator is FairseqTask.build_generator:
            cls.command = prepare_command(args, explicit_names)

    @classmethod
    def setup_task(cls, cfg: ConfigGroup, **kwargs: object) -> FairseqTask:
        if kwargs.get("from_checkpoint") and getattr(cfg, "eval_bleu", False):
            try:
                check_eval_bleu_args(cfg.eval_bleu_args)
            except UserError:  # stored validation options must not keep a checkpoint from loading
                cfg.eval_bleu_args = "{}"
        return super().setup_task(cfg, **kwargs)

    def build_model(self, cfg: ConfigGroup, *args: Any, **kwargs: Any) -> BaseFairseqModel:
        if getattr(self.task_config, "eval_bleu", False):
            check_eval_bleu_args(self.task_config.eval_bleu_args)
        return super().build_model(cfg, *args, **kwargs)

    def get_generation_options(
        self, models: Sequence[BaseFairseqModel], args: ConfigGroup
    ) -> GenerationOptions:
        """Return the options that differ from their defaults, checked against the loaded data."""
        options: GenerationOptions = get_options(args)
        if self.command.replace_unk is not None:
            options = {**options, "replace_unk": self.command.replace_unk}
        check_models(models, options)
        for name in options.keys() & {"prefix_size", "score_reference"}:
            for split, dataset in self.datasets.items():
                if getattr(dataset, "tgt", ()) is None:
                    raise UserError(
                        f"{format_flag_name(name)} requires references, and {split} has none"
                    )
        return options

    def build_generator(
        self,
        models: Sequence[BaseFairseqModel],
        args: ConfigGroup,
        *extra_args: object,
        **kwargs: object,
    ) -> Generator:
        generator = super().build_generator(models, args, *extra_args, **kwargs)
        dictionaries = self.source_dictionary, self.target_dictionary
        if (path := self.get_generation_options(models, args).get("replace_unk")) is not None:
            self.unknown_replacer = UnknownTokenReplacer(path, *dictionaries)
        return maybe_use_fast_beam_search(generator)

    def attach_shortlist(self, generator: Generator, path: Path) -> None:
        """Restrict the search of `generator` to the shortlist in the file `path`."""
        if self.prepends_language_tag:
            raise UserError(f"--shortlist {path} requires a bilingual model")
        if not isinstance(generator, BeamGenerator):
            raise UserError(SHORTLIST_SEARCH_MESSAGE)
        dictionaries = self.source_dictionary, self.target_dictionary
        generator.shortlist = ShortlistTable(path, self.languages, *dictionaries)

    def build_bpe(self, args: ConfigGroup) -> object:
        """Default to the data directory's subword model in fairseq-interactive."""
        bpe = super().build_bpe(args)
        if bpe is not None or not self.command.is_interactive:
            return bpe
        path = Path(self.task_config.data.split(":")[0])
        manifest = Manifest.read(path)
        if manifest and manifest.subword:
            source, target = self.directions[0] if self.prepends_language_tag else self.languages
            self.interactive_subwords = InteractiveSubwords(
                DataDirectory.open(path, source, target).subwords(),
                frozenset(self.source_dictionary.symbols),
                self.command.has_post_process,
            )
        return self.interactive_subwords

    def get_interactive_tokens_and_lengths(
        self, lines: list[str], encode_fn: Callable[[str], str]
    ) -> tuple[list[Tensor], list[int]]:
        if self.vocab_sizes is None:
            self.vocab_sizes = len(self.source_dictionary), len(self.target_dictionary)
        if self.interactive_subwords:
            self.interactive_subwords.begin_buffer(lines)
        if self.unknown_replacer:  # assign ids to unknown tokens, so that they can be copied
            for line in lines:
                self.source_dictionary.encode_line(encode_fn(line), add_if_not_exist=True)
        return super().get_interactive_tokens_and_lengths(lines, encode_fn)

    @contextmanager
    def use_inference_settings(self, models: Sequence[BaseFairseqModel]) -> Iterator[None]:
        """Disable gradients and apply --precision. Within the block, other threads may nest it."""
        if next(models[0].parameters()).device.type == "cpu":
            configure_cpu_allocator()
        with (
            torch.no_grad(),
            get_autocast_context(self.task_config, models[0]),
            ExitStack() as stack,
        ):
            if not getattr(self, "training_split", None):
                for model in *models, *self.rescoring_models:
                    stack.enter_context(use_inference_weights(model))
            yield

    def inference_step(
        self,
        generator: Generator,
        models: Sequence[BaseFairseqModel],
        sample: Sample,
        *args: object,
        **kwargs: object,
    ) -> Hypotheses:
        model_sample = sample
        if self.vocab_sizes is not None:
            # --post-process and --replace-unk append symbols, which later input lines can hold.
            (source_size, target_size), unk = self.vocab_sizes, self.source_dictionary.unk()
            source = mask_appended_ids(sample["net_input"]["src_tokens"], source_size, unk)
            model_sample = {**sample, "net_input": {**sample["net_input"], "src_tokens": source}}
            if isinstance(constraints := kwargs.get("constraints"), Tensor):
                kwargs["constraints"] = mask_appended_ids(constraints, target_size, unk)
        with self.use_inference_settings(models):
            hypotheses = super().inference_step(generator, models, model_sample, *args, **kwargs)
        if self.unknown_replacer:
            self._replace_unknown_tokens(self.unknown_replacer, sample, hypotheses)
        return hypotheses

    def _replace_unknown_tokens(
        self, replacer: UnknownTokenReplacer, sample: Sample, hypotheses: Hypotheses
    ) -> None:
        source = sample["net_input"]["src_tokens"]
        if len(self.datasets) == 1 and "id" in sample:  # fairseq-generate
            (dataset,), ids = self.datasets.values(), sample["id"].tolist()
            restore_unknown_tokens(source, ids, dataset.src, self.source_dictionary)
            restore_unknown_tokens(sample["target"], ids, dataset.tgt, self.target_dictionary)
        num_tags = int(self.prepends_language_tag)
        for source_row, sentence_hypotheses in zip(source, hypotheses, strict=True):
            for hypothesis in sentence_hypotheses:
                replacer.replace_tokens(hypothesis, source_row, num_tags)
