"""The cache's directories, the leases that mark them as in use, and the disk quota."""

import atexit
import errno
import math
import os
import re
import shutil
import threading
import uuid
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from cpc.errors import CPCError
from cpc.utils.files import check_writable
from cpc.utils.logging import logger

HEADER_ONLY_SUFFIX = ".outline"
"""The suffix of a cache file that has a header and no samples."""
_DIRECTORY_PATTERN = re.compile(r"\w*-[0-9a-f]{16}")
_FILE_PATTERN = re.compile(r"[0-9a-f]{32}(\.outline)?|\.[0-9a-f]{32}\.cpc-partial")
_RESERVED_BYTES = 2e9
_RESERVED_FRACTION = 0.1
"""The cache leaves this fraction of the disk free, or `_RESERVED_BYTES` if that is less."""


def get_cache_root() -> Path:
    """Return the parent of all cache directories, which may not exist yet.

    If the user's cache directory is read-only, the result is a temporary directory.

    Raises:
        CPCError: If `CPC_CACHE` names a directory that cannot be written.
    """
    configured = os.environ.get("CPC_CACHE")
    root = Path(configured or user_cache_path("cpc")).absolute() / "decoded"
    try:
        check_writable(root)
    except CPCError:
        if configured:
            raise CPCError(f"CPC_CACHE={configured} must be a writable directory") from None
        return Path(_create_temporary_root(root).name, "decoded")
    return root


@cache
def _create_temporary_root(default: Path) -> TemporaryDirectory[str]:
    logger.warning("%s is read-only, so the cache is temporary. Set CPC_CACHE to keep it.", default)
    directory = TemporaryDirectory(prefix="cpc-cache-", ignore_cleanup_errors=True)
    atexit.register(directory.cleanup)
    return directory


@dataclass(frozen=True)
class CacheDirectory:
    """The cache files of one modality, for one version of its settings and code."""

    path: Path

    @classmethod
    def for_modality(cls, name: str, version: str) -> CacheDirectory:
        """Return the directory for the modality `name` and the hexadecimal hash `version`."""
        return cls(get_cache_root() / f"{re.sub(r'\W', '_', name)}-{version[:16]}")

    @classmethod
    def list_all(cls) -> list[CacheDirectory]:
        """Return the existing cache directories in name order."""
        paths = sorted(get_cache_root().glob("*/"))
        return [cls(path) for path in paths if _DIRECTORY_PATTERN.fullmatch(path.name)]

    def iter_files(self) -> Iterator[Path]:
        """Yield the complete and the partial cache files, and no file that `cpc` did not write."""
        paths = self.path.glob("[0-9a-f][0-9a-f]/*")
        return (path for path in paths if _FILE_PATTERN.fullmatch(path.name))

    def is_in_use(self) -> bool:
        """Return whether a running job holds a lease."""
        with self.get_lock():
            return self.has_active_lease()

    def clear(self) -> bool:
        """Delete the directory unless a job is using it, and return whether it was deleted."""
        with self.get_lock():
            if self.has_active_lease():
                return False
            self.remove()
            return True

    def remove(self) -> None:
        """Delete the cache files, and every directory that is then empty."""
        for path in self.iter_files():
            path.unlink(missing_ok=True)
        for directory in [*self.path.glob("[0-9a-f][0-9a-f]/"), self.path]:
            with suppress(OSError):
                directory.rmdir()

    def get_lock(self) -> FileLock:
        """Return the lock that serializes taking a lease and clearing a directory."""
        return FileLock(self.path.parent / ".cpc-lock")

    def has_active_lease(self) -> bool:
        """Under `get_lock`, test for a lease. If there is none, delete killed jobs' files."""
        leases = list(self.path.glob(".*.cpc-lease"))
        try:
            for lease in leases:
                FileLock(lease).acquire(timeout=0).lock.release()
        except Timeout:
            return True
        for path in leases + list(self.path.glob("*/.*.cpc-partial") if leases else []):
            path.unlink(missing_ok=True)
        return False


class Lease:
    """Marks `directory` as in use until the lease is garbage collected or the process ends.

    A `temporary` directory is of no use to a later job, and is deleted on release.
    """

    def __init__(self, directory: CacheDirectory, *, temporary: bool) -> None:
        lock = FileLock(directory.path / f".{uuid.uuid4().hex}.cpc-lease", thread_local=False)
        with directory.get_lock():
            directory.has_active_lease()
            lock.acquire()
        weakref.finalize(self, _release_lease, lock, directory if temporary else None, os.getpid())


def _release_lease(lock: FileLock, temporary: CacheDirectory | None, owner_pid: int) -> None:
    """Garbage collection may call this under `get_lock`, so it must not take that lock."""
    if os.getpid() == owner_pid:
        lock.release()  # Windows cannot unlink a file that is locked.
        with suppress(OSError):
            os.unlink(lock.lock_file)
        if temporary:
            temporary.remove()


class DiskQuota:
    """The bytes that one corpus may still write to `directory`, after its `used_bytes`."""

    def __init__(self, directory: Path, used_bytes: int) -> None:
        limit = os.environ.get("CPC_CACHE_GB") or math.inf
        try:
            self._remaining_bytes = float(limit) * 1e9 - used_bytes
        except ValueError:
            raise CPCError(f"CPC_CACHE_GB={limit!r} must be a number") from None
        self._directory = directory
        self._lock = threading.Lock()

    def get_free_bytes(self) -> float:
        """Return the smaller of what `CPC_CACHE_GB` and the disk's free space allow."""
        disk = shutil.disk_usage(self._directory)
        reserved_bytes = min(_RESERVED_BYTES, _RESERVED_FRACTION * disk.total)
        return max(0, min(self._remaining_bytes, disk.free - reserved_bytes))

    def reserve_bytes(self, byte_count: int) -> None:
        """Count `byte_count` against the quota, or raise `OSError` with `ENOSPC`."""
        with self._lock:
            if byte_count > self.get_free_bytes():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._remaining_bytes -= byte_count

    def close(self) -> None:
        """Allow no further bytes."""
        self._remaining_bytes = 0
