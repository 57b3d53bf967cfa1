"""The engine that runs the directory from `selfkd export --format huggingface`."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from ..errors import UserError
from ..text.dictionary import CONTROL_TOKENS, EOS, UNK, read_symbols
from ..text.manifest import Manifest
from .export_engine import ExportEngine
from .options import EngineOptions
from .subword_engine import Pieces, SearchResult


def check_transformers_installed() -> None:
    if find_spec("transformers") is None:
        raise UserError("this format needs Transformers: pip install transformers")


class HuggingFaceExportEngine(ExportEngine):
    """Runs `HuggingFaceModel` on the export's own subwords, instead of its tokeniser's."""

    format_name = "Hugging Face"

    def __init__(self, directory: Path, manifest: Manifest, options: EngineOptions) -> None:
        super().__init__(directory, manifest, options)
        check_transformers_installed()
        from .huggingface_model import HuggingFaceModel

        # `SubwordEngine` repeats a source for each of its samples.
        model_options = replace(options, nbest=1) if options.sampling else options
        self.model = HuggingFaceModel(str(directory), model_options)
        symbols = read_symbols(self.data_dir.get_dictionary_path(self.data_dir.source))
        self._symbols = [*CONTROL_TOKENS, *symbols]
        self._token_ids = {symbol: i for i, symbol in enumerate(symbols, len(CONTROL_TOKENS))}

    def search_pieces(self, sources: Sequence[Pieces]) -> list[list[SearchResult]]:
        """Return no scores: `generate` has none for greedy search, and tempers those of samples."""
        source_ids = [[*self._encode_pieces(source), EOS] for source in sources]
        limits = list(map(self.get_max_output_length, sources))
        outputs = self.model.generate(source_ids, limits, None, self.draw_seed())
        return [list(map(self._build_result, nbest)) for nbest in outputs]

    def compute_log_probs(self, pairs: Sequence[tuple[Pieces, Pieces]]) -> list[float]:
        encode = self._encode_pieces
        id_pairs = [([*encode(source), EOS], encode(target)) for source, target in pairs]
        return self.model.compute_log_probs(id_pairs, None)

    def _encode_pieces(self, pieces: Pieces) -> list[int]:
        return [self._token_ids.get(piece, UNK) for piece in pieces]

    def _build_result(self, token_ids: list[int]) -> SearchResult:
        pieces = [self._symbols[token_id] for token_id in token_ids]
        return SearchResult(self._remove_special_tokens(pieces), None)
