"""`cpc.extract`: from a corpus to feature files and an index.

Rank 0 plans the work, every rank encodes a subset of the items, and rank 0 writes the index.
"""

import os
import time
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np

from cpc.data.cache.builder import hash_modality
from cpc.data.corpus.discovery import find_corpus
from cpc.data.corpus.items import Data
from cpc.device import translate_oom_error
from cpc.distributed.context import get_distributed_context
from cpc.errors import CPCError, ReadError
from cpc.features.kaldi import make_kaldi_key, write_script_file
from cpc.features.reading import SUFFIX_BY_FORMAT
from cpc.features.rows import RowWriter
from cpc.features.store import AppendEntry, FeatureStore, JournalEntry, make_feature_paths
from cpc.features.writers import PerItemWriter, ShardWriter, ThreadedWriter
from cpc.inference.engine import ItemFailure
from cpc.inference.grid import GridInferenceEngine
from cpc.inference.pooling import Pooling
from cpc.modality.items import Item, SkippedItem, skip_item
from cpc.model.model import Layer, Model, as_model
from cpc.utils.data_options import DataOptions, with_data_options
from cpc.utils.files import hash_json
from cpc.utils.logging import logger, show_progress
from cpc.utils.signals import defer_stop_signals
from cpc.utils.strings import format_count, format_duration
from cpc.utils.tables import write_table
from cpc.utils.text_files import get_encoding

_TIME_COLUMNS = "first_time", "period", "first_timestamp"
_POSITION_COLUMNS = "grid", "first_position", "spacing"


@dataclass(frozen=True)
class Extraction:
    """The result of `extract`."""

    index: Path
    """The path of `index.csv`."""
    written: int
    """The number of items that were encoded."""
    reused: int
    """The number of items whose existing features were up to date."""
    skipped: list[SkippedItem]
    """The items that could not be encoded, each with its reason."""


@with_data_options
@translate_oom_error("pass `precision='bf16'`, or use the CPU")
def extract(
    run: Model | str | os.PathLike[str],
    data: Data,
    out: str | Path,
    *,
    layer: Layer = None,
    pool: str | None = None,
    window: int | None = None,
    hop: int | None = None,
    precision: str = "fp32",
    format: str = "npy",
    shards: bool = False,
    tower: str | None = None,
    overwrite: bool = False,
    **data_options: Unpack[DataOptions],
) -> Extraction:
    """Write the features of every item of `data` to `out`, reusing those that are up to date.

    Under torchrun, the items are divided among the ranks.

    Args:
        run: A model, or anything that `cpc.load` accepts.
        data: A directory, a manifest, a file or a list of files.
        out: The output directory. It must be new, empty or from an earlier extraction.
        layer: One of `model.layers`, or `"all"`. The default depends on the modality. All layers
            are stacked along a first axis if they have one width and each item has its own file,
            and are otherwise joined along the last axis.
        pool: `"none"`, `"default"`, or statistics joined by hyphens, such as `"mean-std"`.
        window: Pool sliding windows of this many frames instead of whole items.
        hop: The frames between windows. The default is half of `window`.
        precision: The precision of the computation, such as `"bf16"`. Files are float32.
        format: `"npy"`, `"kaldi"` for archives and `feats.scp`, or `"parquet"`.
        shards: Write many items per `.npy` file instead of one. The other formats always do.
        tower: For a two-tower model, the manifest column whose tower is used.
        overwrite: Replace features in `out` that come from another model, other options or another
            corpus. Features of a changed input file are replaced in any case.
        **data_options: `path_column`, `root`, `name_pattern` and `encoding`. See `DataOptions`.

    Returns:
        The path of the index, the counts of written and reused items, and the skipped items.

    Raises:
        CPCError: If an option is invalid, `data` is in memory, or `out` is locked, holds
            unrelated files, or holds features that only `overwrite` may replace.
    """
    start_time = time.monotonic()
    if format not in SUFFIX_BY_FORMAT:
        raise CPCError(f"`{format=}` must be one of {', '.join(SUFFIX_BY_FORMAT)}")
    shards = shards or format != "npy"
    model = as_model(run).tower(tower)
    context = get_distributed_context()
    engine = model.build_engine(layer, precision)
    pooling = Pooling.from_options(engine, pool, window, hop)
    items = context.run_rank_zero_first(lambda: find_corpus(data, engine.modality).items)
    if not all(item.on_disk for item in items):
        raise CPCError("`data` must be files: use model.encode for data in memory")
    options: dict[str, object] = {
        "model": model.digest(),
        "layer": model.resolve_layer(layer),
        "pool": pooling.name,
        "window": pooling.window,
        "hop": pooling.hop,
        "precision": engine.device_config.precision,
        "file_format": format,
        "shards": shards,
    }
    root = data if isinstance(data, str | os.PathLike) else items[0].path.parent
    reader = hash_modality(engine.modality)
    provenance: dict[str, object] = {"reader": reader, "data": os.path.realpath(root)}
    bounds = {name: (span.start, span.stop) for name, span in pooling.layer_columns.items()}
    widths = {stop - start for start, stop in bounds.values()}
    is_stacked = len(bounds) > 1 and len(widths) == 1 and not shards
    if options["layer"] == "all":
        provenance["layout"] = "stacked" if is_stacked else "joined"
        provenance["layers"] = {name: list(columns) for name, columns in bounds.items()}
    store = FeatureStore(Path(out), options, provenance)
    items_by_name = dict(zip(make_feature_paths(items), items, strict=True))
    job = _Job(store, pooling, items_by_name, format, shards, (len(bounds),) if is_stacked else ())
    with ExitStack() as stack:
        context.run_on_rank_zero(lambda: stack.enter_context(store.lock()))
        sources, errors = context.run_on_rank_zero(lambda: job.plan_items(overwrite))
        local = dict([*sources.items()][context.rank :: context.world_size])
        for rank_errors in context.run_and_all_gather(
            lambda: job.encode_items(local, context.rank)
        ):
            errors |= rank_errors
        return context.run_on_rank_zero(lambda: job.write_results([*sources], errors, start_time))


