"""Copies of a model's weights that are kept from one batch to the next.

Autocast would cast every weight again for each batch, and a CPU kernel would reorder it for each
product. Either is a third of a single sentence's latency.
"""

from contextlib import AbstractContextManager, nullcontext
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..models.transformer import PackedModel
from ..modules.linear import Linear
from ..ops.dtypes import get_compute_dtype
from ..ops.matmul import make_inference_weight
from .parameter_overrides import ModuleOverrides, override_parameters

_CacheKey = tuple[torch.dtype, list[tuple[int, int]]]  # with each weight's address and version
_cache: WeakKeyDictionary[nn.Module, tuple[_CacheKey, ModuleOverrides]]
_cache = WeakKeyDictionary()


def use_inference_weights(model: object) -> AbstractContextManager[None]:
    """Return a context in which the linear layers' weights are those of `make_inference_weight`.

    Call it under autocast, and not during training: fairseq's optimisers write through `.data`,
    which leaves a tensor's version unchanged.
    """
    if not isinstance(model, PackedModel):
        return nullcontext()
    output_weight = model.decoder.output_projection.weight
    dtype = get_compute_dtype(output_weight)
    is_nested = not isinstance(output_weight, nn.Parameter)  # threads can share the outer context
    if is_nested or (dtype == output_weight.dtype and not output_weight.is_cpu):
        return nullcontext()
    cached = _cache.get(model)
    if cached is None or cached[0] != (dtype, _get_weight_versions(cached[1])):
        layers = [module for module in model.modules() if isinstance(module, Linear)]
        overrides: ModuleOverrides = {
            layer: {
                "_parameters": {
                    name: None if weight is None else make_inference_weight(weight, dtype)
                    for name, weight in layer._parameters.items()
                }
            }
            for layer in (*layers, model.decoder.output_projection)
        }
        cached = _cache[model] = (dtype, _get_weight_versions(overrides)), overrides
    return override_parameters(cached[1])


def _get_weight_versions(overrides: ModuleOverrides) -> list[tuple[int, int]]:
    weights = (weight for layer in overrides for weight in layer._parameters.values())
    return [(weight.data_ptr(), weight._version) for weight in weights if weight is not None]
