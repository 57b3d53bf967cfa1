"""The `selfkd prepare` calls that bring an experiment's data directory up to date."""

from dataclasses import asdict, dataclass, replace

from ...errors import UserError, format_flag_name
from ...inference.moses import has_raw_references
from ...text.manifest import Manifest
from ...text.raw import RawText
from ..prepare import prepare_text
from ..vocabulary_options import VocabularyOptions
from .design import ExperimentSetup
from .evaluation_data import EvaluationData


@dataclass(frozen=True)
class PrepareCall:
    """One call. It writes the data directory, or only its test set if `update_test` is set."""

    setup: ExperimentSetup
    text: RawText
    update_test: bool

    @property
    def keep_overlap(self) -> bool:
        return self.setup.keep_overlap is not False

    @property
    def vocabulary(self) -> VocabularyOptions:
        design, data = self.setup.design, self.setup.data
        subword, size = (
            (None, None) if design.vocab_from else (data["--subword"], data["--vocab-size"])
        )
        return VocabularyOptions(
            subword, size, design.vocab_from, design.subword_model, design.moses
        )

    @property
    def command(self) -> list[str]:
        languages = get_language_flags(self.text) or ["--pairs", *self.setup.data["languages"]]
        command = ["selfkd", "prepare", *languages, *_format_corpus_flags(self.text)]
        for name, value in asdict(self.vocabulary).items():
            if isinstance(value, bool):
                command.append(format_flag_name(name if value else f"no_{name}"))
            elif value is not None:
                command += [format_flag_name(name), str(value)]
        command += ["--keep-overlap"] * self.keep_overlap
        command += ["--update-test" if self.update_test else "--overwrite"]
        return [*command, "--out", str(self.setup.out / "data")]

    def run(self) -> None:
        prepare_text(
            self.text,
            self.setup.out / "data",
            **asdict(self.vocabulary),
            corpus_splits=[
                corpus_split
                for corpus_split in self.setup.corpus_splits
                if corpus_split.split != "test" or self.text.test
            ],
            keep_overlap=self.keep_overlap,
            overwrite=not self.update_test,
            update_test=self.update_test,
        )


def plan_preparations(setup: ExperimentSetup) -> list[PrepareCall]:
    """Return the pending calls. Once training has started, none changes the training pairs."""
    if setup.design.data_path or setup.is_prepared:
        return []
    text, directory = setup.text, setup.out / "data"
    manifest = Manifest.read(directory)
    test_update = [PrepareCall(setup, text, update_test=True)] * bool(setup.test_checksums)
    has_training_data = manifest and manifest.is_complete(directory, ignore_test=True)
    if setup.has_started and has_training_data and test_update:
        return test_update
    if setup.keep_overlap is not False or setup.excluded_tests == setup.test_checksums:
        return [PrepareCall(setup, text, update_test=False)]
    if not setup.excluded_tests:
        return [PrepareCall(setup, replace(text, test=None), update_test=False), *test_update]
    raise UserError(
        f"{directory} is incomplete, and its training pairs depend on the --test that the "
        "experiment began with; run the command once with that --test"
    )


def list_evaluation_data(setup: ExperimentSetup) -> list[EvaluationData]:
    """Return the directories to write after `plan_preparations`, unless they are current."""
    directories = list(setup.test_sets.values())
    if path := setup.design.data_path:
        own_splits = EvaluationData(
            setup.out / "data",
            path,
            setup.text,
            setup.corpus_splits,
            setup.data["text"] | setup.test_checksums,
            setup.design.subword_model,
            has_raw_references(path),
        )
        directories.insert(0, own_splits)
    return directories


def _format_corpus_flags(text: RawText) -> list[str]:
    flags = []
    for split in "train", "valid", "test":
        for spec in text.get_specs(split):
            flags += [f"--{split}", str(spec.path)]
            flags += ["--weight", str(spec.weight)] * (spec.weight != 1)
            flags += ["--tag", spec.tag] if spec.tag else []
            flags += ["--columns", *spec.columns] if spec.columns else []
    flags += ["--valid-size", str(text.valid_size)] if text.valid_size else []
    flags += ["--data-seed", str(text.seed)] * (text.seed is not None and text.uses_seed)
    return flags + ["--clean"] * text.clean


def get_language_flags(text: RawText) -> list[str]:
    return [] if text.multilingual else ["-s", text.pairs[0][0], "-t", text.pairs[0][1]]
