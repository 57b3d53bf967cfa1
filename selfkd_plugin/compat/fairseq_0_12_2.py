"""fairseq 0.12.2, whose encoder layers hold eight unused copies of their weights for a kernel."""

import re
from itertools import compress

import torch
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

from ..checkpoint.state import CheckpointState

is_fastpath_parameter = re.compile(
    r"encoder\.layers\.\d+\.(in_proj|out_proj|fc1|fc2)_(weight|bias)"
).fullmatch


def install() -> None:
    """A loaded stock encoder in eval mode calls that private kernel of torch, which now raises."""
    TransformerEncoderLayerBase.can_use_fastpath = property(lambda _: False, lambda *_: None)


def remove_fastpath_weights(weights: dict[str, torch.Tensor]) -> None:
    for name in list(filter(is_fastpath_parameter, weights)):
        del weights[name]


def remove_fastpath_optimizer_state(state: CheckpointState, model: torch.nn.Module) -> None:
    """Optimizer state is stored by parameter index, so a model without the copies skips them."""
    trainable_names = {name for name, p in model.named_parameters() if p.requires_grad}
    stored = {
        k: w for k, w in state["model"].items() if k in trainable_names or is_fastpath_parameter(k)
    }
    is_trainable = [name in trainable_names for name in stored]
    optimizer = state.get("last_optimizer_state")
    if all(is_trainable) or not optimizer:
        return
    group = optimizer["param_groups"][0]
    if len(group["params"]) == len(is_trainable):
        group["params"] = [*compress(group["params"], is_trainable)]
        optimizer["state"] = {k: v for k, v in optimizer["state"].items() if k in group["params"]}
    elif len(group["params"]) == 1:  # --fp16 keeps all of it in one flat tensor
        element_mask = torch.tensor(is_trainable).repeat_interleave(
            torch.tensor([w.numel() for w in stored.values()])
        )
        for moments in optimizer["state"].values():
            moments.update(
                {k: v[element_mask] for k, v in moments.items() if getattr(v, "ndim", 0) == 1}
            )
