"""The CPC paper's sentence encoder: a convolution, ReLU and the mean over the tokens."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from cpc.kit import Linear, Local, Span

from .tokens import TokenEncoderSettings, to_token_ids

_TOKEN_MULTIPLE = 256
"""The token count is rounded up to a multiple of this: oneDNN compiles a kernel for each shape."""


class ConvolutionSettings(TokenEncoderSettings):
    """A convolutional sentence encoder."""

    width: PositiveInt = 512
    """Dimension of a sentence's latent."""
    embedding: PositiveInt = 64
    """Dimension of a token's embedding."""
    kernel: PositiveInt = 3
    """Kernel size, in tokens."""

    def build(self, channels: int) -> Local:
        return ConvolutionEncoder(self)


class ConvolutionEncoder(Local):
    """Maps token rows `(batch, sentences, tokens)` to latents `(batch, sentences, width)`."""

    def __init__(self, settings: ConvolutionSettings) -> None:
        super().__init__()
        self.span = Span()
        self.width = settings.width
        self.kernel = settings.kernel
        self.embedding = nn.Embedding(settings.vocabulary_size + 1, settings.embedding, 0)
        self.embedding.weight.data *= 0.1  # Rare tokens keep their initial noise, so it is small.
        self.filters = Linear(settings.kernel * settings.embedding, settings.width)
        self.norm = nn.LayerNorm(settings.width)

    def forward(self, rows: Tensor) -> Tensor:
        tokens = to_token_ids(rows).flatten(0, 1)
        valid_mask = (tokens > 0).flatten()
        indices = valid_mask.argsort(descending=True, stable=True)
        if rows.is_cpu:  # Skip the padding. On a GPU, counting it would force a synchronization.
            indices = indices[: (int(valid_mask.sum()) // _TOKEN_MULTIPLE + 1) * _TOKEN_MULTIPLE]
        row, column = indices // tokens.shape[1], indices % tokens.shape[1]
        padded = F.pad(tokens, ((self.kernel - 1) // 2, self.kernel // 2))
        windows = self.embedding(padded.unfold(1, self.kernel, 1)[row, column]).flatten(1)
        features = self.filters(windows[None]).relu_().squeeze(0)
        if not rows.is_cpu:  # Only the CPU's `index_add` accumulates 16-bit values in float32.
            features = features.float()
        bins = torch.where(valid_mask[indices], row, len(tokens))  # The last bin sums the padding.
        sums = features.new_zeros(len(tokens) + 1, self.width).index_add(0, bins, features)
        token_counts = (tokens > 0).sum(1, keepdim=True).clamp_min(1)
        latents: Tensor = self.norm(sums[:-1].float() / token_counts)
        return latents.view(*rows.shape[:2], -1)
