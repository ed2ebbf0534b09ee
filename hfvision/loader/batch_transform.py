"""Runs a Loader's `batch_transform`, and packs the batch that it returns for the way out of a worker."""

import io
import pickle
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from hfvision import timing
from hfvision.errors import PICKLING_ERRORS
from hfvision.loader.batch import Batch
from hfvision.loader.collate import ALIGNMENT, assemble, to_tensors, write_pending
from hfvision.loader.device import Normalizer
from hfvision.targets.base import BatchFields, PendingArray
from hfvision.transforms.base import Context, seeded_globals
from hfvision.transforms.containers import Function

# Smaller tensors travel apart, so that one which the user keeps does not keep the whole batch's memory.
_LARGE_BYTES = 2**16


class _TensorSlot(NamedTuple):
    """Where a tensor lies in the buffer `name`. There it has `shape`, and `axes` bring it back to its own order."""

    name: str
    start: int
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    axes: list[int]

    def view(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.start : self.stop].view(self.dtype).view(self.shape).permute(self.axes)


def new_buffer(nbytes: int) -> np.ndarray:
    return np.empty(nbytes, np.uint8)


@timing.timed("render")
def transform_batch(fields: BatchFields, function: Function, context: Context) -> BatchFields:
    """Render a batch and call the function on it. Return fields from which `assemble` makes its result."""
    batch = assemble(to_tensors(*write_pending(fields, new_buffer), torch.from_numpy))
    start = timing.start_step()
    with seeded_globals(context.rng):
        result = function._call(batch, context)
    timing.end_step(function._name(), start)
    if isinstance(result, Mapping):
        result = replace(batch, extras={**batch.extras, **result})
    if not isinstance(result, Batch | None):
        raise TypeError(
            f"The batch_transform {function!r} returned a {type(result).__name__}. Return the batch, or a dict of "
            "further extras."
        )
    file = io.BytesIO()
    packer = _Packer(file)
    try:
        packer.dump(batch if result is None else result)
    except PICKLING_ERRORS as error:
        raise TypeError(f"The batch from {function!r} cannot be pickled: {error}. Give it only plain values.") from None
    small = np.zeros(packer.sizes["small"], np.uint8)
    packer.write("small", small)
    large = PendingArray((packer.sizes["large"],), small.dtype, partial(packer.write, "large"))
    return BatchFields({"small": small, "large": large}, assemble=partial(_unpack_batch, file.getvalue()))


class _Packer(pickle.Pickler):
    """A pickler that leaves tensors out, and gives each a place in one of two buffers."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sizes = {"small": ALIGNMENT, "large": ALIGNMENT}  # torch cannot show an empty array as another type
        self._placed: dict[int, tuple[torch.Tensor, _TensorSlot]] = {}

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return None
        if id(value) not in self._placed:
            name = "large" if value.nbytes >= _LARGE_BYTES else "small"
            order = value.dim_order()
            start = self.sizes[name]
            shape = tuple(value.permute(order).shape)
            place = _TensorSlot(name, start, start + value.nbytes, value.dtype, shape, np.argsort(order).tolist())
            self.sizes[name] += -(-value.nbytes // ALIGNMENT) * ALIGNMENT
            self._placed[id(value)] = value, place
        return tuple(self._placed[id(value)][1])

    def write(self, name: str, out: np.ndarray) -> None:
        for tensor, place in self._placed.values():
            if place.name == name:
                place.view(torch.from_numpy(out)).copy_(tensor.detach())


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, buffers: dict[str, torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._buffers = buffers
        self._tensors = dict[str, torch.Tensor]()

    def persistent_load(self, place: Any) -> torch.Tensor:
        return self._tensors.setdefault(repr(place), _TensorSlot(*place).view(self._buffers[place[0]]))


def _unpack_batch(data: bytes, buffers: dict[str, torch.Tensor], normalization: Normalizer | None) -> Batch:
    batch = _Unpacker(data, buffers).load()
    return batch if normalization is None else batch._with_images(normalization)
