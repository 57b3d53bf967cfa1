"""Converting a SentencePiece model and its dictionary to a `tokenizers` tokeniser."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UserError
from ..inference.subwords import parse_sentencepiece
from ..text.dictionary import CONTROL_TOKENS, EOS, is_padding_symbol
from ..text.subwords import WORDPIECE_BACKEND, detect_subword_backend

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from tokenizers.decoders import Decoder
    from tokenizers.models import Model
    from tokenizers.normalizers import Normalizer

_SPACE_MARKER = "\u2581"
_UNK = "<unk>"
_WHITESPACE_RUN = r"[\p{Z}\p{Cc}]+"  # what `normalize_line` turns into one space
_OUTER_SPACE = r"\A | \z"
_UNPRODUCIBLE_SCORE = -1e4  # in a unigram model, so that text is not encoded as a control token


def build_tokenizer(
    subword_path: Path, symbols: Sequence[str], tags: Collection[str]
) -> "Tokenizer":
    """Return a tokeniser whose ids index `symbols`. Each of `tags` in a text is one token."""
    from tokenizers import AddedToken, Tokenizer
    from tokenizers.processors import TemplateProcessing

    model, normalizer = _convert_sentencepiece(subword_path, symbols)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.decoder = normalizer, _build_decoder()
    eos = CONTROL_TOKENS[EOS]
    tokenizer.post_processor = TemplateProcessing(f"$A {eos}", special_tokens=[(eos, EOS)])
    tokenizer.add_special_tokens([*CONTROL_TOKENS, *filter(is_padding_symbol, symbols)])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    return tokenizer


def _convert_sentencepiece(path: Path, symbols: Sequence[str]) -> tuple["Model", "Normalizer"]:
    from tokenizers import models

    if (backend := detect_subword_backend(path)) == WORDPIECE_BACKEND:
        raise _make_unsupported_error("the word pieces of `selfkd bert-teacher`")
    if backend != "sentencepiece":
        # It splits a merged piece that the dictionary lacks, which `tokenizers` cannot do.
        raise _make_unsupported_error("subword-nmt codes")
    proto = parse_sentencepiece(path)
    trainer_spec, normalizer_spec = proto.trainer_spec, proto.normalizer_spec
    unsupported_options = {
        "--model_type word or char": trainer_spec.model_type
        not in (trainer_spec.BPE, trainer_spec.UNIGRAM),
        "--user_defined_symbols": any(entry.type == entry.USER_DEFINED for entry in proto.pieces),
        "--treat_whitespace_as_suffix": trainer_spec.treat_whitespace_as_suffix,
        "--add_dummy_prefix=false": not normalizer_spec.add_dummy_prefix,
        "--remove_extra_whitespaces=false": not normalizer_spec.remove_extra_whitespaces,
        "--denormalization_rule_tsv": proto.denormalizer_spec.precompiled_charsmap,
    }
    for option, is_set in unsupported_options.items():
        if is_set:
            raise _make_unsupported_error(f"a SentencePiece model trained with {option}")

    scores = {entry.piece: entry.score for entry in proto.pieces if entry.type == entry.NORMAL}
    token_ids = {symbol: index for index, symbol in enumerate(symbols)}
    byte_fallback = trainer_spec.byte_fallback
    normalizer = _build_normalizer(normalizer_spec.precompiled_charsmap)
    if trainer_spec.model_type == trainer_spec.UNIGRAM:
        vocabulary = [(symbol, scores.get(symbol, _UNPRODUCIBLE_SCORE)) for symbol in symbols]
        return models.Unigram(vocabulary, token_ids[_UNK], byte_fallback), normalizer
    merges = _list_merges(scores)
    merge_pieces = (piece for left, right in merges for piece in (left, right, left + right))
    if missing := next((piece for piece in merge_pieces if piece not in token_ids), None):
        raise _make_unsupported_error(
            f"a SentencePiece BPE model with pieces that the dictionary lacks, such as {missing!r}"
        )
    model = models.BPE(
        token_ids, merges, unk_token=_UNK, fuse_unk=True, byte_fallback=byte_fallback
    )
    return model, normalizer


def _list_merges(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece merges the adjacent pair whose concatenation has the highest score."""
    return [
        (piece[:index], piece[index:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for index in range(1, len(piece))
        if piece[:index] in scores and piece[index:] in scores
    ]


def _build_normalizer(precompiled_charsmap: bytes) -> "Normalizer":
    """`normalize_line`, then SentencePiece's own rules and its space markers."""
    from tokenizers import Regex, normalizers

    steps = [normalizers.Replace(Regex(_WHITESPACE_RUN), " "), normalizers.NFC()]
    if precompiled_charsmap:
        steps += (
            normalizers.Precompiled(precompiled_charsmap),
            normalizers.Replace(Regex(" +"), " "),
        )
    steps += normalizers.Strip(), normalizers.Prepend(" "), normalizers.Replace(" ", _SPACE_MARKER)
    return normalizers.Sequence(steps)


def _build_decoder() -> "Decoder":
    from tokenizers import Regex, decoders

    return decoders.Sequence(
        [
            decoders.Replace(_SPACE_MARKER, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Replace(Regex(_WHITESPACE_RUN), " "),
            decoders.Replace(Regex(_OUTER_SPACE), ""),
        ]
    )


def _make_unsupported_error(subwords: str) -> UserError:
    return UserError(
        f"--format huggingface does not support {subwords}: AutoTokenizer would produce other "
        "pieces; use --format fairseq or ctranslate2"
    )
