"""Continuous batching for a GPU, as a pipeline of decoding, computing and consuming.

While the device computes step `n`, threads decode step `n + 1`, and the caller consumes step
`n - 1`. The states of all slots stay in one batch on the device, so the number of kernel launches
and copies in a step does not depend on the number of slots.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, repeat

import torch
from torch import Tensor

from cpc.device import open_worker_pool
from cpc.errors import ReadError
from cpc.inference.device_pooling import BatchStatistics
from cpc.inference.engine import (
    Event,
    FeatureChunk,
    InferenceEngine,
    ItemFailure,
    ReadingSlot,
    SampleStream,
)
from cpc.modality.base import SampleBlock
from cpc.nn.base import State

MAX_SLOT_COUNT = 128
"""Each slot has an open input file and output file, and a process may be limited to 1,024."""
FRAMES_PER_SLOT = 512
"""Frames that each slot of a full batch provides per step. It must be a power of two."""
MAX_FRAMES_PER_SLOT = 4 * FRAMES_PER_SLOT
"""In a smaller batch, each slot provides proportionally more frames, up to this limit."""
_DEVICE_BYTES_PER_SLOT = 256 << 20
_ENCODER_CHUNK_FRAMES = 8192
"""Frames per encoder call. The first layer of a waveform encoder takes 64 KiB for each."""


@dataclass(frozen=True)
class _Row:
    """One slot's input to a step. It copies the slot's progress, since the slot reads ahead."""

    index: int
    samples: SampleBlock
    frame_count: int
    end_frame: int
    is_last: bool


@dataclass
class _BatchState:
    """The states of the rows of the previous step."""

    row_by_index: dict[int, int] = field(default_factory=dict)
    context: State = ()
    statistics: State = ()


@dataclass(frozen=True)
class DeviceInferenceEngine(InferenceEngine):
    """Gives the events of `InferenceEngine`, with larger chunks."""

    statistics: BatchStatistics | None = field(default=None, kw_only=True)
    """If it is set, a stream's only chunk is its pooled row, as in `Pooling.encode_items`."""

    def encode_streams(self, streams: Iterable[SampleStream]) -> Iterator[Event]:
        state = _BatchState()
        pending_events: Iterable[Event] = ()
        for rows, failures in self._iter_decoded_steps(streams):
            events = self._launch_step(rows, state) if rows else ()
            yield from pending_events
            yield from failures
            pending_events = events
        yield from pending_events

    def _get_slot_count(self) -> int:
        if (device := self.device_config.device).type != "cuda":
            return MAX_SLOT_COUNT
        total_bytes: int = torch.cuda.get_device_properties(device).total_memory
        return min(MAX_SLOT_COUNT, max(1, total_bytes // _DEVICE_BYTES_PER_SLOT))

    def _iter_decoded_steps(
        self, streams: Iterable[SampleStream]
    ) -> Iterator[tuple[list[_Row], list[ItemFailure]]]:
        """Yield the rows and failures of each step, after starting to decode the next step.

        The rows of continuing slots precede those of new slots.
        """
        queue = (ReadingSlot(index, stream, self) for index, stream in enumerate(streams))
        slot_count = self._get_slot_count()
        with open_worker_pool(torch.get_num_threads()) as pool:

            def start_reading(slots: list[ReadingSlot]) -> Iterator[SampleBlock | ReadError]:
                factor = _round_up_to_power_of_two(slot_count // max(1, len(slots)) + 1) // 2
                max_frames = min(MAX_FRAMES_PER_SLOT, FRAMES_PER_SLOT * factor)
                return pool.map(ReadingSlot.read_frames, slots, repeat(max_frames))

            slots = list(islice(queue, slot_count))
            blocks = start_reading(slots)
            while slots:
                rows = []
                failures = []
                unfinished = []
                for slot, block in zip(slots, blocks, strict=True):
                    if isinstance(block, ReadError):
                        failures.append(ItemFailure(slot.index, block))
                        continue
                    progress = slot.span.count_outputs(len(block)), slot.emitted_frame_count
                    rows.append(_Row(slot.index, block, *progress, slot.is_finished))
                    if not slot.is_finished:
                        unfinished.append(slot)
                slots = unfinished + list(islice(queue, slot_count - len(unfinished)))
                blocks = start_reading(slots)
                yield rows, failures

    def _launch_step(self, rows: list[_Row], state: _BatchState) -> Iterator[FeatureChunk]:
        """Enqueue a step on the device. Only iterating over the result waits for it."""
        config = self.device_config
        with torch.inference_mode(), config.disable_tf32():
            outputs = self._forward_rows(rows, state).to("cpu", non_blocking=True)
        is_cuda = config.device.type == "cuda"
        copy_event = torch.cuda.current_stream(config.device).record_event() if is_cuda else None

        def iter_chunks() -> Iterator[FeatureChunk]:
            if copy_event:
                copy_event.synchronize()
            for row, padded in zip(rows, outputs.numpy(), strict=True):
                if row.is_last or not self.statistics:
                    values = padded[: row.frame_count].copy()  # A view would hold pinned memory.
                    yield FeatureChunk(row.index, row.end_frame - len(values), values, row.is_last)

        return iter_chunks()

    def _forward_rows(self, rows: list[_Row], state: _BatchState) -> Tensor:
        """Return the padded frames or the pooled vectors in float32, and update `state`."""
        device = self.device_config.device
        previous_rows = [state.row_by_index[r.index] for r in rows if r.index in state.row_by_index]
        state.row_by_index = {row.index: position for position, row in enumerate(rows)}
        continuing = self._copy_integers(previous_rows)
        new_count = len(rows) - len(previous_rows)
        # Few distinct shapes, as cuDNN plans each. A chunk that is not the last needs no padding.
        frame_count = _round_up_to_power_of_two(max(row.frame_count for row in rows))
        shape = len(rows), self.geometry.span.count_inputs(frame_count), self.modality.width
        samples = torch.empty(shape, dtype=torch.float32, pin_memory=device.type == "cuda")
        for row, padded in zip(rows, samples.numpy(), strict=True):
            padded[: len(row.samples)] = row.samples
            padded[len(row.samples) :] = 0
        rows_per_call = max(1, _ENCODER_CHUNK_FRAMES // frame_count)
        chunks = samples.to(device, non_blocking=True).split(rows_per_call)
        with self.device_config.autocast():
            frames = torch.cat([self.encoder(chunk) for chunk in chunks])
            if self.context is not None:
                initial = tuple(x[:new_count] for x in self.context.initial_state(len(rows)))
                context_state = _refill_state(state.context, continuing, initial)
                frames, state.context = self.context(frames, context_state)
        if not self.statistics:
            return frames.float()
        initial = self.statistics.create_state(new_count, frames.shape[2], device)
        sums = _refill_state(state.statistics, continuing, initial)
        lengths = self._copy_integers([row.frame_count for row in rows])
        state.statistics = self.statistics.add_frames(frames.float(), lengths, sums)
        return self.statistics.compute_vectors(state.statistics)

    def _copy_integers(self, values: list[int]) -> Tensor:
        device = self.device_config.device
        tensor = torch.tensor(values, dtype=torch.int64)
        return (tensor.pin_memory() if device.type == "cuda" else tensor).to(
            device, non_blocking=True
        )


def _refill_state(previous: State, continuing: Tensor, initial: State) -> State:
    """Return the rows `continuing` of `previous`, followed by the rows of `initial`."""
    if not len(continuing):
        return initial
    pairs = zip(previous, initial, strict=True)
    return tuple(torch.cat([old[continuing], new]) for old, new in pairs)


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
