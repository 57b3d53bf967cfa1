"""Turn IWSLT14's release into the standard tokenised, lower-cased train, valid and test text."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

from sacremoses import MosesTokenizer

from selfkd_plugin.errors import UserError
from selfkd_plugin.text.reading import read_lines, read_pairs, write_lines

LANGUAGES = "de", "en"
TEST_SETS = "TED.dev2010", "TEDX.dev2012", "TED.tst2010", "TED.tst2011", "TED.tst2012"
TOKENIZERS = [MosesTokenizer(language) for language in LANGUAGES]
# A title and a description are text; the other elements are not.
METADATA_TAG = re.compile(r"</?(url|talkid|keywords|speaker|reviewer|translator|doc)\b")
Pair = tuple[str, ...]


def tokenize_pair(pair: Iterable[str]) -> Pair:
    sides = zip(TOKENIZERS, pair, strict=True)
    lines = (tokenizer.tokenize(line, return_str=True).lower() for tokenizer, line in sides)
    # Moses's own script splits off a final full stop even after an abbreviation.
    return tuple(re.sub(r"(?<=[^ .])\.$", " .", line) for line in lines)


def read_training_pairs(release_dir: Path) -> list[Pair]:
    pairs = []
    for pair in read_pairs(
        *(release_dir / f"train.tags.de-en.{language}" for language in LANGUAGES)
    ):
        if not METADATA_TAG.match(pair[0]):
            tokens = tokenize_pair(re.sub(r"</?(title|description)>", "", line) for line in pair)
            shorter, longer = sorted(len(line.split()) for line in tokens)
            if shorter > 0 and longer <= min(175, 1.5 * shorter):
                pairs.append(tokens)
    return pairs


def read_test_segments(release_dir: Path, language: str) -> list[str]:
    files = (release_dir / f"IWSLT14.{name}.de-en.{language}.xml" for name in TEST_SETS)
    matches = (
        re.fullmatch(r'<seg id="\d+">(.*)</seg>', line)
        for file in files
        for line in read_lines(file)
    )
    return [match[1].replace("\u2019", "'") for match in matches if match]


def main(release_dir: Path, out: Path) -> None:
    pairs, sides = (
        read_training_pairs(release_dir),
        [read_test_segments(release_dir, language) for language in LANGUAGES],
    )
    if len(sides[0]) != len(sides[1]):
        raise UserError(
            f"the test sets in {release_dir} have {len(sides[0])} and {len(sides[1])} lines"
        )
    splits = {
        "train": [pair for line_number, pair in enumerate(pairs, 1) if line_number % 23],
        "valid": pairs[22::23],
        "test": [tokenize_pair(pair) for pair in zip(*sides, strict=True)],
    }
    for split, split_pairs in splits.items():
        for side, language in enumerate(LANGUAGES):
            write_lines(out / f"{split}.{language}", (pair[side] for pair in split_pairs))


if __name__ == "__main__":
    try:
        main(*map(Path, sys.argv[1:]))
    except UserError as error:
        sys.exit(f"error: {error}")
