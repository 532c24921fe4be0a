"""Train, validation and test splits: those that names declare, and those made by holding out."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from pathlib import PurePath
from typing import NamedTuple
from unicodedata import normalize

from cpc.modality.items import Item
from cpc.utils.files import hash_json
from cpc.utils.text_files import strip_compression_suffix

type ItemPartition = tuple[list[Item], list[Item]]
"""The retained items and the held-out items."""

TRAIN, VALID, TEST = "train", "valid", "test"

SPLIT_COLUMNS = "split", "set", "subset", "partition", "split_name", "data_split", "usage"
"""Columns that give the split, in order of precedence. All but the first may hold other things."""

_SPLIT_BY_WORD = (
    dict.fromkeys(["train", "training"], TRAIN)
    | dict.fromkeys(["dev", "development", "val", "valid", "validation"], VALID)
    | dict.fromkeys(["test", "testing", "eval", "evaluation"], TEST)
)
_GENERIC_WORD = (
    "(?:clean|other|set|data|dataset|split|list|audio|wav|flac|clip|recording|image|img|photo"
    "|text|doc|file|sample|unlabell?ed|pretrain|extra)s?"
)
"""A word that names no class. With it, `test_audio` is a split, and `train_station` is not."""
_SPLIT_NAME = re.compile(
    rf"(?:{_GENERIC_WORD}[-_ ])?({'|'.join(_SPLIT_BY_WORD)})(?:[-_ ]?(?:{_GENERIC_WORD}|\d++))*",
    re.IGNORECASE,
)
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_BY_WORD)})(?![a-z])", re.IGNORECASE)
_AMBIGUOUS_NAME = re.compile(r"(train|training|dev|development|val|valid)[-_ ]?\d{0,3}", re.I)
"""A split's name that may equally be the name of a class or a speaker."""
_TABLE_SUFFIXES = ".csv", ".tsv", ".xlsx", ".parquet", ".jsonl", ".ndjson"


class PathInfo(NamedTuple):
    """What a file's path says about it."""

    split: str | None
    class_name: str
    """The innermost directory that is not a split, so `dog/train/1.wav` has the class `dog`."""


@lru_cache(maxsize=256)
def parse_split_name(text: str) -> str | None:
    """Return the split that a cell names. An unknown name is kept, and an empty one gives None."""
    match = _SPLIT_NAME.fullmatch(normalize("NFKC", text).strip(" ."))
    return _SPLIT_BY_WORD[match[1].casefold()] if match else text.strip() or None


def parse_split_cell(column: str, cell: str) -> str | None:
    """Return the split in a cell of one of `SPLIT_COLUMNS`. Only `split` keeps an unknown name."""
    split = parse_split_name(cell)
    return split if column.casefold() == "split" or split in (TRAIN, VALID, TEST) else None


def infer_split_from_words(text: str) -> str | None:
    """Return the split of the last split word in a list's name, such as `cuts_dev.jsonl`."""
    words = _SPLIT_WORD.findall(text)
    return _SPLIT_BY_WORD.get(words[-1].casefold()) if words else None


def parse_paths(paths: Sequence[PurePath]) -> list[PathInfo]:
    """Infer the split and the class of each file of a corpus from its relative path.

    A name is judged by the other names at its depth: `train` is a split beside `test`, and a class
    beside `car` and `ship`. Nothing under a test directory belongs to another split.
    """
    files = defaultdict(list)
    for index, path in enumerate(paths):
        files[path.parts[:-1]].append(index)
    infos = [PathInfo(None, "")] * len(paths)
    for directory, splits in _find_split_directories(files).items():
        classes = ["", *(name for depth, name in enumerate(directory) if depth not in splits)]
        split = TEST if TEST in splits.values() else [None, *splits.values()][-1]
        info = PathInfo(split, classes[-1])
        file_splits = _find_split_files([paths[index].name for index in files[directory]], split)
        for index in files[directory]:
            file_split = file_splits.get(paths[index].name)
            infos[index] = info._replace(split=file_split) if file_split else info
    return infos


def _find_split_directories(
    directories: Collection[tuple[str, ...]],
) -> dict[tuple[str, ...], dict[int, str]]:
    """For each directory, map the depth of each component that is a split to that split."""
    splits: dict[tuple[str, ...], dict[int, str]] = {directory: {} for directory in directories}
    prefix = get_common_prefix(directories)
    for depth in range(len(prefix), max(map(len, directories), default=0)):
        for is_nested in True, False:
            members = [d for d in directories if len(d) > depth and bool(splits[d]) == is_nested]
            by_name = _select_split_names({d[depth] for d in members}, is_nested=is_nested)
            for directory in members:
                if directory[depth] in by_name:
                    splits[directory][depth] = by_name[directory[depth]]
    if any(splits.values()):  # A directory above all of the splits is not one itself.
        return splits
    names = {depth: name for depth, name in enumerate(prefix) if _SPLIT_NAME.fullmatch(name)}
    prefix_splits = {depth: str(parse_split_name(name)) for depth, name in names.items()}
    return dict.fromkeys(directories, prefix_splits)


def get_common_prefix(paths: Collection[tuple[str, ...]]) -> list[str]:
    """Return the leading components that all of `paths` share."""
    levels = map(set, zip(*paths, strict=False))
    return [names.pop() for names in takewhile(lambda names: len(names) == 1, levels)]


