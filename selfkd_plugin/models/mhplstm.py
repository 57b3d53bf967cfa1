"""`selfkd_mhplstm`: a Transformer whose decoder replaces self-attention with the MHPLSTM."""

from argparse import Namespace

from fairseq.data import Dictionary
from fairseq.models import register_model
from fairseq.models.transformer import TransformerConfig
from torch import nn

from ..modules.cache import RecurrentCache
from ..modules.layers import RecurrentDecoderLayer
from .decoder import AutoregressiveDecoder
from .transformer import ARCHITECTURES, SelfKDTransformer, register_architectures


class RecurrentDecoder(AutoregressiveDecoder):
    cache_class = RecurrentCache

    def __init__(
        self, cfg: TransformerConfig, dictionary: Dictionary, embed_tokens: nn.Embedding
    ) -> None:
        super().__init__(cfg, dictionary, embed_tokens)
        self.embed_positions = None  # the recurrence encodes position

    def build_decoder_layer(
        self, cfg: TransformerConfig, no_encoder_attn: bool = False
    ) -> nn.Module:
        return RecurrentDecoderLayer(cfg)


@register_model("selfkd_mhplstm")
class SelfKDMHPLSTM(SelfKDTransformer):
    @classmethod
    def build_decoder(
        cls, args: Namespace, tgt_dict: Dictionary, embed_tokens: nn.Embedding
    ) -> AutoregressiveDecoder:
        return RecurrentDecoder(TransformerConfig.from_namespace(args), tgt_dict, embed_tokens)


register_architectures(
    "selfkd_mhplstm",
    {name.replace("transformer", "mhplstm"): sizes for name, sizes in ARCHITECTURES.items()},
)
