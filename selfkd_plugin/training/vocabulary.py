"""Fine-tuning on another dictionary: moving each token's parameters to its new index."""

import logging
import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..checkpoint.compatibility import ModelSignature, check_dictionaries
from ..errors import UserError
from ..modules.language_transform import LanguageTransform
from ..modules.norm import LanguageNorm
from ..text.dictionary import is_padding_symbol
from ..text.directions import get_language_tag_indices

logger = logging.getLogger(__name__)

# The state-dict keys that have one row for each token, in fairseq's translation models.
_TOKEN_KEYS = {
    "source": re.compile(r"encoder\.embed_tokens\.weight"),
    "target": re.compile(
        r"decoder\.(embed_out|(embed_tokens|output_projection|fc_out|fc3)\.(weight(_[gv])?|bias))"
    ),
}


def check_mappable(checkpoint: ModelSignature, command: ModelSignature) -> None:
    """Raise UserError if the dictionaries differ and the rows cannot be matched by token."""
    is_adaptive = any(command.settings.get(f"adaptive_{x}") for x in ("softmax_cutoff", "input"))
    is_known = checkpoint.dictionaries.keys() >= command.dictionaries.keys()
    if is_known and not is_adaptive:
        return
    try:
        check_dictionaries(checkpoint, command)
    except UserError as error:
        cause = (
            "--adaptive-softmax-cutoff groups tokens by index"
            if is_adaptive
            else "it stores no dictionaries, and the data directory that it records lacks them"
        )
        raise UserError(f"{error}; its embeddings cannot be mapped by token: {cause}") from error
    if not is_known:
        logger.warning(
            "%s stores no dictionaries and its data directory no longer has them, "
            "so only their sizes were checked",
            checkpoint.name,
        )


def map_vocabulary(
    weights: dict[str, Tensor],
    checkpoint: ModelSignature,
    command: ModelSignature,
    model: nn.Module,
) -> None:
    """Reorder the rows in `weights`. A new token keeps its initial row in `model`."""
    initial = model.state_dict()
    for side, old_symbols in checkpoint.dictionaries.items():
        new_symbols = command.dictionaries.get(side, old_symbols)
        if new_symbols == old_symbols:
            continue
        for key in filter(_TOKEN_KEYS[side].fullmatch, initial):
            _map_rows(weights, key, initial[key], old_symbols, new_symbols)
        if side == "source":
            old_tags, new_tags = (
                [s[i] for i in get_language_tag_indices(s)] for s in (old_symbols, new_symbols)
            )
            for key in _get_language_keys(model):
                _map_rows(weights, key, initial[key], old_tags, new_tags)
        tokens = {symbol for symbol in new_symbols if not is_padding_symbol(symbol)}
        new_count = len(tokens.difference(old_symbols))
        logger.info(
            "%s has another %s dictionary: %d tokens are mapped, %d new tokens are initialised",
            *(checkpoint.name, side, len(tokens) - new_count, new_count),
        )


def _get_language_keys(model: nn.Module) -> list[str]:
    """Return the state-dict keys that have one row for each language tag."""
    return [
        key
        for name, module in model.named_modules()
        if isinstance(module, LanguageNorm | LanguageTransform)
        for key, _ in module.named_parameters(name)
    ]


def _map_rows(
    weights: dict[str, Tensor],
    key: str,
    initial: Tensor,
    old_symbols: Sequence[str],
    new_symbols: Sequence[str],
) -> None:
    """Replace `weights[key]`. A tensor of an unexpected shape is left for loading to reject."""
    if key not in weights or weights[key].shape != (len(old_symbols), *initial.shape[1:]):
        return
    old_indices = {symbol: index for index, symbol in enumerate(old_symbols)}
    indices = torch.tensor([old_indices.get(symbol, -1) for symbol in new_symbols])
    mapped = initial.to("cpu", weights[key].dtype, copy=True)
    mapped[indices >= 0] = weights[key][indices[indices >= 0]]
    weights[key] = mapped
