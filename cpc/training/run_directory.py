"""The run directory: its lock, its checkpoints, its experiment file and its corpus manifest.

Only rank 0 reads or writes it.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from itertools import batched, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from cpc.config import experiment
from cpc.config.schema import flatten_settings
from cpc.data.cache.sources import Clip
from cpc.data.corpus.items import Data
from cpc.errors import CPCError
from cpc.model import checkpoint
from cpc.model.model import Model
from cpc.training.datasets import TrainValidSplit
from cpc.training.schedule import Budget, TrainState
from cpc.training.trainer import Trainer
from cpc.utils.data_options import get_data_options
from cpc.utils.files import atomic_write, hash_json, lock_directory, read_json
from cpc.utils.logging import logger
from cpc.utils.strings import format_count, format_truncated_list

CORPUS_FILENAME = "corpus.json"
TENSORBOARD_DIRECTORY = "tensorboard"
LATEST_STATE_FILENAME = "resume/latest.safetensors"
BEFORE_DECAY_STATE_FILENAME = "resume/before-decay.safetensors"
_IDENTITY_KEYS = "sha256", "group", "part", "start", "end"
"""The manifest keys that identify an item. Its id and path are omitted, so it may be moved."""
_INPUT_ARGUMENTS = "data", "preset", "init", "teacher", "settings"
_iter_chunks = partial(batched, n=10_000)


@dataclass
class RunDirectory:
    """Saves and restores the checkpoints of `trainer` under `path`."""

    path: Path
    trainer: Trainer
    _experiment_fields: dict[str, Any] = field(default_factory=dict, init=False)

    @contextmanager
    def lock_and_validate(self, data: Data, split: TrainValidSplit) -> Iterator[None]:
        """Hold the directory's lock, and record the settings and the corpus of a new run.

        Raises:
            CPCError: Another job holds the lock, or the run has different settings or data.
        """

        def acquire_lock() -> None:
            exit_stack.enter_context(lock_directory(self.path))
            if (self.path / LATEST_STATE_FILENAME).exists():
                # Report both, since a change to either can cause a change to the other.
                mismatches = describe_corpus_mismatch(self.path, split), self._diff_settings()
                if description := ", and ".join(filter(None, mismatches)):
                    raise self._make_mismatch_error(f"was started {description}")
            elif (self.path / checkpoint.WEIGHTS_FILENAME).exists():
                raise self._make_mismatch_error("holds a model but no state to resume from")
            else:
                checkpoint.save_config(self.path, split.config)
                write_corpus_manifest(self.path, data, split)

        with ExitStack() as exit_stack:
            self.trainer.distributed_context.run_on_rank_zero(acquire_lock)
            yield

    def restore_or_initialize(self, budget: Budget | None, default: Budget) -> TrainState:
        """Load the checkpoint to resume from into the trainer of every rank, if there is one.

        If `budget` is None, an existing run keeps its budget and a new run gets `default`.
        """
        context = self.trainer.distributed_context
        state = context.run_on_rank_zero(lambda: self._select_state(budget, default))
        self.trainer.broadcast_state()
        return state

    def save_experiment(
        self,
        arguments: Mapping[str, Any],
        split: TrainValidSplit,
        state: TrainState,
        sources: Sequence[Model | None],
    ) -> None:
        """Write `experiment.toml`, and warn if a repeat of such a file has other inputs.

        Args:
            arguments: The arguments of `cpc.train`.
            split: The data that they selected.
            state: The progress, whose budget may be a default or that of an earlier call.
            sources: The models whose weights the run reads.
        """
        config = self.trainer.config
        resolved = {"seed": config.training.seed, **get_data_options()}
        fields = experiment.describe_experiment({**arguments, **resolved})
        fields["digests"] = {"data": _hash_corpus(split)}
        source_digests = [source.digest() for source in sources if source]
        source_digests += filter(None, [getattr(config.objective, "teacher", None)])
        if source_digests:
            fields["digests"]["weights"] = hash_json(source_digests)
        if arguments["config"]:
            _warn_of_changed_inputs(arguments["config"], fields)
        self._experiment_fields = fields
        self.update_experiment(state)

    def update_experiment(self, state: TrainState) -> None:
        """Write the arguments of `save_experiment` with the effective budget of `state`."""
        config = self.trainer.config
        budget = state.effective_budget
        fields = self._experiment_fields | asdict(budget)
        threads = format_count(torch.get_num_threads(), "thread")
        comments = [
            f"Repeat this run with: cpc train --config {experiment.EXPERIMENT_FILENAME} --out NEW",
            f"cpc {version('cpc-engine')} and torch {torch.__version__} trained it on "
            f"{self.trainer.device_config}, with {threads} and a world size of "
            f"{self.trainer.distributed_context.world_size}.",
        ]
        if "data" not in fields:
            comments.append("Its data was in memory, so a repeat needs that data again.")
        if budget != state.budget:
            comments.append(f"Its budget of {state.budget} allowed {budget}.")
        elif budget.minutes:
            comments.append("A budget in minutes follows the clock. Only steps repeat bit for bit.")
        origins = {p["package"] or p["file"] for p in checkpoint.list_required_plugins(config)}
        comments += [f"It needs the plugin {origin}." for origin in sorted(origins) if origin]
        experiment.write_experiment(self.path / experiment.EXPERIMENT_FILENAME, fields, comments)

    def save_checkpoint(self, state: TrainState) -> None:
        """Write the model's weights and the resume state, each with an atomic rename."""
        # The weights are written first, so that a crash between the two only repeats work.
        if state.finished or not state.extending:
            state_dict = self.trainer.network.state_dict()
            checkpoint.save_tensors(self.path / checkpoint.WEIGHTS_FILENAME, state_dict)
        self._save_state(state)

    def save_state_before_decay(self, state: TrainState) -> None:
        """Write the state from which a larger budget resumes. Every rank calls this."""
        context = self.trainer.distributed_context
        context.run_on_rank_zero(lambda: self._save_state(state, BEFORE_DECAY_STATE_FILENAME))

    def _select_state(self, budget: Budget | None, default: Budget) -> TrainState:
        if not (self.path / LATEST_STATE_FILENAME).exists():
            if budget is None:
                logger.info("Training for the default of %s: set `minutes` or `steps`.", default)
            state = TrainState(budget or default)
            self._save_state(state)
            return state
        state = self._load_latest_state()
        if budget and _is_larger_budget(budget, state):
            extending = state.finished or state.extending
            if state.decaying:
                state = self._load_state(BEFORE_DECAY_STATE_FILENAME)
            state = TrainState(budget, state.step, state.seconds, extending=extending)
            self._save_state(state)
            logger.info("The budget is larger: resuming from step %d, before decay.", state.step)
        elif not state.finished:
            if budget and budget not in (state.budget, state.effective_budget):
                if budget.get_completed_fraction(state) >= 1:
                    hint = "raise `steps` or `minutes`"
                    raise CPCError(f"{self.path} is already past {budget}: {hint}")
                state.budget = budget
                state.total_steps = None
            logger.info("Resuming from step %d.", state.step)
        return state

    def _save_state(self, state: TrainState, filename: str = LATEST_STATE_FILENAME) -> None:
        """Write weights, optimizer state and progress to one file, which one rename commits."""
        progress = torch.tensor(list(json.dumps(asdict(state)).encode()), dtype=torch.uint8)
        tensors = self.trainer.state_dict() | {"progress": progress}
        checkpoint.save_tensors(self.path / filename, tensors)

    def _load_state(self, filename: str) -> TrainState:
        """Load a resume file into the trainer. Raise `CPCError` if it is missing or damaged."""
        hint = f"restore it from a backup, or start a new run with `init='{self.path}'`"
        try:
            tensors = checkpoint.load_tensors(self.path / filename)
            state = _decode_state(tensors.pop("progress"))
            self.trainer.load_state_dict(tensors)
            return state
        except CPCError as error:
            raise CPCError(f"cannot resume: {error}: {hint}") from error
        except (KeyError, TypeError, ValueError) as error:
            raise CPCError(f"cannot resume: {self.path / filename} is damaged: {hint}") from error

    def _load_latest_state(self) -> TrainState:
        """Load the newest intact resume file, and repair a missing or damaged model file."""
        try:
            state = self._load_state(LATEST_STATE_FILENAME)
        except CPCError:
            if not (self.path / BEFORE_DECAY_STATE_FILENAME).exists():
                raise
            state = self._load_state(BEFORE_DECAY_STATE_FILENAME)
            state.extending = True  # The model file is newer, so it stays until the run finishes.
            path = self.path / LATEST_STATE_FILENAME
            logger.warning("%s is damaged, so the checkpoint before decay is used.", path)
        if state.finished or state.extending:  # Otherwise the next checkpoint rewrites the model.
            try:
                checkpoint.load_tensors(self.path / checkpoint.WEIGHTS_FILENAME)
            except CPCError as error:
                logger.warning("%s. It is restored from step %d.", error, state.step)
                state.extending = False
                self.save_checkpoint(state)
        return state

    def _diff_settings(self) -> str | None:
        """Describe how the trainer's settings differ from the saved ones, or return None."""
        old = {key: value for key, value, _ in flatten_settings(checkpoint.load_config(self.path))}
        new = {key: value for key, value, _ in flatten_settings(self.trainer.config)}
        changed_keys = [key for key in old | new if not _is_same_value(old.get(key), new.get(key))]
        lines = [f"{key} was {old.get(key)}, is {new.get(key)}" for key in changed_keys]
        return f"with other settings ({format_truncated_list(lines, 12)})" if lines else None

    def _make_mismatch_error(self, reason: str) -> CPCError:
        return CPCError(f"{self.path} {reason}: use another `out`")


