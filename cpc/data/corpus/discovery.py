"""Discovery of the items in a directory, a file, a manifest or the caller's arrays."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from cpc.data.corpus.duplicates import mark_test_duplicates
from cpc.data.corpus.formats import (
    JSON_SUFFIXES,
    CorpusFile,
    find_corpus_files,
    read_corpus_files,
    read_split_lists,
)
from cpc.data.corpus.items import (
    PATH_COLUMN,
    Data,
    apply_name_pattern,
    expand_item,
    make_item_id,
    make_source_item,
)
from cpc.data.corpus.locations import (
    find_missing_paths,
    load_manifest,
    relocate_items,
    report_missing_files,
    resolve_root,
)
from cpc.data.corpus.splits import get_split_precedence, infer_split_from_words, parse_paths
from cpc.errors import CPCError
from cpc.modality.base import Modality, is_accepted_file
from cpc.modality.items import Item
from cpc.utils.data_options import get_data_options
from cpc.utils.files import is_output_directory
from cpc.utils.logging import logger
from cpc.utils.strings import format_count
from cpc.utils.tables import TABLE_SUFFIXES, has_column, is_output_table
from cpc.utils.text_files import get_format_suffix


@dataclass(frozen=True)
class Corpus:
    """The result of `find_corpus`."""

    items: list[Item]
    """The items in input order. Their ids are unique."""
    ignored_suffix_counts: Counter[str] = field(default_factory=Counter)
    """For each suffix, the number of files that are not data."""


def find_corpus(data: Data, modality: Modality, sample_rate: float | None = None) -> Corpus:
    """List the items of `data`, with their splits, groups and columns, under the `DataOptions`.

    Args:
        data: A directory, file or manifest, optionally followed by `#TIER`; data in memory; a list
            of files and of data in memory; or a `Corpus`, which is returned as it is.
        modality: Decides which files are data, and which items each stands for.
        sample_rate: The rate of arrays.

    Raises:
        CPCError: If `data` does not exist, has no items, or has an invalid manifest.
    """
    if isinstance(data, Corpus):
        return data
    modality.forget()
    ignored = Counter[str]()
    if isinstance(data, str | os.PathLike):
        items = _find_path_items(os.fspath(data), modality, ignored)
    else:
        items = _make_source_items(data if isinstance(data, list | tuple) else [data], sample_rate)
    items = apply_name_pattern(items)
    items = [expanded for item in items for expanded in expand_item(item, modality)]
    if not items:
        counts = ", ".join(f"{count} {suffix}" for suffix, count in ignored.most_common(5))
        raise CPCError(f"{data} has no {modality.name} files" + (counts and f", only {counts}"))
    _make_ids_unique(items)
    return Corpus(mark_test_duplicates(items), ignored)


def iter_data_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files under `directory` in name order, following symbolic links.

    Hidden files, runs and extracted features are ignored. A subdirectory that cannot be read, and a
    link that loops, are logged and skipped. `ancestors` is for the recursion.
    """
    if (resolved := directory.resolve()) in ancestors:
        logger.warning("skipped %s: it links to a directory that contains it", directory)
        return
    if ancestors and is_output_directory(directory):
        return
    with os.scandir(directory) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        if not entry.name.startswith("."):
            path = directory / entry.name
            try:
                yield from (
                    iter_data_files(path, (*ancestors, resolved)) if entry.is_dir() else [path]
                )
            except OSError as error:
                logger.warning("skipped %s: %s", path, error.strerror)


def _make_source_items(sources: Sequence[Data], sample_rate: float | None) -> list[Item]:
    items = [make_source_item(source, sample_rate, index) for index, source in enumerate(sources)]
    infos = parse_paths([PurePath(item.path.name) for item in items])
    return [replace(item, split=info.split) for item, info in zip(items, infos, strict=True)]


def _find_path_items(data: str, modality: Modality, ignored: Counter[str]) -> list[Item]:
    location, tier = data, None
    if "#" in data and not os.path.exists(data):
        location, _, tier = data.rpartition("#")
    if not location or not (path := Path(os.path.abspath(location))).exists():
        raise CPCError(f"{data} does not exist")
    if path.is_dir():
        return _find_directory_items(path, modality, tier, ignored)
    options = get_data_options()
    corpus_files = _select_corpus_files([path], modality, tier, allow_annotations=True)
    is_declared = "path_column" in options or ("root" in options and not modality.holds_data(path))
    is_manifest = _is_manifest(path, modality) or (
        is_declared and get_format_suffix(path) in TABLE_SUFFIXES
    )
    if corpus_files and not (is_manifest and options.get("path_column") not in (None, PATH_COLUMN)):
        items = _read_corpus_files(corpus_files, path.parent, modality, tier)
    elif is_manifest:
        items = _read_manifest(path, modality)
    else:
        return _make_source_items([path], None)
    return report_missing_files(items, path, modality)


