"""Fused Adam, Muon and EMA."""
