"""The teacher-based losses in float64, a token at a time. Nothing here uses the plugin's code."""

from dataclasses import replace

import torch

from reference import (
    EOS,
    ReferenceTransformer,
    label_smoothed_loss,
    make_sinusoidal_positions,
    to_float64,
)


def compute_kl_divergence(logits, teacher_logits):
    """KL(q, p) of each token."""
    p, q = logits.softmax(1), teacher_logits.softmax(1)
    return (q * (q / p).log()).sum(1)


def hierarchical_ranking_loss(logits, teacher_logits):
    total = 0
    for p, q in zip(logits.softmax(1), teacher_logits.softmax(1), strict=True):
        teacher_top_k, student_top_k = (x.argsort(descending=True)[:5] for x in (q, p))
        for u in teacher_top_k:
            total += (p[u] - p[teacher_top_k[0]]).relu()
            total += sum((p[v] - p[u]).relu() for v in student_top_k if q[u] > q[v])
    return total


def make_objective(name, student_weights, teacher_weights, pairs, heads, stage=1):
    """Return the method's loss in the form that `reference.compute_gradients` takes.

    `teacher_weights` is a list with the weights of each member of the ensemble.
    """
    student, *teachers = (
        ReferenceTransformer(to_float64(w), heads) for w in (student_weights, *teacher_weights)
    )

    @torch.no_grad()
    def compute_logits(model, source, tokens):
        return model.compute_logits(
            model.compute_memory(model.run_stack("encoder", source)), tokens
        )[0]

    def compute_teacher_logits(source, tokens):
        logits = torch.stack([compute_logits(teacher, source, tokens) for teacher in teachers])
        return logits.softmax(2).mean(0).log() + logits.exp().sum(2, keepdim=True).log().mean(0)

    def compute_nll(logits, target):
        return -logits.log_softmax(1)[range(len(target)), target]

    sorted_nll = sorted(
        torch.cat([compute_nll(compute_logits(student, *pair), pair[1]) for pair in pairs])
    )
    threshold = sorted_nll[-(len(sorted_nll) // 2)]

    def compute_loss(model, index, memory, logits):
        source, target = pairs[index]
        teacher_logits, cross_entropy = (
            compute_teacher_logits(source, target),
            label_smoothed_loss(logits, target, 0.1),
        )
        if name == "word":
            return 0.5 * cross_entropy + 0.5 * compute_kl_divergence(logits, teacher_logits).sum()
        if name == "selective":
            return (
                cross_entropy
                + compute_kl_divergence(logits, teacher_logits)[
                    compute_nll(logits, target) >= threshold
                ].sum()
            )
        if name == "annealing":
            return ((logits - stage / 10 * teacher_logits) ** 2).mean(1).sum()
        passes = []
        for _ in range(3):
            passes.append(
                compute_kl_divergence(logits, teacher_logits).sum()
                + hierarchical_ranking_loss(logits, teacher_logits)
            )
            tokens = logits.argmax(1)
            logits, teacher_logits = (
                model.compute_logits(memory, tokens)[0],
                compute_teacher_logits(source, tokens),
            )
        return 0.5 * cross_entropy + 0.5 * sum(passes) / 3

    return compute_loss


def compute_model_logits(model, source, target, depths=None):
    """The logits of `model`, or of its first `depths` encoder and decoder layers."""
    if depths:
        encoder_layers, decoder_layers = (range(1, depth + 1) for depth in depths)
        model = replace(model, encoder_layers=encoder_layers, decoder_layers=decoder_layers)
    return model.compute_logits(model.compute_memory(model.run_stack("encoder", source)), target)[0]


@torch.no_grad()
def compute_batch_loss(model, pairs, depths=None):
    return sum(
        float(label_smoothed_loss(compute_model_logits(model, *pair, depths), pair[1], 0.1))
        for pair in pairs
    )


def make_aio_kd_objective(
    initial_model, pairs, student_depths, detach_ratio, mutual_weight=0.5, second_sources=None
):
    """With `second_sources`, R-Drop of weight 3 is added, whose second pass reads them."""
    teacher_loss = compute_batch_loss(initial_model, pairs)
    student_losses = [compute_batch_loss(initial_model, pairs, depths) for depths in student_depths]

    def compute_loss(model, index, memory, logits):
        source, target = pairs[index]
        students = [compute_model_logits(model, source, target, d) for d in student_depths]
        loss = sum(label_smoothed_loss(x, target, 0.1) for x in (logits, *students))
        for student, student_loss in zip(students, student_losses, strict=True):
            teacher = logits.detach() if student_loss / teacher_loss >= detach_ratio else logits
            loss = loss + 5.5 * compute_kl_divergence(student, teacher).sum() / len(students)
        better, worse = students if student_losses[0] <= student_losses[1] else students[::-1]
        loss = loss + mutual_weight * compute_kl_divergence(worse, better).sum()
        if second_sources:
            second = compute_model_logits(model, second_sources[index], target)
            divergences = compute_kl_divergence(logits, second) + compute_kl_divergence(
                second, logits
            )
            loss = loss + label_smoothed_loss(second, target, 0.1) + 3 / 2 * divergences.sum()
        return loss

    return compute_loss


def compute_seer_logits(model, memory, target):
    """Each position runs the layers on its own past and on its own future, and on nothing else."""
    inputs = model.embed_tokens("decoder", torch.cat([torch.tensor([EOS]), target[:-1]]))
    inputs = inputs + make_sinusoidal_positions(*inputs.shape)
    depth = sum(name.startswith("seer") and name.endswith("fc1.weight") for name in model.weights)
    *lower_layers, top = (f"seer_decoder.layers.{index}" for index in range(depth))

    def compute_last_state(x):
        mask = torch.ones(len(x), len(x), dtype=torch.bool).tril()
        for name in lower_layers:
            x = model.run_layer(name, x, mask, memory)
        return model.apply_residual_block(
            f"{top}.self_attn_layer_norm",
            x,
            lambda y: model.apply_attention(f"{top}.self_attn", y, y, mask),
        )[-1]

    states = []
    for t in range(len(target)):
        past, future = compute_last_state(inputs[: t + 1]), inputs[t + 2 :].flip(0)
        future = compute_last_state(future) if len(future) else torch.zeros_like(past)
        states.append(torch.cat([past, future]))
    x = model.apply_residual_block(
        f"{top}.encoder_attn_layer_norm",
        model.apply_linear("seer_decoder.fusion", torch.stack(states)),
        lambda y: model.apply_attention(f"{top}.encoder_attn", y, memory, torch.tensor(True)),
    )
    x = model.apply_residual_block(
        f"{top}.final_layer_norm",
        x,
        lambda y: model.apply_linear(f"{top}.fc2", model.apply_linear(f"{top}.fc1", y).relu()),
    )
    if model.pre_norm or model.normalize_residual:
        x = model.apply_norm("seer_decoder.layer_norm", x)
    return x @ model.weights["decoder.output_projection.weight"].T


def make_seer_forcing_objective(pairs, alpha):
    def compute_loss(model, index, memory, logits):
        target = pairs[index][1]
        seer_logits = compute_seer_logits(model, memory, target)
        return (
            alpha * label_smoothed_loss(logits, target, 0.1)
            + label_smoothed_loss(seer_logits, target, 0.1)
            - (1 - alpha) * (seer_logits.detach().softmax(1) * logits.log_softmax(1)).sum()
        )

    return compute_loss


def make_bert_kd_objective(pairs, top_logits, weight, temperature):
    """`top_logits` has each sentence's token ids and logits, both (length, k)."""

    def compute_loss(model, index, memory, logits):
        loss = (1 - weight) * label_smoothed_loss(logits, pairs[index][1], 0.1)
        for log_p, token_ids, z in zip(logits.log_softmax(1), *top_logits[index], strict=True):
            loss = loss - weight * (z.double() / temperature).softmax(0) @ log_p[token_ids]
        return loss

    return compute_loss
