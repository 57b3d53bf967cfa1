"""Layer outputs of a Transformers encoder or decoder, captured by forward hooks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

from torch import Tensor, nn

from ..errors import UserError
from ..losses.self_distillation import LayerOutputs

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class StackSpec(NamedTuple):
    layers_attribute: str
    final_norm_attribute: str | None
    batch_first: bool = True


# By `config.model_type`. An unlisted model may name its final norm differently, or pad its input.
_STACK_SPECS = {
    **dict.fromkeys(["t5", "mt5", "umt5"], StackSpec("block", "final_layer_norm")),
    **dict.fromkeys(["bart", "marian"], StackSpec("layers", None)),
    **dict.fromkeys(["m2m_100", "mbart", "pegasus"], StackSpec("layers", "layer_norm")),
    "fsmt": StackSpec("layers", None, batch_first=False),
}


class StackRecorder:
    """Records the layer outputs of one stack by layer number, which LayerDrop does not shift."""

    def __init__(self, stack: nn.Module, spec: StackSpec) -> None:
        self.layers: nn.ModuleList = getattr(stack, spec.layers_attribute)
        self._final_norm = spec.final_norm_attribute and getattr(stack, spec.final_norm_attribute)
        self._batch_first = spec.batch_first
        self._outputs: dict[int, Tensor] = {}
        self._final_output: Tensor | None = None

    @contextmanager
    def record(self) -> Iterator[None]:
        """The hooks are removed on exit, so gradient checkpointing recomputes without them."""
        with ExitStack() as hooks:
            for number, layer in enumerate(self.layers, 1):
                hooks.enter_context(layer.register_forward_hook(partial(self._store, number)))
            if self._final_norm:
                hook = partial(self._store, None)
                hooks.enter_context(self._final_norm.register_forward_hook(hook))
            yield

    def get_layer_outputs(self, non_pad_mask: Tensor | None) -> LayerOutputs:
        """`non_pad_mask` is (batch, seq_len), 0 at padding; None if there is no padding."""
        if self._final_output is None:  # LayerDrop skipped every layer
            return LayerOutputs({}, Tensor())
        if non_pad_mask is not None:
            non_pad_mask = non_pad_mask if self._batch_first else non_pad_mask.T
            non_pad_mask = non_pad_mask.bool().flatten()
        return LayerOutputs(self._outputs, self._final_output, non_pad_mask)

    def _store(
        self,
        number: int | None,
        module: nn.Module,
        inputs: object,
        output: Tensor | tuple[Tensor, ...],
    ) -> None:
        """`number` is None for the final norm, which runs last."""
        self._final_output = output if isinstance(output, Tensor) else output[0]
        if number is not None:
            self._outputs[number] = self._final_output


def build_recorders(model: object) -> tuple[StackRecorder, StackRecorder]:
    """Return new recorders for the encoder and the decoder of `model`."""
    seq2seq = cast("PreTrainedModel", model)
    model_type = getattr(getattr(model, "config", None), "model_type", "")
    if not (
        model_type in _STACK_SPECS and seq2seq.can_generate() and seq2seq.config.is_encoder_decoder
    ):
        raise UserError(
            f"self-distillation does not support the model {type(model).__name__}: expected a "
            f"sequence-to-sequence model whose model_type is one of {', '.join(_STACK_SPECS)}"
        )
    spec = _STACK_SPECS[model_type]
    return StackRecorder(seq2seq.get_encoder(), spec), StackRecorder(seq2seq.get_decoder(), spec)
