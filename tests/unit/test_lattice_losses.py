"""The CTC and DAG losses on plain tensors, against enumeration of all alignments in float64."""

import pytest
import torch
from torch.testing import assert_close

from reference_lattice import get_ctc_token_positions, score_ctc_alignments, score_dag_paths
from selfkd_plugin.losses import ctc, dag
from selfkd_plugin.losses.lattice import fused_linear_posterior_loss, gather_column_scores
from selfkd_plugin.losses.soft_targets import LazyLogits

# (positions, target). CTC cannot align the last two, and the DAG only the last one.
CASES = [(6, [4, 5, 2]), (6, [4, 4, 5]), (5, [5, 4, 5]), (2, [2]), (4, [4, 4, 4]), (2, [4, 5, 2])]
LENGTHS = torch.tensor([length for length, _ in CASES])
TARGET_LENGTHS = torch.tensor([len(target) for _, target in CASES])
COLUMNS = torch.tensor([[0, *target, 4, 4][:4] for _, target in CASES])  # any token may pad


@pytest.fixture
def log_probs():
    return (3 * torch.randn(len(CASES), 6, 7, dtype=torch.float64)).log_softmax(2).requires_grad_()


def gather_columns(log_probs):
    return log_probs.detach().gather(2, COLUMNS[:, None].expand(-1, 6, -1))


def scatter_columns(posteriors):
    zeros = posteriors.new_zeros(len(CASES), 6, 7)
    return zeros.scatter_add(2, COLUMNS[:, None].expand(-1, 6, -1), posteriors)


def test_ctc_likelihood_gradient_and_best_alignment_match_enumeration(log_probs, device):
    inputs = gather_columns(log_probs), COLUMNS[:, 1:], LENGTHS, TARGET_LENGTHS
    inputs = [x.to(device) for x in inputs]
    actual = ctc.compute_ctc_posteriors(*inputs)
    states = ctc.find_best_ctc_alignment(*inputs).cpu()
    symbols = COLUMNS.gather(1, ctc.get_state_columns(states))
    positions, expected = ctc.get_token_positions(states, 3), torch.zeros(6, dtype=torch.float64)
    for row, (length, target) in enumerate(CASES):
        alignments, scores = score_ctc_alignments(log_probs[row, :length], target)
        if alignments:
            expected[row], best = scores.logsumexp(0), alignments[scores.argmax()]
            assert tuple(symbols[row, :length].tolist()) == best
            assert positions[row, : len(target)].tolist() == get_ctc_token_positions(best)
    assert ctc.get_ctc_alignable_mask(*inputs[1:]).tolist() == [True] * 4 + [False] * 2
    assert_close(actual.log_likelihood.cpu(), expected)
    (gradient,) = torch.autograd.grad(expected.sum(), log_probs)
    assert_close(scatter_columns(actual.emissions.cpu()), gradient)


def test_dag_likelihood_gradients_and_best_path_match_enumeration(log_probs, device):
    is_edge = (torch.arange(6) < LENGTHS[:, None, None]).expand(-1, 6, -1).triu(1)
    transitions = torch.randn(6, 6, 6, dtype=torch.float64).masked_fill(~is_edge, -torch.inf)
    transitions.requires_grad_()
    inputs = gather_columns(log_probs), transitions, LENGTHS, TARGET_LENGTHS + 1
    inputs = [x.to(device) for x in inputs]
    actual, edge_posteriors = dag.compute_dag_posteriors(*inputs)
    best_paths, expected = dag.find_best_dag_path(*inputs), torch.zeros(6, dtype=torch.float64)
    for row, (length, target) in enumerate(CASES):
        paths, scores = score_dag_paths(log_probs[row, :length], transitions[row], target)
        if paths:
            expected[row] = scores.logsumexp(0)
            assert tuple(best_paths[row, : len(target) + 1].tolist()) == paths[scores.argmax()]
    assert (expected != 0).tolist() == [True] * 5 + [False]
    assert_close(actual.log_likelihood.cpu(), expected)
    gradients = torch.autograd.grad(expected.sum(), [log_probs, transitions])
    assert_close(scatter_columns(actual.emissions.cpu()), gradients[0])
    loss = dag.compute_transition_loss(inputs[1], edge_posteriors)
    assert loss == 0
    assert_close(torch.autograd.grad(loss, transitions)[0], -gradients[1])


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_chunked_output_layer_matches_the_full_logits(smoothing, device):
    options = {"dtype": torch.float64, "device": device}
    inputs = [torch.randn(size, 5, **options, requires_grad=True) for size in (600, 9)]
    columns, posteriors = torch.randint(9, (600, 4), device=device), torch.rand(600, 4, **options)
    log_probs = (inputs[0] @ inputs[1].T).log_softmax(1)
    cross_entropy = -(log_probs.gather(1, columns) * posteriors).sum()
    expected = (1 - smoothing) * cross_entropy - smoothing * log_probs.mean(1) @ posteriors.sum(1)
    actual = fused_linear_posterior_loss(LazyLogits(*inputs), columns, posteriors, smoothing, 64.0)
    assert_close(actual, (expected, cross_entropy))
    assert_close(torch.autograd.grad(actual[0], inputs), torch.autograd.grad(expected, inputs))
    assert_close(
        gather_column_scores(LazyLogits(*inputs), columns, normalize=True),
        (log_probs.gather(1, columns), columns == log_probs.argmax(1, keepdim=True)),
    )
