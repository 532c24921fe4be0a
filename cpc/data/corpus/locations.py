"""Location of the files that a manifest lists: under `root`, or missing, with the likely fix."""

import os
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import islice
from pathlib import Path, PurePath

from cpc.data.corpus.items import PATH_COLUMN, expand_item, read_manifest
from cpc.data.corpus.labels import match_by_path_suffix
from cpc.data.corpus.splits import get_common_prefix, get_split_precedence, parse_paths
from cpc.errors import CPCError
from cpc.modality.base import Modality
from cpc.modality.items import Item
from cpc.utils.data_options import get_data_options
from cpc.utils.logging import logger
from cpc.utils.strings import format_count, normalize_nfc
from cpc.utils.tables import Table, has_column
from cpc.utils.text_files import has_suffix

_SAMPLE_COUNT = 256
_EXAMPLE_COUNT = 3
_MAX_SEARCHED_DIRECTORIES = 2000
"""Bounds the search for a `root` to suggest, since a manifest's parent may be any directory."""


def resolve_root(manifest: Path) -> Path | None:
    """Return the absolute `root`, or None if it is not set.

    A relative one starts from the working directory, or else from the directory of `manifest` or
    one of the two above that.

    Raises:
        CPCError: If none of these is a directory.
    """
    if not (root := get_data_options().get("root")):
        return None
    for base in Path(), *manifest.parents[:3]:
        if os.path.isdir(path := base / os.path.expanduser(root)):
            return Path(os.path.abspath(path))
    raise CPCError(f"`{root=}` is not a directory")


def load_manifest(
    manifest: Path, modality: Modality, column: str | None = None, split: str | None = None
) -> list[Item]:
    """Apply `read_manifest` with `path_column` and `root`.

    Args:
        manifest: The absolute path of the table.
        modality: Gives the default column, and the suffixes by which a column of paths is known.
        column: Replaces the modality's default column.
        split: The default split.
    """
    path_column = get_data_options().get("path_column")
    names = [path_column] if path_column else [column or modality.column, PATH_COLUMN]
    keys = [*dict.fromkeys(name.casefold() for name in names)]
    try:
        table = Table(manifest, keys)
    except CPCError as error:
        if not has_column(manifest, *keys) and (hint := _suggest_column(manifest, modality)):
            raise CPCError(f"{error}: {hint}") from None
        raise
    return read_manifest(table, keys, resolve_root(manifest) or manifest.parent, split)


def find_missing_paths(items: Sequence[Item], modality: Modality) -> list[Path]:
    """Return the paths of `items` that do not exist if they are the majority, and else none."""

    def is_missing(item: Item) -> bool:
        if os.path.exists(item.path):
            return False
        # A modality may complete a path when it expands the item.
        return not any(e.memory or os.path.exists(e.path) for e in expand_item(item, modality))

    sample = random.Random(0).sample(items, min(len(items), _SAMPLE_COUNT))
    if not modality.requires_files or 4 * sum(map(is_missing, sample)) <= len(sample):
        return []
    item_by_path = {item.path: item for item in items}
    missing = [path for path, item in item_by_path.items() if is_missing(item)]
    return missing if 2 * len(missing) > len(item_by_path) else []


def relocate_items(
    items: Sequence[Item], base: Path, root: Path, files: Iterable[Path]
) -> list[Item]:
    """Point each item at the one of `files` that has the same trailing path components.

    Args:
        items: The listed items. Their paths may lack leading directories or the suffix, or start
            with the directories of another machine.
        base: The directory to which their relative paths were joined.
        root: The directory that contains `files`.
        files: The data files under `root`.

    Raises:
        CPCError: If a match is ambiguous.
    """
    paths = {path for item in items for path in (item.path, *item.companions)}
    listed = {_strip_directory(path, base).as_posix(): path for path in paths}
    names = {normalize_nfc(path.name) for path in paths}
    candidates = [Path(_strip_directory(path, root)) for path in files if _has_name(path, names)]
    directories = {normalize_nfc(path.parent.name) for path in candidates}
    matches = {
        file: key
        for file, key in match_by_path_suffix(candidates, listed, directories, "rows").items()
        if _count_shared_parents(file, PurePath(key))
        == min(len(file.parts), len(PurePath(key).parts)) - 1
    }
    # An unmatched path moves too, so that no file from outside `root` is read.
    new_paths = {
        path: path if path.is_relative_to(root) else root / key.lstrip("/")
        for key, path in listed.items()
    }
    splits = {}
    for (file, key), info in zip(matches.items(), parse_paths([*matches]), strict=True):
        new_paths[listed[key]] = root / file
        splits[listed[key]] = info.split
    return [
        replace(
            item,
            path=new_paths[item.path],
            companions=tuple(new_paths[path] for path in item.companions),
            split=max(item.split, splits.get(item.path), key=get_split_precedence),
        )
        for item in items
    ]


