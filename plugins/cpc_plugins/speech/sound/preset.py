"""The preset `sound`: SimCLR with an encoder and augmentations after BYOL-A's."""

from typing import Any

from cpc.kit import Shape

from ..modality import DEFAULT_SAMPLE_RATE, MIN_SAMPLE_RATE

_STFT_WINDOW_SECONDS = 0.021
"""It fits an FFT of 1,024 points at both 44.1 and 48 kHz."""
_MIN_STFT_WINDOW_SAMPLES = 168
"""Below 8 kHz, a shorter window would leave mel bands without an FFT bin."""
_DEFAULT_STEPS_PER_AUDIO_SECOND = 2
_MIN_DEFAULT_STEPS, _MAX_DEFAULT_STEPS = 500, 20_000


def build_sound_preset(shape: Shape) -> dict[str, Any]:
    """Return the settings, by section, for a corpus with the rate and the lengths of `shape`."""
    # Before a corpus is read, as for `--help`, `shape.rate` is a placeholder.
    rate = shape.rate if shape.rate >= MIN_SAMPLE_RATE else DEFAULT_SAMPLE_RATE
    stft_window = max(_STFT_WINDOW_SECONDS, _MIN_STFT_WINDOW_SAMPLES / rate)
    step_count = round(_DEFAULT_STEPS_PER_AUDIO_SECOND * int(shape.lengths.sum()) / rate)
    return {
        "input": {"sample_rate": None, "pool": "mean-max"},
        "frontend": {"name": "log-mel", "window": stft_window},
        "encoder": {"name": "conv2d"},
        "context": {"name": "none"},
        "objective": {"name": "simclr", "crop": (0.375, 0.375), "hidden": 256},
        "augment": {"time_stretch": {}, "band_shift": {}, "mix": {}, "gain": {"colour": 3}},
        "training": {
            "batch_size": 32,
            "window": 24,
            "optimizer": "muon",
            "learning_rate": 6e-3,
            "weight_decay": 0.1,
            "warmup_steps": 20,
            "decay": 0.6,
            "default_steps": min(max(step_count, _MIN_DEFAULT_STEPS), _MAX_DEFAULT_STEPS),
            # The silence detector reads only the band of speech, so it would drop calls above it.
            "keep_silence": True,
        },
    }
