"""The structure of a fairseq checkpoint."""

from argparse import Namespace
from typing import Any, TypedDict

from torch import Tensor


class CheckpointState(TypedDict, total=False):
    """What `Trainer.state_dict` returns. The nested dictionaries are fairseq's, and untyped."""

    args: Namespace | None  # the config of a legacy checkpoint
    cfg: dict[str, Any]  # by config group
    model: dict[str, Tensor]
    criterion: dict[str, Tensor] | None
    optimizer_history: list[dict[str, Any]]  # one entry for each start or resume
    last_optimizer_state: dict[str, Any]
    task_state: dict[str, Any]
    extra_state: dict[str, Any]  # the iterator's position, the meters and the EMA
