"""Scoring the original and the fine-tuned model, and writing the better one to model.pt."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from typing_extensions import Unpack

from ...checkpoint.files import get_num_updates, read_checkpoint, write_checkpoint
from ...checkpoint.settings import get_config_group, set_model_setting
from ...checkpoint.state import CheckpointState
from ...inference.options import DEFAULT_CHECKPOINT_FILE, EngineKeywords
from ...inference.translator import Translator
from ...metrics.scorers import BleuScorer, ChrfScorer
from ...metrics.tokenizers import choose_tokenizer
from ...text.corpus import Corpus
from ...text.data_directory import DataDirectory
from ..average import build_average
from .pretrained import PretrainedModel
from .record import INITIAL_FILE, SAVE_DIRECTORY, FinetuneResult, Scores

logger = logging.getLogger(__name__)

EvaluationSets = Mapping[str, Sequence[Corpus]]


def select_model(
    data_dir: DataDirectory,
    model: PretrainedModel,
    is_pruned: bool,
    evaluation_sets: EvaluationSets,
    cpu: bool,
) -> FinetuneResult:
    """Write the weights with the highest score on "valid" to model.pt.

    The candidates are the checkpoint with the lowest validation loss, the final EMA, and the
    initial checkpoint, which has the weights of `model`, without some layers if `is_pruned`.
    """
    out, save_dir = data_dir.path, data_dir.path / SAVE_DIRECTORY
    initial_path, last_path = out / INITIAL_FILE, save_dir / "checkpoint_last.pt"
    logger.info("scoring the original and the fine-tuned model")
    before = _compute_scores(
        DataDirectory.open(model.data, *model.direction),
        model.path,
        evaluation_sets,
        model.uses_moses,
        cpu=cpu,
        ema=model.ema,
        subword_model=model.subword_model,
    )
    initial_state = read_checkpoint(initial_path)
    candidate_path, valid_set = save_dir / "candidate.pt", {"valid": evaluation_sets["valid"]}

    def score_state(state: CheckpointState, sets: EvaluationSets) -> Scores:
        if get_config_group(initial_state, "model").get("collapses_repeats"):
            set_model_setting(state, "collapses_repeats", True)  # no training flag sets it alone
        write_checkpoint(state, candidate_path)
        return _compute_scores(data_dir, candidate_path, sets, model.uses_moses, cpu=cpu)

    states = [
        build_average({path: read_checkpoint(path)}, ema)
        for path, ema in ((save_dir / "checkpoint_best.pt", False), (last_path, True))
    ]
    candidates = [(score_state(state, valid_set), state) for state in states]
    candidates.append(
        (score_state(initial_state, valid_set) if is_pruned else before, initial_state)
    )
    valid_scores, state = max(candidates, key=lambda item: _get_selection_key(item[0]))
    other_sets = {name: sets for name, sets in evaluation_sets.items() if name != "valid"}
    after = {"valid": valid_scores["valid"], **score_state(state, other_sets)}
    candidate_path.replace(out / DEFAULT_CHECKPOINT_FILE)

    if state is initial_state:
        logger.warning(
            "training lowered the validation BLEU to %.2f, so %s keeps the initial weights",
            max(scores["valid"]["BLEU"] for scores, _ in candidates[:-1]),
            out / DEFAULT_CHECKPOINT_FILE,
        )
    if _get_selection_key(after) < _get_selection_key(before):
        logger.warning("the shallower model has a lower validation score than the original")
    return FinetuneResult(before, after, 0 if state is initial_state else get_num_updates(state))


def _get_selection_key(scores: Scores) -> tuple[float, float]:
    """chrF breaks a tie, such as a BLEU of 0 for both models."""
    return scores["valid"]["BLEU"], scores["valid"]["chrF"]


def _compute_scores(
    data_dir: DataDirectory,
    path: Path,
    evaluation_sets: EvaluationSets,
    uses_moses: bool,
    **options: Unpack[EngineKeywords],
) -> Scores:
    """Translate each set with the checkpoint `path`. A tag that `data_dir` lacks is left out."""
    options["source"], options["target"] = data_dir.source, data_dir.target
    scores = {}
    for name, corpora in evaluation_sets.items():
        options["tag"] = corpora[0].tag if corpora[0].tag in data_dir.tags else None
        options["moses"] = uses_moses and not corpora[0].is_decoded
        pairs = [pair for corpus in corpora for pair in corpus.iter_pairs()]
        references = [target for _, target in pairs]
        translator = Translator(data_dir.path, path, **options)
        hypotheses = translator.translate([source for source, _ in pairs])
        tokenizer = choose_tokenizer(data_dir.target, references)
        scores[name] = {
            "BLEU": BleuScorer(tokenizer).score_corpus(references, hypotheses),
            "chrF": ChrfScorer().score_corpus(references, hypotheses),
        }
    return scores
