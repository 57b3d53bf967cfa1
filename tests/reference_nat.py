"""The hint-based non-autoregressive model in float64, looping over sentences and positions."""

import math

import torch

from reference import (
    ReferenceTransformer,
    label_smoothed_loss,
    make_sinusoidal_positions,
    to_float64,
)


def soft_copy(embeddings, length):
    rows = []
    for j in range(length):
        distances = [j * len(embeddings) / length - i for i in range(len(embeddings))]
        rows.append(
            (-(torch.tensor(distances, dtype=torch.float64) ** 2) / 0.3).softmax(0) @ embeddings
        )
    return torch.stack(rows)


def run_student_layers(student, source, length, revealed=None):
    x = soft_copy(student.embed_tokens("encoder", source), length)
    if revealed:
        x = torch.stack(
            [
                student.embed_tokens("decoder", revealed[j]) if j in revealed else row
                for j, row in enumerate(x)
            ]
        )
    attention_mask = ~torch.eye(length, dtype=torch.bool) if length > 1 else torch.tensor(True)
    encoder = student.run_stack("encoder", source)
    return student.run_layers(
        "decoder", x + make_sinusoidal_positions(*x.shape), attention_mask, encoder[max(encoder)]
    )


def run_teacher_layers(teacher, source, target):
    encoder = teacher.run_stack("encoder", source)
    return teacher.run_stack("decoder", target.roll(1), encoder[max(encoder)])


def compute_logits(model, layers):
    return layers[max(layers)] @ model.weights["decoder.output_projection.weight"].T


def compute_teacher_score(teacher, source, target, use_gnmt_penalty=True):
    log_p = -label_smoothed_loss(
        compute_logits(teacher, run_teacher_layers(teacher, source, target)), target, 0
    )
    return log_p.item() / (((5 + len(target)) / 6) ** 0.6 if use_gnmt_penalty else len(target))


def compute_pair_penalty(student_states, teacher_states, s, t, thresholds):
    d_st, d_tr = (
        torch.cosine_similarity(x[s], x[t], dim=0) for x in (student_states, teacher_states)
    )
    return -torch.log(1 - d_st) if d_st >= thresholds[0] and d_tr <= thresholds[1] else 0


def compute_gradients(
    student_weights,
    teacher_weights,
    pairs,
    weights,
    heads,
    thresholds=(0.1, 0.9),
    revealed_positions=None,
):
    """Return the gradients, and each term summed over tokens. `weights` is by term.

    `revealed_positions` has, for each pair, the target positions that glancing reveals.
    """
    student = ReferenceTransformer(to_float64(student_weights), heads)
    teacher = ReferenceTransformer(
        {name: w.cpu().double() for name, w in teacher_weights.items()}, heads
    )
    totals = dict.fromkeys(["loss", *weights], 0.0)
    for (source, target), revealed in zip(
        pairs, revealed_positions or [[]] * len(pairs), strict=True
    ):
        student_states = run_student_layers(
            student, source, len(target), {j: target[j] for j in revealed}
        )
        teacher_states = run_teacher_layers(teacher, source, target)
        loss_positions = [j for j in range(len(target)) if j not in revealed]
        length, depth = len(loss_positions), len(student_states)
        hidden = alignment = regression = torch.tensor(0.0, dtype=torch.float64)
        for k in student_states:
            for s in loss_positions:
                regression = (
                    regression + (student_states[k][s] - teacher_states[k][s]).square().mean()
                )
                hidden = hidden + sum(
                    compute_pair_penalty(student_states[k], teacher_states[k], s, t, thresholds)
                    for t in loss_positions
                    if s < t
                )
                name = f"decoder.layers.{k - 1}.encoder_attn"
                for a, b in zip(
                    teacher.attention_weights[name], student.attention_weights[name], strict=True
                ):
                    alignment = alignment + (a[s] * (a[s] / b[s]).log()).sum()
        # Each is the paper's mean for the sentence, times its tokens.
        terms = {
            "loss": label_smoothed_loss(
                compute_logits(student, student_states)[loss_positions], target[loss_positions], 0.1
            ),
            "hint_hidden": length * hidden * 2 / (math.perm(length, 2) * depth or 1),
            "hint_alignment": length * alignment / (length * depth * heads),
            "hint_regression": regression / depth,
        }
        sum(terms[name] * weights.get(name, 1) for name in totals).backward()
        totals = {name: total + terms[name].item() for name, total in totals.items()}
    return {name: w.grad for name, w in student.weights.items() if w.grad is not None}, totals
