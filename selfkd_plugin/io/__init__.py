"""Atomic writes, locks, output path checks and typed JSON. No module imports torch."""
