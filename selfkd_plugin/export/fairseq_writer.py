"""Writing a model as an upstream fairseq checkpoint."""

import shutil
from argparse import ArgumentParser, Namespace
from enum import Enum
from pathlib import Path

from fairseq import models
from fairseq.dataclass.configs import DatasetConfig, GenerationConfig
from fairseq.models.transformer import TransformerModel
from omegaconf import OmegaConf

from ..checkpoint.dictionaries import serialize_dictionaries
from ..checkpoint.files import write_checkpoint
from ..inference.fairseq_engine import FairseqEngine
from ..inference.options import DEFAULT_CHECKPOINT_FILE
from ..text.subwords import detect_subword_backend

SUPPORTS_INT8 = False

# Subword backend -> fairseq's --bpe, its option for the model, and the file that
# `from_pretrained` looks for.
_HUB_BPE = {
    "sentencepiece": ("sentencepiece", "sentencepiece_model", "sentencepiece.bpe.model"),
    "subword-nmt": ("subword_nmt", "bpe_codes", "bpecodes"),
}
_POSITION_OPTIONS = "max_source_positions", "max_target_positions"


def list_unsupported_flags(model: TransformerModel) -> list[str]:
    """Return no flags: upstream's model supports every option of a standard transformer."""
    return []


def write_model(
    engine: FairseqEngine, directory: Path, subword_path: Path | None, int8: bool
) -> None:
    """Store only tensors and built-in types, so that `torch.load` needs no allowlist."""
    model, data_dir, task = engine.models[0], engine.data_dir, engine.task
    model_config = _build_model_config(model)
    upstream_model = models.build_model(Namespace(**model_config), task)
    # fairseq 0.12.2's state dict has extra entries that it never reads.
    upstream_model.load_state_dict({**upstream_model.state_dict(), **model.state_dict()})

    task_config = {
        "_name": "translation",
        "data": ".",
        "left_pad_source": engine.padding_side == "left",
        "source_lang": data_dir.source,
        "target_lang": data_dir.target,
        **{name: model_config[name] for name in _POSITION_OPTIONS},
    }
    cfg: dict[str, object] = {"model": model_config, "task": task_config, "tokenizer": None}
    cfg["bpe"] = _copy_for_hub(subword_path) if subword_path else None
    for group, config_class in ("generation", GenerationConfig), ("dataset", DatasetConfig):
        cfg[group] = OmegaConf.to_container(OmegaConf.structured(config_class), enum_to_str=True)
    languages = (None, None) if engine.directions else (data_dir.source, data_dir.target)
    write_checkpoint(
        {
            "args": None,
            "cfg": cfg,
            "model": dict(upstream_model.state_dict()),
            "optimizer_history": [
                {
                    "criterion_name": "",
                    "optimizer_name": "",
                    "lr_scheduler_state": {},
                    "num_updates": 0,
                }
            ],
            "extra_state": {"train_iterator": None},
            "task_state": serialize_dictionaries(task.src_dict, task.tgt_dict, languages),
        },
        directory / DEFAULT_CHECKPOINT_FILE,
    )


def _build_model_config(model: TransformerModel) -> dict[str, object]:
    """Return the options of `model` that upstream's transformer defines, except for paths."""
    parser = ArgumentParser()
    TransformerModel.add_args(parser)
    config: dict[str, object] = {}
    for name in sorted({*(action.dest for action in parser._actions), *_POSITION_OPTIONS}):
        value = getattr(model.cfg, name, None)
        if value is not None and not name.endswith("_path"):
            config[name] = str(value) if isinstance(value, Enum) else value
    return config | {"_name": "transformer", "arch": "transformer"}


def _copy_for_hub(subword_path: Path) -> dict[str, str] | None:
    """Copy the subword model to the name that `from_pretrained` expects, and return `cfg.bpe`."""
    if (backend := detect_subword_backend(subword_path)) not in _HUB_BPE:
        return None
    bpe_name, option, filename = _HUB_BPE[backend]
    shutil.copyfile(subword_path, subword_path.with_name(filename))
    return {"_name": bpe_name, option: filename}
