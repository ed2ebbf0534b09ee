"""Runs a user's function on a whole batch where the batch is made, and packs what it gives."""

import io
import pickle
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from hfvision import timing
from hfvision.loading.batch import Batch
from hfvision.loading.collation import ALIGNMENT
from hfvision.loading.normalization import Normalizer
from hfvision.pipeline.context import Context
from hfvision.pipeline.functions import Function
from hfvision.pipeline.seeding import seeded_globals
from hfvision.targets.batch_fields import BatchFields, PendingArray

# Smaller tensors travel apart, so that one which the user keeps does not keep the whole batch's memory.
_LARGE_BYTES = 2**16


class _Place(NamedTuple):
    """Of a tensor in the buffer `name`. There it has `shape`, and `axes` bring it back to its own order."""

    name: str
    start: int
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    axes: list[int]

    def view(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.start : self.stop].view(self.dtype).view(self.shape).permute(self.axes)


def transformed_fields(batch: Batch, function: Function, context: Context) -> BatchFields:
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
    packer = _Packer(file := io.BytesIO())
    try:
        packer.dump(batch if result is None else result)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"The batch from {function!r} cannot be pickled: {error}. Give it only plain values.") from None
    packer.write("small", small := np.zeros(packer.sizes["small"], np.uint8))
    large = PendingArray((packer.sizes["large"],), small.dtype, partial(packer.write, "large"))
    return BatchFields({"small": small, "large": large}, assemble=partial(_unpacked, file.getvalue()))


class _Packer(pickle.Pickler):
    """Leaves tensors out of the pickle, and gives each a place in one of two buffers."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sizes = {"small": ALIGNMENT, "large": ALIGNMENT}  # torch cannot show an empty array as another type
        self._placed: dict[int, tuple[torch.Tensor, _Place]] = {}

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return None
        if id(value) not in self._placed:
            name, order = "large" if value.nbytes >= _LARGE_BYTES else "small", value.dim_order()
            start, shape = self.sizes[name], tuple(value.permute(order).shape)
            place = _Place(name, start, start + value.nbytes, value.dtype, shape, np.argsort(order).tolist())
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
        self._buffers, self._tensors = buffers, dict[str, torch.Tensor]()

    def persistent_load(self, place: Any) -> torch.Tensor:
        return self._tensors.setdefault(repr(place), _Place(*place).view(self._buffers[place[0]]))


def _unpacked(data: bytes, buffers: dict[str, torch.Tensor], normalization: Normalizer | None) -> Batch:
    batch = _Unpacker(data, buffers).load()
    return batch if normalization is None else batch._with_images(normalization)
