"""The log-probability that autoregressive fairseq models give to known targets."""

import math
from collections.abc import Sequence

import torch
from fairseq.models import BaseFairseqModel
from torch import Tensor

from ..models.transformer import SelfKDTransformer
from ..modules.layout import PackedLayout


@torch.no_grad()
def compute_log_probs(
    models: Sequence[BaseFairseqModel], source: Tensor, target: Tensor, pad: int, eos: int
) -> list[float]:
    """Return the log-probability of each row of `target`, which is right-padded and ends in EOS.

    An ensemble averages the probabilities of each token, as in beam search.
    """
    layout = PackedLayout(target != pad)
    tokens, log_probs = layout.pack(target), []
    for model in models:
        if isinstance(model, SelfKDTransformer):  # skips the padding, and chunks the logits
            encoder_output = model.encoder.encode(source)[0]
            logits = model.decoder.forward_teacher_forced(tokens, layout, encoder_output)
            log_probs.append(logits.gather_log_probs(tokens))
            continue
        prev_output_tokens = target.roll(1, 1).masked_fill(target == pad, pad)
        prev_output_tokens[:, 0] = eos
        output = model(source, (source != pad).sum(1), prev_output_tokens)
        distributions = model.get_normalized_probs(output, log_probs=True)
        log_probs.append(layout.pack(distributions.gather(2, target[..., None])[..., 0]))
    mean_log_probs = torch.stack(log_probs).float().logsumexp(0) - math.log(len(models))
    return layout.sum_per_sentence(mean_log_probs).tolist()
