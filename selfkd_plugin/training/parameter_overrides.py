"""Temporary replacement of a model's parameters and buffers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

ModuleOverrides = dict[nn.Module, dict[str, object]]


def build_parameter_overrides(
    model: nn.Module, parameters: Mapping[Any, Tensor], map_buffer: Callable[[Tensor], Tensor]
) -> ModuleOverrides:
    """Return overrides that replace each parameter by `parameters[p]` and map each buffer."""
    return {
        module: {
            "_parameters": {k: parameters.get(p) for k, p in module._parameters.items()},
            "_buffers": {k: b if b is None else map_buffer(b) for k, b in module._buffers.items()},
        }
        for module in model.modules()
    }


@contextmanager
def override_parameters(overrides: ModuleOverrides) -> Iterator[None]:
    """Apply `overrides` within the block. `functional_call` would not restore tied weights."""
    with ExitStack() as stack:
        for module, attributes in overrides.items():
            stack.callback(vars(module).update, {name: vars(module)[name] for name in attributes})
            vars(module).update(attributes)
        yield
