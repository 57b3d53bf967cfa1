"""Draw BLEU against speed for a trained teacher and its students, autoregressive or not."""

import argparse
import time
from itertools import groupby
from pathlib import Path
from statistics import median

from selfkd_plugin import (
    Translator,
    registration,  # noqa: F401
)
from selfkd_plugin.analysis.plots import open_figure
from selfkd_plugin.checkpoint.files import read_checkpoint
from selfkd_plugin.inference.compatibility import is_nat_checkpoint
from selfkd_plugin.metrics.scorers import BleuScorer
from selfkd_plugin.text.reading import read_lines

NUM_TIMED_LINES, NUM_ROUNDS = 40, 3
System = tuple[str, str]  # the model and its decoding method


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("teacher")
    parser.add_argument("students", nargs="+", help="checkpoints, labelled by their files' names")
    parser.add_argument("--out", type=Path, default=Path("tradeoff.png"))
    args = parser.parse_args()
    translators = {}
    for name, path in (("teacher", args.teacher), *((Path(p).stem, p) for p in args.students)):
        if is_nat_checkpoint(path, read_checkpoint(path)):
            translators[name] = {
                "rescored": Translator(args.data, path, teacher_path=args.teacher),
                "one pass": Translator(args.data, path),
            }
        else:
            translators[name] = {f"beam {n}": Translator(args.data, path, beam=n) for n in (4, 1)}
    systems = {
        (name, decoding): translator
        for name, by_decoding in translators.items()
        for decoding, translator in by_decoding.items()
    }
    data_directory = systems["teacher", "beam 4"].engine.data_dir
    sources = list(read_lines(data_directory.get_reference_path("test", data_directory.source)))
    references, bleu = (
        list(read_lines(data_directory.get_reference_path("test"))),
        BleuScorer("13a"),
    )
    scores = {
        key: bleu.score_corpus(references, translator.translate(sources))
        for key, translator in systems.items()
    }
    seconds: dict[System, list[float]] = {key: [] for key in systems}
    for _ in range(NUM_ROUNDS):
        for key, translator in systems.items():
            start = time.perf_counter()
            for line in sources[:NUM_TIMED_LINES]:
                translator.translate([line])
            seconds[key].append(time.perf_counter() - start)

    plot_tradeoff(scores, seconds, args.out)


def plot_tradeoff(
    scores: dict[System, float], seconds: dict[System, list[float]], out: Path
) -> None:
    """Draw a line for each model. Speed is relative to the first system's, round by round."""
    reference_seconds = next(iter(seconds.values()))
    with open_figure(out, (8, 4)) as figure:
        axes = figure.subplots()
        markers = dict(zip(dict.fromkeys(method for _, method in scores), "s^oD", strict=False))
        for name, systems in groupby(scores, lambda system: system[0]):
            points = {}
            for _, method in systems:
                rounds = zip(reference_seconds, seconds[name, method], strict=True)
                speed, bleu = points[method] = (
                    median(a / b for a, b in rounds),
                    scores[name, method],
                )
                print(f"{name}, {method}: {bleu:.2f} BLEU at {speed:.1f}x")
            (line,) = axes.plot(*zip(*points.values(), strict=True), label=name)
            for method, point in points.items():
                axes.plot(*point, marker=markers[method], color=line.get_color())
        for method, marker in markers.items():
            axes.plot([], [], marker, color="gray", label=method)
        axes.set(
            xlabel="speed on single sentences, times the teacher's at beam 4", ylabel="test BLEU"
        )
        axes.margins(0.12)
        axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


if __name__ == "__main__":
    main()
