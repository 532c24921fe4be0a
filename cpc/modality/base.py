"""`Modality`, the interface between the engine and one kind of data, and validated reading."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.axes import Axes
lazy from torch import Tensor

from cpc.errors import CPCError, ReadError
from cpc.modality.defaults import Shape, build_two_view_defaults
from cpc.modality.items import Item
from cpc.modality.recording import Intervals
from cpc.utils.files import hash_json, hash_module_source
from cpc.utils.settings import Component
from cpc.utils.strings import format_duration
from cpc.utils.text_files import has_suffix
lazy from cpc.modality.pretrained import PretrainedSource
lazy from cpc.modality.resampling import Resampler, ResamplingStreamReader
lazy from cpc.nn.base import Local

type SampleBlock = NDArray[np.float32]
"""Consecutive samples of one recording at the model's rate, with shape `(time, channels)`.

The samples of a grid are its rows, so its block has shape `(rows, columns, channels)`.
"""


@dataclass(frozen=True)
class Demo:
    """A synthetic corpus for `cpc demo` and `cpc plugins check`.

    Attributes:
        description: A noun phrase that describes the corpus.
        data: The `data` argument for training and probing.
        labels: The `labels` argument for probing.
    """

    description: str
    data: Path
    labels: str | Path


class StreamReader(Protocol):
    """The counterpart of `Modality.read` for a recording that arrives in chunks."""

    origin: Any
    """The timestamp of the first sample, or None."""

    def push(self, chunk: Any) -> SampleBlock:
        """Return the samples that become final with `chunk`, which is never empty.

        If `chunk` is invalid, this must raise before it changes any state.
        """

    def flush(self) -> SampleBlock:
        """Return the remaining samples at the end of the recording."""


class Modality(Component, ABC):
    """Reads one kind of data. Its fields are the `input.*` settings, which are saved with a model.

    A subclass must define `suffixes`, `rate`, `width` and `read`. Most plugins derive from
    `Signal`, `Grid` or `Tokens` instead, which need only `suffixes` and `load`.
    """

    column: str = "path"
    """The default manifest column of the file paths. `path_column` overrides it."""

    provides = "modality"
    source_hash: ClassVar[str | None] = ""
    """A hash of the source code of this class and its bases, or None if any has no source file."""
    suffixes: ClassVar[frozenset[str]] = frozenset()
    """The case-insensitive suffixes, such as `.npy` or `.fa.gz`, that `accepts_file` accepts."""
    pooling: ClassVar[str] = "mean"
    """The pooling that `pool="default"` selects."""
    pooled: ClassVar[bool] = False
    """Whether features are pooled to one vector per item by default."""
    class_directories: ClassVar[bool] = False
    """Whether the files of a directory get their class directory's name as the column `label`."""
    requires_files: ClassVar[bool] = True
    """Whether the paths in a manifest must exist. If not, they only identify the items."""
    layer: ClassVar[str] = "context"
    """The default layer for features."""
    time_unit: ClassVar[str] = "seconds"
    """The name of the time unit in plots and messages."""
    typical_length: ClassVar[int] = 100_000
    """The item length, in samples, for showing a data-dependent preset without data."""
    blank: ClassVar[float] = 0.0
    """The padding value outside a recording. If it is NaN, NaN also marks missing samples."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Normalize `suffixes`, and hash the source now, since it may be edited while in use."""
        super().__init_subclass__(**options)
        if suffixes := vars(cls).get("suffixes"):
            names = [suffixes] if isinstance(suffixes, str) else suffixes
            cls.suffixes = frozenset("." + name.lower().lstrip("*.") for name in names)
        hashes = [base.source_hash for base in cls.__bases__ if issubclass(base, Modality)]
        hashes.append(hash_module_source(sys.modules.get(cls.__module__)))
        cls.source_hash = None if None in hashes else hash_json(hashes)

    @classmethod
    def accepts_file(cls, path: Path) -> bool:
        """Return whether a file is data. By default, whether it has one of `suffixes`.

        An override may test the name, the directory or the contents. It is called for every file
        of a corpus, so it should read little.
        """
        return has_suffix(path, cls.suffixes)

    @classmethod
    def defaults(cls, shape: Shape) -> dict[str, Any]:
        """Return the default settings, by section, for training data of this shape.

        The preset and then the user's settings override them.
        """
        names = {"frontend": "none", "encoder": "conv", "context": "gru", "objective": "cpc"}
        return {section: {"name": name} for section, name in names.items()}

    @classmethod
    def view_defaults(cls, shape: Shape) -> dict[str, Any]:
        """Return the overrides, such as `augment`, that two-view presets apply to the default."""
        return build_two_view_defaults(shape)

    @classmethod
    def for_cells(cls, column: str) -> dict[str, Any] | None:
        """Return the `input` settings that read a column's cells as `Text`, or None if none do."""
        return None

    @classmethod
    def pretrained(cls, model: PretrainedSource) -> dict[str, Any]:
        """Return the settings, by section, of a tower that starts from a pretrained model.

        Raises:
            CPCError: The modality does not support this model.
        """
        raise CPCError(f"{model.source} is not a run, and this modality has no pretrained towers")

    @property
    @abstractmethod
    def rate(self) -> float:
        """The model's sample rate, in samples per second."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of channels."""

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of a block without its first axis."""
        return (self.width,)

    @property
    def cache_dtype(self) -> type[np.number]:
        """The dtype of cached samples. An unsigned integer type stores values from 0 to 1."""
        return np.float32

    @property
    def accepts_text(self) -> bool:
        """Whether the input may be `Text`. By default, whether `for_cells` returns settings."""
        return self.for_cells(self.column) is not None

    @property
    def exportable(self) -> bool:
        """Whether an exported model is usable without this class. A tokenizer prevents that."""
        return not self.accepts_text

    @abstractmethod
    def read(self, item: Item) -> Iterator[SampleBlock]:
        """Yield the samples from `item.start` to `item.end`. Several threads may call this at once.

        Yields:
            Float32 blocks of shape `(time, *sample_shape)`, at the model's rate.

        Raises:
            ReadError: The item cannot be read. The caller names and skips it.
        """

    def feed(self, rate: float | None) -> StreamReader:
        """Return the reader for `model.stream`. For any chunking, it must match `read`.

        Args:
            rate: The sample rate of the chunks, or None for the model's.
        """
        raise CPCError(f"the modality {self.name} cannot be streamed: it does not implement feed")

    def resampled(self, samples: Iterable[SampleBlock], rate: float) -> Iterator[SampleBlock]:
        """Resample blocks from `rate` to the model's rate. Call this in `read`."""
        return Resampler(rate, self.rate, self.width).resample_blocks(samples)

    def resampled_feed(self, convert: Callable[[Any], SampleBlock], rate: float) -> StreamReader:
        """Return a stream reader that resamples as `resampled` does. Call this in `feed`.

        Args:
            convert: Maps a chunk to a block of shape `(time, width)` at `rate`.
            rate: The sample rate of the chunks.
        """
        return ResamplingStreamReader(convert, Resampler(rate, self.rate, self.width))

    def scaled(self, values: Tensor) -> Tensor:
        """Apply the normalization of `read` in torch, for `model.module` and ONNX export.

        Args:
            values: Raw samples at the model's rate, with shape `(batch, time, *sample_shape)`.
        """
        return values

    def holds_data(self, path: Path) -> bool:
        """Return whether a table is itself data, even if it has a path column like a manifest."""
        return False

    def expand(self, item: Item) -> Sequence[Item]:
        """Return the items that one file or manifest row contains. They may have more `columns`.

        Raises:
            ReadError: The file cannot be listed.
        """
        return [item]

    def fitted(self, items: Sequence[Item]) -> Self:
        """Return a copy with the data-dependent settings measured on the training `items`."""
        return self

    def refit_statistics(self, items: Sequence[Item], unfitted: Self) -> Self:
        """Fit a fitted modality again, after the ends of the training items have been held out.

        Args:
            items: The remaining training segments.
            unfitted: The settings before the first fit, which hold only what the user configured.
        """
        return self.fitted(items)

    def get_statistic(self, name: Literal["mean", "scale", "roughness"]) -> tuple[float, ...]:
        """Return a fitted per-channel statistic for a front end, or `()` if there is none."""
        return tuple(dict(self).get(name) or ())

    def forget(self) -> None:
        """Clear in-memory read caches. Called before a corpus is listed, and before training."""

    def input_names(self) -> Sequence[str]:
        """Return the channel names. A probe rejects them as labels."""
        return ()

    def own_labels(self, item: Item, name: str) -> Intervals | None:
        """Return the interval labels that the recording itself stores under `name`, if any."""
        return None

    def locate_rows(self, item: Item) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """Return the indices of the table rows that `item` covers, and their ascending times.

        A modality that reads tables defines this, so that anomaly scores can be given by row.
        Indices count from 0, and times are seconds from the start of the recording.
        """
        raise NotImplementedError

    def format_sample_count(self, samples: float) -> str:
        """Format a number of samples for a message, by default as a duration."""
        return format_duration(samples / self.rate)

    def baselines(self, hop: int) -> dict[str, Local]:
        """Return a probe's fixed feature extractors by name, with one frame per `hop` samples."""
        return {}

    def demo(self, directory: Path) -> Demo:
        """Write a deterministic synthetic corpus into `directory`."""
        raise CPCError(f"the modality {self.name} has no demo")

    def draw(self, axes: Axes, samples: SampleBlock, start: float) -> None:
        """Plot a short block for the report, against time. It begins at `start` seconds."""
        axes.plot(start + np.arange(len(samples)) / self.rate, samples, linewidth=0.5)


