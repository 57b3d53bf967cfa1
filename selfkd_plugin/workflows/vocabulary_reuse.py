"""`selfkd prepare --vocab-from`: the subword model and dictionaries of an existing directory."""

import hashlib
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from ..errors import UserError
from ..inference.moses import MosesTokenizer, has_moses_tokenizer
from ..inference.subwords import get_external_model, load_subwords, read_without_paths
from ..text.data_directory import DataDirectory
from ..text.dictionary import CONTROL_TOKENS, read_symbols
from ..text.directions import get_language_tag_indices
from ..text.indexed_dataset import Binarizer, LineBinarizer, WordBinarizer
from ..text.manifest import MOSES_KEY, Manifest
from ..text.subwords import EXTERNAL_BACKEND, EXTERNAL_MODEL_FILE, SUBWORD_FORMATS
from ..text.subwords.alphabet import BYTE_PIECES, count_characters
from ..text.tags import list_spare_symbols
from ..text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_MAX_EXAMPLES = 10


class ReusedVocabulary:
    """The vocabulary of a data directory or an export, for text in `languages`."""

    def __init__(
        self,
        path: str | Path,
        languages: Sequence[str],
        subword_model: str | Path | None = None,
        moses: bool | None = None,
    ) -> None:
        """`languages` starts with the source language. A `moses` of None follows the manifest."""
        self.path, self._languages = Path(path), languages
        files = {
            file.name[len("dict.") : -len(".txt")]: file
            for file in sorted(self.path.glob("dict.*.txt"))
        }
        if not files:
            raise UserError(
                f"--vocab-from {path} has no dict.LANG.txt; expected a data directory or an export"
            )
        # The language of the existing dictionary that serves each of `languages`.
        self._origins = {lang: lang if lang in files else next(iter(files)) for lang in languages}
        source, target = (self._origins[language] for language in languages[:2])
        self._data_dir = DataDirectory.open(path, source, target, subword_model)
        self._data_dir.subwords()  # rejects a missing or corrupt model
        self.uses_moses = has_moses_tokenizer(self._data_dir) if moses is None else moses
        self._tokenized_counts = Counter[str]()  # of characters
        self._dictionaries = _read_dictionaries(files, self._data_dir.manifest)
        self.new_languages = [lang for lang in languages if lang not in self._dictionaries]
        if self.new_languages and not self.is_joint:
            raise UserError(
                f"--vocab-from {path} has no dictionary for {self.new_languages[0]}, and no joint "
                f"one; its languages are {', '.join(files)}"
            )
        for language in self.new_languages:
            self._dictionaries[language] = self._dictionaries[self._origins[language]]

        manifest, external_model = self._data_dir.manifest, get_external_model(self._data_dir)
        self.subword = manifest.subword if manifest and not external_model else EXTERNAL_BACKEND
        self._model_file = (
            EXTERNAL_MODEL_FILE if external_model else SUBWORD_FORMATS[self.subword].model_file
        )
        self._model = (
            read_without_paths(external_model)
            if external_model
            else (self.path / self._model_file).read_bytes()
        )

    @property
    def is_joint(self) -> bool:
        """Whether all languages have the same dictionary."""
        return len(set(self._dictionaries.values())) == 1

    @property
    def settings(self) -> dict[str, object]:
        """What a manifest records about this vocabulary, by flag name."""
        contents = self._model, self._dictionaries, self._data_dir.tags
        checksum = hashlib.sha256(repr(contents).encode()).hexdigest()
        return {"vocab_from": checksum, **({MOSES_KEY: True} if self.uses_moses else {})}

    def write(self, directory: Path) -> None:
        """Copy the model and every dictionary: a multilingual model has a tag for each."""
        (directory / self._model_file).write_bytes(self._model)
        for language, contents in self._dictionaries.items():
            (directory / f"dict.{language}.txt").write_bytes(contents)
        if self.new_languages:
            logger.warning(
                "%s has no dictionary for %s, so its joint dictionary is used",
                self.path,
                ", ".join(self.new_languages),
            )

    def load(self, directory: Path) -> Vocabulary:
        """Return the vocabulary, whose dictionaries are in `directory`."""
        symbols = {lang: read_symbols(directory / f"dict.{lang}.txt") for lang in self._languages}
        source, target = self._languages[:2]
        data_dir = DataDirectory(directory, source, target)
        binarizers: dict[str, Binarizer]
        if self.subword == EXTERNAL_BACKEND:
            binarizers = {
                language: LineBinarizer(load_subwords(self._data_dir, origin), symbols[language])
                for language, origin in self._origins.items()
            }
        else:
            binarizer = WordBinarizer(self._data_dir.subwords(), symbols[source])
            binarizers = dict.fromkeys(self._languages, binarizer)
        tokenizers = {
            language: MosesTokenizer(data_dir, language)
            for language in self._languages
            if self.uses_moses
        }
        return Vocabulary(
            binarizers,
            len(CONTROL_TOKENS) + len(symbols[target]),
            list_spare_symbols(symbols[source], self.subword != EXTERNAL_BACKEND),
            self._data_dir.tags,
            {lang: partial(self._tokenize, tokenizer) for lang, tokenizer in tokenizers.items()},
            {lang: tokenizer.detokenize for lang, tokenizer in tokenizers.items()},
        )

    def _tokenize(self, tokenizer: MosesTokenizer, line: str) -> str:
        tokenized = tokenizer.tokenize(line)
        self._tokenized_counts.update(tokenized.replace(" ", ""))
        return tokenized

    def log_coverage(self, vocabulary: Vocabulary, word_counts: Mapping[str, int]) -> None:
        """Report the text that has no dictionary entry. Call it after binarising."""
        if self.subword != EXTERNAL_BACKEND:
            counts = self._tokenized_counts or count_characters(word_counts)
            encoded = self._data_dir.subwords().encode(list(counts))
            missing = {
                character: counts[character]
                for character, pieces in zip(counts, encoded, strict=True)
                if any(piece.removesuffix("@@") in BYTE_PIECES for piece in pieces)
            }
            self._log_missing(Counter(missing), counts.total(), "characters", "bytes")
        for language, binarizer in vocabulary.binarizers.items():
            if isinstance(binarizer, LineBinarizer):
                unit = f"{language} subwords"
                self._log_missing(binarizer.unknown_counts, binarizer.piece_count, unit, "<unk>")

    def _log_missing(self, missing: Counter[str], total: int, unit: str, fallback: str) -> None:
        if not missing:
            logger.info("the vocabulary of %s covers all %s", self.path, unit)
            return
        logger.warning(
            "the vocabulary of %s lacks %d of the %d %s (%.3f%%), which are encoded as %s: %s",
            *(self.path, missing.total(), total, unit, 100 * missing.total() / total, fallback),
            ", ".join(f"{text!r} ({count})" for text, count in missing.most_common(_MAX_EXAMPLES)),
        )


def _read_dictionaries(files: Mapping[str, Path], manifest: Manifest | None) -> dict[str, bytes]:
    """Return the contents of each language's dictionary, as a data directory stores it."""
    if not (manifest and manifest.settings.get("directions")):
        return {language: file.read_bytes() for language, file in files.items()}
    # A multilingual export's dictionary ends with the language tags, which the task adds itself.
    file = next(iter(files.values()))
    symbols = read_symbols(file)
    tag_indices = get_language_tag_indices(symbols)
    contents = b"".join(file.read_bytes().splitlines(keepends=True)[: tag_indices.start])
    return {symbols[index][len("<2") : -len(">")]: contents for index in tag_indices}
