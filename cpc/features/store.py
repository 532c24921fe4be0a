"""The output directory of `extract`, and the journal that records which features are up to date."""

import csv
import json
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from cpc.errors import CPCError
from cpc.features.parquet import copy_parquet_rows, count_parquet_rows
from cpc.features.reading import SUFFIX_BY_FORMAT, FeatureLocation
from cpc.inference.pooling import Frames
from cpc.modality.items import Item
from cpc.utils import files
from cpc.utils.tables import escape_csv_formula

METADATA_FILENAME = "extraction.json"
JOURNAL_FILENAME = ".journal"
INDEX_FILENAME = "index.csv"
POOLED_FILENAME = "pooled.npy"
SCRIPT_FILENAME = "feats.scp"
FEATURE_DIRECTORY = "features"
SHARD_DIRECTORY = "shards"
FORMAT, FORMAT_VERSION = "cpc-features", 1
_DEFAULT_OPTIONS = {"file_format": "npy"}
"""The values of the options that older directories do not record."""
_UNSAFE_PATTERN = re.compile(r'[\x00-\x1f<>:"\\|?*]|^\.|[. ]$|\.(?=npy$)', re.IGNORECASE)

type Metadata = dict[str, object]
type AppendEntry = Callable[[JournalEntry], None]


def make_feature_paths(items: Sequence[Item]) -> list[str]:
    """Return a relative `.npy` path for each item, derived from its id.

    Paths cannot leave the output directory, and are unique even on case-insensitive file systems.
    """
    paths = []
    used_names = set()
    for item in items:
        components = [_UNSAFE_PATTERN.sub("_", text) for text in item.id.split("/") if text]
        truncated = [text.encode(errors="replace")[:200] for text in components]
        name = b"/".join(truncated).decode(errors="ignore")
        if name != item.id or name.casefold() in used_names:
            name += f"~{files.hash_json(item.id)[:8]}"
        used_names.add(name.casefold())
        paths.append(f"{FEATURE_DIRECTORY}/{name}.npy")
    return paths


def make_shard_name(suffix: str) -> str:
    """Return a new, unique relative path for a shard."""
    return f"{SHARD_DIRECTORY}/{uuid.uuid4().hex}{suffix}"


