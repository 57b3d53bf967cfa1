"""The base of the non-autoregressive Transformers, and `hint_nat`, which predicts a length."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from fairseq.data import Dictionary
from fairseq.models import register_model
from fairseq.models.transformer import TransformerConfig
from fairseq.tasks import FairseqTask
from torch import Tensor, nn

from ..errors import UserError
from ..losses.self_distillation import LayerOutputs
from ..modules.layers import NATDecoderLayer
from ..modules.layout import EncoderOutput, PackedLayout
from ..modules.soft_copy import soft_copy
from .decoder import DecoderOutput, PackedDecoder
from .encoder import PackedEncoder
from .transformer import ARCHITECTURES, PackedModel, make_width_config, register_architectures

# The length predictor's classes are the differences Ty - Tx from -64 to 63.
MAX_LENGTH_DIFFERENCE = 64

# By the suffix of its name, the overrides of each architecture, relative to Transformer base.
NAT_SIZES: dict[str, Mapping[str, float]] = {
    "": {},
    "_base": {},
    "_small": {**make_width_config(256, 512, 4), "encoder_layers": 5, "decoder_layers": 5},
    **{
        suffix: ARCHITECTURES[f"selfkd_transformer{suffix}"]
        for suffix in ("_tiny", "_iwslt_de_en", "_big")
    },
}


class NATEncoderOutput(NamedTuple):
    """The source-side input of a non-autoregressive decoder."""

    encoder_output: EncoderOutput
    embeddings: Tensor  # (num_source_tokens, dim), without positional embeddings
    layout: PackedLayout
    layer_outputs: LayerOutputs

    def with_num_repeats(self, num_repeats: int) -> "NATEncoderOutput":
        return self._replace(encoder_output=self.encoder_output._replace(num_repeats=num_repeats))


@runtime_checkable
class NonAutoregressiveModel(Protocol):
    """A model whose decoder computes all positions in parallel, with no previous tokens.

    It has only methods, so that `issubclass` accepts it too. `isinstance` against a protocol is
    slow: call it at setup, not on each step.
    """

    def encode(self, src_tokens: Tensor, layout: PackedLayout | None = None) -> NATEncoderOutput:
        """Encode `src_tokens`, of shape (batch, src_len)."""

    def decode_in_parallel(
        self, source: NATEncoderOutput, layout: PackedLayout, attention_layers: Container[int] = ()
    ) -> DecoderOutput:
        """Decode at the lengths of `layout`, keeping the scores of `attention_layers` (1-based)."""


class NATDecoder(PackedDecoder):
    def build_decoder_layer(
        self, cfg: TransformerConfig, no_encoder_attn: bool = False
    ) -> nn.Module:
        return NATDecoderLayer(cfg)

    def decode(
        self,
        source: NATEncoderOutput,
        layout: PackedLayout,
        attention_layers: Container[int] = (),
        revealed_tokens: Tensor | None = None,
    ) -> DecoderOutput:
        """`revealed_tokens`, (num_tokens,), has the glanced tokens, and padding elsewhere."""
        x = soft_copy(source.embeddings, source.layout, layout, source.encoder_output.num_repeats)
        if revealed_tokens is not None:
            is_revealed = (revealed_tokens != self.padding_idx)[:, None]
            x = torch.where(is_revealed, self.lookup_embeddings(revealed_tokens), x)
        x = self.add_positional_embeddings(x, layout, layout.positions, layout.seq_len)
        position_table = self.get_position_table(layout.seq_len)
        return self.run_layers(x, layout, source.encoder_output, attention_layers, position_table)


class NATModel(PackedModel):
    """The encoder and the config checks of every non-autoregressive model."""

    model_name: str
    criterion_name: str  # the only criterion that trains this model
    collapses_repeats = False  # whether decoding removes each token that equals its predecessor

    def __init__(self, args: Namespace, encoder: PackedEncoder, decoder: PackedDecoder) -> None:
        super().__init__(args, encoder, decoder)
        if (encoder_dim := self.cfg.encoder.embed_dim) != decoder.embed_dim:
            raise UserError(
                f"{self.model_name} requires --encoder-embed-dim ({encoder_dim}) to equal "
                f"--decoder-embed-dim ({decoder.embed_dim})"
            )
        if decoder.embed_positions is None:
            raise UserError(f"{self.model_name} does not support --no-token-positional-embeddings")

    @classmethod
    def build_model(cls, args: Namespace, task: FairseqTask) -> PackedModel:
        # The decoder's input has no target tokens, so an untied embedding would get no gradient.
        args.share_decoder_input_output_embed = True
        return super().build_model(args, task)

    def forward(
        self,
        *args: object,
        objective: Callable[["NATModel"], object] | None = None,
        **kwargs: object,
    ) -> object:
        """Return `objective(self)`, which runs here because DDP requires a call of `forward`."""
        if objective is None:
            raise UserError(
                f"a {self.model_name} model takes no prev_output_tokens: train it with --task "
                f"hint_nat_translation --criterion {self.criterion_name}"
            )
        return objective(self)

    def encode(self, src_tokens: Tensor, layout: PackedLayout | None = None) -> NATEncoderOutput:
        layout = layout or PackedLayout(src_tokens != self.encoder.padding_idx)
        encoder_output, layer_outputs, _ = self.encoder.encode(src_tokens, layout)
        embeddings = self.encoder.lookup_embeddings(layout.pack(src_tokens))
        return NATEncoderOutput(encoder_output, embeddings, layout, layer_outputs)


@register_model("hint_nat")
class HintNAT(NATModel):
    model_name, criterion_name = "hint_nat", "hint_nat_loss"
    length_offset: Tensor

    def __init__(self, args: Namespace, encoder: PackedEncoder, decoder: NATDecoder) -> None:
        super().__init__(args, encoder, decoder)
        # The training data's mean of Ty - Tx, which the task sets.
        self.register_buffer("length_offset", torch.zeros((), dtype=torch.long))
        self.collapses_repeats = getattr(args, "collapses_repeats", False)
        self.length_predictor = None
        if getattr(args, "nat_predict_length", False):
            self.length_predictor = nn.Linear(decoder.embed_dim, 2 * MAX_LENGTH_DIFFERENCE)

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        parser.add_argument(
            "--nat-predict-length",
            action="store_true",
            help="predict each target length, instead of adding a constant offset to the source's",
        )

    @classmethod
    def build_decoder(
        cls, args: Namespace, tgt_dict: Dictionary, embed_tokens: nn.Embedding
    ) -> NATDecoder:
        return NATDecoder(TransformerConfig.from_namespace(args), tgt_dict, embed_tokens)

    def decode_in_parallel(
        self, source: NATEncoderOutput, layout: PackedLayout, attention_layers: Container[int] = ()
    ) -> DecoderOutput:
        return self.decoder.decode(source, layout, attention_layers)

    def compute_length_logits(self, source: NATEncoderOutput) -> Tensor:
        """Return (batch, 2 * MAX_LENGTH_DIFFERENCE), from the mean of the encoder's output."""
        assert self.length_predictor is not None
        hidden_states, layout = source.encoder_output.hidden_states, source.layout
        mean = layout.unpack(hidden_states).sum(1, dtype=torch.float32) / layout.lengths[:, None]
        return self.length_predictor(mean.to(hidden_states.dtype)).float()

    def get_length_target(self, source: NATEncoderOutput, target: PackedLayout) -> Tensor:
        difference = target.lengths - source.layout.lengths
        return (difference + MAX_LENGTH_DIFFERENCE).clamp(0, 2 * MAX_LENGTH_DIFFERENCE - 1)

    def predict_candidate_lengths(self, source: NATEncoderOutput, num_candidates: int) -> Tensor:
        """Return (batch, num_candidates) lengths that include EOS, the most probable first."""
        if self.length_predictor is None:
            ranks = torch.arange(1, num_candidates + 1, device=self.length_offset.device)
            differences = self.length_offset + ranks // 2 * (-1) ** ranks  # 0, 1, -1, 2, -2, ...
        else:
            num_candidates = min(num_candidates, 2 * MAX_LENGTH_DIFFERENCE)
            differences = (
                self.compute_length_logits(source).topk(num_candidates).indices
                - MAX_LENGTH_DIFFERENCE
            )
        lengths = source.layout.lengths[:, None] + differences
        return lengths.clamp(2, self.decoder.max_positions())


register_architectures(
    "hint_nat", {f"hint_nat{suffix}": size for suffix, size in NAT_SIZES.items()}
)
