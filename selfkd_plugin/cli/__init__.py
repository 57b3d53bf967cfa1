"""The `selfkd` command: arguments and printing only."""
