"""The flags of precision and self-distillation."""

import re
from dataclasses import dataclass, fields
from typing import Any, Optional

from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from omegaconf import II

from ..errors import UserError, format_flag_name
from ..flags import ConfigGroup, check_non_negative, make_flag_field
from ..losses.self_distillation import SelfKDSettings

Precision: Any = ChoiceEnum(["auto", "fp32", "bf16"])
TeacherLayer: Any = ChoiceEnum(["next", "last"])
Reduction: Any = ChoiceEnum(["mean", "sum"])


@dataclass
class PrecisionConfig(FairseqDataclass):
    precision: Precision = make_flag_field(
        "compute dtype, with fp32 weights; auto is bf16 where the hardware supports it, "
        "unless --fp16 or --amp is set",
        "auto",
    )
    fp16: bool = II("common.fp16")
    amp: bool = II("common.amp")
    bf16: bool = II("common.bf16")


@dataclass
class SelfDistillationConfig(PrecisionConfig):
    """None means that the flag is unset. fairseq parses `Optional[T]`, but not `T | None`."""

    selfkd_alpha: Optional[float] = make_flag_field(
        "weight of distillation; 0 disables it (default: 1)"
    )
    selfkd_beta: Optional[float] = make_flag_field(
        "weight of the rank term relative to the Pearson term (default: 1)"
    )
    selfkd_warmup_updates: Optional[int] = make_flag_field(
        "updates before distillation begins (default: twice --warmup-updates)"
    )
    selfkd_teacher: Optional[TeacherLayer] = make_flag_field(
        "each layer learns from the next layer, or from the last (default: next)"
    )
    selfkd_encoder_layers: Optional[str] = make_flag_field(
        "student encoder layers, 1-based: all, none, or a list such as 1,3-5 (default: all)"
    )
    selfkd_decoder_layers: Optional[str] = make_flag_field(
        "student decoder layers, in the same format (default: all)"
    )
    selfkd_no_gradient_adaptation: bool = make_flag_field(
        "add the distillation gradient unweighted, even where it opposes the translation gradient",
        False,
    )
    selfkd_rank_reduction: Optional[Reduction] = make_flag_field(
        "reduction of the rank term over features (default: mean)"
    )


def get_explicit_selfkd_flags(cfg: ConfigGroup) -> list[str]:
    """Return the --selfkd-* flags that the user set."""
    names = [
        field.name for field in fields(SelfDistillationConfig) if field.name.startswith("selfkd_")
    ]
    values = {name: getattr(cfg, name) for name in names}
    return [
        format_flag_name(name)
        for name, value in values.items()
        if value is not None and value is not False
    ]


def build_self_kd_settings(
    cfg: ConfigGroup, encoder_depth: int, decoder_depth: int
) -> SelfKDSettings:
    check_non_negative(cfg, "selfkd_alpha", "selfkd_beta", "selfkd_warmup_updates")
    values = {
        "alpha": cfg.selfkd_alpha,
        "beta": cfg.selfkd_beta,
        "teacher": cfg.selfkd_teacher and str(cfg.selfkd_teacher),
        "rank_reduction": cfg.selfkd_rank_reduction and str(cfg.selfkd_rank_reduction),
        "adaptation": not cfg.selfkd_no_gradient_adaptation,
        "encoder_layers": _parse_student_layers(
            cfg.selfkd_encoder_layers, "encoder", encoder_depth
        ),
        "decoder_layers": _parse_student_layers(
            cfg.selfkd_decoder_layers, "decoder", decoder_depth
        ),
    }
    settings = SelfKDSettings(
        **{name: value for name, value in values.items() if value is not None}
    )
    if settings.alpha > 0 and not settings.encoder_layers and not settings.decoder_layers:
        raise UserError(
            "no layer has a layer above it to learn from: choose other layers or a deeper model, "
            "or pass --selfkd-alpha 0"
        )
    return settings


def _parse_student_layers(layer_spec: str | None, stack: str, depth: int) -> tuple[int, ...]:
    """Parse a list of 1-based layers. The top layer has no teacher, so it is always excluded."""
    if layer_spec in (None, "all", "none"):
        return () if layer_spec == "none" else tuple(range(1, depth))
    layer_numbers: set[int] = set()
    for part in str(layer_spec).split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part.strip())
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= first <= last <= depth:
            raise UserError(
                f"--selfkd-{stack}-layers {layer_spec!r}: expected all, none, "
                f"or layers from 1 to {depth} in a list such as 1,3-5"
            )
        layer_numbers.update(range(first, last + 1))
    return tuple(sorted(layer_numbers - {depth}))
