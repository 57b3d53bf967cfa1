"""The packed encoder."""

from fairseq.data import Dictionary
from fairseq.models.transformer import TransformerConfig, TransformerEncoderBase
from torch import Tensor, nn

from ..compat.fairseq_0_12_2 import remove_fastpath_weights
from ..losses.self_distillation import LayerOutputs
from ..modules.language_transform import LanguageTransform
from ..modules.layers import EncoderLayer
from ..modules.layout import EncoderOutput, PackedLayout, SequenceLayout
from .stack import PackedStack


class PackedEncoder(PackedStack, TransformerEncoderBase):
    def __init__(
        self, cfg: TransformerConfig, dictionary: Dictionary, embed_tokens: nn.Embedding
    ) -> None:
        super().__init__(cfg, dictionary, embed_tokens)
        self.replace_dropout_and_norms("TransformerEncoder")
        self.transform = None
        if num_languages := getattr(cfg, "transform_languages", 0):
            self.transform = LanguageTransform(cfg.encoder.embed_dim, num_languages)

    def build_encoder_layer(self, cfg: TransformerConfig) -> nn.Module:
        return EncoderLayer(cfg)

    def encode(
        self, src_tokens: Tensor, layout: SequenceLayout | None = None, depth: int | None = None
    ) -> tuple[EncoderOutput, LayerOutputs, Tensor]:
        """Return the output, the layer outputs and the first layer's input, all packed.

        `src_tokens` is (batch, src_len). Without `layout`, this synchronises with the device.
        """
        layout = layout or PackedLayout(src_tokens != self.padding_idx)
        language_ids = self.get_language_ids(src_tokens)
        layout.set_language_ids(language_ids)
        tokens = layout.pack(src_tokens)
        x = embeddings = self.embed(tokens, layout, layout.positions, layout.seq_len)
        hidden_states = {}
        for number, layer in self.enumerate_layers(depth):
            x = hidden_states[number] = self.run_layer(layer, x, layout)
        x = self.apply_final_norm(x, layout)
        layer_outputs = LayerOutputs(hidden_states, x, layout.valid_token_mask)
        if self.transform is not None:
            tags = layout.first_tokens
            host_language_ids = None if tags is None else tags - self.cfg.first_tag
            x = self.transform(x, layout.language_ids, host_language_ids)
        return EncoderOutput(x, layout, language_ids=language_ids), layer_outputs, embeddings

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor | None = None,
        return_all_hiddens: bool = False,
    ) -> dict[str, list[Tensor]]:
        """Return fairseq's `encoder_out`, whose states are padded: (src_len, batch, dim)."""
        layout = PackedLayout(src_tokens != self.padding_idx)
        output, layer_outputs, embeddings = self.encode(src_tokens, layout)
        states = [embeddings, *layer_outputs.layers.values()] if return_all_hiddens else []
        return {
            "encoder_out": [layout.unpack(output.hidden_states).transpose(0, 1)],
            "encoder_padding_mask": [~layout.non_pad_mask],
            "encoder_embedding": [],
            "encoder_states": [layout.unpack(state).transpose(0, 1) for state in states],
            "src_tokens": [src_tokens],
            "src_lengths": [layout.lengths[:, None]],
        }

    def upgrade_state_dict_named(self, state_dict: dict[str, Tensor], name: str) -> None:
        remove_fastpath_weights(state_dict)
