"""A fine-tuning run: checking its output directory, preparing the text, and training."""

import logging
import shlex
from collections.abc import Mapping
from pathlib import Path

from ...checkpoint.files import write_checkpoint
from ...checkpoint.state import CheckpointState
from ...errors import UserError
from ...inference.options import DEFAULT_CHECKPOINT_FILE
from ...io.checksum import compute_checksum
from ...io.locks import lock_output
from ...io.outputs import check_output_path
from ...text.data_directory import DataDirectory
from ...text.indexed_dataset import DatasetReader
from ...text.raw import RawText
from ..fairseq_train import run_fairseq_train
from ..prepare import prepare_text
from .corpora import mix_original_data, open_original_valid
from .flags import build_model_flags, choose_schedule, parse_user_flags
from .pretrained import PretrainedModel
from .record import INITIAL_FILE, LOG_FILE, SAVE_DIRECTORY, FinetuneRecord, FinetuneResult
from .selection import select_model

logger = logging.getLogger(__name__)


def finetune(
    model: PretrainedModel,
    text: RawText,
    out: str | Path,
    *,
    mix: float | None = None,
    encoder_layers: int | None = None,
    decoder_layers: int | None = None,
    flags: str = "",
    keep_overlap: bool = False,
    cpu: bool = False,
) -> FinetuneResult:
    """Adapt `model` to `text`, and write the data directory `out` with the result in model.pt.

    `mix` is the number of original training pairs to add for each new pair. `flags` are further
    flags of fairseq-train. The same call resumes an interrupted run.
    """
    out = Path(out)
    user_flags, max_update = parse_user_flags(flags)
    if text.multilingual or tuple(text.pairs[0]) != model.direction:
        raise UserError(f"the text must have the one pair {model.direction}, got {text.pairs}")
    layer_counts = {"encoder": encoder_layers, "decoder": decoder_layers}
    initial_state, is_pruned = model.build_initial_state(layer_counts)
    settings = {
        "--path (SHA-256)": compute_checksum([model.path])[:16],
        "--ema": model.ema,
        "--encoder-layers": encoder_layers,
        "--decoder-layers": decoder_layers,
        "--mix": mix and f"{mix:g}",
        "--flags": shlex.join(shlex.split(flags)),
    }
    inputs = {name: str(value or "") for name, value in settings.items()}
    check_output_path(out, "--out", [model.data, model.subword_model])
    previous = _read_previous_record(out, model, inputs)

    text = text if mix is None else mix_original_data(text, model, mix)
    splits = text.load_splits(model.subword_model)
    has_started = previous is not None and _has_started(out, previous)
    try:
        data_dir = prepare_text(
            text,
            out,
            vocab_from=model.data,
            subword_model=model.subword_model,
            moses=model.uses_moses,
            keep_overlap=keep_overlap,
            overwrite=previous is not None and not has_started,
            corpus_splits=splits,
        )
    except UserError as error:
        raise UserError(str(error).removesuffix(", or pass --overwrite")) from error

    with lock_output(out):
        if previous and previous.result and (out / DEFAULT_CHECKPOINT_FILE).is_file():
            logger.info("%s has already finished", out)
            return previous.result
        FinetuneRecord(inputs).write(out)
        write_checkpoint(initial_state, out / INITIAL_FILE)
        _train_model(data_dir, initial_state, [*["--cpu"] * cpu, *user_flags], max_update)
        evaluation_sets = {split.split: split.corpora for split in splits if split.split != "train"}
        if mix and (original_valid := open_original_valid(model)):
            evaluation_sets["original valid"] = original_valid
        result = select_model(data_dir, model, is_pruned, evaluation_sets, cpu)
        FinetuneRecord(inputs, result).write(out)
    logger.info("wrote %s", out / DEFAULT_CHECKPOINT_FILE)
    return result


def _has_started(out: Path, record: FinetuneRecord) -> bool:
    """Return whether `out` has trained weights. Until then, a rerun may change the inputs."""
    return record.result is not None or any((out / SAVE_DIRECTORY).glob("checkpoint*.pt"))


def _read_previous_record(
    out: Path, model: PretrainedModel, inputs: Mapping[str, str]
) -> FinetuneRecord | None:
    """Raise UserError if writing into `out` could replace an input or another run's files."""
    if out.resolve() in model.path.resolve().parents:
        raise UserError(f"--out {out} contains the input {model.path}; choose another --out")
    record = FinetuneRecord.read(out)
    if record is None:
        for name in DEFAULT_CHECKPOINT_FILE, INITIAL_FILE, LOG_FILE, SAVE_DIRECTORY:
            if (out / name).exists():
                raise UserError(
                    f"{out / name} exists and was not created by `selfkd finetune`; "
                    "choose another --out"
                )
    elif _has_started(out, record):
        record.check_inputs(inputs, out)
    return record


def _train_model(
    data_dir: DataDirectory, state: CheckpointState, user_flags: list[str], max_update: int | None
) -> None:
    out, initial_path = data_dir.path, str(data_dir.path / INITIAL_FILE)
    targets = DatasetReader(data_dir.find_dataset_prefix("train", "target"))
    schedule = choose_schedule(state, int(targets.sizes.sum()))
    arguments = [
        *(str(out.resolve()), "-s", data_dir.source, "-t", data_dir.target),
        *("--finetune-from-model", initial_path, "--save-dir", str(out / SAVE_DIRECTORY)),
        *build_model_flags(state, initial_path),
        *schedule.build_flags(),
        *user_flags,
    ]
    logger.info("fine-tuning on %d pairs; the log is %s", len(targets), out / LOG_FILE)
    if max_update is None:
        max_update = schedule.max_update
    run_fairseq_train(arguments, max_update, out / LOG_FILE)
