"""Decoding a corpus, fitting the configuration to it, and the train/validation split."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import numpy as np

from cpc.config.presets import build_config
from cpc.config.schema import Config
from cpc.data.cache.builder import cache_items
from cpc.data.cache.sources import Clip, SampleSource, split_at_pauses
from cpc.data.corpus.discovery import Corpus, find_corpus
from cpc.data.corpus.items import Data
from cpc.data.corpus.splits import TRAIN, VALID, group_by_split, split_by_time, split_by_unit
from cpc.data.loaders import TargetReader
from cpc.data.summary import format_corpus_size
from cpc.distributed.context import get_distributed_context
from cpc.errors import CPCError, make_no_usable_input_error
from cpc.modality.base import Modality
from cpc.modality.defaults import Shape
from cpc.modality.items import Item, SkippedItem, skip_item
from cpc.model.network import PretrainingModule
from cpc.utils.logging import logger, suppress_info_logs

VALID_FRACTION = 0.05
_SMALL_CORPUS_VALID_FRACTION = 0.15
"""For a split by time in which `VALID_FRACTION` would give fewer than `_MIN_VALID_WINDOWS`."""
_MIN_VALID_WINDOWS = 64
_MIN_RECORDINGS_TO_HOLD_OUT = 5
_MIN_SEQUENCES_TO_HOLD_OUT = 10
"""With fewer recordings, a corpus of sequences is split by time."""
_HELD_OUT_ENDS = "the held-out end of each recording"

type _Segment = tuple[SampleSource, int, int]
"""A source, and the offset and length of a range of its samples."""
_get_segment = attrgetter("source", "offset", "length")


@dataclass(frozen=True)
class DecodedCorpus:
    """A corpus whose samples are cached, and the configuration that was fitted to it."""

    config: Config
    corpus: Corpus
    clips: list[Clip]
    unreadable: list[SkippedItem]
    unfitted: Modality
    """The modality before fitting, which shows the statistics that the user has set."""


@dataclass(frozen=True)
class TrainValidSplit:
    """The clips to train and validate on, and the final configuration of the run."""

    config: Config
    train: list[Clip]
    valid: list[Clip]
    partners: Mapping[str, Clip] = field(default_factory=dict)
    """For two towers: the second column's clips, by the item ids of the first column."""
    read_targets: TargetReader | None = None
    """For distillation: reads the teacher's features of training and validation windows."""


def decode_corpus(
    modality: str,
    data: Data,
    preset: str | Config,
    settings: Mapping[str, Any],
    *,
    sample_rate: float | None = None,
    all_splits: bool = False,
) -> DecodedCorpus:
    """Fit the modality and the preset to the training split, and decode it into the cache.

    The validation split is decoded too. Test data is read only if `all_splits` is set.

    Raises:
        CPCError: `data` has no training split, and `all_splits` is not set.
    """
    config = build_config(modality, preset, settings)
    unfitted = config.input
    corpus = find_corpus(data, unfitted, sample_rate)
    splits = group_by_split(corpus.items)
    train = splits.get(TRAIN, corpus.items if all_splits else [])
    if not train:
        raise CPCError(
            "the data has no training part: its split column, file names or directory names assign "
            "every item to another split, or its training items duplicate test items. To train on "
            "the items of another split, list them in a manifest as train"
        )
    # A warm start keeps the input statistics that its weights were trained with.
    fitted = unfitted if config.training.init else unfitted.fitted(train)
    items = corpus.items if all_splits else train + splits.get(VALID, [])
    clips, unreadable = cache_items(items, fitted)
    train_ids = {item.id for item in train}
    if lengths := [clip.length for clip in clips if clip.item.id in train_ids]:
        shape = Shape(np.array(lengths), fitted.width, fitted.rate)
        config = build_config(modality, preset, settings, shape)
    return DecodedCorpus(config.with_fitted_modality(fitted), corpus, clips, unreadable, unfitted)


