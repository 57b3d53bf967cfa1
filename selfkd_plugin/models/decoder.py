"""The packed decoder: on complete sentences for training, and incremental for search."""

from collections.abc import Callable, Container
from typing import NamedTuple, TypedDict

import torch
from fairseq.data import Dictionary
from fairseq.models.transformer import TransformerConfig, TransformerDecoderBase
from torch import Tensor, nn

from ..losses.self_distillation import LayerOutputs
from ..losses.soft_targets import LazyLogits
from ..modules.cache import AttentionCache, DecoderCache
from ..modules.layers import DecoderLayer
from ..modules.layout import EncoderOutput, PackedLayout, SequenceLayout
from ..ops.matmul import linear
from .stack import PackedStack


class DecoderOutput(NamedTuple):
    """The output of a forward pass over complete target sentences, packed."""

    features: Tensor  # the input of the output projection
    layer_outputs: LayerOutputs
    embeddings: Tensor  # the input of the first layer
    # By layer number, the pre-softmax cross-attention scores: (batch, heads, tgt_len, src_len).
    attention_scores: dict[int, Tensor]


class DecoderExtra(TypedDict):
    """The second result of fairseq's `extract_features`."""

    attn: list[Tensor | None]
    inner_states: list[Tensor]


class PackedDecoder(PackedStack, TransformerDecoderBase):
    """The base of the autoregressive and the non-autoregressive decoder."""

    def __init__(
        self, cfg: TransformerConfig, dictionary: Dictionary, embed_tokens: nn.Embedding
    ) -> None:
        super().__init__(cfg, dictionary, embed_tokens)
        self.replace_dropout_and_norms("TransformerDecoder")

    def run_layers(
        self,
        embeddings: Tensor,
        layout: SequenceLayout,
        encoder_output: EncoderOutput,
        attention_layers: Container[int],
        *extra_inputs: Tensor,
        depth: int | None = None,
    ) -> DecoderOutput:
        """Run the stack, keeping the cross-attention scores of `attention_layers` (1-based)."""
        x, bias = embeddings, encoder_output.key_padding_bias
        hidden_states, attention_scores = {}, {}
        for number, layer in self.enumerate_layers(depth):
            need_scores = number in attention_layers
            x, scores = self.run_layer(
                layer, x, layout, encoder_output, bias, need_scores, *extra_inputs
            )
            hidden_states[number] = x
            if scores is not None:
                attention_scores[number] = scores
        x = self.apply_final_norm(x, layout)
        layer_outputs = LayerOutputs(hidden_states, x, layout.valid_token_mask)
        return DecoderOutput(self.project_features(x), layer_outputs, embeddings, attention_scores)

    def get_lazy_logits(self, decoder_output: DecoderOutput) -> LazyLogits:
        return LazyLogits(decoder_output.features, self.output_projection.weight)

    def output_layer(self, features: Tensor) -> Tensor:
        return linear(features, self.output_projection.weight)

    def project_features(self, x: Tensor) -> Tensor:
        """Project the stack's output to --decoder-output-dim, where that differs."""
        return x if self.project_out_dim is None else self.project_out_dim(x)


