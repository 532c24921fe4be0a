"""ELAN (`.eaf`) files: the parser, and readers of their tiers as segments and as labels."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from unicodedata import normalize
from urllib.parse import unquote
from xml.etree.ElementTree import Element, ParseError, parse

from cpc import kit
from cpc.kit import CorpusReader, CPCError, Intervals, Item, LabelReader, LabelSet, logger

from ..audio.decoding import AUDIO_SUFFIXES
from .utterances import build_utterance

type Annotation = tuple[float, float, str]


@dataclass(frozen=True)
class Tier:
    """A tier, with its annotations sorted by time, in seconds from the start of the recording."""

    name: str
    speaker: str
    is_top_level: bool
    annotations: list[Annotation]


class ElanCorpusReader(CorpusReader):
    """Reads each annotation as an item with the columns `speaker`, `text` and `tier`."""

    modality = "speech"
    annotates = True

    def accepts(self, path: Path) -> bool:
        return path.suffix.lower() == ".eaf"

    def read(self, path: Path, tier: str | None) -> Iterator[Item]:
        media, tiers = read_eaf(path)
        tiers = _select_tiers(tiers, tier, path, "by adding #TIER to the data's path")
        segments = sorted((*entry, t.speaker, t.name) for t in tiers for entry in t.annotations)
        if not segments:
            logger.warning("%s has no annotations.", path)
        for start, end, text, speaker, tier_name in segments:
            item_id = f"{path.stem}_{round(start * 1000)}ms"
            columns = {"speaker": speaker, "text": text, "tier": tier_name}
            try:
                yield build_utterance(item_id, media, start, end, columns)
            except ValueError as error:
                raise CPCError(f"{path}: {error}") from error


class ElanLabelReader(LabelReader):
    """Reads one ELAN file or a directory of them. Each labels the recording that it links to."""

    def accepts(self, source: Path) -> bool:
        return any(_iter_eaf_files(source))

    def read(self, source: Path, tier: str | None) -> LabelSet:
        files: dict[str, list[Path]] = {}
        for path in _iter_eaf_files(source):
            media = read_eaf(path)[0]
            name = media if media.exists() else path.absolute()
            files.setdefault(str(name.with_suffix("")), []).append(path)
        return {name: partial(_read_intervals, paths, tier) for name, paths in files.items()}


def _read_intervals(paths: list[Path], name: str | None) -> Intervals:
    tiers = [t for p in paths for t in _select_tiers(read_eaf(p)[1], name, p, "with `tier`")]
    location = f"{paths[0]}, {' and '.join(tier.name for tier in tiers)}"
    return Intervals.of((entry for tier in tiers for entry in tier.annotations), location)


def _iter_eaf_files(source: Path) -> Iterator[Path]:
    files = kit.iter_data_files(source) if source.is_dir() else [source]
    return (path for path in files if path.suffix.lower() == ".eaf")


def _select_tiers(tiers: list[Tier], names: str | None, path: Path, hint: str) -> list[Tier]:
    """Return the tiers in the comma-separated `names`, where `tx` matches `tx@Ann` and `tx@Ben`.

    Without `names`, return the top-level tiers if each belongs to a different speaker.
    """
    nonempty = [tier for tier in tiers if tier.annotations]
    if names:
        keys = {name.strip().casefold() for name in (names, *names.split(","))}
        selected = [t for t in tiers if keys & {(n := t.name.casefold()), n.partition("@")[0]}]
    else:
        selected = [tier for tier in nonempty if tier.is_top_level]
        speakers = {tier.speaker for tier in selected} - {""}
        # A tier named `ref` holds utterance ids, and the text is on a child tier.
        has_ids = any(tier.name.partition("@")[0].casefold() == "ref" for tier in selected)
        if has_ids or 1 < len(selected) != len(speakers):
            selected = []
    if nonempty and not selected:
        raise CPCError(f"choose a tier {hint}: {path} has {[tier.name for tier in nonempty]}")
    return selected


def read_eaf(path: Path) -> tuple[Path, list[Tier]]:
    """Parse an ELAN file, and return its recording's path, which may not exist, and its tiers."""
    try:
        root = parse(path).getroot()
        media, origin = _resolve_media(root, path)
        times = {slot: (time + origin) / 1000 for slot, time in _read_time_slots(root).items()}
        nodes = {node.attrib["ANNOTATION_ID"]: node for node in root.iterfind("TIER/ANNOTATION/*")}
        tiers = [_parse_tier(tier, nodes, times) for tier in root.iterfind("TIER")]
    except (ParseError, LookupError, ValueError, RecursionError) as error:
        raise CPCError(f"{path} is truncated, or is not an ELAN file ({error})") from error
    return media, tiers