def read_train_state(directory: Path) -> TrainState | None:
    """Return a run's progress without loading its weights, or None if that cannot be read."""
    errors = OSError, SafetensorError, KeyError, TypeError, ValueError
    with suppress(*errors), safe_open(directory / LATEST_STATE_FILENAME, "pt") as file:
        return _decode_state(file.get_tensor("progress"))
    return None


def read_data_path(directory: Path) -> str | None:
    """Return the path of a run's training data from the manifest's first line, if it has one."""
    with suppress(OSError, KeyError, ValueError), (directory / CORPUS_FILENAME).open("rb") as file:
        path: str | None = json.loads(file.readline().rstrip(b",\r\n") + b"}")["data"]
        return path
    return None


def write_corpus_manifest(directory: Path, data: Data, split: TrainValidSplit) -> None:
    """Write `corpus.json` in chunks, which bounds memory use.

    The file starts with a digest, so an unchanged corpus is recognized without parsing the rest.
    """
    data_path = os.path.abspath(data) if isinstance(data, str | os.PathLike) else None
    with atomic_write(directory / CORPUS_FILENAME) as file:
        file.write(json.dumps({"digest": _hash_corpus(split), "data": data_path})[:-1].encode())
        for name, clips in _get_sections(split).items():
            file.write(f',\n"{name}": ['.encode())
            for index, rows in enumerate(_iter_chunks(_iter_rows(clips, split))):
                file.write((",\n" * bool(index) + json.dumps(rows)[1:-1]).encode())
            file.write(b"]")
        file.write(b"}\n")