class AutoregressiveDecoder(PackedDecoder):
    cache_class: Callable[..., DecoderCache] = AttentionCache

    def build_decoder_layer(
        self, cfg: TransformerConfig, no_encoder_attn: bool = False
    ) -> nn.Module:
        return DecoderLayer(cfg)

    def decode(
        self,
        prev_output_tokens: Tensor,
        layout: SequenceLayout,
        encoder_output: EncoderOutput,
        attention_layers: Container[int] = (),
        depth: int | None = None,
    ) -> DecoderOutput:
        """Run all positions of `prev_output_tokens`, (batch, tgt_len), in parallel."""
        if (language_ids := encoder_output.language_ids) is not None:
            layout.set_language_ids(encoder_output.repeat_for_candidates(language_ids))
        tokens = layout.pack(prev_output_tokens)
        embeddings = self.embed(tokens, layout, layout.positions, layout.seq_len)
        return self.run_layers(embeddings, layout, encoder_output, attention_layers, depth=depth)

    def shift_tokens_right(self, tokens: Tensor, layout: SequenceLayout) -> Tensor:
        """Return `prev_output_tokens`, (batch, tgt_len) with EOS first, for packed `tokens`."""
        shifted = tokens.roll(1).masked_fill(layout.positions == 0, self.dictionary.eos())
        return layout.unpack(shifted[:, None])[..., 0]

    def forward_teacher_forced(
        self, tokens: Tensor, layout: SequenceLayout, encoder_output: EncoderOutput
    ) -> LazyLogits:
        """Return the logits for each of the packed `tokens`, given its predecessors."""
        prev_output_tokens = self.shift_tokens_right(tokens, layout)
        return self.get_lazy_logits(self.decode(prev_output_tokens, layout, encoder_output))

    def init_cache(self, encoder_output: EncoderOutput, beam_size: int) -> DecoderCache:
        """Return the cache for a search with `beam_size` hypotheses per sentence."""
        layers = list(self.layers)
        keys_and_values = torch.stack(
            [
                x
                for layer in layers
                for x in layer.encoder_attn.project_keys_and_values(encoder_output)
            ]
        ).unflatten(0, (-1, 2))
        modules = [layer.self_attn for layer in layers]
        return self.cache_class(modules, keys_and_values, encoder_output, beam_size)

    def decode_step(
        self, tokens: Tensor, cache: DecoderCache, attention_layer: int | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Advance `cache` by `tokens`, (batch * beam,).

        Returns the features, (batch * beam, dim), and the cross-attention scores of
        `attention_layer` (1-based).
        """
        attention_scores, layout = None, cache.layout
        x = self.embed(tokens, layout, tokens.new_full((1,), cache.num_steps), cache.num_steps + 1)
        layers = zip(self.layers, cache.begin_step(), strict=True)
        for number, (layer, layer_cache) in enumerate(layers, 1):
            need_scores = number == attention_layer
            x, scores = layer(x, layout, layer_cache, cache.source_padding_bias, need_scores)
            attention_scores = scores if need_scores else attention_scores
        return self.project_features(self.apply_final_norm(x, layout)), attention_scores

    def extract_features(
        self,
        prev_output_tokens: Tensor,
        encoder_out: dict[str, list[Tensor]],
        incremental_state: dict[str, object] | None = None,
        full_context_alignment: bool = False,
        alignment_layer: int | None = None,
        alignment_heads: int | None = None,
    ) -> tuple[Tensor, DecoderExtra]:
        """Implement fairseq's padded interface, which its generators and criterions call."""
        if full_context_alignment:
            raise NotImplementedError("full_context_alignment requires --arch transformer_align")
        layer_number = self.num_layers if alignment_layer is None else alignment_layer + 1
        source_layout = PackedLayout(~encoder_out["encoder_padding_mask"][0])

        def pack_encoder_out() -> EncoderOutput:
            hidden_states = source_layout.pack(encoder_out["encoder_out"][0].transpose(0, 1))
            language_ids = self.get_language_ids(encoder_out["src_tokens"][0])
            return EncoderOutput(hidden_states, source_layout, language_ids=language_ids)

        if incremental_state is None:
            layout = PackedLayout(prev_output_tokens != self.padding_idx)
            output = self.decode(prev_output_tokens, layout, pack_encoder_out(), [layer_number])
            x, scores = layout.unpack(output.features), output.attention_scores.get(layer_number)
            packed_states = output.embeddings, *output.layer_outputs.layers.values()
            inner_states = [layout.unpack(state).transpose(0, 1) for state in packed_states]
        else:
            if (cache := self.get_incremental_state(incremental_state, "cache")) is None:
                cache = self.init_cache(pack_encoder_out(), 1)
                self.set_incremental_state(incremental_state, "cache", cache)
            x, scores = self.decode_step(prev_output_tokens[:, -1], cache, layer_number)
            x, inner_states = x[:, None], []
        attn = None
        if scores is not None:
            attn = source_layout.restore_padding(scores[:, :alignment_heads].softmax(-1).mean(1))
            if incremental_state is None:
                attn = layout.restore_padding(attn.mT).mT
        return x, {"attn": [attn], "inner_states": inner_states}

    def reorder_incremental_state(
        self, incremental_state: dict[str, object], new_order: Tensor
    ) -> None:
        if (cache := self.get_incremental_state(incremental_state, "cache")) is not None:
            cache.select_sentences(new_order)