def _resolve_media(root: Element, path: Path) -> tuple[Path, int]:
    """Return the linked media file, and the offset in ms at which ELAN's timeline starts in it.

    Links often point to another computer, so the directory of `path` is searched too.
    """
    links = root.findall("HEADER/MEDIA_DESCRIPTOR")
    links.sort(key=lambda link: not link.get("MIME_TYPE", "").startswith("audio"))
    candidates = []
    for link in links:
        urls = filter(None, (link.get(name) for name in ("RELATIVE_MEDIA_URL", "MEDIA_URL")))
        names = [url.removeprefix("file:").removeprefix("//").replace("\\", "/") for url in urls]
        names += [PurePosixPath(name).name for name in names]
        names = [form for name in names for form in (name, unquote(name))]
        # macOS may decompose accented letters, in the link or in the file name.
        names += [normalize(form, name) for name in names for form in ("NFC", "NFD")]
        candidates += [(path.parent / name, int(link.get("TIME_ORIGIN", 0))) for name in names]
    origin = candidates[0][1] if candidates else 0
    suffixes = *AUDIO_SUFFIXES, ".WAV"
    candidates += [(path.with_suffix(suffix), origin) for suffix in suffixes]
    media, origin = next((pair for pair in candidates if os.path.isfile(pair[0])), candidates[0])
    return Path(os.path.abspath(media)), origin


def _read_time_slots(root: Element) -> dict[str, float]:
    """Return each time slot's time in ms. Unaligned slots are interpolated linearly."""
    slots = root.iterfind("TIME_ORDER/TIME_SLOT[@TIME_VALUE]")
    times = {slot.attrib["TIME_SLOT_ID"]: float(slot.attrib["TIME_VALUE"]) for slot in slots}
    for tier in root.iterfind("TIER"):
        nodes = tier.iterfind("ANNOTATION/ALIGNABLE_ANNOTATION")
        next_slot = {node.attrib["TIME_SLOT_REF1"]: node.attrib["TIME_SLOT_REF2"] for node in nodes}
        for first in [slot for slot in next_slot if slot in times]:
            chain = [first, next_slot.pop(first)]
            while chain[-1] not in times and chain[-1] in next_slot:
                chain.append(next_slot.pop(chain[-1]))
            if chain[-1] in times:
                step = (times[chain[-1]] - times[first]) / (len(chain) - 1)
                times |= {slot: times[first] + n * step for n, slot in enumerate(chain[:-1])}
    return times


def _parse_tier(tier: Element, nodes: dict[str, Element], times: dict[str, float]) -> Tier:
    """Parse a tier. Annotations that refer to one parent take its time range and are joined."""

    def find_aligned(node: Element) -> Element:
        parent = node.get("ANNOTATION_REF")
        return find_aligned(nodes[parent]) if parent else node

    texts: dict[tuple[float, float], list[str]] = defaultdict(list)
    for node in tier.iterfind("ANNOTATION/*"):
        start, end = (times.get(find_aligned(node).attrib[f"TIME_SLOT_REF{n}"]) for n in (1, 2))
        if start is not None and end is not None and start < end:
            texts[start, end] += node.findtext("ANNOTATION_VALUE", "").split()
    name = tier.attrib["TIER_ID"]
    speaker = tier.get("PARTICIPANT", "").strip() or name.partition("@")[2]
    annotations = sorted((start, end, " ".join(words)) for (start, end), words in texts.items())
    return Tier(name, speaker, "PARENT_REF" not in tier.attrib, annotations)
