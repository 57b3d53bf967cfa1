"""The fairseq-train flags of a fine-tuning run: the checkpoint's model, and a schedule."""

import math
import shlex
from argparse import SUPPRESS, ArgumentError, ArgumentParser
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fairseq.models.transformer import TransformerModel
from fairseq.tasks.translation import TranslationTask

from ...checkpoint.files import get_plugin_state
from ...checkpoint.settings import Settings, get_config_group, is_construction_setting
from ...checkpoint.state import CheckpointState
from ...errors import UserError, format_flag_name
from ...inference.compatibility import is_nat_checkpoint
from ...models.loading import get_architecture, get_checkpoint_config, get_model_class
from ...models.transformer import MULTILINGUAL_TASK, get_upstream_only_flags

PATIENCE = 3  # as --patience: consecutive validations without a lower loss
MAX_EPOCHS = 30
BASE_LEARNING_RATE, BASE_EMBED_DIM, MAX_LEARNING_RATE = 1e-4, 512, 1e-3
MUON_LEARNING_RATE_FACTOR = 2.5

_TASK_SETTINGS = (
    *("left_pad_source", "left_pad_target", "max_source_positions", "max_target_positions"),
)
# They would change the run's inputs, its log, or the checkpoints that it selects from.
_RESERVED_FLAGS = {
    *("-s", "--source-lang", "-t", "--target-lang", "--directions", "--user-dir"),
    *("--finetune-from-model", "--restore-file", "--continue-once", "--reset-optimizer"),
    *("--reset-dataloader", "--reset-meters", "--reset-lr-scheduler", "--save-dir", "--no-save"),
    *("--no-last-checkpoints", "--checkpoint-suffix", "--disable-validation"),
    *("--log-format", "--log-interval"),
}


@dataclass(frozen=True)
class Schedule:
    optimizer: str
    weight_decay: float
    learning_rate: float
    max_tokens: int
    validation_interval: int  # in updates
    max_update: int

    def build_flags(self) -> list[str]:
        return f"""
            --optimizer {self.optimizer} --adam-betas (0.9,0.98) --lr {self.learning_rate:.3g}
            --weight-decay {self.weight_decay}
            --store-ema --ema-decay {1 - 1 / (2 * self.validation_interval):.4g}
            --lr-scheduler inverse_sqrt --warmup-updates {2 * min(self.validation_interval, 250)}
            --max-tokens {self.max_tokens} --max-tokens-valid 4096 --num-workers 0
            --distributed-world-size 1 --patience {PATIENCE}
            --save-interval-updates {self.validation_interval} --keep-interval-updates 1
            --no-epoch-checkpoints --save-interval 1000000 --validate-interval 1000000
            --skip-invalid-size-inputs-valid-test
        """.split()


