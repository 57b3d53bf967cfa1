"""The command lines that the suites `tools` and `scale` time, with their inputs and models."""

import shutil
import sys
from functools import cached_property
from pathlib import Path

from corpora import get_raw_corpus, write_corpus_file, write_pairs
from runner import (
    BASE,
    BENCHMARK_DIR,
    PLUGIN_MODEL_FLAGS,
    SELFKD_COMMAND,
    TINY,
    TRAINING_FLAGS,
    USER_DIR_FLAGS,
    BenchmarkRunner,
    Command,
    ModelShape,
    ResourceUsage,
)

BASELINES_COMMAND = [sys.executable, BENCHMARK_DIR / "baselines.py"]
Commands = list[Command]
Systems = dict[str, Commands]  # by name; the first is the reference


class ToolCommands:
    """Each `build_*_pair` method returns (reference commands, plugin commands) for one task."""

    def __init__(self, runner: BenchmarkRunner) -> None:
        self.runner = runner
        self.out = runner.temp_dir / "out"  # emptied before each timing

    def measure_usage(self, commands: Commands) -> ResourceUsage:
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir()
        return self.runner.run(*commands)

    def write_text(self, corpus: str, line_count: int) -> Path:
        train, _ = get_raw_corpus(corpus, self.runner.temp_dir)
        return write_pairs(train, self.runner.temp_dir / f"{corpus}-{line_count}-pairs", line_count)

    def train_model(
        self, shape: ModelShape, data: Path, updates: int, max_tokens: int = 2000
    ) -> Path:
        directory = self.runner.temp_dir / f"model-{shape.dim}-{data.name}"
        if not directory.exists():
            flags: list[object] = [*TRAINING_FLAGS, *PLUGIN_MODEL_FLAGS, *shape.get_flags()]
            flags += ["--selfkd-alpha", 0, "--lr", 0.003]
            flags += ["--warmup-updates", 200, "--max-update", updates, "--max-tokens", max_tokens]
            flags += ["--disable-validation", "--no-epoch-checkpoints", "--save-dir", directory]
            self.runner.run(self.runner.build_fairseq_command("train", data, *flags))
        return directory / "checkpoint_last.pt"

    @cached_property
    def tiny(self) -> tuple[Path, Path]:
        """(data directory, checkpoint) of a model that is trained enough to emit EOS."""
        data = self.runner.model_data or self.runner.prepare_data("Multi30k", 6000)
        return data, self.runner.model or self.train_model(TINY, data, 500)

    @cached_property
    def base(self) -> tuple[Path, Path]:
        data = self.runner.prepare_data("IWSLT14", 32000)
        return data, self.train_model(BASE, data, 1, 500)

    def build_prepare_pair(self, corpus: str, line_count: int) -> tuple[Commands, Commands]:
        train, valid = self.write_text(corpus, line_count), self.write_text(corpus, 1000)
        subword_prefix = self.out / "pieces"
        flags = ["-s", "de", "-t", "en", "--joined-dictionary", "--workers", 2]
        flags += [
            "--trainpref",
            f"{subword_prefix}.train",
            "--validpref",
            f"{subword_prefix}.valid",
        ]
        binarize_command = self.runner.build_fairseq_command(
            "preprocess", *flags, "--destdir", self.out / "data"
        )
        plugin_command = self.runner.build_prepare_command(train, valid, 8000, self.out / "data")
        return [
            [*BASELINES_COMMAND, "encode_subwords", train, valid, subword_prefix, 8000],
            binarize_command,
        ], [plugin_command]

    def build_score_pair(self, line_count: int) -> tuple[Commands, Commands]:
        reference = Path(f"{self.write_text('newstest', line_count)}.en")
        system = reference.with_suffix(".hyp")  # the reference without each line's first word
        lines = reference.read_text("utf-8").splitlines()
        system.write_text("".join(line.partition(" ")[2] + "\n" for line in lines), "utf-8")
        reference_command = [
            sys.executable,
            "-m",
            "sacrebleu",
            reference,
            "-i",
            system,
            "-m",
            "bleu",
            "chrf",
        ]
        return [reference_command], [[*SELFKD_COMMAND, "score", "--ref", reference, system]]

    def build_average_pair(self, size: str) -> tuple[Commands, Commands]:
        checkpoint = getattr(self, size)[1]
        copies = [shutil.copy(checkpoint, self.runner.temp_dir / f"copy{k}.pt") for k in range(5)]
        mean = self.out / "mean.pt"
        return [[*BASELINES_COMMAND, "average_checkpoints", mean, *copies]], [
            [*SELFKD_COMMAND, "average", *copies, "--out", mean]
        ]

    def build_generate_pair(self, size: str, line_count: int) -> tuple[Commands, Commands]:
        data, model = getattr(self, size)
        fairseq_model, binarized_data = (
            self.runner.temp_dir / name for name in ("fairseq.pt", "binary")
        )
        shutil.rmtree(binarized_data, ignore_errors=True)
        text = self.write_text("Multi30k" if size == "tiny" else "newstest", line_count)
        self.runner.run([*BASELINES_COMMAND, "convert_to_fairseq_arch", model, fairseq_model])
        self.runner.run([*BASELINES_COMMAND, "binarize_test_set", data, text, binarized_data])
        # An untrained base model never emits EOS, so the output length is fixed.
        lengths = ["--max-len-a", 3, "--max-len-b", 20]
        lengths = lengths if size == "tiny" else ["--min-len", 30, "--max-len-b", 30]
        # The reference needs --user-dir too: upstream fairseq cannot load checkpoints without it.
        command = self.runner.build_fairseq_command(
            "generate", binarized_data, *USER_DIR_FLAGS, "--beam", 4, *lengths
        )
        fp16_flags = ["--fp16"] * (self.runner.device == "cuda")
        plugin_command = [*command, "--path", model, "--task", "selfkd_translation"]
        return [[*command, "--path", fairseq_model, *fp16_flags]], [plugin_command]

    def build_decoding_systems(self, line_count: int) -> Systems:
        """Return every way to translate the same lines with the tiny model."""
        (data, model), text = self.tiny, self.write_text("Multi30k", line_count)
        reference, generate = self.build_generate_pair("tiny", line_count)
        (translate,) = self.build_translate_commands(text)
        systems = {"reference": reference, "translate": [translate], "fairseq-generate": generate}
        shortlist = self.runner.temp_dir / "shortlist.json"
        self.runner.run([*SELFKD_COMMAND, "shortlist", data, "--out", shortlist])
        systems["translate, shortlist"] = [[*translate, "--shortlist", shortlist]]
        if self.runner.device != "cpu":
            return systems
        if self.runner.machine["bf16"]:
            systems["translate, fp32"] = [[*translate, "--precision", "fp32"]]
        for name, flags in ("int8", ["--int8"]), ("fp32", []):
            out = self.runner.temp_dir / f"export-{name}"
            flags += ["--path", str(model), "--format=ctranslate2", "--out", str(out)]
            if not out.exists():
                self.runner.run([*SELFKD_COMMAND, "export", data, *flags])
            systems[f"CTranslate2, {name}"] = [
                [*SELFKD_COMMAND, "translate", out, "--input", f"{text}.de"]
            ]
        return systems

    def build_rescore_pair(self, line_count: int) -> tuple[Commands, Commands]:
        (data, model), text = self.tiny, self.write_text("Multi30k", line_count)
        (generate_command,), _ = self.build_generate_pair("tiny", line_count)
        flags = ["--path", model, "--input", f"{text}.de", f"{text}.en"]
        return [[*generate_command, "--score-reference"]], [
            [*SELFKD_COMMAND, "rescore", data, *flags]
        ]

    def build_distill_pair(self, line_count: int) -> tuple[Commands, Commands]:
        (data, model), text = self.tiny, self.write_text("Multi30k", line_count)
        flags = ["--path", model, "--input", f"{text}.de", "--out", self.out / "distilled"]
        reference, _ = self.build_generate_pair("tiny", line_count)
        return reference, [[*SELFKD_COMMAND, "distill", data, *flags]]

    def build_format_commands(self, suffix: str, line_count: int) -> Commands:
        """Return `selfkd prepare` on a corpus file with this suffix."""
        train = write_corpus_file(self.write_text("Tatoeba", line_count), suffix)
        valid = self.write_text("Tatoeba", 1000)
        return [self.runner.build_prepare_command(train, valid, 8000, self.out / "data")]

    def build_translate_commands(self, prefix: str | Path) -> Commands:
        data, model = self.tiny
        return [[*SELFKD_COMMAND, "translate", data, "--path", model, "--input", f"{prefix}.de"]]

    def prepare_repeated_data(self, line_count: int) -> Path:
        data = self.runner.temp_dir / f"scale-{line_count}"
        if not data.exists():
            train, valid = (self.write_text("Tatoeba", count) for count in (line_count, 1000))
            self.runner.run(self.runner.build_prepare_command(train, valid, 8000, data))
        return data

    def build_train_commands(self, line_count: int) -> Commands:
        """Return a command that measures start-up plus five updates."""
        data = self.prepare_repeated_data(line_count)
        flags: list[object] = [*TRAINING_FLAGS, *PLUGIN_MODEL_FLAGS, *TINY.get_flags()]
        flags += ["--selfkd-warmup-updates", 0, "--max-update", 5]
        flags += ["--max-tokens", 4096, "--save-dir", self.out]
        return [self.runner.build_fairseq_command("train", data, *flags)]
