"""The targets of distillation: a frozen teacher's features, computed once and cached.

The features pass through the decode cache as the samples of a derived modality. So they are
resumed after a kill, shared between runs, bounded by the cache's quota and listed by `cpc cache`.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PrivateAttr
from torch import Tensor

from cpc.data.cache.builder import cache_items, hash_modality
from cpc.data.cache.sources import Clip
from cpc.device import DeviceConfig
from cpc.errors import CPCError
from cpc.inference.engine import InferenceEngine, ItemFailure
from cpc.modality.base import Modality, SampleBlock
from cpc.modality.items import Item
from cpc.modality.loading import subsample_evenly
from cpc.model.model import Model, load
from cpc.nn.base import FrameGeometry
from cpc.nn.tower import ALL_LAYERS
from cpc.objectives.distillation import DistillationSettings
from cpc.training.datasets import TrainValidSplit
from cpc.utils.logging import logger

_PCA_FRAMES = 50_000
_PCA_CLIPS = 512
_WHITENING_EXPONENT = 0.25
"""Components are divided by this power of their variance: halfway to equal variances."""


def attach_teacher(
    split: TrainValidSplit,
    teacher: Model | str | Path | None,
    init: Model | None,
    device_config: DeviceConfig,
) -> TrainValidSplit:
    """Return `split` with the targets of its teacher, if its objective is distillation.

    Without a `teacher`, a distilled `init` model is its own teacher. That holds its features in
    place while the CPC loss adapts them to the new data.

    Raises:
        CPCError: The objective and `teacher` do not match, or the teacher cannot read an item.
    """
    config = split.config
    settings = config.objective
    if not isinstance(settings, DistillationSettings):
        if teacher is not None:
            raise CPCError(f"`teacher` needs `objective.name='distill'`, not {settings.name}")
        return split
    if (teacher := teacher or init) is None:
        raise CPCError("the objective distill needs a `teacher`")
    if not isinstance(teacher, Model):
        teacher = load(teacher, str(device_config.device))
    if (names := [tower.input.name for tower in teacher.config.towers]) != [config.input.name]:
        raise CPCError(f"`teacher` reads {' and '.join(names)}, not {config.input.name}")
    augment = {name: each for name, each in config.augment.items() if not each.shifts_time}
    for name in config.augment.keys() - augment.keys():
        logger.info("The augmentation %s is omitted: it moves frames from their targets.", name)
    try:
        layer = teacher.resolve_layer(settings.teacher_layer)
    except CPCError:
        argument = f"`objective.teacher_layer={settings.teacher_layer!r}`"
        raise CPCError(f"{argument} must be {', '.join(teacher.layers)} or {ALL_LAYERS}") from None
    features = TeacherFeatures.from_model(teacher, layer, device_config.precision)
    logger.info("Computing the teacher's features, where they are not cached.")
    targets = TeacherTargets(features, split, settings)
    objective = settings.model_copy(update={"teacher": features.model})
    config = config.model_copy(update={"objective": objective, "augment": augment})
    return replace(split, config=config, read_targets=targets.read_windows)


class TeacherFeatures(Modality):
    """Reads an item as a teacher's frames. Its fields are all that those depend on."""

    name: str = "teacher"
    model: str
    reader: str
    layer_name: str
    precision: str
    feature_dim: int
    _engine: InferenceEngine = PrivateAttr()
    _lock: threading.Lock = PrivateAttr(default_factory=threading.Lock)

    @classmethod
    def from_model(cls, teacher: Model, layer: str, precision: str) -> TeacherFeatures:
        """Wrap `layer` of `teacher`, computed at `precision`."""
        engine = teacher.build_engine(layer, precision)
        features = cls(
            model=teacher.digest(),
            reader=hash_modality(teacher.config.input),
            layer_name=layer,
            precision=precision,
            feature_dim=sum(engine.layer_widths.values()),
        )
        features._engine = engine
        return features

    @property
    def rate(self) -> float:
        return 1 / self._engine.period

    @property
    def width(self) -> int:
        return self.feature_dim

    @property
    def cache_dtype(self) -> type[np.number]:
        return np.float16

    @property
    def first_time(self) -> float:
        """The time of an item's first frame, in seconds from the item's start."""
        return float(self._engine.get_times(1)[0])

    def read(self, item: Item) -> Iterator[SampleBlock]:
        limit = np.finfo(np.float16).max
        events = self._engine.encode_items([item])
        while True:
            # The cache decodes in several threads, and the teacher uses every core. The lock is not
            # held at `yield`, since the traceback of a failed write keeps this generator suspended.
            with self._lock:
                event = next(events, None)
            if event is None:
                return
            if isinstance(event, ItemFailure):
                raise event.error
            yield event.values.clip(-limit, limit)


