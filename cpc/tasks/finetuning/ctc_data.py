"""The data of CTC training: transcripts, their symbols, and batches of whole utterances."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryFile
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cpc.data.cache.directory import get_cache_root
from cpc.data.cache.sources import Clip
from cpc.data.corpus.labels import match_by_path_suffix
from cpc.data.loaders import WindowLoader
from cpc.errors import CPCError, make_no_usable_input_error
from cpc.inference.engine import ItemFailure
from cpc.modality.items import Item, SkippedItem, skip_item
from cpc.model.model import Model
from cpc.utils.logging import show_progress
from cpc.utils.strings import format_count, normalize_nfc
from cpc.utils.text_files import read_key_value_file
lazy from cpc.tasks.finetuning.loop import Finetuner, cache_readable_items

type SymbolUnit = Literal["characters", "tokens"]
type BatchEncoder = Callable[[list[Utterance]], Tensor]
"""Returns the padded features of a batch, in its order, with shape `(batch, frames, width)`."""

MAX_UTTERANCE_FRAMES = 6000
"""Maximum length of a training item. The memory of the CTC loss is quadratic in the length."""
BATCH_FRAMES = 3000
"""Maximum frames per batch, including padding. A longer utterance forms a batch by itself."""
_STRIDES = 4, 2
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
_MAX_SENTENCE_CLASSES, _MIN_SENTENCE_WORDS = 100, 4


def split_symbols(text: str, unit: SymbolUnit) -> list[str]:
    """Split `text` into tokens, or into characters with their combining marks.

    The text is normalized to NFC and stripped of invisible formatting characters, so texts that
    look the same give the same symbols. Letter case and punctuation are preserved.
    """
    visible = "".join(c for c in text if unicodedata.category(c) != "Cf" or c in _JOINERS)
    tokens = normalize_nfc(visible).split()
    if unit == "tokens":
        return tokens
    symbols: list[str] = []
    for character in " ".join(tokens):
        is_combining = unicodedata.category(character).startswith("M") or character in _JOINERS
        if is_combining and symbols and symbols[-1] != " ":
            symbols[-1] += character
        else:
            symbols.append(character)
    return symbols


def join_symbols(symbols: Iterable[str], unit: SymbolUnit) -> str:
    """Invert `split_symbols`, with single spaces between words."""
    return " ".join(symbols if unit == "tokens" else "".join(symbols).split())


def read_transcripts(items: Sequence[Item], source: str | Path) -> dict[str, str]:
    """Return transcripts by item id, from a column or from a Kaldi text file.

    Each line of the file holds an item's id or file name, and then its transcript.

    Raises:
        CPCError: If `source` is neither a column nor a file, or the file names none of `items`.
    """
    column = str(source).casefold()
    texts = {i.id: text for i in items for k, text in i.columns.items() if k.casefold() == column}
    if texts:
        return texts
    if not Path(source).is_file():
        names = ", ".join({name: None for item in items for name in item.columns}) or "none"
        raise CPCError(f"`labels={str(source)!r}` must be a file or a column (columns: {names})")
    lines = read_key_value_file(Path(source))
    # A line that names a file is not the transcript of a segment of that file.
    unmatched = [item for item in items if item.id not in lines]
    files = [i for i in unmatched if (i.start, i.end, i.recording_index) == (0, None, None)]
    keys = match_by_path_suffix({i.path for i in files}, lines, {i.path.parent.name for i in items})
    texts = {item.id: lines[item.id] for item in items if item.id in lines}
    texts |= {item.id: lines[keys[item.path]] for item in files if item.path in keys}
    if not texts:
        raise CPCError(f"no line of {source} starts with an item's id, such as {items[0].id}")
    return texts


def check_not_transcripts(labels: Mapping[str, object], source: str | Path) -> None:
    """Raise `CPCError` if most items have a unique label, or the labels are many sentences."""
    class_sizes = Counter(label for label in labels.values() if isinstance(label, str))
    if 2 * [*class_sizes.values()].count(1) > len(labels) or (
        len(class_sizes) > _MAX_SENTENCE_CLASSES
        and median(len(label.split()) for label in class_sizes) >= _MIN_SENTENCE_WORDS
    ):
        raise CPCError(
            f"{source} has {len(class_sizes):,} different values for {len(labels):,} items, too "
            "many for classes. If they are transcripts, pass `ctc='characters'` or `ctc='tokens'`. "
            "Otherwise, pass `task`"
        )


@dataclass(frozen=True, eq=False)
class Utterance:
    """A decoded training item with its transcript."""

    clip: Clip
    frame_count: int
    symbols: list[str]

    @property
    def min_output_count(self) -> int:
        """The length of the shortest CTC alignment, which has a blank between repeated symbols."""
        return len(self.symbols) + sum(a == b for a, b in pairwise(self.symbols))


def select_utterances(
    model: Model, transcripts: Mapping[Item, list[str]], skipped: dict[str, SkippedItem]
) -> tuple[list[Utterance], int]:
    """Return the utterances that CTC can align, and the stride of the head in frames.

    Items that are unreadable, too long, or too short for their transcript are added to `skipped`.
    """
    geometry, period = model.network.tower.geometry, model.build_engine().period
    utterances = []
    for clip in cache_readable_items(model, list(transcripts), skipped):
        utterance = Utterance(clip, geometry.count_frames(clip.length), transcripts[clip.item])
        item, duration = clip.item, f"{utterance.frame_count * period:g} s"
        if utterance.frame_count > MAX_UTTERANCE_FRAMES:
            limit = f"{MAX_UTTERANCE_FRAMES * period:g} s"
            reason = f"{duration} is too long for CTC: cut it into items of up to {limit}"
            skipped[item.id] = skip_item(item, reason)
        elif utterance.min_output_count > utterance.frame_count:
            text = f"its transcript of {format_count(len(utterance.symbols), 'symbol')}"
            skipped[item.id] = skip_item(item, f"{text} is too long for {duration}")
        else:
            utterances.append(utterance)
    if not utterances:
        raise make_no_usable_input_error("transcribed training items")
    # A larger stride trains faster, but every utterance must keep one output per symbol, and the
    # median utterance two.
    frames_per_symbol = [u.frame_count / u.min_output_count for u in utterances]
    max_stride = min(*frames_per_symbol, median(frames_per_symbol) / 2)
    return utterances, next((stride for stride in _STRIDES if stride <= max_stride), 1)


def iter_batches(utterances: Sequence[Utterance], seed: int) -> Iterator[list[Utterance]]:
    """Yield shuffled batches without end, bucketed by length to reduce padding."""
    rng = np.random.default_rng(seed)
    lengths = np.array([utterance.frame_count for utterance in utterances])
    while True:
        batches, max_length = list[list[Utterance]](), 0
        for index in np.argsort(lengths * rng.uniform(0.9, 1.1, len(lengths))).tolist():
            max_length = max(max_length, lengths[index])
            if not batches or max_length * (len(batches[-1]) + 1) > BATCH_FRAMES:
                batches.append([])
                max_length = lengths[index]
            batches[-1].append(utterances[index])
        yield from (batches[index] for index in rng.permutation(len(batches)))


@contextmanager
def cache_features(model: Model, layer: str, utterances: list[Utterance]) -> Iterator[BatchEncoder]:
    """Encode `utterances` once, and yield an encoder that reads their features back.

    The features are kept in a temporary file, because those of a corpus may not fit in memory.
    """
    feature_dim = model.network.tower.get_feature_dim(layer)
    row_bytes = feature_dim * torch.float32.itemsize
    offsets = accumulate((utterance.frame_count for utterance in utterances), initial=0)
    first_rows = dict(zip(utterances, offsets, strict=False))
    items = [utterance.clip.item for utterance in utterances]
    get_cache_root().mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=get_cache_root()) as file:
        with show_progress("Encoding", len(items)) as update:
            for event in model.build_engine(layer).encode_items(items):
                if isinstance(event, ItemFailure):
                    raise CPCError(f"{items[event.index]}: {event.error}")
                file.seek((first_rows[utterances[event.index]] + event.start_frame) * row_bytes)
                file.write(event.values.tobytes())
                update(event.index)

        def read_rows(utterance: Utterance) -> Tensor:
            file.seek(first_rows[utterance] * row_bytes)
            buffer = bytearray(file.read(utterance.frame_count * row_bytes))
            return torch.frombuffer(buffer, dtype=torch.float32).view(-1, feature_dim)

        yield lambda batch: pad_sequence([*map(read_rows, batch)], batch_first=True).to(
            model.device
        )


def encode_online(finetuner: Finetuner, batch: list[Utterance]) -> Tensor:
    """Run the tower on `batch` with gradients, and return `(batch, frames, width)` features."""
    config, geometry = finetuner.model.config, finetuner.model.network.tower.geometry
    # Augmentations of raw samples may change the speed, which would cut off the last symbols.
    augmentations = [augment for augment in config.augment.values() if augment.frontend]
    clips = [utterance.clip for utterance in batch]
    loader = WindowLoader(
        clips, config.input, geometry, window=MAX_UTTERANCE_FRAMES, batch_size=1, per_group=1
    )
    index_by_item = {clip.item: index for index, clip in enumerate(loader.clips)}
    indices = np.array([index_by_item[clip.item] for clip in clips])
    samples = loader.read_windows(indices, np.zeros_like(indices)).samples
    return finetuner.compute_features(samples, augmentations)
