"""Functions that torch.compile fuses into a few kernels inside `enable_compilation`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from importlib import import_module
from typing import ParamSpec, TypeVar

import torch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_is_enabled = False  # not thread-local: CUDA runs the backward pass on another thread


@contextmanager
def enable_compilation(enabled: bool, allow_recompile: bool) -> Iterator[None]:
    """Without `allow_recompile`, a call that matches no earlier compilation runs eagerly."""
    global _is_enabled
    with torch.compiler.set_stance("default" if allow_recompile else "eager_on_recompile"):
        _is_enabled = enabled
        try:
            yield
        finally:
            _is_enabled = False


def maybe_compile(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Compile `function` once for any number of rows. The width of a 2-D argument is static."""

    @cache
    def get_compiled_function() -> Callable[Parameters, Result]:
        # This optimisation specialises a kernel to a range of batch sizes.
        disabled_options = {"triton.mix_order_reduction"} & set(
            import_module("torch._inductor").list_options()
        )
        return torch.compile(
            function, dynamic=True, fullgraph=True, options=dict.fromkeys(disabled_options, False)
        )

    @wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not _is_enabled:
            return function(*args, **kwargs)
        for argument in args:
            if isinstance(argument, torch.Tensor) and argument.dim() == 2:
                torch._dynamo.mark_static(argument, 1)
        # From torch 2.12 a config patch is thread-local, so the calling thread must apply it.
        with (
            # Duck shaping would assume that sizes equal in the first batch are always equal.
            import_module("torch.fx.experimental._config").patch(use_duck_shape=False),
            # An unspecialised float becomes a host tensor, which a CUDA graph cannot read.
            import_module("torch._dynamo.config").patch(specialize_float=True),
        ):
            return get_compiled_function()(*args, **kwargs)

    return wrapper