def _read_manifest(
    path: Path, modality: Modality, column: str | None = None, split: str | None = None
) -> list[Item]:
    """Read a manifest. If most of its files are not directly under `root`, search `root`."""
    items = load_manifest(path, modality, column, split)
    if (root := resolve_root(path)) and find_missing_paths(items, modality):
        return relocate_items(items, root, root, _iter_modality_files(root, modality))
    return items


def _read_corpus_files(
    files: list[CorpusFile], directory: Path, modality: Modality, tier: str | None
) -> list[Item]:
    """Read lists in other formats. Their readers resolve paths without `root`, so search it."""
    items = read_corpus_files(files, directory, tier)
    if modality.requires_files and (root := resolve_root(files[0][0])):
        return relocate_items(items, root, root, _iter_modality_files(root, modality))
    return items


def _iter_modality_files(directory: Path, modality: Modality) -> Iterator[Path]:
    return (path for path in iter_data_files(directory) if _is_data_file(path, modality))


def _find_directory_items(
    root: Path, modality: Modality, tier: str | None, ignored: Counter[str]
) -> list[Item]:
    """Return the items that the directory's lists give, followed by the files that they omit."""
    data_files, side_files = list[Path](), list[Path]()
    for path in iter_data_files(root):
        (data_files if _is_data_file(path, modality) else side_files).append(path)
    ignored.update(path.suffix.lower() or "without suffix" for path in side_files)
    items = _make_file_items(data_files, root, modality)
    options = get_data_options()
    path_column = None if tier else options.get("path_column")
    manifest = root / "manifest.csv"
    if manifest.is_file() and not (tier or path_column) and modality.holds_data(manifest):
        return _make_source_items([manifest], None)

    # Ignoring a manifest or a list would ignore its splits, and train on the test set.
    tables = _find_side_tables(side_files, data_files, root, TABLE_SUFFIXES)
    json_files = []
    if len({item.split for item in items}) < 2:  # Annotation files can be slow to parse.
        json_files = _find_side_tables(side_files, data_files, root, JSON_SUFFIXES)
    sources, listed = list[Path](), list[Item]()
    if path_column:
        for table, split in _select_manifests(tables, root, path_column).items():
            rows = _read_manifest(table, modality, split=split)
            if "root" not in options and find_missing_paths(rows, modality):
                rows = relocate_items(rows, table.parent, root, data_files)
            sources.append(table)
            listed += rows
    elif not tier:
        sources, listed = _read_manifests(tables, root, modality, "manifest")
    if not sources:
        if files := _select_corpus_files(side_files, modality, tier, allow_annotations=not items):
            sources = [path for path, _ in files]
            listed = _read_corpus_files(files, root, modality, tier)
            tables = json_files = []
        else:
            sources, listed = _read_manifests(tables, root, modality, "metadata")
    if "root" in options and not sources:
        raise CPCError(f"`root` is for a manifest, but {root} has none: set `path_column` too")
    has_listed_splits = any(item.split for item in listed)
    if sources:
        if has_listed_splits and len({item.split for item in items}) == 1:
            items = [replace(item, split=None) for item in items]  # It is above all of the splits.
        path_splits = {item.path: item.split for item in items if item.split}
        listed = [
            replace(i, split=path_splits[i.path]) if not i.split and i.path in path_splits else i
            for i in listed
        ]
        paths = {path for item in listed for path in (item.path, *item.companions)}
        listed_paths = set(map(Path.resolve, paths))
        unlisted = [item for item in items if item.path.resolve() not in listed_paths]
        has_other_items = bool(unlisted) and not (path_column or "root" in options)
        listed = report_missing_files(listed, sources[0], modality, has_other_items=has_other_items)
        names = f"{sources[0]}" + (f" and {len(sources) - 1} more" if sources[1:] else "")
        rest = f", and {format_count(len(unlisted), 'unlisted file')}" if unlisted else ""
        logger.info("Reading %s%s.", names, rest)
        items = listed + unlisted
    split_lists = [path for path in tables + json_files if path not in sources]
    if splits := read_split_lists(split_lists, data_files):
        logger.info("Tables in %s give the splits of %s.", root, format_count(len(splits), "file"))
        for index, item in enumerate(items):
            if item.path in splits and not (has_listed_splits and item.split):
                split = max(item.split, splits[item.path], key=get_split_precedence)
                items[index] = replace(item, split=split)
    return items


