"""Decoders with random weights, which measure time alone.

Each is made to emit the reference's number of tokens. CTC and the DAG, whose work depends on the
source, emit at most that many.
"""

import random
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from fairseq import models
from fairseq.data import Dictionary
from fairseq.models import BaseFairseqModel
from fairseq.sequence_generator import SequenceGenerator
from omegaconf import DictConfig

from selfkd_plugin import registration  # noqa: F401
from selfkd_plugin.generation.beam_search import BeamGenerator
from selfkd_plugin.generation.hypothesis import Generator, Hypotheses
from selfkd_plugin.generation.nat_generator import build_nat_generator
from selfkd_plugin.generation.shortlist_table import ShortlistTable
from selfkd_plugin.tasks.nat import DEFAULT_NUM_CANDIDATES
from selfkd_plugin.text.shortlist import DEFAULT_CANDIDATE_COUNT, DEFAULT_FREQUENT_COUNT, Shortlist
from selfkd_plugin.training.allocator import configure_cpu_allocator
from selfkd_plugin.training.precision import get_autocast_context
from selfkd_plugin.training.weight_cache import use_inference_weights

DecodeFn = Callable[[torch.Tensor, int], None]  # (src_tokens, target length)


class DecoderFactory:
    def __init__(self, device: torch.device, vocab_size: int) -> None:
        configure_cpu_allocator()
        self.device, self.dictionary = device, Dictionary()
        for index in range(vocab_size - len(self.dictionary)):
            self.dictionary.add_symbol(str(index))

    def build_model(self, arch: str, **flags: object) -> BaseFairseqModel:
        task = Namespace(source_dictionary=self.dictionary, target_dictionary=self.dictionary)
        args = Namespace(arch=arch, share_all_embeddings=True, **flags)
        return models.build_model(args, task).to(self.device).eval()

    def build_shortlist(self) -> ShortlistTable:
        """Return one of the default sizes. Random candidates overlap less than real ones."""
        rng, symbols = random.Random(1), self.dictionary.symbols[self.dictionary.nspecial :]
        candidates = {symbol: rng.sample(symbols, DEFAULT_CANDIDATE_COUNT) for symbol in symbols}
        with TemporaryDirectory() as directory:
            path = Path(directory) / "shortlist.json"
            Shortlist("de", "en", symbols[:DEFAULT_FREQUENT_COUNT], candidates).write(path)
            return ShortlistTable(path, ("de", "en"), self.dictionary, self.dictionary)

    def make_beam_decoder(
        self,
        model: BaseFairseqModel,
        beam: int,
        use_plugin_search: bool = True,
        shortlist: ShortlistTable | None = None,
    ) -> DecodeFn:
        def decode(source: torch.Tensor, length: int) -> None:
            generator = SequenceGenerator(
                [model], self.dictionary, beam, 0, length - 1, min_len=length - 1
            )
            if use_plugin_search:
                generator = BeamGenerator(generator)
                generator.shortlist = shortlist
                hypotheses = self._generate(generator, model, source)
            else:
                hypotheses = self._generate(generator, model, source, precision="fp32")
            assert length in _get_lengths(hypotheses)

        return decode

    def make_nat_decoder(
        self, model: BaseFairseqModel, teacher: BaseFairseqModel | None = None
    ) -> DecodeFn:
        """With a `teacher`, the default number of candidates is rescored."""
        num_candidates = 1 if teacher is None else DEFAULT_NUM_CANDIDATES

        def decode(source: torch.Tensor, length: int) -> None:
            if has_offset := hasattr(model, "length_offset"):
                model.length_offset.fill_(length - source.size(1))
            options = {} if has_offset else {"max_len_b": length - 1}
            generator = build_nat_generator(
                model, self.dictionary, options, num_candidates, lambda _: teacher
            )
            lengths = _get_lengths(self._generate(generator, model, source, teacher))
            assert length in lengths if has_offset else max(lengths) <= length

        return decode

    def _generate(
        self,
        generator: Generator,
        model: BaseFairseqModel,
        source: torch.Tensor,
        teacher: BaseFairseqModel | None = None,
        precision: str = "auto",
    ) -> Hypotheses:
        net_input = {"src_tokens": source, "src_lengths": (source != self.dictionary.pad()).sum(1)}
        cfg = DictConfig({"precision": precision, "fp16": False, "amp": False})
        with (
            get_autocast_context(cfg, model),
            use_inference_weights(model),
            use_inference_weights(teacher),
        ):
            return generator.generate([model], {"net_input": net_input})


def _get_lengths(hypotheses: Hypotheses) -> list[int]:
    """Return the first sentence's lengths. Reading the tokens waits for a GPU."""
    return [len(hypothesis["tokens"].tolist()) for hypothesis in hypotheses[0]]


def measure_latency(
    decoders: dict[str, DecodeFn],
    lengths: Sequence[Sequence[int]],
    batch_size: int,
    vocab_size: int,
    device: torch.device,
    rounds: int,
) -> dict[str, list[float]]:
    """Return the seconds per sentence in each round. `lengths` has (source, target) pairs."""
    seconds: dict[str, list[float]] = {name: [] for name in decoders}
    for _ in range(rounds + 1):
        for name, decode in decoders.items():
            start = time.perf_counter()
            for source_length, length in lengths:
                decode(
                    torch.randint(4, vocab_size, (batch_size, source_length), device=device), length
                )
            seconds[name].append((time.perf_counter() - start) / len(lengths) / batch_size)
    return {name: times[1:] for name, times in seconds.items()}  # the first round warms up
