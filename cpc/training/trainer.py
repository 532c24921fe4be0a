"""The optimizer step: gradient accumulation, DDP and mixed precision."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from cpc.config.schema import Config, TrainingSettings
from cpc.device import DeviceConfig, choose_worker_count, divide_threads, fork_seeded_rng
from cpc.distributed.context import DistributedContext, get_distributed_context
from cpc.distributed.sharding import BatchShard
from cpc.errors import CPCError
from cpc.modality.pretrained import PretrainedNetwork
from cpc.model.checkpoint import list_required_plugins, load_weights
from cpc.model.model import Model
from cpc.model.network import PretrainingModule
from cpc.nn.base import Batch
from cpc.training.cuda_graph import CUDAGraphStep
from cpc.training.optimizer import Muon
from cpc.training.prefetch import MicroBatches
from cpc.training.thread_shards import MIN_WORK_PER_WORKER, ShardWorkers, is_thread_safe

PRETRAINED_LR_MULTIPLIER = 0.1
"""For a pretrained tower, so that the gradients from new heads do not undo its training."""
_INITIAL_LOSS_SCALE = 64.0
"""For float16. The loss is a sum over thousands of predictions, so torch's default overflows."""
_CHECKPOINT_CHUNK_COUNT = 8


@dataclass(frozen=True)
class ExecutionOptions:
    """How a step is computed. These are not saved, so a run can resume with different values."""

    accumulate: int = 1
    """The number of micro-batches per optimizer step."""
    recompute: bool = False
    """Whether the encoder uses activation checkpointing."""
    compile: bool = False
    """Whether the forward pass runs under `torch.compile`."""
    graph: bool | None = None
    """Whether the whole step is replayed as a CUDA graph. None leaves that to `Trainer`."""

    def validate_for_device(self, device: torch.device) -> None:
        """Raise `CPCError` if these options cannot be used together, or on `device`."""
        if self.accumulate < 1:
            raise CPCError(f"`accumulate={self.accumulate}` must be 1 or more")
        if (self.compile or self.graph) and device.type != "cuda":
            raise CPCError(f"`compile` and `graph` are for CUDA GPUs, but `device` is {device}")
        # Accumulation and checkpointing both reset the generator, which a CUDA graph cannot do.
        if self.graph and (self.accumulate > 1 or self.recompute):
            raise CPCError("`graph` cannot be combined with `accumulate` or `recompute`")

    def build_shards(self, batch_size: int, context: DistributedContext) -> list[BatchShard]:
        """Return this rank's shard of each micro-batch. Raise `CPCError` if any would be empty."""
        if batch_size < (shard_count := self.accumulate * context.world_size):
            raise CPCError(
                f"the batch size is {batch_size}, but `training.batch_size` must be at least "
                f"{shard_count} for `accumulate={self.accumulate}` on {context.world_size} rank(s)"
            )
        return BatchShard.split_batch(batch_size, self.accumulate, context.rank, context.world_size)


