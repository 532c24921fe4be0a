"""The corpus reader for Common Voice's TSV tables."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from cpc.kit import CorpusReader, Item, Table, logger

_COLUMN_ALIASES = {"client_id": "speaker", "sentence": "text", "transcription": "text"}
_HELD_OUT_SPLITS = {"dev.tsv": "valid", "test.tsv": "test"}
_EXCLUDED = "excluded"
"""The split of clips that are used neither for training nor for evaluation."""
_CSV_QUOTED = re.compile(r'"(?=.*"".*")((?:[^"]|"")*)"')
"""Most releases leave a sentence's quotation marks unescaped, but some double them as in CSV."""


class CommonVoiceReader(CorpusReader):
    """Reads the tables of the Scripted Speech and the Spontaneous Speech releases."""

    modality = "speech"

    def accepts(self, path: Path) -> bool:
        header = _read_header(path) if path.suffix.lower() == ".tsv" else set()
        return header >= {"client_id", "path"} or header >= {"client_id", "audio_file", "split"}

    def read(self, path: Path, tier: str | None) -> Iterator[Item]:
        """Yield the clips, with the splits that `_assign_splits` or a `split` column gives them."""
        directories = filter(Path.is_dir, map(path.with_name, ("clips", "audios")))
        directory = next(directories, path.parent)
        rows = list(self._open_table(path))
        for row, split in zip(rows, self._assign_splits(path, rows), strict=True):
            if not (name := row.get("path", "audio_file")):
                raise row.make_error("the path is empty")
            file = Path(os.path.abspath((path.parent if "/" in name else directory) / name))
            columns = {_COLUMN_ALIASES.get(k.casefold(), k): cell for k, cell in row.cells.items()}
            if escaped := _CSV_QUOTED.fullmatch(columns.get("text", "")):
                columns["text"] = escaped[1].replace('""', '"')
            file = file.with_suffix(file.suffix or ".mp3")
            yield Item(file.stem, file, split=split, columns=columns)

    def _assign_splits(self, path: Path, rows: list[Any]) -> list[str | None]:
        """Return each row's split, from the tables in the directory of `path`.

        `validated.tsv` and `other.tsv` have further clips of the held-out speakers, which are
        excluded, as invalidated clips are. `validated.tsv` replaces an empty `train.tsv`.
        """
        splits = {}
        speakers = set()
        for name, split in _HELD_OUT_SPLITS.items():
            for row in self._open_table(path.with_name(name)):
                splits[row.get("path")] = split
                speakers.add(row.get("client_id"))
        train_table = path.with_name("train.tsv")
        get_train_clips = cache(lambda: {row.get("path") for row in self._open_table(train_table)})
        default = _EXCLUDED if path.name == "invalidated.tsv" else None
        if path.name == "validated.tsv" and not any(self._open_table(train_table)):
            default = "train"
        if path.name in ("validated.tsv", "other.tsv"):
            remaining = [row for row in rows if row.get("path") not in splits]
            leaked = [row.get("path") for row in remaining if row.get("client_id") in speakers]
            if leaked and len(leaked) == len(remaining) and default == "train":
                logger.warning("All training speakers of %s are held-out speakers too.", path)
            else:
                splits |= {clip: _EXCLUDED for clip in leaked if clip not in get_train_clips()}
        return [splits.get(row.get("path"), default) for row in rows]

    def _open_table(self, path: Path) -> Iterable[Any]:
        """Return the rows of a table, or none if it is missing or has no header."""
        # Unlike the older tables, those of Spontaneous Speech quote their cells.
        is_quoted = "audio_file" in _read_header(path)
        return Table(path, key=["client_id"], quoted=is_quoted) if self.accepts(path) else ()


def _read_header(path: Path) -> set[str]:
    """Return the column names, which are ASCII, whatever the encoding of the table is."""
    try:
        with path.open("rb") as file:
            line = file.readline(1 << 12).decode("ascii", "ignore")
    except OSError:
        return set()
    return {name.strip('\r\n"') for name in line.replace("\0", "").casefold().split("\t")}
