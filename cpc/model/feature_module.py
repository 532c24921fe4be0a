"""A sequence model as a differentiable `nn.Module`, for use inside another network."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc.device import DeviceConfig
from cpc.errors import CPCError
from cpc.inference.engine import MAX_FRAMES_PER_SLOT
from cpc.inference.pooling import get_layer_columns
from cpc.modality.base import Modality
from cpc.nn.base import State
from cpc.nn.tower import Tower


class FeatureModule(nn.Module):
    """A trainable copy of a tower, from samples at `sample_rate` to `width` features per frame."""

    def __init__(self, modality: Modality, tower: Tower, layer: str) -> None:
        super().__init__()
        self.modality = modality
        self.sample_rate = modality.rate
        self.tower, self.has_context = deepcopy(tower).select_layer(layer)
        self.layer_columns = get_layer_columns(tower.select_layer_widths(layer))
        self.width = tower.get_feature_dim(layer)
        if not self.has_context:
            del self.tower.context  # DistributedDataParallel rejects unused parameters.

    def forward(self, samples: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Encode a padded batch of clips.

        Args:
            samples: Floats of shape `(batch, time)` or `(batch, time, channels)`.
            lengths: Each clip's sample count, with shape `(batch,)`. The default is `time`.

        Returns:
            Features of shape `(batch, frames, width)`, which are zero past each clip's end, and
            each clip's frame count.

        Raises:
            CPCError: If `samples` or `lengths` has the wrong shape, dtype or range.
        """
        x, lengths = self._validate_inputs(samples, lengths)
        hop = self.tower.geometry.hop
        frame_count = x.shape[1] // hop
        x = torch.where(_make_valid_mask(x, lengths), self.modality.scaled(x), self.modality.blank)
        # With an extra hop, even a batch that is shorter than one frame has a frame to compute.
        x = self.pad_samples(x.to(next(self.parameters()).dtype), extra=0 if frame_count else hop)
        chunk_size = self.tower.geometry.span.count_inputs(MAX_FRAMES_PER_SLOT)
        state = self.initial_state(len(x))
        chunks = []
        with DeviceConfig(x.device).disable_tf32():
            for start in range(0, max(1, frame_count) * hop, MAX_FRAMES_PER_SLOT * hop):
                chunk, state = self.forward_chunk(x[:, start : start + chunk_size], state)
                chunks.append(chunk)
        features = torch.cat(chunks, dim=1)[:, :frame_count]
        return torch.where(_make_valid_mask(features, lengths // hop), features, 0), lengths // hop

    def initial_state(self, batch_size: int) -> State:
        """Return the context network's initial state, which is empty for a layer of the encoder."""
        return self.tower.context.initial_state(batch_size) if self.has_context else ()

    def pad_samples(self, x: Tensor, extra: int = 0) -> Tensor:
        """Pad the time axis of `x` as the tower requires, with `extra` more samples at the end."""
        before, after = self.tower.geometry.padding
        return F.pad(x, (0, 0, before, after + extra), value=self.modality.blank)

    def forward_chunk(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """Return the features of the scaled and padded samples `x`, and the next state."""
        latents = self.tower.latents(x)
        return self.tower.context(latents, state) if self.has_context else (latents, state)

    def times(self, frames: int) -> Tensor:
        """Return the times of the first `frames` frames in seconds, as float64."""
        centers = self.tower.geometry.get_center_samples(torch.arange(frames).numpy())
        return torch.from_numpy(centers / self.sample_rate)

    def _validate_inputs(self, samples: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        x = samples[..., None] if samples.ndim == 2 else samples
        channel_count = self.modality.width
        if x.ndim != 3 or x.shape[2] != channel_count or not x.is_floating_point():
            shape = "(batch, time)" if channel_count == 1 else f"(batch, time, {channel_count})"
            actual = f"{x.dtype} of shape {tuple(samples.shape)}"
            raise CPCError(f"`samples` must be floats of shape {shape}, not {actual}")
        batch, time = x.shape[:2]
        lengths = torch.as_tensor([time] * batch if lengths is None else lengths)
        is_integer_vector = lengths.shape == (batch,) and not lengths.is_floating_point()
        if not is_integer_vector or ((lengths < 0) | (lengths > time)).any():
            raise CPCError(f"`lengths` must be {batch} integers from 0 to {time}, not {lengths}")
        return x, lengths.to(x.device)


def _make_valid_mask(x: Tensor, lengths: Tensor) -> Tensor:
    """Return a mask of shape `(batch, time, 1)` that is False on padding."""
    return torch.arange(x.shape[1], device=x.device)[:, None] < lengths[:, None, None]
