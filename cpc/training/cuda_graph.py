"""The training step as a CUDA graph: one launch in place of thousands."""

import atexit
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from cpc.device import fork_seeded_rng
from cpc.errors import CPCError
from cpc.training.prefetch import MicroBatches
from cpc.utils.logging import logger
lazy from cpc.training.trainer import Trainer

_WARMUP_STEPS = 3
"""Eager steps before the capture. They create the optimizer's state and select cuDNN's kernels."""
_DDP_WARMUP_STEPS = 11
"""DDP rebuilds its buckets and times its first ten iterations, which cannot be captured."""
_SYNC_WARNING = "called a synchronizing CUDA operation"


class CUDAGraphStep:
    """The forward pass, backward pass, collectives and optimizer update of `trainer`.

    The warmup steps are ordinary training steps, and a capture executes nothing, so no state has to
    be restored. The graph holds the addresses of the parameters, gradients and optimizer state.
    None of them may be replaced while it is in use.

    Unless the user asked for a graph, a step that depends on the host stays eager.

    Args:
        trainer: The trainer whose step is captured.
        example: One micro-batch with the shapes of all later ones.
    """

    def __init__(self, trainer: Trainer, example: MicroBatches) -> None:
        self.trainer = trainer
        device = trainer.device
        ((shard, batch),) = example.items()
        self.static_batch = batch.map_tensors(lambda x: torch.empty_like(x, device=device))
        self.static_micro_batches = {shard: self.static_batch}
        self.static_learning_rate = torch.zeros((), device=device)
        self.stream = torch.cuda.Stream(device)
        self.graph: torch.cuda.CUDAGraph | None = None
        is_distributed = trainer.distributed_context.world_size > 1
        self.remaining_warmup_steps = _DDP_WARMUP_STEPS if is_distributed else _WARMUP_STEPS
        self.is_capturable = True
        # In float16, the scaler synchronizes to skip a step, unless the optimizer can do so itself.
        skips_on_device = getattr(trainer.optimizer, "_step_supports_amp_scaling", False)
        self.captures_optimizer = skips_on_device or not trainer.scaler.is_enabled()

    def __call__(self, micro_batches: MicroBatches, seed: int, learning_rate: float) -> Tensor:
        """Run one optimizer step, and return its mean loss.

        Raises:
            CPCError: The step cannot be captured.
        """
        (batch,) = micro_batches.values()
        for static, new in zip(self.static_batch.list_tensors(), batch.list_tensors(), strict=True):
            static.copy_(new, non_blocking=True)
        self.static_learning_rate.fill_(learning_rate)
        if self.remaining_warmup_steps > 0 or not self.is_capturable:
            self.remaining_warmup_steps -= 1
            with fork_seeded_rng(seed, self.trainer.device), self._use_capture_stream():
                if self.remaining_warmup_steps == 0 and self.trainer.execution.graph is None:
                    self._run_and_check_capturability()
                else:
                    self._run_eagerly()
        else:
            self.graph = self.graph or self._capture_graph()
            # A replay reads the generator's current seed and offset.
            with fork_seeded_rng(seed, self.trainer.device):
                self.graph.replay()
        if not self.captures_optimizer:
            self.trainer.apply_gradients(learning_rate)
        return self.static_loss.clone()

    def _run_eagerly(self) -> None:
        self.static_loss = self.trainer.compute_gradients(self.static_micro_batches)
        if self.captures_optimizer:
            self.trainer.apply_gradients(self.static_learning_rate)

    def _run_and_check_capturability(self) -> None:
        """Check an eager step, since a failed capture leaves the CUDA generator unusable."""
        cpu_rng_state = torch.get_rng_state()
        debug_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as records:  # Others recur in the other steps.
            warnings.filterwarnings("always", f".*{_SYNC_WARNING}")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._run_eagerly()
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
        has_synchronized = any(_SYNC_WARNING in str(record.message) for record in records)
        if has_synchronized or not torch.equal(cpu_rng_state, torch.get_rng_state()):
            self.is_capturable = False
            logger.info("This model's step depends on the CPU, so it runs without a CUDA graph.")

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        """DDP's hooks stay on the stream of its first step, so the warmup needs this stream too."""
        current_stream = torch.cuda.current_stream(self.trainer.device)
        self.stream.wait_stream(current_stream)
        with torch.cuda.stream(self.stream):
            yield
        current_stream.wait_stream(self.stream)

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # `destroy_process_group` blocks while a graph with collectives exists. This runs before it.
        atexit.register(_reset_graph, weakref.ref(graph))
        self.trainer.optimizer.zero_grad()  # The capture then allocates the gradients in its pool.
        for group in self.trainer.optimizer.param_groups:
            group["capturable"] = self.captures_optimizer
        cpu_rng_state = torch.get_rng_state()
        try:
            # The prefetch threads and NCCL's watchdog make CUDA calls during the capture.
            with (
                self._use_capture_stream(),
                torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"),
            ):
                self._run_eagerly()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # Ending a failed capture raises a second error, which does not name the cause.
            raise _make_capture_error(str(error.__context__ or error).splitlines()[0]) from error
        if not torch.equal(cpu_rng_state, torch.get_rng_state()):
            raise _make_capture_error("it draws random numbers on the CPU")
        return graph


def _make_capture_error(reason: str) -> CPCError:
    return CPCError(f"this model's step cannot be captured, so resume with `graph=False`: {reason}")


def _reset_graph(reference: weakref.ref[torch.cuda.CUDAGraph]) -> None:
    if graph := reference():
        graph.reset()
