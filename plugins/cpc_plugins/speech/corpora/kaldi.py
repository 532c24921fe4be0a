"""The corpus reader for Kaldi data directories."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from cpc.kit import CorpusReader, CPCError, Item

from .utterances import (
    build_utterance,
    parse_channel,
    read_optional_key_value_file,
    resolve_audio_path,
)

_EXTENDED_FILENAME = re.compile(r"\|.*|.*\||-?|.*\.ark:\d+")
"""Kaldi's names for a pipe, standard input and an offset in an archive."""
_NIST_CHANNELS = {"1": "A", "2": "B"}
"""`reco2file_and_channel` counts channels from 1, whereas `segments` counts them from 0."""


class KaldiReader(CorpusReader):
    """Reads `wav.scp` and any of `segments`, `utt2spk`, `text` and `reco2file_and_channel`."""

    modality = "speech"

    def accepts(self, path: Path) -> bool:
        return path.name == "wav.scp"

    def read(self, path: Path, tier: str | None) -> Iterator[Item]:
        files = {}
        for name, audio_path in read_optional_key_value_file(path).items():
            if _EXTENDED_FILENAME.fullmatch(audio_path):
                raise CPCError(
                    f"{path} lists {name} as {audio_path!r}. Commands are never run, and archives "
                    "are not read: list the audio file's path, in any format and at any sample rate"
                )
            files[name] = resolve_audio_path(audio_path, path)
        speakers = read_optional_key_value_file(path.with_name("utt2spk"))
        texts = read_optional_key_value_file(path.with_name("text"))
        sides = read_optional_key_value_file(path.with_name("reco2file_and_channel"))
        segments = path.with_name("segments")
        unsegmented = {name: f"{name} 0 -1" for name in files}
        lines = read_optional_key_value_file(segments) if segments.exists() else unsegmented
        for name, line in lines.items():
            columns = {"speaker": speakers.get(name), "text": texts.get(name)}
            try:
                recording, start, end, *channel = line.split(maxsplit=3)
                stop = None if float(end) == -1 else float(end)
                item = build_utterance(name, files[recording], float(start), stop, columns)
                if channel and not parse_channel(channel[0]):
                    raise ValueError(channel)
                side = "".join(sides.get(recording, "").split()[1:])
                channels = parse_channel(channel[0] if channel else _NIST_CHANNELS.get(side, side))
                yield replace(item, channels=channels) if channels else item
            except KeyError as error:
                raise CPCError(f"{segments}: the recording {error} is not in wav.scp") from None
            except ValueError:
                expected = "a recording, a start, an end and optionally a channel"
                raise CPCError(f"{segments}: {name} has {line!r}; expected {expected}") from None
