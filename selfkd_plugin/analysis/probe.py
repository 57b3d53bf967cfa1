"""Linear probes: how well each layer of a frozen model predicts the target tokens."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ..losses.cross_entropy import CrossEntropyOutput, fused_linear_cross_entropy
from ..models.transformer import SelfKDTransformer
from ..modules.layout import PackedLayout
from .plots import Table

PaddedBatch = tuple[Tensor, Tensor]  # padded sources, and right-padded targets
ProbeAccuracies = dict[str, list[float]]  # "encoder" and "decoder" -> the percentage of each layer

# Divided by the embedding dimension, so that a step changes the output equally at any width.
LEARNING_RATE = 1.0
HEAD_LEARNING_RATE = 0.1


class LayerProbes(nn.Module):
    """Decoder layer k: classifier(W h_k). Encoder layer k: classifier(W A e_k).

    A is a mean of all cross-attention heads, with weights that each encoder layer learns.
    """

    def __init__(self, model: SelfKDTransformer) -> None:
        super().__init__()
        cfg = model.cfg
        input_dims = [cfg.encoder.embed_dim] * cfg.encoder.layers
        input_dims += [cfg.decoder.embed_dim] * cfg.decoder.layers
        self.matrices = nn.ParameterList(
            torch.eye(dim, cfg.decoder.embed_dim) for dim in input_dims
        )
        num_heads = cfg.decoder.layers * cfg.decoder.attention_heads
        self.head_scores = nn.Parameter(torch.zeros(cfg.encoder.layers, num_heads))

    def forward(self, model: SelfKDTransformer, batch: PaddedBatch) -> Iterator[CrossEntropyOutput]:
        """Yield each probe's cross-entropy: the encoder's layers, then the decoder's."""
        (source, target), decoder = batch, model.decoder
        layout = PackedLayout(target != decoder.padding_idx)
        tokens, layer_numbers = layout.pack(target), range(1, decoder.num_layers + 1)
        encoder_output, encoder_layer_outputs, _ = model.encoder.encode(source)
        prev_output_tokens = decoder.shift_tokens_right(tokens, layout)
        decoder_output = decoder.decode(prev_output_tokens, layout, encoder_output, layer_numbers)
        # (batch, layers * heads, target_length, source_length)
        attention = torch.cat(list(decoder_output.attention_scores.values()), 1).softmax(-1)

        probe_inputs, source_layout = [], encoder_output.layout
        encoder_states = encoder_layer_outputs.layers.values()
        for scores, hidden_states in zip(self.head_scores, encoder_states, strict=True):
            alignment = torch.einsum("h,bhts->bts", scores.softmax(0), attention)
            normalized = model.encoder.apply_final_norm(hidden_states, source_layout)
            context = alignment @ source_layout.to_left_aligned(normalized)
            probe_inputs.append(layout.merge_heads(context[:, None]))
        for hidden_states in decoder_output.layer_outputs.layers.values():
            probe_inputs.append(decoder.apply_final_norm(hidden_states, layout))

        classifier, is_evaluating = decoder.output_projection.weight, not torch.is_grad_enabled()
        for hidden_states, matrix in zip(probe_inputs, self.matrices, strict=True):
            features = decoder.project_features(hidden_states @ matrix)
            yield fused_linear_cross_entropy(
                features, classifier, tokens, 0.0, count_correct=is_evaluating
            )


def compute_probe_accuracies(
    model: SelfKDTransformer,
    train_batches: Iterable[PaddedBatch],
    num_updates: int,
    eval_batches: Iterable[PaddedBatch],
) -> ProbeAccuracies:
    """Fit the probes to the `num_updates` batches of `train_batches`, then evaluate them."""
    model.requires_grad_(False)
    probes = LayerProbes(model).to(model.decoder.version.device)
    optimizer = torch.optim.Adam(
        [
            {"params": probes.matrices, "lr": LEARNING_RATE / model.cfg.decoder.embed_dim},
            {"params": [probes.head_scores], "lr": HEAD_LEARNING_RATE},
        ]
    )
    lr_scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, num_updates)
    for batch in train_batches:
        optimizer.zero_grad()
        torch.stack([output.loss for output in probes(model, batch)]).sum().backward()
        optimizer.step()
        lr_scheduler.step()
    num_correct, num_tokens = torch.zeros(len(probes.matrices), dtype=torch.float64), 0
    with torch.no_grad():
        for batch in eval_batches:
            outputs = probes(model, batch)
            num_correct += torch.stack([output.num_correct for output in outputs]).cpu()
            num_tokens += int((batch[1] != model.decoder.padding_idx).sum())
    accuracies, encoder_layers = (100 * num_correct / num_tokens).tolist(), len(probes.head_scores)
    return {"encoder": accuracies[:encoder_layers], "decoder": accuracies[encoder_layers:]}


def build_probe_tables(systems: Mapping[str, ProbeAccuracies]) -> list[Table]:
    """Return one table for each stack. A shallower system has None for the layers it lacks."""
    tables = []
    for stack in "encoder", "decoder":
        num_layers = max(len(accuracies[stack]) for accuracies in systems.values())
        columns = {
            name: [*accuracies[stack], *[None] * (num_layers - len(accuracies[stack]))]
            for name, accuracies in systems.items()
        }
        rows = [str(layer) for layer in range(1, num_layers + 1)]
        tables.append(Table("subword accuracy (%)", f"{stack} layer", rows, columns))
    return tables
