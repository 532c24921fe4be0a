"""`experiment.toml`: the arguments of `cpc.train` as one file.

TOML has no null, so a setting of None is the string `"null"`, as it is on the command line.
"""

import inspect
import os
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import to_jsonable_python
lazy import tomlkit

from cpc.config.presets import merge_overrides, unflatten_keys
from cpc.errors import CPCError
from cpc.utils.files import atomic_write

EXPERIMENT_FILENAME = "experiment.toml"
_OPTIONAL_PATH_KEYS = "init", "teacher", "root"
"""Arguments that are a path if it exists, and otherwise a name such as `pretrained:NAME`."""
_PATH_SETTING_NAMES = "from", "folder", "directory", "file", "path"
_SEED_SETTING = "training.seed"


class Experiment(BaseModel):
    """The schema of the file. Every field but `digests` is an argument of `cpc.train`."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    modality: str | None = None
    data: str | list[str] | None = None
    out: str | None = None
    encoding: str | None = None
    path_column: str | None = None
    root: str | None = None
    name_pattern: str | None = None
    sample_rate: float | None = None
    columns: list[str] | None = None
    preset: str | None = None
    init: str | None = None
    teacher: str | None = None
    steps: int | None = None
    minutes: float | None = None
    seed: int | None = None
    device: str | None = None
    precision: str | None = None
    accumulate: int | None = None
    recompute: bool | None = None
    compile: bool | None = None
    graph: bool | None = None
    settings: dict[str, Any] = {}
    digests: dict[str, str] = {}
    """Hashes of the inputs of the run that wrote the file, under `data` and `weights`."""


def read_experiment(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the keys of a file, with dotted `settings`, and paths resolved from its directory.

    Raises:
        CPCError: If the file cannot be read, or has an unknown key or a value of the wrong type.
    """
    try:
        document = tomllib.loads(Path(path).read_text("utf-8-sig"))
        fields = Experiment.model_validate(document).model_dump(exclude_unset=True)
    except OSError as error:
        raise CPCError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        details = error.errors()[0]
        key, value = details["loc"][0], details["input"]
        if details["type"] != "extra_forbidden":
            raise CPCError(f"{path}: {key}: {details['msg']}, not {value!r}") from None
        names = ", ".join(Experiment.model_fields)
        hint = f"use [settings.{key}]" if isinstance(value, dict) else f"the keys are {names}"
        raise CPCError(f"{path} has the unknown key {key}: {hint}") from None
    except ValueError as error:
        raise CPCError(f"{path} is not valid TOML: {error}") from error
    settings = {key: _decode_null(value) for key, value in _flatten(fields.get("settings", {}))}
    return _resolve_paths(fields | {"settings": settings}, Path(path).parent)


def describe_experiment(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert arguments of `cpc.train` to the form that `read_experiment` returns.

    `out` is omitted, since a repeat needs a new directory. So is `data` if it is in memory.
    """
    fields: dict[str, Any] = {k: arguments.get(k) for k in Experiment.model_fields if k != "out"}
    for key in _OPTIONAL_PATH_KEYS:
        for attribute in ("reference", "folder"):  # A `Model` is replaced by what loads it.
            fields[key] = getattr(fields[key], attribute, fields[key])
    sources = fields["data"] if isinstance(fields["data"], list | tuple) else [fields["data"]]
    if not all(isinstance(source, str | os.PathLike) for source in sources):
        fields["data"] = None
    fields["settings"] = unflatten_keys(fields["settings"] or {}, fields["modality"])
    fields = to_jsonable_python(fields, fallback=_convert_to_builtin)
    fields = {k: v for k, v in fields.items() if v not in (None, []) and v is not False}
    fields["settings"] = {k: v for k, v in _flatten(fields["settings"]) if k != _SEED_SETTING}
    return _resolve_paths(fields, Path())


def write_experiment(path: Path, fields: Mapping[str, Any], comments: Sequence[str]) -> None:
    """Write what `describe_experiment` returns, below one line for each of `comments`."""
    fields = {key: fields[key] for key in Experiment.model_fields if fields.get(key) is not None}
    settings = {key: _encode_null(value) for key, value in fields["settings"].items()}
    header = "".join(f"# {' '.join(comment.splitlines())}\n" for comment in comments)
    text = header + "\n" + tomlkit.dumps({**fields, "settings": unflatten_keys(settings)})
    with atomic_write(path) as file:
        file.write(text.encode(errors="replace"))


def override_experiment(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments in `fields`, with `overrides` applied. None overrides nothing."""
    overrides = {key: value for key, value in overrides.items() if value is not None}
    modality = overrides.get("modality", fields.get("modality"))
    old, new = (unflatten_keys(each.get("settings", {}), modality) for each in (fields, overrides))
    replaced = {"digests"}
    if overrides.keys() & {"steps", "minutes"}:
        replaced |= {"steps", "minutes"}
    if _SEED_SETTING in dict(_flatten(new)):
        replaced.add("seed")
    if isinstance(overrides.get("data"), str | os.PathLike):
        replaced.add("sample_rate")
    retained = {key: value for key, value in fields.items() if key not in replaced}
    return retained | overrides | {"settings": merge_overrides(old, new, modality)}


def with_experiment_file[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `cpc.train`, so that the file `config` supplies the arguments that a call omits."""

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        arguments: Any = inspect.signature(function).bind(*args, **kwargs).arguments
        if path := arguments.get("config"):
            arguments = override_experiment(read_experiment(path), arguments)
        for name in ("modality", "data", "out"):
            if arguments.get(name) is None:
                raise CPCError(f"pass `{name}`" + (f", which {path} does not set" if path else ""))
        return function(**arguments)  # type: ignore[call-arg]

    return call_function


def _flatten(sections: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield dotted keys with their values. An empty section is a value: it enables a component."""
    for name, value in sections.items():
        key = prefix + name.replace("-", "_")
        if isinstance(value, Mapping) and value:
            yield from _flatten(value, f"{key}.")
        else:
            yield key, value


def _resolve_paths(fields: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Return `fields` with the paths that are relative to `directory` made absolute."""

    def resolve_path(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(resolve_path, value)]
        return os.path.abspath(directory / os.path.expanduser(value))

    def resolve_if_exists(value: Any) -> Any:
        is_relative = isinstance(value, str) and value and not value.startswith("~")
        return resolve_path(value) if is_relative and os.path.exists(directory / value) else value

    resolved = {**fields, "settings": dict(fields["settings"])}
    for key in fields.keys() & {"data", "out"}:
        resolved[key] = resolve_path(fields[key])
    for key in fields.keys() & _OPTIONAL_PATH_KEYS:
        resolved[key] = resolve_if_exists(fields[key])
    for key, value in fields["settings"].items():
        # Any other text, such as the name of a column, may be the name of a file by chance.
        has_directory = isinstance(value, str) and os.sep in value.strip(os.sep)
        if has_directory or key.rpartition(".")[2] in _PATH_SETTING_NAMES:
            resolved["settings"][key] = resolve_if_exists(value)
    return resolved


def _convert_to_builtin(value: Any) -> Any:
    """Convert a NumPy value, a tensor or a path-like object."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _encode_null(value: Any) -> Any:
    """Replace None with `"null"`. Text that spells null gets another pair of quotation marks."""
    if isinstance(value, list):
        return [*map(_encode_null, value)]
    if isinstance(value, str) and value.strip('"') == "null":
        return f'"{value}"'
    return "null" if value is None else value


def _decode_null(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_decode_null, value)]
    if isinstance(value, str) and value.strip('"') == "null":
        return None if value == "null" else value[1:-1]
    return value
