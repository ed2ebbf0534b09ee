"""Reads single rows of an Arrow batch without a Python object for each number."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa


def row_reader(batch: pa.RecordBatch) -> Any:
    """Indexing it gives a row as a dict, in which lists of numbers are read-only NumPy views."""
    return _reader(batch.to_struct_array())


class _Column:
    """Indexing by a function of the position; a slice gives a list."""

    def __init__(self, read: Callable[[int], Any]) -> None:
        self._read = read

    def __getitem__(self, position: int | slice) -> Any:
        if isinstance(position, slice):
            return [self._read(i) for i in range(position.start, position.stop)]
        return self._read(position)


def _reader(array: pa.Array) -> Any:
    """Something to index and slice in place of `array`. Arrow's own conversion makes an object of every number."""
    kind = array.type
    if not array.null_count:
        if pa.types.is_struct(kind):
            fields = {field.name: _scalars(array.field(i)) for i, field in enumerate(kind)}
            return _Column(lambda row: {name: read(row) for name, read in fields.items()})
        if pa.types.is_list(kind):
            offsets, values = array.offsets.to_numpy(), _reader(array.values)
            return _Column(lambda row: values[offsets[row] : offsets[row + 1]])
        if pa.types.is_fixed_size_list(kind) and isinstance(values := _reader(array.flatten()), np.ndarray):
            return values.reshape(len(array), kind.list_size, *values.shape[1:])
        if pa.types.is_primitive(kind):
            return array.to_numpy(zero_copy_only=False)
    return _Column(lambda row: array[row].as_py())


def _scalars(array: pa.Array) -> Callable[[int], Any]:
    """Reads one entry at a time, and gives a single number as a Python number."""
    values = _reader(array)
    return values.item if isinstance(values, np.ndarray) and values.ndim == 1 else values.__getitem__
