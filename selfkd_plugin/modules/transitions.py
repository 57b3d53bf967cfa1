"""The edge probabilities of a Directed Acyclic Transformer."""

import torch
from torch import Tensor, nn

from ..ops.dtypes import disable_autocast, upcast_to_fp32
from .layout import PackedLayout
from .linear import Linear

# Finite, since the softmax of a row of -inf is NaN, and the last vertex has no successor.
MASKED_SCORE = -1e9


class TransitionPredictor(nn.Module):
    """E(u, v) = sum_h g_u[h] softmax_{v > u}(q_u[h] . k_v[h] / sqrt(head_dim))."""

    def __init__(self, embed_dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.qk_proj = Linear(2 * embed_dim, 2 * embed_dim)
        self.gate_proj = Linear(2 * embed_dim, num_heads)

    def forward(self, states: Tensor, position_table: Tensor, layout: PackedLayout) -> Tensor:
        """Return log E in fp32, (batch, seq_len, seq_len), which is -inf unless u < v < length.

        `states` is (num_vertices, dim), and `position_table` (seq_len, dim).
        """
        positions = position_table.index_select(0, layout.positions).to(states.dtype)
        x = torch.cat([states, positions], 1)
        q, k = layout.split_heads(upcast_to_fp32(self.qk_proj(x)), 2, self.num_heads)
        log_gates = layout.to_left_aligned(upcast_to_fp32(self.gate_proj(x)).log_softmax(1))
        is_masked = ~layout.left_aligned_mask[:, None].expand(-1, layout.seq_len, -1).triu(1)
        with disable_autocast(states.device):
            scores = (q * q.size(-1) ** -0.5) @ k.mT  # (batch, heads, seq_len, seq_len)
        log_probs = scores.masked_fill_(is_masked[:, None], MASKED_SCORE).log_softmax(-1)
        mixture = (log_probs + log_gates.mT[..., None]).logsumexp(1)
        return mixture.masked_fill(is_masked, -torch.inf)