@dataclass(frozen=True)
class _Job:
    """The stages of one extraction. An item's name is its path from `make_feature_paths`."""

    store: FeatureStore
    pooling: Pooling
    items: dict[str, Item]
    file_format: str
    shards: bool
    layer_axis: tuple[int, ...]
    """`(layers,)` if the layers are stacked, or else empty."""

    def plan_items(self, overwrite: bool) -> tuple[dict[str, str], dict[str, str]]:
        """Remove stale features, and return the input hashes to encode and the errors, by name."""
        sources, errors = {}, {}
        reader = self.store.provenance["reader"], get_encoding()
        for name, item in self.items.items():
            try:
                sources[name] = hash_json(item.get_fingerprint(), reader)
            except ReadError as error:  # Its features stay, since a drive may only be unmounted.
                errors[name] = str(error)
        finished = set(self.store.entries)
        pending = self.store.remove_stale_features(self.items, sources, overwrite)
        if stale := finished & pending.keys():
            logger.info("Replacing the stale features of %s.", format_count(len(stale), "item"))
        return pending, errors

    def encode_items(self, sources: dict[str, str], rank: int) -> dict[str, str]:
        """Encode and write the items that `sources` names, and return the errors by name.

        With shards, a stop signal takes effect after the open shard has been committed.
        """
        names = list(sources)
        errors = {}
        finished_count = 0
        with (
            defer_stop_signals() if self.shards else nullcontext(list[int]()) as signals,
            self.store.open_journal(rank) as append_entry,
            closing(self._open_writer(append_entry)) as writer,
            show_progress("Extracting", len(names)) as update_progress,
        ):
            for event in self.pooling.encode_items(self.items[name] for name in names):
                if signals:
                    break
                name = names[event.index]
                if isinstance(event, ItemFailure):
                    errors[name] = str(event.error)
                    writer.discard_item(name)
                    continue
                writer.append_rows(name, event.values[0] if self.pooling.per_item else event.values)
                if event.is_last:
                    frame_count = event.start_frame + len(event.values)
                    writer.finish_item(JournalEntry(name, sources[name], frame_count, name))
                    finished_count += 1
                    update_progress(finished_count + len(errors))
            writer.flush()
        return errors

    def write_results(self, names: list[str], errors: dict[str, str], start: float) -> Extraction:
        """Write the index and the pooled matrix after `names` were encoded, and log a summary."""
        skipped = {n: skip_item(item, errors[n]) for n, item in self.items.items() if n in errors}
        self.store.merge_journals()
        if self.file_format == "parquet":
            self.store.compact_parquet_shards(self.pooling.per_item)
        self._write_index(skipped)
        if self.file_format == "kaldi":
            self._write_script_file(skipped)
        if self.pooling.per_item:
            self._write_pooled_matrix(skipped)
        self.store.remove_unused_shards()
        frames = [self.store.entries[name].frames for name in names if name not in skipped]
        reused = len(self.items) - len(frames) - len(skipped)
        summary = format_count(len(frames), "item")
        if (engine := self.pooling.engine).has_time_axis:
            sample_count = sum(frames) * self.pooling.hop * engine.geometry.hop
            summary += f" ({engine.modality.format_sample_count(sample_count)})"
        message = "Extracted %s in %s; %d already current, %d skipped."
        logger.info(
            message, summary, format_duration(time.monotonic() - start), reused, len(skipped)
        )
        return Extraction(self.store.index_path, len(frames), reused, list(skipped.values()))

    def _open_writer(
        self, append_entry: AppendEntry
    ) -> PerItemWriter | ShardWriter | ThreadedWriter:
        directory = self.store.directory
        if self.shards:
            return ShardWriter(directory, append_entry, self.file_format, self.items, self.pooling)
        writer = PerItemWriter(directory, append_entry, self.layer_axis)
        is_on_cpu = self.pooling.engine.device_config.device.type == "cpu"
        return writer if is_on_cpu else ThreadedWriter(writer)

    def _write_script_file(self, skipped: dict[str, SkippedItem]) -> None:
        entries = (self.store.entries[name] for name in self.items if name not in skipped)
        locations = (
            (self.items[entry.name].id, self.store.directory / entry.file, entry.first_row)
            for entry in entries
        )
        write_script_file(self.store.script_path, locations)

    def _write_index(self, skipped: dict[str, SkippedItem]) -> None:
        items = self.items.values()
        columns = dict.fromkeys(c for item in items for c in item.columns if c.lower() != "id")
        split = next((column for column in columns if column.lower() == "split"), "split")
        if any(item.split for item in items):
            columns[split] = None
        coordinates = _TIME_COLUMNS if self.pooling.engine.has_time_axis else _POSITION_COLUMNS
        is_kaldi = self.file_format == "kaldi"
        common = ["id", "source", "features", "frames", *coordinates, "skipped"]
        reserved = common + (["byte_offset", "kaldi_key"] if is_kaldi else ["first_row"])
        header = reserved if self.shards else common

        def make_row(name: str, item: Item) -> list[object]:
            row: list[object] = [item.id, str(item.path)]
            if name in skipped:
                row += ["", 0, "", "", "", skipped[name].reason, ""]
            else:
                entry = self.store.entries[name]
                row += [entry.file, entry.frames, *self._get_coordinates(item), "", entry.first_row]
            row.append(make_kaldi_key(item.id) if is_kaldi else "")
            cells = {**item.columns, split: item.columns.get(split) or item.split or ""}
            return row[: len(header)] + [cells.get(column, "") for column in columns]

        manifest_header = [f"manifest_{c}" if c.lower() in reserved else c for c in columns]
        rows = map(make_row, self.items, items, strict=True)
        write_table(self.store.index_path, header + manifest_header, rows)

    def _get_coordinates(self, item: Item) -> tuple[object, ...]:
        """Return the cells of `_POSITION_COLUMNS` for a grid, or else of `_TIME_COLUMNS`."""
        if isinstance(engine := self.pooling.engine, GridInferenceEngine):
            centers = engine.get_patch_centers()
            return len(centers), centers[0], engine.geometry.hop / engine.image_size
        times = item.start + self.pooling.get_times(1)
        timestamps = item.to_timestamps(times)
        period = float(f"{self.pooling.period:.12g}")
        return round(float(times[0]), 9), period, "" if timestamps is None else timestamps[0]

    def _write_pooled_matrix(self, skipped: dict[str, SkippedItem]) -> None:
        """Write one row per row of the index. A skipped item's row is NaN, so that none shifts."""
        first_name = next((name for name in self.items if name not in skipped), None)
        if first_name is None:
            self.store.pooled_path.unlink(missing_ok=True)
            return
        nan_row = np.full_like(self.store.read_vector(first_name), np.nan)
        row_shape = nan_row.reshape(*self.layer_axis, -1).shape
        with closing(RowWriter(self.store.pooled_path, *row_shape)) as matrix:
            for name in self.items:
                matrix.append_rows(nan_row if name in skipped else self.store.read_vector(name))
            matrix.commit()