def _make_file_items(paths: list[Path], root: Path, modality: Modality) -> list[Item]:
    relative_paths = [PurePath(*path.parts[len(root.parts) :]) for path in paths]
    items = []
    for path, relative, info in zip(
        paths, relative_paths, parse_paths(relative_paths), strict=True
    ):
        has_label = modality.class_directories and info.class_name
        columns = {"label": info.class_name} if has_label else {}
        items.append(Item(make_item_id(relative), path, split=info.split, columns=columns))
    return items


def _find_side_tables(
    side_files: list[Path], data_files: list[Path], root: Path, suffixes: Collection[str]
) -> list[Path]:
    """Return the tables, at most two directories down, that are not one file's own labels."""
    max_depth = len(root.parts) + 3
    tables = [path for path in side_files if get_format_suffix(path) in suffixes]
    tables = [path for path in tables if len(path.parts) <= max_depth]
    stems = {path.stem for path in data_files} if tables else set()
    return [path for path in tables if path.name.partition(".")[0] not in stems]


def _read_manifests(
    tables: list[Path], root: Path, modality: Modality, stem: str
) -> tuple[list[Path], list[Item]]:
    """Read the table in `root` named `stem`, and return the tables that were read and their items.

    In the absence of `metadata`, tables such as `train.csv` and `test.csv` are read. A table other
    than `manifest.csv` counts only if it has a column of paths to existing files.
    """
    if (manifest := root / "manifest.csv").is_file():
        return [manifest], _read_manifest(manifest, modality)
    sources, items = [], []
    for path in tables:
        is_named = path.name.partition(".")[0].casefold() == stem
        split = infer_split_from_words(path.name) if stem == "metadata" else None
        names = (modality.column, PATH_COLUMN, "file_name") if is_named or split else ()
        if path.parent == root and (column := next((n for n in names if has_column(path, n)), "")):
            rows = _read_manifest(path, modality, column, split)
            if "root" in get_data_options() or any(os.path.exists(item.path) for item in rows):
                if is_named:
                    return [path], rows
                sources.append(path)
                items += rows
    return sources, items


def _select_manifests(tables: list[Path], root: Path, path_column: str) -> dict[Path, str | None]:
    """Return the manifests among the tables that have `path_column`, with their default splits."""
    tables = [path for path in tables if has_column(path, path_column)]
    for stem in "manifest", "metadata":
        if named := [path for path in tables if path.name.partition(".")[0].casefold() == stem]:
            tables = [path for path in named if path.parent == root][:1] or named
            break
    splits = {path: infer_split_from_words(str(path.relative_to(root))) for path in tables}
    if len(splits) == 1:
        return splits
    if any(splits.values()):
        return {path: split for path, split in splits.items() if split}
    if tables:
        raise CPCError(f"{tables[0]} and {tables[1]} have `{path_column=}`: pass one as `data`")
    raise CPCError(f"no table in {root} has `{path_column=}`: pass the manifest as `data`")


def _select_corpus_files(
    paths: list[Path], modality: Modality, tier: str | None, *, allow_annotations: bool
) -> list[CorpusFile]:
    """Return the lists of recordings among `paths`, or the annotation files if `tier` is given."""
    files = list(find_corpus_files(paths, modality.name))
    lists = [file for file in files if not file[1].annotates]
    annotations = [file for file in files if file[1].annotates]
    if tier and not annotations:
        raise CPCError(f"the data has no files with tiers, so #{tier} names nothing")
    return annotations if tier or (allow_annotations and not lists) else lists


def _is_manifest(path: Path, modality: Modality) -> bool:
    """If the modality also reads tables as data, the header decides."""
    suffix = get_format_suffix(path)
    if suffix not in TABLE_SUFFIXES or not is_accepted_file(modality, path):
        return suffix in TABLE_SUFFIXES
    if path_column := get_data_options().get("path_column"):
        return suffix != ".txt" and has_column(path, path_column)  # A line of prose is no header.
    return not modality.holds_data(path) and has_column(path, modality.column, PATH_COLUMN)


def _is_data_file(path: Path, modality: Modality) -> bool:
    if get_format_suffix(path) in TABLE_SUFFIXES:
        return not (_is_manifest(path, modality) or is_output_table(path))
    return is_accepted_file(modality, path)


def _make_ids_unique(items: list[Item]) -> None:
    """Append the file's suffix to each repeated id, and a counter if that is not enough."""
    id_counts = Counter(item.id for item in items)
    used_ids = set(id_counts)
    counters = Counter[str]()
    for index, item in enumerate(items):
        if id_counts[item.id] > 1:
            item_id = stem = item.id + item.path.suffix
            while item_id in used_ids:
                counters[stem] += 1
                item_id = f"{stem}~{counters[stem] + 1}"
            used_ids.add(item_id)
            items[index] = item.with_id(item_id)
