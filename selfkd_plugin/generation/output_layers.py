"""A model's output layer in beam search: over the whole vocabulary, or over a shortlist."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.decoder import PackedDecoder
from ..modules.cache import compact_sentences
from ..ops.dtypes import get_compute_dtype
from .shortlist_table import PADDING_ID, ShortlistTable


class OutputLayer:
    """Has one column for each token of the vocabulary."""

    def __init__(self, decoder: PackedDecoder) -> None:
        self.decoder = decoder

    def compute_logits(self, features: Tensor, sentences: slice) -> Tensor:
        """Return fp32 logits: (batch, beam, dim) -> (sentences, beam, columns)."""
        features = features[sentences]
        logits = self.decoder.output_layer(features.flatten(0, 1))
        return logits.float().unflatten(0, features.shape[:2])

    def get_token_ids(self, columns: Tensor) -> Tensor:
        """(batch, k) -> (batch, k)"""
        return columns

    def select_sentences(self, indices: Tensor) -> None:
        """Keep only the sentences at `indices`, in that order."""


class ShortlistOutputLayer(OutputLayer):
    """The shortlist's common tokens, then each sentence's own, which do not depend on the batch."""

    def __init__(self, decoder: PackedDecoder, table: ShortlistTable, src_tokens: Tensor) -> None:
        super().__init__(decoder)
        weight = decoder.output_projection.weight
        common_ids, own_ids = table.common_ids.to(weight.device), table.select_token_ids(src_tokens)
        self.padding_bias = torch.where(own_ids == PADDING_ID, -torch.inf, 0)[:, None]
        own_ids = own_ids.clamp_min(0)
        self.token_ids = torch.cat([common_ids.expand(len(own_ids), -1), own_ids], 1)
        self.common_weight, self.own_weights = (
            F.embedding(ids, weight).to(get_compute_dtype(weight)) for ids in (common_ids, own_ids)
        )

    def compute_logits(self, features: Tensor, sentences: slice) -> Tensor:
        features = features[sentences]
        common_logits = F.linear(features, self.common_weight)
        # With the weights as the left operand, the product reads them in memory order.
        own_logits = torch.bmm(self.own_weights[sentences], features.mT).mT
        return torch.cat([common_logits.float(), self.padding_bias[sentences] + own_logits], 2)

    def get_token_ids(self, columns: Tensor) -> Tensor:
        return self.token_ids.gather(1, columns)

    def select_sentences(self, indices: Tensor) -> None:
        self.own_weights = compact_sentences(self.own_weights, indices, 0)
        self.token_ids, self.padding_bias = self.token_ids[indices], self.padding_bias[indices]
