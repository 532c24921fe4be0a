"""Reading of CPC_audio checkpoints as data, without running any code that they name.

The published checkpoints use torch's legacy format, from before version 1.6. `torch.load` opens
that format only with `weights_only=False`, which lets the pickle call anything. The unpickler here
builds only plain values and tensor descriptions, and the tensors are created after it has finished.

A legacy file has five pickles: a magic number, a version, system information, the saved value and
the keys of its storages. Each storage follows as its element count in eight bytes and its elements.
"""

import pickle
import re
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from cpc.kit import CPCError, read_json

_ARGUMENTS_FILENAME = "checkpoint_args.json"
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_TYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_STORAGE_DTYPES = {f"{name}Storage": dtype for name, dtype in _TYPES.items()}


class _TensorView(NamedTuple):
    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _TensorView(*arguments[:4])
            case "torch", _ if name in _STORAGE_DTYPES:
                return name
        raise pickle.UnpicklingError(f"the global {module}.{name} is not allowed")

    def persistent_load(self, pid: Any) -> Any:
        _, kind, key, _, _, view = pid
        if view is not None:
            raise pickle.UnpicklingError("storage views (torch < 1.0) are not supported")
        self.dtypes[key] = getattr(torch, _STORAGE_DTYPES[kind])
        return key


def load_legacy_checkpoint(file: BinaryIO) -> object:
    """Return the saved value. Only tensors that are nested in dictionaries alone are restored."""
    if _RestrictedUnpickler(file).load() != _LEGACY_MAGIC_NUMBER:
        raise pickle.UnpicklingError("the magic number is not torch's")
    for _ in range(2):
        _RestrictedUnpickler(file).load()
    unpickler = _RestrictedUnpickler(file)
    saved = unpickler.load()
    storages = {}
    for key in _RestrictedUnpickler(file).load():
        dtype = unpickler.dtypes[key]
        length = int.from_bytes(file.read(8), "little")
        content = bytearray(file.read(length * dtype.itemsize))
        storages[key] = torch.frombuffer(content, dtype=dtype, count=length)

    def restore_tensors(value: object) -> object:
        if isinstance(value, _TensorView):  # torch checks that the view lies within its storage.
            return storages[value.key].as_strided(value.shape, value.strides, value.offset)
        return (
            {k: restore_tensors(v) for k, v in value.items()} if isinstance(value, dict) else value
        )

    return restore_tensors(saved)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's unvalidated arguments and its state dicts."""

    path: Path
    arguments: Any
    weights: dict[str, Tensor]
    criterion: dict[str, Tensor]
    """The state dict of the training criterion, which is empty in the torch.hub format."""


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a torch.hub file, a `checkpoint_N.pt`, or the last epoch in a training directory."""
    path = _find_latest_checkpoint(path) if path.is_dir() else path
    match _load_weights_only(path):
        case {"config": arguments, "weights": weights}:
            return Checkpoint(path, arguments, _validate_state_dict(weights, path), {})
        case {"gEncoder": weights, **rest}:
            args_path = path.with_name(_ARGUMENTS_FILENAME)
            if not args_path.is_file():
                raise CPCError(f"{path} needs its run's {_ARGUMENTS_FILENAME} in its directory")
            criterion = _validate_state_dict(rest.get("cpcCriterion") or {}, path)
            return Checkpoint(
                path, read_json(args_path), _validate_state_dict(weights, path), criterion
            )
    raise CPCError(f"{path} is not from CPC_audio: it lacks the keys config, weights and gEncoder")


def _find_latest_checkpoint(directory: Path) -> Path:
    """Return the checkpoint of the last epoch, or else the directory's only `.pt` file."""
    files = list(directory.glob("*.pt"))
    matches = (re.fullmatch(r"checkpoint_(\d+)", path.stem) for path in files)
    if epochs := {int(m[1]): path for m, path in zip(matches, files, strict=True) if m}:
        return epochs[max(epochs)]
    if len(files) != 1:
        raise CPCError(f"{directory} has no checkpoint_N.pt: pass the checkpoint's path")
    return files[0]


def _load_weights_only(path: Path) -> object:
    with path.open("rb") as file:
        try:
            if not file.peek().startswith(b"PK"):
                return load_legacy_checkpoint(file)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # A corrupt pickle can raise anything.
            raise CPCError(
                f"{path} is corrupt, is not a checkpoint, or holds more than tensors and plain "
                "values, which could run code"
            ) from error


def _validate_state_dict(weights: object, path: Path) -> dict[str, Tensor]:
    if not isinstance(weights, dict) or not all(
        isinstance(name, str) and isinstance(weight, Tensor) for name, weight in weights.items()
    ):
        raise CPCError(f"{path} has a state dict with entries other than named tensors")
    return weights
