"""Data directories with only valid and test text: for a named test set, and for --data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import UserError
from ...inference.moses import has_raw_references
from ...inference.subword_engine import TRAINING_LENGTH_KEY
from ...io.atomic import atomic_directory
from ...text.binarization import write_split
from ...text.corpus import CorpusSplit
from ...text.corpus_stats import compute_split_stats
from ...text.manifest import MANIFEST_FILE, Manifest
from ...text.raw import RawText
from ...text.tags import TAGS_KEY
from ..vocabulary_reuse import ReusedVocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationData:
    """The splits to write to `path`, with the vocabulary of the directory `training_data`."""

    path: Path
    training_data: Path
    text: RawText
    corpus_splits: Sequence[CorpusSplit]
    checksums: dict[str, str]
    subword_model: str | Path | None
    uses_moses: bool  # whether the text is raw, and the training data Moses-tokenised

    @property
    def is_written(self) -> bool:
        manifest = Manifest.read(self.path)
        if manifest is None or not manifest.is_complete(self.path):
            return False
        dictionary_name = f"dict.{self.text.languages[0]}.txt"
        original, copy = self.training_data / dictionary_name, self.path / dictionary_name
        if not (original.is_file() and original.read_bytes() == copy.read_bytes()):
            return False
        is_same_text = manifest.checksums == self.checksums
        return is_same_text and has_raw_references(self.path) == self.uses_moses

    def write(self) -> None:
        from ...inference.datasets import measure_training_length  # imports fairseq

        text, previous = self.text, Manifest.read(self.path)
        reused = ReusedVocabulary(
            self.training_data, text.languages, self.subword_model, self.uses_moses
        )
        directions = [*text.pairs, *((b, a) for a, b in text.pairs if text.multilingual)]
        replaces = [*previous.files, MANIFEST_FILE] if previous else []
        with atomic_directory(self.path, replaces, index_file=MANIFEST_FILE) as temp_path:
            reused.write(temp_path)
            vocabulary, pair_counts = reused.load(temp_path), {}
            for corpus_split in self.corpus_splits:
                for corpus in corpus_split.corpora:
                    if corpus.tag and corpus.tag not in vocabulary.tags:
                        raise UserError(f"--tag {corpus.tag} is not a tag of {self.training_data}")
                corpus_sizes = compute_split_stats(corpus_split).pair_counts
                pair_counts[corpus_split.name] = write_split(
                    temp_path, corpus_split, corpus_sizes, vocabulary
                )
            settings = reused.settings | ({TAGS_KEY: vocabulary.tags} if vocabulary.tags else {})
            # `selfkd translate` splits the lines that are longer than the training sources.
            if training_length := measure_training_length(self.training_data, directions):
                settings[TRAINING_LENGTH_KEY] = training_length
            Manifest(
                *text.pairs[0],
                reused.subword,
                settings,
                self.checksums,
                vocabulary.size,
                pair_counts,
                sorted(file.name for file in temp_path.iterdir()),
                [list(pair) for pair in text.pairs] if text.multilingual else [],
            ).write(temp_path)
        logger.info("wrote %s", self.path)