def report_missing_files(
    items: list[Item], manifest: Path, modality: Modality, *, has_other_items: bool = False
) -> list[Item]:
    """If most files of `items` do not exist, log one warning, and mark those items as reported.

    Raises:
        CPCError: If none of several files exists, unless `has_other_items` is set.
    """
    if not (missing := find_missing_paths(items, modality)):
        return items
    file_count = len({item.path for item in items})
    hint = _suggest_root(missing, manifest, modality) or "if they are elsewhere, set `root`"
    examples = ", ".join(map(str, missing[: _EXAMPLE_COUNT if len(missing) < file_count else 1]))
    message = (
        f"{len(missing):,} of the {format_count(file_count, 'file')} in {manifest} "
        f"{'is' if len(missing) == 1 else 'are'} missing, such as {examples}: {hint}"
    )
    if 1 < file_count == len(missing) and not has_other_items:
        raise CPCError(message)
    logger.warning("%s", message)
    missing_paths = set(missing)
    return [replace(i, is_reported_missing=True) if i.path in missing_paths else i for i in items]


def _suggest_column(manifest: Path, modality: Modality) -> str | None:
    """Return the fix for a table that lacks the path column, or None if it has no header."""
    with suppress(CPCError):
        rows = [row.cells for row in islice(Table(manifest, ()), _SAMPLE_COUNT)]
        for name in rows[0] if rows else ():
            cells = [PurePath(row[name].replace("\\", "/")) for row in rows]
            if 2 * sum(has_suffix(cell, modality.suffixes) for cell in cells) > len(cells):
                paths = [manifest.parent / cell for cell in cells]
                needs_root = not (get_data_options().get("root") or any(map(os.path.exists, paths)))
                root_hint = needs_root and _suggest_root(paths, manifest, modality)
                return f"set `path_column={name!r}`" + (f", and {root_hint}" if root_hint else "")
        if rows:
            return f"set `path_column` to one of {', '.join(rows[0])}"
    return None


def _suggest_root(missing: Sequence[Path], manifest: Path, modality: Modality) -> str | None:
    """Search near `manifest` for the `missing` files, and return the fix if most are there."""
    base = resolve_root(manifest) or manifest.parent
    items = [Item(str(path), path) for path in dict.fromkeys(missing)]

    def is_valid_root(root: Path) -> bool:
        with suppress(CPCError):
            inside = (file for file in files if file.is_relative_to(root))
            relocated = relocate_items(items, base, root, inside)
            return 2 * sum(os.path.exists(item.path) for item in relocated) > len(items)
        return False

    for directory in (path for path in manifest.parents[:2] if path != path.parent):
        files = [*_iter_nearby_files(directory, modality.suffixes)]
        matches = _match_by_stem([_strip_directory(item.path, base) for item in items], files)
        if 2 * len(matches) <= len(items):
            continue
        if roots := [*islice(filter(is_valid_root, _list_roots(matches)), _EXAMPLE_COUNT)]:
            return "set " + " or ".join(f"`root={str(root)!r}`" for root in roots)
        path, (file, *_) = next(iter(matches.items()))
        if path.suffix and path.suffix != file.suffix:
            return f"check their suffixes, since {file} exists"
    return None


def _match_by_stem(paths: Sequence[PurePath], files: Sequence[Path]) -> dict[PurePath, list[Path]]:
    """Return each path's `files` of the same stem that best match its directories and suffix."""
    files_by_key = defaultdict[str, list[Path]](list)
    for file in files:
        for depth in range(1, len(file.parts)):
            files_by_key[normalize_nfc(str(PurePath(*file.parts[-depth:-1], file.stem)))] += [file]
    matches = {}
    for path in paths:
        tails = (PurePath(*path.parts[start:-1], path.stem) for start in range(len(path.parts)))
        keys = (normalize_nfc(str(tail)) for tail in tails)
        if best := next((files_by_key[key] for key in keys if key in files_by_key), None):
            matches[path] = [file for file in best if file.suffix == path.suffix] or best
    return matches


def _list_roots(matches: Mapping[PurePath, Sequence[Path]]) -> list[Path]:
    """Return the deepest directories that have a file for every path of `matches`."""
    roots_by_path = (
        {root for file in files for root in file.parents[_count_shared_parents(file, path) :]}
        for path, files in matches.items()
    )
    roots = reduce(set.intersection, roots_by_path)
    return sorted(roots - {root.parent for root in roots})


def _iter_nearby_files(directory: Path, suffixes: Collection[str]) -> Iterator[Path]:
    for parent, subdirectories, names in islice(directory.walk(), _MAX_SEARCHED_DIRECTORIES):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        yield from (parent / name for name in names if has_suffix(Path(name), suffixes))


def _strip_directory(path: Path, directory: Path) -> PurePath:
    """Return `path` relative to `directory`, or unchanged if it lies outside."""
    depth = len(directory.parts)
    return PurePath(*path.parts[depth:]) if path.parts[:depth] == directory.parts else path


def _has_name(path: Path, names: Collection[str]) -> bool:
    return normalize_nfc(path.name) in names or normalize_nfc(path.stem) in names


def _count_shared_parents(first: PurePath, second: PurePath) -> int:
    """Return the number of innermost directories whose names are equal in both paths."""
    parents = (tuple(map(normalize_nfc, path.parent.parts[::-1])) for path in (first, second))
    return len(get_common_prefix([*parents]))
