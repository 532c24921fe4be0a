"""The base classes of all settings."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _to_sequence(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]


ANY_AXES = 0
"""The `axes` of a component that supports both sequences and grids."""

ONE_OR_MORE = BeforeValidator(_to_sequence)
"""A validator for a tuple field that also accepts a single value."""

Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: [*map(str, _to_sequence(value))])]
"""The type of a field that holds one name or several. Numbers are converted to strings."""


def make_optional_field(default: object, **constraints: Any) -> Any:
    """Return a field that is not saved at its `default`, so adding it changes no model's digest."""
    return Field(default, exclude_if=lambda value: value == default, **constraints)


class Settings(BaseModel):
    """Immutable, validated settings. The docstring under a field is its text in `--help`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )


class Component(Settings):
    """The settings of a registered component, which is selected and saved by its `name`."""

    name: str = ""

    provides: ClassVar[str]
    """The registry kind, such as `"encoder"`."""
    axes: ClassVar[int] = 1
    """The input that it supports: 1 for sequences, 2 for grids, or `ANY_AXES`."""

    @classmethod
    def supports_axes(cls, axes: int) -> bool:
        """Return whether the component accepts sequences (`axes=1`) or grids (`axes=2`)."""
        return cls.axes in (axes, ANY_AXES)
