"""The command line in a process that signals itself. A fork server preloads this module."""

import itertools
import os
import pkgutil
import signal
import sys

import librosa.filters  # noqa: F401
import torch._dynamo  # noqa: F401

import cpc.training.train  # noqa: F401
from cpc.cli.main import main


def run_command(arguments, environment, log_path, method, breakpoint_index, stop_signal):
    """Send `stop_signal` at a breakpoint. There is one before and one after each `method` call."""
    os.environ.update(environment)
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), sys.stderr.fileno())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
    counter = itertools.count()
    original = pkgutil.resolve_name(method)

    def pass_breakpoint():
        if next(counter) == breakpoint_index:
            os.kill(os.getpid(), stop_signal)

    def call_between_breakpoints(*args):
        pass_breakpoint()
        result = original(*args)
        pass_breakpoint()
        return result

    owner, name = method.rsplit(".", 1)
    setattr(pkgutil.resolve_name(owner), name, call_between_breakpoints)
    sys.exit(main([*map(str, arguments)]))
