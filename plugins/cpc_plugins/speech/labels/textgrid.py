"""The label reader for Praat TextGrids, in the long and the short text format."""

import re
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from cpc.kit import CPCError, Intervals, LabelReader, LabelSet, iter_data_files, read_text

type Tier = list[tuple[float, float, str]]
_PHONE_TIERS = ("phones", "phone", "phonemes", "phoneme")
_TOKEN = re.compile(
    r'("(?:[^"]++|""|"(?=\S))*+")|!.*|\[.*?\]|(?<![\w.])([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)'
)
"""Both formats are the same sequence of strings and numbers. Praat ignores everything else."""


class TextGridReader(LabelReader):
    """Reads one TextGrid, or a directory of TextGrids that are named like their recordings."""

    def accepts(self, source: Path) -> bool:
        return any(_iter_textgrid_files(source))

    def read(self, source: Path, tier: str | None) -> LabelSet:
        return {
            str(path.absolute().with_suffix("")): partial(_read_intervals, path, tier)
            for path in _iter_textgrid_files(source)
        }


def read_tiers(path: Path) -> list[tuple[str, Tier]]:
    """Return the name and intervals of each interval tier, including unlabeled intervals.

    praatio is not used, because it drops the sign of a negative time and rejects an exponent.
    """
    tokens = deque(filter(None, map("".join, _TOKEN.findall(read_text(path)))))

    def pop_string() -> str:
        if not (token := tokens.popleft()).startswith('"'):
            raise ValueError(token)
        return token[1:-1].replace('""', '"')

    def pop_numbers(count: int) -> list[float]:
        return [float(tokens.popleft()) for _ in range(count)]

    tiers = []
    try:
        _, _, (_, _, tier_count) = pop_string(), pop_string(), pop_numbers(3)
        while tokens or tier_count > 0:
            tier_count -= 1
            is_interval_tier = pop_string() == "IntervalTier"
            name = pop_string()
            _, _, entry_count = pop_numbers(3)
            entries: Tier = []
            # Some programs declare fewer entries than they write.
            while len(entries) < entry_count or (tokens and not tokens[0].startswith('"')):
                times = pop_numbers(2 if is_interval_tier else 1)
                entries.append((times[0], times[-1], pop_string()))
            tiers += [(name, entries)] if is_interval_tier else []
    except (ValueError, IndexError) as error:
        raise CPCError(f"{path} is truncated, or is not a TextGrid in text format") from error
    return tiers


def _iter_textgrid_files(source: Path) -> Iterator[Path]:
    files = iter_data_files(source) if source.is_dir() else [source]
    return (path for path in files if path.suffix.lower() == ".textgrid")


def _read_intervals(path: Path, tier: str | None) -> Intervals:
    tiers = read_tiers(path)
    tier_names = (tier.casefold(),) if tier else _PHONE_TIERS
    matches = [entries for name, entries in tiers if name.strip().casefold() in tier_names]
    if tier is None and len(tiers) == 1:
        matches = [tiers[0][1]]
    if len(matches) != 1:
        names = ", ".join(repr(name) for name, _ in tiers) or "none"
        raise CPCError(f"`tier` must select one interval tier: {path} has {names}")
    return Intervals.of(matches[0], str(path))
