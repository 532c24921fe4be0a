"""Training metrics: writing and reading TensorBoard event files, and diagnosing the curves."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
lazy from tensorboard.compat.proto.event_pb2 import Event
lazy from tensorboard.summary.writer.record_writer import RecordWriter

SPECTRUM_SECTION = "log10_singular_values"
"""The section of the histograms. They have one bucket per value, so that no value is lost."""
CHANCE_BOUND = 0.05
"""A mutual information bound of at most this many nats counts as chance level."""
_MIN_LOSS_RISE, _MIN_LOSS_RISE_FRACTION = 0.1, 0.05
"""A smaller rise is noise. The first is in nats, and the second a fraction of the best bound."""
_MIN_LOST_IMPROVEMENT = 0.1
"""Without a bound, a rise in the loss is noise below this fraction of its fall to its minimum."""
_MIN_SINGULAR_VALUE = 1e-8
type Metrics = Mapping[str, float | list[float]]
type MetricWriter = Callable[[int, str, Metrics], None]
"""Called with `(step, section, metrics)`. Each metric gets the tag `section/name`."""


@dataclass(frozen=True)
class MetricHistory:
    """The logged values of a run: scalars by tag and spectra by layer, each then by step."""

    curves: dict[str, dict[int, float]]
    spectra: dict[str, dict[int, list[float]]]


@contextmanager
def open_metric_writer(directory: Path | None, first_step: int) -> Iterator[MetricWriter]:
    """Yield a writer to a new event file in `directory`, or a no-op if that is None.

    Readers drop what earlier files logged from `first_step` on, since those steps are repeated.
    """
    if directory is None:
        yield lambda step, section, metrics: None
        return
    directory.mkdir(parents=True, exist_ok=True)
    # torch's SummaryWriter writes in a thread, which a full disk ends with a traceback.
    with (directory / f"events.out.tfevents.{time.time():.6f}").open("wb") as file:

        def write_event(**fields: Any) -> None:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
            file.flush()

        def write_metrics(step: int, section: str, metrics: Metrics) -> None:
            values = [{"tag": f"{section}/{k}", **_to_summary(v)} for k, v in metrics.items()]
            write_event(step=step, summary={"value": values})

        write_event(file_version="brain.Event:2")
        write_event(step=first_step, session_log={"status": "START"})
        yield write_metrics


def read_metric_history(directory: Path) -> MetricHistory:
    """Read the event files in `directory`, with each curve subsampled to at most 2,000 points."""
    if not directory.is_dir():
        return MetricHistory({}, {})
    events = EventAccumulator(str(directory), {"scalars": 2000, "histograms": 0}).Reload()
    tags = events.Tags()
    curves = {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in tags["scalars"]}
    spectra = {
        tag.removeprefix(f"{SPECTRUM_SECTION}/"): {
            event.step: [10**x for x in event.histogram_value.bucket_limit[::-1]]
            for event in events.Histograms(tag)
        }
        for tag in tags["histograms"]
    }
    return MetricHistory(curves, spectra)


def diagnose_training(curves: Mapping[str, Mapping[int, float]]) -> list[str]:
    """Return a sentence for each sign of failed training in the validation curves, by tag."""
    losses = curves.get("valid/loss", {})
    bounds = curves.get("valid/bound", {})
    last = max(losses, default=0)
    if not last or not losses[last]:  # A loss of 0 means that validation has no negatives.
        return []
    first = min(losses)
    best = min(losses, key=losses.__getitem__)
    rise = losses[last] - losses[best]
    if bounds:
        has_learned = bounds[last] > CHANCE_BOUND
        reference = f"chance (a bound of {bounds[last]:z.2f} nats)"
        tolerance = max(_MIN_LOSS_RISE, _MIN_LOSS_RISE_FRACTION * bounds[best])
        # The bound must fall too: the loss alone also rises when a queue supplies more negatives.
        has_risen = min(rise, bounds[best] - bounds[last]) > tolerance
    else:
        has_learned = first == last or losses[last] < losses[first]
        reference = f"at step {first} (a loss of {losses[last]:.3g}, against {losses[first]:.3g})"
        has_risen = best != first and rise > _MIN_LOST_IMPROVEMENT * (losses[first] - losses[best])
    findings = []
    if not has_learned:
        findings.append(
            f"The model learned nothing: at step {last}, it predicts validation data no better "
            f"than {reference}. The data may be noise or silence, or too little, or the budget may "
            "be too small."
        )
    if has_risen:
        findings.append(
            f"The validation loss rose from {losses[best]:.2f} at step {best} to "
            f"{losses[last]:.2f} at step {last}, so the model may be overfitting. Use more data, "
            "more augmentation or a smaller budget."
        )
    return findings


def _to_summary(value: float | list[float]) -> dict[str, object]:
    """Return the fields of a `Summary.Value`: a scalar, or a histogram of a list's logarithms."""
    if not isinstance(value, list):
        return {"simple_value": value}
    limits = sorted(math.log10(max(x, _MIN_SINGULAR_VALUE)) for x in value)
    buckets = {"bucket_limit": limits, "bucket": [1] * len(limits)}
    return {"histo": {"min": limits[0], "max": limits[-1], "num": len(limits), **buckets}}
