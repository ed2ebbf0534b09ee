"""Renders items into one block of memory, and makes a Batch of that block. The two may be in different processes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hfvision.items.item import ImageWithBoxes, Item
from hfvision.items.masks import paint
from hfvision.items.targets import BoxTarget
from hfvision.streaming.batch import Batch

_ALIGNMENT = 64


@dataclass
class Packed:
    """All of a batch but its pixels: small enough to pickle.

    Attributes:
        shapes: The uint8 arrays that lie one after another in the block.
        object_fields: Each field of all objects of all images, joined; `counts` tells how many each image has.
    """

    shapes: dict[str, tuple[int, ...]]
    object_fields: dict[str, np.ndarray]
    counts: list[int]
    keys: list[str]
    image_ids: list[int | str | None]
    sizes: np.ndarray

    @property
    def nbytes(self) -> int:
        return sum(map(_padded_bytes, self.shapes.values()))

    def arrays(self, block: np.ndarray) -> dict[str, np.ndarray]:
        arrays, offset = {}, 0
        for name, shape in self.shapes.items():
            arrays[name] = block[offset : offset + math.prod(shape)].reshape(shape)
            offset += _padded_bytes(shape)
        return arrays


def _padded_bytes(shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT


def collate(items: Sequence[Item[Any]]) -> Batch:
    """A Batch of items, as the `collate_fn` of a stock DataLoader."""
    return unpack(*pack(items, lambda nbytes: np.empty(nbytes, np.uint8)))


def pack(items: Sequence[Item[Any]], allocate: Callable[[int], np.ndarray]) -> tuple[Packed, np.ndarray]:
    """`allocate` gives a uint8 block of the size asked for. It may hold an earlier batch: all of it is written."""
    _check_alike(items)
    targets: list[BoxTarget] = [item.target for item in items]
    sizes = np.array([item.size for item in items], np.int64)
    height, width = sizes.max(axis=0).tolist()
    counts = [len(target) for target in targets]
    shapes = {"images": (len(items), height, width, items[0].picture.channels)}
    if targets[0].shapes is not None:
        shapes["masks"] = (sum(counts), height, width)  # type: ignore[assignment]
    keys, image_ids = [item.key for item in items], [item.image_id for item in items]
    packed = Packed(dict(shapes), _join_fields(targets), counts, keys, image_ids, sizes)

    block = allocate(packed.nbytes)
    arrays = packed.arrays(block)
    for item, image in zip(items, arrays["images"], strict=True):
        rows, columns = item.size
        item.picture.write(image[:rows, :columns])
        image[:rows, columns:] = 0
        image[rows:] = 0
    if "masks" in arrays:
        for target, planes in zip(targets, np.split(arrays["masks"], np.cumsum(counts)[:-1]), strict=True):
            planes[...] = 0
            paint(target.shapes or (), target.canvas_size, planes)
    return packed, block


def unpack(packed: Packed, block: np.ndarray) -> Batch:
    """The batch's images and masks are views of `block`, and keep it alive."""
    arrays = packed.arrays(block)
    images = torch.from_numpy(arrays.pop("images")).permute(0, 3, 1, 2)
    fields = {
        name: torch.from_numpy(array).split(packed.counts) for name, array in (packed.object_fields | arrays).items()
    }
    targets = [{name: parts[i] for name, parts in fields.items()} for i in range(len(images))]
    valid = torch.ones(len(images), dtype=torch.bool)
    return Batch(images, targets, packed.keys, packed.image_ids, torch.from_numpy(packed.sizes), valid)


def _check_alike(items: Sequence[Item[Any]]) -> None:
    if not items:
        raise ValueError("A batch needs at least one item.")
    for item in items:
        if not isinstance(item, ImageWithBoxes):
            raise TypeError(f"A batch cannot be made of a {type(item).__name__}. It takes ImageWithBoxes.")
        if _kind(item) != _kind(items[0]):
            raise ValueError(
                f"The items of a batch must be alike, but {items[0].key!r} has {_kind(items[0])} "
                f"and {item.key!r} has {_kind(item)}."
            )


def _kind(item: Item[Any]) -> str:
    masks = [] if item.target.shapes is None else ["masks"]
    return ", ".join([f"{item.picture.channels} channels", *sorted(item.target.object_fields()), *masks])


def _join_fields(targets: Sequence[BoxTarget]) -> dict[str, np.ndarray]:
    """The per-object fields that a tensor can hold. Text stays with the items."""
    fields = [target.object_fields() for target in targets]
    return {
        name: np.concatenate([field[name] for field in fields])
        for name in fields[0]
        if all(field[name].dtype.kind in "biuf" for field in fields)
    }
