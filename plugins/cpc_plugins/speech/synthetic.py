"""A synthetic speech-like corpus: random words from a source-filter model, in several voices."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import torch
from numpy.typing import NDArray
from scipy import ndimage

from cpc.kit import Demo

SAMPLE_RATE, HOP_LENGTH = 16_000, 160
# For each phone: three formant frequencies in Hz, the voicing gain and the noise gain.
PHONES = {
    "a": (750, 1200, 2600, 1.0, 0.02),
    "e": (500, 1850, 2550, 0.9, 0.02),
    "i": (300, 2250, 3000, 0.8, 0.02),
    "o": (520, 900, 2450, 0.9, 0.02),
    "u": (330, 800, 2300, 0.8, 0.02),
    "m": (260, 1050, 2200, 0.35, 0.01),
    "n": (280, 1550, 2600, 0.35, 0.01),
    "l": (380, 1250, 2850, 0.5, 0.01),
    "r": (420, 1250, 1650, 0.5, 0.01),
    "s": (4200, 5200, 6200, 0.0, 0.25),
    "sh": (2400, 3100, 4300, 0.0, 0.3),
    "f": (1400, 3600, 6000, 0.0, 0.1),
    "z": (280, 4300, 5600, 0.25, 0.15),
    "pause": (500, 1500, 2500, 0.0, 0.0),
}
_VOWELS, _CONSONANTS = list(PHONES)[:5], list(PHONES)[5:-1]


@dataclass(frozen=True)
class Voice:
    """A speaker's mean pitch in Hz, scale factor of all formants, and background noise level."""

    pitch: float
    formant_scale: float
    noise_level: float


def write_corpus(directory: Path, voices: int = 20, recordings: int = 8, words: int = 12) -> Demo:
    """Write WAV files, `manifest.csv` with their speakers and `phones.csv` with their alignments.

    Args:
        directory: The output directory.
        voices: The number of speakers.
        recordings: The number of recordings per speaker.
        words: The number of words per recording.
    """
    rng = np.random.default_rng(0)
    lexicon = [
        [str(rng.choice(phones)) for phones in [_CONSONANTS, _VOWELS] * int(rng.integers(1, 4))]
        for _ in range(40)
    ]
    manifest = ["id,path,speaker"]
    intervals = ["id,start,end,label"]
    for speaker in (f"voice{index:02d}" for index in range(voices)):
        voice = Voice(rng.uniform(90, 240), rng.uniform(0.85, 1.18), rng.uniform(0.002, 0.01))
        (directory / speaker).mkdir(parents=True, exist_ok=True)
        for take in range(recordings):
            name = f"{speaker}/take{take}"
            word_ids = rng.integers(len(lexicon), size=words)
            phones = [p for i in word_ids for p in lexicon[i] + ["pause"] * (rng.random() < 0.3)]
            durations = rng.integers(5, 14, len(phones))
            samples = _synthesize_utterance(phones, durations, voice, rng)
            soundfile.write(directory / f"{name}.wav", samples, SAMPLE_RATE)
            manifest.append(f"{name},{name}.wav,{speaker}")
            edges = np.append(0, durations.cumsum()) * HOP_LENGTH / SAMPLE_RATE
            for start, end, phone in zip(edges[:-1], edges[1:], phones, strict=True):
                intervals.append(f"{name},{start:.2f},{end:.2f},{phone}")
    (directory / "manifest.csv").write_text("\n".join(manifest) + "\n")
    (directory / "phones.csv").write_text("\n".join(intervals) + "\n")
    description = f"synthetic speech-like sound in {voices} voices, not real speech"
    return Demo(description, directory / "manifest.csv", directory / "phones.csv")


def _synthesize_utterance(
    phones: list[str], durations: NDArray[np.int64], voice: Voice, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Filter pulses and noise through smoothed formant tracks. `durations` are in frames."""
    targets = np.array([PHONES[phone] for phone in phones])
    targets[:, :3] *= voice.formant_scale * rng.normal(1, 0.05, (len(phones), 3))
    tracks = ndimage.gaussian_filter1d(targets.repeat(durations, axis=0), 1.8, axis=0)
    length = len(tracks) * HOP_LENGTH
    pitch = voice.pitch * (1 + 0.15 * np.sin(np.arange(length) * rng.uniform(2, 6) / SAMPLE_RATE))
    pulses = np.diff(np.floor(np.cumsum(pitch / SAMPLE_RATE)), prepend=0)
    voicing, noise = tracks[:, 3:].repeat(HOP_LENGTH, axis=0).T
    source = voicing * (pulses * np.sqrt(SAMPLE_RATE / pitch)) + noise * rng.normal(size=length)

    samples = _apply_formants(source, tracks[:, :3])
    gain = rng.uniform(0.1, 0.5)
    background = voice.noise_level * rng.normal(size=length)
    return np.asarray(gain * (samples / np.abs(samples).max() + background))


def _apply_formants(
    source: NDArray[np.float64], formants: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Filter `source` through three resonances, whose frequencies are `formants[frame]`."""
    size = 4 * HOP_LENGTH
    window = torch.hann_window(size, dtype=torch.float64)
    # The padding adds the frames that overlap the ends. SciPy's transform loops over frames.
    padded = torch.from_numpy(np.pad(source, HOP_LENGTH))
    spectra = torch.stft(
        padded, size, HOP_LENGTH, window=window, pad_mode="constant", return_complex=True
    )
    frequencies = np.fft.rfftfreq(size, 1 / SAMPLE_RATE)[:, None]
    tracks = np.pad(formants, [(1, 2), (0, 0)], "edge").T
    response = sum(
        gain / (1 + ((frequencies - track) / (40 + 0.04 * track)) ** 2)
        for gain, track in zip((1, 0.6, 0.3), tracks, strict=True)
    )
    filtered = torch.istft(spectra * torch.as_tensor(response), size, HOP_LENGTH, window=window)
    return filtered[HOP_LENGTH:-HOP_LENGTH].numpy()
