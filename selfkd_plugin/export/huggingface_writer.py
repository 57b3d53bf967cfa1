"""Writing a model as a stock architecture of Hugging Face Transformers."""

import logging
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from fairseq.models import FairseqDecoder, FairseqEncoder
from fairseq.models.transformer import TransformerModel
from fairseq.modules import SinusoidalPositionalEmbedding
from torch import Tensor

from ..errors import UserError, format_flag_name
from ..inference.fairseq_engine import FairseqEngine
from ..inference.huggingface_export_engine import check_transformers_installed
from ..inference.options import EngineOptions
from ..models.transformer import get_upstream_only_flags
from ..text.directions import get_language_tag_indices
from .huggingface_tokenizer import build_tokenizer

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

logger = logging.getLogger(__name__)

SUPPORTS_INT8 = False

# fairseq's --activation-fn -> Transformers' `activation_function`.
_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_accurate": "gelu_new",
    "gelu_fast": "gelu_new",
    "relu_squared": "relu2",
    "swish": "swish",
    "tanh": "tanh",
    "linear": "linear",
}
# These compute fairseq's sinusoidal positions. The others load a table.
_SINUSOIDAL_MODEL_TYPES = "fsmt", "m2m_100"
_STACKS = "encoder", "decoder"


def list_unsupported_flags(model: TransformerModel) -> list[str]:
    cfg = model.cfg
    flags = list(get_upstream_only_flags(cfg))
    for name in "adaptive_input", "scale_attn", "scale_fc", "scale_heads", "scale_resids":
        if getattr(cfg, name, False):
            flags.append(format_flag_name(name))
    if cfg.decoder.normalize_before and model.decoder.layer_norm is None:
        flags.append("--no-decoder-final-norm")
    for name in "normalize_before", "embed_dim":
        option_names = f"encoder_{name}", f"decoder_{name}"
        if getattr(cfg, option_names[0]) != getattr(cfg, option_names[1]):
            flags.append(" different from ".join(map(format_flag_name, option_names)))
    if model.decoder.project_in_dim or model.decoder.project_out_dim:
        flags.append("--decoder-input-dim or --decoder-output-dim")
    if str(cfg.activation_fn) not in _ACTIVATIONS:
        flags.append(f"--activation-fn {cfg.activation_fn}")
    if model.encoder.dictionary.symbols != model.decoder.dictionary.symbols:
        flags.append("separate source and target dictionaries (no --joined-dictionary)")
    return flags


def write_model(
    engine: FairseqEngine, directory: Path, subword_path: Path | None, int8: bool
) -> None:
    check_transformers_installed()
    if engine.uses_moses:
        raise UserError(
            "--format huggingface cannot store the Moses tokeniser; pass --no-moses to export a "
            "model that takes tokenised text, or use another --format"
        )
    if subword_path is None:
        raise UserError("--format huggingface needs --subword-model, to write the tokeniser")
    _write_tokenizer(engine, directory, subword_path)
    exported_model = convert_model(engine.models[0])
    exported_model.generation_config = _build_generation_config(engine)
    if exported_model.config.model_type == "fsmt":
        exported_model.config.langs = [engine.data_dir.source, engine.data_dir.target]
    exported_model.save_pretrained(directory)
    for path in directory.glob("*.safetensors"):  # written with mode 0600, whatever the umask
        shutil.copymode(subword_path, path)
    if exported_model.config.model_type == "marian":
        logger.warning(
            "this model is exported as Marian, whose save_pretrained omits the position tables: "
            "it translates exactly, but a copy that Transformers saves does not"
        )


@torch.no_grad()
def convert_model(model: TransformerModel) -> "PreTrainedModel":
    """Return a Transformers model that computes the same logits as `model`."""
    from transformers import AutoModelForSeq2SeqLM

    exported_model = AutoModelForSeq2SeqLM.from_config(_build_config(model)).eval()
    weights = model.state_dict()
    for name, tensor in exported_model.state_dict().items():
        # The parameters of the stacks have fairseq's names.
        name = name.removeprefix("model.")
        if name.endswith("embed_positions.weight"):
            if exported_model.config.model_type not in _SINUSOIDAL_MODEL_TYPES:
                stack = getattr(model, name.partition(".")[0])
                _copy_position_table(stack, tensor, exported_model.config.max_position_embeddings)
        elif name == "shared.weight":
            tensor.copy_(weights["encoder.embed_tokens.weight"])
        elif name == "lm_head.weight":
            tensor.copy_(weights["decoder.output_projection.weight"])
        elif name != "final_logits_bias":
            tensor.copy_(weights[name])
    if exported_model.config.model_type == "marian":
        exported_model._keys_to_ignore_on_save = set()  # the position tables
    return exported_model


