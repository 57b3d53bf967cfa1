"""The base class of the engines that run an export without fairseq."""

from pathlib import Path

from ..errors import UserError, format_flag_name
from ..text.dictionary import CONTROL_TOKENS, is_padding_symbol
from ..text.directions import format_language_tag
from ..text.manifest import Manifest
from .options import EngineOptions
from .subword_engine import Pieces, SubwordEngine


class ExportEngine(SubwordEngine):
    format_name: str

    def __init__(self, directory: Path, manifest: Manifest, options: EngineOptions) -> None:
        names = [name for name in ("ema", "shortlist") if getattr(options, name)]
        if names := names or options.list_nat_options():
            raise UserError(
                f"a {self.format_name} export does not support {format_flag_name(names[0])}"
            )
        super().__init__(directory, manifest.settings["directions"], options)
        if not self.directions and self.data_dir.source != manifest.source:
            raise UserError(f"{directory} translates {manifest.source} to {manifest.target}")
        self.max_source_length, self.max_target_length = manifest.settings["limits"]
        self.max_source_length -= len(self.corpus_tags)
        self._skip_tokens = {*CONTROL_TOKENS, *self.data_dir.tags.values()} - {"<unk>"}
        for direction in self.directions:
            self._skip_tokens.update(map(format_language_tag, direction))

    def _remove_special_tokens(self, pieces: Pieces) -> list[str]:
        return [
            piece
            for piece in pieces
            if not (piece in self._skip_tokens or is_padding_symbol(piece))
        ]
