"""Transformer layers on packed tokens, with the parameter names of fairseq's."""

from collections.abc import Sequence

import torch
from fairseq import utils
from fairseq.models.transformer.transformer_config import EncDecBaseConfig, TransformerConfig
from torch import Tensor, nn

from ..ops.compilation import maybe_compile
from .attention import CrossAttention, PositionalAttention, SelfAttention
from .cache import KVCache, LayerCache
from .dropout import Dropout
from .layout import BatchLayout, EncoderOutput, PackedLayout
from .linear import Linear
from .mhplstm import MHPLSTM
from .norm import build_norm


class TransformerLayerBase(nn.Module):
    """The self-attention and feed-forward blocks, shared by encoder and decoder layers."""

    def __init__(
        self, cfg: TransformerConfig, stack_cfg: EncDecBaseConfig, module_name: str, causal: bool
    ) -> None:
        """`stack_cfg` is `cfg.encoder` or `cfg.decoder`. --retain-dropout reads `module_name`."""
        super().__init__()
        self.num_languages = getattr(cfg, "norm_languages", 0)
        self.normalize_before = stack_cfg.normalize_before
        self.normalize_residual = getattr(cfg, "normalize_residual", False)
        self.has_projection_bias = not getattr(cfg, "no_projection_bias", False)
        self.dropout_module = Dropout(cfg.dropout, module_name=module_name)
        activation_dropout = cfg.activation_dropout or cfg.relu_dropout or 0.0
        self.activation_dropout_module = Dropout(activation_dropout, module_name=module_name)
        activation = str(cfg.activation_fn)
        self.activation_fn = (
            torch.relu_ if activation == "relu" else utils.get_activation_fn(activation)
        )
        self.self_attn = self.build_self_attention(cfg, stack_cfg, causal)
        self.self_attn_layer_norm = build_norm(stack_cfg.embed_dim, self.num_languages)

    def build_self_attention(
        self, cfg: TransformerConfig, stack_cfg: EncDecBaseConfig, causal: bool
    ) -> nn.Module:
        embed_dim, num_heads = stack_cfg.embed_dim, stack_cfg.attention_heads
        return SelfAttention(
            embed_dim, num_heads, cfg.attention_dropout, causal, self.has_projection_bias
        )

    def build_ffn(self, stack_cfg: EncDecBaseConfig) -> None:
        self.fc1 = Linear(stack_cfg.embed_dim, stack_cfg.ffn_embed_dim)
        self.fc2 = Linear(stack_cfg.ffn_embed_dim, stack_cfg.embed_dim, self.has_projection_bias)
        self.final_layer_norm = build_norm(stack_cfg.embed_dim, self.num_languages)

    def apply_pre_norm(
        self, x: Tensor, norm: nn.Module, layout: BatchLayout
    ) -> tuple[Tensor, Tensor]:
        """Return the input and the residual of a block.

        The input is normalised if `normalize_before`, and the residual if `normalize_residual`.
        """
        block_input = norm(x, layout) if self.normalize_before else x
        return block_input, block_input if self.normalize_residual else x

    def add_residual_and_post_norm(
        self, residual: Tensor, block_output: Tensor, norm: nn.Module, layout: BatchLayout
    ) -> Tensor:
        """Return residual + dropout(block_output), normalised unless `normalize_before`."""
        x = self.dropout_module(block_output, residual)
        return x if self.normalize_before else norm(x, layout)

    def apply_self_attention(
        self,
        x: Tensor,
        layout: BatchLayout,
        bias: Tensor | None,
        incremental_state: KVCache | Tensor | None = None,
    ) -> Tensor:
        norm = self.self_attn_layer_norm
        attn_input, residual = self.apply_pre_norm(x, norm, layout)
        attn_output = self.self_attn(attn_input, layout, bias, incremental_state)
        return self.add_residual_and_post_norm(residual, attn_output, norm, layout)

    def apply_ffn(self, x: Tensor, layout: BatchLayout) -> Tensor:
        norm = self.final_layer_norm
        ffn_input, residual = self.apply_pre_norm(x, norm, layout)
        hidden = self.activation_fn(self.fc1(ffn_input))
        ffn_output = self.fc2(self.activation_dropout_module(hidden))
        return self.add_residual_and_post_norm(residual, ffn_output, norm, layout)


class EncoderLayer(TransformerLayerBase):
    def __init__(self, cfg: TransformerConfig) -> None:
        super().__init__(cfg, cfg.encoder, "TransformerEncoderLayerBase", causal=False)
        self.build_ffn(cfg.encoder)

    @maybe_compile
    def forward(self, x: Tensor, layout: BatchLayout) -> Tensor:
        """(num_tokens, dim) -> (num_tokens, dim)"""
        return self.apply_ffn(self.apply_self_attention(x, layout, layout.key_padding_bias), layout)


