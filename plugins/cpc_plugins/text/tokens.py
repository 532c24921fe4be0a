"""Parameter-free operations on rows of token ids, and the settings that text encoders share."""

from typing import Self

from pydantic import Field, PositiveInt
from torch import Tensor

from cpc.kit import Augmentation, CPCError, EncoderSettings, InputSpec, Local, Span, uniform

_BUCKETS = 2048


class TokenEncoderSettings(EncoderSettings):
    """The base of encoders that learn an embedding for each token of the vocabulary."""

    vocabulary_size: PositiveInt = 8192
    """Number of distinct tokens. It is set from the modality's vocabulary."""

    def fitted(self, modality: InputSpec) -> Self:
        if (token_count := getattr(modality, "distinct_tokens", None)) is None:
            raise CPCError(f"`encoder.name={self.name}` reads text, not {modality.name}")
        return self.model_copy(update={"vocabulary_size": token_count})


def to_token_ids(rows: Tensor) -> Tensor:
    """Convert float rows to integer token ids, in which 0 is padding."""
    return rows.long().clamp_min(0)


class TokenDrop(Augmentation):
    """Drop random tokens, but keep at least one in each sentence."""

    chance: float = Field(0.3, ge=0, le=1)
    """Probability of dropping each token."""

    def __call__(self, x: Tensor) -> Tensor:
        draws = uniform(x, *x.shape[1:]) * (x > 0)
        return x.masked_fill((draws < self.chance) & (draws < draws.amax(-1, keepdim=True)), 0)


class BagOfTokens(Local):
    """A probe's baseline: the square roots of a sentence's token counts, hashed into buckets."""

    def __init__(self) -> None:
        super().__init__()
        self.span = Span()
        self.width = _BUCKETS

    def forward(self, rows: Tensor) -> Tensor:
        counts = rows.new_zeros(*rows.shape[:-1], _BUCKETS)
        return counts.scatter_add_(-1, to_token_ids(rows) % _BUCKETS, (rows > 0).float()).sqrt()
