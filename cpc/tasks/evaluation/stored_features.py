"""Stored features, from `cpc.extract` or from another model, behind the inference interface."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cpc.data.corpus.discovery import find_corpus, iter_data_files
from cpc.data.corpus.duplicates import mark_test_duplicates
from cpc.data.corpus.items import apply_name_pattern, expand_item
from cpc.data.corpus.labels import list_path_suffixes
from cpc.device import DeviceConfig
from cpc.errors import CPCError, ReadError
from cpc.features.reading import FeatureLocation
from cpc.features.store import INDEX_FILENAME, METADATA_FILENAME
from cpc.inference.engine import FeatureChunk, InferenceEngine, ItemFailure
from cpc.modality.base import Modality, SampleBlock
from cpc.modality.items import Item
from cpc.nn.base import FrameGeometry, Span
from cpc.utils.data_options import get_data_options, use_data_options
from cpc.utils.files import read_json
from cpc.utils.strings import format_count, normalize_nfc
from cpc.utils.tables import Table, escape_csv_formula

type _FeatureLocations = dict[str, FeatureLocation]
"""By item id."""

FEATURE_SUFFIXES = frozenset({".npy", ".pt"})
_FILE_SUFFIX_PATTERN = re.compile(r"\.[a-z]\w{2,3}$", re.IGNORECASE)
_BLOCK_FRAMES = 4096
_NOMINAL_RATE = 100.0
"""The rate of features without a time axis. It sets the resolution of segments' start times."""


class ItemLookup:
    """Finds items by the names that external files use: an id, or the end of a path.

    A path may have any file suffix, or none.
    """

    def __init__(self, items: Iterable[Item]) -> None:
        self._by_id: dict[str, list[Item]] = {}
        self._by_path: dict[str, list[Item]] = defaultdict(list)
        for item in items:
            self._by_id[item.id] = [item]
            for suffix in {"/".join(names).lstrip("/") for names in list_path_suffixes(item.path)}:
                self._by_path[suffix].append(item)

    def __getitem__(self, name: str) -> list[Item]:
        """Return the item with the id `name`, or all segments of the file `name`, or no items.

        Raises:
            CPCError: If `name` matches several files.
        """
        suffix = normalize_nfc(name).replace("\\", "/").removeprefix("./").lstrip("/")
        matches = self._by_id.get(name) or self._by_path.get(suffix)
        matches = matches or self._by_path.get(_FILE_SUFFIX_PATTERN.sub("", suffix), [])
        if len(paths := [*dict.fromkeys(item.path for item in matches)]) > 1:
            raise CPCError(f"{name} could be {paths[0]} or {paths[1]}: add its directory")
        return matches