def filter_usable_clips(
    decoded: DecodedCorpus, network: PretrainingModule
) -> tuple[list[Clip], list[SkippedItem]]:
    """Return the clips that `network` can train on, and the unreadable or too short items."""
    format_length = decoded.config.input.format_sample_count
    hop = network.tower.geometry.hop
    min_length = network.objective.min_frames * hop
    skipped = list(decoded.unreadable)
    for clip in decoded.clips:
        if clip.length < min_length:
            needed, unit = (hop, "one frame") if clip.length < hop else (min_length, "a prediction")
            lengths = f"{format_length(clip.length)} of {format_length(needed)}"
            skipped.append(SkippedItem(clip.item, f"too short for {unit} ({lengths})"))
    return [clip for clip in decoded.clips if clip.length >= min_length], skipped


def split_train_valid(decoded: DecodedCorpus) -> TrainValidSplit:
    """Select and log the training and validation clips, without long pauses.

    If the corpus has no validation split, one is held out from the training split.

    Raises:
        CPCError: No training item is usable.
    """
    config = decoded.config
    modality = config.input
    network = PretrainingModule(config)
    splits = group_by_split(decoded.corpus.items)
    prefix = "the training split only: " if len(splits) > 1 else ""
    clips, unusable = filter_usable_clips(decoded, network)
    clip_by_id = {clip.item.id: clip for clip in clips}
    train = [clip_by_id[item.id] for item in splits.pop(TRAIN, []) if item.id in clip_by_id]
    valid = [clip_by_id[item.id] for item in splits.pop(VALID, []) if item.id in clip_by_id]
    if not train:
        raise make_no_usable_input_error("training items", unusable[0])
    for skipped in unusable:
        skip_item(skipped.item, skipped.reason)

    min_length = network.objective.min_frames * network.tower.geometry.hop
    total_length = sum(clip.length for clip in train + valid)
    if not config.training.keep_silence:  # A split with nothing but silence is left as it is.
        train = split_at_pauses(train, min_length) or train
        valid = split_at_pauses(valid, min_length) or valid
    if silence_length := total_length - sum(clip.length for clip in train + valid):
        amounts = map(modality.format_sample_count, (silence_length, total_length))
        logger.info("Long silences are not trained on: left out %s of %s.", *amounts)
    origin = "the validation split"
    if not valid:
        window_length = config.training.window * network.tower.geometry.hop
        train, valid, origin = _hold_out_validation(train, modality, window_length, min_length)

    logger.info("Learning from %s%s.", prefix, format_corpus_size(train, modality))
    logger.info("Validating on %s: %s.", origin, format_corpus_size(valid, modality))
    log_unused_splits(splits)
    split = TrainValidSplit(config, train, valid)
    needs_refit = origin == _HELD_OUT_ENDS and not config.training.init
    return _refit_modality(split, decoded.unfitted) if needs_refit else split


def log_unused_splits(splits: Mapping[str | None, Sequence[Item]]) -> None:
    """Log the item count of each split that training does not read."""
    if splits:
        sizes = (f"{len(items):,} {name or 'with no split'}" for name, items in splits.items())
        logger.info("Left out: %s.", ", ".join(sizes))


def check_same_data_on_all_ranks(split: TrainValidSplit) -> None:
    """Raise `CPCError` if the ranks' training clips differ, since each draws the global batch."""
    if (context := get_distributed_context()).world_size == 1:
        return
    checksum = 0
    for clip in split.train:
        checksum = zlib.crc32(f"{clip.source.source_digest} {clip.length}".encode(), checksum)
    local_summary = format_corpus_size(split.train, split.config.input), checksum
    summaries = context.run_and_all_gather(lambda: local_summary)
    for rank, summary in enumerate(summaries):
        if summary != summaries[0]:
            raise CPCError(
                f"the training data of rank {rank} ({summary[0]}) differs from that of rank 0 "
                f"({summaries[0][0]}): every machine needs the same corpus"
            )


