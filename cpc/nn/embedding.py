"""The front end, the augmentation and the probe baseline for sequences of token ids.

A sample is one id as a float. Id 0 is an unknown or masked token, and NaN is padding.
"""

import math
from typing import cast

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cpc.distributed.sharding import uniform
from cpc.errors import CPCError
from cpc.nn.base import Augmentation, FrontendSettings, InputSpec, Local, Span

_MAX_NGRAM_COUNT = 256
_MAX_BUCKET_COUNT = 1024


class EmbeddingSettings(FrontendSettings):
    """Look up a learned vector for each token id."""

    width: PositiveInt = 32
    """Dimension of a token's embedding."""

    def build(self, modality: InputSpec) -> Local:
        token_count = getattr(modality, "distinct_tokens", None)
        if token_count is None or modality.width != 1:
            raise CPCError(f"`frontend.name={self.name}` reads token ids, not {modality.name}")
        return TokenEmbedding(token_count, self.width)


class TokenEmbedding(Local):
    """Maps ids `(batch, time, 1)` to `(batch, time, width)`. Id 0 and padding map to zeros."""

    def __init__(self, token_count: int, width: int) -> None:
        super().__init__()
        self.span = Span()
        self.width = width
        self.table = nn.Embedding(token_count + 1, width, padding_idx=0)

    def forward(self, samples: Tensor) -> Tensor:
        return cast(Tensor, self.table(_to_ids(samples, self.table.num_embeddings - 1)))


class TokenMask(Augmentation):
    """Replace random tokens with the unknown token."""

    chance: float = Field(0.15, ge=0, le=1)
    """Probability of masking each token."""

    frontend = "embedding"

    def __call__(self, x: Tensor) -> Tensor:
        return x * (uniform(x, x.shape[1], 1) >= self.chance)


class NgramCounts(Local):
    """A baseline for tokens: the count of each n-gram among those that end in a frame's hop.

    The order is the highest that gives at most 256 n-grams, so 4 for DNA, and is at least 1. The
    tokens of a vocabulary above 1,024 share buckets.
    """

    def __init__(self, token_count: int, hop: int) -> None:
        super().__init__()
        self.token_count = token_count
        self.order = max(1, int(math.log2(_MAX_NGRAM_COUNT) / math.log2(max(2, token_count))))
        self.span = Span(self.order + hop - 1, hop)
        self.width = min(token_count**self.order, _MAX_BUCKET_COUNT)

    def forward(self, samples: Tensor) -> Tensor:
        ngrams = _to_ids(samples, self.token_count).unfold(1, self.order, 1)
        powers = self.token_count ** torch.arange(self.order, device=samples.device)
        buckets = ((ngrams - 1) * powers).sum(-1) % self.width
        is_known = (ngrams > 0).all(-1).float()
        buckets, is_known = (x.unfold(1, self.span.hop, self.span.hop) for x in (buckets, is_known))
        return is_known.new_zeros(*buckets.shape[:2], self.width).scatter_add(2, buckets, is_known)


def _to_ids(samples: Tensor, token_count: int) -> Tensor:
    """Return `(batch, time)` integers. The clamp admits the noise of the causality checks."""
    return samples[..., 0].nan_to_num().clamp(0, token_count).long()
