"""Generator construction, for the plugin's tasks and for the plugin's models under any task.

fairseq-generate takes its task from its command line, not from the checkpoint. `install`
therefore patches fairseq's task classes.
"""

from argparse import Namespace
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Protocol, runtime_checkable

from fairseq.models import BaseFairseqModel
from fairseq.sequence_generator import SequenceGenerator
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation import TranslationTask

from ..flags import ConfigGroup
from ..models.nat import NonAutoregressiveModel
from ..models.transformer import PackedModel
from .command_line import check_fairseq_assertions, check_unmodified_command
from .hypothesis import Generator
from .model_checks import check_autoregressive_options, check_language_model, check_models
from .nat_generator import build_nat_generator
from .nat_options import check_nat_options
from .options import GenerationOptions, get_options
from .sequence_generator import CheckedSequenceGenerator

_original_build_generator = FairseqTask.build_generator


@runtime_checkable
class GenerationTask(Protocol):
    """A task that validates its generation options itself."""

    def get_generation_options(
        self, models: Sequence[BaseFairseqModel], args: ConfigGroup
    ) -> GenerationOptions: ...


def install() -> None:
    FairseqTask.build_generator = _build_generator
    TranslationTask.on_generation_args_parsed = classmethod(_record_command_line)


def _record_command_line(
    cls: type[TranslationTask], args: Namespace, explicit_names: Collection[str]
) -> None:
    """Store the command line, which is checked only if a plugin model is then loaded."""
    if cls is TranslationTask:
        check_fairseq_assertions(args)
        cls.command_line = args, explicit_names


def _build_generator(
    task: FairseqTask,
    models: Sequence[BaseFairseqModel],
    args: ConfigGroup,
    seq_gen_cls: Callable[..., SequenceGenerator] | None = None,
    extra_gen_cls_kwargs: Mapping[str, object] | None = None,
    prefix_allowed_tokens_fn: object = None,
) -> Generator:
    """Replace `FairseqTask.build_generator`: check the options, then select the generator."""
    build_original = partial(
        _original_build_generator,
        task,
        models,
        args,
        extra_gen_cls_kwargs=extra_gen_cls_kwargs,
        prefix_allowed_tokens_fn=prefix_allowed_tokens_fn,
    )
    if isinstance(task, GenerationTask):
        options = task.get_generation_options(models, args)
    elif any(isinstance(model, PackedModel) for model in models):
        if command_line := getattr(task, "command_line", None):
            check_unmodified_command(*command_line)
        options = get_options(args)
        check_models(models, options)
    else:
        return build_original(seq_gen_cls)

    dictionary = task.target_dictionary
    if isinstance(models[0], NonAutoregressiveModel):
        check_nat_options(options)
        return build_nat_generator(models[0], dictionary, options)
    check_autoregressive_options(options, models, len(dictionary))
    if language_model := (extra_gen_cls_kwargs or {}).get("lm_model"):
        check_language_model(language_model, options.get("lm_path", ""), dictionary)
    needs_alignment_pass = "print_alignment" in options and any(
        getattr(model, "full_context_alignment", False) for model in models
    )
    if seq_gen_cls is None and not needs_alignment_pass:
        seq_gen_cls = partial(CheckedSequenceGenerator, options=options)
    return build_original(seq_gen_cls)
