"""What the targets of some samples give to their batch, before there are tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hfvision.data.raster import Raster
from hfvision.render.batch_plan import Plans
from hfvision.utils import is_tensor, to_numpy
from hfvision.window import Size


class PendingArray(NamedTuple):
    """A large array of a batch. `write` is given its place in the batch's buffer, and must write all of it.

    An array of 0 and 1 may offer itself `as_bits`, packed along its last axis. RGB images may offer their `plans`,
    for a GPU to carry out.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    write: Callable[[np.ndarray], object]
    as_bits: "PendingArray | None" = None
    plans: Callable[[], Plans] | None = None


class RaggedArrays(NamedTuple):
    """An array for each sample, or None, where they cannot be stacked."""

    arrays: list[np.ndarray | None]


@dataclass
class BatchFields:
    """What goes into a batch. Arrays, pending, ragged or plain, become tensors. Any other value stays as it is.

    Attributes:
        attributes: The attributes of the batch, such as `semantic`.
        objects: Each field of the objects of all samples, joined. It is cut up by `counts` into `batch.targets`.
        extras: The entries of `batch.extras`.
        rasters: The entries of `batch.rasters`.
        assemble: A function that makes a batch of the attributes and a normalisation, if the samples are no items.
        views: The fields of each view, by its name and its index in a list, or None if it is in no list.
    """

    attributes: dict[str, Any] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)
    counts: list[int] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)
    assemble: Callable[[dict[str, Any], Any], Any] | None = None
    views: dict[tuple[str, int | None], "BatchFields"] = field(default_factory=dict)
    rasters: dict[str, Any] = field(default_factory=dict)

    def map(self, change: Callable[[Any], Any]) -> "BatchFields":
        groups = (self.attributes, self.objects, self.extras, self.rasters)
        attributes, objects, extras, rasters = ({name: change(group[name]) for name in group} for group in groups)
        views = {place: view.map(change) for place, view in self.views.items()}
        return BatchFields(attributes, objects, self.counts, extras, self.assemble, views, rasters)


def stack_padded(planes: Sequence[np.ndarray], fills: Sequence[float], canvas: Size) -> PendingArray:
    """Stack (h, w, ...) arrays as (B, H, W, ...), each padded right and bottom with its fill."""

    def write(out: np.ndarray) -> None:
        for plane, fill, padded in zip(planes, fills, out, strict=True):
            rows, columns = plane.shape[:2]
            padded[:rows, :columns] = plane
            padded[:rows, columns:] = padded[rows:] = fill

    dtype = np.result_type(*{plane.dtype for plane in planes})
    # torch supports few operations on uint16.
    dtype = np.dtype(np.int32) if dtype == np.uint16 else dtype
    return PendingArray((len(planes), *canvas, *planes[0].shape[2:]), dtype, write)


def collate_extra(values: Sequence[Any], canvas: Size) -> Any:
    """Collate one extra of all the samples, with None where a sample lacks it. See `Batch.extras`."""
    given = [value.to_plane() if isinstance(value, Raster) else value for value in values]
    arrays = [_as_numbers(value) for value in given]
    numbers = [array for array in arrays if array is not None]
    if not numbers or len(numbers) < sum(value is not None for value in given):
        return given
    if all(isinstance(value, Raster) for value in values) and len({array.shape[2:] for array in numbers}) == 1:
        return stack_padded(numbers, [raster.fill for raster in values], canvas)
    if len(numbers) == len(values) and len({array.shape for array in numbers}) == 1:
        return np.array(numbers)
    return RaggedArrays([None if array is None else array.copy() for array in arrays])


def _as_numbers(value: Any) -> np.ndarray | None:
    """Convert the value to an array, or return None if a tensor cannot hold it."""
    if not (isinstance(value, int | float | list | tuple | np.ndarray | np.generic) or is_tensor(value)):
        return None
    try:
        array = to_numpy(value)
    except (ValueError, TypeError, RuntimeError):  # lists of several lengths, and tensors that NumPy cannot show
        return None
    return array if array.dtype.kind in "biuf" else None