class StoredFeatureModality(Modality):
    """A modality whose samples are the frames of stored feature matrices."""

    name: str = ".npy or .pt"
    frame_rate: float = 1.0
    feature_dim: int = 0
    locations: _FeatureLocations = {}
    is_stacked: bool = False
    """Whether the first axis of each file indexes layers."""
    layer_bounds: tuple[int, int] | None = None
    """The range of columns to read, counted over all layers. None selects every column."""

    suffixes = FEATURE_SUFFIXES
    pooling = "mean-std"
    requires_files = False

    @property
    def rate(self) -> float:
        return self.frame_rate

    @property
    def width(self) -> int:
        return self.feature_dim

    def read(self, item: Item) -> Iterator[SampleBlock]:
        if item.id not in self.locations:
            raise ReadError("it has no features in the directory")
        location = self.locations[item.id]
        frames = self.load_frames(location)
        if frames[0].size != self.width:
            raise ReadError(f"its features have {frames[0].size} columns, not {self.width}")
        origin = location.start_time
        start = round((item.start - origin) * self.rate)
        if start < 0:
            raise ReadError(f"its features start at {origin:g} s, after the item does")
        if start and location.is_vector:
            raise ReadError(f"its vector was pooled from {origin:g} s, before the item starts")
        duration = math.inf if location.is_vector else item.end_or_inf - origin
        stop = round(min(duration * self.rate, len(frames)))
        for offset in range(start, stop, _BLOCK_FRAMES):
            block = frames[offset:stop][:_BLOCK_FRAMES].astype(np.float32)
            if not np.isfinite(block).all():
                raise ReadError("its features hold NaN or infinity")
            yield block.reshape(len(block), -1)

    def load_frames(self, location: FeatureLocation) -> NDArray[Any]:
        """Return `(frames, feature_dim)`, or a view `(frames, layers, width)` of stacked layers."""
        if not self.is_stacked:
            return _load_matrix(location)[:, slice(*self.layer_bounds or [None])]
        layers = location.read_array()
        layers = layers[:, None] if location.is_vector else layers
        if layers.ndim != 3 or not layers.size:
            raise ReadError(f"its shape is {layers.shape}, not (layers, frames, width)")
        if self.layer_bounds:
            return np.asarray(layers[self.layer_bounds[0] // layers.shape[2]])
        return layers.swapaxes(0, 1)


@dataclass(frozen=True)
class _StoredFeatureEngine(InferenceEngine):
    """An engine whose network is the identity."""

    directory: Path
    first_time: float | None
    """The time of the first frame, or None for pooled vectors and the patches of grids."""

    @property
    def has_time_axis(self) -> bool:
        return self.first_time is not None

    def get_times(self, frame_count: int, start_frame: int = 0) -> NDArray[np.float64]:
        if self.first_time is None:
            raise CPCError(
                f"the features in {self.directory} have no time axis, so each item needs one label"
            )
        indices = np.arange(start_frame, start_frame + frame_count, dtype=np.float64)
        return self.first_time + indices * self.period

    def encode_items(self, items: Iterable[Item]) -> Iterator[FeatureChunk | ItemFailure]:
        """Yield the stored frames of `items`, whose recordings need not exist."""
        return self.encode_streams(map(self.modality.read, items))


@dataclass(frozen=True)
class _Listing:
    """The contents of a feature directory."""

    items: list[Item]
    locations: _FeatureLocations
    rate: float = _NOMINAL_RATE
    first_time: float | None = None


def open_feature_directory(
    directory: Path, manifest: str | Path | None, frame_rate: float | None, layer: str | None
) -> tuple[InferenceEngine, list[Item]]:
    """Return an engine that reads the features in `directory`, and their items.

    A pooled vector is an item's only frame, and the engine's default pooling leaves it unchanged.

    Args:
        directory: The output of `cpc.extract`, one `.npy` or `.pt` matrix or vector per item, or
            one `.npy` matrix with a vector for each row of `manifest`.
        manifest: Replaces the directory's list of items, to give them groups, splits and labels.
        frame_rate: Frames per second. Required for frames that `cpc.extract` did not write.
        layer: Selects one layer of an extraction of all layers. None reads them joined.

    Raises:
        CPCError: If `frame_rate` is missing or contradicts the index, `layer` was not extracted,
            or no features are usable.
    """
    metadata = read_extraction_metadata(directory)
    bounds_by_layer = metadata.get("layers", {})
    if layer not in (None, metadata.get("layer"), *bounds_by_layer):
        names = ", ".join(bounds_by_layer) or metadata.get("layer", "stored features")
        raise CPCError(f"`{layer=}` needs a model: {directory} holds only {names}")
    if metadata:
        listing = _read_index(directory, metadata)
        if frame_rate and listing.first_time is None:
            raise CPCError(f"omit `frame_rate`: the features in {directory} have no time axis")
        if frame_rate and not math.isclose(frame_rate, listing.rate):
            raise CPCError(f"omit `frame_rate`: {directory} has {listing.rate:g} frames per second")
        listing = _match_manifest_items(manifest, listing, is_indexed=True)
    elif manifest is not None and frame_rate is None and (path := _find_single_file(directory)):
        listing = _list_matrix_rows(path, manifest)
    else:
        # The options describe the manifest, if there is one, and not the feature files.
        with use_data_options(path_column="", root="", name_pattern="" if manifest else None):
            listing = _list_feature_files(directory, frame_rate)
        listing = _match_manifest_items(manifest, listing, is_indexed=False)
    modality = StoredFeatureModality(
        frame_rate=listing.rate,
        locations=listing.locations,
        is_stacked=metadata.get("layout") == "stacked",
        layer_bounds=bounds_by_layer.get(layer),
    )
    feature_dim = math.prod(_read_first_shape(directory, modality)[1:])
    modality = modality.model_copy(update={"feature_dim": feature_dim})
    stages = modality, FrameGeometry.from_span(Span()), torch.nn.Identity(), None
    pooling = "mean" if listing.first_time is None else None
    engine = _StoredFeatureEngine(
        *stages, DeviceConfig.resolve("cpu"), directory, listing.first_time, pooling=pooling
    )
    return engine, listing.items


def read_extraction_metadata(directory: Path) -> dict[str, Any]:
    """Return the contents of `extraction.json`, or an empty dict for another program's features."""
    path = directory / METADATA_FILENAME
    return dict(read_json(path)) if path.exists() else {}


def _read_index(directory: Path, metadata: dict[str, Any]) -> _Listing:
    if not (directory / INDEX_FILENAME).exists():
        raise CPCError(f"the extraction into {directory} is unfinished: run it again")
    rows = list(Table(directory / INDEX_FILENAME, key=["features"]))
    if not (extracted := [row for row in rows if row.get("features")]):
        raise CPCError(f"{directory} holds no features: every item was skipped")
    is_pooled = metadata.get("pool", "none") != "none" and not metadata.get("window")
    # The index of grids has no times, apart from any columns of their manifest.
    is_grid = [*rows[0].cells][4:5] == ["grid"]
    period = None if is_grid else extracted[0].get_seconds("period")
    first_times = [period and row.get_seconds("first_time") for row in rows]
    first_time = min([(period or 0) / 2, *(time for time in first_times if time is not None)])
    offset_column = "byte_offset" if metadata.get("file_format") == "kaldi" else "first_row"
    modality = StoredFeatureModality()
    items = []
    locations = {}
    for row, time in zip(rows, first_times, strict=True):
        name = row.get("id")
        if escape_csv_formula(name[1:]) == name:
            name = name[1:]
        start = round((time or first_time) - first_time, 9)
        source = Path(row.get("source"))
        item = Item(name, source, start, row.get_seconds("end"), columns=row.cells)
        items.append(item := next(expand_item(item, modality)))
        if filename := row.get("features"):
            location = FeatureLocation(directory / filename, is_vector=is_pooled, start_time=start)
            if metadata.get("shards"):
                row_count = 1 if is_pooled else int(row.get("frames"))
                location = replace(
                    location, offset=int(row.get(offset_column)), row_count=row_count
                )
            locations[item.id] = location
    items = mark_test_duplicates(apply_name_pattern(items))
    if is_pooled or not period:
        return _Listing(items, locations)
    return _Listing(items, locations, 1 / period, first_time)


def _find_single_file(directory: Path) -> Path | None:
    """Return the directory's feature file if it has exactly one, and that is `.npy`."""
    paths = (path for path in iter_data_files(directory) if path.suffix.lower() in FEATURE_SUFFIXES)
    first_paths = list(islice(paths, 2))
    return first_paths[0] if [path.suffix.lower() for path in first_paths] == [".npy"] else None


def _list_matrix_rows(path: Path, manifest: str | Path) -> _Listing:
    """Assign each row of the matrix in `path` to the item at the same index of `manifest`."""
    items = _read_manifest_items(manifest)
    whole_file = StoredFeatureModality(locations={path.stem: FeatureLocation(path)})
    row_count = _read_first_shape(path.parent, whole_file)[0]
    if row_count != len(items):
        raise CPCError(
            f"{path} has {format_count(row_count, 'row')}, but {manifest} lists "
            f"{format_count(len(items), 'item')}: if the rows are frames, pass `frame_rate`"
        )
    locations = {
        item.id: FeatureLocation(path, index, 1, is_vector=True, start_time=item.start)
        for index, item in enumerate(items)
    }
    return _Listing(items, locations)


def _list_feature_files(directory: Path, frame_rate: float | None) -> _Listing:
    """List one file per item: a matrix if there is a `frame_rate`, and otherwise a vector."""
    items = find_corpus(directory, StoredFeatureModality()).items
    locations = {
        item.id: FeatureLocation(item.path, is_vector=frame_rate is None) for item in items
    }
    if frame_rate is not None and 0 < frame_rate < math.inf:
        return _Listing(items, locations, frame_rate, 0.5 / frame_rate)
    if frame_rate is None:
        for location in locations.values():
            with suppress(ReadError):  # The first readable file decides.
                array = location.read_array()
                if array.size == array.shape[-1]:
                    return _Listing(items, locations)
                break
    raise CPCError(f"`frame_rate` must be the number of frames per second in {directory}")


def _read_manifest_items(manifest: str | Path) -> list[Item]:
    has_manifest = "path_column" in get_data_options() or Path(manifest, "manifest.csv").exists()
    if Path(manifest).is_dir() and not has_manifest:
        raise CPCError(f"with stored features, the data must be a manifest, but {manifest} is not")
    return find_corpus(manifest, StoredFeatureModality()).items


def _match_manifest_items(
    manifest: str | Path | None, listing: _Listing, is_indexed: bool
) -> _Listing:
    """Return `listing` with the items of `manifest`, and its locations keyed by their ids."""
    if manifest is None:
        return listing
    items = _read_manifest_items(manifest)
    lookup = ItemLookup(items)
    matched = {}
    for name, location in listing.locations.items():
        if len(matches := lookup[name]) > 1 and location.is_vector:
            raise CPCError(f"{name} has one vector, but {manifest} lists {len(matches)} segments")
        for item in matches:
            matched[item.id] = location
            if not is_indexed:
                start_time = _infer_start_time(item, name, location, listing.rate)
                matched[item.id] = replace(location, start_time=start_time)
    if not matched:
        example = next(iter(listing.locations))
        raise CPCError(f"{manifest} lists none of the features, such as {example}")
    return replace(listing, items=items, locations=matched)


def _infer_start_time(item: Item, name: str, location: FeatureLocation, rate: float) -> float:
    """Return the time in the recording at which the feature file `name` starts.

    A file that is named after an item's id holds that segment, and a file that is named after a
    recording holds all of it. If the name is both, the length of the file decides.
    """
    if location.is_vector:
        return item.start
    if item.id != name or not item.start:
        return 0
    if PurePath(name).name != item.path.stem:
        return item.start
    with suppress(ReadError):
        if item.end is not None and len(_load_matrix(location)) / rate < item.end - item.start / 2:
            return item.start
    return 0


def _read_first_shape(directory: Path, modality: StoredFeatureModality) -> tuple[int, ...]:
    """Return the shape of the first readable matrix."""
    for location in modality.locations.values():
        try:
            return modality.load_frames(location).shape
        except ReadError as error:
            reason = f"{location.path.name}: {error}"
    raise CPCError(f"{directory} has no usable features ({reason})")


def _load_matrix(location: FeatureLocation) -> NDArray[Any]:
    """Return an array of shape `(frames, feature_dim)`, where a vector is one frame."""
    frames = location.read_array()
    if frames.ndim == 3 and len(frames) == 1:
        frames = frames[0]
    if frames.ndim != 2 or not frames.size or (location.is_vector and len(frames) > 1):
        expected = "(width,)" if location.is_vector else "(frames, width)"
        raise ReadError(f"its shape is {frames.shape}, not {expected}")
    return frames
