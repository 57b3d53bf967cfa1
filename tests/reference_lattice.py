"""CTC and the DA-Transformer in float64, by enumeration of all alignments of one sentence pair."""

import math
from itertools import combinations, groupby, pairwise, product

import torch

from reference import make_sinusoidal_positions

BOS = BLANK = 0


def collapse(symbols):
    return [symbol for symbol, _ in groupby(symbols) if symbol != BLANK]


def score_ctc_alignments(log_probs, target):
    """Return the alignments of the list `target`, each a symbol per position, and their scores."""
    candidates = product({BLANK, *target}, repeat=len(log_probs))
    alignments = [symbols for symbols in candidates if collapse(symbols) == target]
    if not alignments:
        return [], None
    return alignments, log_probs.gather(1, torch.tensor(alignments).T).sum(0)


def get_ctc_token_positions(symbols):
    pairs = enumerate(pairwise([BLANK, *symbols]))
    return [position for position, (before, symbol) in pairs if symbol not in (BLANK, before)]


def score_dag_paths(log_probs, transitions, target, revealed=()):
    """Return the paths of <s> and `target`, each a vertex per token, and their scores.

    `revealed` has (index in the path, vertex) for each token that glancing fixes.
    """
    last, tokens, revealed = len(log_probs) - 1, [BOS, *target], dict(revealed)
    paths = [(0, *inner, last) for inner in combinations(range(1, last), len(tokens) - 2)]
    paths = [path for path in paths if all(path[i] == vertex for i, vertex in revealed.items())]
    scores = [
        sum(log_probs[u, tokens[i]] for i, u in enumerate(path) if i not in revealed)
        + sum(transitions[u, v] for u, v in pairwise(path))
        for path in paths
    ]
    return paths, torch.stack(scores) if paths else None


def compute_transitions(model, states):
    """Return the log-probability of each edge (u, v), in a dict."""
    x = torch.cat([states, make_sinusoidal_positions(*states.shape)], 1)
    q, k = (
        model.apply_linear("transition_predictor.qk_proj", x)
        .view(len(x), 2, model.heads, -1)
        .unbind(1)
    )
    gates = model.apply_linear("transition_predictor.gate_proj", x).softmax(1)
    transitions = {}
    for u in range(len(x) - 1):
        scores = (k[u + 1 :] * q[u]).sum(2) / math.sqrt(q.size(2))
        for v, log_prob in enumerate((scores.softmax(0) @ gates[u]).log(), u + 1):
            transitions[u, v] = log_prob
    return transitions


def run_student(model, source, factor, revealed_tokens=()):
    """Return both stacks' layer outputs. `revealed_tokens` has (position, token) pairs."""
    rows = list(model.embed_tokens("encoder", source).repeat_interleave(factor, 0))
    for position, token in revealed_tokens:
        rows[position] = model.embed_tokens("decoder", token)
    x, encoder = torch.stack(rows), model.run_stack("encoder", source)
    x = x + make_sinusoidal_positions(*x.shape)
    return encoder, model.run_layers("decoder", x, torch.tensor(True), encoder[max(encoder)])
