"""Fused operators. Only this package has kernels that differ by device."""
