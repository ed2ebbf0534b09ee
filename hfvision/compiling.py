"""Loops that Numba compiles. It takes half a second to load, so a module of kernels is imported only when it is used.

Numba notices a change only in a kernel's own file. So a kernel calls no function of another module.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function, fastmath: set[str] | bool = False) -> Function:
    """It is compiled at its first call. The code is kept beside the source or, if that is read-only, in ~/.cache."""
    options = {"nogil": True, "error_model": "numpy", "fastmath": fastmath}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # neither place can be written
        return numba.njit(**options)(function)


def pixel_kernel(function: Function) -> Function:
    """A kernel whose floats are all finite, and may be multiplied and added in one step."""
    return kernel(function, {"nnan", "ninf", "nsz", "contract"})
