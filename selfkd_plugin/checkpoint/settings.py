"""The settings in a checkpoint's config, flattened and classified by what they affect."""

import ast
import re
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

from .state import CheckpointState

Settings = dict[str, object]

# A legacy model's config is the whole command line, so its settings are selected by name.
_is_model_setting = re.compile(
    r"(encoder|decoder|share|adaptive|tie_adaptive|language_aware)_.+|activation_fn"
    r"|no_(token_positional_embeddings|scale_embedding|cross_attention|decoder_final_norm)"
    r"|layernorm_embedding|cross_self_attention|merge_src_tgt_embed|base_(sub)?layers"
    r"|normalize_residual|no_projection_bias"
    r"|nat_(predict_length|upsample_factor|decoder_input)"
    r"|weight_softmax|src_embedding_copy|early_exit"
).fullmatch
_is_regularization_setting = re.compile(r".*(dropout|layerdrop|freeze|quant_noise).*").fullmatch
is_construction_setting = re.compile(r".+_(path|to_keep|xformers_att_config)").fullmatch

# Config groups whose every setting affects training, except those that match the next pattern.
_TRAINING_GROUPS = "task", "criterion", "optimizer", "lr_scheduler", "optimization", "ema"
# Limits, validation, execution, and the paths that are compared by content.
_is_neutral_setting = re.compile(
    r"_name|data|(source|target)_lang|max_(update|epoch)|total_num_update|stop_.+|eval_.+"
    r"|report_accuracy|gpu_path|dataset_impl|tpu|use_old_adam|debug_param_names"
    r"|nat_(candidates|collapse_repeats)"
).fullmatch
_OTHER_TRAINING_SETTINGS = {
    "common": ("seed", "fp16", "amp"),
    "dataset": (
        *("max_tokens", "batch_size", "required_batch_size_multiple", "train_subset"),
        *("curriculum", "grouped_shuffling", "update_ordered_indices_seed"),
    ),
    "checkpoint": ("finetune_from_model",),
}


def get_config_group(state: CheckpointState, group: str) -> Settings:
    """Return one group of the config. A checkpoint with `args` has one namespace for all groups."""
    return _flatten_config(state.get("args") or (state.get("cfg") or {}).get(group) or {})


def get_model_settings(state: CheckpointState) -> Settings:
    """Return the settings that determine the function that the weights compute."""
    config = get_config_group(state, "model")
    settings = {
        name: value
        for name, value in config.items()
        if _is_model_setting(name)
        and value is not None
        and not (_is_regularization_setting(name) or is_construction_setting(name))
    }
    if settings.get("share_all_embeddings"):
        settings["share_decoder_input_output_embed"] = True
    for stack in "encoder", "decoder":
        if config.get(f"{stack}_layers_to_keep"):  # fairseq prunes the other layers on loading
            settings.pop(f"{stack}_layers", None)
    return settings


def get_training_settings(state: CheckpointState) -> Settings:
    """Return the settings that determine the updates."""
    settings: Settings = {}
    for group in _TRAINING_GROUPS:
        config = get_config_group(state, group)
        is_legacy_group = isinstance((state.get("cfg") or {}).get(group), Namespace)
        settings |= {
            name: value
            for name, value in config.items()
            if not _is_neutral_setting(name) and (name.startswith("selfkd_") or not is_legacy_group)
        }
        if group in ("criterion", "optimizer", "lr_scheduler"):
            settings[group] = config.get("_name") or config.get(group)
    for group, names in _OTHER_TRAINING_SETTINGS.items():
        config = get_config_group(state, group)
        settings |= {name: config.get(name) for name in names}
    model = get_config_group(state, "model")
    settings |= {name: value for name, value in model.items() if _is_regularization_setting(name)}
    settings["fan_in_init"] = bool(model.get("fan_in_init"))
    return _normalize_distillation(settings)


def set_model_setting(state: CheckpointState, name: str, value: object) -> None:
    """Set `name`, as `get_config_group` spells it, in a flat or a nested model config."""
    config = state.get("args") or state["cfg"]["model"]
    settings = vars(config) if isinstance(config, Namespace) else config
    group, _, nested_name = name.partition("_")
    if isinstance(settings.get(group), dict):
        settings[group][nested_name] = value
    else:
        settings[name] = value


def disable_pretrained_embeddings(model_config: object) -> None:
    """Edit a stored config, so that building its model reads no file: the weights replace them."""
    for stack in "encoder", "decoder":
        for name, value in (f"{stack}_embed_path", None), (f"{stack}_freeze_embed", False):
            if getattr(model_config, name, None):
                setattr(model_config, name, value)
        stack_config: Any = getattr(model_config, stack, None)
        if getattr(stack_config, "embed_path", None):
            stack_config.embed_path = None


def _normalize_distillation(settings: Settings) -> Settings:
    """Express a run without self-distillation in one way, whichever criterion it has."""
    alpha: object = 0.0
    if settings["criterion"] == "selfkd_cross_entropy":
        settings["criterion"] = "label_smoothed_cross_entropy"
        alpha = settings.get("selfkd_alpha")
    elif "nat_preset" in settings:  # --task hint_nat_translation, whose default is 0
        alpha = settings.get("selfkd_alpha") or 0.0
    other_settings = {
        name: value
        for name, value in settings.items()
        if name != "selfkd_alpha" and (alpha != 0 or not name.startswith("selfkd_"))
    }
    return {"selfkd_alpha": 1.0 if alpha is None else alpha, **other_settings}


def _flatten_config(config: Mapping[str, object] | Namespace, prefix: str = "") -> Settings:
    """Name a nested setting as its flag does: `encoder.embed_dim` becomes `encoder_embed_dim`."""
    flat: Settings = {}
    for name, value in (vars(config) if isinstance(config, Namespace) else config).items():
        if isinstance(value, Mapping):
            flat |= _flatten_config(value, f"{prefix}{name}_")
        else:
            flat[f"{prefix}{name}"] = _normalize_value(value)
    return flat


def _normalize_value(value: object) -> object:
    """argparse and Hydra store a sequence such as --adam-betas as a list or as its text."""
    if isinstance(value, str) and value.startswith(("(", "[")):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value)
    if isinstance(value, Enum):
        return value.value
    return list(value) if isinstance(value, tuple) else value
