"""Small helpers that need nothing else of the package: lazy attributes, garbage collection, hashes and tensors."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

import cv2
import numpy as np
import xxhash

if TYPE_CHECKING:
    import torch

Value = TypeVar("Value")
Array: TypeAlias = "np.ndarray | torch.Tensor"

MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15
_OBJECTS_PER_COLLECTION = 100_000
_LIBRARIES = ("datasets", "imagecodecs", "msgspec", "pillow", "pyarrow", "pycocotools", "tifffile")


class lazy(Generic[Value]):
    """A `cached_property` for objects that are made for every sample. That of Python 3.11 takes a lock each time."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute
        self._name = compute.__name__
        self.__doc__ = compute.__doc__

    def __get__(self, owner: Any, kind: type | None = None) -> Value:
        if owner is None:
            return self  # type: ignore[return-value]
        value = owner.__dict__[self._name] = self._compute(owner)
        return value


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Pause the search for cycles, which is wasted time while a dataset is read into millions of lasting objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # This makes them old at once. Else each of the younger generations would be searched with all of them in it.
        gc.freeze()
        gc.unfreeze()
        if was_enabled:
            gc.enable()


@contextmanager
def only_new_garbage_collected() -> Iterator[None]:
    """Make the collector pass over the objects that exist now, and run seldom."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(thresholds[0] and max(thresholds[0], _OBJECTS_PER_COLLECTION), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


@cache
def keep_freed_memory() -> None:
    """Have glibc keep the buffers of freed images, which it would hand back and fault in again for the next image.

    It does so once it has seen a larger block freed, and learns from blocks of up to 32 MiB.
    """
    np.empty(31 * 2**20, np.uint8)


def scramble(value: Any) -> Any:
    """Mix 64 bits with SplitMix64's finaliser. NumPy's generators do not promise the same numbers in every version."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & MASK
    return value ^ value >> 31


def key_of(*numbers: Any) -> Any:
    """Hash a sequence of numbers to 64 bits. Arrays of uint64 give an array."""
    key = 0
    for number in numbers:
        key = scramble((key ^ number) + GOLDEN & MASK)
    return key


def count_earlier_uses(values: np.ndarray) -> np.ndarray:
    """Count how often each of (N,) values occurs before its place, as (N,) int64."""
    order = np.argsort(values, kind="stable")
    uses = np.empty(len(values), np.int64)
    uses[order] = np.arange(len(values)) - values[order].searchsorted(values[order])
    return uses


@cache
def code_digest() -> str:
    """Hash every module of hfvision."""
    digest = xxhash.xxh3_128()
    for module in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(module.read_bytes())
    return digest.hexdigest()


def software_versions() -> dict[str, str]:
    return {"hfvision": code_digest(), "opencv": cv2.__version__} | {name: version(name) for name in _LIBRARIES}


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_numpy(value: Any) -> np.ndarray:
    if not is_tensor(value):
        return np.asarray(value)
    value = value.detach().cpu()
    return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()


def like(model: Any, array: np.ndarray) -> Any:
    """Convert `array` to a tensor on the device of `model`, if that is a tensor."""
    return sys.modules["torch"].as_tensor(array, device=model.device) if is_tensor(model) else array
