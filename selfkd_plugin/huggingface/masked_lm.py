"""BERT as a conditional masked language model of `[CLS] source [SEP] target [SEP]`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import UserError
from ..inference.huggingface_model import wrap_model_load_errors
from ..losses.bert_kd import TopLogits

MASK_PROBABILITY = 0.15
NUM_MASKING_PASSES = 7

BertPair = tuple[list[int], list[int]]  # the source's and the target's ids, each ending in [SEP]


class MaskedLMBatch(NamedTuple):
    """Both shapes are (batch, seq_len), padded on the right."""

    input_ids: Tensor
    segment_ids: Tensor  # 0 up to the first [SEP], 1 after it, and -1 at padding

    @property
    def target_mask(self) -> Tensor:
        return self.segment_ids == 1


class ConditionalMaskedLM:
    """A cased BERT and its tokeniser. Code from the model's repository is never run."""

    def __init__(self, name: str, device: torch.device, uses_bf16: bool = False) -> None:
        with wrap_model_load_errors(name):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            if config.model_type != "bert" or config.type_vocab_size < 2:
                raise ValueError(f"{config.model_type} is not a BERT with two segment embeddings")
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
            self.module = transformers.BertForMaskedLM.from_pretrained(
                name, config=config, dtype=torch.float32
            )
        if getattr(self.tokenizer, "do_lower_case", True):
            raise UserError(f"--model {name} must have a cased WordPiece tokeniser")
        self.device, self.uses_bf16 = device, uses_bf16
        self.max_positions: int = config.max_position_embeddings
        self.module.to(device)

    def collate(self, pairs: Sequence[BertPair]) -> MaskedLMBatch:
        tokenizer = self.tokenizer
        rows = [
            torch.tensor([tokenizer.cls_token_id, *source, *target]) for source, target in pairs
        ]
        segments = [torch.tensor([0] * (1 + len(s)) + [1] * len(t)) for s, t in pairs]
        return MaskedLMBatch(
            pad_sequence(rows, True, tokenizer.pad_token_id).to(self.device),
            pad_sequence(segments, True, -1).to(self.device),
        )

    def compute_logits(self, batch: MaskedLMBatch, mask: Tensor) -> Tensor:
        """Replace the tokens at `mask` by [MASK], and return their logits: (count, vocab_size)."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bf16):
            hidden_states = self.module.bert(
                input_ids=batch.input_ids.masked_fill(mask, self.tokenizer.mask_token_id),
                attention_mask=batch.segment_ids >= 0,
                token_type_ids=batch.segment_ids.clamp_min(0),
            ).last_hidden_state
            return self.module.cls(hidden_states[mask]).float()

    def compute_loss(self, batch: MaskedLMBatch) -> tuple[Tensor, int]:
        """Mask random target tokens, and return their summed NLL and their number."""
        is_drawn = torch.rand(batch.input_ids.shape).to(self.device) < MASK_PROBABILITY
        mask = is_drawn & batch.target_mask
        logits = self.compute_logits(batch, mask)
        return F.cross_entropy(logits, batch.input_ids[mask], reduction="sum"), len(logits)

    @torch.no_grad()
    def compute_top_logits(
        self, batch: MaskedLMBatch, is_candidate: Tensor, count: int
    ) -> TopLogits:
        """Return the `count` highest logits of each target token, in row-major order, on the CPU.

        Pass j masks the target positions equal to j modulo NUM_MASKING_PASSES. Tokens at which
        `is_candidate`, (vocab_size,), is False get the logit -inf.
        """
        pass_indices = (batch.target_mask.cumsum(1) - 1) % NUM_MASKING_PASSES
        token_ids = batch.input_ids.new_zeros(*batch.input_ids.shape, count)
        logits = token_ids.float()
        for pass_index in range(NUM_MASKING_PASSES):
            mask = batch.target_mask & (pass_indices == pass_index)
            candidate_logits = self.compute_logits(batch, mask).where(is_candidate, -torch.inf)
            logits[mask], token_ids[mask] = candidate_logits.topk(count)
        return TopLogits(token_ids[batch.target_mask].cpu(), logits[batch.target_mask].cpu())
