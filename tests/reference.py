"""The equations in float64, unoptimised: one sentence and one token at a time, no padding.

Nothing here uses the plugin's code. Gradients come from autograd.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

EOS = 2


def compute_pearson(student, teacher):
    s, t = student - student.mean(), teacher - teacher.mean()
    return s @ t / (s.norm() * t.norm() + 1e-6)


def rank_order_loss(student, teacher, reduction="mean"):
    u = student[teacher.argsort()]
    total = (u[:-1] - u[1:]).relu().sum()
    return total / (len(u) - 1) if reduction == "mean" else total


def label_smoothed_loss(logits, target, smoothing):
    """The target token has 1 - smoothing, and the other tokens share `smoothing` equally."""
    smoothed_target = torch.full_like(logits, smoothing / (logits.size(1) - 1))
    smoothed_target[range(len(target)), target] = 1 - smoothing
    return -(smoothed_target * logits.log_softmax(1)).sum()


def make_sinusoidal_positions(length, dim):
    rates = 10000 ** -(torch.arange(dim // 2, dtype=torch.float64) / (dim // 2 - 1))
    angles = (torch.arange(length) + 2)[:, None] * rates  # fairseq's positions start at 2
    return torch.cat([angles.sin(), angles.cos()], 1)


@dataclass
class ReferenceSettings:
    alpha: float = 1.0
    beta: float = 1.0
    teacher: str = "next"
    adaptation: bool = True
    reduction: str = "mean"
    encoder_layers: tuple = None
    decoder_layers: tuple = None
    # Two injectable faults, which the tests must distinguish from the method.
    detach: bool = True
    distil_padding: bool = False


@dataclass
class ReferenceTransformer:
    weights: dict
    heads: int
    pre_norm: bool = False
    normalize_residual: bool = False  # y = LN(x), then y + F(y); each stack ends in a LayerNorm
    smoothing: float = 0.1
    encoder_layers: tuple = None  # the 1-based layer numbers that LayerDrop kept
    decoder_layers: tuple = None
    language: int = None  # the sentence's target language, in a language-aware model
    attention_weights: dict = field(default_factory=dict)  # each attention's last weights, by head

    def apply_linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def apply_norm(self, name, x):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        if weight.dim() == 2:
            weight, bias = weight[self.language], bias[self.language]
        return F.layer_norm(x, x.shape[-1:], weight, bias)

    def apply_attention(self, name, x, memory, attention_mask, values=None):
        q = self.apply_linear(f"{name}.q_proj", x).chunk(self.heads, 1)
        k = self.apply_linear(f"{name}.k_proj", memory).chunk(self.heads, 1)
        v = self.apply_linear(f"{name}.v_proj", memory if values is None else values).chunk(
            self.heads, 1
        )
        heads, self.attention_weights[name] = [], []
        for query, key, value in zip(q, k, v, strict=True):
            scores = query @ key.T / math.sqrt(query.size(1))
            self.attention_weights[name].append(
                scores.masked_fill(~attention_mask, -math.inf).softmax(1)
            )
            heads.append(self.attention_weights[name][-1] @ value)
        return self.apply_linear(f"{name}.out_proj", torch.cat(heads, 1))

    def apply_head_linear(self, name, *inputs):
        """Each head reads its own part of every input. Returns (1, heads * outputs)."""
        parts = zip(*(x.chunk(self.heads, 1) for x in inputs), strict=True)
        matrices = self.weights[f"{name}.weight"]
        products = [torch.cat(part, 1) @ w for part, w in zip(parts, matrices, strict=True)]
        return torch.cat(products, 1) + self.weights[f"{name}.bias"]

    def apply_mhplstm(self, name, x):
        inputs, cell, outputs = (
            self.apply_linear(f"{name}.in_proj", x),
            self.weights[f"{name}.first_cell"],
            [],
        )
        for t, i in enumerate(inputs.split(1)):
            s = self.apply_norm(f"{name}.sum_norm", inputs[:t].sum(0, keepdim=True))
            gates = self.apply_norm(
                f"{name}.gates_norm", self.apply_head_linear(f"{name}.gates", i, s)
            ).sigmoid()
            halves = gates.chunk(2 * self.heads, 1)
            g, f = torch.cat(halves[0::2], 1), torch.cat(halves[1::2], 1)
            hidden = self.apply_norm(
                f"{name}.hidden_norm", self.apply_head_linear(f"{name}.fc1", i, s)
            ).relu()
            cell = f * cell + g * self.apply_head_linear(f"{name}.fc2", hidden)
            gate = self.apply_norm(
                f"{name}.output_norm", self.apply_head_linear(f"{name}.output_gate", i, cell)
            )
            outputs.append(gate.sigmoid() * cell)
        return self.apply_linear(f"{name}.out_proj", torch.cat(outputs))

    def apply_residual_block(self, norm_name, x, function):
        if self.normalize_residual:
            y = self.apply_norm(norm_name, x)
            return y + function(y)
        if self.pre_norm:
            return x + function(self.apply_norm(norm_name, x))
        return self.apply_norm(norm_name, x + function(x))

    def run_layer(self, name, x, attention_mask, memory):
        def apply_self_attention(x):
            if f"{name}.self_attn.first_cell" in self.weights:
                return self.apply_mhplstm(f"{name}.self_attn", x)
            return self.apply_attention(f"{name}.self_attn", x, x, attention_mask)

        def apply_positional_attention(x):
            table = make_sinusoidal_positions(*x.shape)
            return self.apply_attention(f"{name}.position_attn", table, table, attention_mask, x)

        def apply_cross_attention(x):
            return self.apply_attention(f"{name}.encoder_attn", x, memory, torch.tensor(True))

        def apply_ffn(x):
            return self.apply_linear(f"{name}.fc2", self.apply_linear(f"{name}.fc1", x).relu())

        x = self.apply_residual_block(f"{name}.self_attn_layer_norm", x, apply_self_attention)
        if f"{name}.position_attn.q_proj.weight" in self.weights:
            x = self.apply_residual_block(
                f"{name}.position_attn_layer_norm", x, apply_positional_attention
            )
        if memory is not None:
            x = self.apply_residual_block(
                f"{name}.encoder_attn_layer_norm", x, apply_cross_attention
            )
        return self.apply_residual_block(f"{name}.final_layer_norm", x, apply_ffn)

    def embed_tokens(self, name, tokens):
        table = self.weights[f"{name}.embed_tokens.weight"]
        return table[tokens] * math.sqrt(table.size(1))

    def run_stack(self, name, tokens, memory=None, padding=0):
        """Return each layer's output by number; the top one is after the final LayerNorm."""
        x, length = self.embed_tokens(name, tokens), len(tokens)
        if f"{name}.layers.0.self_attn.first_cell" not in self.weights:
            x = x + make_sinusoidal_positions(*x.shape)
        x = F.pad(x, (0, 0, 0, padding))
        attention_mask = (torch.arange(len(x)) < length).expand(len(x), -1)
        if name == "decoder":
            attention_mask = attention_mask.tril()
        return self.run_layers(name, x, attention_mask, memory)

    def compute_memory(self, encoder):
        top, matrices = encoder[max(encoder)], self.weights.get("encoder.transform.weight")
        return top if matrices is None else top @ matrices[self.language]

    def compute_logits(self, memory, tokens, padding=0):
        """Return the teacher-forced logits of `tokens`, and the layers' outputs."""
        decoder = self.run_stack(
            "decoder", torch.cat([torch.tensor([EOS]), tokens[:-1]]), memory, padding
        )
        classifier = self.weights["decoder.output_projection.weight"]
        return decoder[max(decoder)][: len(tokens)] @ classifier.T, decoder

    def run_layers(self, name, x, attention_mask, memory):
        depth = sum(
            k.startswith(name)
            and k.endswith("encoder_attn.q_proj.weight" if name == "decoder" else "fc1.bias")
            for k in self.weights
        )
        outputs = {}
        for number in getattr(self, f"{name}_layers") or range(1, depth + 1):
            x = outputs[number] = self.run_layer(
                f"{name}.layers.{number - 1}", x, attention_mask, memory
            )
        if self.pre_norm or self.normalize_residual:
            outputs[number] = self.apply_norm(f"{name}.layer_norm", x)
        return outputs


