"""The engine that decodes fairseq checkpoints with torch."""

import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from fairseq.tasks.translation import TranslationTask
from omegaconf import OmegaConf
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .. import registration  # noqa: F401
from ..checkpoint.files import get_plugin_state
from ..checkpoint.pruning import extract_student
from ..errors import UserError, format_flag_name
from ..generation.hypothesis import Hypotheses, Hypothesis
from ..models.loading import get_architecture, get_checkpoint_config, get_checkpoint_languages
from ..models.transformer import PackedModel
from ..tasks.multilingual import MultilingualConfig, MultilingualTask
from ..tasks.nat import HintNATConfig, HintNATTask
from ..tasks.translation import SelfKDTranslationConfig, SelfKDTranslationTask
from ..text.dictionary import is_padding_symbol
from ..text.directions import get_language_tag_indices
from ..text.manifest import Manifest
from .compatibility import build_model, is_nat_checkpoint, read_decodable_checkpoints
from .hypotheses import Score
from .options import CheckpointPaths, EngineOptions, split_checkpoint_paths
from .parallel import MAX_WORKERS, Result, map_batches
from .subword_engine import (
    MAX_LEN_A,
    MAX_LEN_B,
    NAN_SCORE_MESSAGE,
    Pieces,
    SearchResult,
    SubwordEngine,
)
from .teacher_forcing import compute_log_probs

MAX_BATCH_TOKENS = {"cpu": 24_000, "cuda": 64_000}  # source tokens times hypotheses per source
MAX_SCORING_TOKENS = {"cpu": 2048, "cuda": 8192}  # of a batch's longer side

NBest = list[tuple[list[int], Score | None]]  # the token ids and the score of each hypothesis


def get_default_device(cpu: bool) -> str:
    return "cuda" if torch.cuda.is_available() and not cpu else "cpu"


