"""Fixes for training on several processes."""

from typing import Any

import torch
from fairseq.distributed import utils as distributed_utils
from fairseq.models import distributed_fairseq_model
from omegaconf import OmegaConf
from torch.nn.parallel import DistributedDataParallel

_original_broadcast_object = distributed_utils.broadcast_object


def install() -> None:
    # A resume sends the checkpoint to the other ranks with these in place of its tensors.
    torch.serialization.add_safe_globals([distributed_utils._TensorPlaceholder])
    distributed_utils.broadcast_object = _broadcast_object
    distributed_fairseq_model.DistributedDataParallel = _build_data_parallel


def _broadcast_object(obj: object, *args: object, **kwargs: object) -> object:
    """A resume sends the other ranks a DictConfig, which `weights_only` loading rejects."""
    if isinstance(obj, dict) and OmegaConf.is_config(obj.get("cfg")):
        obj = {**obj, "cfg": OmegaConf.to_container(obj["cfg"], enum_to_str=True)}
    return _original_broadcast_object(obj, *args, **kwargs)


def _build_data_parallel(module: torch.nn.Module, **kwargs: Any) -> DistributedDataParallel:
    """fairseq passes GPU indices as `device_ids` even when `module` is on the CPU."""
    if next(module.parameters()).device.type == "cpu":
        kwargs.update(device_ids=None, output_device=None)
    return DistributedDataParallel(module, **kwargs)
