"""A grid modality that reads each second of an audio file as a log-mel spectrogram.

cpc train spectrogram sounds/ --out runs/tiles --plugin spectrogram.py
"""

import librosa
import numpy as np
import soundfile

from cpc.kit import Grid, Recording, hookimpl

RATE = 16_000
TILE_SIZE = 32


class Spectrogram(Grid):
    suffixes = frozenset({".flac", ".wav"})

    def load(self, path):
        samples, rate = soundfile.read(path, always_2d=True)
        samples = librosa.resample(samples.mean(1), orig_sr=rate, target_sr=RATE)
        power = librosa.feature.melspectrogram(
            y=samples, sr=RATE, n_mels=TILE_SIZE, n_fft=1024, hop_length=RATE // TILE_SIZE
        )
        for second in range(len(samples) // RATE):
            tile = power[:, second * TILE_SIZE :][:, :TILE_SIZE]
            yield Recording(np.log(tile + 1e-6), name=f"{second}s")


@hookimpl
def register_modalities(register):
    register("spectrogram", Spectrogram)
