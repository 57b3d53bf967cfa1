"""The seer decoder of Seer Forcing (Feng et al. 2021), which exists only in training."""

import copy
from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from ..modules.initialization import initialize_linear_layers
from ..modules.layers import DecoderLayer
from ..modules.layout import EncoderOutput, SequenceLayout
from ..modules.linear import Linear
from .decoder import AutoregressiveDecoder


class SeerDecoder(nn.Module):
    """Predicts each target token from the source and all other target tokens.

    It has its own layers, and uses the embeddings and the output layer of the model's decoder.
    """

    def __init__(self, decoder: AutoregressiveDecoder) -> None:
        super().__init__()
        cfg, embed_dim = decoder.cfg, decoder.cfg.decoder.embed_dim
        self.layers = nn.ModuleList(
            decoder.build_decoder_layer(cfg) for _ in range(len(decoder.layers))
        )
        self.fusion = Linear(2 * embed_dim, embed_dim)
        self.layer_norm = copy.deepcopy(decoder.layer_norm)
        if getattr(cfg, "fan_in_init", False):
            initialize_linear_layers(self)

    def forward(
        self,
        decoder: AutoregressiveDecoder,
        prev_output_tokens: Tensor,
        layout: SequenceLayout,
        encoder_output: EncoderOutput,
    ) -> Tensor:
        """(batch, tgt_len) -> (num_tokens, dim), the input of the output projection."""
        positions, bias = layout.positions, encoder_output.key_padding_bias
        lengths = layout.pack(layout.lengths[:, None].expand(-1, layout.seq_len))
        remaining_counts = lengths - 1 - positions
        row_indices = torch.arange(len(positions), device=positions.device)
        mirrored_indices = row_indices - positions + remaining_counts
        *lower_layers, top_layer = cast(Iterable[DecoderLayer], self.layers)

        def run_stream(x: Tensor) -> Tensor:
            for layer in lower_layers:
                x, _ = decoder.run_layer(layer, x, layout, encoder_output, bias, False)
            return top_layer.apply_self_attention(x, layout, None)

        x = decoder.embed(layout.pack(prev_output_tokens), layout, positions, layout.seq_len)
        past, reversed_future = run_stream(x), run_stream(x.index_select(0, mirrored_indices))
        # Input t + 1 is the token to predict at step t, so the future begins at input t + 2.
        future = reversed_future.index_select(0, (mirrored_indices - 2).clamp_min(0))
        future = future * (remaining_counts >= 2)[:, None]
        x = self.fusion(torch.cat([past, future], 1))
        keys_and_values = top_layer.encoder_attn.project_keys_and_values(encoder_output)
        x, _ = top_layer.apply_cross_attention_and_ffn(x, layout, keys_and_values, bias, False)
        return decoder.project_features(self.layer_norm(x, layout) if self.layer_norm else x)
