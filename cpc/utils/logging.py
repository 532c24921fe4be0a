"""Log messages and progress bars.

Both follow the level of the `cpc` logger, so `logging.getLogger("cpc").setLevel("WARNING")` hides
them. Importing this module does not change the logging configuration. If the application has
configured a handler, records go to it in the standard way. Otherwise they go to standard error.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

lazy from rich import progress
lazy from rich.console import Console

_base_logger = logging.getLogger("cpc")


@cache
def _get_console() -> Console:
    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Prints records on standard error, above any progress bar."""

    def __init__(self, rewrite: Callable[[str], str] = str) -> None:
        super().__init__()
        self.rewrite = rewrite

    def emit(self, record: logging.LogRecord) -> None:
        message = self.rewrite(self.format(record))
        _get_console().print(message.encode(errors="backslashreplace").decode())


class _FallbackLogger(logging.LoggerAdapter[logging.Logger]):
    """The `cpc` logger, which falls back to the console at level INFO if it has no handler."""

    def isEnabledFor(self, level: int) -> bool:
        if self.hasHandlers() or self.logger.level:
            return self.logger.isEnabledFor(level)
        return level >= logging.INFO and level > self.logger.manager.disable

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        if self.hasHandlers():
            self.logger.log(
                level, msg, *args, stacklevel=options.pop("stacklevel", 1) + 1, **options
            )
        elif self.isEnabledFor(level):
            _ConsoleHandler().handle(logging.LogRecord(self.name, level, "", 0, msg, args, None))


logger = _FallbackLogger(_base_logger)


@contextmanager
def log_to_console(rewrite: Callable[[str], str] = str) -> Iterator[None]:
    """Send records to standard error, and not to the root logger, for the duration of a program.

    Args:
        rewrite: Applied to each message before it is printed.
    """
    handler = _ConsoleHandler(rewrite)
    level, propagate = _base_logger.level, _base_logger.propagate
    _base_logger.addHandler(handler)
    _base_logger.setLevel(level or logging.INFO)
    _base_logger.propagate = False
    try:
        yield
    finally:
        _base_logger.removeHandler(handler)
        _base_logger.setLevel(level)
        _base_logger.propagate = propagate


@contextmanager
def suppress_info_logs() -> Iterator[None]:
    """Hide progress bars and all records below WARNING."""
    level = _base_logger.level
    _base_logger.setLevel(max(_base_logger.getEffectiveLevel(), logging.WARNING))
    try:
        yield
    finally:
        _base_logger.setLevel(level)


class ProgressCallback(Protocol):
    """Sets the completed amount of a progress bar, and the text beside it."""

    def __call__(self, completed: float, status: str = "") -> None: ...


@contextmanager
def show_progress(title: str, total: float, completed: float = 0) -> Iterator[ProgressCallback]:
    """Show a progress bar with the remaining time, if standard error is a terminal."""
    bar = progress.Progress(
        progress.TextColumn(title, markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left  {task.fields[status]}", markup=False),
        console=_get_console(),
        transient=True,
        refresh_per_second=2,
        disable=not (_get_console().is_terminal and logger.isEnabledFor(logging.INFO)),
    )
    task = bar.add_task(title, total=total, completed=completed, status="")  # type: ignore[arg-type]
    with bar:
        yield lambda completed, status="": bar.update(task, completed=completed, status=status)
