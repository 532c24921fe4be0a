"""The plugin registry: plugin discovery, and lookup of registered objects by kind and name.

Plugins come from the entry point group `cpc`, from a single file (`add_plugin`), or from the
caller's own code (`register`). Importing this module does not import torch.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import pluggy
lazy from pydantic import BeforeValidator

import cpc.plugin as hooks
from cpc.errors import CPCError
lazy from cpc.utils.files import find_local_imports
lazy from cpc.utils.settings import Component

ENGINE_PACKAGE = "cpc-engine"
COMPONENT_KINDS = ("frontend", "encoder", "context", "predictor", "objective", "augmentation")
READER_KINDS = ("label reader", "corpus reader", "pause finder")
EXTENSION_KINDS = (
    *("command", "exporter", "api", "training callback"),
    *("pretrained model", "external architecture", "backbone"),
)
KINDS = ("modality", *COMPONENT_KINDS, *READER_KINDS, *EXTENSION_KINDS)
"""Every kind except presets, whose kind depends on the modality (see `get_preset_kind`)."""


@dataclass(frozen=True)
class Plugin:
    """The origin of registry entries. With no `package` and no `file`, it is the caller's code."""

    name: str
    package: str = ""
    version: str = ""
    file: str = ""
    """The file name of a single-file plugin."""

    def __str__(self) -> str:
        return f"{self.name} ({self.package} {self.version})" if self.package else self.name


@dataclass(frozen=True)
class RegistryEntry:
    """One object that a plugin provides under a kind and a name."""

    kind: str
    name: str
    target: object = field(compare=False)
    """The object itself, or a `"module:attribute"` reference to it."""
    plugin: Plugin

    def __post_init__(self) -> None:
        if self.kind not in KINDS and not self.kind.endswith(get_preset_kind("")):
            kinds = ", ".join([*KINDS, get_preset_kind("MODALITY")])
            raise CPCError(f"`kind={self.kind!r}` must be one of: {kinds}")

    def load_target(self) -> Any:
        """Return the target, importing it if it is a reference. Raises `CPCError` on failure."""
        try:
            return resolve_name(self.target) if isinstance(self.target, str) else self.target
        except (Exception, SystemExit) as error:
            description = f"the {self.kind} {self.name!r} of {self.plugin}"
            raise CPCError(f"cannot load {description}: {format_exception(error)}") from error


class Registry:
    """The entries of all loaded plugins.

    Attributes:
        entries: The entries of each kind, in registration order.
        failures: The error message of each plugin that failed to load.
    """

    def __init__(self) -> None:
        self.entries: dict[str, list[RegistryEntry]] = defaultdict(list)
        self.failures: dict[Plugin, str] = {}

    def load_plugin(self, plugin: Plugin, import_module: Callable[[], object]) -> None:
        """Import a plugin and call its hooks, replacing the entries that it had before.

        If the import or a hook raises, the plugin gets no entries and is recorded in `failures`.
        """
        self.failures.pop(plugin, None)
        for entries in self.entries.values():
            entries[:] = [entry for entry in entries if entry.plugin != plugin]
        try:
            new_entries = _collect_entries(plugin, import_module())
        except (Exception, SystemExit) as error:
            self.failures[plugin] = format_exception(error)
            return
        for entry in new_entries:
            self.register(entry)

    def register(self, entry: RegistryEntry) -> None:
        """Add `entry`, replacing any with the same kind, name and plugin."""
        self.entries[entry.kind] = [*(e for e in self.entries[entry.kind] if e != entry), entry]

    def list_names(self, kind: str) -> list[str]:
        """Return the sorted names that are registered under `kind`."""
        return sorted({entry.name for entry in self.entries[kind]})

    def group_by_plugin(self) -> dict[Plugin, list[RegistryEntry]]:
        """Return the entries of each plugin. Entries of one kind are adjacent."""
        entries_by_plugin = defaultdict(list)
        for entries in self.entries.values():
            for entry in entries:
                entries_by_plugin[entry.plugin].append(entry)
        return dict(entries_by_plugin)

    def find_entry(self, kind: str, name: str, modality: str | None = None) -> RegistryEntry:
        """Return the entry with this kind and name.

        If several plugins register the name, the plugin that provides `modality` has priority.

        Raises:
            CPCError: No plugin registers the name, or it remains ambiguous.
        """
        candidates = [entry for entry in self.entries[kind] if entry.name == name]
        modality_plugins = {e.plugin for e in self.entries["modality"] if e.name == modality}
        candidates = [e for e in candidates if e.plugin in modality_plugins] or candidates
        if not candidates:
            failures = "".join(f"; plugin {p} failed: {text}" for p, text in self.failures.items())
            names = ", ".join(self.list_names(kind)) or "none"
            raise CPCError(f"no {kind} is named {name!r} (installed: {names}{failures})")
        if len(candidates) > 1:
            plugins = " and ".join(str(entry.plugin) for entry in candidates)
            raise CPCError(f"the plugins {plugins} both register the {kind} {name!r}")
        return candidates[0]

    def load_target(self, kind: str, name: str, modality: str | None = None) -> Any:
        """Return the imported target of `find_entry(kind, name, modality)`."""
        return self.find_entry(kind, name, modality).load_target()


