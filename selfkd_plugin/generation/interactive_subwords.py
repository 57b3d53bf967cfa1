"""The data directory's subword model, in the form of a fairseq `--bpe` encoder."""

from collections.abc import Container, Sequence

from ..text.fairseq_output import decode_byte_pieces
from ..text.reading import normalize_line
from ..text.subwords import SubwordModel


class InteractiveSubwords:
    """Encodes raw lines for fairseq-interactive, and passes encoded lines through."""

    def __init__(
        self, subwords: SubwordModel, symbols: Container[str], has_post_process: bool
    ) -> None:
        self.subwords, self.symbols = subwords, symbols
        self.has_post_process = has_post_process
        self.is_buffer_encoded = False

    def begin_buffer(self, lines: Sequence[str]) -> None:
        """If all `lines` are already encoded, `decode` returns pieces, as fairseq's task does."""
        self.is_buffer_encoded = {self._is_encoded(line) for line in lines if line} == {True}

    def encode(self, line: str) -> str:
        line = line.removeprefix("\ufeff")
        if self._is_encoded(line):
            return line
        return " ".join(self.subwords.encode([normalize_line(line)])[0])

    def decode(self, text: str) -> str:
        if self.has_post_process:  # the pieces are already joined
            return decode_byte_pieces(text)
        return text if self.is_buffer_encoded else self.subwords.decode(text.split())

    def _is_encoded(self, line: str) -> bool:
        """Return whether most tokens are dictionary symbols, one of them with a subword marker."""
        tokens = line.split()
        known_tokens = [token for token in tokens if token in self.symbols]
        has_marker = any(
            token.startswith("\u2581") or token.endswith("@@") for token in known_tokens
        )
        return has_marker and 2 * len(known_tokens) > len(tokens)
