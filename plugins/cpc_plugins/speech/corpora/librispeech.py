"""LibriSpeech: metadata from its directory layout, and the download of its subsets."""

import os
import re
import shutil
import tarfile
import zlib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

lazy from torchaudio.datasets import LIBRISPEECH

from cpc.kit import CPCError, get_distributed_context, lock_directory

from .utterances import read_optional_key_value_file

_UTTERANCE_ID = re.compile(r"(?P<speaker>\d+)-(?P<chapter>\d+)-\d{4}")


def read_utterance_metadata(path: Path) -> dict[str, str]:
    """Return the speaker, chapter and text of `speaker/chapter/speaker-chapter-0000.flac`.

    The result is empty unless the directories match the file name, which alone might be a date.
    """
    match = _UTTERANCE_ID.fullmatch(path.stem)
    if not match or path.parts[-3:-1] != match.groups():
        return {}
    name = os.path.join(os.path.dirname(path), "{}-{}.trans.txt".format(*match.groups()))
    try:
        stat = os.stat(name)
    except FileNotFoundError:
        return match.groupdict()
    text = _read_transcripts(name, stat.st_size, stat.st_ctime_ns).get(path.stem)
    return match.groupdict() | ({"text": text} if text else {})


@lru_cache(maxsize=1024)
def _read_transcripts(name: str, size: int, ctime_ns: int) -> dict[str, str]:
    """Read a chapter's transcripts. `size` and `ctime_ns` only invalidate the cache."""
    return read_optional_key_value_file(Path(name))


def download_subset(root: str | Path, subset: str) -> Path:
    """Return the directory of a LibriSpeech subset, downloading it if necessary.

    Under torchrun, one process per machine downloads it.

    Args:
        root: The directory for the archive and for `LibriSpeech/`.
        subset: A name such as `"train-clean-100"`.

    Raises:
        CPCError: If the archive is truncated or corrupt.
    """
    return get_distributed_context().run_rank_zero_first(lambda: _fetch_subset(Path(root), subset))


def _fetch_subset(root: Path, subset: str) -> Path:
    """Extract the archive in a hidden directory, and rename the subset when it is complete."""
    directory = root / "LibriSpeech" / subset
    if directory.is_dir():
        return directory
    staging = root / f".{subset}.download"
    archive = root / f"{subset}.tar.gz"
    with lock_directory(staging):
        shutil.rmtree(staging / "LibriSpeech", ignore_errors=True)
        if archive.exists():
            with suppress(OSError):
                (staging / archive.name).symlink_to(archive.absolute())
        try:
            LIBRISPEECH(staging, subset, download=True)
        except (EOFError, tarfile.TarError, zlib.error) as error:
            (staging / archive.name).unlink()
            hint = f"delete {archive} and run again" if archive.exists() else "run again"
            raise CPCError(f"{archive.name} is truncated or corrupt: {hint}") from error
        directory.parent.mkdir(exist_ok=True)
        for path in (staging / "LibriSpeech").iterdir():
            path.replace(directory.with_name(path.name))
        if not archive.exists():
            (staging / archive.name).rename(archive)
    shutil.rmtree(staging)
    return directory
