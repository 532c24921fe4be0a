"""Continuous batching: inference on any number of recordings of any length, in bounded memory.

Each recording occupies a slot of a batch. In every step, each slot provides its next samples. The
encoder runs on their concatenation, and the context network on a padded batch, since it is slow
for one sequence at a time. A slot whose recording has ended is refilled with the next recording.

On a CPU, several worker threads step one batch each, with an equal number of intra-op threads,
since decoding and the context network can use only one core. Batches are refilled in a fixed order,
so the result does not depend on timing. A GPU has one batch, whose slots are decoded on all cores.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
lazy import pandas as pd

from cpc.device import MAX_CPU_WORKERS, DeviceConfig, open_worker_pool, set_thread_count
from cpc.errors import ReadError
from cpc.inference.data_frames import build_data_frame
from cpc.modality.base import Modality, SampleBlock, read_validated_blocks
from cpc.modality.items import Item, Timestamps
from cpc.nn.base import Context, FrameGeometry, State
from cpc.nn.kernels.linear import MAX_SMALL_INPUT_ROWS

MAX_BATCH_SIZE = 32
"""Maximum number of slots in one worker's batch."""
FRAMES_PER_SLOT = 192
"""Frames that each slot of a full batch provides per step."""
_NOMINAL_FEATURE_WIDTH = 768
"""Wider features get proportionally fewer frames, so that a step's tensors stay in the cache."""
MAX_FRAMES_PER_SLOT = 2048
"""In a smaller batch, each slot provides proportionally more frames, up to this limit."""
MIN_FRAMES_FOR_JIT = 30_000
"""Frames of one recording after which the setup cost of `Context.for_few` is amortized."""
MAX_JIT_BATCH_SIZE = 3
"""Larger batches are faster with the regular context network than with `Context.for_few`."""
ENCODER_CHUNK_FRAMES = 512
"""Frames per encoder call on a CPU, so that the activations stay in the processor's cache."""
ENCODER_FRAME_MULTIPLE = 32
"""Encoder input is padded to a multiple of this, because oneDNN compiles a kernel per shape."""

type FloatArray = NDArray[np.float32]
type Event = FeatureChunk | ItemFailure
type SampleStream = Iterator[SampleBlock]
type _Map = Callable[..., Iterator[SampleBlock | ReadError]]
type _StepResult = tuple[list[ReadingSlot], list[Event]]
"""The slots that are still active after a step, and the events that the step produced."""


@dataclass(frozen=True)
class Features:
    """The features of one recording."""

    values: NDArray[np.float32]
    """Shape `(rows, width)`, with a row per frame, patch or window, or per item if pooled.

    With `layer="all"`, it is `(layers, rows, width)` if all layers have the same width.
    """
    times: NDArray[np.float64]
    """Shape `(rows,)`: the time of each row, in seconds from the start of the recording."""
    timestamps: Timestamps | None = None
    """The time of each row on the recording's clock, if the recording has timestamps."""
    positions: NDArray[np.float64] | None = None
    """Shape `(rows, 2)`: the center of each patch, as fractions of a grid's height and width."""

    def to_frame(self) -> pd.DataFrame:
        """Return a data frame with the columns `feature_0`, `feature_1` and so on.

        The index is `y` and `x` for patches, `timestamp` if there are timestamps, and otherwise
        `time`. Stacked layers are joined.
        """
        return build_data_frame(self.values, self.times, self.timestamps, self.positions)


@dataclass(frozen=True)
class FeatureChunk:
    """Consecutive frames of the input at position `index`, with shape `(frames, width)`."""

    index: int
    start_frame: int
    values: NDArray[np.float32]
    is_last: bool


@dataclass(frozen=True)
class ItemFailure:
    """The input at position `index` is unusable, and its earlier chunks must be discarded."""

    index: int
    error: ReadError


class SequenceSlot:
    """The inference state of one recording: its buffered samples and its context state."""

    def __init__(self, modality: Modality, geometry: FrameGeometry) -> None:
        self.span = geometry.span
        start_padding, self._end_padding = (
            np.full((size, modality.width), modality.blank, np.float32) for size in geometry.padding
        )
        self._blocks: list[SampleBlock] = [start_padding]
        self.emitted_frame_count = 0
        self.buffered_sample_count = len(start_padding)
        self.is_input_closed = False
        self.state: State | None = None

    @property
    def ready_frame_count(self) -> int:
        """The number of frames whose receptive field is completely buffered."""
        return self.span.count_outputs(self.buffered_sample_count)

    @property
    def is_finished(self) -> bool:
        return self.is_input_closed and not self.ready_frame_count

    def append_samples(self, block: SampleBlock) -> None:
        self._blocks.append(block)
        self.buffered_sample_count += len(block)

    def close_input(self) -> None:
        """Mark the end of the recording, and append the padding of its last frames."""
        self.is_input_closed = True
        self.append_samples(self._end_padding)

    def pop_frames(self, max_frames: int) -> SampleBlock:
        """Return the samples of up to `max_frames` next frames. At least one must be ready."""
        frame_count = min(max_frames, self.ready_frame_count)
        samples = np.concatenate(self._blocks) if len(self._blocks) > 1 else self._blocks[0]
        self._blocks = [samples[frame_count * self.span.hop :]]
        self.buffered_sample_count = len(self._blocks[0])
        self.emitted_frame_count += frame_count
        return samples[: self.span.count_inputs(frame_count)]


