"""Draw the published BLEU of the Multi30k students against their speed on this machine.

No checkpoint is needed: each architecture has random weights, and runs
at quantiles of the test set's lengths.
"""

import argparse
import json
from pathlib import Path

import torch

import selfkd_plugin  # noqa: F401  (before fairseq, which would turn on every debug message)
from random_decoders import DecoderFactory, measure_latency
from selfkd_plugin.text.data_directory import DataDirectory
from selfkd_plugin.text.reading import read_lines
from tradeoff import NUM_ROUNDS, System, plot_tradeoff

MODELS_PATH = Path(__file__).with_suffix(".json")
NUM_QUANTILES = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the data directory of Multi30k, with its test set")
    parser.add_argument("--out", type=Path, default=Path("tradeoff.png"))
    args = parser.parse_args()
    data_directory, device = DataDirectory.open(args.data), torch.device("cpu")
    sides = (
        data_directory.subwords().encode(list(read_lines(path)))
        for language in (data_directory.source, data_directory.target)
        for path in [data_directory.get_reference_path("test", language)]
    )
    pairs = sorted(
        (len(source) + 1, len(target) + 1) for source, target in zip(*sides, strict=True)
    )
    lengths = pairs[len(pairs) // (2 * NUM_QUANTILES) :: len(pairs) // NUM_QUANTILES]

    stored = json.loads(MODELS_PATH.read_bytes())
    factory = DecoderFactory(device, stored["vocab_size"])
    models = {name: factory.build_model(**row["flags"]) for name, row in stored["models"].items()}
    make_decoder = {
        "beam 4": lambda model: factory.make_beam_decoder(model, 4),
        "greedy": lambda model: factory.make_beam_decoder(model, 1),
        "one pass": factory.make_nat_decoder,
        "rescored": lambda model: factory.make_nat_decoder(model, models["teacher"]),
    }
    scores: dict[System, float] = {
        (name, decoding): bleu
        for name, row in stored["models"].items()
        for decoding, bleu in row["bleu"].items()
    }
    # Models of one architecture share a timing.
    keys = {system: f"{stored['models'][system[0]]['flags']}, {system[1]}" for system in scores}
    decoders = {key: make_decoder[method](models[name]) for (name, method), key in keys.items()}
    seconds = measure_latency(decoders, lengths, 1, stored["vocab_size"], device, NUM_ROUNDS)
    plot_tradeoff(scores, {system: seconds[key] for system, key in keys.items()}, args.out)


if __name__ == "__main__":
    main()
