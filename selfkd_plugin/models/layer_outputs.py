"""Layer outputs from any subclass of fairseq's TransformerModel, which need not return them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from fairseq.models import FairseqDecoder, FairseqEncoder
from torch import Tensor, nn

from ..errors import UserError
from ..losses.self_distillation import LayerOutputs


class LayerOutputRecorder:
    """Forward hooks that store the layer outputs of one stack, each (seq_len, batch, dim)."""

    def __init__(self) -> None:
        self.layers: dict[int, Tensor] = {}
        self.norm_output: Tensor | None = None

    def get_layer_outputs(self, non_pad_mask: Tensor) -> LayerOutputs:
        """`non_pad_mask` is (batch, seq_len), False at padding."""
        if not self.layers:  # LayerDrop skipped every layer
            return LayerOutputs({}, non_pad_mask.new_empty(0))
        final = self.layers[max(self.layers)] if self.norm_output is None else self.norm_output
        for state in *self.layers.values(), final:
            if state.shape[:2] != non_pad_mask.T.shape:
                raise UserError(
                    "self-distillation needs layers that return (length, batch, dim), but got "
                    f"{tuple(state.shape)} for tokens of shape {tuple(non_pad_mask.shape)}"
                )
        return LayerOutputs(self.layers, final, non_pad_mask.T.flatten())

    def record_layer_output(
        self, number: int, module: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]
    ) -> None:
        self.layers[number] = output if isinstance(output, Tensor) else output[0]

    def record_norm_output(self, module: nn.Module, inputs: object, output: Tensor) -> None:
        self.norm_output = output


@contextmanager
def capture_layer_outputs(stack: FairseqEncoder | FairseqDecoder) -> Iterator[LayerOutputRecorder]:
    """Record the outputs of `stack` by layer number (1-based), which LayerDrop does not shift."""
    recorder = LayerOutputRecorder()
    with ExitStack() as hooks:
        for number, layer in enumerate(stack.layers.children(), 1):
            hook = partial(recorder.record_layer_output, number)
            hooks.enter_context(layer.register_forward_hook(hook))
        if stack.layer_norm is not None:
            hooks.enter_context(stack.layer_norm.register_forward_hook(recorder.record_norm_output))
        yield recorder
