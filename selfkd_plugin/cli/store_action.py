"""The argparse action for an option that may be given twice."""

from argparse import Action, ArgumentError, ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

# The metavars of string options that are not paths. Every other string option is treated as a
# path, so that a new option is protected by default.
_SETTING_METAVARS = "LANG", "SYSTEM"


class StoreAction(Action):
    """argparse's default action, except that it never drops a file argument.

    A repeated list of files is extended, and a second single file is rejected. For a setting, such
    as a number or a choice, the last value wins.
    """

    _last_namespace: Namespace | None = None

    def __call__(
        self,
        parser: ArgumentParser,
        namespace: Namespace,
        values: str | Sequence[object] | None,
        option_string: str | None = None,
    ) -> None:
        previous = vars(namespace).get(self.dest, [])
        if self._last_namespace is namespace and self._is_path_option() and values != previous:
            if self.nargs not in ("+", "*"):
                raise ArgumentError(self, f"given twice, as {previous} and {values}; give it once")
            values = [*previous, *(values or [])]
        self._last_namespace = namespace
        setattr(namespace, self.dest, values)

    def _is_path_option(self) -> bool:
        is_text = self.type in (None, str, Path) and self.choices is None
        return is_text and self.metavar not in _SETTING_METAVARS
