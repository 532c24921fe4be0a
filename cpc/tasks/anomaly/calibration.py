"""The calibration of anomaly scores on normal data: after training, or on a new baseline."""

import copy
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np

from cpc.config.schema import Config
from cpc.data.cache.builder import cache_items
from cpc.data.cache.sources import Clip
from cpc.data.corpus.discovery import find_corpus
from cpc.data.corpus.items import Data
from cpc.device import DeviceConfig
from cpc.distributed.context import rank_zero_only
from cpc.errors import CPCError
from cpc.inference.engine import FeatureChunk, InferenceEngine
from cpc.modality.base import SampleBlock, to_float32
from cpc.model.calibration import REFERENCE_FRAME_COUNT, AnomalyCalibration
from cpc.model.checkpoint import CONFIG_FILENAME, save_model
from cpc.model.model import Model, as_model
from cpc.model.network import PretrainingModule
from cpc.nn.contexts.rnn import LatentConcatContext
from cpc.tasks.anomaly.channels import (
    DeviationMeter,
    FloatArray,
    InactivityCounter,
    compute_channel_means,
    compute_drift_factors,
    compute_segment_differences,
)
from cpc.tasks.anomaly.detector import FrameScorer, MovingAverage, check_model_supported
from cpc.tasks.anomaly.scoring import build_signal_engine, compute_whitening_axes
from cpc.utils.data_options import DataOptions, with_data_options
from cpc.utils.files import atomic_directory, validate_output_directory
from cpc.utils.logging import logger
from cpc.utils.strings import format_truncated_list

THRESHOLD_MARGIN = 1.5
"""A threshold is this many times as far from the median as the largest held-out value."""
MARGIN_DOUBLING_FRAME_COUNT = 64
"""The held-out frame count at which the margin doubles, as few frames understate the extremes."""
MIN_SIGNAL_RANGES = (4.0, 0.25, 1.0, 0.125)
"""The minimum range of each of `SIGNALS`, in nats or in standard deviations of the features."""
MIN_INACTIVE_FRAMES = 8
"""The minimum threshold, in frames, for an inactive channel or a gap."""
DEAD_CHANNEL_FRACTION = 0.1
"""A channel is dead while its differences are below this fraction of their training median."""
DEVIATION_MARGINS = (2.5, 2.0, 2.0)
"""The threshold of each of `DEVIATION_KINDS`, as a multiple of its maximum in the baseline."""
MIN_DEVIATION_RANGE = 0.01
"""The minimum range of a deviation, in units of the channel's scale, for a constant channel."""
MIN_BASELINE_FRAMES = 64
_HELD_OUT_FRAME_COUNT = 8192
_REFERENCE_SOURCE_FRAME_COUNT = 4096
"""The number of encoded frames from which the reference frames are drawn."""
_CHANNEL_VALUE_COUNT = 1 << 19
"""The number of samples, summed over channels, from which channel statistics are computed."""
_MIN_ITEMS_TO_ALTERNATE = 10
_MIN_LOGGED_FACTOR = 2
_MAX_LOGGED_CHANNELS = 8
_WINDOWS_PER_SEGMENT = 4


