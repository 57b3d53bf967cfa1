"""Multi-head attention on packed tokens, with the parameters and initialisation of fairseq's."""

import torch
from torch import Tensor, nn

from ..ops.matmul import linear
from .cache import KVCache
from .dropout import Dropout
from .layout import BatchLayout, DenseLayout, EncoderOutput
from .linear import Linear


class Attention(nn.Module):
    """The projections and dropout shared by self-, positional and cross-attention."""

    def __init__(
        self, embed_dim: int, num_heads: int, dropout: float, key_dim: int, has_bias: bool = True
    ) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.dropout_module = Dropout(dropout, module_name="MultiheadAttention")
        # fairseq's creation order, which fixes the initial values and the optimiser state's order.
        self.k_proj = Linear(key_dim, embed_dim, has_bias)
        self.v_proj = Linear(key_dim, embed_dim, has_bias)
        self.q_proj = Linear(embed_dim, embed_dim, has_bias)
        self.out_proj = Linear(embed_dim, embed_dim, has_bias)
        gain = 2**-0.5 if key_dim == embed_dim else 1.0
        for projection in self.k_proj, self.v_proj, self.q_proj:
            nn.init.xavier_uniform_(projection.weight, gain=gain)
        nn.init.xavier_uniform_(self.out_proj.weight)
        if has_bias:
            nn.init.zeros_(self.out_proj.bias)

    def attend(
        self,
        layout: BatchLayout,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        causal: bool = False,
        need_scores: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Call `layout.compute_attention` with this module's dropout."""
        return layout.compute_attention(q, k, v, bias, causal, self.dropout_module, need_scores)


def _concat_parameters(*projections: nn.Linear) -> tuple[Tensor, Tensor | None]:
    """Return the weight and bias that compute all `projections` in one matrix product."""
    bias = None if projections[0].bias is None else torch.cat([p.bias for p in projections])
    return torch.cat([p.weight for p in projections]), bias


def _apply_projections(x: Tensor, *projections: nn.Linear) -> Tensor:
    """Return the concatenated outputs. A CPU copies the outputs or the weights, the smaller."""
    if x.device.type == "cpu" and len(x) < x.size(1):
        return torch.cat([projection(x) for projection in projections], 1)
    return linear(x, *_concat_parameters(*projections))


class SelfAttention(Attention):
    def __init__(
        self, embed_dim: int, num_heads: int, dropout: float, causal: bool, has_bias: bool = True
    ) -> None:
        super().__init__(embed_dim, num_heads, dropout, embed_dim, has_bias)
        self.causal = causal

    def get_qkv_parameters(self) -> tuple[Tensor, Tensor | None]:
        """Return the concatenated weight and bias of the query, key and value projections."""
        return _concat_parameters(self.q_proj, self.k_proj, self.v_proj)

    def forward(
        self, x: Tensor, layout: BatchLayout, bias: Tensor | None, cache: KVCache | None = None
    ) -> Tensor:
        """(num_tokens, dim) -> (num_tokens, dim). With `cache`, `x` is one step of every beam."""
        if cache is None:
            qkv = _apply_projections(x, self.q_proj, self.k_proj, self.v_proj)
            q, k, v = layout.split_heads(qkv, 3, self.num_heads)
            x, _ = self.attend(layout, q, k, v, bias, self.causal)
        else:
            q, k, v = layout.split_heads(linear(x, *cache.qkv_parameters), 3, self.num_heads)
            x, _ = self.attend(layout, q, *cache.append(k, v), cache.beam_ancestor_mask)
        return self.out_proj(layout.merge_heads(x))


class PositionalAttention(Attention):
    """Queries and keys come from the positional embeddings, values from the hidden states."""

    def forward(
        self, x: Tensor, layout: BatchLayout, bias: Tensor, position_table: Tensor
    ) -> Tensor:
        """(num_tokens, dim) -> (num_tokens, dim). `position_table` is (seq_len, dim)."""
        qk = _apply_projections(position_table, self.q_proj, self.k_proj)
        q, k = DenseLayout(1, layout.seq_len).split_heads(qk, 2, self.num_heads)
        (v,) = layout.split_heads(self.v_proj(x), 1, self.num_heads)
        q, k = q.expand_as(v).contiguous(), k.expand_as(v).contiguous()
        x, _ = self.attend(layout, q, k, v, bias)
        return self.out_proj(layout.merge_heads(x))


class CrossAttention(Attention):
    def project_keys_and_values(self, encoder_output: EncoderOutput) -> list[Tensor]:
        """Return the keys and the values, each (target sentences, heads, src_len, head_dim)."""
        kv = _apply_projections(encoder_output.hidden_states, self.k_proj, self.v_proj)
        return [
            encoder_output.repeat_for_candidates(x)
            for x in encoder_output.layout.split_heads(kv, 2, self.num_heads)
        ]

    def forward(
        self,
        x: Tensor,
        layout: BatchLayout,
        keys: Tensor,
        values: Tensor,
        key_padding_bias: Tensor | None,
        need_scores: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """Return (num_tokens, dim), and with `need_scores` each head's pre-softmax scores."""
        (q,) = layout.split_heads(self.q_proj(x), 1, self.num_heads)
        x, scores = self.attend(layout, q, keys, values, key_padding_bias, need_scores=need_scores)
        return self.out_proj(layout.merge_heads(x)), scores
