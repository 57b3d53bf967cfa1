"""The seer decoder's weights, which a checkpoint stores apart from those of the model.

So every reader of `model` and of the EMA sees a plain Transformer.
"""

from collections.abc import Mapping

from torch import Tensor

from .state import CheckpointState

SEER_KEY = "seer_decoder"  # the model's attribute in training, and the key in `extra_state`


def select_seer_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in weights.items() if name.startswith(f"{SEER_KEY}.")}


def separate_seer_weights(state: CheckpointState) -> None:
    """Move the seer's weights, if any, from `model` to `extra_state`, and drop their EMA."""
    if not (seer_weights := select_seer_weights(state["model"])):
        return

    def omit_seer(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in weights.items() if name not in seer_weights}

    state["model"], extra_state = omit_seer(state["model"]), state["extra_state"]
    for key in extra_state.keys() & {"ema", "ema_fp32_params"}:
        extra_state[key] = omit_seer(extra_state[key])
    extra_state[SEER_KEY] = seer_weights


def merge_seer_weights(state: CheckpointState, initial_weights: Mapping[str, Tensor]) -> None:
    """Give `model` a seer if `initial_weights` has one: the stored seer, or else that one."""
    stored_weights = state["extra_state"].pop(SEER_KEY, {})
    for name, tensor in select_seer_weights(initial_weights).items():
        state["model"][name] = stored_weights.get(name, tensor.cpu())
