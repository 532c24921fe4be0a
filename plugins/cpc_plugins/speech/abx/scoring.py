"""ABX scoring: grouping tokens into cells, DTW distances, and the two mean error rates.

A cell is the set of triples with the same context, phone of A and X, phone of B, speaker of A and
B, and speaker of X.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, groupby
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from cpc.kit import Frames, open_worker_pool, set_thread_count, show_progress

from .kernels import compute_dtw_distances, compute_error_rates
from .tokens import Token

MAX_GROUP_TOKENS = 10
"""ZeroSpeech's limit on the tokens per speaker, phone and context, when subsampling."""
MAX_X_SPEAKERS = 5
"""ZeroSpeech's limit on the speakers of X, when subsampling."""
_MAX_COST_ELEMENTS = 1 << 18
"""Number of frame pairs whose costs are computed at a time, so that they fit in the CPU cache."""

type _TokenGroups = dict[tuple[str, tuple[str, str]], dict[str, list[int]]]
type _PhonePair = tuple[bool, str, str]
"""Whether the condition is across speakers, the phone of A and X, and the phone of B."""


@dataclass(frozen=True)
class CellGroup:
    """All cells with the same context and speaker of A and B. They share one distance matrix."""

    speaker: str
    phones: dict[str, list[int]]
    """The speaker's token indices by phone. A token is A for its phone and B for all others."""
    x_groups: list[tuple[int, bool, list[int]]]
    """Per group of X: its phone's index in `phones`, whether it is across, and token indices."""


def iter_cell_groups(
    tokens: Sequence[Token], *, subsample: bool, only: str | None = None
) -> Iterator[CellGroup]:
    """Yield the cell groups, ordered by speaker. `only` may be `"within"` or `"across"`."""
    rng = np.random.default_rng(0)

    def sample_subset[T](values: list[T], limit: int) -> list[T]:
        if not subsample or len(values) <= limit:
            return values
        return [values[n] for n in rng.choice(len(values), limit, replace=False)]

    groups = defaultdict(list)
    for index, token in enumerate(tokens):
        groups[token.speaker, token.context, token.phone].append(index)
    by_phone: _TokenGroups = defaultdict(dict)
    by_speaker: _TokenGroups = defaultdict(dict)
    for (speaker, context, phone), indices in sorted(groups.items()):
        subset = sample_subset(indices, MAX_GROUP_TOKENS)
        by_phone[speaker, context][phone] = by_speaker[phone, context][speaker] = subset

    for (speaker, context), phones in by_phone.items():
        if len(phones) < 2:
            continue
        x_groups = []
        for index, (phone, within) in enumerate(phones.items()):
            across = [x for name, x in by_speaker[phone, context].items() if name != speaker]
            across = sample_subset(across, MAX_X_SPEAKERS)
            x_groups += [(index, False, within)] if len(within) > 1 and only != "across" else []
            x_groups += [(index, True, x) for x in across if only != "within"]
        if x_groups:
            yield CellGroup(speaker, phones, x_groups)


def count_x_tokens(groups: Sequence[CellGroup], *, across: bool) -> int:
    """Return the number of distinct tokens that are X in a triple of one condition."""
    xs = (x for group in groups for _, is_across, x in group.x_groups if is_across == across)
    return len(set(chain.from_iterable(xs)))


def normalize_frames(frames: Frames) -> Frames:
    """L2-normalize `(time, width)` to `(time, width + 1)`. The last column marks zero frames."""
    norms = np.sqrt(np.einsum("tc,tc->t", frames, frames, dtype=np.float64))[:, None]
    scale = (1 / np.where(norms, norms, 1)).astype(np.float32)
    return np.concatenate([frames * scale, norms == 0], axis=1, dtype=np.float32)


def compute_abx_errors(groups: list[CellGroup], frames: list[Frames]) -> list[float | None]:
    """Average the cells' errors over contexts, then speakers, then phone pairs.

    Args:
        groups: The cell groups, ordered by speaker.
        frames: Each token's frames, from `normalize_frames`.

    Returns:
        The error within speakers and the error across speakers. Each is None if it has no triple.
    """
    speaker_means: dict[_PhonePair, list[float]] = defaultdict(list)
    for _, scored in groupby(_score_cell_groups(groups, frames), key=lambda pair: pair[0].speaker):
        cells: dict[_PhonePair, list[float]] = defaultdict(list)
        for group, table in scored:
            phones = [*group.phones]
            for (index, is_across, _), row in zip(group.x_groups, table.tolist(), strict=True):
                for phone, error in zip(phones, row, strict=True):
                    if phone != phones[index]:
                        cells[is_across, phones[index], phone].append(error)
        for pair, errors in cells.items():
            speaker_means[pair].append(fmean(errors))
    pair_means: dict[bool, list[float]] = {False: [], True: []}
    for (is_across, _, _), errors in speaker_means.items():
        pair_means[is_across].append(fmean(errors))
    return [fmean(errors) if errors else None for errors in pair_means.values()]


def _score_cell_groups(
    groups: Sequence[CellGroup], frames: Sequence[Frames]
) -> Iterator[tuple[CellGroup, NDArray[np.float64]]]:
    workers = torch.get_num_threads()
    with (
        threadpool_limits(1, "blas"),
        open_worker_pool(workers) as pool,
        show_progress("Comparing", len(groups)) as update,
    ):
        tables = pool.map(partial(_score_cell_group, frames), groups, buffersize=32 * workers)
        for index, pair in enumerate(zip(groups, tables, strict=True)):
            update(index)
            yield pair


def _score_cell_group(frames: Sequence[Frames], group: CellGroup) -> NDArray[np.float64]:
    """Return `(x_groups, phones)`: the error of each group of X against each phone as B."""
    set_thread_count(1)
    targets = [*chain.from_iterable(group.phones.values())]
    xs = [*chain.from_iterable(x for _, _, x in group.x_groups)]
    sizes = [len(x) for _, _, x in group.x_groups]
    columns = {token: column for column, token in enumerate(targets)}
    errors = compute_error_rates(
        compute_token_distances([frames[x] for x in xs], [frames[target] for target in targets]),
        np.repeat([index for index, _, _ in group.x_groups], sizes),
        _compute_offsets([*group.phones.values()]),
        np.array([columns.get(x, -1) for x in xs]),
    )
    return np.asarray(np.add.reduceat(errors, np.cumsum([0, *sizes[:-1]])) / np.c_[sizes])


def compute_token_distances(xs: Sequence[Frames], targets: Sequence[Frames]) -> NDArray[np.float32]:
    """Return `(len(xs), len(targets))`: the frames' angle over pi, averaged along the DTW path."""
    target_frames = np.concatenate(targets).T
    columns = _compute_offsets(targets)
    batch_size = max(1, _MAX_COST_ELEMENTS * len(xs) // (columns[-1] * sum(map(len, xs))))
    distances = []
    for batch in batched(xs, batch_size, strict=False):
        costs = np.concatenate(batch) @ target_frames
        torch.from_numpy(costs).clamp_(-1, 1).acos_().div_(np.pi)
        distances.append(compute_dtw_distances(costs, _compute_offsets(batch), columns))
    return np.concatenate(distances)


def _compute_offsets(sequences: Sequence[Sized]) -> NDArray[np.int64]:
    return np.cumsum([0, *map(len, sequences)])