def _select_split_names(names: Collection[str], *, is_nested: bool) -> dict[str, str]:
    """Return the split of each of the directory `names` at one depth that is a split."""
    splits = {name: str(parse_split_name(name)) for name in names if _SPLIT_NAME.fullmatch(name)}
    splits |= _match_split_templates(names)
    kinds = set(splits.values())
    if is_nested:
        return splits if len(kinds) > 1 and len(splits) == len(names) else {}
    class_count = sum(n not in splits and not re.fullmatch(_GENERIC_WORD, n.lower()) for n in names)
    if class_count:  # `train` and `Val` may both be among many classes.
        is_split_level = len(kinds) > 1 and class_count < (len(splits) if TEST in kinds else 2)
    else:  # `Val` and `Dev` alone are speakers.
        is_split_level = len(splits) == 1 or kinds != {VALID}
    if is_split_level:
        return splits
    return {name: split for name, split in splits.items() if not _AMBIGUOUS_NAME.fullmatch(name)}


def _match_split_templates(names: Collection[str]) -> dict[str, str]:
    """Find names that differ only in their split word, such as `seg_train` and `seg_test`.

    If every name has a split word, the rest of the names may differ too.
    """
    splits = {name: split for name in names if (split := infer_split_from_words(name))}
    templates: dict[str, dict[str, str]] = defaultdict(dict)
    for name, split in splits.items():
        template = re.sub(r"\d+", "", _SPLIT_WORD.sub("*", name)).casefold()
        templates["" if len(splits) == len(names) else template][name] = split
    matched: dict[str, str] = {}
    for group in templates.values():
        if {TRAIN} < set(group.values()):
            matched |= group
    return matched


def _find_split_files(names: Sequence[str], directory_split: str | None) -> dict[str, str]:
    """Return the split of each of the file `names` in one directory whose name gives it one."""
    if not _SPLIT_WORD.search("/".join(names)):
        return {}
    plain = {name: strip_compression_suffix(PurePath(name)) for name in names}
    splits = {}
    if directory_split is None:
        tables = [name for name, path in plain.items() if path.suffix.lower() in _TABLE_SUFFIXES]
        splits = _match_split_templates(names)
        if len(splits) < len(names):  # A photo of a train may lie beside a file named test.
            splits = {
                n: s for n, s in splits.items() if n in tables or len(splits) > len(names) / 2
            }
        if len(names) > 1:
            splits |= {name: TEST for name in tables if plain[name].stem.lower() == TEST}
    for name, path in plain.items():
        if path.stem.endswith(("_TRAIN", "_TEST")):
            splits[name] = path.stem.rpartition("_")[2].lower()
    return splits


def get_split_precedence(split: str | None) -> int:
    """Return a sort key for conflicts: test ranks highest, then other held-out splits, training."""
    return {None: 0, TRAIN: 1, TEST: 3}.get(split, 2)


def group_by_split(items: Sequence[Item]) -> dict[str | None, list[Item]]:
    """Group `items` by split. If none is marked for training, the unmarked ones are."""
    splits: dict[str | None, list[Item]] = {}
    for item in items:
        splits.setdefault(item.split, []).append(item)
    if TRAIN not in splits and None in splits:
        splits[TRAIN] = splits.pop(None)
    return splits


def split_by_unit(
    items: Sequence[Item],
    fraction: float,
    get_unit: Callable[[Item], Hashable],
    get_stratum: Callable[[Item], str] = lambda item: "",
) -> ItemPartition:
    """Hold out `fraction` of the units, such as groups or files, of each stratum that has several.

    The selection depends only on the item ids: not on their order, the seed or the files' location.
    """
    units: dict[Hashable, list[Item]] = defaultdict(list)
    for item in items:
        units[get_unit(item)].append(item)
    strata: dict[str | None, list[Hashable]] = defaultdict(list)
    for unit in sorted(units, key=lambda unit: hash_json(min(item.id for item in units[unit]))):
        names = set(map(get_stratum, units[unit]))
        strata[names.pop() if len(names) == 1 else None].append(unit)
    held_out: set[Hashable] = set()
    for stratum in strata.values():
        held_out.update(stratum[: min(len(stratum) - 1, max(1, round(fraction * len(stratum))))])
    retained = [item for item in items if get_unit(item) not in held_out]
    return retained, [item for item in items if get_unit(item) in held_out]


def split_by_time(
    items: Sequence[Item], fraction: float, margin: float, get_end: Callable[[Item], float]
) -> ItemPartition:
    """Hold out the last `fraction` of each recording, after a gap of up to `margin` seconds.

    `get_end` returns an item's end in seconds. If it gives the items of a recording no duration,
    they stay whole and count equally.
    """
    recordings: dict[Hashable, list[Item]] = defaultdict(list)
    for item in sorted(items, key=lambda item: item.start):
        recordings[item.recording_key].append(item)
    retained, held_out = [], []
    for segments in recordings.values():
        remaining = duration = fraction * sum(get_end(item) - item.start for item in segments)
        boundary = segments[-max(1, round(fraction * len(segments)))].start
        for item in reversed(segments):
            if remaining > 0:
                boundary = max(item.start, get_end(item) - remaining)
                remaining -= get_end(item) - item.start
        limit = boundary - min(margin, duration or fraction * (boundary - segments[0].start))
        for item in segments:
            if item.start >= boundary or get_end(item) > boundary:
                held_out.append(replace(item, start=max(item.start, boundary)))
            if item.start < limit:
                retained.append(replace(item, end=min(item.end_or_inf, limit)))
    return retained, held_out
