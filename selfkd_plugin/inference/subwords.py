"""An external subword model, checked against a dictionary and restricted to its symbols."""

from collections.abc import Collection, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..text.data_directory import DataDirectory
from ..text.dictionary import is_padding_symbol
from ..text.reading import normalize_line
from ..text.subwords import (
    EXTERNAL_BACKEND,
    EXTERNAL_MODEL_FILE,
    SubwordModel,
    detect_subword_backend,
)
from ..text.subwords.sentencepiece_bpe import ExternalSentencePiece
from ..text.subwords.subword_nmt_bpe import ExternalSubwordNmt

# A model is rejected if the dictionary entries that it cannot produce exceed both fractions. A
# matching model lacks some too: tags (few entries) and characters it does not cover (few tokens).
MAX_MISSING_ENTRY_FRACTION, MAX_MISSING_TOKEN_FRACTION = 0.02, 0.01


class RestrictedSentencePiece(ExternalSentencePiece):
    """Encodes as `spm_encode --vocabulary` does."""

    def __init__(self, model: Path, symbols: Collection[str]) -> None:
        super().__init__(model)
        proto = parse_sentencepiece(model)
        self._producible = {entry.piece for entry in proto.pieces}
        for entry in proto.pieces:
            if entry.type == entry.NORMAL and len(entry.piece) > 1 and entry.piece not in symbols:
                entry.type = entry.UNUSED
        self._processor.LoadFromSerializedProto(proto.SerializeToString())

    def decode(self, pieces: Sequence[str]) -> str:
        # If the target side has a separate model, this one leaves U+2581 in unknown pieces.
        return normalize_line(super().decode(pieces).replace("\u2581", " "))

    def can_produce(self, symbol: str) -> bool:
        return symbol in self._producible


class RestrictedSubwordNmt(ExternalSubwordNmt):
    """Encodes as `subword-nmt apply-bpe --vocabulary` does."""

    def __init__(self, model: Path, symbols: Collection[str]) -> None:
        super().__init__(model)
        self._bpe.vocab = frozenset(symbols)

    def can_produce(self, symbol: str) -> bool:
        text, merges = symbol.removesuffix("@@"), self._bpe.bpe_codes_reverse
        # In version 0.1 the end-of-word mark is a separate symbol, which need not be merged.
        is_unmarked = text != symbol or self._bpe.version == (0, 1)
        is_final_merge = text == symbol and f"{text}</w>" in merges
        return len(text) <= 1 or is_final_merge or (is_unmarked and text in merges)


def get_external_model(data_dir: DataDirectory) -> Path | None:
    """Return the external subword model: `--subword-model`, or its copy in an export."""
    if data_dir.manifest and data_dir.manifest.subword == EXTERNAL_BACKEND:
        return data_dir.path / EXTERNAL_MODEL_FILE
    return data_dir.subword_model


def load_subwords(data_dir: DataDirectory, language: str) -> SubwordModel:
    """Load the subword model for encoding text in `language`.

    Raise UserError if an external model did not produce the dictionary of `language`.
    """
    model = get_external_model(data_dir)
    if model is None:
        return data_dir.subwords()
    dictionary = data_dir.get_dictionary_path(language)
    counts = read_symbol_counts(dictionary)
    is_sentencepiece = detect_subword_backend(model) == "sentencepiece"
    subwords = (RestrictedSentencePiece if is_sentencepiece else RestrictedSubwordNmt)(
        model, counts
    )
    missing = [symbol for symbol in counts if not subwords.can_produce(symbol)]
    if _is_mismatch(missing, counts):
        raise UserError(
            f"--subword-model {model} does not match {dictionary}: it cannot produce "
            f"{len(missing)} of the {len(counts)} entries, such as {missing[0]!r}"
        )
    return subwords


def _is_mismatch(missing: Collection[str], counts: Mapping[str, int]) -> bool:
    missing_token_count = sum(counts[symbol] for symbol in missing)
    return (
        len(missing) > MAX_MISSING_ENTRY_FRACTION * len(counts)
        # Not `>`: in a dictionary whose counts are all 0, the entries alone decide.
        and missing_token_count >= MAX_MISSING_TOKEN_FRACTION * sum(counts.values())
    )


def read_symbol_counts(dictionary: Path) -> dict[str, int]:
    """Return the count of each symbol in a fairseq dictionary file, without padding symbols."""
    try:
        with dictionary.open(encoding="utf-8") as lines:
            entries = (line.rstrip().removesuffix(" #fairseq:overwrite") for line in lines)
            fields = (entry.rsplit(" ", 1) for entry in entries)
            return {symbol: int(count) for symbol, count in fields if not is_padding_symbol(symbol)}
    except ValueError as error:
        raise UserError(
            f"{dictionary} is not a fairseq dictionary: expected UTF-8 lines of 'SYMBOL COUNT'"
        ) from error


def read_without_paths(model: Path) -> bytes:
    """Return a subword model's file, without the training paths that SentencePiece stores in it."""
    if detect_subword_backend(model) != "sentencepiece":
        return model.read_bytes()
    proto = parse_sentencepiece(model)
    for field in "input", "model_prefix", "seed_sentencepieces_file":
        proto.trainer_spec.ClearField(field)
    for spec in proto.normalizer_spec, proto.denormalizer_spec:
        if spec.HasField("normalization_rule_tsv"):  # the compiled rules stay
            spec.ClearField("normalization_rule_tsv")
    return proto.SerializeToString()


def parse_sentencepiece(model: Path) -> Any:
    # protobuf generates the module's classes at import, so mypy cannot see them.
    schema = import_module("sentencepiece.sentencepiece_model_pb2")
    return schema.ModelProto.FromString(model.read_bytes())