@cache
def get_registry() -> Registry:
    """Return the process-wide registry, loading the installed plugins on the first call."""
    registry = Registry()
    for point in entry_points(group="cpc"):
        metadata = point.dist.metadata if point.dist else {"Name": "", "Version": ""}
        registry.load_plugin(Plugin(point.name, metadata["Name"], metadata["Version"]), point.load)
    return registry


def register(kind: str, name: str, target: object) -> None:
    """Register an object for the rest of this process. A second call with its name replaces it.

    Args:
        kind: `"modality"`, a component kind such as `"encoder"`, or `"MODALITY preset"`.
        name: The name that selects it, as in the setting `encoder.name`.
        target: The class or preset, or a `"module:attribute"` reference to it.

    Raises:
        CPCError: `kind` is unknown.
    """
    get_registry().register(RegistryEntry(kind, name, target, Plugin("cpc.register")))


def add_plugin(file: str | os.PathLike[str]) -> Plugin:
    """Run a single-file plugin and call its hooks.

    A second call reloads the file, and the modules that it imports from its own directory.

    Args:
        file: The Python file that defines the hooks.

    Raises:
        CPCError: The file cannot be run, or it registers nothing.
    """
    registry = get_registry()
    plugin = Plugin(os.path.relpath(file), file=Path(file).name)
    registry.load_plugin(plugin, partial(_import_plugin_file, Path(file).resolve()))
    if plugin in registry.failures:
        raise CPCError(f"cannot load the plugin {file}: {registry.failures.pop(plugin)}")
    return plugin


def get_preset_kind(modality: str) -> str:
    """Return the registry kind of the presets for `modality`."""
    return f"{modality} preset"


def get_component_class(kind: str, name: str, modality: str | None = None) -> Any:
    """Return the settings class of a registered modality or model component.

    Raises:
        CPCError: It is not registered, has the wrong base class, or is abstract.
    """
    target = get_registry().load_target(kind, name, modality)
    if not (isinstance(target, type) and issubclass(target, Component) and target.provides == kind):
        raise CPCError(f"the {kind} {name!r} does not derive from cpc.kit's class for that kind")
    if missing := sorted(target.__abstractmethods__):
        raise CPCError(f"the {kind} {name!r} must define {', '.join(missing)}")
    return target


def resolve_component(kind: str, value: Any, modality: str | None) -> Any:
    """Convert `{"name": ..., **settings}` to that component's settings. Other values pass as is."""
    if not isinstance(value, Mapping):
        return value
    component_class = get_component_class(kind, value.get("name", ""), modality)
    return component_class.model_validate(value, context=modality)


def make_component_validator(kind: str) -> BeforeValidator:
    """Return a pydantic validator for a field that holds a component of `kind`.

    The validation context must be the name of the modality in use.
    """
    return BeforeValidator(lambda value, info: resolve_component(kind, value, info.context))


def format_exception(error: BaseException) -> str:
    """Return the message of `error`, prefixed with its type unless it is a `CPCError`."""
    return str(error) if isinstance(error, CPCError) else f"{type(error).__name__}: {error}"


def _collect_entries(plugin: Plugin, module: object) -> list[RegistryEntry]:
    """Call the hooks in `module` and return what they register."""
    if (version := getattr(module, "CONTRACT", hooks.CONTRACT)) != hooks.CONTRACT:
        raise CPCError(f"it is for contract {version}, but this cpc has CONTRACT={hooks.CONTRACT}")
    entries: list[RegistryEntry] = []

    def add_entry(kind: str, name: str, target: object) -> None:
        entries.append(RegistryEntry(kind, name, target, plugin))

    manager = pluggy.PluginManager("cpc")
    manager.add_hookspecs(hooks)
    manager.register(module, plugin.name)
    manager.check_pending()
    manager.hook.register_modalities(register=partial(add_entry, "modality"))
    manager.hook.register_components(register=add_entry)
    manager.hook.register_presets(
        register=lambda modality, *args: add_entry(get_preset_kind(modality), *args)
    )
    if not entries:
        raise CPCError("it registers nothing: implement a hook such as register_modalities")
    return entries


def _import_plugin_file(path: Path) -> ModuleType:
    """Execute the source. Cached bytecode would miss an edit within a second of the last one."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    for name in find_local_imports(path):
        sys.modules.pop(name, None)
    module = ModuleType("cpc_plugin_" + path.stem.replace(".", "_"))
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
