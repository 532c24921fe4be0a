"""Deferral of stop signals, so that a job can save its work before it exits."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def defer_stop_signals() -> Iterator[list[int]]:
    """Collect SIGINT, SIGTERM and SIGHUP in the yielded list, and deliver the first one on exit.

    An ignored signal, such as SIGHUP under nohup, stays ignored. Outside the main thread, where
    Python cannot set signal handlers, the list stays empty.
    """
    received: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    codes = [s for s in _STOP_SIGNALS if is_main_thread and signal.getsignal(s) != signal.SIG_IGN]
    handlers = {s: signal.signal(s, lambda code, _: received.append(code)) for s in codes}
    try:
        yield received
    finally:
        for stop_signal, handler in handlers.items():
            signal.signal(stop_signal, handler)
    if received:
        signal.raise_signal(received[0])
        raise SystemExit(128 + received[0])  # The caller's handler returned without exiting.
