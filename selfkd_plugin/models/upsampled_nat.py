"""The base of the non-autoregressive models whose decoder length is a multiple of the source's."""

from argparse import ArgumentParser, Namespace
from collections.abc import Container

import torch
from fairseq.data import Dictionary
from fairseq.models.transformer import TransformerConfig
from fairseq.modules import PositionalEmbedding
from fairseq.tasks import FairseqTask
from omegaconf import DictConfig
from torch import Tensor, nn

from ..errors import UserError
from ..modules.layers import BidirectionalDecoderLayer
from ..modules.layout import PackedLayout
from .decoder import DecoderOutput, PackedDecoder
from .encoder import PackedEncoder
from .nat import NATEncoderOutput, NATModel
from .transformer import PackedModel

UPSAMPLE_FACTORS = range(2, 17)
DECODER_INPUTS = "source", "placeholder"
DEFAULT_DECODER_INPUT = {"nat_decoder_input": "source"}


class UpsampledDecoder(PackedDecoder):
    def build_decoder_layer(
        self, cfg: TransformerConfig, no_encoder_attn: bool = False
    ) -> nn.Module:
        return BidirectionalDecoderLayer(cfg)


class UpsampledNAT(NATModel):
    """The decoder has --nat-upsample-factor positions for each source token, EOS included."""

    def __init__(self, args: Namespace, encoder: PackedEncoder, decoder: UpsampledDecoder) -> None:
        super().__init__(args, encoder, decoder)
        self.upsample_factor = args.nat_upsample_factor
        self.copies_source = args.nat_decoder_input == "source"
        if self.cfg.decoder.learned_pos:  # a sinusoidal table grows on demand
            num_positions = self.upsample_factor * self.cfg.max_source_positions
            decoder.embed_positions = PositionalEmbedding(
                num_positions, decoder.embed_dim, decoder.padding_idx, learned=True
            )

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        parser.add_argument(
            "--nat-upsample-factor",
            type=int,
            metavar="N",
            help="decoder positions for each source token (default: set by --arch)",
        )
        parser.add_argument(
            "--nat-decoder-input",
            choices=DECODER_INPUTS,
            help="repeat the source's embeddings, or that of <unk> (default: source)",
        )

    @classmethod
    def build_model(cls, args: Namespace, task: FairseqTask) -> PackedModel:
        if args.nat_upsample_factor not in UPSAMPLE_FACTORS:
            raise UserError(
                f"--nat-upsample-factor must be an integer from {UPSAMPLE_FACTORS[0]} to "
                f"{UPSAMPLE_FACTORS[-1]}, got {args.nat_upsample_factor}"
            )
        if args.nat_decoder_input not in DECODER_INPUTS:  # Hydra does not check the choices
            raise UserError(
                f"--nat-decoder-input must be source or placeholder, got {args.nat_decoder_input}"
            )
        if isinstance(args, DictConfig):  # TransformerConfig keeps extra keys of a Namespace only
            args.share_decoder_input_output_embed = True
            args = Namespace(**{str(key): value for key, value in args.items()})
        return super().build_model(args, task)

    @classmethod
    def build_decoder(
        cls, args: Namespace, tgt_dict: Dictionary, embed_tokens: nn.Embedding
    ) -> UpsampledDecoder:
        return UpsampledDecoder(TransformerConfig.from_namespace(args), tgt_dict, embed_tokens)

    def build_decoder_layout(self, source: NATEncoderOutput) -> PackedLayout:
        return source.layout.upsample(self.upsample_factor)

    def decode_in_parallel(
        self,
        source: NATEncoderOutput,
        layout: PackedLayout,
        attention_layers: Container[int] = (),
        revealed_tokens: Tensor | None = None,
    ) -> DecoderOutput:
        """`layout` is the result of `build_decoder_layout`.

        `revealed_tokens`, (num_positions,), has the glanced tokens, and padding elsewhere.
        """
        decoder = self.decoder
        if self.copies_source:
            x = source.embeddings[:, None].expand(-1, self.upsample_factor, -1).flatten(0, 1)
        else:
            placeholders = torch.full_like(layout.positions, decoder.dictionary.unk())
            x = decoder.lookup_embeddings(placeholders)
        if revealed_tokens is not None:
            is_revealed = (revealed_tokens != decoder.padding_idx)[:, None]
            x = torch.where(is_revealed, decoder.lookup_embeddings(revealed_tokens), x)
        x = decoder.add_positional_embeddings(x, layout, layout.positions, layout.seq_len)
        return decoder.run_layers(x, layout, source.encoder_output, attention_layers)
