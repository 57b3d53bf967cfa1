"""The task mixin for `--eval-bleu`, with the tokenizer and decoding of `selfkd score`."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from fairseq import utils
from fairseq.models import BaseFairseqModel
from fairseq.scoring.tokenizer import SACREBLEU_V2_ABOVE
from fairseq.tasks import FairseqTask
from sacrebleu.metrics.bleu import BLEUScore
from torch import Tensor

from ..data.collation import Sample
from ..generation.hypothesis import Generator
from ..metrics.scorers import BleuScorer
from ..metrics.tokenizers import choose_tokenizer
from ..text.directions import Direction, format_language_tag
from ..text.fairseq_output import decode_byte_pieces, detect_subword_method

logger = logging.getLogger(__name__)

# Distinct, so that <unk> never matches, and one character each, so that no tokenizer splits them.
_REFERENCE_UNK, _HYPOTHESIS_UNK = "\u2047", "\ufffd"
_MAX_SAMPLE_SIZE = 2000


class ScoringMixin(FairseqTask):
    """For subclasses of fairseq's TranslationTask. It must precede that class in the bases."""

    directions: Sequence[Direction] = ()  # empty unless the task is multilingual
    removes_bleu_subwords = True  # see RunRecord

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        # The dictionary is all that fairseq-generate passes to its BLEU scorer.
        self.tgt_dict.language = self.cfg.target_lang

    def _inference_with_bleu(
        self, generator: Generator, sample: Sample, model: BaseFairseqModel
    ) -> BLEUScore:
        """Return the BLEU statistics of one validation batch."""
        if not SACREBLEU_V2_ABOVE:  # fairseq's own requirements allow sacreBLEU 1
            return super()._inference_with_bleu(generator, sample, model)
        outputs = self.inference_step(generator, [model], sample, prefix_tokens=None)
        hypotheses = [self._decode_target(nbest[0]["tokens"], _HYPOTHESIS_UNK) for nbest in outputs]
        references = [self._decode_target(tokens, _REFERENCE_UNK) for tokens in sample["target"]]
        if self.cfg.eval_bleu_print_samples:
            logger.info("example hypothesis: %s", hypotheses[0])
            logger.info("example reference: %s", references[0])
        sources = sample["net_input"]["src_tokens"].cpu()
        statistics = []
        for source, reference, hypothesis in zip(sources, references, hypotheses, strict=True):
            scorer = self._get_bleu_scorer(self._get_target_language(source))
            statistics.append(
                scorer.extract_statistics([[reference]], [[hypothesis]])[0].get_row(0)
            )
        return scorer.metric._compute_score_from_stats(np.sum(statistics, axis=0).tolist())

    def _decode_target(self, tokens: Tensor, unk_string: str) -> str:
        tokens = utils.strip_pad(tokens.int().cpu(), self.tgt_dict.pad())
        text = self.tgt_dict.string(tokens, self._post_process, unk_string=unk_string)
        if self._post_process:
            text = decode_byte_pieces(text)
        return self.tokenizer.decode(text) if self.tokenizer else text

    @cached_property
    def _post_process(self) -> str | None:
        """The subword method of the references, or else the value of --eval-bleu-remove-bpe."""
        if self.cfg.eval_tokenized_bleu or not self.removes_bleu_subwords:
            return self.cfg.eval_bleu_remove_bpe
        references = [self.tgt_dict.string(target) for _, target in self._pair_samples]
        return detect_subword_method(references) or self.cfg.eval_bleu_remove_bpe

    def _get_target_language(self, source_tokens: Tensor) -> str | None:
        """Return the language of a multilingual source's tag, or else --target-lang."""
        first_token = int(utils.strip_pad(source_tokens, self.src_dict.pad())[0])
        return self._language_by_tag.get(first_token, self.cfg.target_lang)

    @cached_property
    def _language_by_tag(self) -> dict[int, str]:
        targets = {target for _, target in self.directions}
        return {self.src_dict.index(format_language_tag(target)): target for target in targets}

    def _get_bleu_scorer(self, language: str | None) -> BleuScorer:
        if language not in self._bleu_scorers:
            tokenizer, references = "none", self._reference_samples[language]
            if not self.cfg.eval_tokenized_bleu:
                tokenizer = choose_tokenizer(language, references)
                if detect_subword_method(references):
                    logger.warning(
                        "--eval-bleu is scoring subword pieces, as it did for the best BLEU in the "
                        "resumed checkpoint; --reset-meters discards that value and scores words"
                    )
            scorer = self._bleu_scorers[language] = BleuScorer(tokenizer)
            logger.info("--eval-bleu signature for %s: %s", language, scorer.get_signature())
        return self._bleu_scorers[language]

    @cached_property
    def _bleu_scorers(self) -> dict[str | None, BleuScorer]:
        return {}

    @cached_property
    def _reference_samples(self) -> dict[str | None, list[str]]:
        """The decoded targets of `_pair_samples`, by language."""
        samples = defaultdict(list)
        for source, target in self._pair_samples:
            language = self._get_target_language(source)
            samples[language].append(self._decode_target(target, _REFERENCE_UNK))
        return samples

    @cached_property
    def _pair_samples(self) -> list[tuple[Tensor, Tensor]]:
        """Evenly spaced (source, target) pairs, which are the same for every batch and rank."""
        dataset = next(iter(self.datasets.values()))  # fairseq-train loads validation data first
        indices = range(0, len(dataset), 1 + len(dataset) // _MAX_SAMPLE_SIZE)
        return [(pair["source"], pair["target"]) for pair in map(dataset.__getitem__, indices)]
