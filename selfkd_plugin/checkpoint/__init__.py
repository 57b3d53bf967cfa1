"""Checkpoint files and their metadata: loading, saving, comparison and repair."""
