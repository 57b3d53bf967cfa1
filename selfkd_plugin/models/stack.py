"""The embedding and layer loop shared by the packed encoder and decoder."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from threading import Lock
from typing import TypeVar

import torch
from fairseq.models.transformer import TransformerConfig
from fairseq.modules import LayerDropModuleList
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..modules.dropout import Dropout
from ..modules.layout import BatchLayout
from ..modules.norm import build_norm

LayerOutput = TypeVar("LayerOutput")

# fairseq replaces a sinusoidal table that is too short, and another thread could shorten it again.
_POSITION_TABLE_LOCK = Lock()


class PackedStack:
    """A mixin for fairseq's encoder and decoder, which set the attributes declared here."""

    cfg: TransformerConfig
    layers: LayerDropModuleList  # or a plain nn.ModuleList, without LayerDrop
    embed_tokens: nn.Embedding
    embed_positions: nn.Module | None
    version: Tensor
    layernorm_embedding: nn.Module | None
    layer_norm: nn.Module | None
    dropout_module: nn.Module
    embed_scale: float
    padding_idx: int

    def replace_dropout_and_norms(self, module_name: str) -> None:
        """Replace the dropout and the norms that fairseq's constructor built."""
        self.dropout_module = Dropout(self.cfg.dropout, module_name=module_name)
        for attribute in "layernorm_embedding", "layer_norm":
            if (norm := getattr(self, attribute)) is not None:
                num_languages = getattr(self.cfg, "norm_languages", 0)
                setattr(self, attribute, build_norm(len(norm.weight), num_languages))

    def get_language_ids(self, src_tokens: Tensor) -> Tensor | None:
        """Return the target language ids, (batch,), from each first non-padding token."""
        if (first_tag := getattr(self.cfg, "first_tag", None)) is None:
            return None
        tag_positions = (src_tokens != self.padding_idx).byte().argmax(1, keepdim=True)
        return src_tokens.gather(1, tag_positions)[:, 0] - first_tag

    def embed(self, tokens: Tensor, layout: BatchLayout, positions: Tensor, seq_len: int) -> Tensor:
        """(num_tokens,) -> (num_tokens, dim). `positions` are in [0, seq_len)."""
        return self.add_positional_embeddings(
            self.lookup_embeddings(tokens), layout, positions, seq_len
        )

    def lookup_embeddings(self, tokens: Tensor) -> Tensor:
        return self.embed_tokens(tokens) * self.embed_scale

    def get_position_table(self, seq_len: int) -> Tensor:
        """Return the positional embeddings, (seq_len, dim)."""
        assert self.embed_positions is not None
        dummy_tokens = torch.full((1, seq_len), self.padding_idx + 1, device=self.version.device)
        with _POSITION_TABLE_LOCK:
            return self.embed_positions(dummy_tokens)[0]

    def add_positional_embeddings(
        self, x: Tensor, layout: BatchLayout, positions: Tensor, seq_len: int
    ) -> Tensor:
        """Turn the token embeddings `x` into the first layer's input."""
        if (projection := getattr(self, "project_in_dim", None)) is not None:
            x = projection(x)
        if self.embed_positions is not None:
            x = x + self.get_position_table(seq_len).index_select(0, positions)
        if self.layernorm_embedding is not None:
            x = self.layernorm_embedding(x, layout)
        return self.dropout_module(x)

    def enumerate_layers(self, depth: int | None = None) -> Iterator[tuple[int, nn.Module]]:
        """Yield the layers that LayerDrop keeps, each with its number in the stack (1-based).

        With `depth`, only the first `depth` layers of the stack are candidates.
        """
        numbers = {layer: number for number, layer in enumerate(self.layers.children(), 1)}
        numbered_layers = ((numbers[layer], layer) for layer in self.layers)
        return (item for item in numbered_layers if depth is None or item[0] <= depth)

    def run_layer(self, layer: Callable[..., LayerOutput], *inputs: object) -> LayerOutput:
        if not (self.cfg.checkpoint_activations and torch.is_grad_enabled()):
            return layer(*inputs)
        # fairseq's checkpoint_wrapper loses the layer's gradients when the embeddings are frozen.
        with torch.autograd.graph.save_on_cpu() if self.cfg.offload_activations else nullcontext():
            return checkpoint(layer, *inputs, use_reentrant=False)

    def apply_final_norm(self, x: Tensor, layout: BatchLayout) -> Tensor:
        """Apply the final LayerNorm, where the stack has one."""
        return x if self.layer_norm is None else self.layer_norm(x, layout)
