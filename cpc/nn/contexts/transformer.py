"""A causal transformer context network with sliding-window attention and relative positions."""

from dataclasses import dataclass
from typing import Literal, Self, cast

import torch
from einops import rearrange
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from cpc.distributed.sharding import apply_dropout
from cpc.nn.base import Context, ContextSettings, State
from cpc.nn.kernels.linear import Linear
from cpc.utils.settings import Settings, make_optional_field

_MAX_UNBLOCKED_FRAMES = 256
"""Longer inputs are split into blocks of queries, so that memory grows linearly with the length."""


class TransformerLayerSettings(Settings):
    """The settings that the transformer context network and the transformer predictor share."""

    norm: Literal["pre", "post"] = make_optional_field("pre")
    """Layer normalization of each sublayer's input (pre), or after its residual sum (post)."""
    dropout: float = make_optional_field(0.0, ge=0, lt=1)
    """Dropout probability for the attention weights and the feed-forward layer's hidden units."""
    positions: Literal["bias", "keys"] = make_optional_field("bias")
    """What is learned for each relative position: a bias per head, or a vector added to keys."""
    attention_bias: bool = make_optional_field(True)
    """Whether the attention's four linear maps have biases."""


class TransformerSettings(TransformerLayerSettings, ContextSettings):
    """A causal transformer with sliding-window attention."""

    width: PositiveInt = 256
    """Model dimension, which is also the feature dimension."""
    layers: PositiveInt = 2
    """Number of transformer layers."""
    heads: PositiveInt = 4
    """Number of attention heads in each layer."""
    window: PositiveInt = 64
    """Number of frames that a layer attends to, including the current frame."""
    hidden: PositiveInt = 1024
    """Hidden size of the feed-forward layer."""

    @model_validator(mode="after")
    def _validate_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width={self.width} must be a multiple of heads={self.heads}")
        return self

    def build(self, channels: int) -> Context:
        return Transformer(channels, self)


