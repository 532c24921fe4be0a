"""Fixed random filters at many dilations, whose outputs are appended to the `context` features.

The design follows MiniRocket (Dempster et al., arXiv 2012.08791): filters that sum to zero, and
thresholds at quantiles of the training data. The objective never sees the filters, so they add
nothing to a training step, and they retain whatever the trained network discards.
"""

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from cpc.nn.base import Context, Local, State
from cpc.utils.settings import Settings

_TAP_COUNT = 9
_DILATION_COUNT = 16
_MIN_ENERGY = 0.05
"""Added to the divisor of a normalized filter, so that it does not amplify nearly flat input."""
_RELATIVE_MARGIN, _ABSOLUTE_MARGIN = 0.01, 1e-5
"""A threshold is this far from a sampled value, or rounding would decide signs on flat input."""


class FilterBankSettings(Settings):
    """Fixed random filters of the input, which add to the features of the layer context."""

    filters: NonNegativeInt = Field(default=0, multiple_of=_DILATION_COUNT)
    """Number of filters, a multiple of 16. 0 disables them."""
    receptive_field: int = Field(default=256, ge=1, le=1 << 16)
    """Number of frames that the filters of the largest dilation cover."""


class FilterBank(nn.Module):
    """Causal filters of the front end's output, each with a threshold.

    The first half of each dilation's filters are divided by the amplitude of the values that they
    read. Like a correlation, they respond to a shape at any scale.

    Args:
        settings: The number and the extent of the filters.
        channel_count: The number of channels of the samples.
        frontend_width: The width of the front end. Its first two blocks of `channel_count` columns,
            such as values and differences, are filtered separately.
    """

    def __init__(
        self, settings: FilterBankSettings, channel_count: int, frontend_width: int
    ) -> None:
        super().__init__()
        self.width = settings.filters
        self.input_width = min(2 * channel_count, frontend_width)
        max_dilation = max(1, (settings.receptive_field - 1) // (_TAP_COUNT - 1))
        dilations = np.geomspace(1, max_dilation, _DILATION_COUNT).round().astype(np.int64)
        self.history_length = (_TAP_COUNT - 1) * max_dilation
        lags = torch.from_numpy(dilations)[:, None] * torch.arange(_TAP_COUNT)
        self.tap_indices = nn.Buffer(self.history_length - lags)
        self.weight = nn.Buffer(_draw_weights(self.width, self.input_width, channel_count))
        weights = self.weight.unflatten(1, (_TAP_COUNT, -1))
        self.energy_weight = nn.Buffer(weights[..., : weights.shape[-1] // 2].square().sum(1))
        self.thresholds = nn.Buffer(torch.zeros(self.width))
        self.is_stationary = nn.Buffer(torch.tensor(False))
        """Whether the training series have no common course in time, like windows of a log."""

    def forward(self, inputs: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        """Return the filtered `inputs` less the thresholds, and the next history."""
        frame_count = inputs.shape[1]
        history = torch.cat([history.to(inputs.dtype), inputs], dim=1)
        filtered = self.filter_frames(history, torch.arange(frame_count, device=inputs.device))
        return filtered - self.thresholds, history[:, frame_count:]

    def filter_frames(self, history: Tensor, frame_indices: Tensor) -> Tensor:
        """Return `(batch, frames, width)`. Frame 0 is at index `history_length` of `history`."""
        taps = history[:, frame_indices[:, None, None] + self.tap_indices]
        filtered = torch.einsum("btdi,dio->btdo", taps.flatten(3), self.weight)
        if normalized_count := self.energy_weight.shape[-1]:
            energies = (taps - taps.mean(3, keepdim=True)).square().sum(3)
            energies = torch.einsum("btdi,dio->btdo", energies, self.energy_weight)
            normalized = filtered[..., :normalized_count] / (energies + _MIN_ENERGY).sqrt()
            filtered = torch.cat([normalized, filtered[..., normalized_count:]], dim=-1)
        return filtered.flatten(2)

    def fit_thresholds(self, outputs: Tensor, generator: torch.Generator) -> None:
        """Set each threshold to a random quantile of `outputs`, which are `(rows, width)`."""
        indices = torch.randint(len(outputs), (1, self.width), generator=generator)
        margins = _RELATIVE_MARGIN * outputs.std(0, correction=0) + _ABSOLUTE_MARGIN
        self.thresholds.copy_(outputs.gather(0, indices.to(outputs.device))[0] + margins)


class InputAppendingEncoder(Local):
    """Appends the first `input_width` input columns, averaged over each frame's last hop."""

    def __init__(self, encoder: Local, input_width: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.input_width = input_width
        self.span = encoder.span
        self.width = encoder.width + input_width
        self.reads_valid_mask = encoder.reads_valid_mask

    def forward(self, x: Tensor, *masks: Tensor) -> Tensor:
        return torch.cat([self.encoder(x, *masks), self.average_inputs(x)], dim=-1)

    def average_inputs(self, x: Tensor) -> Tensor:
        """Return the appended columns for the front end's output `x`."""
        hop = self.span.hop
        return x[:, self.span.size - hop :, : self.input_width].unfold(1, hop, hop).mean(-1)


class FilterBankContext(Context):
    """Applies `inner` to the latents, and `bank` to the columns of `InputAppendingEncoder`."""

    def __init__(self, inner: Context, bank: FilterBank) -> None:
        super().__init__()
        self.inner = inner
        self.bank = bank
        self.width = inner.width + bank.width

    @property
    def pooling(self) -> str:
        if self.bank.is_stationary:  # Statistics of time would be noise, which few labels overfit.
            return "max-min-std-positive-crossings"
        return "max-std-positive-positive1-positive2-crossings"

    def initial_state(self, batch: int) -> State:
        history = self.bank.weight.new_zeros(batch, self.bank.history_length, self.bank.input_width)
        return *self.inner.initial_state(batch), history

    def forward(self, latents: Tensor, state: State) -> tuple[Tensor, State]:
        input_width = self.bank.input_width
        contexts, inner_state = self.inner(latents[..., :-input_width], state[:-1])
        filtered, history = self.bank(latents[..., -input_width:], state[-1])
        return torch.cat([contexts, filtered], dim=-1), (*inner_state, history)

    def for_few(self) -> Context:
        return FilterBankContext(self.inner.for_few(), self.bank)


def _draw_weights(filter_count: int, input_width: int, channel_count: int) -> Tensor:
    """Return unit-norm weights of shape `(dilations, taps * input_width, filters per dilation)`.

    A filter is a kernel that sums to zero, applied to a mix of a few channels of one block.
    """
    kernels = torch.randn(filter_count, _TAP_COUNT, 1)
    kernels -= kernels.mean(1, keepdim=True)
    primary_columns = torch.arange(filter_count)[:, None] % input_width
    columns = torch.arange(input_width)
    is_same_block = columns // channel_count == primary_columns // channel_count
    is_mixed = torch.rand(filter_count, input_width) < min(0.5, 2 / channel_count)
    gains = torch.randn(filter_count, input_width) * (is_same_block & is_mixed)
    gains = gains.masked_fill(columns == primary_columns, 1)
    weights = nn.functional.normalize((kernels * gains[:, None]).flatten(1))
    return weights.view(_DILATION_COUNT, -1, weights.shape[1]).mT.contiguous()
