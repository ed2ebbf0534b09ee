"""Loops that Numba compiles. It takes half a second to load, so a module of kernels is imported only when it is used.

Numba notices a change only in a kernel's own file. So a kernel calls no function of another module, unless it is a
`package_kernel`.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
import xxhash

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function, fastmath: set[str] | bool = False, **more_options: Any) -> Function:
    """It is compiled at its first call. The code is kept beside the source or, if that is read-only, in ~/.cache."""
    options = {"nogil": True, "error_model": "numpy", "fastmath": fastmath, **more_options}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # neither place can be written
        return numba.njit(**options)(function)


def package_kernel(function: Function) -> Function:
    """Make a kernel that may call functions of its own package and of `vectors`, and is compiled anew if any changes.

    It allocates nothing, so no references to arrays are counted.
    """
    function.__qualname__ += f"_{_source_digest(Path(function.__code__.co_filename).parent)}"  # which names its cache
    return kernel(function, _nrt=False)


def inlined(function: Function) -> Function:
    """Make a function that only a `package_kernel` calls, and that becomes a part of it."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(error_model="numpy", forceinline=True, **options)(function)


def pasted(function: Function) -> Function:
    """Make a function with much vector code. Unlike an `inlined` one, it is not first compiled by itself."""
    return numba.njit(error_model="numpy", inline="always")(function)


@cache
def _source_digest(package: Path) -> str:
    modules = [*sorted(package.glob("*.py")), Path(__file__).with_name("vectors.py")]
    return xxhash.xxh32_hexdigest(b"".join(module.read_bytes() for module in modules))


def pixel_kernel(function: Function) -> Function:
    """A kernel whose floats are all finite, and may be multiplied and added in one step."""
    return kernel(function, {"nnan", "ninf", "nsz", "contract"})
