"""The exception for invalid user input, and the formatting of flag names in its messages."""


class UserError(Exception):
    """Invalid input or flags. The message is one line that names the parameter and its value."""


def format_flag_name(name: str) -> str:
    """Return the command-line flag for the config field `name`: `max_tokens` -> `--max-tokens`."""
    return "--" + name.replace("_", "-")
