"""Text summaries of a corpus, for `cpc inspect` and for the training log."""

from collections.abc import Iterator, Sequence

import numpy as np

from cpc.data.cache.sources import Clip
from cpc.data.corpus.discovery import Corpus
from cpc.data.corpus.splits import group_by_split
from cpc.modality.base import Modality
from cpc.modality.items import SkippedItem
from cpc.utils.strings import format_count


def format_corpus_size(clips: Sequence[Clip], modality: Modality) -> str:
    """Return the item count and the total length of `clips`, such as `"3 items (1.2 min)"`."""
    item_count = format_count(len({clip.item.id for clip in clips}), "item")
    return f"{item_count} ({modality.format_sample_count(sum(clip.length for clip in clips))})"


def summarize_corpus(
    corpus: Corpus, clips: Sequence[Clip], skipped: Sequence[SkippedItem], modality: Modality
) -> Iterator[str]:
    """Yield the lines that describe the usable `clips` and the `skipped` items of `corpus`."""
    format_length = modality.format_sample_count
    yield f"Usable: {format_corpus_size(clips, modality)}"
    if clips and modality.axes == 1:
        lengths = np.percentile([clip.length for clip in clips], [0, 50, 100])
        yield "Lengths: shortest {}, median {}, longest {}".format(*map(format_length, lengths))
    if silence := sum(stop - start for clip in clips for start, stop in clip.source.pauses):
        yield f"Long silences, which are not trained on: {format_length(silence)}"
    if any(item.split for item in corpus.items):
        clip_by_id = {clip.item.id: clip for clip in clips}
        for split, items in group_by_split(corpus.items).items():
            split_clips = [clip_by_id[item.id] for item in items if item.id in clip_by_id]
            yield f"Split {split or 'not given'}: {format_corpus_size(split_clips, modality)}"
    else:
        yield "Splits: none given"
    yield f"Groups: {len({clip.item.group for clip in clips} - {None}) or 'none known'}"
    if columns := dict.fromkeys(name for item in corpus.items for name in item.columns):
        yield f"Columns: {', '.join(columns)}"
    if counts := corpus.ignored_suffix_counts.most_common():
        yield "Side files passed over: " + ", ".join(f"{n:,} {suffix}" for suffix, n in counts)
    yield f"Would be skipped: {format_count(len(skipped), 'item')}"
    yield from (f"  {record}" for record in skipped if not record.item.is_reported_missing)
