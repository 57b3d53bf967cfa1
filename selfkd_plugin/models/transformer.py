"""`selfkd_transformer`: fairseq's Transformer, with the same weights, computed on packed tokens."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

from fairseq import utils
from fairseq.data import Dictionary
from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerConfig, TransformerModel, base_architecture
from fairseq.tasks import FairseqTask
from omegaconf import DictConfig
from torch import nn

from ..errors import UserError, format_flag_name
from ..losses.self_distillation import LayerOutputs
from ..losses.soft_targets import LazyLogits
from ..modules.initialization import initialize_embedding, initialize_linear_layers
from ..modules.layout import EncoderOutput
from ..modules.varlen import ModelInputs
from ..text.directions import get_language_tag_indices
from .decoder import AutoregressiveDecoder, PackedDecoder
from .encoder import PackedEncoder

# Options of fairseq's Transformer that the packed layers do not implement.
UPSTREAM_ONLY_OPTIONS = (
    "adaptive_softmax_cutoff",
    "base_layers",
    "cross_self_attention",
    "decoder_xformers_att_config",
    "encoder_xformers_att_config",
    "no_cross_attention",
    "quant_noise_pq",
    "quant_noise_scalar",
)

MULTILINGUAL_TASK = "selfkd_multilingual_translation"
LANGUAGE_AWARE_OPTIONS = {
    "norm": "give every LayerNorm a gain and a bias for each target language",
    "transform": "multiply the encoder's output by a matrix for each target language",
}
# The options that together give the network of Xu et al. (2025).
NETWORK_OPTIONS = {
    "normalize_residual": "each block computes y = LN(x), then y + dropout(F(y)); each stack ends "
    "in a LayerNorm. Implies --encoder-normalize-before and --decoder-normalize-before",
    "no_projection_bias": "no bias in attention or in the feed-forward block's second layer",
    "fan_in_init": "initialise matrices from U(+-1/sqrt(fan_in)), token embeddings from "
    "U(+-sqrt(2/(vocabulary size + dim))), and biases to 0",
}


def get_upstream_only_flags(args: Namespace | DictConfig) -> list[str]:
    """Return the flags set in the model config `args` that require fairseq's layers."""
    return [format_flag_name(name) for name in UPSTREAM_ONLY_OPTIONS if getattr(args, name, None)]


def convert_to_namespace(args: Namespace | DictConfig) -> Namespace:
    """TransformerConfig keeps the plugin's options from a Namespace, but not from a DictConfig."""
    if isinstance(args, DictConfig):
        return Namespace(**{str(key): value for key, value in args.items()})
    return args


@dataclass
class PackedOutput:
    """The output of a forward pass, with one row for each non-padding token."""

    logits: LazyLogits
    encoder_layer_outputs: LayerOutputs
    decoder_layer_outputs: LayerOutputs
    encoder_output: EncoderOutput


class PackedModel(TransformerModel):
    """A model with a PackedEncoder, and the config checks that every PackedDecoder needs."""

    def __init__(self, args: Namespace, encoder: PackedEncoder, decoder: PackedDecoder) -> None:
        super().__init__(args, encoder, decoder)
        for name in NETWORK_OPTIONS:  # argparse omits a model's flag that was not given
            setattr(self.cfg, name, bool(getattr(args, name, False)))

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        for name, help_text in NETWORK_OPTIONS.items():
            parser.add_argument(format_flag_name(name), action="store_true", help=help_text)

    @classmethod
    def build_model(cls, args: Namespace, task: FairseqTask) -> "PackedModel":
        base_architecture(args)
        if flags := get_upstream_only_flags(args):
            raise UserError(
                f"the selfkd architectures do not support {flags[0]}; use fairseq's "
                "--arch transformer, which also trains with self-distillation"
            )
        for stack in "encoder", "decoder":
            dim = getattr(args, f"{stack}_embed_dim")
            num_heads = getattr(args, f"{stack}_attention_heads")
            if dim % num_heads:
                raise UserError(
                    f"--{stack}-embed-dim ({dim}) must be a multiple of "
                    f"--{stack}-attention-heads ({num_heads})"
                )
        if getattr(args, "normalize_residual", False):
            args.encoder_normalize_before = args.decoder_normalize_before = True
        if any(getattr(args, name, False) for name in NETWORK_OPTIONS):
            args = convert_to_namespace(args)
        model = super().build_model(args, task)
        if model.cfg.fan_in_init:
            initialize_linear_layers(model)
        return model

    @classmethod
    def build_embedding(
        cls, args: Namespace, dictionary: Dictionary, embed_dim: int, path: str | None = None
    ) -> nn.Embedding:
        embedding = super().build_embedding(args, dictionary, embed_dim)
        if getattr(args, "fan_in_init", False):
            initialize_embedding(embedding)
        if path:
            utils.load_embedding(utils.parse_embedding(path), dictionary, embedding)
        return embedding

    @classmethod
    def build_encoder(
        cls, args: Namespace, src_dict: Dictionary, embed_tokens: nn.Embedding
    ) -> PackedEncoder:
        return PackedEncoder(TransformerConfig.from_namespace(args), src_dict, embed_tokens)

    # fairseq calls these two methods on every step, while a GPU waits. The inherited ones take
    # milliseconds.

    def train(self, mode: bool = True) -> "PackedModel":
        if self.training == mode and all(m.training == mode for m in _list_submodules(self)):
            return self
        return super().train(mode)

    def set_num_updates(self, num_updates: int) -> None:
        for module in _list_submodules(self):
            module_class: type = module.__class__
            if (method := _get_set_num_updates(module_class)) is not None:
                method(module, num_updates)