class FairseqEngine(SubwordEngine):
    """Implements `Engine`, and translates token ids. `device` overrides `options.cpu`.

    `student_depths` selects the encoder and decoder layers of an AIO-KD student.
    """

    def __init__(
        self,
        data: str | Path,
        paths: CheckpointPaths,
        options: EngineOptions,
        device: str | None = None,
        student_depths: tuple[int | None, int | None] = (None, None),
    ) -> None:
        states = read_decodable_checkpoints(split_checkpoint_paths(paths))
        for path, state in states.items():
            extract_student(state, path, *student_depths)
        path, state = next(iter(states.items()))
        manifest, plugin_state = Manifest.read(Path(data)), get_plugin_state(state)
        exported_directions = manifest.settings.get("directions", []) if manifest else []
        directions = plugin_state.get("directions", exported_directions)
        if not directions:
            options = _apply_direction(options, path, get_checkpoint_languages(state), manifest)
        super().__init__(data, directions, options)

        self.architecture, is_nat = get_architecture(state), is_nat_checkpoint(path, state)
        if not is_nat and (names := options.list_nat_options()):
            raise UserError(
                f"{format_flag_name(names[0])} requires a non-autoregressive model, "
                f"but {path} has the architecture {self.architecture}"
            )
        self.is_nat = is_nat
        if is_nat and options.sampling:
            raise UserError(f"--sampling requires an autoregressive model, but {path} is not one")
        # The dictionary of an export already has the tags that the multilingual task would add.
        self.task = self._build_task(options, is_nat, adds_tags="directions" in plugin_state)
        self.device = torch.device(device or get_default_device(options.cpu))
        self.models = [
            build_model(self.task, *item, options.ema).to(self.device) for item in states.items()
        ]
        generation_config = Namespace(
            beam=options.beam_size,
            sampling=options.sampling,
            sampling_topk=min(options.sampling_topk or -1, len(self.task.tgt_dict)),
            sampling_topp=options.sampling_topp or -1.0,
            temperature=options.temperature or 1.0,
            lenpen=options.lenpen,
            max_len_a=MAX_LEN_A,
            max_len_b=MAX_LEN_B,
            unkpen=math.inf if self.data_dir.has_byte_fallback else 0,
        )
        self.generator = self.task.build_generator(self.models, generation_config)
        if options.shortlist:
            self.task.attach_shortlist(self.generator, Path(options.shortlist))

        left_pad_source = getattr(get_checkpoint_config(state, "task"), "left_pad_source", True)
        self.padding_side = "left" if left_pad_source else "right"
        hypothesis_count = self.generator.num_candidates if is_nat else options.beam_size
        if is_nat and options.nbest > hypothesis_count:
            raise UserError(
                f"--nbest must be at most --candidates ({hypothesis_count}) for a non-"
                f"autoregressive model, got {options.nbest}; more candidates need --teacher-path"
            )
        self.max_batch_tokens = MAX_BATCH_TOKENS[self.device.type] // hypothesis_count
        max_positions = zip(*(model.max_positions() for model in self.models), strict=True)
        self.max_source_length, self.max_target_length = (min(side) - 1 for side in max_positions)

        dictionary = self.task.tgt_dict
        self.target_vocab_size, self.eos_id = len(dictionary), dictionary.eos()
        self.skip_token_ids = {dictionary.bos(), dictionary.eos(), dictionary.pad()}
        self.skip_token_ids.update(
            index for symbol, index in dictionary.indices.items() if is_padding_symbol(symbol)
        )
        self.skip_token_ids.update(map(dictionary.index, self.data_dir.tags.values()))
        self.max_source_length -= len(self.corpus_tags)
        if self.directions:
            self.max_source_length -= 1
            self.skip_token_ids.update(get_language_tag_indices(dictionary.symbols))

    def _build_task(self, options: EngineOptions, is_nat: bool, adds_tags: bool) -> TranslationTask:
        data_dir = self.data_dir
        overrides: dict[str, object] = {"data": str(data_dir.path), "precision": options.precision}
        overrides.update(fp16=False, amp=False, bf16=False)
        if not self.directions:
            overrides.update(source_lang=data_dir.source, target_lang=data_dir.target)
        task_class: type[TranslationTask]
        config: object
        if is_nat:
            task_class, config = HintNATTask, HintNATConfig()
            overrides.update(
                teacher_path=options.teacher_path and str(options.teacher_path),
                nat_candidates=options.candidates,
                nat_collapse_repeats=options.collapse_repeats,
            )
        elif adds_tags:
            task_class, config = MultilingualTask, MultilingualConfig()
        else:
            task_class, config = SelfKDTranslationTask, SelfKDTranslationConfig()
        dictionaries = (
            task_class.load_dictionary(str(data_dir.get_dictionary_path(language)))
            for language in (data_dir.source, data_dir.target)
        )
        task = task_class(OmegaConf.merge(config, overrides), *dictionaries)
        if adds_tags:
            task.directions = self.selected_directions
        return task

    def encode_pieces(self, pieces: Sequence[str], side: str = "source") -> Tensor:
        """Return the token ids of `pieces`, and EOS. A piece such as "</s>" is read as <unk>."""
        dictionary = self.task.src_dict if side == "source" else self.task.tgt_dict
        indices = (dictionary.indices.get(piece, 0) for piece in pieces)
        token_ids = [i if i >= dictionary.nspecial else dictionary.unk() for i in indices]
        return torch.tensor([*token_ids, dictionary.eos()])

    def search_pieces(self, sources: Sequence[Pieces]) -> list[list[SearchResult]]:
        symbols = self.task.tgt_dict.symbols
        return [
            [
                SearchResult([symbols[i] for i in self._remove_special_tokens(tokens)], score)
                for tokens, score in hypotheses
            ]
            for hypotheses in self._generate_nbest(list(map(self.encode_pieces, sources)))
        ]

    def compute_log_probs(self, pairs: Sequence[tuple[Pieces, Pieces]]) -> list[float]:
        if self.is_nat:
            raise UserError(
                f"rescoring requires an autoregressive model, got a {self.architecture}; "
                "rescore with its teacher"
            )
        pad = self.task.tgt_dict.pad()

        def score_batch(indices: list[int]) -> list[float]:
            indices.sort(key=lambda index: -len(pairs[index][0]))  # as fairseq's LSTM requires
            source = self.pad_sources([self.encode_pieces(pairs[index][0]) for index in indices])
            targets = [self.encode_pieces(pairs[index][1], "target") for index in indices]
            target = pad_sequence(targets, True, pad).to(self.device)
            with self.task.use_inference_settings(self.models):
                return compute_log_probs(self.models, source, target, pad, self.eos_id)

        lengths = [max(map(len, pair)) + 1 for pair in pairs]
        return self._map_batches(score_batch, lengths, MAX_SCORING_TOKENS[self.device.type])

    def translate_token_ids(self, sources: Sequence[Sequence[int]]) -> list[list[int] | None]:
        """Return the translations without EOS, or None for one that reached the token limit."""
        outputs = self.generate([torch.tensor(source) for source in sources])
        return [
            self._remove_special_tokens(output)
            if len(output) - 1 < self.get_max_output_length(source[:-1])
            else None
            for source, output in zip(sources, outputs, strict=True)
        ]

    def decode(self, sources: Sequence[Tensor]) -> list[list[int]]:
        """Return the output of `generate` without `skip_token_ids`."""
        return [self._remove_special_tokens(tokens) for tokens in self.generate(sources)]

    def _remove_special_tokens(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token not in self.skip_token_ids]

    def generate(self, sources: Sequence[Tensor]) -> list[list[int]]:
        """Return the token ids of each source's best hypothesis, or sample. Both end in EOS."""
        return [hypotheses[0][0] for hypotheses in self._generate_nbest(sources)]

    def _generate_nbest(self, sources: Sequence[Tensor]) -> list[NBest]:
        def generate_batch(indices: list[int]) -> list[NBest]:
            tokens = self.pad_sources([sources[index] for index in indices])
            return list(map(self._read_hypotheses, self._generate_batch(tokens)))

        return self._map_batches(generate_batch, list(map(len, sources)), self.max_batch_tokens)

    def _map_batches(
        self, function: Callable[[list[int]], list[Result]], lengths: list[int], max_tokens: int
    ) -> list[Result]:
        # fairseq's own models keep state between calls, and sampling uses one random generator.
        is_stateless = all(isinstance(model, PackedModel) for model in self.models)
        is_parallel = self.device.type == "cpu" and is_stateless and not self.options.sampling
        max_workers = MAX_WORKERS if is_parallel else 1
        with self.task.use_inference_settings(self.models):
            return map_batches(function, lengths, max_tokens, self.options.batch_size, max_workers)

    def _read_hypotheses(self, hypotheses: list[Hypothesis]) -> NBest:
        if not hypotheses or hypotheses[0]["score"].isnan():
            raise UserError(NAN_SCORE_MESSAGE)
        nbest: NBest = []
        for hypothesis in hypotheses[: self.options.nbest]:
            tokens, log_prob = hypothesis["tokens"], hypothesis["positional_scores"].sum()
            score = Score(hypothesis["score"].item(), log_prob.item(), len(tokens))
            # A sample's scores are those of the distribution at its temperature.
            nbest.append((tokens.tolist(), None if self.options.sampling else score))
        return nbest

    def _generate_batch(self, tokens: Tensor) -> Hypotheses:
        lengths = (tokens != self.task.src_dict.pad()).sum(1)
        sample = {"net_input": {"src_tokens": tokens, "src_lengths": lengths}}
        if not self.options.sampling:
            return self.task.inference_step(self.generator, self.models, sample)
        is_cuda = self.device.type == "cuda"
        # The caller's random state is restored afterwards.
        with torch.random.fork_rng([self.device] if is_cuda else []):
            with torch.cuda.device(self.device if is_cuda else -1):
                seed_generator = torch.cuda if is_cuda else torch.default_generator
                seed_generator.manual_seed(self.draw_seed())
            return self.task.inference_step(self.generator, self.models, sample)

    def pad_sources(self, sources: Sequence[Tensor]) -> Tensor:
        """Return `sources` as one tensor of shape (batch, max_length) on the model's device."""
        padding_idx = self.task.src_dict.pad()
        return pad_sequence(list(sources), True, padding_idx, self.padding_side).to(self.device)


def _apply_direction(
    options: EngineOptions, path: str, languages: Sequence[str | None], manifest: Manifest | None
) -> EngineOptions:
    """Default `options.source` and `options.target` to a bilingual checkpoint's `languages`.

    A data directory serves both directions and may have further languages, so it cannot decide.
    """
    source, target = languages
    if not (source and target):
        return options
    if options.source in (None, source) and options.target in (None, target):
        return replace(options, source=source, target=target)
    if manifest and manifest.language_pairs:
        raise UserError(f"{path} translates only {source} to {target}")
    return options
