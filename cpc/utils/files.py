"""Atomic writes, directory locks, validation of output paths, and hashes of files."""

import ast
import hashlib
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from cpc.errors import CPCError

_TEMPORARY_SUFFIX = ".cpc-partial"
_LOCK_FILENAME = ".cpc-lock"
_COMMIT_DIRECTORY = ".cpc-commit"
"""Holds the complete contents of an output directory while they are moved into it."""
_MARKER_FILENAMES = "config.json", "extraction.json", "units.json"


def make_temporary_path(path: Path) -> Path:
    """Return a unique hidden path beside `path`, to write to before the final rename."""
    return path.with_name(f".{uuid.uuid4().hex}{_TEMPORARY_SUFFIX}")


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that is renamed to `path` if the block succeeds.

    Args:
        path: The destination. Missing parent directories are created.
        durable: Whether to call `fsync`, so that the file also survives a power failure.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = make_temporary_path(path)
    try:
        with temporary.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:  # ENOSPC from a write carries no file name.
        error.filename = error.filename or str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Become the only writer of `directory`, and delete the temporary files of killed writers.

    The operating system holds the lock, so it is released when the process ends.

    Raises:
        CPCError: If another job holds the lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / _LOCK_FILENAME).acquire(timeout=0)
    except Timeout:
        raise CPCError(f"another job is writing to {directory}") from None
    with lock:
        for path in list(directory.rglob(f".*{_TEMPORARY_SUFFIX}")):
            if path.parent == directory or path.is_file():
                _remove_path(path)
        yield


@contextmanager
def atomic_directory(directory: Path, marker: str, format_name: str = "") -> Iterator[Path]:
    """Lock `directory`, and yield a staging directory whose contents move into it on success.

    A job that fails or is killed at any point does not block its rerun.

    Args:
        directory: The output directory.
        marker: The file that readers open first. It is moved last.
        format_name: If given, an earlier output whose `marker` has this format is replaced.
            Otherwise `directory` must be empty or absent.

    Raises:
        CPCError: If `directory` has other contents, or another job holds its lock.
    """
    validate_output_directory(directory, marker, format_name)
    with lock_directory(directory):
        validate_output_directory(directory, marker, format_name)  # A job may have just finished.
        commit = directory / _COMMIT_DIRECTORY
        staging = make_temporary_path(commit)
        staging.mkdir()
        try:
            yield staging
            _remove_path(commit)
            staging.rename(commit)
        finally:
            _remove_path(staging)
        _remove_path(directory / marker)
        for path in sorted(commit.iterdir(), key=lambda path: path.name == marker):
            _remove_path(directory / path.name)
            path.rename(directory / path.name)
        commit.rmdir()


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` atomically, as indented JSON."""
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def read_json(path: Path) -> Any:
    """Parse the JSON file `path`. Raises `CPCError` if it is not valid JSON."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CPCError(f"{path} is damaged: {error}") from error


def validate_output_directory(directory: Path, marker: str = "", format_name: str = "") -> None:
    """Raise `CPCError` unless `directory` is absent, empty, or an output of the same command.

    Args:
        directory: The output directory.
        marker: The name of the JSON file that identifies the command's output.
        format_name: The `"format"` in that file. If empty, no earlier output is accepted.
    """
    if not directory.exists():
        check_writable(directory)
    elif not directory.is_dir():
        raise CPCError(f"`out` must be a directory, but {directory} is a file")
    elif not (format_name and _read_format(directory / marker) == format_name):
        leftovers = _TEMPORARY_SUFFIX, _LOCK_FILENAME, _COMMIT_DIRECTORY, ".DS_Store"
        is_empty = all(path.name.endswith(leftovers) for path in directory.iterdir())
        if not is_empty and not (directory / _COMMIT_DIRECTORY / marker).exists():
            detail = ", and this command did not make it" if format_name else ""
            raise CPCError(f"{directory} is not empty{detail}: use another `out`")


def validate_output_file(path: Path, signature: bytes) -> None:
    """Raise `CPCError` unless `path` is absent, empty, or has `signature` in its first 1 kB."""
    if not path.exists():
        check_writable(path)
        return
    with path.open("rb") as file:
        head = file.read(1024)
    if head and signature not in head:
        raise CPCError(f"{path} exists, and this command did not make it: use another `out`")


def check_writable(path: Path) -> None:
    """Raise `CPCError` if `path` cannot be created. Call it before a long computation."""
    ancestor = next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise CPCError(f"cannot write to {path}: use another `out`")


def is_output_directory(directory: Path) -> bool:
    """Return whether `directory` holds a run, extracted features or units."""
    return any(_read_format(directory / name).startswith("cpc-") for name in _MARKER_FILENAMES)


def _read_format(marker: Path) -> str:
    try:
        return str(json.loads(marker.read_bytes())["format"])
    except OSError, ValueError, KeyError, TypeError:
        return ""


def hash_json(*values: object) -> str:
    """Return a stable hash of JSON-serializable values, as 32 hexadecimal digits."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def hash_file(path: Path) -> str:
    """Return a hash of the file's contents, as 32 hexadecimal digits."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def hash_module_source(module: ModuleType | None) -> str | None:
    """Hash the package that contains `module`, or a single file and its local imports.

    Returns:
        The hash, or None if the module has no source file, as in a notebook.
    """
    source = Path(getattr(module, "__file__", None) or "")
    if not source.is_file():
        return None
    if source.with_name("__init__.py").exists():
        paths = set(source.parent.rglob("*.py"))
    else:
        paths = {source, *filter(Path.is_file, find_local_imports(source).values())}
    return hash_json(*map(hash_file, sorted(paths)))


def find_local_imports(source: Path) -> dict[str, Path]:
    """Find the modules under the directory of `source` that it imports, directly or indirectly.

    Imports inside functions count too. Installed packages and `cpc` itself do not.

    Returns:
        Each module's file, or a namespace package's directory, by the module's dotted name.
    """
    roots = [source.parent, *(Path(entry).absolute() for entry in sys.path)]
    roots = [r for r in roots if r.is_relative_to(source.parent) and "site-packages" not in r.parts]
    modules: dict[str, Path] = {}
    pending = [(source, "")]
    while pending:
        for name in _parse_imported_names(*pending.pop()):
            if name in modules or name.partition(".")[0] in ("cpc", "cpc_plugins"):
                continue
            stems = [root.joinpath(*name.split(".")) for root in roots]
            paths = [stem / "__init__.py" for stem in stems] + [Path(f"{s}.py") for s in stems]
            if path := next(filter(Path.is_file, paths), None):
                modules[name] = path
                package = name if path.name == "__init__.py" else name.rpartition(".")[0]
                pending.append((path, package))
            elif path := next(filter(Path.is_dir, stems), None):
                modules[name] = path
    # A directory of data may have the name of an installed package.
    parents = tuple(name for name, path in modules.items() if path.is_file())
    return {n: p for n, p in modules.items() if any(f"{m}.".startswith(f"{n}.") for m in parents)}


def _parse_imported_names(source: Path, package: str) -> Iterator[str]:
    """Yield every absolute dotted name that `source` may import, and the parents of each."""
    try:
        nodes = ast.walk(ast.parse(source.read_bytes()))
    except SyntaxError:  # Importing the module reports it.
        return
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = ""
            if isinstance(node, ast.ImportFrom):
                base = package.rsplit(".", node.level - 1)[0] if node.level else ""
                prefix = f"{base}.{node.module or ''}."
            for alias in node.names:
                yield from accumulate(
                    filter(None, (prefix + alias.name).split(".")), "{}.{}".format
                )