def describe_corpus_mismatch(directory: Path, split: TrainValidSplit) -> str | None:
    """Describe how `split` differs from the saved manifest, or return None if it does not."""
    with (directory / CORPUS_FILENAME).open("rb") as file:
        if _hash_corpus(split).encode() in file.read(64):
            return None
    manifest = read_json(directory / CORPUS_FILENAME)
    old, new = [], []
    for name, clips in _get_sections(split).items():
        old += [_identify_row(name, row) for row in manifest.get(name, [])]
        new += [_identify_row(name, row) for row in _iter_rows(clips, split)]
    count_change = Counter(identity for identity, _ in new)
    count_change.subtract(identity for identity, _ in old)
    removed = dict.fromkeys(item_id for identity, item_id in old if count_change[identity] < 0)
    added = dict.fromkeys(item_id for identity, item_id in new if count_change[identity] > 0)
    ids_by_kind = {
        "changed": sorted(removed.keys() & added.keys()),
        "added": [item_id for item_id in added if item_id not in removed],
        "removed": [item_id for item_id in removed if item_id not in added],
    }
    description = "; ".join(
        f"{format_count(len(ids), 'item')} {kind}: {format_truncated_list(ids, 3)}"
        for kind, ids in ids_by_kind.items()
        if ids
    )
    return f"on another corpus ({description or 'the same items in another order'})"