class TeacherTargets:
    """Reads the teacher's features at a student's frame times, as `target_width` values each.

    A wider teacher is projected onto the principal components of the training clips. A narrower
    one is padded with zeros, and one of the same width is used as it is.
    """

    def __init__(
        self, features: TeacherFeatures, split: TrainValidSplit, settings: DistillationSettings
    ) -> None:
        self.features = features
        self.student_rate = split.config.input.rate
        self.margin = round(settings.centering * features.rate)
        items = {clip.item.id: clip.item for clip in split.train + split.valid}
        clips, skipped = cache_items(list(items.values()), features)
        if skipped:
            raise CPCError(f"`teacher` cannot encode {skipped[0]}")
        self.clip_by_id = {clip.item.id: clip for clip in clips}
        self.mean = torch.zeros(features.width)
        self.projection = torch.eye(features.width, settings.target_width)
        if features.width > settings.target_width:
            self._fit_projection(split.train, settings.target_width)

    def read_windows(
        self, clips: Sequence[Clip], offsets: Sequence[int], geometry: FrameGeometry, window: int
    ) -> Tensor:
        """Return `(clips, window, target_width)` for windows that start at sample `offsets`."""
        centers = geometry.get_center_samples(np.arange(window))
        rows = [self._read_at(c, at + centers) for c, at in zip(clips, offsets, strict=True)]
        return torch.stack(rows).sub_(self.mean) @ self.projection

    def _read_at(self, clip: Clip, samples: NDArray[Any]) -> Tensor:
        """Interpolate the features at ascending sample positions of a student's clip."""
        source = self.clip_by_id[clip.item.id]
        times = (clip.offset + samples) / self.student_rate - self.features.first_time
        positions = (times * self.features.rate).clip(0, source.length - 1)
        start = max(math.floor(positions[0]) - self.margin, 0)
        stop = min(math.ceil(positions[-1]) + 1 + self.margin, source.length)
        buffer = np.empty((stop - start, self.features.width), np.float16)
        source.read_into(buffer, start)
        frames = torch.from_numpy(buffer).float()
        offsets = torch.from_numpy(positions - start)
        weights = offsets.frac().float()[:, None]
        values = frames[offsets.long()].lerp_(frames[offsets.ceil().long()], weights)
        return values.sub_(frames.mean(0)) if self.margin else values

    def _fit_projection(self, clips: Sequence[Clip], target_width: int) -> None:
        """Fit on frames from the middle of some clips, so that no long recording is read whole."""
        subset = subsample_evenly(clips, _PCA_CLIPS)
        step = self.student_rate / self.features.rate
        blocks = []
        for clip in subset:
            length = min(step * _PCA_FRAMES / len(subset), clip.length)
            start = (clip.length - length) / 2
            blocks.append(self._read_at(clip, start + np.arange(0, length, step)))
        frames = torch.cat(blocks)
        self.mean = frames.mean(0)
        frames -= self.mean
        variances, axes = torch.linalg.eigh((frames.T @ frames).double() / len(frames))
        variances = variances[-target_width:].clamp_min(1e-6 * variances[-1] + 1e-30)
        axes = axes[:, -target_width:]
        # An eigenvector's sign is arbitrary, and must not change when a run resumes elsewhere.
        signs = axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
        self.projection = (axes * signs / variances**_WHITENING_EXPONENT).float()
