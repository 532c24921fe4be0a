"""The budget and the checkpoints of a recipe's custom training loop."""

import pickle
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from cpc.distributed.context import get_distributed_context
from cpc.errors import CPCError
from cpc.model.checkpoint import compute_checksum
from cpc.training.loop import CHECKPOINT_INTERVAL_SECONDS
from cpc.training.schedule import Budget, TrainState
from cpc.utils.files import atomic_write, hash_json
from cpc.utils.logging import logger

_CHECKPOINT_FILENAME = "cpc-loop-{}.pt"


class Stateful(Protocol):
    """A module, an optimizer or a scheduler."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state_dict: Any, /) -> object: ...


def get_checkpoint_path(directory: Path, loop_index: int) -> Path:
    """Return the checkpoint file of a recipe's `loop_index`-th loop."""
    return directory / _CHECKPOINT_FILENAME.format(loop_index)


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoint files that an interrupted recipe left in `directory`."""
    return [*directory.glob(_CHECKPOINT_FILENAME.format("*"))]


def remove_checkpoints(directory: Path) -> None:
    """Delete the checkpoints of a finished recipe, so that a rerun reads its data again."""
    for path in list_checkpoints(directory):
        path.unlink()


def iter_steps(
    budget: Budget, stateful: Mapping[str, Stateful], path: Path, arguments: Mapping[str, str]
) -> Iterator[tuple[int, float]]:
    """Yield each remaining step, with the completed fraction of `budget`.

    Args:
        budget: The length of the loop.
        stateful: The objects to save periodically and at the end. If empty, nothing is saved.
        path: The checkpoint file. It is restored only if `arguments` and the initial weights of
            the modules in `stateful` are unchanged.
        arguments: The other inputs of the loop.

    Raises:
        CPCError: If `path` is damaged.
    """
    modules = [value for value in stateful.values() if isinstance(value, torch.nn.Module)]
    weights = torch.nn.ModuleList(modules).state_dict()
    key = hash_json(
        arguments, compute_checksum({k: t.cpu().contiguous() for k, t in weights.items()})
    )
    state = TrainState(budget)
    if stateful and path.exists():
        _restore_checkpoint(path, key, state, stateful)
    saved_seconds = state.seconds
    start_time = time.monotonic() - state.seconds
    while state.completed_fraction < 1:
        yield state.step, state.completed_fraction
        state.step += 1
        state.seconds = time.monotonic() - start_time
        is_due = state.seconds >= saved_seconds + CHECKPOINT_INTERVAL_SECONDS
        if stateful and (is_due or state.completed_fraction >= 1):
            _save_checkpoint(path, key, state, stateful)
            saved_seconds = state.seconds


def _save_checkpoint(
    path: Path, key: str, state: TrainState, stateful: Mapping[str, Stateful]
) -> None:
    if get_distributed_context().is_rank_zero:
        state_dicts = {name: value.state_dict() for name, value in stateful.items()}
        with atomic_write(path) as file:
            torch.save((key, state.step, state.seconds, torch.get_rng_state(), state_dicts), file)


def _restore_checkpoint(
    path: Path, key: str, state: TrainState, stateful: Mapping[str, Stateful]
) -> None:
    try:
        saved_key, step, seconds, rng_state, state_dicts = torch.load(
            path, "cpu", weights_only=True
        )
    except (EOFError, OSError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
        raise CPCError(f"{path} is damaged: delete it to start from step 0") from error
    if saved_key != key:
        logger.info("%s has other arguments or initial weights: starting from step 0.", path)
        return
    for name, value in stateful.items():
        value.load_state_dict(state_dicts[name])
    torch.set_rng_state(rng_state)
    state.step = step
    state.seconds = seconds
    logger.info("Resuming from step %d.", step)