def pair_layers(outputs, layer_numbers, teacher):
    top = max(outputs)
    chain = [k for k in sorted(outputs) if k == top or layer_numbers is None or k in layer_numbers]
    return [
        (outputs[k], outputs[top if teacher == "last" else chain[i + 1]])
        for i, k in enumerate(chain[:-1])
    ]


def register_distillation_hook(student, teacher, settings, totals):
    """Add the adapted gradient of alpha * kd to the gradient of `student`."""
    s = student.detach().requires_grad_()
    t = teacher.detach().requires_grad_()
    rho = sum(compute_pearson(a, b) for a, b in zip(s, t, strict=True))
    rank = sum(rank_order_loss(a, b, settings.reduction) for a, b in zip(s, t, strict=True))
    g_kd, g_teacher = torch.autograd.grad(settings.alpha * (-rho + settings.beta * rank), [s, t])
    totals["pairs"] += len(s)
    totals["pearson"] += rho.item()
    totals["rank"] += rank.item()

    def adapt_gradient(g):
        rows = []
        for mt_grad, kd_grad in zip(g, g_kd, strict=True):
            weight = 1.0
            if settings.adaptation:
                weight = max(0.0, float(mt_grad @ kd_grad / (mt_grad.norm() * kd_grad.norm())))
            totals["weight"] += weight
            totals["applied"] += float((weight * kd_grad).norm())
            totals["main"] += float(mt_grad.norm())
            rows.append(mt_grad + weight * kd_grad)
        return torch.stack(rows)

    student.register_hook(adapt_gradient)
    if not settings.detach:
        teacher.register_hook(lambda g: g + g_teacher)


