"""The engine that runs a CTranslate2 export, on a GPU if CTranslate2 can use one."""

import logging
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from ..errors import UserError
from ..processes import count_available_cores
from ..text.dictionary import CONTROL_TOKENS
from ..text.manifest import Manifest
from .export_engine import ExportEngine
from .options import EngineOptions
from .subword_engine import Pieces, SearchResult

if TYPE_CHECKING:
    from ctranslate2 import AsyncScoringResult, Translator

logger = logging.getLogger(__name__)

PAD_TOKEN = "<blank>"  # CTranslate2's name for <pad>
MAX_BATCH_TOKENS = {"cpu": 2048, "cuda": 32_768}  # source tokens times the beam size
MAX_SCORING_TOKENS = {"cpu": 512, "cuda": 8192}  # of a batch's longer side
_CONTROL_TOKENS = {*CONTROL_TOKENS, PAD_TOKEN}
_COMPUTE_TYPES = {"auto": "default", "fp32": "float32", "bf16": "bfloat16"}


def import_ctranslate2() -> ModuleType:
    try:
        import ctranslate2
    except ImportError:
        raise UserError("this format needs CTranslate2: pip install ctranslate2") from None
    return ctranslate2


def _load_translator(directory: str, options: EngineOptions) -> tuple["Translator", str]:
    """Return the model and its device: a GPU, unless `options.cpu` or none can run the model."""
    ctranslate2, compute_type = import_ctranslate2(), _COMPUTE_TYPES[options.precision]
    if not options.cpu and ctranslate2.get_cuda_device_count():
        try:
            translator = ctranslate2.Translator(directory, "cuda", compute_type=compute_type)
            # CTranslate2 loads cuBLAS at the first matrix product, not in the constructor.
            translator.translate_batch([["<unk>"]], max_decoding_length=1)
            return translator, "cuda"
        except (RuntimeError, ValueError) as error:
            logger.warning("translating on the CPU, since CTranslate2 failed on the GPU: %s", error)
    # Inter-batch parallelism is faster than intra-batch parallelism. But each worker thread has
    # its own random state, so reproducible samples require a single worker.
    core_count = count_available_cores()
    try:
        translator = ctranslate2.Translator(
            directory,
            "cpu",
            compute_type=compute_type,
            inter_threads=1 if options.sampling else core_count,
            intra_threads=core_count if options.sampling else 1,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(f"CTranslate2 cannot run {directory}: {error}") from error
    return translator, "cpu"


class CTranslate2Engine(ExportEngine):
    format_name = "CTranslate2"

    def __init__(self, directory: Path, manifest: Manifest, options: EngineOptions) -> None:
        super().__init__(directory, manifest, options)
        self.model, self.device = _load_translator(str(directory), options)
        max_batch_tokens = max(1, MAX_BATCH_TOKENS[self.device] // options.beam_size)
        self._batch_options = {
            "max_batch_size": options.batch_size or max_batch_tokens,
            "batch_type": "examples" if options.batch_size else "tokens",
            "max_input_length": 0,
        }
        self._search_options = {
            "beam_size": options.beam_size,
            "num_hypotheses": 1 if options.sampling else options.nbest,
            "length_penalty": options.lenpen,
            "disable_unk": self.data_dir.has_byte_fallback,
        }
        if options.sampling:
            top_k = options.sampling_topk or 0  # 0 is the whole vocabulary
            self._search_options |= {
                "sampling_topk": top_k if top_k < manifest.dictionary_size else 0,
                "sampling_topp": options.sampling_topp or 1,
                "sampling_temperature": options.temperature or 1,
            }
        self._skip_tokens.add(PAD_TOKEN)

    def set_seed(self, seed: int) -> None:
        super().set_seed(seed)
        if self.options.sampling:  # a worker thread reads the seed only once, so start a new one
            self.model, self.device = _load_translator(str(self.data_dir.path), self.options)

    def search_pieces(self, sources: Sequence[Pieces]) -> list[list[SearchResult]]:
        """Return no scores: CTranslate2 renormalises them over the tokens that it may select."""
        max_lengths = [self.get_max_output_length(source) for source in sources]
        if self.options.sampling:
            import_ctranslate2().set_random_seed(self.draw_seed())
        results = self.model.translate_batch(
            list(map(_mask_control_tokens, sources)),
            max_decoding_length=max(max_lengths, default=1),
            **self._batch_options,
            **self._search_options,
        )
        return [
            [
                SearchResult(self._remove_special_tokens(pieces[:max_length]), None)
                for pieces in result.hypotheses
            ]
            for result, max_length in zip(results, max_lengths, strict=True)
        ]

    def compute_log_probs(self, pairs: Sequence[tuple[Pieces, Pieces]]) -> list[float]:
        sources, targets = ([_mask_control_tokens(pair[side]) for pair in pairs] for side in (0, 1))
        # CTranslate2 batches by source length only, so one long target would pad a whole batch.
        lengths = [max(map(len, pair)) + 1 for pair in pairs]
        results: dict[int, AsyncScoringResult] = {}
        for indices in self.iter_batches(lengths, MAX_SCORING_TOKENS[self.device]):
            batch = ([side[index] for index in indices] for side in (sources, targets))
            futures = self.model.score_batch(*batch, max_input_length=0, asynchronous=True)
            results.update(zip(indices, futures, strict=True))
        return [sum(results[index].result().log_probs) for index in range(len(pairs))]


def _mask_control_tokens(pieces: Pieces) -> list[str]:
    return ["<unk>" if piece in _CONTROL_TOKENS else piece for piece in pieces]
