"""Saving and loading a model checkpoint, which is `config.json` and `model.safetensors`.

Each file is written atomically, holds only data and is loaded strictly. A tensor file carries a
checksum in its metadata. `config.json` also lists the third-party plugins that the model needs, so
that loading can say how to get a missing one.
"""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from cpc.config.schema import Config, parse_config
from cpc.errors import CPCError
from cpc.model.network import PretrainingModule
from cpc.registry import ENGINE_PACKAGE, get_registry
from cpc.utils.files import atomic_write, read_json, write_json
from cpc.utils.settings import Component, Settings

CONFIG_FILENAME = "config.json"
WEIGHTS_FILENAME = "model.safetensors"
FORMAT, FORMAT_VERSION = "cpc-model", 1


def save_model(directory: Path, config: Config, network: PretrainingModule) -> None:
    """Write the two files that `cpc.load` needs."""
    save_config(directory, config)
    save_tensors(directory / WEIGHTS_FILENAME, network.state_dict())


def save_config(directory: Path, config: Config) -> None:
    """Write `config.json`, with its format version and the required plugins."""
    plugins = list_required_plugins(config)
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "plugins": plugins}
    write_json(directory / CONFIG_FILENAME, header | config.model_dump(mode="json"))


def load_config(directory: Path) -> Config:
    """Read and validate `config.json`.

    Raises:
        CPCError: If the file is missing, invalid or of another format version, or if a plugin that
            the model needs is not available.
    """
    path = directory / CONFIG_FILENAME
    if not directory.exists():
        is_hub_id = len(directory.parts) == 2 and not directory.is_absolute()
        hint = f" (a model on Hugging Face is written hf://{directory})" if is_hub_id else ""
        raise CPCError(f"{directory} is not a run: there is no such directory{hint}")
    if not path.is_file():
        raise CPCError(f"{directory} is not a run: it has no {CONFIG_FILENAME}")
    config_dict = read_json(path)
    if not isinstance(config_dict, dict) or config_dict.pop("format", None) != FORMAT:
        raise CPCError(f"{path} was not written by cpc")
    if (version := config_dict.pop("format_version", None)) != FORMAT_VERSION:
        raise CPCError(f"{path} has format version {version}, not {FORMAT_VERSION}: upgrade cpc")
    try:
        check_plugins_installed(config_dict.pop("plugins", []))
        return parse_config(config_dict)
    except CPCError as error:
        raise CPCError(f"{path}: {error}") from error
    except (KeyError, TypeError) as error:
        raise CPCError(f"{path} is damaged: {error!r}") from error


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write `tensors` atomically as a safetensors file, with their checksum in its metadata."""
    # safetensors rejects shared storage, and cuDNN stores an RNN's parameters in one buffer.
    copies = {key: t.detach().to("cpu", copy=True).contiguous() for key, t in tensors.items()}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(copies, {"checksum": compute_checksum(copies)}))


def load_tensors(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file to the CPU, or raise `CPCError` if it is missing or damaged."""
    try:
        content = path.read_bytes()
        tensors = safetensors.torch.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        verify_checksum(tensors, header.get("__metadata__"))
    except FileNotFoundError:
        raise CPCError(f"{path} is missing") from None
    except SafetensorError as error:
        raise CPCError(f"{path} is damaged: {error}") from error
    return tensors


def compute_checksum(tensors: Mapping[str, Tensor]) -> str:
    """Return the CRC-32 of the names, dtypes, shapes and bytes of contiguous CPU tensors."""
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(
                tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy(), crc
            )
    return f"{crc:08x}"


def verify_checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None) -> None:
    """Raise `SafetensorError` if `metadata` has a checksum that `tensors` do not match."""
    if metadata and "checksum" in metadata and metadata["checksum"] != compute_checksum(tensors):
        raise SafetensorError("its tensors do not match the checksum that was saved with them")


def load_weights(network: PretrainingModule, state_dict: Mapping[str, Tensor]) -> None:
    """Load `state_dict` strictly.

    Raises:
        CPCError: If a tensor is missing, unexpected or of another shape, a parameter is not finite,
            or a tower's buffer holds NaN. A buffer may hold infinity, as an attention mask does.
    """
    try:
        network.load_state_dict(state_dict)
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()
        raise CPCError(f"the saved weights do not fit {CONFIG_FILENAME}: {reason}") from error
    # A sum is finite only if every element is, and needs no temporary tensor.
    invalid = [name for name, p in network.named_parameters() if not p.detach().sum().isfinite()]
    for tower in network.towers:
        invalid += [n for n, t in tower.state_dict().items() if t.sum().isnan() and t.isnan().any()]
    if invalid:
        raise CPCError(f"the weights are damaged: {invalid[0]} holds NaN or infinity")


def iter_components(settings: object) -> Iterator[Component]:
    """Yield every registered component in `settings`, recursively."""
    if isinstance(settings, Component):
        yield settings
    if isinstance(settings, Settings | Mapping):
        for value in dict(settings).values():
            yield from iter_components(value)


def list_required_plugins(config: Config) -> list[dict[str, str]]:
    """Return the `kind`, `name`, `package` and `file` of each third-party component."""
    requirements = []
    for component in iter_components(config):
        entry = get_registry().find_entry(component.provides, component.name, config.input.name)
        if entry.plugin.package != ENGINE_PACKAGE:
            origin = {"package": entry.plugin.package, "file": entry.plugin.file}
            requirements.append({"kind": entry.kind, "name": entry.name} | origin)
    return requirements


def check_plugins_installed(requirements: Sequence[Mapping[str, str]]) -> None:
    """Raise a `CPCError` that says how to get the first required component that is missing."""
    failures = {plugin.package: reason for plugin, reason in get_registry().failures.items()}
    for entry in requirements:
        kind, name, package, file = (entry[key] for key in ("kind", "name", "package", "file"))
        if name in get_registry().list_names(kind):
            continue
        if package and package in failures:
            hint = f"the package {package} provides it, but failed to load ({failures[package]})"
        elif package:
            hint = f"install the package {package}"
        elif file:
            hint = f"call cpc.add_plugin({file!r}), or pass --plugin {file} to the command"
        else:
            hint = "call cpc.register with it first, or put it in a plugin file"
        raise CPCError(f"the model needs the {kind} {name!r}: {hint}")