class ReadingSlot(SequenceSlot):
    """A slot that reads its samples from `stream` on demand."""

    def __init__(self, index: int, stream: SampleStream, engine: InferenceEngine) -> None:
        super().__init__(engine.modality, engine.geometry)
        self.index = index
        self.stream = stream
        self.sample_count = 0

    def read_frames(self, max_frames: int) -> SampleBlock | ReadError:
        """Return the samples of up to `max_frames` next frames, or the error of reading them."""
        try:
            # Reading one frame further shows whether these frames are the last.
            while not self.is_input_closed and self.ready_frame_count <= max_frames:
                if (block := next(self.stream, None)) is None:
                    self.close_input()
                else:
                    self.append_samples(block)
                    self.sample_count += len(block)
        except ReadError as error:
            return error
        if not self.ready_frame_count:
            sizes = f"{self.sample_count} samples; a frame needs {self.span.hop}"
            return ReadError(f"too short for one frame ({sizes})")
        return self.pop_frames(max_frames)


@dataclass(frozen=True)
class InferenceEngine:
    """Runs an encoder, and optionally a context network, on the recordings of one modality."""

    modality: Modality
    geometry: FrameGeometry
    encoder: Callable[[Tensor], Tensor]
    """Maps padded samples `(batch, time, channels)` to latents `(batch, frames, width)`."""
    context: Context | None
    device_config: DeviceConfig
    pooling: str | None = field(default=None, kw_only=True)
    """Overrides the modality's default pooling. If it is set, items are pooled by default."""
    layer_widths: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    """The width of each of a model's layers that the features join, in the order of the columns."""

    @property
    def has_time_axis(self) -> bool:
        """Whether the rows of an item's features are frames in time."""
        return True

    @property
    def pools_by_default(self) -> bool:
        """Whether an item is reduced to one vector unless the caller chooses a pooling."""
        return bool(self.pooling or self.modality.pooled)

    @property
    def period(self) -> float:
        """The seconds between consecutive frames."""
        return self.geometry.hop / self.modality.rate

    def get_times(self, frame_count: int, start_frame: int = 0) -> NDArray[np.float64]:
        """Return the times of consecutive frames, in seconds from the start of the recording."""
        indices = np.arange(start_frame, start_frame + frame_count)
        return self.geometry.get_center_samples(indices) / self.modality.rate

    def get_positions(self) -> NDArray[np.float64] | None:
        """Return `Features.positions` for an unpooled item, or None if it has a time axis."""
        return None

    def encode_items(self, items: Iterable[Item]) -> Iterator[Event]:
        """Read `items` with the modality, and encode them as `encode_streams` does."""
        return self.encode_streams(read_validated_blocks(self.modality, item) for item in items)

    def encode_streams(self, streams: Iterable[SampleStream]) -> Iterator[Event]:
        """Yield each stream's chunks in order, interleaved with those of other streams.

        A stream's final event is either a chunk with `is_last` or an `ItemFailure`.
        """
        queue = (ReadingSlot(index, stream, self) for index, stream in enumerate(streams))
        total_threads = torch.get_num_threads()
        on_cpu = self.device_config.device.type == "cpu"
        workers = min(total_threads, MAX_CPU_WORKERS) if on_cpu else 1
        slots = list(islice(queue, MAX_BATCH_SIZE * workers))
        batches = [slots[worker::workers] for worker in range(min(workers, len(slots)))]
        with open_worker_pool(workers if on_cpu else total_threads) as pool:

            def submit_step(batch: list[ReadingSlot], threads: int) -> Callable[[], _StepResult]:
                """A batch that has all threads runs lazily, in the caller's thread."""
                if threads == total_threads:
                    return partial(self._step_batch, batch, threads, map if on_cpu else pool.map)
                return pool.submit(self._step_batch, batch, threads, map).result

            steps = deque(submit_step(batch, total_threads // len(batches)) for batch in batches)
            while steps:
                batch, events = steps.popleft()()
                if batch := batch + list(islice(queue, MAX_BATCH_SIZE - len(batch))):
                    steps.append(submit_step(batch, total_threads // (len(steps) + 1)))
                if len(steps) > 1:  # The caller's threads would spin on the workers' cores.
                    set_thread_count(1)
                yield from events

    def forward_chunks[S: SequenceSlot](self, inputs: Mapping[S, SampleBlock]) -> list[FloatArray]:
        """Encode the samples that were popped from each slot, and update the slots' states."""
        device = self.device_config
        is_long = any(slot.emitted_frame_count > MIN_FRAMES_FOR_JIT for slot in inputs)
        with torch.inference_mode(), device.disable_tf32(), device.autocast():
            outputs = self._forward_encoder(list(inputs.values()))
            use_jit = is_long and len(inputs) <= MAX_JIT_BATCH_SIZE
            if (context := self._jit_context if use_jit else self.context) is not None:
                outputs = _forward_context(context, list(inputs), outputs)
            return [output.to("cpu", torch.float32).numpy() for output in outputs]

    @cached_property
    def _jit_context(self) -> Context | None:
        return self.context and self.context.for_few()

    def _step_batch(self, batch: list[ReadingSlot], threads: int, map_slots: _Map) -> _StepResult:
        divisor = max(1, sum(self.layer_widths.values()) // _NOMINAL_FEATURE_WIDTH)
        frames_per_slot = math.ceil(FRAMES_PER_SLOT / divisor)
        max_frames = min(MAX_FRAMES_PER_SLOT, frames_per_slot * (MAX_BATCH_SIZE // len(batch)))
        blocks = map_slots(lambda slot: slot.read_frames(max_frames), batch)
        inputs = {}
        events: list[Event] = []
        for slot, block in zip(batch, blocks, strict=True):
            if isinstance(block, ReadError):
                events.append(ItemFailure(slot.index, block))
            else:
                inputs[slot] = block
        set_thread_count(threads)
        for slot, values in zip(inputs, self.forward_chunks(inputs) if inputs else [], strict=True):
            start_frame = slot.emitted_frame_count - len(values)
            events.append(FeatureChunk(slot.index, start_frame, values, slot.is_finished))
        return [slot for slot in inputs if not slot.is_finished], events

    def _forward_encoder(self, blocks: list[SampleBlock]) -> list[Tensor]:
        """Encode `blocks` as one signal, and drop the frames that straddle two of them."""
        span = self.geometry.span
        device = self.device_config.device
        if len(blocks) == 1 and span.count_outputs(len(blocks[0])) <= MAX_SMALL_INPUT_ROWS:
            return [self.encoder(torch.from_numpy(blocks[0][None].copy()).to(device))[0]]
        *offsets, end = 0, *accumulate(math.ceil(len(block) / span.hop) for block in blocks)
        frame_count = math.ceil(end / ENCODER_FRAME_MULTIPLE) * ENCODER_FRAME_MULTIPLE
        packed = np.zeros((1, span.count_inputs(frame_count), self.modality.width), np.float32)
        for offset, block in zip(offsets, blocks, strict=True):
            packed[0, offset * span.hop :][: len(block)] = block
        signal = torch.from_numpy(packed).to(device)
        chunk_frames = ENCODER_CHUNK_FRAMES if device.type == "cpu" else frame_count
        chunk_size = span.count_inputs(chunk_frames)
        starts = range(0, frame_count * span.hop, chunk_frames * span.hop)
        latents = torch.cat([self.encoder(signal[:, i : i + chunk_size])[0] for i in starts])
        lengths = [span.count_outputs(len(block)) for block in blocks]
        return [latents[i : i + length] for i, length in zip(offsets, lengths, strict=True)]


def _forward_context(
    context: Context, slots: list[SequenceSlot], latents: list[Tensor]
) -> list[Tensor]:
    """Run `context` on a padded batch of `latents`, from and into each slot's state."""
    states = [slot.state or context.initial_state(1) for slot in slots]
    if len(slots) == 1:
        contexts, slots[0].state = context(latents[0][None], states[0])
        return [contexts[0]]
    # Only a slot's last chunk is padded, and the state after that chunk is not used.
    batch_state = tuple(map(torch.cat, zip(*states, strict=True)))
    contexts, batch_state = context(pad_sequence(latents, batch_first=True), batch_state)
    for row, slot in enumerate(slots):
        if not slot.is_finished:
            slot.state = tuple(tensor[row : row + 1].clone() for tensor in batch_state)
    rows = contexts.to("cpu", torch.float32)
    return [row[: len(unpadded)] for row, unpadded in zip(rows, latents, strict=True)]