@with_data_options
def calibrate_detector(
    run: Model | str | os.PathLike[str],
    data: Data,
    out: str | Path | None = None,
    *,
    sample_rate: float | None = None,
    **data_options: Unpack[DataOptions],
) -> Model:
    """Return a copy of a model for which `data` is the baseline of anomaly scores.

    Nothing is trained, and `run` is unchanged. Half of `data` provides the reference frames, and
    the other half the thresholds.

    Args:
        run: A model of sequences with any objective, or its run directory.
        data: Normal data: a file, directory or manifest, or data in memory.
        out: A new directory in which to save the copy.
        sample_rate: The sample rate of arrays in `data`, in Hz.
        **data_options: `path_column`, `root`, `name_pattern` and `encoding`. See `DataOptions`.

    Raises:
        CPCError: If the model has no frames in time, `out` is not empty, or `data` has an
            unreadable item or is too short.
    """
    model = as_model(run)
    check_model_supported(model)
    if out is not None:
        rank_zero_only(validate_output_directory)(Path(out))
    config = model.config
    hop = model.network.tower.geometry.hop
    clips, unreadable = cache_items(
        find_corpus(data, config.input, sample_rate).items, config.input
    )
    if unreadable:
        raise CPCError(f"cannot read the baseline {unreadable[0]}")
    clips = [clip for clip in clips if clip.length >= 2 * hop]
    if (frame_count := sum(clip.length // hop for clip in clips)) < MIN_BASELINE_FRAMES:
        raise CPCError(
            f"`data` has {frame_count} frames, and a baseline needs {MIN_BASELINE_FRAMES}"
        )
    network = copy.deepcopy(model.network)
    _calibrate_network(network, config, *_split_baseline(clips))
    if out is not None:
        _save_copy(Path(out), config, network)
    return Model(config, network, Path(out or model.folder), str(model.device))


@rank_zero_only
def _save_copy(directory: Path, config: Config, network: PretrainingModule) -> None:
    with atomic_directory(directory, CONFIG_FILENAME) as staging:
        save_model(staging, config, network)


def _split_baseline(clips: list[Clip]) -> tuple[list[Clip], list[Clip]]:
    """Return the reference half and the held-out half: alternate clips, or the halves of each."""
    if len(clips) >= _MIN_ITEMS_TO_ALTERNATE:
        return clips[::2], clips[1::2]
    first_halves = [replace(clip, length=clip.length // 2) for clip in clips]
    return first_halves, [replace(clip, offset=clip.offset + clip.length) for clip in first_halves]


def calibrate_anomaly_scores(
    network: PretrainingModule, config: Config, train: Sequence[Clip], valid: Sequence[Clip]
) -> None:
    """Calibrate a CPC model of sequences, or a model of named channels with any objective.

    Args:
        network: The trained network. It is in training mode afterwards.
        config: The run's configuration.
        train: Training clips, which provide the negatives and the reference contexts.
        valid: Validation clips, which provide the thresholds of surprise and novelty.
    """
    has_channels = config.input.axes == 1 and config.input.input_names() and not config.joint
    if network.normal is not None or has_channels:
        _calibrate_network(network.eval(), config, train, valid)
        network.train()


def _calibrate_network(
    network: PretrainingModule, config: Config, train: Sequence[Clip], valid: Sequence[Clip]
) -> None:
    """Replace `network.normal`, with reference frames from `train` and thresholds from `valid`."""
    tower = network.tower
    modality = config.input
    device = DeviceConfig(next(network.parameters()).device)
    calibration = network.normal = AnomalyCalibration(tower, modality.width).to(device.device)
    context = LatentConcatContext(tower.context, tower.encoder.width)
    engine = InferenceEngine(modality, tower.geometry, tower.latents, context, device)
    hop = tower.geometry.hop
    names = modality.input_names()
    # Channel statistics are cheap, so they use more frames than the network encodes.
    frame_count = _CHANNEL_VALUE_COUNT // (modality.width * hop) if names else 0
    fraction = frame_count * hop / sum(clip.length for clip in (*train, *valid))
    train_segments = _read_segments(train, config, hop, fraction, _REFERENCE_SOURCE_FRAME_COUNT)
    valid_segments = _read_segments(valid, config, hop, fraction, _HELD_OUT_FRAME_COUNT)
    frames = _encode_segments(engine, train_segments, _REFERENCE_SOURCE_FRAME_COUNT)
    _set_reference_frames(calibration, np.concatenate(frames))
    margin_segments = _read_segments(_list_margins(train, valid), config, hop, fraction, 1)
    segments = train_segments + margin_segments + valid_segments
    frame_centers = [segment[hop // 2 :: hop] for segment in segments]
    _set_inactivity_limits(calibration, frame_centers)
    max_gap = max(clip.item.gap for clip in (*train, *valid)) / engine.period
    calibration.gap_limit.fill_(max(THRESHOLD_MARGIN * max_gap, MIN_INACTIVE_FRAMES))
    if names:
        _set_channel_statistics(calibration, frame_centers)
        _log_drifting_channels(calibration, names)
    signal_engine = build_signal_engine(network, engine)
    features = _encode_segments(signal_engine, valid_segments, _HELD_OUT_FRAME_COUNT)
    _set_signal_limits(calibration, [segment[:, :2] for segment in features])
    # Channel limits that include `valid` cap its scores, and those from `train` alone are tighter
    # than the saved ones. The two biases are opposite, so the scores are averaged.
    calibrations = [calibration]
    if names:
        calibrations.append(copy.deepcopy(calibration))
        _set_channel_statistics(calibrations[1], frame_centers[: len(train_segments)])
    scores = [
        np.mean([FrameScorer(each).score_frames(segment).values for each in calibrations], 0)
        for segment in features
    ]
    # The first frames of a segment have no past, so they score higher. In a long recording, such
    # frames are much rarer than in its segments.
    window = config.training.window
    scores = [values[window // 2 :] if len(values) > 2 * window else values for values in scores]
    calibration.set_buffers(held_out_scores=np.concatenate(scores))
    calibration.calibrated.fill_(True)


def _list_margins(train: Sequence[Clip], valid: Sequence[Clip]) -> list[Clip]:
    """Return the samples that a split by time leaves out, before each held-out end."""
    starts = {clip.item.id: clip.offset for clip in reversed(valid)}
    last_clips = {clip.item.id: clip for clip in train if clip.item.id in starts}
    return [
        replace(clip, offset=end, length=starts[item_id] - end)
        for item_id, clip in last_clips.items()
        if (end := clip.offset + clip.length) < starts[item_id]
    ]


def _encode_segments(
    engine: InferenceEngine, segments: list[SampleBlock], frame_count: int
) -> list[FloatArray]:
    """Return the features of evenly spaced `segments`, about `frame_count` frames in total."""
    stride = max(1, sum(map(len, segments)) // (frame_count * engine.geometry.hop))
    chunks = defaultdict[int, list[FloatArray]](list)
    for event in engine.encode_streams(iter([segment]) for segment in segments[::stride]):
        if isinstance(event, FeatureChunk):
            chunks[event.index].append(event.values)
    return [np.concatenate(chunks[index]) for index in sorted(chunks)]


def _set_reference_frames(calibration: AnomalyCalibration, frames: FloatArray) -> None:
    """Draw from `frames`, which join contexts and latents. They are repeated if too few."""
    indices = np.resize(np.random.default_rng(0).permutation(len(frames)), REFERENCE_FRAME_COUNT)
    contexts, latents = np.hsplit(frames[indices], [-calibration.latents.shape[1]])
    calibration.set_buffers(latents=latents.copy(), contexts=contexts.copy())
    calibration.set_buffers(whitening_axes=compute_whitening_axes(calibration.contexts))


def _set_signal_limits(calibration: AnomalyCalibration, signals: list[FloatArray]) -> None:
    median = np.median(np.concatenate(signals), axis=0)
    center = np.tile(median, 2)
    values = np.concatenate([MovingAverage(median).append_averages(s) for s in signals]) - center
    # A moving average needs far more frames to show its range, so two standard deviations of the
    # per-frame signal are a lower bound.
    ranges = np.maximum(values.max(0), np.tile(2 * values[:, :2].std(0), 2)).clip(MIN_SIGNAL_RANGES)
    margin = THRESHOLD_MARGIN * (1 + (MARGIN_DOUBLING_FRAME_COUNT / len(values)) ** 0.5)
    calibration.set_buffers(typical=center, limit=center + margin * ranges)


def _set_channel_statistics(calibration: AnomalyCalibration, segments: list[SampleBlock]) -> None:
    samples = np.concatenate(segments)
    differences = compute_segment_differences(segments)
    # A channel that has no value gets infinite bounds.
    bounds = np.array([np.fmin.reduce(samples), np.fmax.reduce(samples)])
    bounds = np.where(np.isnan(bounds), [[-np.inf], [np.inf]], bounds)
    factors = compute_drift_factors(samples)
    calibration.set_buffers(channel_bounds=bounds, drift_factors=factors)
    means = compute_channel_means(np.stack([samples, differences]))
    deviations = DeviationMeter(means).measure_frames(samples, differences)
    ranges = deviations.max(0).clip(MIN_DEVIATION_RANGE)
    limits = np.array(DEVIATION_MARGINS)[:, None] * ranges
    limits[0] *= factors
    calibration.set_buffers(channel_means=means, deviation_limits=limits)


def _log_drifting_channels(calibration: AnomalyCalibration, names: Sequence[str]) -> None:
    factors = zip(names, calibration.drift_factors.tolist(), strict=True)
    if drifting := [f"{name} ({f:.0f} times)" for name, f in factors if f > _MIN_LOGGED_FACTOR]:
        listed = format_truncated_list(drifting, _MAX_LOGGED_CHANNELS)
        logger.info("For anomalies, the levels of drifting channels get wider limits: %s.", listed)


def _set_inactivity_limits(calibration: AnomalyCalibration, segments: list[SampleBlock]) -> None:
    differences = compute_segment_differences(segments)
    nonzero = [column[column > 0] for column in differences.T]
    medians = np.array([np.median(column) if len(column) else 0 for column in nonzero])
    thresholds = DEAD_CHANNEL_FRACTION * medians
    max_runs = np.max([InactivityCounter(thresholds).count_runs(s).max(0) for s in segments], 0)
    # A run that fills half of a segment may continue indefinitely, as with a set point.
    is_unbounded = max_runs >= max(map(len, segments)) / 2
    limits = np.maximum(THRESHOLD_MARGIN * max_runs, MIN_INACTIVE_FRAMES)
    calibration.set_buffers(quiet=thresholds, still_limit=np.where(is_unbounded, np.inf, limits))


def _read_segments(
    clips: Sequence[Clip], config: Config, hop: int, fraction: float, min_frames: int
) -> list[SampleBlock]:
    """Read evenly spaced segments: about `fraction` of `clips`, or `min_frames` if that is more."""
    if not clips:
        return []
    modality = config.input
    segment_length = _WINDOWS_PER_SEGMENT * config.training.window * hop
    lengths = np.array([clip.length for clip in clips])
    offsets = np.append(0, ((lengths - hop) // segment_length + 1).cumsum())
    segments = []
    stride = int(1 / max(fraction, min_frames * hop / lengths.sum()))
    for index in range(0, offsets[-1], max(1, stride)):
        clip_index = int(offsets.searchsorted(index, "right")) - 1
        start = int(index - offsets[clip_index]) * segment_length
        length = min(segment_length, lengths[clip_index] - start)
        samples = np.empty((length, modality.width), modality.cache_dtype)
        clips[clip_index].read_into(samples, start)
        segments.append(to_float32(samples))
    return segments
