"""Storing the teacher's highest logits, as tokens of the student."""

from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from ...data.teacher_logits import TOP_LOGIT_COUNT, TeacherLogitsFile
from ...huggingface.masked_lm import ConditionalMaskedLM
from ...io.atomic import atomic_file
from ...losses.bert_kd import TopLogits
from ...training.precision import has_fast_bf16
from .corpus import BertCorpus


def load_teacher(name: str, cpu: bool) -> ConditionalMaskedLM:
    device = torch.device("cuda" if torch.cuda.is_available() and not cpu else "cpu")
    return ConditionalMaskedLM(name, device, has_fast_bf16(device))


def write_teacher_logits(
    model: ConditionalMaskedLM, corpus: BertCorpus, max_tokens: int, path: Path
) -> None:
    """Write the highest logits among the word pieces that occur in the targets of `corpus`.

    The student may have a piece both with and without a preceding space. The reference's piece is
    stored as the reference's token, and any other as its more frequent token.
    """
    student_ids = torch.from_numpy(corpus.build_student_id_table(model.module.config.vocab_size))
    is_candidate = (student_ids >= 0).to(model.device)
    batches = corpus.list_batches(max_tokens, model.max_positions)
    with atomic_file(path) as temp_path:
        logits_file = TeacherLogitsFile.create(temp_path, corpus.target.sizes)
        for indices in tqdm(batches, "storing logits", leave=False, disable=None):
            batch = model.collate(corpus.read_pairs(indices))
            bert_ids, logits = model.compute_top_logits(batch, is_candidate, TOP_LOGIT_COUNT)
            is_reference = bert_ids == batch.input_ids[batch.target_mask].cpu()[:, None]
            reference_tokens = torch.tensor(corpus.read_target_tokens(indices))[:, None]
            # An id that is no candidate has the logit -inf, and occurs only if there are too few.
            tokens = reference_tokens.where(is_reference, student_ids[bert_ids].clamp_min(0))
            logits_file.write(np.array(indices), TopLogits(tokens, logits))
