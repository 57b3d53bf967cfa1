"""fairseq's SequenceGenerator, for the options that `beam_search` does not implement."""

import math
from collections.abc import Sequence

import torch
from fairseq import search, utils
from fairseq.models import BaseFairseqModel
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor

from ..compat.generation_search import NGramBlocker, StableSampling
from ..data.collation import Sample
from ..errors import UserError
from .hypothesis import Hypotheses, get_attention
from .options import GenerationOptions, format_option


class CheckedSequenceGenerator(SequenceGenerator):
    """Handles the option combinations on which SequenceGenerator crashes."""

    max_len_b: float

    def __init__(self, *args: object, options: GenerationOptions, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.options = options
        if "no_repeat_ngram_size" in options:
            self.repeat_ngram_blocker = NGramBlocker(options["no_repeat_ngram_size"])
        if "sampling" in options:
            top_k, top_p = options.get("sampling_topk", -1), options.get("sampling_topp", -1)
            self.search = StableSampling(self.tgt_dict, top_k, top_p)

    @property
    def needs_attention(self) -> bool:
        return "print_alignment" in self.options or "replace_unk" in self.options

    @torch.no_grad()
    def generate(
        self, models: Sequence[BaseFairseqModel], sample: Sample, **kwargs: object
    ) -> Hypotheses:
        source = sample["net_input"].get("src_tokens")
        if isinstance(self.search, search.DiverseBeamSearch):
            # It indexes a tensor of batch size with the dataset's ids, if the sample has them.
            sample = sample.copy()
            sample.pop("id", None)
        max_len_b = self.max_len_b
        if source is not None:  # --min-len takes precedence over --max-len-a for a short source
            self.max_len_b = max(
                max_len_b, math.ceil(self.min_len - self.max_len_a * source.size(1))
            )
        try:
            hypotheses = self._generate(sample, **kwargs)
        except AssertionError as error:  # no hypothesis ended by the maximum length
            raise self._make_search_error() from error
        finally:
            self.max_len_b = max_len_b
        if not all(hypotheses):
            raise self._make_search_error()
        if "print_alignment" in self.options:
            self._add_alignments(hypotheses, sample["net_input"]["src_tokens"])
        return hypotheses

    def _make_search_error(self) -> UserError:
        flags = " ".join(format_option(*option) for option in self.options.items())
        return UserError(
            "the search found no hypothesis with a finite score: the model's weights hold NaN, "
            f"or no output satisfies the options ({flags or 'the defaults'})"
        )

    def _add_alignments(self, hypotheses: Hypotheses, source: Tensor) -> None:
        """SequenceGeneratorWithAlignment fails on a sentence with fewer than `beam` hypotheses."""
        is_soft = self.options["print_alignment"] == "soft"
        extract = utils.extract_soft_alignment if is_soft else utils.extract_hard_alignment
        for source_row, sentence_hypotheses in zip(source.cpu(), hypotheses, strict=True):
            for hypothesis in sentence_hypotheses:
                attention = get_attention(hypothesis, "--print-alignment").T.cpu()
                tokens = hypothesis["tokens"].cpu()
                hypothesis["alignment"] = extract(attention, source_row, tokens, self.pad, self.eos)
