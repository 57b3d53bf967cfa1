"""LayerNorm, plain or with a gain and a bias for each target language."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layout import BatchLayout


class Norm(nn.LayerNorm):
    def forward(self, x: Tensor, layout: BatchLayout | None = None) -> Tensor:
        return super().forward(x)


class LanguageNorm(nn.Module):
    def __init__(self, dim: int, num_languages: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(num_languages, dim))
        self.bias = nn.Parameter(torch.zeros(num_languages, dim))

    def forward(self, x: Tensor, layout: BatchLayout) -> Tensor:
        """(num_tokens, dim) -> (num_tokens, dim)"""
        assert layout.language_ids is not None
        gain, bias = (F.embedding(layout.language_ids, table) for table in (self.weight, self.bias))
        return bias.addcmul_(F.layer_norm(x, x.shape[1:]), gain)


def build_norm(dim: int, num_languages: int) -> nn.Module:
    """Return a LanguageNorm, or a plain LayerNorm if `num_languages` is 0."""
    return LanguageNorm(dim, num_languages) if num_languages else Norm(dim)
