"""ABX tokens, the triphone segments that are compared: from an `.item` file or from alignments."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from cpc import kit
from cpc.kit import CPCError, Intervals, Item, Modality, SkippedItem, read_text, skip_item

type SkippedItems = dict[str, SkippedItem]

_ITEM_FILE_COLUMNS = "file onset offset phone previous next speaker"
_NON_SPEECH_LABELS = {"sil", "sp", "spn", "nsn", "pau", "pause", "epi", "h#", "<sil>", "<p:>"}
_STRESS_MARKER = re.compile(r"(?<=^[AEIOU][A-Z])[012]$")
"""The digit after an ARPAbet vowel."""
_TOLERANCE = 1e-3
"""Times that differ by less than this many seconds are equal."""


class Token(NamedTuple):
    """One occurrence of `phone` between the phones `context`. Times are seconds in the file."""

    item_id: str
    onset: float
    offset: float
    phone: str
    context: tuple[str, str]
    speaker: str


def find_tokens(
    items: list[Item], subset: list[Item], modality: Modality, source: str | Path, tier: str | None
) -> tuple[list[Token], SkippedItems]:
    """Read the tokens that lie in `items`.

    Args:
        items: All items, against which the names in `source` are matched.
        subset: The items to score. Only these need labels and speakers.
        modality: The modality of the items.
        source: An `.item` file, or any source of interval labels.
        tier: The tier or column of the interval labels.

    Returns:
        The tokens, and by name the recordings that are missing from `items` or from `source`.
    """
    if Path(source).suffix.lower() == ".item":
        return _match_item_file(items, Path(source))
    labels = kit.label_items(items, modality, source, tier)
    tokens: list[Token] = []
    skipped = {}
    for item in subset:
        intervals = labels.get(item.id)
        if isinstance(intervals, str):
            raise CPCError(f"`items` must be an .item file or interval labels, but is {source}")
        if intervals is None:
            skipped[item.id] = skip_item(item, "no labels")
        elif not item.group:
            raise CPCError(f"{item.id} has no speaker: pass a manifest with a speaker column")
        else:
            triphones = _iter_triphones(item.id, item.group, intervals)
            tokens += [token for token in triphones if _contains_token(item, token)]
    return tokens, skipped


def _contains_token(item: Item, token: Token) -> bool:
    return item.start - _TOLERANCE <= token.onset and token.offset <= item.end_or_inf + _TOLERANCE


def _iter_triphones(item_id: str, speaker: str, intervals: Intervals) -> Iterator[Token]:
    """Yield a token for every three consecutive phones that include no silence and no gap."""
    starts, ends = intervals.starts.tolist(), intervals.ends.tolist()
    phones = [_STRESS_MARKER.sub("", label) for label in intervals.labels.tolist()]
    length = 0
    for n, phone in enumerate(phones):
        is_adjacent = n and starts[n] - ends[n - 1] < _TOLERANCE
        length = 0 if phone.casefold() in _NON_SPEECH_LABELS else length + 1 if is_adjacent else 1
        if length >= 3:
            before, middle, after = phones[n - 2 : n + 1]
            yield Token(item_id, starts[n - 2], ends[n], middle, (before, after), speaker)


def _match_item_file(items: Sequence[Item], path: Path) -> tuple[list[Token], SkippedItems]:
    lookup = kit.ItemLookup(items)
    tokens = []
    by_name = defaultdict(list)
    for token in _parse_item_file(path):
        by_name[token.item_id].append(token)
        if item := next((i for i in lookup[token.item_id] if _contains_token(i, token)), None):
            tokens.append(token._replace(item_id=item.id))
    for item in items:
        if _has_segment_relative_times(item, by_name.get(item.id, [])):
            raise CPCError(
                f"the times of {item.id} in {path} seem to be relative to the segment: they must "
                f"count from the start of {item.path.name}, {item.start:g} s earlier"
            )
    missing = [name for name in by_name if not lookup[name]]
    if missing and not tokens:
        raise CPCError(f"none of the recordings in {path} is in the data, such as {missing[0]}")
    reason = f"{path.name} lists it, but it is not in the data"
    return tokens, {name: skip_item(Item(name, Path(name)), reason) for name in missing}


def _has_segment_relative_times(item: Item, tokens: Sequence[Token]) -> bool:
    """Return whether tokens that name a segment begin before it and fit into its duration."""
    if not tokens or PurePath(item.id).name == item.path.stem:
        return False
    first, last = min(token.onset for token in tokens), max(token.offset for token in tokens)
    return kit.is_relative_to_segment(item, first + _TOLERANCE, last)


def _parse_item_file(path: Path) -> Iterator[Token]:
    for lineno, line in enumerate(read_text(path).splitlines(), 1):
        fields = line.split()
        if not fields or line.casefold().split()[1:3] == ["onset", "offset"]:
            continue
        try:
            file, onset, offset, phone, before, after, speaker = fields
            token = Token(file, float(onset), float(offset), phone, (before, after), speaker)
        except ValueError:
            raise CPCError(f"{path}, line {lineno}: expected {_ITEM_FILE_COLUMNS!r}") from None
        if not 0 <= token.onset <= token.offset < math.inf:
            raise CPCError(f"{path}, line {lineno}: {onset} to {offset} is not a valid time range")
        yield token
