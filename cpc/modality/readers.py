"""The plugin interfaces for label formats, corpus formats and pause detection."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from cpc.modality.items import Item
from cpc.modality.recording import Intervals

type LabelSet = Mapping[str, Callable[[], Intervals]]
"""Maps the id or path of each recording to a function that reads its labels."""


class LabelReader(ABC):
    """Reads one format of interval labels. It is registered as a `label reader`."""

    @abstractmethod
    def accepts(self, source: Path) -> bool:
        """Return whether the file or directory `source` is in this format."""

    @abstractmethod
    def read(self, source: Path, tier: str | None) -> LabelSet:
        """Return the labels of each recording in `source`.

        Args:
            source: A path that `accepts` has accepted.
            tier: The user's choice of tier, for a source with several kinds of label.

        Raises:
            CPCError: The source is malformed, or has no such tier.
        """


class CorpusReader(ABC):
    """Reads a format that lists recordings like a manifest. Its kind is `corpus reader`."""

    modality: ClassVar[str]
    """The name of the modality whose recordings it lists."""
    annotates: ClassVar[bool] = False
    """Whether its files only annotate segments of recordings that are usable without them.

    If so, a directory's recordings are read whole, unless the user names a tier with `DATA#TIER`.
    """

    @abstractmethod
    def accepts(self, path: Path) -> bool:
        """Return whether `path` is in this format.

        This is called for every non-data file in a corpus, so test the file name first.
        """

    @abstractmethod
    def read(self, path: Path, tier: str | None) -> Iterable[Item]:
        """Return the listed items, with absolute paths.

        An item without a split gets the one that `path` implies.

        Args:
            path: A file that `accepts` has accepted.
            tier: The tier that the user named with `DATA#TIER`, if any.

        Raises:
            CPCError: The file is malformed, or has no such tier.
        """


class PauseFinder(ABC):
    """Finds the segments of one item, such as long silences, to exclude from training.

    It is registered as a `pause finder` under the name of its modality.

    Args:
        rate: The sample rate of the blocks.
    """

    def __init__(self, rate: float) -> None:
        self.rate = rate

    @abstractmethod
    def add(self, block: NDArray[np.float32]) -> None:
        """Consume the item's next block, of shape `(time, channels)`."""

    @abstractmethod
    def pauses(self) -> list[tuple[int, int]]:
        """Return the half-open sample range `(start, stop)` of each pause, in order."""
