"""Fine-tuning BERT as a conditional masked language model, with checkpoints."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from ...checkpoint.files import atomic_checkpoint_path, wrap_load_errors
from ...errors import UserError
from ...huggingface.masked_lm import ConditionalMaskedLM
from .corpus import BertCorpus
from .options import TeacherOptions

logger = logging.getLogger(__name__)

SAVE_INTERVAL = 1000  # in updates
DEFAULT_EPOCHS, MAX_DEFAULT_UPDATES = 10, 100_000
WARMUP_FRACTION, WEIGHT_DECAY, MAX_GRADIENT_NORM = 0.05, 0.01, 1.0


@dataclass
class TeacherTrainer:
    """The masks and the dropout of an update depend on the seed and its number alone."""

    model: ConditionalMaskedLM
    train: BertCorpus
    valid: BertCorpus
    options: TeacherOptions
    checkpoint_path: Path

    def run_training(self) -> None:
        """Train from `checkpoint_path`, if it exists, and leave the model in eval mode."""
        module, options = self.model.module, self.options
        batches = self.train.list_batches(options.max_tokens, self.model.max_positions)
        updates = options.updates or min(DEFAULT_EPOCHS * len(batches), MAX_DEFAULT_UPDATES)
        optimizer = torch.optim.AdamW(module.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
        start = self._load_checkpoint(optimizer) if self.checkpoint_path.exists() else 0
        logger.info("fine-tuning for %d updates; an epoch has %d", updates, len(batches))
        self._log_validation_loss(start)
        for update in tqdm(range(start, updates), "fine-tuning", leave=False, disable=None):
            epoch, position = divmod(update, len(batches))
            if position == 0 or update == start:
                order = np.random.default_rng([options.seed, epoch]).permutation(len(batches))
            torch.manual_seed(options.seed + update)
            optimizer.param_groups[0]["lr"] = options.lr * _compute_lr_factor(update, updates)
            self._run_update(optimizer, batches[order[position]])
            if (update + 1) % SAVE_INTERVAL == 0 or update + 1 == updates:
                self._log_validation_loss(update + 1)
                self._save_checkpoint(optimizer, update + 1)
        module.eval().zero_grad()

    def _run_update(self, optimizer: torch.optim.Optimizer, indices: list[int]) -> None:
        module = self.model.module.train()
        loss, count = self.model.compute_loss(self.model.collate(self.train.read_pairs(indices)))
        optimizer.zero_grad()
        (loss / max(count, 1)).backward()
        if not torch.nn.utils.clip_grad_norm_(module.parameters(), MAX_GRADIENT_NORM).isfinite():
            raise UserError(f"fine-tuning diverged with --lr {self.options.lr}; choose a lower one")
        optimizer.step()

    @torch.no_grad()
    def _log_validation_loss(self, update_count: int) -> None:
        self.model.module.eval()
        torch.manual_seed(self.options.seed)  # the same masks in every validation
        total_loss, total_count = 0.0, 0
        for indices in self.valid.list_batches(self.options.max_tokens, self.model.max_positions):
            batch = self.model.collate(self.valid.read_pairs(indices))
            loss, count = self.model.compute_loss(batch)
            total_loss, total_count = total_loss + float(loss), total_count + count
        logger.info(
            "update %d: validation NLL %.3f bits on %d masked tokens",
            *(update_count, total_loss / max(total_count, 1) / math.log(2), total_count),
        )

    def _save_checkpoint(self, optimizer: torch.optim.Optimizer, update_count: int) -> None:
        state = {
            "model": self.model.module.state_dict(),
            "optimizer": optimizer.state_dict(),
            "num_updates": update_count,
        }
        with atomic_checkpoint_path(self.checkpoint_path) as path, path.open("wb") as file:
            torch.save(state, file)

    def _load_checkpoint(self, optimizer: torch.optim.Optimizer) -> int:
        with wrap_load_errors(self.checkpoint_path):
            state = torch.load(self.checkpoint_path, "cpu", weights_only=True)
            self.model.module.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            return state["num_updates"]


def _compute_lr_factor(update: int, updates: int) -> float:
    """A linear warm-up, and then a linear decay that would reach 0 after the last update."""
    warmup_updates = math.ceil(WARMUP_FRACTION * updates)
    return min((update + 1) / warmup_updates, (updates - update) / (updates - warmup_updates + 1))
