"""The arguments that name corpora, for `prepare`, `experiment`, `finetune` and `demo`."""

import glob
import re
from argparse import Action, ArgumentError, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UserError
from ..text.directions import Direction, parse_pair
from ..text.subwords import SUBWORD_BACKENDS
from .arguments import (
    add_language_arguments,
    add_subword_model_argument,
    parse_finite_float,
    parse_positive_int,
)

if TYPE_CHECKING:  # otherwise imported on use, so that the parser is built without numpy
    from ..text.raw import CorpusSpec, RawText

_SPLITS = "train", "valid", "test"


@dataclass
class _CorpusArgument:
    """One --train, --valid or --test, and the options that follow it."""

    split: str
    path: str
    name: str | None = None  # of `--test NAME=CORPUS`
    weight: float | None = None
    tag: str | None = None
    columns: list[str] | None = None


class _CorpusAction(Action):
    """Appends to `namespace.corpora`, and stores the path as an ordinary option would.

    If `const` is set, it also takes any number of NAME=CORPUS, which it only appends.
    """

    def __call__(
        self,
        parser: ArgumentParser,
        namespace: Namespace,
        values: str | Sequence[object] | None,
        option_string: str | None = None,
    ) -> None:
        if self.const and (named := _split_corpus_name(str(values))):
            name, path = named
            if any(corpus.name == name for corpus in namespace.corpora):
                raise ArgumentError(self, f"the name {name} is given twice")
            namespace.corpora = [*namespace.corpora, _CorpusArgument(self.dest, path, name)]
            return
        previous = getattr(namespace, self.dest)
        if previous is not None and self.dest != "train":
            if previous != values:
                remedy = "name the others, as in NAME=CORPUS" if self.const else "give it once"
                raise ArgumentError(self, f"given twice, as {previous} and {values}; {remedy}")
            return
        setattr(namespace, self.dest, values)
        namespace.corpora = [*namespace.corpora, _CorpusArgument(self.dest, str(values))]


def _split_corpus_name(text: str) -> tuple[str, str] | None:
    """Split NAME=CORPUS. Returns None for a path, also an existing one such as `year=2020/test`."""
    match = re.fullmatch(r"([^/=]+)=(.+)", text)
    if not match or glob.glob(f"{glob.escape(text).replace('{pair}', '*')}*"):
        return None
    return match[1], match[2]


class _CorpusOptionAction(Action):
    """Stores an option of the preceding corpus."""

    def __call__(
        self,
        parser: ArgumentParser,
        namespace: Namespace,
        values: str | Sequence[object] | None,
        option_string: str | None = None,
    ) -> None:
        if not namespace.corpora:
            if self.dest != "columns" or namespace.columns:
                raise ArgumentError(self, "must follow the corpus that it applies to")
            namespace.columns = values
            return
        corpus = namespace.corpora[-1]
        if getattr(corpus, self.dest) is not None:
            raise ArgumentError(self, f"given twice for {corpus.path}")
        setattr(corpus, self.dest, values)


def add_corpus_arguments(parser: ArgumentParser, accepts_named_tests: bool = False) -> None:
    add_language_arguments(parser)
    parser.set_defaults(corpora=[])
    for split in _SPLITS:
        accepts_names = accepts_named_tests and split == "test"
        parser.add_argument(
            f"--{split}",
            action=_CorpusAction,
            const=accepts_names,
            metavar="CORPUS",
            help="a prefix of files PREFIX.LANG[.gz], a corpus file (TSV, CSV, JSON Lines, "
            "Parquet, TMX, XLIFF, XML) or a data directory; may be repeated"
            if split == "train"
            else f"the {split} corpus" + "; repeat it as NAME=CORPUS for others" * accepts_names,
        )
    parser.add_argument(
        "--weight",
        action=_CorpusOptionAction,
        type=parse_finite_float,
        metavar="W",
        help="copies of each pair of the preceding --train; a fraction takes a sample (default: 1)",
    )
    parser.add_argument(
        "--tag",
        action=_CorpusOptionAction,
        metavar="NAME",
        help="start each source of the preceding corpus with a reserved token of this name",
    )
    parser.add_argument(
        "--columns",
        action=_CorpusOptionAction,
        nargs=2,
        metavar=("SRC", "TGT"),
        help="the columns of every corpus file; if repeated, of the preceding file",
    )
    parser.add_argument(
        "--valid-size",
        type=parse_positive_int,
        metavar="N",
        help="hold out N pairs of the first --train, instead of --valid",
    )
    parser.add_argument(
        "--clean",
        action="store_true",
        help="remove duplicates, untranslated copies and extreme length ratios from --train",
    )
    parser.add_argument(
        "--data-seed",
        type=int,
        metavar="N",
        help="the seed of --valid-size and of fractional weights (default: 1)",
    )
    parser.add_argument(
        "--keep-overlap",
        action="store_true",
        help="keep training pairs that also occur in valid or test, as standard benchmarks do",
    )