class DecoderLayerBase(TransformerLayerBase):
    """Adds cross-attention before the feed-forward block."""

    def __init__(self, cfg: TransformerConfig, causal: bool) -> None:
        super().__init__(cfg, cfg.decoder, "TransformerDecoderLayerBase", causal)
        embed_dim, num_heads = cfg.decoder.embed_dim, cfg.decoder.attention_heads
        self.encoder_attn = CrossAttention(
            embed_dim,
            num_heads,
            cfg.attention_dropout,
            cfg.encoder.embed_dim,
            self.has_projection_bias,
        )
        self.encoder_attn_layer_norm = build_norm(embed_dim, self.num_languages)
        self.build_ffn(cfg.decoder)

    def apply_cross_attention_and_ffn(
        self,
        x: Tensor,
        layout: BatchLayout,
        keys_and_values: Sequence[Tensor] | Tensor,
        source_padding_bias: Tensor | None,
        need_scores: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """Return (num_tokens, dim), and with `need_scores` the cross-attention scores."""
        norm = self.encoder_attn_layer_norm
        attn_input, residual = self.apply_pre_norm(x, norm, layout)
        attn_output, scores = self.encoder_attn(
            attn_input, layout, *keys_and_values, source_padding_bias, need_scores
        )
        x = self.add_residual_and_post_norm(residual, attn_output, norm, layout)
        return self.apply_ffn(x, layout), scores


class DecoderLayer(DecoderLayerBase):
    def __init__(self, cfg: TransformerConfig) -> None:
        super().__init__(cfg, causal=True)

    @maybe_compile
    def forward(
        self,
        x: Tensor,
        layout: BatchLayout,
        source: EncoderOutput | LayerCache,
        source_padding_bias: Tensor | None,
        need_scores: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """`source` is an EncoderOutput for complete sentences, and a LayerCache for one step."""
        keys_and_values: Sequence[Tensor] | Tensor
        if isinstance(source, EncoderOutput):
            state, keys_and_values = None, self.encoder_attn.project_keys_and_values(source)
        else:
            state, keys_and_values = source
        x = self.apply_self_attention(x, layout, None, state)
        return self.apply_cross_attention_and_ffn(
            x, layout, keys_and_values, source_padding_bias, need_scores
        )


class RecurrentDecoderLayer(DecoderLayer):
    def build_self_attention(
        self, cfg: TransformerConfig, stack_cfg: EncDecBaseConfig, causal: bool
    ) -> nn.Module:
        embed_dim, num_heads = stack_cfg.embed_dim, stack_cfg.attention_heads
        return MHPLSTM(embed_dim, num_heads, self.activation_dropout_module, self.num_languages)


class BidirectionalDecoderLayer(DecoderLayerBase):
    """A Transformer decoder layer without the causal mask."""

    def __init__(self, cfg: TransformerConfig) -> None:
        super().__init__(cfg, causal=False)

    def forward(
        self,
        x: Tensor,
        layout: PackedLayout,
        encoder_output: EncoderOutput,
        source_padding_bias: Tensor | None,
        need_scores: bool,
    ) -> tuple[Tensor, Tensor | None]:
        x = self.apply_self_attention(x, layout, layout.key_padding_bias)
        keys_and_values = self.encoder_attn.project_keys_and_values(encoder_output)
        return self.apply_cross_attention_and_ffn(
            x, layout, keys_and_values, source_padding_bias, need_scores
        )


class NATDecoderLayer(DecoderLayerBase):
    """Self-attention, then positional attention; in both, a position attends to all others."""

    def __init__(self, cfg: TransformerConfig) -> None:
        super().__init__(cfg, causal=False)
        embed_dim, num_heads = cfg.decoder.embed_dim, cfg.decoder.attention_heads
        self.position_attn = PositionalAttention(
            embed_dim, num_heads, cfg.attention_dropout, embed_dim, self.has_projection_bias
        )
        self.position_attn_layer_norm = build_norm(embed_dim, self.num_languages)

    def forward(
        self,
        x: Tensor,
        layout: PackedLayout,
        encoder_output: EncoderOutput,
        source_padding_bias: Tensor | None,
        need_scores: bool,
        position_table: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        bias, norm = layout.no_self_attention_bias, self.position_attn_layer_norm
        x = self.apply_self_attention(x, layout, bias)
        attn_input, residual = self.apply_pre_norm(x, norm, layout)
        attn_output = self.position_attn(attn_input, layout, bias, position_table)
        x = self.add_residual_and_post_norm(residual, attn_output, norm, layout)
        keys_and_values = self.encoder_attn.project_keys_and_values(encoder_output)
        return self.apply_cross_attention_and_ffn(
            x, layout, keys_and_values, source_padding_bias, need_scores
        )
