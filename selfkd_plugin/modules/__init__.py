"""Layers on packed tensors, which have one row for each non-padding token."""
