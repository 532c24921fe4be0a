"""The base class of evaluation results."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter, ValidationError

from cpc.errors import CPCError
from cpc.utils.files import read_json, write_json
from cpc.utils.strings import format_count

TRAINED, UNTRAINED = "trained", "untrained"
STORED = "features"
"""The result key for features that were read from a directory."""


@dataclass(frozen=True)
class EvaluationResult(ABC):
    """The result of an evaluation. Its fields are saved as JSON, and `str` formats a table."""

    skipped: list[str] = field(kw_only=True)
    """One line for each item that could not be used, with the reason."""

    def save(self, path: Path) -> None:
        """Write the fields to `path` as JSON."""
        write_json(path, asdict(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a file that `save` wrote. Raises `CPCError` if its fields do not match."""
        try:
            return TypeAdapter(cls).validate_python(read_json(path))
        except ValidationError as error:
            raise CPCError(f"{path} does not hold the fields of a {cls.__name__}") from error

    @abstractmethod
    def format_heading(self) -> str:
        """Return the line above the table, which says what was evaluated."""

    @abstractmethod
    def format_rows(self) -> Sequence[tuple[str, ...]]:
        """Return the rows of the table, starting with its header: a name, a value and details."""

    def format_findings(self) -> list[str]:
        """Return the lines below the table."""
        return format_skipped_note(self.skipped)

    def __str__(self) -> str:
        rows = self.format_rows()
        name_width = max(12, *(len(row[0]) for row in rows))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = [
            f"  {name:<{name_width}}{value:>{max(9, widths[1] + 1)}}   "
            + "   ".join(map(str.ljust, details, widths[2:], strict=True)).rstrip()
            for name, value, *details in rows
        ]
        return "\n".join([self.format_heading(), "", *table, "", *self.format_findings()]).rstrip()


def format_skipped_note(skipped: list[str]) -> list[str]:
    """Return a line that counts the `skipped` items, or no lines if there are none."""
    return [f"{format_count(len(skipped), 'item')} could not be used."] if skipped else []