def _select_model_type(model: TransformerModel) -> str:
    is_pre_norm = model.cfg.encoder.normalize_before
    if model.encoder.layernorm_embedding is not None:
        return "mbart" if is_pre_norm else "bart"
    positions = model.encoder.embed_positions, model.decoder.embed_positions
    if all(isinstance(module, SinusoidalPositionalEmbedding) for module in positions):
        return "m2m_100" if is_pre_norm else "fsmt"
    return "pegasus" if is_pre_norm else "marian"


def _build_config(model: TransformerModel) -> "PreTrainedConfig":
    from transformers import AutoConfig

    cfg, model_type, dictionary = model.cfg, _select_model_type(model), model.decoder.dictionary
    embeddings = model.encoder.embed_tokens, model.decoder.embed_tokens
    is_tied = all(x.weight is model.decoder.output_projection.weight for x in embeddings)
    options: dict[str, object] = {
        "d_model": cfg.encoder.embed_dim,
        "activation_function": _ACTIVATIONS[str(cfg.activation_fn)],
        "scale_embedding": not cfg.no_scale_embedding,
        "tie_word_embeddings": is_tied,
        "max_position_embeddings": max(model.max_positions()),
        "dropout": cfg.dropout,
        "attention_dropout": cfg.attention_dropout,
        "activation_dropout": cfg.activation_dropout or cfg.relu_dropout or 0.0,
        **_get_special_token_ids(model),
    }
    for stack in _STACKS:
        stack_cfg = getattr(cfg, stack)
        options[f"{stack}_layers"] = len(getattr(model, stack).layers)
        options[f"{stack}_attention_heads"] = stack_cfg.attention_heads
        options[f"{stack}_ffn_dim"] = stack_cfg.ffn_embed_dim
        options[f"{stack}_layerdrop"] = float(stack_cfg.layerdrop)
    if model_type == "fsmt":
        # With `use_cache`, FSMT's `forward` applies no causal mask. `generate` sets it by itself.
        options.update(src_vocab_size=len(dictionary), tgt_vocab_size=len(dictionary))
        options.update(use_cache=False)
    else:
        options.update(vocab_size=len(dictionary))
    return AutoConfig.for_model(model_type, **options)


def _get_special_token_ids(model: TransformerModel) -> dict[str, int]:
    dictionary = model.decoder.dictionary
    eos_names = "eos_token_id", "decoder_start_token_id", "forced_eos_token_id"
    token_ids = {"bos_token_id": dictionary.bos(), "pad_token_id": dictionary.pad()}
    return token_ids | dict.fromkeys(eos_names, dictionary.eos())


def _copy_position_table(
    stack: FairseqEncoder | FairseqDecoder, table: Tensor, max_positions: int
) -> None:
    """Fill the last `max_positions` rows of `table`. BART and mBART skip two leading rows."""
    table.zero_()
    if stack.embed_positions is not None:
        tokens = torch.full((1, stack.max_positions()), stack.padding_idx + 1)
        table[-max_positions:][: tokens.size(1)] = stack.embed_positions(tokens)[0]


def _build_generation_config(engine: FairseqEngine) -> "GenerationConfig":
    from transformers import GenerationConfig

    dictionary, defaults = engine.task.tgt_dict, EngineOptions()
    suppressed_ids = [dictionary.pad(), *_get_tag_ids(engine)]
    if engine.data_dir.has_byte_fallback:
        suppressed_ids.append(dictionary.unk())
    # Both lengths count the decoder's start token, and `max_length` counts EOS too.
    return GenerationConfig(
        num_beams=defaults.beam,
        length_penalty=defaults.lenpen,
        early_stopping=True,
        min_length=2,
        max_length=engine.max_target_length + 2,
        suppress_tokens=suppressed_ids,
        use_cache=True,
        **_get_special_token_ids(engine.models[0]),
    )


def _get_tag_ids(engine: FairseqEngine) -> list[int]:
    return list(get_language_tag_indices(engine.task.src_dict.symbols)) if engine.directions else []


def _write_tokenizer(engine: FairseqEngine, directory: Path, subword_path: Path) -> None:
    from transformers import PreTrainedTokenizerFast

    symbols = engine.task.src_dict.symbols
    tags = [symbols[index] for index in _get_tag_ids(engine)]
    PreTrainedTokenizerFast(
        tokenizer_object=build_tokenizer(subword_path, symbols, tags),
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
        split_special_tokens=True,  # "</s>" in a text is text
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        model_max_length=engine.models[0].max_positions()[0],
    ).save_pretrained(directory)
