"""A synthetic corpus: an invented language, and its English translation.

The source orders its words unlike English: the verb comes last, an adjective follows its
noun, and a location precedes the object. Articles and adjectives agree with their noun in gender
and number, and the verb with its subject in number.

    Lo kano grando las katas videt.  ->  The big dog sees the cats.
"""

import random
from pathlib import Path

from ..errors import UserError

# stem, gender, English singular, English plural
_NOUNS = (
    ("kan", "o", "dog", "dogs"),
    ("kat", "a", "cat", "cats"),
    ("vir", "o", "man", "men"),
    ("fem", "a", "woman", "women"),
    ("infan", "o", "child", "children"),
    ("bird", "a", "bird", "birds"),
    ("kaval", "o", "horse", "horses"),
    ("mus", "a", "mouse", "mice"),
    ("reg", "o", "king", "kings"),
    ("vulp", "a", "fox", "foxes"),
)
# stem, English singular, English plural
_VERBS = (
    ("vid", "sees", "see"),
    ("am", "loves", "love"),
    ("sekv", "follows", "follow"),
    ("trov", "finds", "find"),
    ("aud", "hears", "hear"),
    ("port", "carries", "carry"),
)
_ADJECTIVES = (
    ("grand", "big"),
    ("pik", "small"),
    ("jun", "young"),
    ("felis", "happy"),
    ("lent", "slow"),
    ("nigr", "black"),
)
_LOCATIONS = (("hortu", "garden"), ("silvu", "forest"), ("domu", "house"), ("urbu", "town"))

_MAX_PAIRS = 200_000  # about a third of the grammar's sentences


def write_corpus(
    directory: str | Path, seed: int = 1, train: int = 4000, valid: int = 100, test: int = 100
) -> None:
    """Write {train,valid,test}.{src,tgt} with the given pair counts. All sentences are distinct."""
    total = train + valid + test
    if total > _MAX_PAIRS:
        raise UserError(f"the synthetic corpus has at most {_MAX_PAIRS} pairs, got {total}")
    rng = random.Random(seed)
    distinct: dict[tuple[str, str], None] = {}
    while len(distinct) < total:
        distinct[_sample_sentence_pair(rng)] = None
    pairs = list(distinct)
    rng.shuffle(pairs)  # Short sentences are exhausted first.

    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    for split, size in (("train", train), ("valid", valid), ("test", test)):
        split_pairs, pairs = pairs[:size], pairs[size:]
        for side, language in enumerate(("src", "tgt")):
            text = "".join(f"{pair[side]}\n" for pair in split_pairs)
            (directory / f"{split}.{language}").write_bytes(text.encode())


def _sample_sentence_pair(rng: random.Random) -> tuple[str, str]:
    is_plural = rng.random() < 0.5
    subject, english_subject = _sample_noun_phrase(rng, is_plural)
    direct_object, english_object = _sample_noun_phrase(rng, rng.random() < 0.5)
    stem, *english_verb = rng.choice(_VERBS)
    source = [subject, direct_object, stem + ("en" if is_plural else "et")]
    target = [english_subject, english_verb[is_plural], english_object]
    if rng.random() < 0.3:
        location, english_location = rng.choice(_LOCATIONS)
        source.insert(1, f"{location} ne")
        target.append(f"in the {english_location}")
    return f"{' '.join(source).capitalize()}.", f"{' '.join(target).capitalize()}."


def _sample_noun_phrase(rng: random.Random, is_plural: bool) -> tuple[str, str]:
    stem, gender, *english_noun = rng.choice(_NOUNS)
    ending = gender + ("s" if is_plural else "")
    source, target = [f"l{ending}", stem + ending], ["the", english_noun[is_plural]]
    if rng.random() < 0.5:
        adjective, english_adjective = rng.choice(_ADJECTIVES)
        source.append(adjective + ending)
        target.insert(1, english_adjective)
    return " ".join(source), " ".join(target)
