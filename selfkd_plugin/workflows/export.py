"""`selfkd export`: writing a model that runs without the plugin."""

import logging
from pathlib import Path

from ..errors import UserError
from ..export.compatibility import check_exportable
from ..export.formats import load_writer
from ..export.subwords import copy_subword_model
from ..export.upstream_network import convert_to_upstream_network
from ..inference.fairseq_engine import FairseqEngine
from ..inference.options import EngineOptions
from ..inference.subword_engine import TRAINING_LENGTH_KEY
from ..io.atomic import atomic_directory, is_empty_or_missing
from ..io.locks import lock_output
from ..io.outputs import check_output_path
from ..text.manifest import MANIFEST_FILE, MOSES_KEY, Manifest
from ..text.tags import TAGS_KEY

logger = logging.getLogger(__name__)


def export(
    data: str | Path,
    path: str | Path,
    out: str | Path,
    format: str = "fairseq",
    *,
    int8: bool = False,
    ema: bool = False,
    source: str | None = None,
    target: str | None = None,
    subword_model: str | Path | None = None,
    moses: bool | None = None,
    encoder_layers: int | None = None,
    decoder_layers: int | None = None,
) -> Path:
    """Write the checkpoint `path` in `format` into the directory `out`, and return `out`.

    `encoder_layers` and `decoder_layers` select a student of a model trained with --aio-kd.
    """
    out, writer = Path(out), load_writer(format)
    if int8 and not writer.SUPPORTS_INT8:
        raise UserError(f"--format {format} does not support --int8; use --format ctranslate2")
    options = EngineOptions(
        cpu=True,
        precision="fp32",
        ema=ema,
        source=source,
        target=target,
        subword_model=subword_model,
        moses=moses,
    )
    with lock_output(out):
        previous = Manifest.read(out)
        if not (is_empty_or_missing(out) or (previous and "export" in previous.settings)):
            raise UserError(f"{out} exists and is not an earlier export; choose another --out")
        check_output_path(out, "--out", [data, path, subword_model])
        engine = FairseqEngine(
            data, [path], options, student_depths=(encoder_layers, decoder_layers)
        )
        check_exportable(engine, path, format)
        convert_to_upstream_network(engine.models[0])
        replaced_files = [*previous.files, MANIFEST_FILE] if previous else []
        with atomic_directory(out, replaced_files, index_file=MANIFEST_FILE) as temp_dir:
            _write_dictionaries(engine, temp_dir)
            subword_backend, subword_path = copy_subword_model(engine, temp_dir)
            writer.write_model(engine, temp_dir, subword_path, int8)
            _write_manifest(engine, temp_dir, subword_backend, format, int8)
    logger.info("wrote %s", out)
    return out


def _write_dictionaries(engine: FairseqEngine, directory: Path) -> None:
    data_dir, task = engine.data_dir, engine.task
    dictionaries = {data_dir.source: task.src_dict, data_dir.target: task.tgt_dict}
    for direction in engine.directions:
        dictionaries |= dict.fromkeys(direction, task.src_dict)
    for language, dictionary in dictionaries.items():
        dictionary.save(str(directory / data_dir.get_dictionary_path(language).name))


def _write_manifest(
    engine: FairseqEngine, directory: Path, subword_backend: str, format: str, int8: bool
) -> None:
    settings = {"export": format, "int8": int8, "directions": engine.directions}
    settings["limits"] = [engine.max_source_length, engine.max_target_length]
    if engine.training_length is not None:
        settings[TRAINING_LENGTH_KEY] = engine.training_length
    if engine.uses_moses:
        settings[MOSES_KEY] = True
    if engine.data_dir.tags:
        settings[TAGS_KEY] = engine.data_dir.tags
    Manifest(
        source=engine.data_dir.source,
        target=engine.data_dir.target,
        subword=subword_backend,
        settings=settings,
        checksums={},
        dictionary_size=engine.target_vocab_size,
        pairs={},
        files=sorted(file.name for file in directory.iterdir()),
    ).write(directory)
