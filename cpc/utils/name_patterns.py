"""Patterns such as `{digit}_{speaker}_{take}`, which parse a file's name into fields."""

import re
from pathlib import PurePath
from string import Formatter

from cpc.errors import CPCError
from cpc.utils.strings import normalize_nfc

_FIELD_FORMAT = re.compile(r"(?P<width>[1-9]\d{0,2})?(?P<digits>d)?")
_RESERVED_NAMES = "start", "end"
"""These columns select a segment of the file, which a field does not."""


class NamePattern:
    """A compiled `name_pattern`.

    `{name}` matches any text within one path component, `{name:d}` digits, and `{name:3}` exactly
    three characters. `{}` matches a field that is dropped, and `*` whatever the fields leave over.

    Raises:
        CPCError: If `name_pattern` is malformed, or has no named field.
    """

    def __init__(self, name_pattern: str) -> None:
        self.field_names: list[str] = []
        self._depth = name_pattern.count("/") + 1
        try:
            lazy, greedy = self._build_expressions(normalize_nfc(name_pattern))
        except ValueError as error:
            raise CPCError(f"`{name_pattern=}` is invalid: {error}") from None
        self._lazy = re.compile(lazy)
        self._greedy = re.compile(lazy if "*" in name_pattern else greedy)

    def parse_path(self, path: PurePath) -> list[dict[str, str]]:
        """Return no parse of the last components of `path`, the only one, or two of several."""
        name = normalize_nfc("/".join(path.parts[-self._depth :]))
        if not (first := self._lazy.fullmatch(name)):
            return []
        last = self._greedy.fullmatch(name) or first
        parses = dict.fromkeys([first.groups(), last.groups()])
        return [dict(zip(self.field_names, values, strict=True)) for values in parses]

    def _build_expressions(self, name_pattern: str) -> tuple[str, str]:
        """Return regular expressions whose fields match as little, and as much, as possible."""
        lazy = greedy = ""
        for literal, name, field_format, conversion in Formatter().parse(name_pattern):
            separator = "[^/]*".join(map(re.escape, literal.split("*")))
            lazy += separator
            greedy += separator
            if name is None:
                continue
            if conversion or not (spec := _FIELD_FORMAT.fullmatch(field_format or "")):
                raise ValueError(f"write a field as {{{name}}}, {{{name}:d}} or {{{name}:3}}")
            if name.casefold() in map(str.casefold, [*self.field_names, *_RESERVED_NAMES]):
                raise ValueError(f"the field name {name} is repeated or reserved")
            self.field_names += filter(None, [name])
            field = "(" if name else "(?:"
            field += r"\d" if spec["digits"] else "[^/]"
            field += f"{{{spec['width']}}}" if spec["width"] else "+"
            lazy += field + "?)"
            greedy += field + ")"
        if not self.field_names:
            raise ValueError("it must name a field in braces, as '{label}_*' does")
        return lazy, greedy
