"""A speech model as an upstream of s3prl, the toolkit of the SUPERB benchmark."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
lazy from torchaudio.functional import resample

import cpc

from .modality import SpeechModality

SAMPLE_RATE = 16_000
"""The rate of the waveforms that s3prl passes to every upstream."""


class UpstreamExpert(nn.Module):
    """A trainable copy of a speech model, with the interface that s3prl calls.

    Args:
        ckpt: A run directory, or anything else that `cpc.load` accepts.
        **unused: s3prl also passes `model_config` and `refresh`, which a run does not need.

    Raises:
        CPCError: If `ckpt` is missing or is not a speech model.
    """

    def __init__(self, ckpt: str | os.PathLike[str] | None = None, **unused: object) -> None:
        super().__init__()
        if not ckpt:
            raise cpc.CPCError("`ckpt` is missing: pass a run, with -k on s3prl's command line")
        model = cpc.load(ckpt, "cpu")
        if not isinstance(modality := model.config.input, SpeechModality):
            raise cpc.CPCError(f"s3prl needs a speech model, but {ckpt} reads {modality.name}")
        self.features = model.module("all")
        hop = self.features.tower.geometry.hop * SAMPLE_RATE / self.features.sample_rate
        if not hop.is_integer():
            raise cpc.CPCError(
                f"s3prl needs a whole number of 16 kHz samples per frame, not {hop:g}"
            )
        self._downsample_rate = int(hop)

    def get_downsample_rates(self, key: str) -> int:
        """Return the number of 16 kHz samples per frame, which is the same for every `key`."""
        return self._downsample_rate

    def forward(self, wavs: Sequence[Tensor]) -> dict[str, Tensor | list[Tensor]]:
        """Encode 16 kHz waveforms of shape `(samples,)` and of any lengths.

        Returns:
            Padded features of shape `(batch, frames, width)`, by layer name. `hidden_states` lists
            all layers, padded with zeros to one width, since s3prl takes their weighted sum.
        """
        if (rate := round(self.features.sample_rate)) != SAMPLE_RATE:
            wavs = [resample(wav, SAMPLE_RATE, rate) for wav in wavs]
        lengths = torch.tensor([len(wav) for wav in wavs])
        joined, _ = self.features(pad_sequence(list(wavs), batch_first=True), lengths)
        # Downstream models call `view`, which needs contiguous tensors.
        layers = {
            name: joined[..., columns].contiguous()
            for name, columns in self.features.layer_columns.items()
        }
        width = max(layer.shape[-1] for layer in layers.values())
        hidden_states = [F.pad(layer, (0, width - layer.shape[-1])) for layer in layers.values()]
        return {**layers, "hidden_states": hidden_states, "last_hidden_state": hidden_states[-1]}
