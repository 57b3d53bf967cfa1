"""What the hint losses act on: similarity between hidden states, and cross-attention."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from ..errors import UserError
from ..losses.hints import compute_pairwise_cosines
from ..models.nat import NonAutoregressiveModel
from ..models.transformer import PackedModel
from ..modules.layout import PackedLayout
from .plots import open_figure


@dataclass(frozen=True)
class LayerSnapshot:
    """One decoder layer and attention head of one model, on one sentence pair."""

    name: str
    cosines: Tensor  # (target length, target length)
    attention: Tensor  # (target length, source length)

    @property
    def mean_cosine(self) -> float:
        """The mean over pairs of distinct positions."""
        length = len(self.cosines)
        return float(self.cosines.triu(1).sum()) / max(length * (length - 1) / 2, 1)

    @property
    def attention_entropy(self) -> float:
        return float(torch.special.entr(self.attention).sum(-1).mean())


@torch.no_grad()
def capture_layer_snapshot(
    name: str, model: PackedModel, source: Tensor, target: Tensor, layer: int | None, head: int
) -> LayerSnapshot:
    """Run a teacher on `target`, or a student at its length. `layer` and `head` length from 1."""
    num_layers, num_heads = model.decoder.num_layers, model.cfg.decoder.attention_heads
    layer = layer or num_layers
    for flag, value, maximum in ("--layer", layer, num_layers), ("--head", head, num_heads):
        if value > maximum:
            raise UserError(f"{flag} must be <= {maximum} for {name}, got {value}")
    layout = PackedLayout(torch.ones(1, len(target), dtype=torch.bool))
    if isinstance(model, NonAutoregressiveModel):
        decoder_output = model.decode_in_parallel(model.encode(source[None]), layout, [layer])
    else:
        encoder_output = model.encoder.encode(source[None])[0]
        decoder_output = model.decoder.decode(target.roll(1)[None], layout, encoder_output, [layer])
    attention = decoder_output.attention_scores[layer][0, head - 1].softmax(-1)
    return LayerSnapshot(
        name, compute_pairwise_cosines(decoder_output.layer_outputs.layers[layer]), attention
    )


def compute_repeat_rate(sentences: list[list[int]]) -> float:
    """Return the fraction of tokens that equal the previous token."""
    repeat_count = sum(a == b for sentence in sentences for a, b in pairwise(sentence))
    return repeat_count / max(sum(map(len, sentences)), 1)


def plot_layer_snapshots(
    snapshots: list[LayerSnapshot], source: list[str], target: list[str], path: str | Path
) -> None:
    """Plot one column for each model: its cosine matrix above its attention matrix."""
    panel_size = min(1.6 + 0.17 * max(len(source), len(target)), 12)
    rows = ("cosine between positions", "cosines", target), ("cross-attention", "attention", source)
    with open_figure(path, (panel_size * len(snapshots) + 1, 2 * panel_size)) as figure:
        grid = figure.subplots(2, len(snapshots), squeeze=False)
        for axes_row, (label, field, columns) in zip(grid, rows, strict=True):
            for axes, snapshot in zip(axes_row, snapshots, strict=True):
                image = axes.imshow(getattr(snapshot, field), vmin=0, vmax=1, aspect="auto")
                axes.set_xticks(range(len(columns)), columns, rotation=90, fontsize=8)
                axes.set_yticks(range(len(target)), target, fontsize=8)
                axes.set_title(snapshot.name)
            figure.colorbar(image, ax=axes_row, label=label, shrink=0.8)
