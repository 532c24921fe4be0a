"""The options that describe how `data` is laid out, which every call that takes it accepts.

They are held in a context variable for the duration of a call, so that the functions between the
call and the readers need not pass them on. Worker threads do not see it.
"""

import inspect
import os
from annotationlib import Format
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypedDict, Unpack

from cpc.errors import CPCError
from cpc.utils.name_patterns import NamePattern


class DataOptions(TypedDict, total=False):
    """Keyword arguments of every call that takes `data`. None of them is saved in a model.

    Attributes:
        path_column: The manifest column that holds the file paths. The default is `path`.
        root: The directory of the files that a manifest lists. The default is the manifest's own.
        name_pattern: Parses file names into columns, such as `"{digit}_{speaker}_{take}"`.
        encoding: The encoding of text files that are not UTF-8 or UTF-16, such as `"cp1252"`.
    """

    path_column: str | None
    root: str | os.PathLike[str] | None
    name_pattern: str | None
    encoding: str | None


_data_options = ContextVar[DataOptions]("data_options")


def get_data_options() -> DataOptions:
    """Return the options that are set in this thread. Each value is a non-empty string."""
    return _data_options.get({})


@contextmanager
def use_data_options(**data_options: Unpack[DataOptions]) -> Iterator[None]:
    """Apply the data options to every call within the block.

    Args:
        **data_options: See `DataOptions`. None keeps the value of an enclosing block, and `""`
            resets it to the default.

    Raises:
        CPCError: If `encoding` names no text encoding, or `name_pattern` is malformed.
    """
    merged: Any = dict(get_data_options())
    for name, value in data_options.items():
        if name not in DataOptions.__optional_keys__:
            raise TypeError(f"use_data_options() got an unexpected keyword argument {name!r}")
        if isinstance(value, str | os.PathLike):
            merged[name] = os.fspath(value)
        elif value is not None:
            raise CPCError(f"`{name}={value!r}` must be a string")
    if name_pattern := data_options.get("name_pattern"):
        NamePattern(name_pattern)
    try:
        "a".encode(encoding := data_options.get("encoding") or "utf-8")
    except LookupError:
        raise CPCError(f"`{encoding=}` must name a codec, such as cp1252") from None
    merged = {name: value for name, value in merged.items() if value}
    with _data_options.set(merged):
        yield


def with_data_options[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function whose last parameter is `**data_options: Unpack[DataOptions]`.

    It runs under `use_data_options`, and its signature lists each option, as `help` shows it.
    """
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    *parameters, _ = signature.parameters.values()
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in DataOptions.__annotations__.items()
    ]
    signature = signature.replace(parameters=parameters)

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        if unknown := kwargs.keys() - signature.parameters.keys():
            message = f"got an unexpected keyword argument {min(unknown)!r}"
            raise TypeError(f"{function.__qualname__}() {message}")
        options: Any = {name: kwargs.get(name) for name in DataOptions.__optional_keys__}
        with use_data_options(**options):
            return function(*args, **kwargs)

    vars(call_function)["__signature__"] = signature
    return call_function
