"""How a non-autoregressive student's layers correspond to its teacher's, and start from them."""

from fairseq.models import BaseFairseqModel

from ..errors import UserError
from .teacher import Teacher, check_teacher_config


def match_layers(student_depth: int, teacher_depth: int) -> dict[int, int]:
    """Return the teacher's layer for each of the student's (1-based), evenly spaced to the top."""
    numbers = range(1, student_depth + 1)
    return {number: number * teacher_depth // student_depth for number in numbers}


def check_decoder_depth(teacher: Teacher, student: BaseFairseqModel) -> None:
    if (depth := student.decoder.num_layers) > teacher.decoder.num_layers:
        raise UserError(
            f"the teacher has --decoder-layers {teacher.decoder.num_layers} and the student "
            f"{depth}; a student that learns from its decoder cannot be deeper"
        )


def copy_encoder_and_embeddings(teacher: Teacher, student: BaseFairseqModel) -> None:
    sizes = "layers", "embed_dim", "ffn_embed_dim", "attention_heads", "normalize_before"
    flags = "encoder_learned_pos", "layernorm_embedding", "decoder_embed_dim"
    sharing_flags = ["share_all_embeddings"] * student.cfg.share_all_embeddings
    check_teacher_config(teacher, student, ["normalize_residual", "no_projection_bias"])
    check_teacher_config(
        teacher, student, [*(f"encoder_{size}" for size in sizes), *flags, *sharing_flags]
    )
    for name in "encoder", "decoder.output_projection":  # the latter is tied to the embeddings
        student.get_submodule(name).load_state_dict(teacher.get_submodule(name).state_dict())


def copy_decoder_layers(teacher: Teacher, student: BaseFairseqModel) -> None:
    """Copy each matched layer. A block that the teacher lacks keeps its initial weights."""
    sizes = "embed_dim", "ffn_embed_dim", "attention_heads", "normalize_before"
    flags = "normalize_residual", "no_projection_bias", "encoder_embed_dim"
    check_teacher_config(teacher, student, [*flags, *(f"decoder_{size}" for size in sizes)])
    matches = match_layers(student.decoder.num_layers, teacher.decoder.num_layers)
    for number, teacher_number in matches.items():
        weights = teacher.decoder.layers[teacher_number - 1].state_dict()
        layer = student.decoder.layers[number - 1]
        if not weights.keys() <= layer.state_dict().keys():
            raise UserError(
                "--nat-init-decoder-from-teacher needs a teacher with self-attention in its "
                f"decoder, not a {type(teacher).__name__}"
            )
        layer.load_state_dict(weights, strict=False)
