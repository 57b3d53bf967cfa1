"""`fairseq-generate --scoring sacrebleu`, with the result of `selfkd score`.

fairseq's scorer uses the 13a tokenizer for every language, and scores subword markers and byte
pieces such as `<0xF0>` as text.
"""

from dataclasses import dataclass, field
from typing import Any

from fairseq import scoring
from fairseq.data import Dictionary
from fairseq.data.data_utils import post_process
from fairseq.dataclass import ChoiceEnum
from fairseq.registry import REGISTRIES
from fairseq.scoring.bleu import SacrebleuConfig
from fairseq.scoring.tokenizer import SACREBLEU_V2_ABOVE, EvaluationTokenizer
from omegaconf import DictConfig
from sacrebleu.metrics.bleu import BLEUScore

from ..metrics.scorers import BleuScorer
from ..metrics.tokenizers import choose_tokenizer
from ..text.fairseq_output import decode_byte_pieces, detect_subword_method

_AUTO = "auto"
TokenizerChoice: Any = ChoiceEnum([_AUTO, *EvaluationTokenizer._ALL_TOKENIZER_TYPES])
_original_build_scorer = scoring.build_scorer


@dataclass
class DetokenizedBleuConfig(SacrebleuConfig):
    sacrebleu_tokenizer: TokenizerChoice = field(
        default=_AUTO,
        metadata={"help": "tokenizer; auto follows the target language or the reference's script"},
    )


class DetokenizedBleuScorer(scoring.BaseScorer):
    language: str | None = None

    def __init__(self, cfg: DictConfig) -> None:
        super().__init__(cfg)
        self.tokenizer = str(cfg.sacrebleu_tokenizer)
        if self.tokenizer != _AUTO:
            BleuScorer(self.tokenizer)  # raises before generation if it cannot be loaded

    def score(self) -> float:
        return self._compute_bleu()[0].score

    def result_string(self) -> str:
        bleu, signature = self._compute_bleu()
        return f"{bleu.format()} {signature}"

    def _decode_texts(self) -> list[list[str]]:
        """Return the references and the hypotheses as text, even without --post-process."""
        texts = [self.ref, self.pred]
        if method := detect_subword_method(self.ref):
            if self.tokenizer == "none":  # an explicit request for BLEU on subwords
                return texts
            texts = [[post_process(line, method) for line in lines] for lines in texts]
        return [[decode_byte_pieces(line) for line in lines] for lines in texts]

    def _compute_bleu(self) -> tuple[BLEUScore, str]:
        texts = self._decode_texts()
        tokenizer = self.tokenizer
        if tokenizer == _AUTO:
            tokenizer = choose_tokenizer(self.language, texts[0])
        if self.cfg.sacrebleu_char_level:
            splitter = EvaluationTokenizer(tokenizer, character_tokenization=True)
            texts = [[splitter.tokenize(line) for line in lines] for lines in texts]
            tokenizer = "none"
        scorer = BleuScorer(tokenizer, lowercase=self.cfg.sacrebleu_lowercase)
        (statistics,) = scorer.extract_statistics(texts[:1], texts[1:])
        bleu = scorer.metric._compute_score_from_stats(statistics.compute_totals())
        return bleu, str(scorer.get_signature())


def install() -> None:
    if SACREBLEU_V2_ABOVE and scoring.build_scorer is not _build_scorer:
        del REGISTRIES["scoring"]["registry"]["sacrebleu"]
        scoring.register_scorer("sacrebleu", DetokenizedBleuConfig)(DetokenizedBleuScorer)
        scoring.build_scorer = _build_scorer


def _build_scorer(choice: DictConfig | str, tgt_dict: Dictionary) -> scoring.BaseScorer:
    scorer = _original_build_scorer(choice, tgt_dict)
    if isinstance(scorer, DetokenizedBleuScorer):
        scorer.language = getattr(tgt_dict, "language", None)  # set by the plugin's tasks
    return scorer