def _list_submodules(root: nn.Module) -> list[nn.Module]:
    """Return the descendants of `root`, without the names that `nn.Module.modules` builds."""
    modules = [root]
    for module in modules:  # the list grows during the loop
        modules += [child for child in module._modules.values() if child is not None]
    return modules[1:]


@cache
def _get_set_num_updates(module_class: type) -> Callable[[nn.Module, int], None] | None:
    return getattr(module_class, "set_num_updates", None)


@register_model("selfkd_transformer")
class SelfKDTransformer(PackedModel):
    supports_objective = True

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        for name, help_text in LANGUAGE_AWARE_OPTIONS.items():
            parser.add_argument(f"--language-aware-{name}", action="store_true", help=help_text)

    @classmethod
    def build_model(cls, args: Namespace, task: FairseqTask) -> "PackedModel":
        has_language_tags = getattr(task, "prepends_language_tag", False)
        if getattr(args, "task", None) == MULTILINGUAL_TASK and not has_language_tags:
            raise UserError(f"this model needs --task {MULTILINGUAL_TASK}")
        for name in LANGUAGE_AWARE_OPTIONS:
            if getattr(args, f"language_aware_{name}", False):
                if not has_language_tags:
                    raise UserError(f"--language-aware-{name} needs --task {MULTILINGUAL_TASK}")
                tags = get_language_tag_indices(task.source_dictionary.symbols)
                args.first_tag = tags.start
                setattr(args, f"{name}_languages", len(tags))
        return super().build_model(args, task)

    @classmethod
    def build_decoder(
        cls, args: Namespace, tgt_dict: Dictionary, embed_tokens: nn.Embedding
    ) -> AutoregressiveDecoder:
        return AutoregressiveDecoder(TransformerConfig.from_namespace(args), tgt_dict, embed_tokens)

    def forward(
        self,
        *args: object,
        objective: Callable[["SelfKDTransformer"], object] | None = None,
        **kwargs: object,
    ) -> object:
        """Return the output of fairseq's Transformer, or `objective(self)`.

        `objective` runs here because DDP requires every use of a parameter inside `forward`.
        """
        return super().forward(*args, **kwargs) if objective is None else objective(self)

    def forward_packed(self, inputs: ModelInputs) -> PackedOutput:
        encoder_output, encoder_layer_outputs, _ = self.encoder.encode(
            inputs.src_tokens, inputs.source_layout
        )
        decoder_output = self.decoder.decode(
            inputs.prev_output_tokens, inputs.target_layout, encoder_output
        )
        logits = self.decoder.get_lazy_logits(decoder_output)
        return PackedOutput(
            logits, encoder_layer_outputs, decoder_output.layer_outputs, encoder_output
        )


def make_width_config(dim: int, ffn_dim: int, num_heads: int) -> dict[str, int]:
    # The decoder's widths follow the encoder's, as in fairseq.
    return {
        "encoder_embed_dim": dim,
        "encoder_ffn_embed_dim": ffn_dim,
        "encoder_attention_heads": num_heads,
        "decoder_attention_heads": num_heads,
    }


_PRE_NORM = {"encoder_normalize_before": True, "decoder_normalize_before": True}

# The overrides of each architecture, relative to Transformer base.
ARCHITECTURES: dict[str, Mapping[str, float]] = {
    "selfkd_transformer": {},
    "selfkd_transformer_tiny": {
        **make_width_config(128, 256, 4),
        "encoder_layers": 4,
        "decoder_layers": 4,
    },
    "selfkd_transformer_iwslt_de_en": make_width_config(512, 1024, 4),
    "selfkd_transformer_wmt_en_de": {},
    "selfkd_transformer_shallow": {"encoder_layers": 3, "decoder_layers": 3},
    "selfkd_transformer_deep12": {"encoder_layers": 12, **_PRE_NORM},
    "selfkd_transformer_deep18": {"encoder_layers": 18, **_PRE_NORM},
    "selfkd_transformer_big": {**make_width_config(1024, 4096, 16), "dropout": 0.3},
}


def register_architectures(model: str, architectures: Mapping[str, Mapping[str, object]]) -> None:
    for name, defaults in architectures.items():
        register_model_architecture(model, name)(partial(_apply_defaults, defaults))


def _apply_defaults(defaults: Mapping[str, object], args: Namespace | DictConfig) -> None:
    """Under Hydra `args` is a config, in which omegaconf 2.0 reads every missing key as None."""
    user_values = vars(convert_to_namespace(args))
    resolved = Namespace(**{"base_layers": 0, **defaults, **user_values})
    base_architecture(resolved)
    for key, value in vars(resolved).items():
        setattr(args, key, value)


register_architectures("selfkd_transformer", ARCHITECTURES)