def add_raw_text_arguments(parser: ArgumentParser, accepts_named_tests: bool = False) -> None:
    """Add `add_corpus_arguments`, multilingual corpora and the choice of vocabulary."""
    add_corpus_arguments(parser, accepts_named_tests)
    parser.add_argument(
        "--pairs",
        nargs="+",
        metavar="PAIR",
        help="language pairs such as de-en, instead of -s and -t; a corpus may contain {pair}",
    )
    parser.add_argument(
        "--opus100", metavar="DIR", help="the OPUS-100 corpus, instead of the three splits"
    )
    parser.add_argument("--subword", choices=list(SUBWORD_BACKENDS), help="default: sentencepiece")
    parser.add_argument(
        "--vocab-from",
        type=Path,
        metavar="DIR",
        help="reuse the subword model and dictionary of a data directory or an export",
    )
    add_subword_model_argument(parser)
    parser.add_argument(
        "--moses",
        action=BooleanOptionalAction,
        help="the model's text is Moses-tokenised: record that for translate and export, and "
        "with --vocab-from, whose directory gives the default, tokenise the raw corpora",
    )


def build_raw_text(args: Namespace, languages: Direction | None = None) -> "RawText":
    """Build a `RawText` from the parsed arguments. `languages` is the default of -s and -t."""
    from ..text.raw import RawText

    pair_names, opus100 = getattr(args, "pairs", None), getattr(args, "opus100", None)
    if (pair_names or opus100) and (args.source or args.target):
        raise UserError("-s and -t cannot be combined with --pairs or --opus100")
    if opus100:
        has_split = any(not corpus.name for corpus in args.corpora)
        if has_split or args.valid_size or (args.columns and not args.corpora):
            raise UserError(
                "--opus100 cannot be combined with --train, --valid or --test, "
                "or with --valid-size or --columns"
            )
        text = replace(RawText.from_opus100(opus100, pair_names), clean=args.clean)
    else:
        source, target = languages or (None, None)
        text = _build_from_corpora(args, pair_names, args.source or source, args.target or target)
    if args.data_seed is not None and not (text.uses_seed or languages):
        raise UserError(f"--data-seed {args.data_seed} needs --valid-size or a fractional --weight")
    return replace(text, seed=args.data_seed)


def _build_from_corpora(
    args: Namespace, pair_names: list[str] | None, source: str | None, target: str | None
) -> "RawText":
    from ..text.raw import RawText

    required = {"-s": pair_names or source, "-t": pair_names or target, "--train": args.train}
    required["--valid"] = args.valid or args.valid_size
    if missing := [flag for flag, value in required.items() if not value]:
        hint = " (or --valid-size N)" * ("--valid" in missing)
        raise UserError(f"the following arguments are required: {', '.join(missing)}{hint}")
    pairs = [*map(parse_pair, pair_names)] if pair_names else [(str(source), str(target))]
    specs: dict[str, list[CorpusSpec]] = {split: [] for split in _SPLITS}
    for corpus, spec in build_corpus_specs(args, pairs[0]):
        specs[corpus.split] += [] if corpus.name else [spec]
    valid, test = (next(iter(specs[split]), None) for split in ("valid", "test"))
    return RawText(
        pairs, specs["train"], valid, test, bool(pair_names), args.valid_size, args.clean
    )


def build_corpus_specs(
    args: Namespace, pair: Direction
) -> Iterator[tuple[_CorpusArgument, "CorpusSpec"]]:
    """Yield each --train, --valid and --test with its `CorpusSpec`."""
    from ..text.raw import CorpusSpec

    for corpus, columns in zip(args.corpora, _resolve_columns(args, pair), strict=True):
        weight = 1.0 if corpus.weight is None else corpus.weight
        column_pair = (columns[0], columns[1]) if columns else None
        yield corpus, CorpusSpec(corpus.path, weight, corpus.tag, column_pair)


def _resolve_columns(args: Namespace, pair: Direction) -> list[list[str] | None]:
    """Return the columns of each corpus. A single --columns applies to every corpus file."""
    from ..text.corpus_sources import get_corpus_kind

    own_columns = [corpus.columns for corpus in args.corpora]
    given = [columns for columns in (args.columns, *own_columns) if columns]
    if len(given) != 1 and not args.columns:
        return own_columns
    is_file = [
        get_corpus_kind(corpus.path.replace("{pair}", "-".join(pair)), pair) == "file"
        for corpus in args.corpora
    ]
    # Without any corpus file, all get the columns, and opening the first reports the cause.
    return [
        columns or (given[0] if applies or not any(is_file) else None)
        for columns, applies in zip(own_columns, is_file, strict=True)
    ]