def choose_schedule(state: CheckpointState, token_count: int) -> Schedule:
    """Return the schedule for the model in `state` and `token_count` training target tokens.

    A Muon model continues with Muon, and any other with Adam, at about a fifth of the usual peak
    learning rate for its width. Where the limits of the batch size allow it, an epoch has about 50
    updates and one validation.
    """
    embed_dim = get_config_group(state, "model").get("decoder_embed_dim")
    learning_rate = (
        BASE_LEARNING_RATE * (BASE_EMBED_DIM / int(str(embed_dim or BASE_EMBED_DIM))) ** 1.5
    )
    max_tokens = min(max(token_count // 50, 512), 4096)
    updates_per_epoch = math.ceil(token_count / max_tokens)
    optimizer = get_config_group(state, "optimizer")
    is_muon = optimizer.get("_name") == "muon"
    return Schedule(
        optimizer="muon" if is_muon else "adam",
        weight_decay=float(str(optimizer.get("weight_decay") or 0)),
        learning_rate=min(learning_rate, MAX_LEARNING_RATE)
        * (MUON_LEARNING_RATE_FACTOR if is_muon else 1),
        max_tokens=max_tokens,
        validation_interval=min(max(updates_per_epoch, 10), 1000),
        max_update=MAX_EPOCHS * max(updates_per_epoch, 10),
    )


def build_model_flags(state: CheckpointState, path: str) -> list[str]:
    """Return the flags that select the architecture, task and criterion of the checkpoint."""
    model_class, architecture = get_model_class(path, state), get_architecture(state)
    model_settings = get_config_group(state, "model")
    if model_class is TransformerModel and not get_upstream_only_flags(
        get_checkpoint_config(state, "model")
    ):
        architecture = "selfkd_transformer"
    # fairseq parses this flag as a string, so it must be left to its default.
    if model_settings.get("decoder_output_dim") == model_settings.get("decoder_embed_dim"):
        model_settings.pop("decoder_output_dim", None)
    model_parser, task_parser = ArgumentParser(argument_default=SUPPRESS), ArgumentParser()
    model_class.add_args(model_parser)
    TranslationTask.add_args(task_parser)
    all_settings = get_config_group(state, "task") | {
        name: value for name, value in model_settings.items() if name.startswith("max_") and value
    }
    return [
        *("--arch", architecture),
        *_build_objective_flags(state, path),
        *_format_settings(model_parser, model_settings),
        *_format_settings(task_parser, {name: all_settings.get(name) for name in _TASK_SETTINGS}),
    ]


def _build_objective_flags(state: CheckpointState, path: str) -> list[str]:
    """Select the checkpoint's translation loss, without the terms that need a teacher."""
    task, criterion = (get_config_group(state, group) for group in ("task", "criterion"))
    flags = ["--label-smoothing", str(criterion.get("label_smoothing", 0.1))]
    if is_nat_checkpoint(path, state):
        flags += ["--task", "hint_nat_translation", "--criterion", str(criterion["_name"])]
        flags += ["--hint-hidden-weight", "0", "--hint-alignment-weight", "0"]
        uses_glancing = task.get("nat_glancing") or task.get("nat_preset") == "tuned"
        return flags + ["--nat-glancing"] * bool(uses_glancing)
    is_multilingual = "directions" in get_plugin_state(state)
    flags += ["--task", MULTILINGUAL_TASK if is_multilingual else "selfkd_translation"]
    if not issubclass(get_model_class(path, state), TransformerModel):
        return [*flags, "--criterion", "label_smoothed_cross_entropy"]
    return [*flags, "--criterion", "selfkd_cross_entropy", "--selfkd-alpha", "0"]


def _format_settings(parser: ArgumentParser, settings: Settings) -> Iterator[str]:
    """Yield the flags with which `parser` gives `settings`."""
    for action in parser._actions:
        value = settings.get(action.dest)
        if value is None or not action.option_strings or is_construction_setting(action.dest):
            continue
        if action.nargs != 0:
            yield f"{action.option_strings[0]}={value}"
        elif value == action.const:
            yield action.option_strings[0]


def parse_user_flags(flags: str | Sequence[str]) -> tuple[list[str], int | None]:
    """Return the arguments of --flags except --max-update, and the limit on updates.

    The limit is None if --flags sets no length, and 0, which is no limit, under --max-epoch alone.
    """
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--max-update", "--mu", type=int)
    parser.add_argument("--max-epoch", "--me", type=int)
    try:
        arguments = shlex.split(flags) if isinstance(flags, str) else list(flags)
        known, others = parser.parse_known_args(arguments)
    except (ValueError, ArgumentError) as error:
        raise UserError(f"cannot parse --flags {flags!r}: {error}") from error
    for name in (argument.partition("=")[0] for argument in others):
        if name in _RESERVED_FLAGS:
            raise UserError(f"--flags cannot contain {name}, which selfkd finetune controls")
    for name, value in vars(known).items():
        if value is not None and value < 1:
            raise UserError(f"--flags: {format_flag_name(name)} must be >= 1, got {value}")
    if known.max_epoch is None:
        return others, known.max_update
    # fairseq validates and saves the final epoch only if the intervals divide its number.
    names = "--max-epoch", "--save-interval", "--validate-interval"
    return [*(f"{name}={known.max_epoch}" for name in names), *others], known.max_update or 0
