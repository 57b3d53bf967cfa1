"""Decoding of `dag_nat`: lookahead (Huang et al. 2022) and joint Viterbi (Shao et al. 2022).

`edge_scores[u, v]` is the log-probability of the edge from u to v plus that of the best token at
v. A path is a list of vertices that ends with the last one; it omits vertex 0, where it starts.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..models.dag_nat import DAGNAT
from ..models.decoder import DecoderOutput
from ..modules.layout import PackedLayout
from .lattice_generator import Candidate, LatticeGenerator
from .nat_generator import build_nat_generator


@dataclass
class DAGGenerator(LatticeGenerator):
    """A beam size of 1 selects lookahead, and any other the exact search, joint Viterbi."""

    def search_lattice(
        self, model: DAGNAT, output: DecoderOutput, layout: PackedLayout, max_lengths: list[int]
    ) -> list[list[Candidate]]:
        tokens, log_probs = (
            layout.to_left_aligned(x[:, None])[..., 0]
            for x in self.select_tokens(model, output.features, layout)
        )
        edge_scores = model.compute_transitions(output, layout) + log_probs[:, None]
        uses_lookahead = self.search.beam_size == 1
        uses_viterbi = not uses_lookahead or self.num_candidates > 1
        if uses_viterbi:
            best_scores = compute_viterbi_scores(edge_scores, max(max_lengths)).cpu().numpy()
        results, host_scores, host_tokens = [], edge_scores.cpu().numpy(), tokens.cpu().numpy()
        for row, length in enumerate(layout.lengths.tolist()):
            scores = host_scores[row, :length, :length]
            paths = [find_lookahead_path(scores)] if uses_lookahead else []
            if uses_viterbi:
                table = best_scores[row, : max_lengths[row], :length]
                paths += find_viterbi_paths(
                    scores, table, self.search.length_penalty, self.num_candidates
                )
            results.append(
                [
                    Candidate(host_tokens[row, p].tolist(), scores[[0, *p[:-1]], p].tolist())
                    for p in paths
                ]
            )
        return results


def find_lookahead_path(edge_scores: np.ndarray) -> list[int]:
    """Follow the best edge from each vertex. `edge_scores` is (vertices, vertices)."""
    path, vertex = [], 0
    while vertex < len(edge_scores) - 1:
        vertex += 1 + int(edge_scores[vertex, vertex + 1 :].argmax())
        path.append(vertex)
    return path


def compute_viterbi_scores(edge_scores: Tensor, max_length: int) -> Tensor:
    """Return (batch, lengths, vertices): at [k, v], the score of the best k + 1 edges to v."""
    batch_size, num_vertices, _ = edge_scores.shape
    num_lengths = min(max_length, num_vertices - 1)
    table = edge_scores.new_full((batch_size, num_lengths, num_vertices), -torch.inf)
    table[:, 0] = edge_scores[:, 0]
    for k in range(1, num_lengths):  # k edges reach no vertex before k
        extensions = table[:, k - 1, k:, None] + edge_scores[:, k:, k + 1 :]
        table[:, k, k + 1 :] = extensions.amax(1)
    return table


def find_viterbi_paths(
    edge_scores: np.ndarray, table: np.ndarray, length_penalty: float, num_paths: int
) -> list[list[int]]:
    """Return the best path of each of the `num_paths` best lengths, by score / length ** penalty.

    `table` is one sentence of `compute_viterbi_scores`. The path of one edge, which emits only
    EOS, is used only in a graph of two vertices.
    """
    last_vertex = len(edge_scores) - 1
    lengths = np.arange(min(2, last_vertex), min(len(table), last_vertex) + 1)
    scores = table[lengths - 1, last_vertex] / lengths.astype(float) ** length_penalty
    paths = []
    for length in lengths[np.argsort(-scores, kind="stable")[:num_paths]]:
        path = [last_vertex]
        for k in reversed(range(length - 1)):
            path.append(int((table[k] + edge_scores[:, path[-1]]).argmax()))
        paths.append(path[::-1])
    return paths


build_nat_generator.register(DAGNAT, DAGGenerator.from_options)
