"""The statistics of normal data that anomaly scoring needs, saved as `normal.*`."""

from typing import Any

import torch
from torch import Tensor, nn

from cpc.nn.tower import Tower

REFERENCE_FRAME_COUNT = 512
SIGNALS = ("surprise", "novelty", "lasting surprise", "lasting novelty")
INACTIVITY_KINDS = ("missing", "stuck", "dead")
DEVIATION_KINDS = ("level", "variation", "jump")


class AnomalyCalibration(nn.Module):
    """Buffers that a callback fills at the end of training. Their names are checkpoint keys.

    The buffers that start empty are optional: they take their shapes from a checkpoint, and stay
    empty if it lacks them. Scoring skips the step that needs an empty buffer.
    """

    def __init__(self, tower: Tower, channel_count: int) -> None:
        super().__init__()
        self.calibrated = nn.Buffer(torch.tensor(False))
        self.latents = nn.Buffer(torch.zeros(REFERENCE_FRAME_COUNT, tower.encoder.width))
        """The latents of reference frames from the training data, which serve as negatives."""
        self.contexts = nn.Buffer(torch.zeros(REFERENCE_FRAME_COUNT, tower.context.width))
        """The contexts of reference frames from the training data."""
        self.typical = nn.Buffer(torch.zeros(len(SIGNALS)))
        """The median of each of `SIGNALS` on held-out data."""
        self.limit = nn.Buffer(torch.zeros(len(SIGNALS)))
        """The threshold of each of `SIGNALS` above which a frame is anomalous."""
        self.quiet = nn.Buffer(torch.zeros(channel_count))
        """The frame-to-frame change below which a channel counts as dead."""
        self.still_limit = nn.Buffer(torch.zeros(len(INACTIVITY_KINDS), channel_count))
        """The longest normal run of frames for each of `INACTIVITY_KINDS` and each channel."""
        self.gap_limit = nn.Buffer(torch.tensor(0.0))
        """The longest normal gap in a recording, in frames."""
        self.whitening_axes = nn.Buffer(torch.zeros(0))
        """`(axes, width)`: the contexts' principal axes, scaled as `whiten_contexts` needs."""
        self.channel_bounds = nn.Buffer(torch.zeros(0))
        """`(2, channels)`: each channel's minimum and maximum."""
        self.drift_factors = nn.Buffer(torch.zeros(0))
        """`(channels,)`: the factor by which each channel's tolerance is widened for its drift."""
        self.channel_means = nn.Buffer(torch.zeros(0))
        """`(2, channels)`: each channel's mean value and mean absolute difference."""
        self.deviation_limits = nn.Buffer(torch.zeros(0))
        """`(3, channels)`: the threshold of each of `DEVIATION_KINDS`."""
        self.held_out_scores = nn.Buffer(torch.zeros(0))
        """The scores of the held-out frames, which map a false-alarm rate to a threshold."""
        self._optional_names = [name for name, buffer in self.named_buffers() if not buffer.numel()]

    def set_buffers(self, **values: Any) -> None:
        """Replace each named buffer by a float32 copy of an array of any shape."""
        for name, value in values.items():
            setattr(self, name, torch.as_tensor(value).to(self.latents, copy=True))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name in self._optional_names:
            self.set_buffers(**{name: state_dict.setdefault(prefix + name, torch.zeros(0))})
        super()._load_from_state_dict(state_dict, prefix, *args)