@dataclass(frozen=True)
class JournalEntry:
    """The record of one item's finished features. The field names are saved keys."""

    name: str
    """The item's path from `make_feature_paths`."""
    source: str
    """The hash of the input's fingerprint and of the code that read it."""
    frames: int
    file: str
    """The relative path of the features, which is either `name` or a shard."""
    size: int = 0
    """The size of `file` in bytes."""
    first_row: int = 0
    """The index of the first row in a shard, or the byte offset in a Kaldi archive."""

    def to_line(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"


class FeatureStore:
    """A feature directory. Finished items are journaled, so that a killed extraction can resume.

    Args:
        directory: The output directory.
        options: The model's digest and the options, which all features in the directory share.
        provenance: Other metadata, such as the `data` path, which may change between extractions.
    """

    def __init__(self, directory: Path, options: Metadata, provenance: Metadata) -> None:
        self.directory = directory
        self.index_path = directory / INDEX_FILENAME
        self.pooled_path = directory / POOLED_FILENAME
        self.script_path = directory / SCRIPT_FILENAME
        self.entries: dict[str, JournalEntry] = {}
        self.options = {"format": FORMAT, "format_version": FORMAT_VERSION, **options}
        self.provenance = provenance

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the directory, and load its journal."""
        files.validate_output_directory(self.directory, METADATA_FILENAME, FORMAT)
        with files.lock_directory(self.directory):
            # Another job may have finished between the first check and the lock.
            files.validate_output_directory(self.directory, METADATA_FILENAME, FORMAT)
            self.merge_journals()
            yield

    def remove_stale_features(
        self, items: Mapping[str, Item], sources: Mapping[str, str], overwrite: bool
    ) -> dict[str, str]:
        """Prepare the directory for `items`, and return the part of `sources` to encode.

        Args:
            items: The corpus, by name.
            sources: The `JournalEntry.source` of each readable item, by name.
            overwrite: Whether to remove the features of another model, option or corpus.

        Raises:
            CPCError: If there are such features and `overwrite` is False. Nothing is removed then.
        """
        pending = {n: source for n, source in sources.items() if not self._is_up_to_date(n, source)}
        option_conflict = self._describe_changed_options()
        conflict = option_conflict or self._describe_corpus_conflict(items, pending)
        if conflict and not overwrite and any(self._glob_feature_files("*/**/*")):
            raise CPCError(
                f"{self.directory} holds features that were extracted with {conflict}: "
                "use another `out`, or pass `overwrite=True` to replace them"
            )
        if option_conflict:
            pending = dict(sources)
        if conflict:
            for path in (self.index_path, self.pooled_path, self.script_path):
                path.unlink(missing_ok=True)
        outdated = [n for n in self.entries if n in pending or (conflict and n not in sources)]
        for name in outdated:
            if self.entries.pop(name).file == name:
                (self.directory / name).unlink(missing_ok=True)
        if outdated:  # The journal precedes the metadata, so that a crash cannot relabel features.
            self._write_journal()
            self.remove_unused_shards()
        if self._read_metadata() != (metadata := self.options | self.provenance):
            files.write_json(self.directory / METADATA_FILENAME, metadata)
        return pending

    def merge_journals(self) -> None:
        """Load the journals of all ranks into `entries`, and compact them into one file."""
        journals = sorted(self.directory.glob(f"{JOURNAL_FILENAME}*"))
        self.entries = {entry.name: entry for path in journals for entry in _read_journal(path)}
        if journals:
            self._write_journal()
        for path in {*journals} - {self.directory / JOURNAL_FILENAME}:
            path.unlink()

    @contextmanager
    def open_journal(self, rank: int) -> Iterator[AppendEntry]:
        """Yield a function that appends an entry to the journal of `rank` and flushes it."""
        if self._describe_changed_options():
            raise CPCError(f"`out` must be on a shared file system, but {self.directory} is not")
        with (self.directory / f"{JOURNAL_FILENAME}-{rank}").open("ab") as file:

            def append_entry(entry: JournalEntry) -> None:
                file.write(entry.to_line())
                file.flush()

            yield append_entry

    def remove_unused_shards(self) -> None:
        used = {self.directory / entry.file for entry in self.entries.values()}
        for path in set(self._glob_feature_files(f"{SHARD_DIRECTORY}/{'[0-9a-f]' * 32}")) - used:
            path.unlink()

    def compact_parquet_shards(self, is_pooled: bool) -> None:
        """Rewrite each shard that has stale rows, since Parquet is read without the index."""
        entries_by_file = defaultdict(list)
        for entry in sorted(self.entries.values(), key=lambda entry: entry.first_row):
            entries_by_file[entry.file].append(entry)
        for file, entries in entries_by_file.items():
            path = self.directory / file
            if not self._is_intact(entries[0]):  # None of its items is in the corpus any longer.
                for entry in entries:
                    del self.entries[entry.name]
                continue
            ranges = [
                range(e.first_row, e.first_row + (1 if is_pooled else e.frames)) for e in entries
            ]
            if sum(map(len, ranges)) == count_parquet_rows(path):
                continue
            new_file = make_shard_name(path.suffix)
            copy_parquet_rows(path, self.directory / new_file, ranges)
            size = (self.directory / new_file).stat().st_size
            first_row = 0
            for entry, rows in zip(entries, ranges, strict=True):
                self.entries[entry.name] = replace(
                    entry, file=new_file, size=size, first_row=first_row
                )
                first_row += len(rows)
        self._write_journal()

    def read_vector(self, name: str) -> Frames:
        """Return the pooled features of `name`."""
        entry = self.entries[name]
        row_count = None if entry.file == name else 1
        path = self.directory / entry.file
        return (
            FeatureLocation(path, entry.first_row, row_count, is_vector=True).read_array().ravel()
        )

    def _glob_feature_files(self, stem_pattern: str) -> Iterator[Path]:
        for suffix in SUFFIX_BY_FORMAT.values():
            yield from self.directory.glob(stem_pattern + suffix)

    def _is_up_to_date(self, name: str, source: str) -> bool:
        entry = self.entries.get(name)
        return entry is not None and entry.source == source and self._is_intact(entry)

    def _is_intact(self, entry: JournalEntry) -> bool:
        path = self.directory / entry.file
        return path.is_file() and path.stat().st_size == entry.size

    def _write_journal(self) -> None:
        with files.atomic_write(self.directory / JOURNAL_FILENAME) as file:
            file.writelines(entry.to_line() for entry in self.entries.values())

    def _read_metadata(self) -> Metadata:
        path = self.directory / METADATA_FILENAME
        return dict(files.read_json(path)) if path.exists() else {}

    def _describe_changed_options(self) -> str:
        """Name the saved options that differ from the current ones, or return an empty string."""
        saved = _DEFAULT_OPTIONS | self._read_metadata()
        changed = [name for name, value in self.options.items() if saved.get(name) != value]
        if "model" in changed:
            return "another model"
        return ", ".join(f"{name} {saved.get(name)} (now {self.options[name]})" for name in changed)

    def _describe_corpus_conflict(
        self, items: Mapping[str, Item], pending: Mapping[str, str]
    ) -> str:
        """Name the other corpus that `items` would replace, or return an empty string.

        Another `data` path is the same corpus only if it has finished items, all up to date. Under
        any path, an id that now refers to another file belongs to another corpus.
        """
        saved_data = self._read_metadata().get("data", self.provenance["data"])
        common = self.entries.keys() & items.keys()
        if saved_data != self.provenance["data"] and (not common or common & pending.keys()):
            return f"another corpus ({saved_data})"
        if not (pending and self.index_path.exists()):
            return ""
        paths = {escape_csv_formula(items[name].id): items[name].path for name in pending}
        with self.index_path.open(encoding="utf-8", errors="replace", newline="") as file:
            for row in csv.DictReader(file):
                if not row.get("features") or not (path := paths.get(row.get("id"))):
                    continue
                if os.path.realpath(row["source"]) != os.path.realpath(path):
                    return f"another corpus (the id {row['id']} was {row['source']})"
        return ""


def _read_journal(path: Path) -> Iterator[JournalEntry]:
    """Yield the complete entries whose file lies inside the feature or the shard directory."""
    with path.open("rb") as journal:
        for line in journal:
            with suppress(ValueError, TypeError):  # A crash can truncate the last line.
                entry = JournalEntry(**json.loads(line))
                root, *names = Path(entry.file).parts
                if root in (FEATURE_DIRECTORY, SHARD_DIRECTORY) and names and ".." not in names:
                    yield entry
