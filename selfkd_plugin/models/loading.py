"""Building the model of a checkpoint for a task's dictionaries."""

import copy
from argparse import Namespace

import torch
from fairseq import models
from fairseq.models import BaseFairseqModel
from fairseq.models.transformer import TransformerModel
from fairseq.tasks import FairseqTask

from ..checkpoint.compatibility import check_task
from ..checkpoint.files import get_ema_state_dict, get_plugin_state
from ..checkpoint.settings import disable_pretrained_embeddings
from ..checkpoint.state import CheckpointState
from ..errors import UserError
from ..modules.initialization import SkipRandomInitialization
from .transformer import get_upstream_only_flags


def get_checkpoint_config(state: CheckpointState, group: str) -> Namespace:
    """Return a copy of the flags that a checkpoint stores for its "task" or its "model"."""
    config = state.get("args") or state["cfg"][group]
    return Namespace(**config) if isinstance(config, dict) else copy.copy(config)


def get_checkpoint_languages(state: CheckpointState) -> tuple[str | None, ...]:
    """Return the source and target language. fairseq stores them only if -s and -t were given."""
    flags = get_checkpoint_config(state, "task")
    languages = [getattr(flags, name, None) for name in ("source_lang", "target_lang")]
    return tuple(get_plugin_state(state).get("languages", languages))


def get_architecture(state: CheckpointState) -> str:
    args = get_checkpoint_config(state, "model")
    return getattr(args, "_name", None) or args.arch


def get_model_class(path: str, state: CheckpointState) -> type[BaseFairseqModel]:
    name = get_architecture(state)
    if name not in models.ARCH_MODEL_REGISTRY:
        raise UserError(
            f"{path} has the architecture {name}, which neither fairseq nor selfkd registers: "
            "decode it with fairseq-interactive and its --user-dir"
        )
    return models.ARCH_MODEL_REGISTRY[name]


def _check_target_languages(task: FairseqTask, path: str, state: CheckpointState) -> None:
    trained_targets = {target for _, target in get_plugin_state(state).get("directions", [])}
    if trained_targets and (
        missing_targets := {target for _, target in task.directions} - trained_targets
    ):
        raise UserError(f"{path} does not translate into {', '.join(sorted(missing_targets))}")


def load_model(
    task: FairseqTask, path: str, state: CheckpointState, ema: bool = False
) -> BaseFairseqModel:
    """Return the model in eval mode, on the packed layers if they support its config."""
    check_task(state, path, task)
    _check_target_languages(task, path, state)
    args = get_checkpoint_config(state, "model")
    if get_model_class(path, state) is TransformerModel and not get_upstream_only_flags(args):
        args._name = "selfkd_transformer"
    disable_pretrained_embeddings(args)
    weights = get_ema_state_dict(state, path) if ema else dict(state["model"])
    with torch.random.fork_rng([]), SkipRandomInitialization():
        model = models.build_model(args, task)
    model.load_state_dict(weights, model_cfg=args)
    return model.eval()
