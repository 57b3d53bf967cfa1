"""Connectionist temporal classification (CTC) on the logits of the target's tokens only.

`scores` is (batch, positions, 1 + target length): column 0 is the blank, and column 1 + j is
`target[:, j]`. Every alignment emits one symbol per position, so the posteriors and the best
alignment do not depend on the normalisation of `scores`. All tensors are left-aligned.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .lattice import AlignmentPosteriors


def _get_repeat_mask(target: Tensor) -> Tensor:
    """Return (batch, target length): True where a token equals its predecessor."""
    return F.pad(target[:, 1:] == target[:, :-1], (1, 0))


def get_ctc_alignable_mask(target: Tensor, lengths: Tensor, target_lengths: Tensor) -> Tensor:
    """Return (batch,): whether `lengths` fits each token, and a blank between equal neighbours."""
    is_token = torch.arange(target.size(1), device=target.device) < target_lengths[:, None]
    return target_lengths + (_get_repeat_mask(target) & is_token).sum(1) <= lengths


def compute_ctc_posteriors(
    scores: Tensor, target: Tensor, lengths: Tensor, target_lengths: Tensor
) -> AlignmentPosteriors:
    """Run the forward-backward pass. torch's CTC kernel copies both lengths to the host."""
    columns = torch.arange(1, target.size(1) + 1, device=target.device)
    labels = (columns * ~_get_repeat_mask(target)).cummax(1).values  # equal neighbours share one
    is_position = torch.arange(scores.size(1), device=scores.device) < lengths[:, None]
    is_alignable = get_ctc_alignable_mask(target, lengths, target_lengths)
    with torch.enable_grad():
        scores = scores.detach().requires_grad_()
        # torch's gradient is right only after a log_softmax, so the normaliser is added back.
        log_probs = scores.log_softmax(2).transpose(0, 1)
        nll = F.ctc_loss(
            log_probs, labels, lengths, target_lengths, reduction="none", zero_infinity=True
        )
        log_likelihood = ((scores.logsumexp(2) * is_position).sum(1) - nll) * is_alignable
        (posteriors,) = torch.autograd.grad(log_likelihood.sum(), scores)
    return AlignmentPosteriors(log_likelihood.detach(), posteriors)


@torch.no_grad()
def find_best_ctc_alignment(
    scores: Tensor, target: Tensor, lengths: Tensor, target_lengths: Tensor
) -> Tensor:
    """Return each position's state, (batch, positions): 2j + 1 at token j, 2j at a blank before it.

    Padding repeats the last state. The states of a pair with no alignment are arbitrary.
    """
    device = scores.device
    states = torch.arange(2 * target.size(1) + 1, device=device)
    state_scores = scores[:, :, get_state_columns(states)].unbind(1)
    skip_bias = torch.full_like(state_scores[0], -torch.inf)
    skip_bias[:, 1::2].masked_fill_(~_get_repeat_mask(target), 0)
    is_padding = torch.arange(scores.size(1), device=device)[:, None] >= lengths

    best, offsets = state_scores[0].masked_fill(states > 1, -torch.inf), []
    for position in range(1, scores.size(1)):
        shifted = F.pad(best, (2, 0), value=-torch.inf)
        maxima = torch.stack([best, shifted[:, 1:-1], shifted[:, :-2] + skip_bias], 2).max(2)
        best = torch.where(
            is_padding[position, :, None], best, maxima.values + state_scores[position]
        )
        offsets.append(maxima.indices.masked_fill_(is_padding[position, :, None], 0))

    last_token = 2 * target_lengths[:, None] - 1
    path = [last_token + (best.gather(1, last_token + 1) > best.gather(1, last_token))]
    for offset in reversed(offsets):
        path.append((path[-1] - offset.gather(1, path[-1])).clamp_min_(0))
    return torch.cat(path[::-1], 1)


def get_state_columns(states: Tensor) -> Tensor:
    """Return the column of `scores` that each state emits."""
    return (states + 1) // 2 * (states % 2)


def get_token_positions(states: Tensor, num_tokens: int) -> Tensor:
    """Return (batch, num_tokens): the first position at which `states` emits each token."""
    token_states = 2 * torch.arange(num_tokens, device=states.device) + 1
    return (states[:, :, None] < token_states).sum(1).clamp_max_(states.size(1) - 1)
