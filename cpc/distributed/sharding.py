"""Batch shards, with random draws and gathers that do not depend on the sharding.

The global batch is split into micro-batches for gradient accumulation, and each micro-batch into
one shard per rank or thread. Random values are drawn for the global batch and then sliced, so a
window gets the same augmentations, dropout and negatives for any world size.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional as F


@dataclass(frozen=True)
class BatchShard:
    """The rows of the global batch that one rank computes in one forward pass."""

    global_batch_size: int
    micro_batch_rows: range
    """The rows that all ranks together compute in this pass."""
    local_rows: range

    @classmethod
    def from_full_batch(cls, batch_size: int) -> BatchShard:
        """Return the shard that covers the whole batch."""
        return cls(batch_size, range(batch_size), range(batch_size))

    @classmethod
    def split_batch(cls, size: int, passes: int, rank: int, world_size: int) -> list[BatchShard]:
        """Split `size` rows into `passes` micro-batches, and return the shard of `rank` in each."""
        micro_batches = _split_range(range(size), passes)
        return [cls(size, rows, _split_range(rows, world_size)[rank]) for rows in micro_batches]

    @property
    def local_slice(self) -> slice:
        return slice(self.local_rows.start, self.local_rows.stop)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this module's functions treat their input as this shard, in the calling thread."""
        previous = _thread_state.shard
        is_partial = len(self.local_rows) < self.global_batch_size
        _thread_state.shard = self if is_partial else None
        try:
            # Activation checkpointing repeats forward passes inside `backward`, which would
            # otherwise run in a GPU's autograd thread, where no shard is active.
            with torch.autograd.set_multithreading_enabled(not is_partial):
                yield
        finally:
            _thread_state.shard = previous


class ThreadGroup:
    """Threads that divide `shard`, a whole micro-batch, among them as ranks would."""

    def __init__(self, shard: BatchShard, size: int) -> None:
        self._shard = shard
        self._rows = _split_range(range(len(shard.local_rows)), size)
        self._barrier = threading.Barrier(size)
        self._operands: dict[int, Tensor] = {}

    @contextmanager
    def activate(self, index: int, seed: int) -> Iterator[slice]:
        """Make the calling thread the member `index`, and yield its rows of the micro-batch.

        If the body raises, the other members raise `threading.BrokenBarrierError` at a gather.
        """
        rows = slice(self._rows[index].start, self._rows[index].stop)
        _thread_state.generator = torch.Generator().manual_seed(seed)
        _thread_state.all_reduce = lambda x: self._all_reduce(index, x)
        try:
            with replace(self._shard, local_rows=self._shard.local_rows[rows]).activate():
                yield rows
        except BaseException:
            self._barrier.abort()
            raise
        finally:
            _thread_state.generator = None
            _thread_state.all_reduce = _all_reduce_ranks

    def _all_reduce(self, index: int, x: Tensor) -> Tensor:
        self._operands[index] = x
        self._barrier.wait()
        total = reduce(torch.add, (self._operands[i] for i in range(len(self._rows))))
        self._barrier.wait()
        return total


def _all_reduce_ranks(x: Tensor) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total)
    return total


class _ThreadState(threading.local):
    """The active shard. Unlike a `ContextVar`, `torch.compile` can trace and guard this."""

    def __init__(self) -> None:
        self.shard: BatchShard | None = None
        self.generator: torch.Generator | None = None
        self.all_reduce: Callable[[Tensor], Tensor] = _all_reduce_ranks


_thread_state = _ThreadState()


def draw_shared(sampler: Callable[..., Tensor], x: Tensor, *shape: int) -> Tensor:
    """Call a `sampler` such as `torch.rand` on the device of `x`. All shards get equal values."""
    if _thread_state.generator is None:  # `torch.compile` rejects even `generator=None`.
        return sampler(shape, device=x.device)
    return sampler(shape, device=x.device, generator=_thread_state.generator)


def uniform(x: Tensor, *shape: int) -> Tensor:
    """Draw uniform values in [0, 1) of shape `(len(x), *shape)`, on the device of `x`.

    Each row gets the same values however the batch is sharded.
    """
    row_count, local_slice = _get_global_rows(x)
    return draw_shared(torch.rand, x, row_count, *shape)[local_slice]


def normal(x: Tensor, *shape: int) -> Tensor:
    """Draw standard normal values of shape `(len(x), *shape)`, on the device of `x`.

    Each row gets the same values however the batch is sharded.
    """
    row_count, local_slice = _get_global_rows(x)
    return draw_shared(torch.randn, x, row_count, *shape)[local_slice]


def get_global_row_indices(x: Tensor) -> Tensor:
    """Return the index that each row of `x` has in the global batch."""
    row_count, local_slice = _get_global_rows(x)
    return torch.arange(row_count, device=x.device)[local_slice]


def apply_dropout(x: Tensor, p: float) -> Tensor:
    """Apply dropout with probability `p`, with a mask that does not depend on the sharding."""
    if not p:
        return x
    # A CPU's generator is slow, so each of its 64-bit words gives four 16-bit draws.
    row_count, local_slice = _get_global_rows(x)
    row_size = x[0].numel()
    sample_words = partial(torch.randint, -(1 << 63), (1 << 63) - 1)
    draws = draw_shared(sample_words, x, row_count, -(-row_size // 4)).view(torch.int16)
    is_retained = draws[local_slice, :row_size] >= int(p * (1 << 16)) - (1 << 15)
    return x * is_retained.to(x.dtype).div_(1 - p).reshape(x.shape)


def all_gather_with_grad(x: Tensor) -> tuple[Tensor, int]:
    """Concatenate `x` from all ranks along the first axis, differentiably.

    Returns:
        The rows of the whole micro-batch, and the index of this rank's first row among them.
    """
    shard = _thread_state.shard
    if shard is None or shard.local_rows == shard.micro_batch_rows:
        return x, 0
    rows_per_window = len(x) // len(shard.local_rows)
    before = rows_per_window * (shard.local_rows.start - shard.micro_batch_rows.start)
    after = rows_per_window * (shard.micro_batch_rows.stop - shard.local_rows.stop)
    upcast = x.float() if x.is_floating_point() else x.long()
    padded = F.pad(upcast, (0, 0) * (x.ndim - 1) + (before, after))
    return _AllReduceSum.apply(padded).to(x.dtype), before


class _AllReduceSum(torch.autograd.Function):
    """A sum over ranks. Unlike a gather, it allows unequal shards and is its own gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _thread_state.all_reduce(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _AllReduceSum.forward(ctx, grad)


def _get_global_rows(x: Tensor) -> tuple[int, slice]:
    """Return the row count that `x` has in the global batch, and this shard's slice of it."""
    if (shard := _thread_state.shard) is None:
        return len(x), slice(None)
    rows = shard.local_rows
    factor = len(x) // len(rows)  # A window can have several rows, such as the patches of a grid.
    return factor * shard.global_batch_size, slice(factor * rows.start, factor * rows.stop)


def _split_range(rows: range, count: int) -> list[range]:
    edges = [len(rows) * index // count for index in range(count + 1)]
    return [rows[start:stop] for start, stop in pairwise(edges)]
