"""Decoding of `ctc_nat` and `dag_nat`, against enumeration of all alignments."""

from collections import defaultdict
from itertools import combinations, pairwise, product

import pytest
import torch
from torch.testing import assert_close

import reference_lattice
import reference_nat
from factories import make_batch, make_model, make_pairs, make_task
from reference import ReferenceTransformer, to_float64
from selfkd_plugin.generation.ctc_generator import collapse_alignment, search_prefixes
from selfkd_plugin.generation.nat_generator import build_nat_generator

ARCHITECTURES = ["ctc_nat", "dag_nat"]
PAIRS = make_pairs([(4, 1), (2, 1), (5, 1), (1, 1)])
EOS = 2


def make_student(arch, device):
    return make_model(arch, device, depth=2, nat_upsample_factor=2).eval()


def generate_hypotheses(student, pairs, teacher=None, candidates=1, collapse=False, **options):
    generator = build_nat_generator(
        student, make_task().tgt_dict, options, candidates, lambda _: teacher, collapse
    )
    batch = make_batch(pairs, next(student.parameters()).device)
    hypotheses = generator.generate([student], batch)
    return [hypotheses[row] for row in batch["id"].argsort()]


def run_reference(student, source):
    model = ReferenceTransformer(to_float64(student.state_dict()), 2)
    layers = reference_lattice.run_student(model, source, 2)[1]
    return model, layers[2], reference_nat.compute_logits(model, layers).log_softmax(1).detach()


def test_ctc_keeps_a_token_that_is_repeated_after_a_blank():
    actual = collapse_alignment([0, 5, 5, 0, 5, 6, 6], [-1.0] * 7, blank=0, eos=EOS)
    assert actual == ([5, 5, 6, EOS], [-2, -3, -1, -1])


def test_prefix_search_ranks_outputs_by_the_sum_over_their_alignments():
    probabilities, totals = torch.rand(5, 3).softmax(1).tolist(), defaultdict(float)
    for symbols in product(range(3), repeat=5):
        factors = [row[symbol] for row, symbol in zip(probabilities, symbols, strict=True)]
        totals[tuple(reference_lattice.collapse(symbols))] += torch.tensor(factors).prod().item()
    actual = search_prefixes([range(3)] * 5, probabilities, blank=0, beam_size=100)
    assert actual == sorted(totals, key=totals.get, reverse=True)


def test_ctc_output_is_the_collapsed_argmax(device):
    student = make_student("ctc_nat", device)
    with torch.no_grad():  # so that some positions are blank
        student.decoder.output_projection.weight[0] = student.decoder.embed_tokens.weight[4:].sum(0)
    for (source, _), (actual,) in zip(PAIRS, generate_hypotheses(student, PAIRS), strict=True):
        log_probs = run_reference(student, source)[2]
        log_probs[:, 1] = -torch.inf
        best = log_probs.max(1)
        symbols = best.indices.masked_fill(best.indices == EOS, 0).tolist()
        expected = [*reference_lattice.collapse(symbols), EOS]
        assert actual["tokens"].tolist() == expected
        expected_score = best.values.sum().item() / len(expected)
        assert actual["score"].item() == pytest.approx(expected_score, rel=1e-4)


def test_output_may_be_empty_with_collapse_repeats(device):
    student = make_student("ctc_nat", device)
    with torch.no_grad():  # all logits are equal, so the argmax is the first symbol, the blank
        student.decoder.output_projection.weight.zero_()
    hypotheses = generate_hypotheses(student, PAIRS, collapse=True)
    assert [best["tokens"].tolist() for (best,) in hypotheses] == [[EOS]] * len(PAIRS)


@pytest.mark.parametrize("options", [{"beam": 1}, {}, {"lenpen": 0.5}, {"lenpen": 2}], ids=str)
def test_dag_output_is_the_lookahead_path_or_the_best_of_all_paths(options, device):
    student = make_student("dag_nat", device)
    hypotheses = generate_hypotheses(student, PAIRS, **options)
    for (source, _), (actual,) in zip(PAIRS, hypotheses, strict=True):
        model, states, log_probs = run_reference(student, source)
        last, best = len(states) - 1, log_probs[:, 3:].max(1)
        tokens = [*(best.indices[:-1] + 3).tolist(), EOS]
        emissions = [*best.values[:-1], log_probs[-1, EOS]]
        edges = reference_lattice.compute_transitions(model, states)
        edges = {(u, v): (score + emissions[v]).item() for (u, v), score in edges.items()}
        if "beam" in options:
            path = [0]
            while path[-1] != last:
                path.append(max((edges[path[-1], v], v) for v in range(path[-1] + 1, last + 1))[1])
        else:
            inner = [c for size in range(1, last) for c in combinations(range(1, last), size)]
            paths = [(0, *vertices, last) for vertices in inner or [()]]
            exponent = options.get("lenpen", 1)
            path = max(
                (sum(map(edges.get, pairwise(p))) / len(p[1:]) ** exponent, p) for p in paths
            )[1]
        expected = reference_lattice.collapse([tokens[vertex] for vertex in path[1:]])
        assert actual["tokens"].tolist() == expected


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_teacher_ranks_distinct_candidates_that_include_the_best_path(arch, device):
    student, teacher = make_student(arch, device), make_model(device=device, seed=2).eval()
    model = ReferenceTransformer(to_float64(teacher.state_dict()), 2)
    rescored = generate_hypotheses(student, PAIRS, teacher, 5)
    assert 1 < max(map(len, rescored)) <= 5
    for pair, actual, (best,) in zip(
        PAIRS, rescored, generate_hypotheses(student, PAIRS), strict=True
    ):
        outputs = [tuple(hypothesis["tokens"].tolist()) for hypothesis in actual]
        assert len(set(outputs)) == len(outputs) and tuple(best["tokens"].tolist()) in outputs
        expected = [
            reference_nat.compute_teacher_score(
                model, pair[0], torch.tensor(tokens), use_gnmt_penalty=False
            )
            for tokens in outputs
        ]
        scores = [float(hypothesis["score"]) for hypothesis in actual]
        assert scores == pytest.approx(expected, rel=1e-4) and scores == sorted(scores)[::-1]


@pytest.mark.parametrize(
    "options", [{}, {"beam": 1}, {"candidates": 4, "max_len_a": 0.5, "max_len_b": 1}], ids=str
)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_sentence_decodes_the_same_alone_and_in_a_batch(arch, options, device):
    student, teacher = make_student(arch, device), make_model(device=device, depth=1).eval()
    batched = generate_hypotheses(student, PAIRS, teacher, **options)
    unbatched = [generate_hypotheses(student, [pair], teacher, **options)[0] for pair in PAIRS]
    assert_close(batched, unbatched, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_output_respects_max_len_and_the_target_positions(arch, device):
    flags = {"max_source_positions": 9, "max_target_positions": 4, "decoder_learned_pos": True}
    student, pairs = make_model(arch, device, depth=1, **flags).eval(), make_pairs([(9, 1)] * 3)
    for options, max_length in ({}, 4), ({"max_len_b": 1}, 2):
        hypotheses = generate_hypotheses(student, pairs, lenpen=3, **options)
        assert max(len(best["tokens"]) for (best,) in hypotheses) == max_length
        assert all(best["tokens"][-1] == EOS for (best,) in hypotheses)
