"""The German-English benchmark corpora: read from SELFKD_DATA if it is set, else synthetic."""

import json
import os
import random
import string
from itertools import accumulate, chain, islice
from pathlib import Path
from xml.sax.saxutils import escape

from selfkd_plugin.text.reading import read_lines, read_pairs, write_lines

# (train prefix, valid prefix, number of synthetic pairs, mean words per synthetic sentence)
CORPORA = {
    "Multi30k": ("multi30k/train", "multi30k/valid", 29_000, 12),
    "IWSLT14": ("iwslt14/train_sample", "iwslt14/valid", 42_000, 20),
    "all of IWSLT14": ("iwslt14/train", "iwslt14/valid", 160_000, 20),
    "newstest": ("wmt/newstest2014", "wmt/newstest2014", 3_000, 20),
    "Tatoeba": ("tatoeba/train", "tatoeba/valid", 165_000, 6),
}
LANGUAGES = "de", "en"
MULTILINGUAL_CORPUS = "Multi30k as 100 languages"
# By suffix: the header, a function that formats one pair, and the footer.
CORPUS_FORMATS = {
    "tsv": ("de\ten", lambda pair: "\t".join(pair.values()), ""),
    "jsonl": ("", json.dumps, ""),
    "tmx": (
        '<tmx version="1.4"><header srclang="de"/><body>',
        lambda pair: "<tu>{}{}</tu>".format(
            *(f'<tuv xml:lang="{key}"><seg>{escape(pair[key])}</seg></tuv>' for key in pair)
        ),
        "</body></tmx>",
    ),
}


def has_corpora() -> bool:
    return "SELFKD_DATA" in os.environ


def get_corpus_label(corpus: str) -> str:
    return corpus if has_corpora() else f"random words like {corpus}"


def get_raw_corpus(corpus: str, temp_dir: Path) -> tuple[Path, Path]:
    """Return the training and validation prefixes."""
    train, valid, num_pairs, mean_words = CORPORA[corpus]
    if has_corpora():
        root = Path(os.environ["SELFKD_DATA"]).resolve()
        return root / train, root / valid
    prefixes = temp_dir / f"{corpus}-train", temp_dir / f"{corpus}-valid"
    if not Path(f"{prefixes[1]}.en").exists():
        for prefix, count in zip(prefixes, (num_pairs, 1000), strict=True):
            write_random_words(prefix, count, mean_words)
    return prefixes


def write_random_words(prefix: Path, num_pairs: int, mean_words: int) -> None:
    """Write Zipf-distributed words, with correlated source and target lengths."""
    rng = random.Random(1)
    lexicon = ["".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(60_000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(lexicon) + 1)))
    lengths = [rng.gammavariate(4, mean_words / 4) for _ in range(num_pairs)]
    for language in LANGUAGES:
        with open(f"{prefix}.{language}", "w", encoding="utf-8") as file:
            for length in lengths:
                count = max(1, round(length * rng.gauss(1, 0.12)))
                print(*rng.choices(lexicon, cum_weights=weights, k=count), file=file)


def write_pairs(source: Path, prefix: Path, count: int) -> Path:
    """Write `count` pairs of the corpus `source`, repeating it if it is shorter."""
    for language in LANGUAGES:
        uncompressed_path = Path(f"{source}.{language}")
        path, remaining_count = (
            uncompressed_path if uncompressed_path.exists() else f"{uncompressed_path}.gz",
            count,
        )
        with open(f"{prefix}.{language}", "w", encoding="utf-8") as file:
            while remaining_count:
                for line in islice(read_lines(path), remaining_count):
                    print(line, file=file)
                    remaining_count -= 1
    return prefix


def write_corpus_file(prefix: Path, suffix: str) -> Path:
    """Write the pairs of `prefix` as one file, in a format of CORPUS_FORMATS."""
    (header, format_pair, footer), path = CORPUS_FORMATS[suffix], Path(f"{prefix}.{suffix}")
    pairs = read_pairs(*(Path(f"{prefix}.{language}") for language in LANGUAGES))
    rows = (format_pair(dict(zip(LANGUAGES, pair, strict=True))) for pair in pairs)
    write_lines(path, filter(None, chain([header], rows, [footer])))
    return path


def write_multilingual_corpus(source: Path, prefix: Path) -> list[str]:
    """Partition `source` into 99 pairs with English at PREFIX.PAIR.LANG, and return the pairs."""
    sides = [list(read_lines(f"{source}.{language}")) for language in LANGUAGES]
    for pair_index in range(99):
        for language, lines in zip((f"l{pair_index}", "en"), sides, strict=True):
            path = Path(f"{prefix}.l{pair_index}-en.{language}")
            path.write_text("".join(f"{line}\n" for line in lines[pair_index::99]), "utf-8")
    return [f"l{pair_index}-en" for pair_index in range(99)]


def write_unique_words(prefix: Path, num_pairs: int) -> Path:
    """Write ten unique words per line: the worst case for the memory of `selfkd prepare`."""
    rng = random.Random(1)
    for language in LANGUAGES:
        with open(f"{prefix}.{language}", "w", encoding="utf-8") as file:
            for _ in range(num_pairs):
                print(rng.randbytes(50).hex(" ", 5), file=file)
    return prefix
