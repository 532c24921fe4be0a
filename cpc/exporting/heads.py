"""The heads of fine-tuned models, as traceable modules with an explicit state of fixed shape."""

import json
from copy import deepcopy

import torch
from torch import Tensor, nn

from cpc.inference.pooling import compute_positive_moments
from cpc.nn.base import State
from cpc.tasks.finetuning.classifier import Classifier, apply_activation
from cpc.tasks.finetuning.recognizer import Recognizer

_ACCUMULATOR_COUNT = 10


class ExportHead(nn.Module):
    """Maps features `(batch, frames, feature_dim)` to a graph's output. This base is the identity.

    Attributes:
        width: The size of the output's last axis.
        output_name: The name of the graph's output.
        row_axes: The names of the output's axes between the batch and the last axis. If there are
            none, the output is also the last state tensor, so a step without frames can repeat it.
        metadata: The entries that the head adds to the graph's metadata.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.output_name = "features"
        self.row_axes = ["frames"]
        self.metadata: dict[str, object] = {}

    def initial_state(self, batch_size: int) -> State:
        """Return the state before the first frame, which is all zeros."""
        return ()

    def forward(self, frames: Tensor, state: State) -> tuple[Tensor, State]:
        return frames, state


class FrameClassifierHead(ExportHead):
    """A classifier's linear layer and activation, applied to each frame."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__(len(classifier.classes))
        self.task = classifier.task
        self.weight = nn.Buffer(classifier.head.weight.contiguous())
        self.bias = nn.Buffer(classifier.head.bias)
        self.output_name = "values" if self.task == "regression" else "probabilities"
        self.metadata = {"task": self.task, "classes": json.dumps(classifier.classes)}

    def forward(self, frames: Tensor, state: State) -> tuple[Tensor, State]:
        return apply_activation(self.task, frames @ self.weight + self.bias), state


class PooledClassifierHead(FrameClassifierHead):
    """A classifier of the statistics of all frames so far, as `RunningStatistics` defines them.

    Not every ONNX runtime has float64, and float32 sums of squares lose the variance in a long
    stream. Central moments are therefore merged chunk by chunk (Chan, Golub and LeVeque, 1979).
    """

    def __init__(self, classifier: Classifier) -> None:
        super().__init__(classifier)
        self.statistics = classifier.build_pooling().statistics
        self.row_axes = []

    def initial_state(self, batch_size: int) -> State:
        """Return the frame count, the per-feature accumulators, and the last output."""
        feature_dim = len(self.weight) // len(self.statistics)
        shapes = [1], [_ACCUMULATOR_COUNT, feature_dim], [self.width]
        return tuple(torch.zeros(batch_size, *shape) for shape in shapes)

    def forward(self, frames: Tensor, state: State) -> tuple[Tensor, State]:
        old_count, accumulators, _ = state
        mean, squares, trend, crossings, high, low, last, *power_sums = accumulators.unbind(1)
        is_first = old_count == 0
        high, low, last = (torch.where(is_first, frames[:, 0], x) for x in (high, low, last))
        ones = torch.ones_like(frames[..., :1])
        chunk_count = ones.sum(1)
        count = old_count + chunk_count
        chunk_mean = frames.mean(1)
        centered = frames - chunk_mean[:, None]
        shift = chunk_mean - mean
        pair_count = old_count * chunk_count
        ramp = ones.cumsum(1) - (chunk_count[:, None] + 1) / 2
        signs = (torch.cat([last[:, None], frames], dim=1) > 0).float()

        mean = mean + shift * (chunk_count / count)
        squares = squares + (centered.square().sum(1) + shift.square() * (pair_count / count))
        trend = trend + ((ramp * centered).sum(1) + shift * (pair_count / 2))
        times = old_count[:, None] + ones.cumsum(1) - 0.5
        power_sums = [x + (times**k * signs[:, 1:]).sum(1) for k, x in enumerate(power_sums)]
        crossings = crossings + (signs[:, 1:] - signs[:, :-1]).abs().sum(1)
        high = high.maximum(frames.amax(1))
        low = low.minimum(frames.amin(1))
        statistics = {
            "mean": mean,
            "std": (squares / count).sqrt(),
            "max": high,
            "min": low,
            "positive": power_sums[0] / count,
            "crossings": crossings / count,
            "trend": 2 * trend / count.square(),
            **compute_positive_moments(power_sums, count),
        }
        output, _ = super().forward(torch.cat([statistics[n] for n in self.statistics], dim=1), ())
        updated = [mean, squares, trend, crossings, high, low, frames[:, -1], *power_sums]
        return output, (count, torch.stack(updated, dim=1), output.clone())


class RecognizerHead(ExportHead):
    """The probabilities of a recognizer's blank and symbols, with one row per `stride` frames."""

    def __init__(self, recognizer: Recognizer) -> None:
        super().__init__(len(recognizer.classes))
        self.head = deepcopy(recognizer.head).cpu()
        self.output_name = "probabilities"
        self.row_axes = ["outputs"]
        self.metadata = {"task": "ctc", "classes": json.dumps(recognizer.classes)}
        self.metadata |= {"unit": recognizer.unit, "stride": self.head.span.hop}

    def initial_state(self, batch_size: int) -> State:
        return self.head.initial_state(batch_size)

    def forward(self, frames: Tensor, state: State) -> tuple[Tensor, State]:
        return self.head.forward_chunk(frames, state)


def build_export_head(classifier: Classifier | Recognizer) -> ExportHead:
    """Return a traceable copy of the head of `classifier`, on the CPU."""
    if isinstance(classifier, Recognizer):
        return RecognizerHead(classifier)
    is_pooled = classifier.build_pooling().per_item
    return PooledClassifierHead(classifier) if is_pooled else FrameClassifierHead(classifier)