def _is_larger_budget(budget: Budget, state: TrainState) -> bool:
    if budget.minutes and state.budget.minutes:  # A run may end shortly before or after its time.
        return budget.minutes > state.budget.minutes and budget.get_completed_fraction(state) < 1
    return budget.get_completed_fraction(state) < min(1, state.completed_fraction)


def _decode_state(progress: torch.Tensor) -> TrainState:
    fields = json.loads(bytes(progress.tolist()))
    return TrainState(**fields | {"budget": Budget(**fields["budget"])})


def _is_same_value(old: object, new: object) -> bool:
    """Compare settings. `experiment.toml` has the absolute form of a relative path."""
    if isinstance(old, str) and isinstance(new, str) and os.path.isabs(new) > os.path.isabs(old):
        components = tuple(name for name in Path(old).parts if name != os.pardir)
        return bool(components) and Path(new).parts[-len(components) :] == components
    return old == new


def _warn_of_changed_inputs(path: str | Path, fields: Mapping[str, Any]) -> None:
    """Compare the digests in `fields` with those in `path`, unless a flag replaced an input."""
    earlier = experiment.read_experiment(path)
    if any(earlier.get(k) != fields.get(k) for k in _INPUT_ARGUMENTS):
        return
    for key, name in {"data": "training data", "weights": "initial model or teacher"}.items():
        if earlier.get("digests", {}).get(key) not in (None, fields["digests"].get(key)):
            logger.warning("The %s is not that of the run that wrote %s.", name, path)


def _get_sections(split: TrainValidSplit) -> dict[str, list[Clip]]:
    """Return the clips under each key of the manifest."""
    sections = {"train": split.train, "valid": split.valid}
    if split.partners:
        for name in ("train", "valid"):
            sections[f"{name} partners"] = [split.partners[clip.item.id] for clip in sections[name]]
    return sections


def _iter_rows(clips: Sequence[Clip], split: TrainValidSplit) -> Iterator[dict[str, Any]]:
    """Yield one manifest row per item. It spans all the clips that pauses split the item into."""
    rate = split.config.input.rate
    for _, item_clips in groupby(clips, key=attrgetter("item.id")):
        first, *rest = item_clips
        start, end = first.get_time_range(rate)
        yield {
            "id": first.item.id,
            "sha256": first.source.source_digest,
            "group": first.item.group,
            "part": first.item.recording_index,
            "start": start,
            "end": rest[-1].get_time_range(rate)[1] if rest else end,
        }


def _identify_row(section: str, row: dict[str, Any]) -> tuple[tuple[object, ...], str]:
    """Return a row's content-based identity, and its item id for messages."""
    return (section, *(row[key] for key in _IDENTITY_KEYS)), row["id"]


def _hash_corpus(split: TrainValidSplit) -> str:
    """Hash every attribute that the values of `_IDENTITY_KEYS` derive from."""
    json_fields = [*map(attrgetter, ("source.source_digest", "item.group", "item.recording_index"))]
    float_fields = [*map(attrgetter, ("item.start", "offset", "length"))]
    digest = hashlib.sha256()
    for name, clips in _get_sections(split).items():
        for chunk in _iter_chunks(clips):
            digest.update(json.dumps([name, *([*map(get, chunk)] for get in json_fields)]).encode())
            digest.update(np.array([[*map(get, chunk)] for get in float_fields], "<f8").tobytes())
    return digest.hexdigest()[:32]
