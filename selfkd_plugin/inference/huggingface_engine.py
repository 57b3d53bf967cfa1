"""The engine that runs a Hugging Face sequence-to-sequence model, which is imported on use."""

import random
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from ..errors import UserError, format_flag_name
from ..text.data_directory import DataDirectory
from ..text.directions import Direction
from ..text.manifest import MANIFEST_FILE
from ..text.reading import normalize_line
from ..text.sentence_splitting import join_sentences
from .engine import Translation
from .huggingface_languages import DirectionPrompt, build_direction_prompt
from .hypotheses import Hypothesis, Score, combine_hypotheses
from .options import DEFAULT_SEED, EngineOptions
from .subword_engine import MAX_LEN_A, MAX_LEN_B

_UNSUPPORTED_OPTIONS = "ema", "subword_model", "moses", "tag", "shortlist"


def is_huggingface_directory(path: Path) -> bool:
    """Return False for the output of `selfkd export`, which has its own engine."""
    return (path / "config.json").is_file() and not (path / MANIFEST_FILE).exists()


class HuggingFaceEngine:
    """Implements `Engine` for `name`, a directory or a model on the Hugging Face Hub."""

    training_length: int | None = None  # so a line is always translated sentence by sentence

    def __init__(self, name: str, options: EngineOptions) -> None:
        names = [option for option in _UNSUPPORTED_OPTIONS if getattr(options, option)]
        if names := names or options.list_nat_options():
            raise UserError(f"a Hugging Face model does not support {format_flag_name(names[0])}")
        if find_spec("transformers") is None:
            raise UserError(
                f"{name} is not a checkpoint or an export, and a Hugging Face model needs "
                "Transformers: pip install 'selfkd_plugin[huggingface]'"
            )
        from .huggingface_model import HuggingFaceModel

        self.name, self.options = name, options
        self.model = HuggingFaceModel(name, options)
        self.tokenizer = self.model.tokenizer
        source = options.source or getattr(self.tokenizer, "source_lang", None)
        target = options.target or getattr(self.tokenizer, "target_lang", None)
        if not (source and target):
            raise UserError(f"{name} does not determine its languages; pass -s and -t")
        self.data_dir = DataDirectory(Path(name), source, target)
        self.directions: list[Direction] = []
        self.selected_directions: list[Direction] = []
        self._prompts: dict[str, DirectionPrompt] = {}
        prompt_length = len(self._encode_sources([""], self._get_prompt(None))[0])
        self.max_source_length = self.model.max_source_positions - prompt_length
        self._rng = random.Random(DEFAULT_SEED if options.seed is None else options.seed)

    def _get_prompt(self, target: str | None) -> DirectionPrompt:
        source, target = self.data_dir.source, target or self.data_dir.target
        if target not in self._prompts:
            prompt = build_direction_prompt(
                self.name, self.model.config, self.tokenizer, source, target
            )
            if prompt.source_code:
                self.tokenizer.src_lang = self.tokenizer.tgt_lang = prompt.source_code
            self._prompts[target] = prompt
        return self._prompts[target]

    def set_seed(self, seed: int) -> None:
        self._rng.seed(seed)

    def _tokenize(
        self, texts: Sequence[str], keyword: str = "text", add_special_tokens: bool = False
    ) -> list[list[int]]:
        """`keyword` is "text" for sources and "text_target" for targets."""
        if not texts:
            return []
        return self.tokenizer(
            **{keyword: list(texts)},
            add_special_tokens=add_special_tokens,
            split_special_tokens=True,  # "</s>" in a sentence is text
            verbose=False,
        )["input_ids"]

    def _encode_sources(self, texts: Sequence[str], prompt: DirectionPrompt) -> list[list[int]]:
        tag = [] if prompt.source_tag_id is None else [prompt.source_tag_id]
        prefixed = [prompt.text_prefix + text for text in texts]
        return [tag + token_ids for token_ids in self._tokenize(prefixed, add_special_tokens=True)]

    def count_tokens(self, sentences: Sequence[str]) -> list[int]:
        return list(map(len, self._tokenize(sentences)))

    def _split_into_segments(self, text: str, length: int, max_length: int) -> list[str]:
        """Halve `text`, which has `length` tokens, until no segment exceeds `max_length`."""
        if length <= max_length or len(text) < 2:
            return [text]
        middle = len(text) // 2
        index = max(text.rfind(" ", 0, middle + 1), 0) or max(text.find(" ", middle), 0) or middle
        halves = text[:index].strip(), text[index:].strip()
        # Half of the target positions, so that a translation longer than its source fits too.
        max_length = min(max_length, self.model.max_target_length // 2)
        return [
            segment
            for half, half_length in zip(halves, self.count_tokens(halves), strict=True)
            for segment in self._split_into_segments(half, half_length, max_length)
        ]

    def translate(
        self, sentences: Sequence[str], target: str | None = None, with_scores: bool = False
    ) -> list[Translation]:
        prompt, options, encoded = self._get_prompt(target), self.options, self._tokenize(sentences)
        segmented = [
            self._split_into_segments(sentence, len(token_ids), self.max_source_length)
            for sentence, token_ids in zip(sentences, encoded, strict=True)
        ]
        sources = self._encode_sources([text for texts in segmented for text in texts], prompt)
        outputs = iter(self._search(sources, prompt, with_scores))
        unk_id, unk_token = self.tokenizer.unk_token_id, self.tokenizer.unk_token
        return [
            Translation(
                hypotheses=combine_hypotheses(
                    list(islice(outputs, len(segments))),
                    join_sentences,
                    options.nbest,
                    options.sampling,
                ),
                source_length=len(token_ids),
                segment_count=len(segments),
                unknown_tokens=[unk_token] * token_ids.count(unk_id),
            )
            for token_ids, segments in zip(encoded, segmented, strict=True)
        ]

    def _search(
        self, sources: list[list[int]], prompt: DirectionPrompt, with_scores: bool
    ) -> list[list[Hypothesis]]:
        limits = [
            min(self.model.max_target_length, MAX_LEN_A * len(source) + MAX_LEN_B)
            for source in sources
        ]
        seed, is_ranked = self._rng.getrandbits(31), self.options.nbest > 1
        is_ranked &= not self.options.sampling
        outputs = self.model.generate(sources, limits, prompt.target_token_id, seed)
        pairs = [
            (source, tokens)
            for source, nbest in zip(sources, outputs, strict=True)
            for tokens in nbest
        ]
        scores = iter(self._score_token_ids(pairs, prompt) if with_scores or is_ranked else [])
        results = []
        for limit, nbest in zip(limits, outputs, strict=True):
            hypotheses = [
                Hypothesis(
                    normalize_line(str(self.tokenizer.decode(tokens, skip_special_tokens=True))),
                    limit if len(tokens) >= limit else None,
                    next(scores, None),
                )
                for tokens in nbest
            ]
            if is_ranked:
                hypotheses.sort(key=lambda entry: -entry.score.value if entry.score else 0)
            results.append(hypotheses)
        return results

    def score(
        self, pairs: Sequence[tuple[str, str]], target: str | None = None
    ) -> list[Score | None]:
        prompt, model = self._get_prompt(target), self.model
        sources = self._encode_sources([pair[0] for pair in pairs], prompt)
        targets = self._tokenize([pair[1] for pair in pairs], "text_target")
        scorable = {
            index: (source, tokens)
            for index, (source, tokens) in enumerate(zip(sources, targets, strict=True))
            if len(source) <= model.max_source_positions and len(tokens) <= model.max_target_length
        }
        scores = self._score_token_ids(list(scorable.values()), prompt)
        scores_by_index = dict(zip(scorable, scores, strict=True))
        return [scores_by_index.get(index) for index in range(len(pairs))]

    def _score_token_ids(
        self, pairs: list[tuple[list[int], list[int]]], prompt: DirectionPrompt
    ) -> list[Score]:
        log_probs = self.model.compute_log_probs(pairs, prompt.target_token_id)
        return [
            Score.from_log_prob(log_prob, len(tokens) + 1, self.options.lenpen)
            for log_prob, (_, tokens) in zip(log_probs, pairs, strict=True)
        ]
