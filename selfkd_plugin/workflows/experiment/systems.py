"""Parse system definitions: preset names joined by `+`, followed by fairseq-train flags."""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from ...errors import UserError
from ..bert_teacher.options import TeacherOptions, add_teacher_arguments
from .presets import SizePreset, build_training_flags

NAT_TASK = "hint_nat_translation"
_LATTICE_FLAGS = "--nat-preset tuned --nat-init-decoder-from-teacher --optimizer muon"
_NO_HINT_FLAGS = "--hint-hidden-weight 0 --hint-alignment-weight 0"
_PRE_NORM = "--decoder-layers 6 --encoder-normalize-before --decoder-normalize-before"


@dataclass(frozen=True)
class SystemPreset:
    flags: str = ""
    family: str = ""  # the --arch value without its size suffix
    uses_teacher: bool = False  # whether it takes --teacher-path
    uses_distilled_data: bool = False  # whether it trains on the teacher's translations
    nat_criterion: str = ""  # the --criterion value, if the family is non-autoregressive


def _make_nat_preset(family: str, flags: str, uses_teacher: bool = True) -> SystemPreset:
    """Return a non-autoregressive student, which trains on distilled data with FAMILY_loss."""
    return SystemPreset(
        flags, family, uses_teacher, uses_distilled_data=True, nat_criterion=f"{family}_loss"
    )


SYSTEM_PRESETS = {
    "baseline": SystemPreset(),
    "selfkd": SystemPreset(),
    "recommended": SystemPreset(
        "--optimizer muon --weight-decay 0.2 --both-directions-updates {third} "
        "--consistency-weight 2.5 --consistency-warmup-updates {third}"
    ),
    "mhplstm": SystemPreset(family="selfkd_mhplstm"),
    "paper-network": SystemPreset("--normalize-residual --no-projection-bias --fan-in-init"),
    "shallow": SystemPreset("--encoder-layers 3 --decoder-layers 3"),
    "deep12": SystemPreset(f"--encoder-layers 12 {_PRE_NORM}"),
    "deep18": SystemPreset(f"--encoder-layers 18 {_PRE_NORM}"),
    "language-aware": SystemPreset("--language-aware-norm --language-aware-transform"),
    "word-kd": SystemPreset("--kd-method word", uses_teacher=True),
    "sequence-kd": SystemPreset(uses_distilled_data=True),
    "selective-kd": SystemPreset("--kd-method selective", uses_teacher=True),
    "annealing-kd": SystemPreset(
        "--kd-method annealing --kd-annealing-updates {half}", uses_teacher=True
    ),
    "tie-kd": SystemPreset("--kd-method tie", uses_teacher=True),
    "aio-kd": SystemPreset("--aio-kd --aio-kd-first-stage-updates {half}"),
    "seer-forcing": SystemPreset("--seer-forcing"),
    "bert-kd": SystemPreset("--bert-kd --label-smoothing 0"),
    "nat": _make_nat_preset("hint_nat", _NO_HINT_FLAGS, uses_teacher=False),
    "nat-hints": _make_nat_preset("hint_nat", ""),
    "nat-tuned": _make_nat_preset("hint_nat", "--nat-preset tuned"),
    "nat-ctc": _make_nat_preset(
        "ctc_nat", f"{_LATTICE_FLAGS} --nat-decoder-input placeholder {_NO_HINT_FLAGS}"
    ),
    "nat-dag": _make_nat_preset(
        "dag_nat", f"{_LATTICE_FLAGS} --label-smoothing 0 --nat-upsample-factor 3"
    ),
}
LOSS_FLAGS = "--kd-method", "--consistency", "--aio-kd", "--seer-forcing", "--bert-kd"
BERT_TEACHER_PREFIX = "--bert-teacher-"  # followed by an option of `selfkd bert-teacher`
# Flags that the experiment sets, or that would leave it no model or log to read.
RESERVED_FLAGS = {
    *("--save-dir", "--seed", "--user-dir", "--log-format", "--restore-file", "--no-save"),
    *("--no-last-checkpoints", "--no-save-optimizer-state", "--checkpoint-suffix", "--cpu"),
    *("--distributed-world-size", "-s", "--source-lang", "-t", "--target-lang"),
    *(f"--reset-{state}" for state in ("optimizer", "dataloader", "meters", "lr-scheduler")),
}
UNSUPPORTED_STOPPING_FLAGS = {"--max-epoch", "--patience", "--stop-time-hours"}
TEST_SETS_DIRECTORY = "test-sets"
RESERVED_NAMES = {"data", "shared", TEST_SETS_DIRECTORY, "experiment.json", "commands.jsonl"}


