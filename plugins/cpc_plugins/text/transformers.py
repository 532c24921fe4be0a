"""TransformerEncoder sentence encoders: trained from scratch, or pretrained such as BERT."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn

from cpc.kit import LayerShape, Local, PretrainedNetwork, PretrainedSettings, Span

from .tokens import TokenEncoderSettings, to_token_ids

_BUCKET_SIZE = 32
"""The number of sentences of similar length that are padded and encoded together on a CPU."""
_RESIDUAL_SCALE = 0.02
"""Scales each layer's residual to about the norm of a token's embedding."""
type Pooling = Literal["mean", "cls", "first-last"]


class TransformerSettings(TokenEncoderSettings):
    """A transformer sentence encoder that is trained from scratch."""

    width: PositiveInt = 128
    """Dimension of a sentence's latent."""
    layers: PositiveInt = 2
    """Number of transformer layers."""
    heads: PositiveInt = 4
    """Number of attention heads."""

    @model_validator(mode="after")
    def _check_head_count(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width={self.width} must be a multiple of heads={self.heads}")
        return self

    def build(self, channels: int) -> Local:
        return TransformerEncoder(self, channels)


class BertSettings(PretrainedSettings):
    """A pretrained text encoder, such as BERT."""

    pooling: Pooling = "mean"
    """The last layer's mean, its first token (cls), or the mean of the first and last layers."""

    def build(self, channels: int) -> Local:
        return BertEncoder(PretrainedNetwork(self), self.pooling)


class _SentenceEncoder(Local, ABC):
    """Encodes each sentence separately. On a CPU, duplicates and most padding are skipped."""

    span = Span()
    layer_count: int

    @abstractmethod
    def encode_tokens(self, tokens: Tensor, mask: Tensor, indices: Sequence[int]) -> list[Tensor]:
        """Map ids and a mask, `(sentences, tokens)`, to `(sentences, width)` for each layer."""

    def list_layers(self) -> list[LayerShape]:
        return [LayerShape(self.width, self.span)] * self.layer_count

    def forward(self, rows: Tensor) -> Tensor:
        return self._encode_rows(rows, [self.layer_count - 1])

    def forward_layers(self, count: int, *inputs: Tensor) -> list[Tensor]:
        return list(self._encode_rows(inputs[0], range(count)).chunk(count, dim=-1))

    def _encode_rows(self, rows: Tensor, indices: Sequence[int]) -> Tensor:
        tokens = to_token_ids(rows).flatten(0, 1)
        if not rows.is_cpu:  # On a GPU, the code below would force a synchronization.
            return self._encode_padded(tokens, indices).view(*rows.shape[:2], -1)
        distinct, inverse = tokens.unique(dim=0, return_inverse=True)
        ends = ((distinct > 0) * torch.arange(1, tokens.shape[1] + 1)).amax(1).clamp_min(1)
        order = ends.argsort(stable=True)
        buckets = (distinct[bucket, : ends[bucket[-1]]] for bucket in order.split(_BUCKET_SIZE))
        latents = torch.cat([self._encode_padded(bucket, indices) for bucket in buckets])
        return latents.index_select(0, order.argsort()[inverse]).view(*rows.shape[:2], -1)

    def _encode_padded(self, tokens: Tensor, indices: Sequence[int]) -> Tensor:
        mask = tokens > 0
        mask[:, 0] |= ~mask.any(1)  # Attention needs one unmasked token per row.
        return torch.cat(self.encode_tokens((tokens - 1).clamp_min(0), mask, indices), dim=-1)


def _masked_mean(states: Tensor, mask: Tensor) -> Tensor:
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class TransformerEncoder(_SentenceEncoder):
    """A pre-norm transformer with mean pooling, for rows of `row_length` tokens."""

    def __init__(self, settings: TransformerSettings, row_length: int) -> None:
        super().__init__()
        self.width = width = settings.width
        self.layer_count = settings.layers
        self.embedding = nn.Embedding(settings.vocabulary_size, width)
        self.embedding.weight.data *= 0.002
        self.positions = nn.Parameter(torch.zeros(row_length, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, settings.heads, 2 * width, dropout=0, batch_first=True, norm_first=True
            )
            for _ in range(settings.layers)
        )
        # The model starts as a bag of tokens. Positions are multiplicative and the norm comes last,
        # so a token that training never saw stays small. This matters with few captions.
        for name, parameter in self.layers.named_parameters():
            if "out_proj" in name or "linear2" in name:
                nn.init.zeros_(parameter)
        self.norm = nn.LayerNorm(width)

    def encode_tokens(self, tokens: Tensor, mask: Tensor, indices: Sequence[int]) -> list[Tensor]:
        x = self.embedding(tokens) * (1 + self.positions[: tokens.shape[1]])
        outputs = []
        for index, layer in enumerate(self.layers[: indices[-1] + 1]):
            x = x.lerp(layer(x, src_key_padding_mask=~mask).float(), _RESIDUAL_SCALE)
            if index in indices:
                mean = _masked_mean(x, mask)
                outputs.append(self.norm(mean) if index == self.layer_count - 1 else mean)
        return outputs


class BertEncoder(_SentenceEncoder):
    """Pools the hidden states of a pretrained transformer."""

    def __init__(self, pretrained: PretrainedNetwork, pooling: Pooling) -> None:
        super().__init__()
        self.published = pretrained
        self.pooling = pooling
        self.width = pretrained.network.config.hidden_size
        # The mean of the first and last layers is one more layer.
        self.layer_count = pretrained.network.config.num_hidden_layers + (pooling == "first-last")

    def init_weights(self) -> None:
        self.published.load_pretrained_weights()

    def encode_tokens(self, tokens: Tensor, mask: Tensor, indices: Sequence[int]) -> list[Tensor]:
        output = self.published.network(tokens, attention_mask=mask, output_hidden_states=True)
        states = [*output.hidden_states[1:-1], output.last_hidden_state]
        if self.pooling == "first-last":
            states.append((output.hidden_states[1] + states[-1]) / 2)
        # In some architectures, the number of hidden states differs from that of layers.
        selected = [states[-1 if index == self.layer_count - 1 else index] for index in indices]
        if self.pooling == "cls":
            return [state[:, 0] for state in selected]
        return [_masked_mean(state, mask) for state in selected]
