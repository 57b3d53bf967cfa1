"""The stages of `selfkd bert-teacher`: encode the text, fine-tune BERT, and store its logits."""

import logging
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from ...errors import UserError, format_flag_name
from ...inference.moses import has_moses_tokenizer, has_raw_references
from ...io.atomic import is_empty_or_missing
from ...io.locks import lock_output
from ...io.outputs import check_output_path
from ...text.corpus import CorpusSplit
from ...text.corpus_stats import compute_corpus_stats
from ...text.data_directory import DataDirectory, check_data_path
from ...text.manifest import MOSES_KEY, Manifest
from ...text.raw import RawText
from ...text.subwords import WORDPIECE_BACKEND
from .corpus import BertCorpus, write_word_piece_directory
from .options import TeacherOptions

logger = logging.getLogger(__name__)

SETTINGS_KEY = "bert_teacher"  # of the TeacherOptions in the manifest
CHECKPOINT_FILE = "teacher_checkpoint.pt"  # exists until the logits are stored


def build_bert_teacher(
    data: str | Path,
    out: str | Path,
    options: TeacherOptions | None = None,
    *,
    source: str | None = None,
    target: str | None = None,
    subword_model: str | Path | None = None,
    cpu: bool = False,
) -> DataDirectory:
    """Write `out`: the text of `data` in BERT's word pieces, and the teacher's top logits.

    Repeating the call resumes an interrupted run, and updates the valid and test sets.
    """
    out, options = Path(out), options or TeacherOptions()
    if not find_spec("transformers"):
        raise UserError("BERT needs Transformers: pip install 'selfkd_plugin[huggingface]'")
    from .finetuning import TeacherTrainer
    from .logits import load_teacher, write_teacher_logits

    check_data_path(out)
    check_output_path(out, "--out", [data, subword_model, options.model])
    data_dir = DataDirectory.open(data, source, target, subword_model)
    corpus_splits = _find_splits(data_dir)
    with lock_output(out):
        stats, word_counts = compute_corpus_stats(corpus_splits)
        # `distilled` keeps `selfkd prepare` from treating this directory as its output.
        settings: dict[str, object] = {"distilled": True, SETTINGS_KEY: asdict(options)}
        settings |= {MOSES_KEY: True} if has_moses_tokenizer(data_dir) else {}
        checksums = {name: split_stats.checksum for name, split_stats in stats.items()}
        languages = data_dir.source, data_dir.target
        manifest = Manifest(*languages, WORDPIECE_BACKEND, settings, checksums, 0, {}, [])
        previous = _read_previous_manifest(out, manifest)
        is_current = previous and (previous.settings, previous.checksums) == (settings, checksums)
        is_encoded = previous and is_current and previous.is_complete(out)
        result = DataDirectory(out, *languages)
        logits_path = result.teacher_logits_path
        if not (is_encoded and logits_path.exists()):
            model = load_teacher(options.model, cpu)
        if not is_encoded:
            arguments = out, manifest, corpus_splits, stats, word_counts
            write_word_piece_directory(*arguments, model.tokenizer.get_vocab(), model.max_positions)
        if logits_path.exists():
            logger.info("%s already has the logits of this teacher", out)
        else:
            train, valid = (BertCorpus(result, s, model.tokenizer) for s in ("train", "valid"))
            TeacherTrainer(model, train, valid, options, out / CHECKPOINT_FILE).run_training()
            write_teacher_logits(model, train, options.max_tokens, logits_path)
            logger.info("wrote %s; train on it with --bert-kd", out)
        (out / CHECKPOINT_FILE).unlink(missing_ok=True)
    return DataDirectory.open(out, *languages)


def _find_splits(data_dir: DataDirectory) -> list[CorpusSplit]:
    path = data_dir.path
    if data_dir.tags or has_raw_references(path):
        flags = "--tag" if data_dir.tags else "--vocab-from and --moses"
        raise UserError(f"{path} was prepared with {flags}, which bert-teacher does not support")
    test = path if data_dir.has_split("test") else None
    text = RawText([(data_dir.source, data_dir.target)], path, path, test)
    return text.find_splits(data_dir.subword_model)


def _read_previous_manifest(out: Path, requested: Manifest) -> Manifest | None:
    """Raise UserError if `out` has a teacher from other options or another training text."""
    if is_empty_or_missing(out):
        return None
    previous = Manifest.read(out)
    if previous is None or not isinstance(previous.settings.get(SETTINGS_KEY), dict):
        raise UserError(
            f"{out} exists and was not created by `selfkd bert-teacher`; choose another --out"
        )
    logits_path = DataDirectory(out, previous.source, previous.target).teacher_logits_path
    if not (logits_path.exists() or (out / CHECKPOINT_FILE).exists()):
        return previous

    def collect_inputs(manifest: Manifest) -> dict[str, object]:
        flags = {format_flag_name(k): v for k, v in manifest.settings[SETTINGS_KEY].items()}
        direction = f"{manifest.source}-{manifest.target}"
        return {**flags, "direction": direction, "training text": manifest.checksums.get("train")}

    old, new = collect_inputs(previous), collect_inputs(requested)
    for name in new:
        if old.get(name) != new[name]:
            raise UserError(
                f"{out} was created with {name} {old.get(name)}, not {new[name]}; "
                "choose another --out"
            )
    return previous
