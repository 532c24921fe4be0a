"""JIT compilation with numba, for the few loops that array operations cannot express."""

from collections.abc import Callable
from typing import Any, cast

import numba


def jit_compile[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]:
    """Return a `numba.njit` decorator that releases the GIL and caches machine code on disk."""

    def compile_function(function: F) -> F:
        try:
            return cast("F", numba.njit(function, nogil=True, cache=True, **options))
        except RuntimeError:  # No cache directory is writable, as in some containers.
            return cast("F", numba.njit(function, nogil=True, **options))

    return compile_function
