"""One matrix for each target language, between the encoder and the decoder."""

import numpy as np
import torch
from torch import Tensor, nn


class LanguageTransform(nn.Module):
    def __init__(self, dim: int, num_languages: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.eye(dim).repeat(num_languages, 1, 1))

    def forward(
        self, x: Tensor, language_ids: Tensor, host_language_ids: np.ndarray | None
    ) -> Tensor:
        """(num_tokens, dim) -> (num_tokens, dim), with one product for each language in the batch.

        `host_language_ids` is a copy of `language_ids` that avoids a device synchronisation.
        """
        order = language_ids.argsort(stable=True)
        if host_language_ids is None:
            host_language_ids = language_ids.cpu().numpy()
        counts = np.bincount(host_language_ids, minlength=len(self.weight)).tolist()
        groups = zip(x.index_select(0, order).split(counts), self.weight.unbind(), strict=True)
        products = [rows @ matrix for rows, matrix in groups if len(rows)]
        return torch.cat(products).index_select(0, order.argsort())
