"""A row-wise argsort that is fast on a CPU."""

import torch
from torch import Tensor


def argsort_rows(rows: Tensor) -> Tensor:
    """Return the indices that sort each row: (num_tokens, dim) -> (num_tokens, dim)."""
    dim = rows.size(-1)
    if rows.device.type != "cpu" or dim < 2:
        return rows.argsort(dim=-1)
    # numpy sorts integers with SIMD instructions, several times faster than any argsort.
    # So each value becomes a fixed-point number, with its index in the low-order bits.
    index_bits = (dim - 1).bit_length()
    keys = rows.abs()
    keys = torch.mul(rows, 2**30 / keys.amax(-1, keepdim=True), out=keys).int()
    keys.bitwise_and_(-1 << index_bits).bitwise_or_(torch.arange(dim, dtype=torch.int32))
    keys.numpy().sort(axis=-1)
    # The few rows in which two values quantise to the same key are sorted exactly.
    tied_rows = ((keys >> index_bits).diff().amin(-1) == 0).nonzero()[:, 0]
    order = keys.bitwise_and_((1 << index_bits) - 1).long()
    order[tied_rows] = torch.from_numpy(rows[tied_rows].numpy().argsort())
    return order
