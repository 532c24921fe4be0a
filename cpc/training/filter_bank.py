"""Fitting a tower's filter bank to the training data, before the first step."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from cpc.data.cache.sources import Clip
from cpc.data.loaders import WindowLoader
from cpc.nn.filter_bank import InputAppendingEncoder
from cpc.training.trainer import Trainer

_BATCH_COUNT, _BATCH_SIZE = 32, 8
_FRAMES_PER_WINDOW = 4
_TIME_BIN_COUNT = 8
_MAX_STATIONARY_FRACTION = 0.03
"""Stationary series give about the reciprocal of their count, so a few never count as such."""


@torch.no_grad()
def fit_filter_bank(trainer: Trainer, clips: Sequence[Clip]) -> None:
    """Fit the tower's filter bank, if it has one, to a seeded sample of `clips`.

    A run with `training.init` keeps its model's bank, as it keeps the input statistics.
    """
    config, tower = trainer.config, trainer.network.tower
    bank = tower.filter_bank
    if bank is None or config.training.init:
        return
    window = 2 * config.filter_bank.receptive_field
    loader = WindowLoader(
        clips, config.input, tower.geometry, window=window, batch_size=_BATCH_SIZE, per_group=1
    )
    encoder = InputAppendingEncoder(tower.encoder, bank.input_width)
    generator = torch.Generator().manual_seed(config.training.seed)
    outputs, profiles = [], []
    for step in range(_BATCH_COUNT):
        batch = loader.load_batch(config.training.seed, step).to(trainer.device)
        windows = encoder.average_inputs(tower.apply_frontend(batch.samples))
        for inputs, length in zip(windows, batch.lengths.clamp_min(1).tolist(), strict=True):
            history = F.pad(inputs[None], (0, 0, bank.history_length, 0))
            indices = torch.randint(length, (_FRAMES_PER_WINDOW,), generator=generator)
            outputs.append(bank.filter_frames(history, indices.to(trainer.device))[0])
            columns = torch.cat([inputs, inputs.abs()], dim=1)[:length].T
            profiles.append(F.adaptive_avg_pool1d(columns, _TIME_BIN_COUNT))
    bank.fit_thresholds(torch.cat(outputs), generator)
    bank.is_stationary.copy_(_measure_alignment(torch.stack(profiles)) < _MAX_STATIONARY_FRACTION)


def _measure_alignment(profiles: Tensor) -> Tensor:
    """Return the fraction of the variance over time that all series share, in the best column.

    Args:
        profiles: `(series, columns, time bins)`.
    """
    return (profiles.mean(0).var(-1) / (profiles.var(-1).mean(0) + 1e-9)).max()
