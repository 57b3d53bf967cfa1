"""`selfkd score`."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UserError, format_flag_name
from .arguments import add_comet_argument
from .printing import print_table

if TYPE_CHECKING:
    from ..metrics.comparison import SystemScore

HELP = "BLEU and chrF, with significance against the first system"

_FILE_ONLY_OPTIONS = (
    "tokenize",
    "source_lang",
    "target_lang",
    "columns",
    "paired_bs",
    "moses",
    "comet",
    "src",
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "hypotheses",
        nargs="+",
        metavar="HYP",
        help="text, a corpus file, or fairseq-generate's output; - is stdin",
    )
    parser.add_argument(
        "--ref",
        required=True,
        action="append",
        help="text, or a corpus file such as .tsv, .jsonl, .tmx or .sgm; "
        "repeat for several references. Or a multilingual data directory",
    )
    parser.add_argument(
        "-s", "--source-lang", metavar="LANG", help="selects a corpus file's source"
    )
    parser.add_argument(
        "-t",
        "--target-lang",
        metavar="LANG",
        help="selects a corpus file's target, and BLEU's tokenizer",
    )
    parser.add_argument(
        "--columns",
        nargs=2,
        metavar=("SRC", "TGT"),
        help="the columns of --src and --ref, by name or 1-based number",
    )
    parser.add_argument(
        "--tokenize",
        choices=["13a", "intl", "zh", "ja-mecab", "ko-mecab", "char", "none"],
        help="sacreBLEU's tokenizer for BLEU (default: by --target-lang or the reference's script)",
    )
    parser.add_argument(
        "--paired-bs",
        action="store_true",
        help="use sacreBLEU's paired bootstrap, whose p is about half of the default test's",
    )
    parser.add_argument(
        "--moses",
        metavar="LANG",
        help="add the BLEU of older papers, on this language's Moses tokens; "
        "none, if the text is tokenised already",
    )
    add_comet_argument(parser)
    parser.add_argument(
        "--src",
        metavar="FILE",
        help="the source text, for --comet (default: a corpus file's source)",
    )
    parser.add_argument(
        "--split", choices=["valid", "test"], help="for a --ref directory (default: test)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")


def run(args: Namespace) -> None:
    if any(Path(path).is_dir() for path in args.ref):
        _run_multilingual(args)
        return
    if args.split:
        raise UserError(
            f"--split {args.split} requires a --ref that is a multilingual data directory"
        )

    from ..workflows.score import score

    scores = score(
        args.ref,
        args.hypotheses,
        args.tokenize,
        language=args.target_lang,
        paired_bootstrap=args.paired_bs,
        moses=args.moses,
        comet=args.comet,
        source=args.src,
        source_language=args.source_lang,
        columns=args.columns,
    )
    if args.json:
        print(json.dumps([asdict(system) for system in scores], indent=2))
    else:
        print_scores(scores)


def print_scores(scores: Sequence["SystemScore"]) -> None:
    """Print a table, with p-values if there are several systems, and the signatures."""
    has_p_values = len(scores) > 1
    rows = []
    for system in scores:
        p_values = [p and f"{p:.3f}" for p in (system.bleu_p_value, system.chrf_p_value)]
        other_scores = (system.others or {}).values()
        rows.append(
            [system.name, system.bleu, system.chrf, *p_values * has_p_values, *other_scores]
        )
    p_value_columns = ["p(BLEU)", "p(chrF)"] * has_p_values
    print_table(["system", "BLEU", "chrF", *p_value_columns, *(scores[0].others or ())], rows)
    print(f"\nBLEU: {scores[0].bleu_signature}\nchrF: {scores[0].chrf_signature}")
    if any("tokenised" in label for label in scores[0].others or ()):
        print("Tokenised BLEU compares only with older papers' figures of the same kind.")


def _run_multilingual(args: Namespace) -> None:
    if len(args.ref) > 1:
        raise UserError(f"a data directory must be the only --ref, got {', '.join(args.ref)}")
    for name in _FILE_ONLY_OPTIONS:
        if getattr(args, name):
            raise UserError(
                f"{format_flag_name(name)} requires a --ref that is a file, got {args.ref[0]}"
            )

    from ..workflows.multilingual_score import score_directions

    scores = score_directions(args.ref[0], args.hypotheses, args.split or "test")
    if args.json:
        print(json.dumps(asdict(scores), indent=2))
        return
    header = [
        f"{name} ({tokenizer})" for tokenizer in ("13a", "own tokenizer") for name in scores.systems
    ]
    rows = [*scores.directions, *scores.summary]
    print_table(["BLEU", *header], ([r.label, *r.with_13a, *r.with_own_tokenizer] for r in rows))
    print("", *scores.signatures, sep="\n")
