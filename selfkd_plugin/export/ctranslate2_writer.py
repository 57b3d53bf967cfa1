"""Writing a model in CTranslate2's format."""

from pathlib import Path

import torch
from fairseq.models.transformer import TransformerModel

from ..errors import format_flag_name
from ..inference.ctranslate2_engine import PAD_TOKEN, import_ctranslate2
from ..inference.fairseq_engine import FairseqEngine
from ..models.transformer import get_upstream_only_flags

SUPPORTS_INT8 = True

# fairseq's --activation-fn -> the member of `ctranslate2.specs.Activation`.
_ACTIVATIONS = {
    "relu": "RELU",
    "gelu": "GELU",
    "gelu_accurate": "GELUTanh",
    "gelu_fast": "GELUTanh",
    "swish": "SWISH",
}


def list_unsupported_flags(model: TransformerModel) -> list[str]:
    cfg = model.cfg
    flags = list(get_upstream_only_flags(cfg))
    for name in "no_token_positional_embeddings", "no_decoder_final_norm", "adaptive_input":
        if getattr(cfg, name, False):
            flags.append(format_flag_name(name))
    for name in "attention_heads", "normalize_before", "embed_dim":
        option_names = f"encoder_{name}", f"decoder_{name}"
        if getattr(cfg, option_names[0]) != getattr(cfg, option_names[1]):
            flags.append(" different from ".join(map(format_flag_name, option_names)))
    if model.decoder.project_in_dim or model.decoder.project_out_dim:
        flags.append("--decoder-input-dim or --decoder-output-dim")
    if str(cfg.activation_fn) not in _ACTIVATIONS:
        flags.append(f"--activation-fn {cfg.activation_fn}")
    return flags


@torch.no_grad()
def write_model(
    engine: FairseqEngine, directory: Path, subword_path: Path | None, int8: bool
) -> None:
    specs = import_ctranslate2().specs
    from ctranslate2.converters import fairseq as converter

    model, cfg = engine.models[0], engine.models[0].cfg
    spec = specs.TransformerSpec.from_config(
        (cfg.encoder.layers, cfg.decoder.layers),
        cfg.encoder.attention_heads,
        pre_norm=cfg.encoder.normalize_before,
        activation=specs.Activation[_ACTIVATIONS[str(cfg.activation_fn)]],
        layernorm_embedding=cfg.layernorm_embedding,
    )
    # The converter reads only parameters, whose names are the same in the plugin's layers.
    converter.set_transformer_encoder(spec.encoder, model.encoder)
    converter.set_transformer_decoder(spec.decoder, model.decoder)
    for register_vocabulary, dictionary in (
        (spec.register_source_vocabulary, engine.task.src_dict),
        (spec.register_target_vocabulary, engine.task.tgt_dict),
    ):
        symbols = list(dictionary.symbols)
        symbols[dictionary.pad()] = PAD_TOKEN
        register_vocabulary(symbols)
    spec.config.decoder_start_token, spec.config.add_source_eos = spec.config.eos_token, True
    spec.validate()
    spec.optimize(quantization="int8" if int8 else None)
    spec.save(str(directory))
