"""Device selection, mixed precision, seeded random generators and CPU threads."""

import ctypes
import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.backends import cudnn

from cpc.distributed.context import read_torchrun_environment
from cpc.errors import CPCError
from cpc.utils.threads import configure_loaded_thread_pools

MAX_CPU_WORKERS = 4
"""Maximum number of threads that each run a network. Additional threads contend for the GIL."""
_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
"""Parameters of `mallopt`, from glibc's malloc.h."""


@dataclass(frozen=True)
class DeviceConfig:
    """A device, and the precision to compute in: `fp32`, `bf16` or `fp16`."""

    device: torch.device
    precision: str = "fp32"

    @classmethod
    def resolve(cls, device: str = "auto", precision: str = "fp32") -> DeviceConfig:
        """Validate the user's choices, and replace `auto` with concrete values.

        Args:
            device: A torch device name, or `auto` for a GPU if there is one.
            precision: `fp32`, `bf16`, `fp16`, or `auto` for 16 bits where that is faster.

        Raises:
            CPCError: The device is unavailable, or lacks instructions for the precision.
        """
        if precision not in ("auto", "fp32", *_AUTOCAST_DTYPES):
            raise CPCError(f"`precision={precision!r}` must be auto, fp32, bf16 or fp16")
        context = read_torchrun_environment()
        if device == "auto":
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            # No distributed backend can all-reduce gradients on MPS.
            supported = ("cuda", "mps") if context.world_size == 1 else ("cuda",)
            device = accelerator.type if accelerator and accelerator.type in supported else "cpu"
        if device == "cuda" and context.world_size > 1:
            device = f"cuda:{context.local_rank}"
        try:
            resolved = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = str(error).splitlines()[0].split(". ")[0]
            raise CPCError(f"cannot use `device={device!r}`: {reason}") from error
        configure_loaded_thread_pools()
        _configure_malloc()
        if precision == "fp16" and resolved.type != "cuda":
            raise CPCError(f"`precision='fp16'` is for CUDA GPUs: use auto or fp32 on {resolved}")
        if precision == "bf16" and _is_bfloat16_emulated(resolved):
            raise CPCError(
                f"`precision='bf16'` is only emulated on this {resolved.type.upper()} device, "
                "which is slower than `precision='fp32'`"
            )
        return cls(resolved, _get_fastest_precision(resolved) if precision == "auto" else precision)

    def autocast(self) -> AbstractContextManager[object]:
        """Return a context that enables automatic mixed precision, unless this is `fp32`."""
        dtype = _AUTOCAST_DTYPES.get(self.precision)
        return torch.autocast(self.device.type, dtype) if dtype else nullcontext()

    def use_device(self) -> AbstractContextManager[object]:
        """Return a context that sets the current CUDA device, which CUDA graphs and NCCL use."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    @contextmanager
    def enable_cudnn_benchmark(self) -> Iterator[None]:
        """Let cuDNN autotune its kernels, unless the caller has asked for deterministic ones.

        `cudnn.flags` is avoided here and in `disable_tf32`: it resets every other flag, and raises
        once the caller has set `fp32_precision`.
        """
        is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        with ExitStack() as exit_stack:
            if self.device.type == "cuda" and not (cudnn.benchmark or is_deterministic):
                exit_stack.callback(setattr, cudnn, "benchmark", False)
                cudnn.benchmark = True
            yield

    def disable_tf32(self) -> AbstractContextManager[object]:
        """Return a context without cuDNN's TF32, whose rounding makes features depend on shapes."""
        return _use_ieee_float32() if self.device.type == "cuda" else nullcontext()

    def __str__(self) -> str:
        dtype = _AUTOCAST_DTYPES.get(self.precision, torch.float32)
        return f"{self.device} in {str(dtype).removeprefix('torch.')}"


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators for the CPU and `device`, and restore their state on exit."""
    device_type = "mps" if device.type == "mps" else "cuda"
    devices = [device] if device.type == device_type else []
    with torch.random.fork_rng(devices, device_type=device_type):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield


@contextmanager
def translate_oom_error(hint: str) -> Iterator[None]:
    """Turn `torch.OutOfMemoryError` into a `CPCError` whose message ends with `hint`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise CPCError(f"the GPU ran out of memory: {hint}") from error


@contextmanager
def open_worker_pool(worker_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool whose workers may call `set_thread_count`.

    That call also changes torch's default for new threads, so the default is restored on exit.
    """
    thread_count = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(worker_count) as pool:
            yield pool
    finally:
        if worker_count > 1:
            torch.set_num_threads(thread_count)


def choose_worker_count(task_count: int) -> int:
    """Return the most workers for `task_count` tasks that leave the fewest threads unused."""
    thread_count = torch.get_num_threads()
    max_count = max(1, min(MAX_CPU_WORKERS, task_count))
    return max(range(max_count, 0, -1), key=lambda count: thread_count // count * count)


@contextmanager
def divide_threads(worker_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool whose workers, like the caller, each have an equal part of the intra-op threads.

    Idle workers sleep. Idle intra-op threads spin, which is slow if other programs need their core.
    """
    with open_worker_pool(worker_count) as pool:
        set_thread_count(max(1, torch.get_num_threads() // worker_count))  # Workers inherit it.
        yield pool


def set_thread_count(thread_count: int) -> None:
    """Set this thread's intra-op thread count if it differs, as that clears its kernel cache."""
    if torch.get_num_threads() != thread_count:
        torch.set_num_threads(thread_count)


@contextmanager
def _use_ieee_float32() -> Iterator[None]:
    """Set cuDNN's `fp32_precision` to `ieee`, and restore the caller's settings on exit.

    A level without a value inherits its parent's. The operators are set only if they override it,
    since assigning an inherited value back would stop later changes from reaching them.
    """
    backends: Any = torch.backends
    with ExitStack() as exit_stack:
        for level in (backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn):
            if (previous := level.fp32_precision) != "ieee":
                is_inherited = level is cudnn and previous == backends.fp32_precision
                restored = "none" if is_inherited else previous
                exit_stack.callback(setattr, level, "fp32_precision", restored)
                level.fp32_precision = "ieee"
        yield


def _is_bfloat16_emulated(device: torch.device) -> bool:
    if device.type == "cuda":
        return _get_fastest_precision(device) != "bf16"
    instruction_sets = "avx512_bf16", "amx_bf16", "bf16"  # The last is Arm's.
    return device.type == "cpu" and not any(map(torch.cpu.get_capabilities().get, instruction_sets))


def _get_fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        return "bf16" if capability >= (8, 0) else "fp16" if capability >= (7, 0) else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


@cache
def _configure_malloc() -> None:
    """Make glibc reuse large freed blocks, for the rest of the process.

    By default it returns them to the kernel, and the page faults take a third of a training step.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, 1)  # Only the main arena follows the thresholds.
        if not libc.mallopt(_M_MMAP_THRESHOLD, 64 << 20):
            libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The maximum in older versions.
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
