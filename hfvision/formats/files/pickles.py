"""Pickled dicts of lists and integer arrays. Nothing that a file names is imported or run."""

import io
import pickle
import pickletools
from typing import Any

import numpy as np

from hfvision.formats.files import limits

_PLAIN = ("STRING", "UNICODE", "BYTES", "GLOBAL", "REDUCE")
_MAX_TUPLES = 60_000  # one for each name of a file, in some protocols


class _Call:
    """Stands for whatever a pickle would call to make an array: it only takes note of the arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, ()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> np.ndarray:
        if self.state:
            _, shape, dtype, fortran, data = self.state
        else:  # protocol 5
            data, dtype, shape, order = self.arguments
            fortran = order == "F"
        data = data.arguments[0].encode("latin1") if isinstance(data, _Call) else data
        kind = np.dtype(_text(dtype.state[1]) + _text(dtype.arguments[0]))
        if kind.kind not in "iu":
            raise ValueError(f"it holds an array of {kind}")
        return np.frombuffer(data, kind).reshape(shape, order="F" if fortran else "C")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        of_numpy = module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if not of_numpy and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return lambda *arguments: _Call(*arguments)  # not the class, which the pickle could alter


def unpickle(data: bytes, *keys: str) -> list[np.ndarray]:
    """Those entries, as arrays of integers or of strings. A damaged pickle can raise nearly anything."""
    _check_steps(data)
    entries = {_text(key): value for key, value in _Unpickler(io.BytesIO(data), encoding="bytes").load().items()}
    return [_array(entries[key]) for key in keys]


def _check_steps(data: bytes) -> None:
    """The unpickler would allocate whatever a count says, and lists that share lists can be endless."""
    reusable: dict[Any, bool] = {}
    previous, tuples = "", 0
    for step, (operation, argument, _) in enumerate(pickletools.genops(data)):
        name = operation.name
        tuples += name.startswith("TUPLE")
        if step > limits.PICKLE_STEPS or tuples > _MAX_TUPLES or (name.endswith("PUT") and int(argument or 0) > step):
            raise ValueError("it has or announces too many values")
        if name.endswith(("PUT", "MEMOIZE")):
            reusable[len(reusable) if argument is None else argument] = any(word in previous for word in _PLAIN)
        elif name == "DUP" or (name.endswith("GET") and not reusable.get(argument)):
            raise ValueError("it uses one list in several places")
        previous = previous if name == "FRAME" else name


def _array(value: Any) -> np.ndarray:
    if isinstance(value, _Call):
        return value.array()
    if all(type(entry) is int for entry in value):
        return np.array(value, np.int64)
    return np.array([_text(entry) for entry in value], object)


def _text(value: Any) -> str:
    value = value.arguments[0] if isinstance(value, _Call) else value
    if not isinstance(value, bytes | str):
        raise ValueError(f"it has a {type(value).__name__} in the place of a name")
    return value.decode("latin1") if isinstance(value, bytes) else value.encode().decode()  # no lone surrogate