def to_float64(state_dict):
    leaves = {w.data_ptr(): w.detach().cpu().double().requires_grad_() for w in state_dict.values()}
    return {name: leaves[w.data_ptr()] for name, w in state_dict.items()}


def compute_gradients(state_dict, pairs, settings, first_tag=0, objective=None, **model_config):
    """Return the summed gradient of every weight over (source, target) pairs, and the sums logged.

    Names that share one tensor in `state_dict` share one gradient. `objective` replaces the
    translation loss: a function of the model, the sentence's index, memory and logits.
    """
    weights = to_float64(state_dict)
    model = ReferenceTransformer(weights, **model_config)
    totals = dict.fromkeys(["loss", "pairs", "pearson", "rank", "weight", "applied", "main"], 0.0)
    max_target_length = max(len(target) for _, target in pairs)
    for number, (source, target) in enumerate(pairs):
        model.language = int(source[0]) - first_tag
        encoder = model.run_stack("encoder", source)
        memory, padding = (
            model.compute_memory(encoder),
            (max_target_length - len(target)) * settings.distil_padding,
        )
        logits, decoder = model.compute_logits(memory, target, padding)
        loss = label_smoothed_loss(logits, target, model.smoothing)
        totals["loss"] += loss.item()
        if objective:
            loss = objective(model, number, memory, logits)
        if settings.alpha:
            stacks = (encoder, settings.encoder_layers), (decoder, settings.decoder_layers)
            for outputs, layer_numbers in stacks:
                for student, teacher in pair_layers(outputs, layer_numbers, settings.teacher):
                    register_distillation_hook(student, teacher, settings, totals)
        loss.backward()
    return {name: w.grad for name, w in weights.items() if w.grad is not None}, totals
