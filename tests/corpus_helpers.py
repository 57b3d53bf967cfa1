"""Writing small corpora, running `selfkd prepare` in process, and reading its result."""

import shlex
from pathlib import Path

import numpy as np

from selfkd_plugin.cli.main import main
from selfkd_plugin.text.data_directory import DataDirectory
from selfkd_plugin.text.dictionary import CONTROL_TOKENS, read_symbols
from selfkd_plugin.text.indexed_dataset import DatasetReader


def make_pairs(name, count):
    return [(f"{name} Satz {index}", f"{name} sentence {index}") for index in range(count)]


def write_prefix(prefix, pairs, languages=("de", "en")):
    for side, language in enumerate(languages):
        text = "".join(f"{pair[side]}\n" for pair in pairs)
        Path(f"{prefix}.{language}").write_text(text, "utf-8")


def run_prepare(flags, out="out", languages="-s de -t en"):
    """Return the exit status."""
    try:
        return main(shlex.split(f"prepare {languages} {flags} --out {out}"))
    except SystemExit as error:
        return error.code


def read_pieces(path, split, side="source", pair=(None, None)):
    """Return the dictionary symbols of each sentence, without EOS."""
    data_dir = DataDirectory.open(path, *pair)
    dictionary_path = data_dir.get_dictionary_path(getattr(data_dir, side))
    symbols = [*CONTROL_TOKENS, *read_symbols(dictionary_path)]
    dataset = DatasetReader(data_dir.find_dataset_prefix(split, side))
    sentences = (np.frombuffer(dataset[index], "<u2") for index in range(len(dataset)))
    return [[symbols[token] for token in tokens[:-1]] for tokens in sentences]


def read_split(path, split, pair=(None, None)):
    """Return the decoded pairs. A tag decodes to no text."""
    decode = DataDirectory.open(path, *pair).subwords().decode
    sides = (map(decode, read_pieces(path, split, side, pair)) for side in ("source", "target"))
    return list(zip(*sides, strict=True))


def read_files(path, pattern="*"):
    return {file.name: file.read_bytes() for file in Path(path).glob(pattern)}
