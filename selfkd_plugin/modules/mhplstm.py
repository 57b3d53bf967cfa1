"""The multi-head highly parallelised LSTM of Xu et al. (2021), which replaces self-attention.

    s_t = sum_{k<t} i_k            v_t = [i_t ; LN(s_t)]
    g_t, f_t = sigmoid(LN(W_g v_t))
    c_t = f_t c_{t-1} + g_t W_2 ReLU(LN(W_1 v_t))
    o_t = sigmoid(LN(W_o [i_t ; c_t])) c_t

Each head has a separate W. Each LN computes its statistics over all heads.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.dtypes import upcast_to_fp32
from .dropout import Dropout
from .layout import PackedLayout
from .linear import HeadLinear, Linear
from .norm import build_norm


class MHPLSTM(nn.Module):
    def __init__(self, dim: int, num_heads: int, dropout: Dropout, num_languages: int) -> None:
        super().__init__()
        head_dim = dim // num_heads
        self.num_heads = num_heads
        self.dropout_module = dropout
        self.in_proj = Linear(dim, dim)
        self.out_proj = Linear(dim, dim)
        self.gates = HeadLinear(num_heads, 2 * head_dim, 2 * head_dim)
        self.fc1 = HeadLinear(num_heads, 2 * head_dim, 4 * head_dim)
        self.fc2 = HeadLinear(num_heads, 4 * head_dim, head_dim)
        self.output_gate = HeadLinear(num_heads, 2 * head_dim, head_dim)
        self.sum_norm = build_norm(dim, num_languages)
        self.output_norm = build_norm(dim, num_languages)
        self.gates_norm = build_norm(2 * dim, num_languages)
        self.hidden_norm = build_norm(4 * dim, num_languages)
        self.first_cell = nn.Parameter(torch.zeros(dim))
        for projection in self.in_proj, self.out_proj:
            nn.init.xavier_uniform_(projection.weight)
            nn.init.zeros_(projection.bias)

    def get_initial_state(self) -> Tensor:
        """Return the prefix sum and the cell state before the first token: (2, dim)."""
        cell = upcast_to_fp32(self.first_cell)
        return torch.stack([torch.zeros_like(cell), cell])

    def forward(
        self, x: Tensor, layout: PackedLayout, bias: None, state: Tensor | None = None
    ) -> Tensor:
        """(num_tokens, dim) -> (num_tokens, dim)

        `state`, (2, num_tokens, dim), is advanced in place by one decoding step; only `layout`'s
        language ids are used then. `bias` exists to match the signature of SelfAttention.
        """
        inputs = self.in_proj(x)
        sums = _compute_prefix_sums(inputs, layout) if state is None else state[0].to(inputs.dtype)
        v = self._concat_per_head(inputs, self.sum_norm(sums, layout))
        gates = self.gates_norm(self.gates(v), layout).sigmoid_()
        gates = gates.view(len(x), self.num_heads, 2, -1)
        input_gate, forget_gate = (gate.flatten(1) for gate in gates.unbind(2))
        hidden = self.dropout_module(self.hidden_norm(self.fc1(v), layout).relu_())
        cell_input = input_gate * self.fc2(hidden)
        if state is None:
            padded = (layout.to_left_aligned(upcast_to_fp32(y)) for y in (forget_gate, cell_input))
            cells = _CellScanFunction.apply(*padded, upcast_to_fp32(self.first_cell))
            cell = layout.merge_heads(cells[:, None])
        else:
            state[0].add_(inputs)
            cell = torch.addcmul(cell_input, forget_gate, state[1], out=state[1])
        cell = cell.to(inputs.dtype)
        output_gate = self.output_gate(self._concat_per_head(inputs, cell))
        return self.out_proj(self.output_norm(output_gate, layout).sigmoid_() * cell)

    def _concat_per_head(self, first: Tensor, second: Tensor) -> Tensor:
        """2 x (num_tokens, heads * head_dim) -> (num_tokens, heads * 2 * head_dim)"""
        parts = [x.to(first.dtype).view(len(x), self.num_heads, -1) for x in (first, second)]
        return torch.cat(parts, 2).flatten(1)


def _compute_prefix_sums(x: Tensor, layout: PackedLayout) -> Tensor:
    """Return the exclusive prefix sums of each sentence. `bmm` is far faster than `cumsum`."""
    lower_triangle = x.new_ones(layout.seq_len, layout.seq_len).tril_(-1)
    sums = torch.bmm(lower_triangle.expand(layout.batch_size, -1, -1), layout.to_left_aligned(x))
    return layout.merge_heads(sums[:, None])


class _CellScanFunction(torch.autograd.Function):
    """c_t = f_t c_{t-1} + x_t on (batch, seq_len, dim), with one kernel a step in each pass."""

    @staticmethod
    def forward(ctx: Any, forget_gates: Tensor, inputs: Tensor, first_cell: Tensor) -> Tensor:
        cells, cell = torch.empty_like(inputs), first_cell
        steps = zip(forget_gates.unbind(1), inputs.unbind(1), cells.unbind(1), strict=True)
        for forget_gate, x, out in steps:
            cell = torch.addcmul(x, forget_gate, cell, out=out)
        ctx.save_for_backward(forget_gates, cells, first_cell)
        return cells

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        forget_gates, cells, first_cell = ctx.saved_tensors
        grad_cells = grad_output.clone()  # the loop adds the gradient through later cells
        step_grads, step_gates = grad_cells.unbind(1), forget_gates.unbind(1)
        for t in range(len(step_grads) - 1, 0, -1):
            step_grads[t - 1].addcmul_(step_gates[t], step_grads[t])
        grad_gates = torch.empty_like(grad_cells)
        torch.mul(step_grads[0], first_cell, out=grad_gates[:, 0])
        torch.mul(grad_cells[:, 1:], cells[:, :-1], out=grad_gates[:, 1:])
        return grad_gates, grad_cells, (step_grads[0] * step_gates[0]).sum(0)