def is_accepted_file(modality: Modality | type[Modality], path: Path) -> bool:
    """Call `accepts_file`. An existing file that cannot be opened is accepted, to be reported."""
    try:
        return modality.accepts_file(path)
    except OSError:
        return os.path.isfile(path)
    except ValueError, EOFError, ReadError:  # Its contents are in another format.
        return False


def to_float32(samples: NDArray[Any]) -> SampleBlock:
    """Convert to float32, scaling unsigned integers to the range from 0 to 1."""
    if samples.dtype.kind == "u":
        return np.asarray(samples.astype(np.float32) / np.float32(np.iinfo(samples.dtype).max))
    return samples.astype(np.float32, copy=False)


def read_validated_blocks(modality: Modality, item: Item) -> Iterator[SampleBlock]:
    """Yield the blocks of `modality.read`, checked. Training and extraction both read this way.

    Raises:
        ReadError: The file is empty or unreadable, or a block has a wrong shape or invalid values.
    """
    if not item.memory and not item.stat_files()[0][0]:
        raise ReadError("the file is empty")
    try:
        for block in modality.read(item):
            if block.shape[1:] != modality.sample_shape:
                expected = ", ".join(map(str, modality.sample_shape))
                raise ReadError(f"read as {block.shape}, not as (time, {expected})")
            if (np.isinf(block) if np.isnan(modality.blank) else ~np.isfinite(block)).any():
                raise ReadError("it contains NaN or infinity")
            yield block
    except ReadError:
        raise
    except (OSError, ValueError, EOFError) as error:
        raise ReadError(getattr(error, "strerror", None) or str(error)) from error


def read_first_samples(modality: Modality, item: Item, max_samples: int) -> SampleBlock:
    """Return up to `max_samples` samples from the start of `item`, reading no further blocks."""
    blocks = [np.zeros((0, *modality.sample_shape), np.float32)]
    remaining = max_samples
    for block in read_validated_blocks(modality, item):
        blocks.append(block[:remaining])
        remaining -= len(block)
        if remaining <= 0:
            break
    return np.concatenate(blocks)