class _UserErrorParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def parse_settings(flags: Sequence[str]) -> Namespace:
    """Parse the subset of `flags` that the experiment plan depends on."""
    parser = _UserErrorParser(add_help=False, allow_abbrev=False)
    for name in "max-update", "warmup-updates", "selfkd-warmup-updates":
        parser.add_argument(f"--{name}", type=int)
    for name in "save-interval-updates", "validate-interval-updates":
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--selfkd-alpha", type=float)
    parser.add_argument("--nat-preset", default="paper")
    for name in "nat-glancing", "disable-validation":
        parser.add_argument(f"--{name}", action="store_true")
    for name in "lr-scheduler", "kd-method", "teacher-path", "task", "arch":
        parser.add_argument(f"--{name}")
    return parser.parse_known_args(flags)[0]


def get_validation_interval(flags: Sequence[str]) -> int:
    """Return the updates between validations, or 0 if `flags` set no such interval."""
    settings = parse_settings(flags)
    interval = settings.validate_interval_updates or settings.save_interval_updates or 0
    return 0 if settings.disable_validation else interval


def parse_teacher_options(flags: Sequence[str]) -> TeacherOptions:
    """Parse the --bert-teacher-* subset of `flags`."""
    parser = _UserErrorParser(add_help=False, allow_abbrev=False)
    add_teacher_arguments(parser, BERT_TEACHER_PREFIX)
    args, others = parser.parse_known_args(flags)
    if unknown := [flag for flag in others if flag.startswith(BERT_TEACHER_PREFIX)]:
        raise UserError(f"{unknown[0]} is not an option of the BERT teacher")
    try:
        return TeacherOptions(**vars(args))
    except UserError as error:  # its message begins with the flag
        raise UserError(BERT_TEACHER_PREFIX + str(error).removeprefix("--")) from error


def remove_flags(flags: Sequence[str], prefix: str) -> list[str]:
    """Return `flags` without those that start with `prefix`, and without their values."""
    remaining, is_removed = [], False
    for argument in flags:
        is_removed = argument.startswith(prefix) if argument.startswith("--") else is_removed
        remaining += [] if is_removed else [argument]
    return remaining


@dataclass(frozen=True)
class System:
    name: str
    flags: list[str]  # for fairseq-train, without the paths and the seed
    uses_teacher: bool
    uses_distilled_data: bool

    @property
    def settings(self) -> Namespace:
        return parse_settings(self.flags)

    @property
    def needs_baseline(self) -> bool:
        return (self.uses_teacher or self.uses_distilled_data) and not self.settings.teacher_path

    @property
    def uses_bert(self) -> bool:
        """Whether it trains on the output of `selfkd bert-teacher`, with its own vocabulary."""
        return "--bert-kd" in self.flags

    @property
    def has_own_length(self) -> bool:
        """Whether a --max-update of the user's follows the preset's, and so overrides --updates."""
        return sum(argument.partition("=")[0] == "--max-update" for argument in self.flags) > 1

    @property
    def depends_on_length(self) -> bool:
        """Whether its learning rate or its glancing ratio can depend on --max-update."""
        settings = self.settings
        has_glancing = settings.nat_glancing or settings.nat_preset != "paper"
        return has_glancing or settings.lr_scheduler not in ("inverse_sqrt", "fixed")

    @property
    def can_train_until_converged(self) -> bool:
        is_validated = get_validation_interval(self.flags) > 0
        return is_validated and not (self.has_own_length or self.depends_on_length)

    @property
    def baseline_updates(self) -> int:
        """The number of initial updates that are identical to those of a shorter baseline run."""
        settings = self.settings
        if settings.lr_scheduler != "inverse_sqrt" or settings.task == NAT_TASK:
            return 0  # every update depends on --max-update
        if settings.kd_method == "annealing":
            return 0  # --max-update must exceed --kd-annealing-updates
        if settings.selfkd_alpha == 0:
            return settings.max_update
        if settings.selfkd_warmup_updates is None:
            return 2 * settings.warmup_updates
        return settings.selfkd_warmup_updates

    @property
    def baseline_flags(self) -> list[str]:
        """`flags` without the --selfkd-* flags."""
        return remove_flags(self.flags, "--selfkd-")


def split_flags(text: str) -> list[str]:
    try:
        arguments = shlex.split(text)
    except ValueError as error:
        raise UserError(f"cannot read the flags {text!r}: {error}") from error
    names = {argument.partition("=")[0] for argument in arguments}
    if limits := sorted(UNSUPPORTED_STOPPING_FLAGS & names):
        raise UserError(
            f"{limits[0]} cannot end an experiment's run; use --updates or --max-update"
        )
    if reserved := sorted(RESERVED_FLAGS & names):
        raise UserError(f"{reserved[0]} is reserved by the experiment; remove it from the flags")
    return arguments


