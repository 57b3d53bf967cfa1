"""The decoding cases: hypotheses against the fp32 CPU path, and speed."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import torch
from fairseq.trainer import Trainer
from torch import Tensor

from .cases import CaseResult, CheckCase, MismatchError
from .comparison import compare_tensors
from .workload import (
    PLUGIN_FLAGS,
    REFERENCE_FLAGS,
    REFERENCE_OPTIONS,
    Workload,
    collate_pairs,
    sample_lengths,
    time_interleaved,
)

NAT_FLAGS = ["--task=hint_nat_translation", "--arch=hint_nat", "--criterion=hint_nat_loss"]
BATCHES = range(1), range(1, 8), range(8, 40)
BEAM_SEARCH = Namespace(beam=4, max_len_a=0, max_len_b=24)
SCORE_TOLERANCES = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.05}
# Rounding reorders near-ties, of which an untrained model has many in half precision.
MIN_EQUAL_TOKEN_SHARES = {"fp32": 0.95, "fp16": 0.5, "bf16": 0.3}


def check_decoding(case: CheckCase, directory: Path) -> CaseResult:
    workload = Workload(case, directory, sample_lengths(BATCHES[-1].stop, seed=3))
    is_beam_search = case.job == "beam search"
    flags, search = (PLUGIN_FLAGS, BEAM_SEARCH) if is_beam_search else (NAT_FLAGS, Namespace())
    trainer = workload.build_trainer([*flags, *workload.device_flags], case.options)
    reference = workload.build_trainer([*flags, *REFERENCE_FLAGS], case.options | REFERENCE_OPTIONS)
    decode, decode_reference = _Decoder(trainer, search), _Decoder(reference, search)
    actual = [hypothesis for batch in BATCHES for hypothesis in decode(batch)]
    expected = [hypothesis for batch in BATCHES for hypothesis in decode_reference(batch)]
    actual_scores, expected_scores = (
        {"the score": torch.tensor([float(hypothesis["score"]) for hypothesis in hypotheses])}
        for hypotheses in (actual, expected)
    )
    tolerance = SCORE_TOLERANCES[case.precision]
    error = compare_tensors(actual_scores, expected_scores, tolerance, "best hypotheses")
    share = _compute_equal_token_share(actual, expected)
    if share < MIN_EQUAL_TOKEN_SHARES[case.precision]:
        raise MismatchError(f"only {share:.0%} of the output tokens equal the CPU's")

    decoders = [decode]
    if case.time_upstream:
        trainer = workload.build_trainer(workload.upstream_flags, case.options)
        decoders.append(_Decoder(trainer, BEAM_SEARCH))
    seconds = time_interleaved([partial(decoder, BATCHES[-1]) for decoder in decoders], case.device)
    detail = f"score error {error:.1e}, {share:.0%} equal tokens"
    return CaseResult("pass", detail, seconds[0], seconds[1] if case.time_upstream else None)


class _Decoder:
    """A trainer's model with its task's generator."""

    def __init__(self, trainer: Trainer, search: Namespace) -> None:
        self.trainer, self.task, self.models = trainer, trainer.task, [trainer.get_model().eval()]
        self.task.load_dataset("train")
        self.generator = self.task.build_generator(self.models, search)

    def __call__(self, indices: range) -> list[dict[str, Tensor]]:
        """Return the best hypothesis of each of these sentences."""
        sample, _ = self.trainer._prepare_sample(collate_pairs(self.task, indices))
        return [best for best, *_ in self.task.inference_step(self.generator, self.models, sample)]


def _compute_equal_token_share(
    actual: list[dict[str, Tensor]], expected: list[dict[str, Tensor]]
) -> float:
    pairs = [
        (hypothesis["tokens"].tolist(), reference["tokens"].tolist())
        for hypothesis, reference in zip(actual, expected, strict=True)
    ]
    equal_count = sum(a == b for pair in pairs for a, b in zip(*pair, strict=False))
    return equal_count / sum(max(map(len, pair)) for pair in pairs)