class Transformer(Context):
    """A transformer with a key-value cache of the last `window - 1` frames.

    The state is a bool mask of the filled cache positions, `(batch, window - 1)`, followed by the
    key-value cache of each layer, `(batch, window - 1, 2 * width)`.
    """

    def __init__(self, channels: int, settings: TransformerSettings) -> None:
        super().__init__()
        self.width = settings.width
        self.cache_length = settings.window - 1
        self.embed = nn.Identity() if channels == self.width else Linear(channels, self.width)
        self.layers = nn.ModuleList(_TransformerLayer(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(self.width) if settings.norm == "pre" else nn.Identity()

    def initial_state(self, batch: int) -> State:
        weight = cast(_TransformerLayer, self.layers[0]).norm.weight
        cache = weight.new_zeros(batch, self.cache_length, 2 * self.width)
        return torch.zeros_like(cache[..., 0], dtype=torch.bool), *(cache for _ in self.layers)

    def forward(self, latents: Tensor, state: State) -> tuple[Tensor, State]:
        frame_count = latents.shape[1]
        is_filled = F.pad(state[0], (0, frame_count), value=True)
        use_blocks = torch.compiler.is_exporting() or frame_count > _MAX_UNBLOCKED_FRAMES
        blocks = _QueryBlocks(frame_count, self.cache_length + 1 if use_blocks else None)
        key_count = self.cache_length + (blocks.size or frame_count)
        position = torch.arange(key_count, device=latents.device)
        relative_position = position[self.cache_length :, None] - position
        in_window = (relative_position >= 0) & (relative_position <= self.cache_length)
        key_mask = blocks.split_frames(is_filled[..., None], self.cache_length, fill=True)
        attention_mask = in_window & key_mask[:, None, None, :, 0]
        relative_position = relative_position.clamp(0, self.cache_length)
        x = self.embed(latents)
        next_state = [is_filled[:, frame_count:]]
        for layer, kv_cache in zip(self.layers, state[1:], strict=True):
            x, keys_values = layer(x, kv_cache, relative_position, attention_mask, blocks)
            next_state.append(keys_values[:, frame_count:])
        return self.norm(x), tuple(next_state)


@dataclass(frozen=True)
class _QueryBlocks:
    """A partition of the time axis into blocks of `size` queries, or into one if `size` is None."""

    frame_count: int
    size: int | None

    def split_frames(self, x: Tensor, overlap: int = 0, fill: float = 0) -> Tensor:
        """Split `(batch, overlap + frames, c)` into `(batch * blocks, overlap + size, c)`."""
        if self.size is None:
            return x
        padded = F.pad(x, (0, 0, 0, self.size), value=fill)
        return padded.unfold(1, overlap + self.size, self.size).mT.flatten(0, 1)

    def merge_heads_and_blocks(self, x: Tensor, batch_size: int) -> Tensor:
        """Merge `(batch * blocks, heads, size, c)` into `(batch, frames, heads * c)`."""
        merged = torch.cat(x.unbind(1), dim=-1)
        return merged.reshape(batch_size, -1, merged.shape[-1])[:, : self.frame_count]


class _TransformerLayer(nn.Module):
    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        width, hidden = settings.width, settings.hidden
        self.settings = settings
        self.norm = nn.LayerNorm(width)
        self.query = Linear(width, width, bias=settings.attention_bias)
        self.key_value = Linear(width, 2 * width, bias=settings.attention_bias)
        self.mix = Linear(width, width, bias=settings.attention_bias)
        if settings.positions == "bias":  # It is initialized to decay linearly with distance.
            decay = torch.logspace(-1, -6, settings.heads, base=2)
            self.age_bias = nn.Parameter(-decay[:, None] * torch.arange(settings.window))
        else:  # The last column is for the current frame.
            head_dim = width // settings.heads
            keys = torch.empty(head_dim, settings.window).uniform_(-1, 1) * head_dim**-0.5
            self.position_keys = nn.Parameter(keys)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), Linear(width, hidden), nn.ReLU(), Linear(hidden, width)
        )

    def forward(
        self, x: Tensor, kv_cache: Tensor, distance: Tensor, mask: Tensor, blocks: _QueryBlocks
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and `kv_cache` extended with the keys and values of `x`."""
        is_pre_norm = self.settings.norm == "pre"
        heads = self.settings.heads
        dropout = self.settings.dropout * self.training
        inputs = self.norm(x) if is_pre_norm else x
        query = rearrange(blocks.split_frames(self.query(inputs)), "b t (h c) -> b h t c", h=heads)
        keys_values = torch.cat([kv_cache.to(query.dtype), self.key_value(inputs)], dim=1)
        kv_blocks = blocks.split_frames(keys_values, kv_cache.shape[1])
        key, value = rearrange(kv_blocks, "b t (two h c) -> two b h t c", two=2, h=heads)
        bias = torch.where(mask, self._compute_position_logits(query, distance), -torch.inf)
        attended = _compute_attention(query, key, value, bias.to(query.dtype), dropout)
        x = x + self.mix(blocks.merge_heads_and_blocks(attended, x.shape[0]))
        output_norm, expand, activation, contract = self.feed_forward
        inputs = output_norm(x) if is_pre_norm else self.norm(x)
        update = contract(apply_dropout(activation(expand(inputs)), dropout))
        return x + update if is_pre_norm else output_norm(inputs + update), keys_values

    def _compute_position_logits(self, query: Tensor, distance: Tensor) -> Tensor:
        """Return the term that `distance`, `(queries, keys)`, adds to the attention logits."""
        if self.settings.positions == "bias":
            return self.age_bias[:, distance]
        logits: Tensor = query @ (self.position_keys.flip(1) * query.shape[-1] ** -0.5)
        return logits.gather(-1, distance.expand(*query.shape[:2], -1, -1))


def _compute_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float
) -> Tensor:
    """Apply scaled dot-product attention. The fused kernel's dropout would depend on sharding."""
    if not dropout:
        return F.scaled_dot_product_attention(query, key, value, attn_mask=bias)
    logits: Tensor = (query * query.shape[-1] ** -0.5) @ key.mT + bias
    return apply_dropout(logits.softmax(-1), dropout).to(value.dtype) @ value