def _has_selfkd_flag(flags: Sequence[str]) -> bool:
    return any(argument.startswith("--selfkd-") for argument in flags)


def parse_system(
    text: str,
    size: SizePreset,
    updates: int,
    shared_flags: Sequence[str],
    multilingual: bool,
    system_presets: Mapping[str, SystemPreset] = SYSTEM_PRESETS,
    get_preset_flags: Callable[[SizePreset, int], list[str]] = build_training_flags,
) -> System:
    """Parse `text`: either presets, as in `mhplstm+selfkd`, or `NAME=[PRESETS] FLAGS`."""
    name, has_definition, definition = text.partition("=")
    is_invalid = not name.isprintable() or name[:1] in ("", ".", "-") or "/" in name
    if is_invalid or name in RESERVED_NAMES or name.startswith("report.") or len(name) > 60:
        raise UserError(
            f"{name!r} cannot name a system, which needs a valid, unreserved directory name"
        )
    arguments = split_flags(definition) if has_definition else [name]
    names = arguments.pop(0).split("+") if arguments and not arguments[0].startswith("-") else []
    if unknown := [preset_name for preset_name in names if preset_name not in SYSTEM_PRESETS]:
        raise UserError(
            f"there is no system {unknown[0]!r}; join any of {', '.join(SYSTEM_PRESETS)} with +, "
            'or give NAME="FLAGS"'
        )
    presets = [system_presets[preset_name] for preset_name in names]
    families = {preset.family for preset in presets} - {""} or {"selfkd_transformer"}
    nat_criterion = next((preset.nat_criterion for preset in presets if preset.nat_criterion), "")
    uses_distilled_data = any(preset.uses_distilled_data for preset in presets)
    num_extra_losses = sum(any(flag in preset.flags for flag in LOSS_FLAGS) for preset in presets)
    num_extra_losses -= {"recommended", "aio-kd"} <= set(names)  # AIO-KD supports R-Drop
    if (nat_criterion and len(names) - names.count("selfkd") > 1) or num_extra_losses > 1:
        raise UserError(f"the presets in {'+'.join(names)!r} cannot be combined")
    if (multilingual and uses_distilled_data) or (not multilingual and "language-aware" in names):
        raise UserError(f"{name} needs {'one pair of languages' if multilingual else '--pairs'}")

    task = "selfkd_multilingual_translation" if multilingual else "selfkd_translation"
    task, criterion = (NAT_TASK, nat_criterion) if nat_criterion else (task, "selfkd_cross_entropy")
    if parse_settings(shared_flags).arch and families != {"selfkd_transformer"}:
        raise UserError(f"an --arch for all systems would replace that of {name}; use --size")
    overrides = parse_settings([*shared_flags, *arguments])
    if (updates := updates if overrides.max_update is None else overrides.max_update) < 1:
        raise UserError(f"{name} needs a --max-update >= 1, got {updates}")
    flags = ["--task", task, "--arch", families.pop() + size.suffix, "--criterion", criterion]
    flags += [*get_preset_flags(size, updates), *shared_flags]
    # The multilingual task has both directions from start to end.
    preset_flags = " ".join(preset.flags for preset in presets).format(
        half=updates // 2, third=updates // 3
    )
    flags += (
        remove_flags(preset_flags.split(), "--both-directions")
        if multilingual
        else preset_flags.split()
    )
    flags += arguments
    if "selfkd" in names or _has_selfkd_flag(arguments):
        if nat_criterion and overrides.selfkd_alpha is None:  # NAT_TASK's default is off
            flags += ["--selfkd-alpha", "1"]
    elif not nat_criterion or _has_selfkd_flag(shared_flags):
        flags += ["--selfkd-alpha", "0"]
    uses_teacher = any(preset.uses_teacher for preset in presets) or overrides.kd_method is not None
    system = System(name, flags, uses_teacher, uses_distilled_data)
    if system.uses_bert and (multilingual or uses_distilled_data):
        raise UserError(f"{name}: --bert-kd needs one pair of languages, with its original targets")
    if not system.uses_bert and remove_flags(arguments, BERT_TEACHER_PREFIX) != arguments:
        raise UserError(f"{name} has a {BERT_TEACHER_PREFIX}* flag, which needs bert-kd")
    parse_teacher_options(flags)  # rejects an invalid one before any job starts
    return system
