"""The HEAR benchmark's API. Audio has shape `(clips, samples)` and the model's sample rate."""

from pathlib import Path

import torch
from torch import Tensor, nn

import cpc

from .modality import SpeechModality


class HearModel(nn.Module):
    """A speech model with the attributes that HEAR requires."""

    def __init__(self, model: cpc.Model) -> None:
        super().__init__()
        self.features = model.module()
        self.sample_rate = round(self.features.sample_rate)
        self.timestamp_embedding_size = self.features.width
        self.scene_embedding_size = 2 * self.features.width


def load_model(model_file_path: str | Path = "") -> HearModel:
    """Load a model from a run directory, one of its model files, or a Hugging Face repository."""
    if not model_file_path:
        raise cpc.CPCError("`model_file_path` is empty: pass the path of a run")
    path = Path(model_file_path)
    model = cpc.load(path.parent if path.is_file() else model_file_path, "cpu")
    if not isinstance(model.config.input, SpeechModality):
        raise cpc.CPCError(
            f"HEAR needs a speech model, but this one reads {model.config.input.name}"
        )
    return HearModel(model).eval()


@torch.no_grad()
def get_timestamp_embeddings(audio: Tensor, model: HearModel) -> tuple[Tensor, Tensor]:
    """Return embeddings `(clips, frames, width)` and timestamps `(clips, frames)` in ms."""
    embeddings, _ = model.features(audio)
    if not embeddings.shape[1]:
        raise cpc.ReadError(f"{audio.shape[1]} samples are too few for one frame")
    timestamps = 1000 * model.features.times(embeddings.shape[1])
    return embeddings, timestamps.to(embeddings).repeat(len(audio), 1)


def get_scene_embeddings(audio: Tensor, model: HearModel) -> Tensor:
    """Return `(clips, 2 * width)`: each feature's mean over time, then its standard deviation."""
    deviation, mean = torch.std_mean(get_timestamp_embeddings(audio, model)[0], 1, correction=0)
    return torch.cat([mean, deviation], dim=1)
