"""The command line of fairseq-generate or fairseq-interactive, checked before any model loads."""

import re
from argparse import Namespace
from collections.abc import Collection
from copy import copy
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError, format_flag_name
from .option_ranges import check_ranges
from .options import AUTOREGRESSIVE_OPTIONS, check_options, check_supported, get_options

# fairseq-interactive has no references, and loads no language model.
_GENERATE_ONLY = {"score_reference", "prefix_size", "sacrebleu", "lm_path", "lm_weight"}


@dataclass(frozen=True)
class GenerationCommand:
    """The command-line settings that a task needs but does not receive from fairseq."""

    is_interactive: bool = False
    has_post_process: bool = False
    replace_unk: str | None = None


def prepare_command(args: Namespace, explicit_names: Collection[str]) -> GenerationCommand:
    """Check `args`, and rewrite in place the options that fairseq ignores or asserts on.

    `explicit_names` are the generation options on the command line, even at their default value.
    """
    is_interactive = hasattr(args, "buffer_size")
    args.no_seed_provided = "no_seed_provided" in explicit_names  # fairseq's parser resets it
    options = get_options(args)
    explicit = {name: getattr(args, name) for name in explicit_names}
    check_supported(explicit, AUTOREGRESSIVE_OPTIONS, f"--task {args.task}")
    check_options(options)
    check_ranges(nat_candidates=getattr(args, "nat_candidates", None), batch_size=args.batch_size)
    if is_interactive:
        check_supported(options, AUTOREGRESSIVE_OPTIONS - _GENERATE_ONLY, "fairseq-interactive")
        if args.print_alignment == "soft":
            raise UserError("fairseq-interactive does not support --print-alignment soft")
    else:
        check_supported(options, AUTOREGRESSIVE_OPTIONS - {"constraints"}, "fairseq-generate")
        _check_language_model_files(args)

    if args.sacrebleu:  # fairseq reads it only to omit a warning
        if args.scoring not in ("bleu", "sacrebleu"):
            raise UserError(f"--sacrebleu cannot be combined with --scoring {args.scoring}")
        args.scoring = "sacrebleu"
    if (
        args.retain_dropout_modules is not None
    ):  # fairseq would match substrings of the unparsed string
        args.retain_dropout_modules = re.findall(r"\w+", str(args.retain_dropout_modules))
    replace_unk, args.replace_unk = args.replace_unk, None  # see generation/replace_unk.py
    check_fairseq_assertions(args)
    return GenerationCommand(is_interactive, args.post_process not in (None, "none"), replace_unk)


def check_fairseq_assertions(args: Namespace) -> None:
    """Raise UserError where fairseq's command would raise AssertionError at start-up."""
    if args.path is None:
        raise UserError("--path is required")
    if args.sampling and args.nbest != args.beam:
        raise UserError(f"--sampling requires --nbest ({args.nbest}) to equal --beam ({args.beam})")
    if not hasattr(args, "buffer_size"):
        if args.replace_unk is not None and args.dataset_impl != "raw":
            raise UserError(
                f"--replace-unk on binarised data is not supported by --task {args.task}"
            )
    elif (args.batch_size or 1) > (buffer_size := max(args.buffer_size, 1)):
        raise UserError(
            f"--batch-size must be from 1 to --buffer-size ({buffer_size}), got {args.batch_size}"
        )


def check_unmodified_command(args: Namespace, explicit_names: Collection[str]) -> None:
    """Check a command that already runs with `args`, so that no option can be rewritten."""
    prepare_command(copy(args), explicit_names)
    for name in "replace_unk", "sacrebleu", "no_seed_provided":
        if name in explicit_names:
            raise UserError(
                f"--task {args.task} does not support {format_flag_name(name)}; "
                f"use --task selfkd_translation"
            )


def _check_language_model_files(args: Namespace) -> None:
    if args.lm_path is not None:
        for path in Path(args.lm_path), Path(args.data.split(":")[0]) / "dict.txt":
            if not path.is_file():
                raise UserError(f"--lm-path {args.lm_path} requires the file {path}")
