"""Loading a Hugging Face sequence-to-sequence model, and running it on batches of token ids."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import UserError
from .batching import iter_length_batches
from .options import EngineOptions

MAX_BATCH_TOKENS = {"cpu": 4096, "cuda": 16_384}  # source tokens times hypotheses per source
MAX_SCORING_TOKENS = 1024  # a batch's logits are kept, over up to 256,000 entries
DEFAULT_MAX_POSITIONS = 512  # for a model with relative positions

TokenIds = list[int]


@contextmanager
def wrap_model_load_errors(name: str) -> Iterator[None]:
    """Convert a failure to load the model `name` into a UserError."""
    shows_progress = transformers.logging.is_progress_bar_enabled()
    if Path(name).is_dir():  # only a download takes long enough for a progress bar
        transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # each of the libraries underneath has its own error types
        cause = str(error).strip().partition("\n")[0]
        subject = name if Path(name).is_dir() else f"{name} is not a local path, and it"
        raise UserError(f"{subject} cannot be loaded as a Hugging Face model: {cause}") from error
    finally:
        if shows_progress:
            transformers.logging.enable_progress_bar()


class HuggingFaceModel:
    """A model and its tokeniser. Code from the model's repository is never run."""

    def __init__(self, name: str, options: EngineOptions) -> None:
        self.options = options
        is_cuda = torch.cuda.is_available() and not options.cpu
        self.device = torch.device("cuda" if is_cuda else "cpu")
        has_fast_bf16 = is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        uses_bf16 = options.precision == "bf16" or (options.precision == "auto" and has_fast_bf16)
        self._load(name, torch.bfloat16 if uses_bf16 else torch.float32)

        self.config = self.module.config
        positions = getattr(self.config, "max_position_embeddings", DEFAULT_MAX_POSITIONS)
        self.max_source_positions: int = min(positions, self.tokenizer.model_max_length)
        self.max_target_length: int = positions - 3  # the start token, a language token and EOS
        generation_config = self.module.generation_config
        generation_config.max_length = None  # `generate` sets a limit for each batch
        eos_ids = generation_config.eos_token_id
        self.eos_ids: TokenIds = eos_ids if isinstance(eos_ids, list) else [eos_ids]

    def _load(self, name: str, dtype: torch.dtype) -> None:
        with wrap_model_load_errors(name):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            if type(config) not in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
                raise ValueError(f"{config.model_type} is not a sequence-to-sequence architecture")
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
            self.module = transformers.AutoModelForSeq2SeqLM.from_pretrained(
                name, config=config, dtype=dtype, trust_remote_code=False
            )
        self.module.to(self.device).eval()

    def _get_decoder_prefix(self, target_token_id: int | None) -> TokenIds:
        """Return the decoder's input before the first token of text."""
        config = self.module.generation_config
        if target_token_id is not None and isinstance(self.tokenizer, transformers.MBartTokenizer):
            return [target_token_id]  # the 25-language mBART
        start_id = config.decoder_start_token_id
        forced_id = config.forced_bos_token_id if target_token_id is None else target_token_id
        prefix = [config.bos_token_id if start_id is None else start_id]
        return prefix if forced_id is None else [*prefix, forced_id]

    def _get_search_options(self) -> dict[str, object]:
        options = self.options
        search: dict[str, object] = {
            "num_beams": options.beam_size,
            "num_return_sequences": options.nbest,
            "do_sample": options.sampling,
            "length_penalty": options.lenpen if options.beam_size > 1 else 1.0,
            "early_stopping": options.beam_size > 1,
        }
        if options.sampling:
            search["top_k"] = options.sampling_topk or 0  # Transformers' default is 50
            search["top_p"] = float(options.sampling_topp or 1)
            search["temperature"] = float(options.temperature or 1)
        return search

    @torch.inference_mode()
    def generate(
        self, sources: list[TokenIds], limits: list[int], target_token_id: int | None, seed: int
    ) -> list[list[TokenIds]]:
        """Return `nbest` outputs for each source, without EOS, and cut at its entry in `limits`."""
        nbest, prefix = self.options.nbest, self._get_decoder_prefix(target_token_id)
        max_tokens = MAX_BATCH_TOKENS[self.device.type] // max(nbest, self.options.beam_size)
        outputs: list[list[TokenIds]] = [[] for _ in sources]
        is_cuda = self.device.type == "cuda"
        with torch.random.fork_rng([torch.cuda.current_device()] if is_cuda else []):
            (torch.cuda if is_cuda else torch.default_generator).manual_seed(seed)
            for indices in self._iter_batches(list(map(len, sources)), max_tokens):
                input_ids, attention_mask = self._pad([sources[index] for index in indices])
                rows = self.module.generate(
                    input_ids=input_ids,
                    attention_mask=attention_mask,
                    decoder_start_token_id=prefix[0],
                    forced_bos_token_id=prefix[1] if len(prefix) > 1 else None,
                    max_new_tokens=len(prefix) + max(limits[index] for index in indices),
                    **self._get_search_options(),
                )
                for row_index, row in enumerate(rows[:, len(prefix) :].tolist()):
                    index = indices[row_index // nbest]
                    tokens = takewhile(lambda token: token not in self.eos_ids, row)
                    outputs[index].append(list(tokens)[: limits[index]])
        return outputs

    @torch.inference_mode()
    def compute_log_probs(
        self, pairs: list[tuple[TokenIds, TokenIds]], target_token_id: int | None
    ) -> list[float]:
        """Return the log-probability of each pair's target and EOS, given its source."""
        prefix, log_probs = self._get_decoder_prefix(target_token_id), [0.0] * len(pairs)
        lengths = [max(map(len, pair)) + 1 for pair in pairs]
        for indices in self._iter_batches(lengths, MAX_SCORING_TOKENS):
            input_ids, attention_mask = self._pad([pairs[index][0] for index in indices])
            targets = [pairs[index][1] for index in indices]
            labels, label_mask = self._pad([[*target, self.eos_ids[0]] for target in targets])
            logits = self.module(
                input_ids=input_ids,
                attention_mask=attention_mask,
                decoder_input_ids=self._pad([prefix + target for target in targets])[0],
                use_cache=False,
            ).logits[:, len(prefix) - 1 :]
            token_log_probs = logits.float().log_softmax(-1).gather(2, labels[..., None])[..., 0]
            sums = token_log_probs.where(label_mask.bool(), 0).sum(1).tolist()
            for index, log_prob in zip(indices, sums, strict=True):
                log_probs[index] = log_prob
        return log_probs

    def _pad(self, rows: Sequence[TokenIds]) -> tuple[Tensor, Tensor]:
        """Return right-padded token ids and their attention mask, each (batch, max_length)."""
        tensors = [torch.tensor(row) for row in rows]
        token_ids = pad_sequence(tensors, True, self.tokenizer.pad_token_id or 0)
        mask = pad_sequence([torch.ones_like(tensor) for tensor in tensors], True)
        return token_ids.to(self.device), mask.to(self.device)

    def _iter_batches(self, lengths: list[int], max_tokens: int) -> Iterator[list[int]]:
        return iter_length_batches(lengths, max_tokens, self.options.batch_size)
