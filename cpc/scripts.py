"""Output and error handling for programs: the `cpc` command and the recipes."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from io import StringIO

from cpc.distributed.context import read_torchrun_environment
from cpc.errors import CPCError
from cpc.utils.logging import log_to_console, logger


def suppress_stdout_on_nonzero_ranks() -> AbstractContextManager[object]:
    """Return a context that discards standard output on every rank but rank 0."""
    return redirect_stdout(sys.stdout if read_torchrun_environment().is_rank_zero else StringIO())


def run_recipe(main: Callable[[], object], rewrite: Callable[[str], str] = str) -> None:
    """Call a script's `main` function. Under torchrun, only rank 0 prints.

    Args:
        main: The script.
        rewrite: Applied to each log and error message before it is printed.

    Raises:
        SystemExit: With a one-line message, if `main` raises `CPCError` or `OSError`.
    """
    # `cpc recipe run` has already added a handler, and a second one would repeat every record.
    console = nullcontext() if logger.logger.handlers else log_to_console(rewrite)
    try:
        with console, suppress_stdout_on_nonzero_ranks():
            main()
    except (CPCError, OSError) as error:
        sys.exit(f"error: {rewrite(str(error))}")
