"""Time and peak memory of each command, on an input and on ten times that input."""

from collections.abc import Callable, Iterator
from functools import partial

from corpora import CORPORA, CORPUS_FORMATS, get_corpus_label, write_pairs, write_unique_words
from report import ResultRow
from runner import SELFKD_COMMAND, BenchmarkRunner
from tool_commands import Commands, ToolCommands


def run_suite(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    tools, pair_count = ToolCommands(runner), CORPORA["Tatoeba"][2]

    def repeat_text(line_count: int) -> str:
        """Return a prefix of the same 4,096 pairs, so that every size has the same lengths."""
        text = tools.write_text("Tatoeba", 4096)
        return str(write_pairs(text, runner.temp_dir / "repeated", line_count))

    def build_model_command(name: str, *arguments: object) -> Commands:
        data, model = tools.tiny
        return [[*SELFKD_COMMAND, name, data, "--path", model, *arguments]]

    def build_rescoring(line_count: int) -> Commands:
        prefix = repeat_text(line_count)
        return build_model_command("rescore", "--input", f"{prefix}.de", f"{prefix}.en")

    def build_fine_tuning(line_count: int) -> Commands:
        flags = ["--train", tools.write_text("Tatoeba", line_count), "--valid-size", 200]
        return build_model_command(
            "finetune", *flags, "--flags=--max-update 1", "--out", tools.out / "adapted"
        )

    def build_shortlist(line_count: int) -> Commands:
        data = tools.prepare_repeated_data(line_count)
        return [[*SELFKD_COMMAND, "shortlist", data, "--out", tools.out / "shortlist.json"]]

    def build_cleaning(line_count: int) -> Commands:
        flags = ["--train", tools.write_text("Tatoeba", line_count), "--valid-size", 2000]
        return [
            [*SELFKD_COMMAND, "prepare", "-s=de", "-t=en", *flags, "--clean", "--out", tools.out]
        ]

    def build_unique_word_preparation(line_count: int) -> Commands:
        train = write_unique_words(runner.temp_dir / "new-words", line_count)
        valid = tools.write_text("Tatoeba", 10)
        return [runner.build_prepare_command(train, valid, 32000, tools.out / "data")]

    cases: dict[str, tuple[Callable[[int], Commands], int]] = {
        "prepare": (lambda n: tools.build_prepare_pair("Tatoeba", n)[1], pair_count),
        "prepare --clean": (build_cleaning, pair_count),
        **{
            f"prepare from {suffix}": (
                partial(tools.build_format_commands, suffix),
                pair_count // 10,
            )
            for suffix in CORPUS_FORMATS
        },
        "train start-up": (tools.build_train_commands, pair_count),
        "shortlist": (build_shortlist, pair_count),
        "finetune start-up": (build_fine_tuning, pair_count // 10),
        "translate": (lambda n: tools.build_translate_commands(repeat_text(n)), 4096),
        "rescore": (build_rescoring, 4096),
    }
    cases = {f"{name}, {get_corpus_label('Tatoeba')}": case for name, case in cases.items()}
    cases["prepare, every word new"] = build_unique_word_preparation, 60_000
    for name, (build_commands, line_count) in cases.items():
        if not runner.is_selected(name):
            continue
        with runner.record_failure(name):
            usage_1x, usage_10x = (
                tools.measure_usage(build_commands(n)) for n in (line_count, 10 * line_count)
            )
            case = f"{name}, {line_count:,} lines"
            yield ResultRow(case, "seconds, 1x : 10x", [usage_1x.seconds], [usage_10x.seconds])
            yield ResultRow(
                case, "peak MB, 1x : 10x", [usage_1x.peak_megabytes], [usage_10x.peak_megabytes]
            )