def _hold_out_validation(
    clips: list[Clip], modality: Modality, window_length: int, min_length: int
) -> tuple[list[Clip], list[Clip], str]:
    """Return the training clips, the validation clips, and a description of the latter."""
    items = list({clip.item.id: clip.item for clip in clips}.values())
    recording_count = len({item.recording_key for item in items})
    if modality.axes == 1 and recording_count < _MIN_SEQUENCES_TO_HOLD_OUT:
        train, valid = _split_clips_by_time(clips, modality.rate, window_length, min_length)
        if train and valid:
            return train, valid, _HELD_OUT_ENDS
    if recording_count < _MIN_RECORDINGS_TO_HOLD_OUT:
        return clips, clips, "the same items, as there is too little to hold any out"
    _, valid_items = split_by_unit(items, VALID_FRACTION, attrgetter("recording_key"))
    valid_ids = {item.id for item in valid_items}
    train = [clip for clip in clips if clip.item.id not in valid_ids]
    return train, [clip for clip in clips if clip.item.id in valid_ids], "held-out recordings"


def _split_clips_by_time(
    clips: Sequence[Clip], rate: float, window_length: int, min_length: int
) -> list[list[Clip]]:
    """Return the training clips and the held-out ends, up to `window_length` samples apart."""
    item_by_segment = _build_segment_items(clips, rate)
    segment_by_id = {str(index): segment for index, segment in enumerate(item_by_segment)}
    items = [replace(item_by_segment[segment], id=key) for key, segment in segment_by_id.items()]

    def get_end_time(item: Item) -> float:
        return item.start + segment_by_id[item.id][2] / rate

    def crop_clips(cropped_items: list[Item]) -> list[Clip]:
        crops = {}  # The new length and offset of each segment.
        for item in cropped_items:
            _, offset, length = segment = segment_by_id[item.id]
            times = np.array([item.start, item.end_or_inf]) - item_by_segment[segment].start
            start, stop = map(round, np.minimum(times * rate, length).tolist())
            if stop - start >= min_length:
                crops[segment] = stop - start, offset + start
        return [
            clip if crop[0] == clip.length else Clip(clip.item, clip.source, *crop)
            for clip in clips
            if (crop := crops.get(_get_segment(clip)))
        ]

    total_length = sum(length for _, _, length in item_by_segment)
    is_large = VALID_FRACTION * total_length >= _MIN_VALID_WINDOWS * window_length
    fraction = VALID_FRACTION if is_large else _SMALL_CORPUS_VALID_FRACTION
    return [*map(crop_clips, split_by_time(items, fraction, window_length / rate, get_end_time))]


def _refit_modality(split: TrainValidSplit, unfitted: Modality) -> TrainValidSplit:
    """Fit the input statistics to the training clips alone, so the held-out ends do not leak."""
    modality = split.config.input
    segments = [*_build_segment_items(split.train, modality.rate).values()]
    with suppress_info_logs():
        fitted = modality.refit_statistics(segments, unfitted)
    if fitted == modality:
        return split
    clips, _ = cache_items([clip.item for clip in split.train + split.valid], fitted)
    source_by_id = {clip.item.id: clip.source for clip in clips}
    train = [replace(clip, source=source_by_id[clip.item.id]) for clip in split.train]
    valid = [replace(clip, source=source_by_id[clip.item.id]) for clip in split.valid]
    return TrainValidSplit(split.config.with_fitted_modality(fitted), train, valid)


def _build_segment_items(clips: Sequence[Clip], rate: float) -> dict[_Segment, Item]:
    """Return an item with the time range of each distinct segment in `clips`."""
    items = {}
    for segment, clip in {_get_segment(clip): clip for clip in clips}.items():
        start, end = clip.get_time_range(rate)
        items[segment] = replace(clip.item, start=start, end=end)
    return items
