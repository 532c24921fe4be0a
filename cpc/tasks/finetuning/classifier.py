"""A model with a linear head: prediction on recordings and streams, saving and loading."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpc.data.corpus.items import Data
from cpc.errors import CPCError
from cpc.inference.engine import Features, FloatArray
from cpc.inference.pooling import Pooling, RunningStatistics
from cpc.model.model import Model, load
from cpc.tasks.evaluation.linear_models import LinearModel
from cpc.tasks.evaluation.targets import Task
from cpc.tasks.finetuning.checkpoint import CLASSIFIER, load_head, save_checkpoint

TAG_THRESHOLD = 0.5
"""The probability from which a multilabel classifier assigns a tag."""
_TASK_FORMAT_VERSION = 2
"""A reader of version 1 ignores `task`, and would apply a softmax to any head."""


class _Metadata(TypedDict):
    classes: list[str]
    layer: str
    pool: str
    penalty: float
    task: NotRequired[Task]


@dataclass(frozen=True)
class ClassifierOutput:
    """A classifier's predictions, with one row per recording, or per frame for interval labels."""

    labels: list[Any]
    """Each row's most probable class, its list of tags, or its number for regression."""
    probabilities: NDArray[np.float32]
    """Shape `(rows, classes)`, in the order of `Classifier.classes`. Regression has no columns."""
    times: NDArray[np.float64]
    """Shape `(rows,)`: the center of each row's frames, in seconds."""


@dataclass(frozen=True, eq=False)
class Classifier:
    """A model and a linear head, as `cpc.finetune` saves them. Open one with `Classifier.load`.

    Attributes:
        model: The network that computes the features.
        task: `"classification"`, `"regression"` or `"multilabel"`.
        classes: The sorted classes or tags. For regression, the name of the target.
        layer: The layer that the head reads.
        pool: The pooling of that layer, or `"none"` if each frame is classified.
    """

    model: Model
    task: Task
    classes: list[str]
    layer: str
    pool: str
    head: LinearModel = field(repr=False)

    @classmethod
    def load(cls, run: str | os.PathLike[str], device: str = "auto") -> Self:
        """Load the output directory of `cpc.finetune`.

        Args:
            run: The directory.
            device: A torch device, or `"auto"` for a GPU if there is one.

        Raises:
            CPCError: If `run` holds no classifier, or a file is damaged.
        """
        tensors, metadata = load_head(Path(run), CLASSIFIER, _Metadata)
        model = load(Path(run), device)
        classes = metadata["classes"]
        shapes = {name: tensor.shape[-1:] for name, tensor in tensors.items()}
        if shapes != dict.fromkeys(("weight", "bias"), (len(classes),)):
            raise CPCError(f"the head in {run} does not match {CLASSIFIER}.json")
        head = LinearModel(**tensors, penalty=metadata["penalty"])
        task = metadata.get("task", "classification")
        return cls(model, task, classes, metadata["layer"], metadata["pool"], head)

    def predict(self, source: Data, sample_rate: float | None = None) -> ClassifierOutput:
        """Classify one recording. `cpc.classify` processes many in batches.

        Args:
            source: Anything that `Model.encode` accepts.
            sample_rate: The rate of an array or a tensor, in samples per second.

        Raises:
            ReadError: If `source` is unreadable or too short, or holds several recordings.
        """
        features = self.model.encode(source, sample_rate, layer=self.layer, pool=self.pool)
        return self.classify_features(features)

    def stream(self, sample_rate: float | None = None) -> ClassifierStream:
        """Open a stream for one recording that arrives in chunks at `sample_rate`.

        Its `push(chunk)` and `flush()` return a `ClassifierOutput`. A classifier of frames returns
        the completed frames. A classifier of recordings returns one row for all input so far, or
        none before the first frame, so that the result of `flush` equals that of `predict`.

        Raises:
            CPCError: If the modality has no time axis, or does not support `sample_rate`.
        """
        return ClassifierStream(self, sample_rate)

    # The following methods are for the package. Without docstrings, the API page omits them.

    def build_pooling(self) -> Pooling:
        return Pooling.from_options(self.model.build_engine(self.layer), self.pool)

    def compute_scores(self, features: FloatArray) -> FloatArray:
        # Returns probabilities, or values for regression, with shape `(rows, len(classes))`.
        if not len(features):
            return np.zeros((0, len(self.classes)), np.float32)
        logits = self.head.compute_logits(torch.from_numpy(features))
        return apply_activation(self.task, logits).numpy()

    def classify_features(self, features: Features) -> ClassifierOutput:
        scores = self.compute_scores(features.values)
        if self.task == "regression":
            return ClassifierOutput(scores[:, 0].tolist(), scores[:, :0], features.times)
        names = np.array(self.classes)
        if self.task == "multilabel":
            labels = [names[mask].tolist() for mask in scores >= TAG_THRESHOLD]
        else:
            labels = names[scores.argmax(1)].tolist()
        return ClassifierOutput(labels, scores, features.times)

    def save(self, directory: Path) -> None:
        tensors = {"weight": self.head.weight, "bias": self.head.bias}
        metadata: dict[str, object] = {"classes": self.classes, "layer": self.layer}
        metadata |= {"pool": self.pool, "penalty": self.head.penalty}
        if self.task != "classification":
            metadata |= {"task": self.task, "format_version": _TASK_FORMAT_VERSION}
        save_checkpoint(directory, CLASSIFIER, self.model, tensors, **metadata)


class ClassifierStream:
    """Classifies one recording incrementally, in constant memory. See `Classifier.stream`."""

    def __init__(self, classifier: Classifier, sample_rate: float | None) -> None:
        self._classifier = classifier
        self._stream = classifier.model.stream(sample_rate, layer=classifier.layer)
        self._pooling = classifier.build_pooling()
        self._statistics = RunningStatistics(self._pooling.statistics)

    def push(self, chunk: Any) -> ClassifierOutput:
        """Append a chunk of any length. The errors are those of a model's stream."""
        return self._classify_frames(self._stream.push(chunk))

    def flush(self) -> ClassifierOutput:
        """End the recording, and classify the frames that were waiting for their look-ahead."""
        return self._classify_frames(self._stream.flush())

    def _classify_frames(self, features: Features) -> ClassifierOutput:
        if self._pooling.per_item and len(features.values):
            self._statistics.add_frames(features.values)
        if frame_count := self._statistics.frame_count:
            engine = self._pooling.engine
            center = (engine.get_times(1) + engine.get_times(1, frame_count - 1)) / 2
            features = Features(self._statistics.compute_vector()[None], center)
        return self._classifier.classify_features(features)


def apply_activation(task: Task, logits: Tensor) -> Tensor:
    """Convert the outputs of a linear head to probabilities. Regression leaves them unchanged."""
    if task == "regression":
        return logits
    return logits.sigmoid() if task == "multilabel" else logits.softmax(-1)
