"""A training step's forward and backward pass, captured as a CUDA graph and then replayed.

Eager mode launches a step's kernels one by one from Python. A replay is a single launch.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..criterions.step_context import Objective
from ..models.transformer import SelfKDTransformer
from ..modules.linear import Linear
from ..modules.varlen import StaticBatchShape
from ..ops.compilation import enable_compilation
from ..ops.dtypes import disable_autocast
from .parameter_overrides import build_parameter_overrides, override_parameters

logger = logging.getLogger(__name__)


class GraphCapturer:
    """Captures functions as CUDA graphs that share one stream and one memory pool."""

    def __init__(self, device: torch.device, compile_layers: bool) -> None:
        self.device = device
        self.compile_layers = compile_layers  # becomes False if compilation fails
        self.stream: torch.cuda.Stream | None = None

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Return a function that repeats `function` on whatever its tensors then hold."""
        if self.stream is None:
            self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream), torch.random.fork_rng([self.device]):
                self._warm_up(function)
        graph = torch.cuda.CUDAGraph()
        # Relaxed, because the threads of the data loader and of NCCL call CUDA during the capture.
        capture = torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="relaxed")
        with enable_compilation(self.compile_layers, allow_recompile=False), capture:
            function()
        return graph.replay

    def _warm_up(self, function: Callable[[], None]) -> None:
        """Initialise the CUDA libraries and compile, neither of which a capture may contain."""
        try:
            with enable_compilation(self.compile_layers, allow_recompile=True):
                function()
        except torch._dynamo.exc.TorchDynamoException as error:  # such as a missing C compiler
            logger.warning("continuing without torch.compile, which failed: %s", error)
            self.compile_layers = False
            function()


class CUDAGraphRunner:
    """Holds one graph for each batch shape and graph key.

    The graphs read copies of the parameters, so they never trigger DDP's hooks. The copies for
    linear layers already have `compute_dtype`.
    """

    def __init__(
        self, model: SelfKDTransformer, compute_dtype: torch.dtype, compile_layers: bool
    ) -> None:
        self.model = model
        # Parameters are looked up by owner and name, because the memory check replaces them.
        owners = {
            parameter: (module, name)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False)
        }
        self.parameter_owners = list(owners.values())
        copies = {
            parameter: nn.Parameter(
                torch.empty_like(
                    parameter, dtype=compute_dtype if isinstance(module, Linear) else None
                ),
                parameter.requires_grad,
            )
            for parameter, (module, _) in owners.items()
        }
        self.parameter_copies: list[Tensor] = list(copies.values())
        # The buffers are not copied: the graphs hold their addresses.
        self.overrides = build_parameter_overrides(model, copies, lambda buffer: buffer)
        self.trainable_copies = [copy for copy in self.parameter_copies if copy.requires_grad]
        self.flat_grad = next(iter(owners)).new_empty(sum(map(torch.numel, self.trainable_copies)))
        self.loss_scale = self.flat_grad.new_ones((), dtype=torch.float32)
        self.outputs = self.loss_scale.new_empty(0)
        self.capturer = GraphCapturer(self.flat_grad.device, compile_layers)
        self.graphs: dict[Hashable, tuple[Callable[[], None], Tensor]] = {}

    def __call__(
        self,
        objective: Objective,
        graph_key: Hashable,
        shape: StaticBatchShape,
        batch: Tensor,
        loss_scale: float,
    ) -> tuple[Tensor, Tensor]:
        """Return the loss, whose backward pass sets the model's gradients, and the logged values.

        Objectives with equal `graph_key` must launch the same kernels.
        """
        parameters = [module._parameters[name] for module, name in self.parameter_owners]
        _copy_tensors(self.parameter_copies, parameters)
        self.loss_scale.fill_(loss_scale)
        if (graph_key, shape) not in self.graphs:
            static_batch = batch.clone()
            replay = self.capturer.capture(partial(self._run_step, objective, shape, static_batch))
            self.graphs[graph_key, shape] = replay, static_batch
        replay, static_batch = self.graphs[graph_key, shape]
        static_batch.copy_(batch)
        replay()
        outputs = self.outputs.clone()
        trainable = (parameter for parameter in parameters if parameter.requires_grad)
        loss = _PrecomputedGradFunction.apply(outputs[0], self.flat_grad, loss_scale, *trainable)
        return loss, outputs[1:]

    def _run_step(self, objective: Objective, shape: StaticBatchShape, batch: Tensor) -> None:
        """Run forward and backward. No tensor allocated here outlives the call."""
        model = self.model
        inputs = shape.unpack_inputs(batch, model.decoder.padding_idx, model.max_positions())
        torch.clear_autocast_cache()  # a cached cast would be missing from the graph
        with override_parameters(self.overrides):
            loss, logged = objective(inputs, self.loss_scale)
        torch.clear_autocast_cache()
        with disable_autocast(batch.device):
            grads = torch.autograd.grad(loss, self.trainable_copies, self.loss_scale)
        _copy_tensors(_unflatten_tensors(self.flat_grad, self.trainable_copies), grads)
        torch.cat([x.detach().view(-1) for x in (loss, *logged)], out=self.outputs)


@torch.no_grad()
def _copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy with one fused call for each pair of dtypes."""
    groups = defaultdict(list)
    for pair in zip(targets, sources, strict=True):
        groups[pair[0].dtype, pair[1].dtype].append(pair)
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def _unflatten_tensors(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    return torch._utils._unflatten_dense_tensors(flat, tensors)


class _PrecomputedGradFunction(torch.autograd.Function):
    """Gives `parameters` the gradient `flat_grad`, which was computed for loss * `loss_scale`."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, flat_grad: Tensor, loss_scale: float, *parameters: Tensor
    ) -> Tensor:
        ctx.flat_grad, ctx.loss_scale, ctx.parameters = flat_grad, loss_scale, parameters
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        flat_grad = ctx.flat_grad * (grad_output / ctx.loss_scale)
        return None, None, None, *_unflatten_tensors(flat_grad, ctx.parameters)
