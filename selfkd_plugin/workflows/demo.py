"""`selfkd demo`: prepare, train, average, translate and score in one call."""

import logging
from dataclasses import dataclass
from pathlib import Path

from ..checkpoint.files import get_num_updates, read_checkpoint
from ..errors import UserError
from ..io.atomic import is_empty_or_missing
from ..io.locks import lock_output
from ..io.outputs import check_output_path
from ..metrics.comparison import SystemScore
from ..text.raw import RawText, list_input_files
from ..text.reading import read_lines, write_lines
from ..text.synthetic import write_corpus
from .average import average
from .fairseq_train import run_fairseq_train
from .prepare import prepare_text
from .score import score

logger = logging.getLogger(__name__)

MARKER_FILENAME = ".selfkd-demo"
TEACHER_FLAGS = (
    "--task selfkd_translation --arch selfkd_transformer_tiny --criterion selfkd_cross_entropy"
)
STUDENT_FLAGS = "--task hint_nat_translation --arch hint_nat_tiny --criterion hint_nat_loss"
COMMON_FLAGS = """
    --label-smoothing 0.1 --share-all-embeddings --optimizer adam --adam-betas (0.9,0.98)
    --lr-scheduler inverse_sqrt --store-ema --ema-decay 0.98 --no-epoch-checkpoints
    --distributed-world-size 1 --num-workers 0 --skip-invalid-size-inputs-valid-test
"""
# (vocabulary size, default number of updates, fairseq-train flags)
SYNTHETIC_PRESET = (
    1000,
    700,
    "--encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 64 --encoder-ffn-embed-dim 128 "
    "--dropout 0 --max-tokens 800 --lr 0.004 --validate-interval 4 --save-interval 4",
)
USER_CORPUS_PRESET = 6000, 2000, "--dropout 0.1 --max-tokens 2000 --lr 0.003"


@dataclass(frozen=True)
class DemoResult:
    synthetic: bool
    samples: list[tuple[str, str, str]]  # source, translation, reference
    scores: list[SystemScore]


def demo(
    out: str | Path,
    text: RawText | None = None,
    *,
    updates: int | None = None,
    keep_overlap: bool = False,
    nat: bool = False,
    cpu: bool = False,
) -> DemoResult:
    """Run the pipeline in `out` on `text`, by default a synthetic corpus."""
    out, synthetic = Path(out), text is None
    train, valid, test = (out / "synthetic" / split for split in ("train", "valid", "test"))
    text = text or RawText([("src", "tgt")], train, valid, test)
    with lock_output(out):
        if not (is_empty_or_missing(out) or (out / MARKER_FILENAME).exists()):
            raise UserError(f"--out {out} is not empty and is not a demo directory; choose another")
        out.mkdir(exist_ok=True)
        (out / MARKER_FILENAME).touch()
        if synthetic:
            write_corpus(out / "synthetic")
        return _run_demo(out, text, synthetic, updates, keep_overlap, nat, cpu)


def _run_demo(
    out: Path,
    text: RawText,
    synthetic: bool,
    updates: int | None,
    keep_overlap: bool,
    nat: bool,
    cpu: bool,
) -> DemoResult:
    vocab_size, default_updates, flags = SYNTHETIC_PRESET if synthetic else USER_CORPUS_PRESET
    updates = updates or default_updates
    split = "test" if text.test else "valid"
    hypotheses = out / f"{split}.hyp", out / "nat" / "one-pass.hyp", out / "nat" / "rescored.hyp"
    inputs = list_input_files(text.find_splits())
    for path in hypotheses:
        check_output_path(path, "--out", inputs)

    train_paths = ", ".join(str(spec.path) for spec in text.get_specs("train"))
    logger.info("preparing %s", "a synthetic corpus" if synthetic else train_paths)
    try:
        data_directory = prepare_text(
            text, out / "data", vocab_size=vocab_size, keep_overlap=keep_overlap
        )
    except UserError as error:
        if "--overwrite" in str(error):  # new data would not match the existing checkpoints
            raise UserError(
                f"{out} contains a demo with a different corpus or --keep-overlap setting; "
                "choose another --out"
            ) from error
        raise

    common_flags = [*COMMON_FLAGS.split(), *flags.split(), *["--cpu"] * cpu]
    common_flags += ["--warmup-updates", str(updates // 5 + 1)]
    warmup_flags = "--selfkd-warmup-updates", str(2 * updates // 5)
    model = _train_model(
        out,
        [str(data_directory.path), *TEACHER_FLAGS.split(), *common_flags, *warmup_flags],
        updates,
    )

    # fairseq is slow to import, so these come after the quick checks.
    from ..inference.translator import Translator
    from .distill import distill

    tag = data_directory.read_split_tag(split)
    translators = [Translator(data_directory.path, model, cpu=cpu, tag=tag)]
    if nat:
        logger.info("translating the training set with the teacher")
        distilled = distill(data_directory.path, model, out / "nat" / "data", cpu=cpu).path
        teacher_flags = "--teacher-path", str(model)
        student = _train_model(
            out / "nat",
            [str(distilled), *STUDENT_FLAGS.split(), *common_flags, *teacher_flags],
            updates,
        )
        translators.append(Translator(distilled, student, cpu=cpu, tag=tag))
        translators.append(Translator(distilled, student, cpu=cpu, tag=tag, teacher_path=model))
    systems = dict(zip(hypotheses, translators, strict=False))

    logger.info("translating the %s set", split)
    sources = list(read_lines(data_directory.get_reference_path(split, data_directory.source)))
    for path, translator in systems.items():
        translations = translator.translate(sources)
        write_lines(path, translations)
    reference = data_directory.get_reference_path(split)
    samples = list(zip(sources, translations, read_lines(reference), strict=True))[:5]
    return DemoResult(synthetic, samples, score(reference, list(systems)))


def _train_model(run_directory: Path, arguments: list[str], updates: int) -> Path:
    """Train in `run_directory`, and return the path of a checkpoint with the EMA weights."""
    logger.info("training for %d updates; the log is %s", updates, run_directory / "train.log")
    save_dir, model = run_directory / "checkpoints", run_directory / "model.pt"
    run_fairseq_train(
        [*arguments, "--save-dir", str(save_dir)], updates, run_directory / "train.log"
    )
    last_checkpoint = save_dir / "checkpoint_last.pt"
    num_updates = get_num_updates(read_checkpoint(last_checkpoint))
    if not model.exists() or get_num_updates(read_checkpoint(model)) != num_updates:
        average([last_checkpoint], model, ema=True)
    return model
