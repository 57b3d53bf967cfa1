"""Rewriting --normalize-residual and --no-projection-bias as options of fairseq's Transformer."""

from fairseq.models.transformer import TransformerModel
from torch import nn

from ..errors import format_flag_name
from ..models.stack import PackedStack
from ..modules.linear import Linear

# In execution order. An encoder layer lacks the second.
_LAYER_NORM_NAMES = "self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm"


def list_unconvertible_flags(model: TransformerModel) -> list[str]:
    """Return the flags with which a --normalize-residual model has no post-norm equivalent."""
    if not getattr(model.cfg, "normalize_residual", False):
        return []
    return [
        f"--normalize-residual and {format_flag_name(name)}"
        for name in ("layernorm_embedding", "no_decoder_final_norm")
        if getattr(model.cfg, name, False)
    ]


def convert_to_upstream_network(model: TransformerModel) -> None:
    """Give `model` the parameters and config of fairseq's, in place. Eval outputs are unchanged."""
    cfg = model.cfg
    if getattr(cfg, "normalize_residual", False):
        for stack in model.encoder, model.decoder:
            _convert_to_post_norm(stack)
        cfg.normalize_residual = cfg.encoder.normalize_before = cfg.decoder.normalize_before = False
        cfg.layernorm_embedding = True
    if getattr(cfg, "no_projection_bias", False):
        for module in model.modules():
            if isinstance(module, Linear) and module.bias is None:
                module.bias = nn.Parameter(module.weight.new_zeros(module.out_features))
        cfg.no_projection_bias = False


def _convert_to_post_norm(stack: PackedStack) -> None:
    """Move each LayerNorm to the end of the preceding block, and the first to the embeddings."""
    attributes: list[tuple[object, str]] = [(stack, "layernorm_embedding")]
    for layer in stack.layers.children():
        attributes += [(layer, name) for name in _LAYER_NORM_NAMES if hasattr(layer, name)]
        layer.normalize_before = layer.normalize_residual = False
    attributes.append((stack, "layer_norm"))
    norms = [getattr(module, name) for module, name in attributes[1:]]
    for (module, name), norm in zip(attributes, [*norms, None], strict=True):
        setattr(module, name, norm)
