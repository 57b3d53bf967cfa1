"""The lifecycle of a training run: its start, its checkpoints and its end."""
