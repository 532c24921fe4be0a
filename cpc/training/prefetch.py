"""Building the batch loader for a network, and prefetching its batches into pinned memory."""

from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, islice

import torch
from torch import Tensor

from cpc.config.schema import Config
from cpc.data import loaders
from cpc.data.cache.sources import Clip
from cpc.data.device_loader import DeviceLoader
from cpc.device import DeviceConfig
from cpc.distributed.sharding import BatchShard
from cpc.model.network import CLASSES_BY_AXES, PretrainingModule
from cpc.nn.base import Batch
from cpc.nn.tower import Tower
from cpc.objectives.base import compute_mean_context

type MicroBatches = dict[BatchShard, Batch]
"""This rank's input for each forward pass of one optimizer step."""

_LOADER_THREADS = 3
_PREFETCH_STEPS = 6
_MAX_QUEUED_STEPS = 3
"""A longer queue on the GPU would hold pinned memory, and overrun a budget in minutes."""
_MAX_RESIDENT_FRACTION = 0.25
"""The fraction of a GPU's free memory that the corpus may occupy."""


def build_batch_loader(
    network: PretrainingModule,
    config: Config,
    clips: Sequence[Clip],
    partners: Mapping[str, Clip] | None = None,
    read_targets: loaders.TargetReader | None = None,
) -> loaders.BatchLoader:
    """Return the loader of the batches that `network` trains on.

    For two towers, `partners` maps the item id of each clip to its clip in the second column.
    """
    if not partners:
        loader = build_window_loader(network, config, clips)
        loader.read_targets = read_targets
        return loader
    columns = []
    for index, column_clips in enumerate([clips, [partners[clip.item.id] for clip in clips]]):
        tower = network.towers[index]
        frame_count = max(1, tower.geometry.count_frames(loaders.get_p95_length(column_clips)))
        window = min(frame_count, config.training.window)
        loader = build_window_loader(network, config, column_clips, index, window)
        joint = config.towers[index].joint
        encode = partial(_encode_frozen, tower) if joint and joint.frozen else None
        columns.append(loaders.PairColumnLoader(loader, encode))
    return loaders.PairLoader(*columns)


def build_window_loader(
    network: PretrainingModule,
    config: Config,
    clips: Sequence[Clip],
    tower_index: int = 0,
    window: int | None = None,
) -> loaders.WindowLoader:
    """Return a loader for one tower, of `window` frames per row or else `training.window`."""
    modality = config.towers[tower_index].input
    return CLASSES_BY_AXES[modality.axes].loader(
        clips,
        modality,
        network.towers[tower_index].geometry,
        window=window or config.training.window,
        batch_size=config.training.batch_size,
        per_group=network.objective.windows_per_group,
    )


def as_single_micro_batch(batch: Batch) -> MicroBatches:
    """Wrap a whole batch for a step without sharding or gradient accumulation."""
    return {BatchShard.from_full_batch(len(batch.samples)): batch}


def prefetch_batches(
    loader: loaders.BatchLoader,
    shards: Sequence[BatchShard],
    seed: int,
    first_step: int,
    device: torch.device,
) -> Generator[MicroBatches]:
    """Yield this rank's `shards` of the batch of each step, from `first_step` on, without end.

    For CUDA, background threads load and pin them. On a CPU that would take a core from the step.
    This call also passes `loader` to a `DeviceLoader`, so a corpus that fits is copied to the
    device before a time budget starts.
    """

    def load_step(step: int) -> MicroBatches:
        return {shard: loader.load_batch(seed, step, shard.local_slice) for shard in shards}

    if device.type != "cuda":
        return (load_step(step) for step in count(first_step))
    free_bytes, _ = torch.cuda.mem_get_info(device)
    device_loader = DeviceLoader(loader, device, int(_MAX_RESIDENT_FRACTION * free_bytes))
    return _prefetch_pinned(load_step, device_loader.complete_batch, first_step, device)


def _prefetch_pinned(
    load_step: Callable[[int], MicroBatches],
    complete_batch: Callable[[Batch], Batch],
    first_step: int,
    device: torch.device,
) -> Generator[MicroBatches]:
    """Call `load_step` in background threads, and `complete_batch` in the consumer's thread."""

    def load_pinned(step: int) -> MicroBatches:
        return {shard: b.map_tensors(Tensor.pin_memory) for shard, b in load_step(step).items()}

    steps = count(first_step)
    # Without `set_device`, pinning in a new thread would allocate memory on GPU 0.
    with ThreadPoolExecutor(_LOADER_THREADS, "", torch.cuda.set_device, (device,)) as pool:
        futures = deque(pool.submit(load_pinned, step) for step in islice(steps, _PREFETCH_STEPS))
        step_events = deque[torch.cuda.Event]()
        for step in steps:
            futures.append(pool.submit(load_pinned, step))
            yield {shard: complete_batch(b) for shard, b in futures.popleft().result().items()}
            step_events.append(torch.cuda.current_stream(device).record_event())
            if len(step_events) > _MAX_QUEUED_STEPS:
                step_events.popleft().synchronize()


@torch.no_grad()
def _encode_frozen(tower: Tower, batch: Batch) -> Tensor:
    """Return a frozen tower's embeddings `(batch, feature_dim)` on the CPU, in eval mode."""
    device = next(tower.parameters()).device
    was_training = tower.training
    with DeviceConfig(device).disable_tf32():
        embeddings = compute_mean_context(tower.eval(), batch.to(device)).cpu()
    tower.train(was_training)
    return embeddings