class Trainer:
    """A newly initialized network with its optimizer and gradient scaler."""

    def __init__(
        self, config: Config, device_config: DeviceConfig, execution: ExecutionOptions | None = None
    ) -> None:
        self.config = config
        self.device_config = device_config
        self.device = device_config.device
        self.execution = execution or ExecutionOptions()
        self.distributed_context = get_distributed_context()
        self.network = PretrainingModule.create_initialized(config).to(self.device)
        self.parameters: list[Tensor] = list(self.network.parameters())
        groups = _build_parameter_groups(self.network, config)
        muon_dtype = torch.bfloat16 if device_config.precision == "bf16" else torch.float32
        self.optimizer = (
            Muon(groups, config.training.weight_decay, muon_dtype)
            if config.training.optimizer == "muon"
            else build_optimizer(groups, config.training, device_config)
        )
        is_fp16 = device_config.precision == "fp16"
        self.scaler = torch.GradScaler(self.device.type, _INITIAL_LOSS_SCALE, enabled=is_fp16)
        if self.execution.recompute:
            enable_activation_checkpointing(self.network.tower.encoder)
        self.selection_state: dict[str, Tensor] = {}
        """The state of `EarlyStopping`, which is saved and restored with the optimizer's."""
        self._graph_step: CUDAGraphStep | None = None
        self._workers: ShardWorkers | None = None

    @contextmanager
    def use_worker_threads(self, shard: BatchShard, window_samples: int) -> Iterator[None]:
        """Divide each micro-batch of the size of `shard` among threads, where that is faster."""
        row_count = len(shard.local_rows)
        frames_per_row = self.network.tower.geometry.count_frames(window_samples)
        frame_count = row_count * frames_per_row**self.config.input.axes
        work = frame_count * sum(map(Tensor.numel, self.parameters))
        # Later micro-batches are at least as large as the first.
        worker_count = choose_worker_count(min(row_count, work // MIN_WORK_PER_WORKER))
        with ExitStack() as exit_stack:
            if (
                worker_count > 1
                and self.device.type == "cpu"
                and self.distributed_context.world_size == 1
                and not (self.execution.recompute or self._has_third_party_code)
                and is_thread_safe(self.network)
            ):
                pool = exit_stack.enter_context(divide_threads(worker_count))
                self._workers = ShardWorkers(pool, worker_count)
                exit_stack.callback(setattr, self, "_workers", None)
                if isinstance(self.optimizer, Muon):
                    self.optimizer.map_parameters = pool.map
                    exit_stack.callback(setattr, self.optimizer, "map_parameters", map)
            yield

    def check_causality(self) -> None:
        """Raise `TrainingError` if the objective finds that the tower can see its targets."""
        with fork_seeded_rng(0, self.device), self.device_config.disable_tf32():
            self.network.objective.verify(self.network.tower, self.config.input.sample_shape)

    def train_step(self, micro_batches: MicroBatches, step: int, learning_rate: float) -> Tensor:
        """Run one optimizer step, and return its mean loss without synchronizing the device.

        Every random draw is a function of `training.seed` and `step` alone.
        """
        seed = np.random.SeedSequence([self.config.training.seed, step]).generate_state(1).item()
        self.network.objective.before_step(self.network.tower, step)
        if self._uses_graph:
            self._graph_step = self._graph_step or CUDAGraphStep(self, micro_batches)
            return self._graph_step(micro_batches, seed, learning_rate)
        loss = self.compute_gradients(micro_batches, seed)
        self.apply_gradients(learning_rate)
        return loss

    def apply_gradients(self, learning_rate: float | Tensor) -> None:
        """Update the parameters. A CUDA graph needs `learning_rate` as a tensor on the device."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["lr_multiplier"]
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def compute_gradients(self, micro_batches: MicroBatches, seed: int | None = None) -> Tensor:
        """Return the mean loss of the global batch, and set each parameter's `grad` to match.

        The objective returns a sum and a count. Both are added over micro-batches and ranks
        before the division, so the gradient does not depend on the sharding.
        """
        world_size = self.distributed_context.world_size
        self.optimizer.zero_grad()
        totals = torch.zeros(2, device=self.device)
        for index, (shard, batch) in enumerate(micro_batches.items()):
            if self._workers and seed is not None:
                totals += self._workers.accumulate_gradients(
                    self._compute_loss, self.parameters, shard, batch, seed
                )
                continue
            skip_sync = world_size > 1 and index < len(micro_batches) - 1
            with (
                self._ddp_module.no_sync() if skip_sync else nullcontext(),
                nullcontext() if seed is None else fork_seeded_rng(seed, self.device),
                shard.activate(),
                self.device_config.enable_cudnn_benchmark(),
            ):
                loss_sum, count = self._compute_loss(batch)
                self.scaler.scale(loss_sum).backward()
            totals += torch.stack([loss_sum.detach(), count])
        if world_size > 1:
            distributed.all_reduce(totals)
        count = totals[1].clamp_min(1)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        torch._foreach_mul_(gradients, world_size / count)  # DDP has averaged over the ranks.
        return totals[0] / count

    def state_dict(self) -> dict[str, Tensor]:
        """Return the training state as CPU tensors.

        The keys are `network/<name>`, the optimizer's such as `exp_avg/<name>`, and with float16
        the gradient scaler's `scaler/<key>`. Those of `selection_state` are `selection/<key>`.
        """
        state = {f"network/{name}": tensor for name, tensor in self.network.state_dict().items()}
        for name, parameter in self.network.named_parameters():
            optimizer_state = self.optimizer.state.get(parameter, {})
            state |= {f"{key}/{name}": tensor for key, tensor in optimizer_state.items()}
        for key, value in self.scaler.state_dict().items():
            state[f"scaler/{key}"] = torch.tensor(value)
        state |= {f"selection/{key}": tensor for key, tensor in self.selection_state.items()}
        return {key: tensor.cpu() for key, tensor in state.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the network, the optimizer and the scaler from the result of `state_dict`."""
        sections: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in state.items():
            section, name = key.split("/")
            sections[section][name] = tensor
        self._graph_step = None  # It holds the addresses of the optimizer's current state.
        load_weights(self.network, sections.pop("network"))
        self.selection_state = sections.pop("selection", {})
        if scaler_state := sections.pop("scaler", None):  # Only float16 runs save one.
            self.scaler.load_state_dict({key: value.item() for key, value in scaler_state.items()})
        names = {parameter: name for name, parameter in self.network.named_parameters()}
        ordered_names = (names[p] for group in self.optimizer.param_groups for p in group["params"])
        optimizer_state = {
            index: {key: tensors[name] for key, tensors in sections.items() if name in tensors}
            for index, name in enumerate(ordered_names)
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": optimizer_state})

    def broadcast_state(self) -> None:
        """Copy rank 0's network and optimizer state to every rank."""
        if self.distributed_context.world_size > 1:
            self.load_state_dict(self.distributed_context.run_on_rank_zero(self.state_dict))

    def build_model(self, directory: Path) -> Model:
        """Return a `Model` with a copy of the weights, and without gradients or training hooks."""
        network = PretrainingModule(self.config)
        load_weights(network, self.network.state_dict())
        return Model(self.config, network, directory, str(self.device))

    def _compute_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with self.device_config.autocast():
            return self._forward(batch.to(self.device), list(self.config.augment.values()))

    @cached_property
    def _has_third_party_code(self) -> bool:
        """Whether the step may branch in Python, modify shared state or leave parameters unused."""
        has_plugin = any(p["kind"] != "modality" for p in list_required_plugins(self.config))
        return has_plugin or any(isinstance(m, PretrainedNetwork) for m in self.network.modules())

    @cached_property
    def _uses_graph(self) -> bool:
        execution = self.execution
        if execution.graph is not None:
            return execution.graph
        return (
            self.device.type == "cuda"
            and self.distributed_context.world_size == 1
            and execution.accumulate == 1
            and not (execution.recompute or self._has_third_party_code)
        )

    @cached_property
    def _ddp_module(self) -> DistributedDataParallel:
        find_unused = self._has_third_party_code
        return DistributedDataParallel(
            self.network, find_unused_parameters=find_unused, forward_sync_buffers=False
        )

    @cached_property
    def _forward(self) -> Callable[..., tuple[Tensor, Tensor]]:
        module = self._ddp_module if self.distributed_context.world_size > 1 else self.network
        if not self.execution.compile:
            return module
        return torch.compile(module, dynamic=False, options={"fallback_random": True})


def build_optimizer(
    parameters: Iterable[Any], settings: TrainingSettings, device_config: DeviceConfig
) -> torch.optim.Optimizer:
    """Return AdamW for parameters or parameter groups. The caller sets `lr` before each step."""
    fused = device_config.device.type != "meta"
    betas = 0.9, settings.beta2
    decay = settings.weight_decay
    return torch.optim.AdamW(parameters, betas=betas, weight_decay=decay, fused=fused)


def enable_activation_checkpointing(encoder: nn.Module) -> None:
    """Make `encoder` store only its output, and recompute one chunk at a time in `backward`."""
    forward = encoder.forward

    def forward_in_chunks(*inputs: Tensor) -> Tensor:
        chunks = zip(*(x.chunk(_CHECKPOINT_CHUNK_COUNT) for x in inputs), strict=True)
        return torch.cat([checkpoint(forward, *chunk, use_reentrant=False) for chunk in chunks])

    encoder.forward = forward_in_chunks


def _build_parameter_groups(network: PretrainingModule, config: Config) -> list[dict[str, Any]]:
    """Group the parameters by their learning rate multiplier."""
    pretrained: set[Tensor] = set()
    for tower_config, tower in zip(config.towers, network.towers, strict=True):
        if tower_config.joint and tower_config.joint.source:
            pretrained.update(nn.ModuleList(tower.get_components()).parameters())
    encoders = set(nn.ModuleList(tower.encoder for tower in network.towers).parameters())
    groups = defaultdict(list)
    for parameter in network.parameters():
        factor = PRETRAINED_LR_MULTIPLIER if parameter in pretrained else 1.0
        factor *= config.training.encoder_rate if parameter in encoders else 1.0
        groups[factor].append(parameter)
    return [{"params": group, "lr_multiplier": factor} for factor, group in groups.items()]
