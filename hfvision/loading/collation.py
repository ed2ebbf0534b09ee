"""Renders items into one block of memory, and makes a Batch of that block. The two may be in different processes."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hfvision.items.item import ImageWithCaptions, ImageWithLabel, ImageWithMasks, Item
from hfvision.items.masks import paint
from hfvision.items.objects import Objects, objects_of
from hfvision.loading.batch import NO_LABEL, Batch
from hfvision.loading.block_layout import BlockLayout, Move
from hfvision.pipeline.history import History
from hfvision.pipeline.target_plan import follower
from hfvision.timing import timed
from hfvision.window import Window


@dataclass
class Packed(BlockLayout):
    """All of a batch but its pixels: small enough to pickle.

    Attributes:
        object_fields: Each field of all objects of all images, joined; `counts` tells how many each image has.
        image_fields: Each numeric extra that belongs to an image, as a (B,) array.
        origins: See `Batch`.
    """

    object_fields: dict[str, np.ndarray]
    counts: list[int]
    image_fields: dict[str, np.ndarray]
    keys: list[str]
    image_ids: list[int | str | None]
    sizes: np.ndarray
    labels: np.ndarray | None
    captions: list[list[str]] | None
    source_keys: list[str]
    windows: list[Window | None]
    origins: bytes

    def unpack(self, block: np.ndarray, move: Move) -> Batch:
        return _unpack(self, block, move)


def collate(items: Sequence[Any]) -> Any:
    """A Batch of items, or a TensorDict of bags, as the `collate_fn` of a stock DataLoader."""
    packed, block = pack(items, lambda nbytes: np.empty(nbytes, np.uint8))
    return packed.unpack(block, torch.from_numpy)


@timed("render")
def pack(items: Sequence[Any], allocate: Callable[[int], np.ndarray]) -> tuple[BlockLayout, np.ndarray]:
    """`allocate` gives a uint8 block of the size asked for. It may hold an earlier batch: all of it is written."""
    if items and isinstance(items[0], Mapping) and "X" in list(items[0].keys()):
        from hfvision.loading.bag_packing import pack_bags

        return pack_bags(items, allocate)
    _check_alike(items)
    first, targets = items[0], [item.target for item in items]
    objects = [found for item in items if (found := objects_of(item.target)) is not None]
    counts = [len(found) for found in objects]
    sizes = np.array([item.size for item in items], np.int64)
    canvas = tuple(sizes.max(axis=0).tolist())
    layouts = {"images": ((len(items), *first.picture.shape[:-3], *canvas, first.picture.channels), "uint8")}
    if objects and objects[0].shapes is not None:
        layouts["masks"] = (sum(counts), *canvas), "uint8"
    if isinstance(first, ImageWithMasks):
        # torch can do next to nothing with uint16.
        wide = any(target.semantic.dtype != np.uint8 for target in targets)
        layouts["semantic"] = (len(items), *canvas), "int32" if wide else "uint8"
    metainfo = first.metainfo if [item.metainfo for item in items].count(first.metainfo) == len(items) else None
    packed = Packed(
        layouts,
        _join_object_fields(objects),
        counts,
        _join_image_fields(targets),
        [item.key for item in items],
        [item.image_id for item in items],
        sizes,
        np.array([NO_LABEL if t is None else t for t in targets], np.int64)
        if isinstance(first, ImageWithLabel)
        else None,
        targets if isinstance(first, ImageWithCaptions) else None,
        [item.source_key for item in items],
        [item.window for item in items],
        pickle.dumps((metainfo, [History.of(item).packed() for item in items])),
    )
    block = allocate(packed.nbytes)
    _render(items, objects, packed.arrays(block))
    return packed, block


def _render(items: Sequence[Item[Any]], objects: list[Objects], arrays: dict[str, np.ndarray]) -> None:
    canvas = arrays["images"].shape[-3:-1]
    for item, image in zip(items, arrays["images"], strict=True):
        rows, columns = item.size
        if (rows, columns) == canvas:
            item.picture.write(image)
        else:
            item.picture.write(image[..., :rows, :columns, :])
            image[..., :rows, columns:, :] = image[..., rows:, :, :] = 0
    if "semantic" in arrays:
        for item, plane in zip(items, arrays["semantic"], strict=True):
            rows, columns = item.size
            plane[:rows, :columns] = item.target.semantic
            plane[:rows, columns:] = plane[rows:] = item.target.ignore_index
    if "masks" in arrays:
        arrays["masks"][...] = 0
        ends = np.cumsum([len(target) for target in objects])
        for target, planes in zip(objects, np.split(arrays["masks"], ends[:-1]), strict=True):
            paint(target.shapes or (), target.canvas_size, planes)


def _unpack(packed: Packed, block: np.ndarray, move: Move) -> Batch:
    arrays = {name: move(array) for name, array in packed.arrays(block).items()}
    images, semantic = arrays.pop("images").movedim(-1, -3), arrays.pop("semantic", None)
    of_objects = {name: move(array) for name, array in packed.object_fields.items()} | arrays
    fields = {name: move(array).unbind() for name, array in packed.image_fields.items()}
    fields |= {name: joined.split_with_sizes(packed.counts) for name, joined in of_objects.items()}
    targets = [dict(zip(fields, own, strict=True)) for own in zip(*fields.values(), strict=True)]
    return Batch(
        images,
        targets or [{} for _ in packed.keys],
        packed.keys,
        packed.image_ids,
        move(packed.sizes),
        torch.from_numpy(np.ones(len(packed.keys), bool)),
        semantic,
        None if packed.labels is None else move(packed.labels),
        packed.captions,
        packed.source_keys,
        packed.windows,
        packed.origins,
    )


def _check_alike(items: Sequence[Item[Any]]) -> None:
    if not items:
        raise ValueError("A batch needs at least one item.")
    for item in {type(item): item for item in items}.values():
        follower(item, "A batch cannot be made of")
    first = _kind(items[0])
    for item in items:
        if _kind(item) != first:
            raise ValueError(
                f"The items of a batch must be alike, but {items[0].key!r} is {_described(*first)} "
                f"and {item.key!r} is {_described(*_kind(item))}."
            )


def _kind(item: Item[Any]) -> tuple[type, int, tuple[int, ...], tuple[bool, int | None] | None]:
    shape, objects = item.picture.shape, objects_of(item.target)
    keypoints = None if objects is None or objects.keypoints is None else objects.keypoints.shape[1]
    return type(item), shape[-1], shape[:-3], None if objects is None else (objects.shapes is not None, keypoints)


def _described(kind: type, channels: int, frames: tuple[int, ...], objects: tuple[bool, int | None] | None) -> str:
    parts = [f"{channels} channels", *(f"{count} frames" for count in frames)]
    if objects is not None:
        parts += ["boxes, masks" if objects[0] else "boxes", *[f"{objects[1]} keypoints"] * (objects[1] is not None)]
    return f"{kind.__name__} with {', '.join(parts)}"


def _join_object_fields(targets: Sequence[Objects]) -> dict[str, np.ndarray]:
    """The per-object fields that all have, and that a tensor can hold. Text stays with the items."""
    fields = [target.object_fields() for target in targets]
    return {
        name: np.concatenate([field[name] for field in fields])
        for name in (fields[0] if fields else ())
        if all(name in field and field[name].dtype.kind in "biuf" for field in fields)
    }


def _join_image_fields(targets: Sequence[Any]) -> dict[str, np.ndarray]:
    extras: list[dict[str, Any]] = [target.extras.stored if hasattr(target, "extras") else {} for target in targets]
    return {
        name: np.array([values[name] for values in extras])
        for name in extras[0]
        if all(isinstance(values.get(name), int | float | np.number) for values in extras)
    }
