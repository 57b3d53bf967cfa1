"""Initial weights: --fan-in-init, as in Xu et al. (2025), or none before a checkpoint is loaded."""

from collections.abc import Callable

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .linear import HeadLinear


@torch.no_grad()
def initialize_embedding(embedding: nn.Embedding) -> None:
    """Sample from U(+-sqrt(2 / (num_embeddings + embedding_dim))). The padding row is 0."""
    bound = (2 / (embedding.num_embeddings + embedding.embedding_dim)) ** 0.5
    embedding.weight.uniform_(-bound, bound)
    embedding.weight[embedding.padding_idx] = 0


@torch.no_grad()
def initialize_linear_layers(model: nn.Module) -> None:
    """Sample each weight from U(+-1 / sqrt(fan_in)), and set each bias to 0.

    An output projection that is tied to an embedding keeps the embedding's values.
    """
    embedding_weights = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    for module in model.modules():
        if isinstance(module, nn.Linear | HeadLinear) and module.weight not in embedding_weights:
            bound = module.weight.size(1) ** -0.5  # axis 1 is the input in both classes
            module.weight.uniform_(-bound, bound)
            if module.bias is not None:
                module.bias.zero_()


class SkipRandomInitialization(TorchFunctionMode):
    """Leaves weights uninitialised, for a model whose checkpoint then replaces all of them."""

    SAMPLERS = frozenset({"uniform_", "normal_", "kaiming_uniform_"})  # of Tensor and of nn.init

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in self.SAMPLERS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)
