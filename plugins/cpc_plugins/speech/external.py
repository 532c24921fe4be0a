"""Speech models from transformers: wav2vec 2.0, HuBERT, WavLM and Whisper's encoder."""

import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
lazy import transformers
lazy from transformers.models.whisper import modeling_whisper

from cpc.kit import ExternalEncoder, SampleBlock, Span, build_transformers_model

_DEFAULT_SAMPLE_RATE = 16_000
_SEGMENT_SECONDS = 30
_VARIANCE_EPSILON = 1e-7
"""The value in `transformers.Wav2Vec2FeatureExtractor`."""
_WHISPER_ENCODER_KEY = re.compile(r"(?:model\.)?encoder\.(.+)")
_WHISPER_STRIDE = 2
"""Spectrogram frames per output frame."""
_hook_lock = threading.Lock()
"""A forward hook would also record the calls of other threads."""


class Wav2Vec2Encoder(ExternalEncoder):
    """wav2vec 2.0, HuBERT or WavLM: unpadded convolutions on the waveform, and a transformer."""

    def __init__(
        self, config: Any, preprocessing: Mapping[str, Any], state_dict: Mapping[str, Tensor] | None
    ) -> None:
        super().__init__(config, preprocessing, state_dict)
        rate = preprocessing.get("sampling_rate", _DEFAULT_SAMPLE_RATE)
        self.input_settings = {"name": "speech", "sample_rate": rate}
        spans = map(Span, config.conv_kernel, config.conv_stride, strict=True)
        self.span = reduce(Span.compose_with, spans)
        self.width = config.hidden_size
        self.depth = config.num_hidden_layers
        self.segment_length = _SEGMENT_SECONDS * rate
        # Models with layer norm in their convolutions are trained on standardized waveforms.
        default = bool(preprocessing) or config.feat_extract_norm == "layer"
        self.standardizes = preprocessing.get("do_normalize", default)
        # Without masking there is no mask embedding, which some checkpoints lack.
        config.mask_time_prob = config.mask_feature_prob = 0.0
        model_class = transformers.MODEL_MAPPING[type(config)]
        self.network = build_transformers_model(model_class, config, state_dict)

    def preprocess(self, samples: SampleBlock) -> Tensor:
        waveform = samples[:, 0]
        if self.standardizes:
            waveform = (waveform - waveform.mean()) / np.sqrt(waveform.var() + _VARIANCE_EPSILON)
        return torch.tensor(waveform)[None]

    def forward(self, inputs: Tensor, indices: Sequence[int]) -> list[Tensor]:
        return _compute_hidden_states(self.network, self.network.encoder.layers, inputs, indices)


class WhisperEncoder(ExternalEncoder):
    """Whisper's encoder, which reads the log-mel spectrogram of a zero-padded segment."""

    def __init__(
        self, config: Any, preprocessing: Mapping[str, Any], state_dict: Mapping[str, Tensor] | None
    ) -> None:
        super().__init__(config, preprocessing, state_dict)
        keys = preprocessing.keys() & {"sampling_rate", "hop_length", "n_fft"}
        options = {key: preprocessing[key] for key in keys}
        self.extractor: Any = transformers.WhisperFeatureExtractor(config.num_mel_bins, **options)
        self.input_settings = {"name": "speech", "sample_rate": self.extractor.sampling_rate}
        # The STFT and the convolutions are centered, so frame `t` is centered on sample `t * hop`.
        self.span = Span(1, _WHISPER_STRIDE * self.extractor.hop_length)
        self.width = config.d_model
        self.depth = config.encoder_layers
        self.segment_length = config.max_source_positions * self.span.hop
        if state_dict is not None:
            matches = map(_WHISPER_ENCODER_KEY.fullmatch, state_dict)
            state_dict = {match[1]: state_dict[match[0]] for match in matches if match}
        self.network = build_transformers_model(modeling_whisper.WhisperEncoder, config, state_dict)

    def preprocess(self, samples: SampleBlock) -> Tensor:
        options = {"sampling_rate": self.extractor.sampling_rate, "max_length": self.segment_length}
        return torch.as_tensor(self.extractor(samples[:, 0], **options).input_features[0])[None]

    def forward(self, inputs: Tensor, indices: Sequence[int]) -> list[Tensor]:
        return _compute_hidden_states(self.network, self.network.layers, inputs, indices)


class _EarlyExitError(Exception):
    """Ends a forward pass before the layers whose outputs are not needed."""


def _compute_hidden_states(
    network: nn.Module, layers: nn.ModuleList, inputs: Tensor, indices: Sequence[int]
) -> list[Tensor]:
    """Return elements of the network's `hidden_states`, without running any later layer."""
    states = []

    def record_input(index: int, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        states.append(arguments[0][0])
        if index == indices[-1]:
            raise _EarlyExitError

    with _hook_lock, ExitStack() as hooks, suppress(_EarlyExitError):
        if indices[-1] == len(layers):  # Whether it follows the final norm depends on the model.
            hidden_states = network(inputs, output_hidden_states=True).hidden_states
            return [hidden_states[index][0] for index in indices]
        for index in indices:
            hooks.enter_context(
                layers[index].register_forward_pre_hook(partial(record_input, index))
            )
        network(inputs)
    return states
