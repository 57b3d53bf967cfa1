"""The dynamic programmes of the Directed Acyclic Transformer (Huang et al. 2022), in logs.

`scores[b, u, i]` is the log-probability that vertex u emits target token i. `transitions[b, u, v]`
is that of the edge from u to v, and -inf unless u < v < `lengths[b]`. A path has one vertex for
each target token; it starts at vertex 0 and ends at the last one. All tensors are left-aligned.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .lattice import AlignmentPosteriors


def _run_forward_pass(
    scores: Tensor, transitions: Tensor, reduce: Callable[[Tensor, int], Tensor]
) -> list[Tensor]:
    """Return F(i, v), a (batch, vertices) tensor for each i: `reduce` over the paths to v."""
    first, *other_scores = scores.unbind(2)
    is_later_vertex = torch.arange(scores.size(1), device=scores.device) > 0
    forward = [first.masked_fill(is_later_vertex, -torch.inf)]
    for token_scores in other_scores:
        forward.append(token_scores + reduce(forward[-1][:, :, None] + transitions, 1))
    return forward


@torch.no_grad()
def compute_dag_posteriors(
    scores: Tensor, transitions: Tensor, lengths: Tensor, target_lengths: Tensor
) -> tuple[AlignmentPosteriors, Tensor]:
    """Return the log-likelihood Z with dZ/d`scores`, and dZ/d`transitions`, in closed form."""
    batch_size, num_vertices, num_tokens = scores.shape
    device = scores.device
    forward = torch.stack(_run_forward_pass(scores, transitions, torch.logsumexp), 2)
    sentences = torch.arange(batch_size, device=device)
    log_likelihood = forward[sentences, lengths - 1, target_lengths - 1]
    # With no path, F + B is -inf everywhere, so Z = 0 gives posteriors of 0.
    log_likelihood = log_likelihood.masked_fill(log_likelihood == -torch.inf, 0)
    forward -= log_likelihood[:, None, None]

    is_last_vertex = torch.arange(num_vertices, device=device) == lengths[:, None] - 1
    is_last_token = torch.arange(num_tokens, device=device) == target_lengths[:, None] - 1
    backward = torch.full_like(scores, -torch.inf)
    backward.masked_fill_(is_last_vertex[:, :, None] & is_last_token[:, None], 0)
    edge_posteriors = torch.zeros_like(transitions)
    for index in reversed(range(num_tokens - 1)):
        suffixes = transitions + (scores[:, :, index + 1] + backward[:, :, index + 1])[:, None]
        backward[:, :, index] = backward[:, :, index].maximum(suffixes.logsumexp(2))
        edge_posteriors += suffixes.add_(forward[:, :, index, None]).exp_()
    return AlignmentPosteriors(log_likelihood, (forward + backward).exp_()), edge_posteriors


def compute_transition_loss(transitions: Tensor, edge_posteriors: Tensor) -> Tensor:
    """Return a zero whose gradient with respect to `transitions` is that of -Z."""
    loss = -(transitions.masked_fill(edge_posteriors == 0, 0) * edge_posteriors).sum()
    return loss - loss.detach()


@torch.no_grad()
def find_best_dag_path(
    scores: Tensor, transitions: Tensor, lengths: Tensor, target_lengths: Tensor
) -> Tensor:
    """Return the vertex of each target token, (batch, target length).

    Padding repeats the last vertex. The vertices of a pair with no path are arbitrary.
    """
    forward = _run_forward_pass(scores, transitions, torch.amax)
    sentences = torch.arange(len(scores), device=scores.device)
    path = [lengths - 1]
    for index in reversed(range(len(forward) - 1)):
        predecessors = (forward[index] + transitions[sentences, :, path[-1]]).argmax(1)
        path.append(torch.where(index < target_lengths - 1, predecessors, path[-1]))
    return torch.stack(path[::-1], 1)
