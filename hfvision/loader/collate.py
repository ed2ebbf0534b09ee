"""Renders samples into one buffer, and makes a batch of that buffer. The two may be in different processes."""

import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from hfvision.codecs.headers import MAX_PIXELS
from hfvision.data.extras import missing_field
from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo
from hfvision.data.raster import IMAGE_KINDS, Raster
from hfvision.errors import name_sample
from hfvision.loader.batch import Batch
from hfvision.loader.batch_layout import ONLY_THE_BATCH, BatchLayout
from hfvision.loader.dataloader_buffers import BatchMemory
from hfvision.loader.device import NoData, Normalizer
from hfvision.loader.draft_batch import DraftBatch
from hfvision.loader.small_images import stacked_images
from hfvision.render.batch_plan import Plans, RenderCommand, commands_of, fill_command, is_rgb, pack_commands
from hfvision.render.gpu.packing import GpuPlans, pack_plans
from hfvision.render.numba_renderer import render_on_cpu
from hfvision.streams.sources.dataset_rows import KNOWN_CLASSES, HfvisionRows
from hfvision.targets.base import (
    BatchFields,
    PendingArray,
    RaggedArrays,
    TargetKind,
    collate_extra,
    role_of_column,
    sample_extras,
)
from hfvision.targets.registry import KINDS, ViewSet, from_user, is_picture, marked_metainfo, sample_kind
from hfvision.timing import timed
from hfvision.transforms.draft import Draft
from hfvision.transforms.history import History, PackedHistory, stored_item
from hfvision.window import Size, Window

if TYPE_CHECKING:
    from tensordict import TensorDict

ALIGNMENT = 64

Allocate = Callable[[int], np.ndarray]
"""Gives a uint8 buffer of that many bytes. It may hold an earlier batch."""


class _InBuffer(NamedTuple):
    """The place of a large array, so that the fields of a batch are small enough to pickle."""

    offset: int
    shape: tuple[int, ...]
    dtype: str

    def view(self, buffer: np.ndarray) -> np.ndarray:
        nbytes = math.prod(self.shape) * np.dtype(self.dtype).itemsize
        return buffer[self.offset : self.offset + nbytes].view(self.dtype).reshape(self.shape)


class PackedMasks(NamedTuple):
    """Masks on their way to a device, eight pixels of a row to a byte."""

    packed: Any
    width: int

    def dense(self) -> torch.Tensor:
        shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=self.packed.device)
        return (self.packed[..., None] >> shifts).bitwise_and_(1).flatten(-2)[..., : self.width].contiguous()


def collate(items: "Sequence[Item[Any] | Mapping[str, Any] | TensorDict]") -> "Batch | TensorDict":
    """Make a batch of samples. It serves as the `collate_fn` of a stock DataLoader.

    Args:
        items: Items of one class with the same channels and dtype, whose sizes may differ. Or views, bags, or the rows
            of `map_dataset`.

    Returns:
        A `Batch` on the CPU, or a TensorDict for bags.

    Example:
        ```python
        stream = hfvision.stream("shards/coco", "train")
        batch = hfvision.collate([stream[0], stream[1]])
        ```
    """
    samples = list(map(_as_sample, items))
    memory = BatchMemory()
    fields, buffer = write_pending(sample_fields(samples), memory.allocate)
    return assemble(to_tensors(fields, buffer, memory.tensor))


def _as_sample(given: Any) -> Any:
    if hasattr(type(given), "current_item"):  # it is from `webdataset_stage`
        return given.current_item()
    return row_item(given) if type(given) is dict and "X" not in given else from_user(given)


def row_item(row: Any, metainfo: Metainfo | None = None) -> Item[Any]:
    """Make the item of a row of `map_dataset`, in the plain, the NumPy or the torch format."""
    if "image" not in row:
        raise ValueError(
            f"This row has no image, only {', '.join(row) or 'nothing'}. Keep the columns of map_dataset: a Trainer "
            "needs remove_unused_columns=False."
        )
    metainfo = metainfo or marked_metainfo(row["image"]) or _metainfo_by_columns(row)
    pictures = [name for name, value in row.items() if value is not None and _is_pixels(name, value, metainfo)]
    values = {name: np.asarray(value) if name in pictures else _plain(value) for name, value in row.items()}
    if "frames" in values:
        values["frames"] = list(values["frames"])
    values = {"key": ""} | values | dict(zip(("height", "width"), values["image"].shape, strict=False))
    known_classes = values.pop(KNOWN_CLASSES, None)
    item = stored_item(HfvisionRows(metainfo, pictures).row(values, "a mapped row"), metainfo)
    if known_classes is not None:
        item.provenance = item.provenance._replace(known_classes=tuple(known_classes))
    return item


def _is_pixels(name: str, value: Any, metainfo: Metainfo) -> bool:
    return bool(role_of_column(name, metainfo) or name == "semantic" or is_picture(value) or marked_metainfo(value))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | float | str):
        return [_plain(element) for element in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _metainfo_by_columns(row: Mapping[str, Any]) -> Metainfo:
    """Find the task of a row whose image was replaced, and with it the metainfo."""
    tasks = [task for task in ("segmentation", *KINDS) if KINDS[task].gives_items and KINDS[task].column in row]
    if not tasks or not is_picture(np.asarray(row["image"])) or np.shape(row["image"])[2:] != (3,):
        raise ValueError(
            f"A row with {', '.join(row)} is not as map_dataset made it: it needs an (H, W, 3) uint8 image and a "
            "target. Change pixels inside the pipeline of map_dataset."
        )
    is_rotated = tasks[0] == "detection" and "corners" in row["objects"]
    return Metainfo(task="rotated_detection" if is_rotated else tasks[0])


@timed("render")
def write_pending(
    fields: BatchFields, allocate: Allocate, packs_bits: bool = False, packs_plans: bool = False
) -> tuple[BatchFields, np.ndarray]:
    """Write a batch's large arrays into one buffer, and return that with the fields that refer to it.

    For a device, masks may be packed as bits, and images may be left as plans.
    """
    pending: list[tuple[PendingArray, _InBuffer]] = []
    nbytes = 0

    def place(array: PendingArray) -> _InBuffer:
        nonlocal nbytes
        pending.append((array, _InBuffer(nbytes, array.shape, array.dtype.str)))
        nbytes += math.ceil(math.prod(array.shape) * array.dtype.itemsize / ALIGNMENT) * ALIGNMENT
        return pending[-1][1]

    def reserve(value: Any) -> Any:
        if not isinstance(value, PendingArray):
            return value
        if packs_bits and value.as_bits:
            return PackedMasks(place(value.as_bits), value.shape[-1])
        if packs_plans and value.plans:
            plans = pack_plans(value.plans(), value.shape)
            return plans._replace(sent=place(PendingArray((plans.sent.nbytes,), np.dtype(np.uint8), plans.sent.write)))
        return place(value)

    fields = fields.map(reserve)
    buffer = allocate(nbytes)
    for array, in_buffer in pending:
        array.write(in_buffer.view(buffer))
    return fields, buffer


def to_tensors(fields: BatchFields, buffer: np.ndarray, move: Callable[[np.ndarray], torch.Tensor]) -> BatchFields:
    """Make a tensor of each array with `move`. If that copies nothing, the large ones keep `buffer` alive."""

    def convert(value: Any) -> Any:
        if isinstance(value, _InBuffer):
            return move(value.view(buffer))
        if isinstance(value, PackedMasks):
            return value._replace(packed=move(value.packed.view(buffer)))
        if isinstance(value, GpuPlans):
            return value._replace(sent=move(value.sent.view(buffer)))
        if isinstance(value, RaggedArrays):
            return [None if array is None else move(array) for array in value.arrays]
        return move(value) if isinstance(value, np.ndarray) else value

    return fields.map(convert)


def assemble(fields: BatchFields, normalization: Normalizer | None = None) -> Any:
    """Make the batch of fields that are tensors."""
    if fields.assemble is not None:
        return fields.assemble(fields.attributes, normalization)
    if fields.views:
        return _assemble_views(fields, normalization)
    attributes = fields.attributes
    images = attributes["images"].movedim(-1, -3)
    attributes["images"] = images if normalization is None else normalization(images, attributes.get("_nodata", ()))
    rasters = {name: values.movedim(-1, -3) if values.ndim > 3 else values for name, values in fields.rasters.items()}
    if normalization is not None:
        for name, nodata in attributes.get("_second_images", {}).items():
            rasters[name] = normalization(rasters[name], nodata)
    of_targets = {name: fields.extras[name] for name in attributes.pop("_raster_extras", ())}
    if "valid" not in attributes:
        attributes["valid"] = torch.ones(len(images), dtype=torch.bool, device=images.device)
    numbers = {name: value for name, value in fields.extras.items() if torch.is_tensor(value) and value.ndim == 1}
    columns = {name: values.unbind() for name, values in numbers.items()}
    columns |= {name: joined.split_with_sizes(fields.counts) for name, joined in fields.objects.items()}
    targets = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return Batch(
        **attributes,
        targets=targets or [{} for _ in attributes["keys"]],
        extras=fields.extras,
        rasters=of_targets | rasters,
    )


def _assemble_views(fields: BatchFields, normalization: Normalizer | None) -> Batch:
    batches: dict[str, Any] = {}
    for (name, number), view in fields.views.items():
        view.attributes |= fields.attributes
        batch = assemble(view, normalization)
        batches[name] = batch if number is None else [*batches.get(name, ()), batch]
    first = next(iter(batches.values()))
    return replace(first[0] if isinstance(first, list) else first, view_batches=batches)


@timed("render")
def sample_fields(samples: Sequence[Any], pad_multiple: int = 1, layout: BatchLayout = ONLY_THE_BATCH) -> BatchFields:
    if not samples:
        raise ValueError("A batch needs at least one item.")
    kind = sample_kind(samples[0], "A batch cannot be made of")
    if drafts := DraftBatch.of(samples):
        return _draft_fields(drafts, pad_multiple, layout)
    if isinstance(samples[0], Item):
        samples = [sample.complete() if isinstance(sample, Draft) else sample for sample in samples]
        return _item_fields(samples, kind, pad_multiple, layout)
    if not isinstance(samples[0], ViewSet):
        return kind.batch_fields(samples, (0, 0))
    views = [sample.by_place() for sample in samples]
    by_place = {place: [items[place] for items in views] for place in views[0]}
    return BatchFields(views={place: sample_fields(items, pad_multiple, layout) for place, items in by_place.items()})


@timed("plan")
def _draft_fields(batch: DraftBatch, pad_multiple: int, layout: BatchLayout) -> BatchFields:
    drafts = batch.drafts
    sizes, canvas = _sizes_and_canvas(drafts, pad_multiple)
    if (images := stacked_images(batch, canvas)) is None:
        drafts = list(batch)
        rasters = [draft.lazy_image for draft in drafts]
        if len({raster.channels for raster in rasters}) > 1:
            _check_alike([draft.complete() for draft in drafts], sample_kind(drafts[0]))
        images = _image_field(drafts, rasters, canvas)
    fields = batch.fields()
    fields.extras = {name: [None] * len(drafts) for name in layout.lists} | fields.extras
    fields.attributes |= {"images": images, "sizes": sizes, "_origins": _pack_origins(drafts, batch.histories())}
    return fields


def _sizes_and_canvas(items: Sequence[Item[Any]], pad_multiple: int) -> tuple[np.ndarray, Size]:
    """Return the (B, 2) sizes of the images, and the size that they are padded to."""
    sizes = np.fromiter(chain.from_iterable([item.size for item in items]), np.int64).reshape(-1, 2)
    height, width = (-(-side // pad_multiple) * pad_multiple for side in sizes.max(axis=0).tolist())
    if height * width > MAX_PIXELS:
        key = items[sizes.prod(axis=1).argmax()].key
        raise ValueError(
            f"With {key!r}, the batch's images would be {width:,}x{height:,}, and the limit is {MAX_PIXELS:,} pixels. "
            "Tile, crop or resize them first."
        )
    return sizes, (height, width)


def _pack_origins(items: Sequence[Item[Any]], histories: list[PackedHistory]) -> bytes:
    metainfo = items[0].metainfo
    is_shared = [item.metainfo for item in items].count(metainfo) == len(items)
    return pickle.dumps((metainfo if is_shared else None, histories, [item.provenance for item in items]))


def _item_fields(items: Sequence[Item[Any]], kind: TargetKind, pad_multiple: int, layout: BatchLayout) -> BatchFields:
    _check_alike(items, kind)
    first = items[0]
    sizes, (height, width) = _sizes_and_canvas(items, pad_multiple)
    fields = kind.batch_fields(items, (height, width))
    for name, example in layout.object_fields.items() if fields.counts else ():
        if name not in fields.objects or not any(fields.counts):
            fields.objects[name] = missing_field(example, sum(fields.counts))
            fields.extras.pop(name, None)
    extras = [sample_extras(item) for item in items]
    for name in dict.fromkeys(name for of_item in extras for name in of_item):
        joined = collate_extra([of_item.get(name) for of_item in extras], (height, width), name not in layout.lists)
        fields.extras[f"image_{name}" if name in fields.extras else name] = joined
    for name in layout.lists:
        fields.extras.setdefault(name, [None] * len(items))
    if extras[0] and (names := [name for name, value in extras[0].items() if isinstance(value, Raster)]):
        fields.attributes["_raster_extras"] = [name for name in names if isinstance(fields.extras[name], PendingArray)]
    for name, raster in first._rasters.items():
        rasters = [item._rasters[name] for item in items]
        if raster.kind in IMAGE_KINDS:
            fields.rasters[name] = _image_field(items, rasters, (height, width))
            fields.attributes.setdefault("_second_images", {})[name] = _nodata(rasters)
        else:
            fields.rasters[name] = collate_extra(rasters, (height, width))
    images = [item.lazy_image for item in items]
    fields.attributes |= {
        "images": _image_field(items, images, (height, width)),
        "_nodata": _nodata(images),
        "keys": [item.key for item in items],
        "image_ids": [item.image_id for item in items],
        "sizes": sizes,
        "source_keys": [item.source_key for item in items],
        "windows": [item.window for item in items],
        "_origins": _pack_origins(items, [History.of(item).packed() for item in items]),
    }
    return fields


def _nodata(images: Sequence[Raster]) -> NoData:
    values = [None if image.kind == "photo" else image.nodata for image in images]
    return tuple(values if len(set(values)) > 1 else values[:1])


def _image_field(items: Sequence[Item[Any]], rasters: Sequence[Raster], canvas: Size) -> PendingArray:
    *frames, _, _, channels = rasters[0].shape
    shape = (len(items), *frames, *canvas, channels)
    dtype = rasters[0].dtype
    if not all(map(is_rgb, rasters)):
        return PendingArray(shape, dtype, partial(_write_images, items, rasters))

    @timed("plan")
    def plans() -> Plans:
        commands = [_padding(raster.size, canvas) + commands_of(raster) for raster in rasters]
        return pack_commands(commands, [item.key for item in items])

    return PendingArray(shape, dtype, lambda images: render_on_cpu(plans(), images), plans=plans)


def _write_images(items: Sequence[Item[Any]], rasters: Sequence[Raster], images: np.ndarray) -> None:
    canvas = images.shape[-3:-1]
    for item, raster, image in zip(items, rasters, images, strict=True):
        rows, columns = item.size
        if (rows, columns) != canvas:
            image[..., :rows, columns:, :] = image[..., rows:, :, :] = raster.fill
            image = image[..., :rows, :columns, :]
        try:
            raster.write(image)
        except Exception as error:
            name_sample(error, item.key, "rendering")
            raise


def _padding(size: Size, canvas: Size) -> list[RenderCommand]:
    areas = Window(0, size[1], size[0], canvas[1] - size[1]), Window(size[0], 0, canvas[0] - size[0], canvas[1])
    return [fill_command(area, (0, 0, 0)) for area in areas if not area.is_empty]


def _check_alike(items: Sequence[Item[Any]], kind: TargetKind) -> None:
    first = _layout(items[0], kind)
    for item in items:
        if type(item) is not type(items[0]) or _layout(item, kind) != first:
            raise ValueError(
                f"The items of a batch must be alike, but {items[0].key!r} is {_describe_item(items[0])} "
                f"and {item.key!r} is {_describe_item(item)}."
            )


def _layout(item: Item[Any], kind: TargetKind) -> tuple[Any, ...]:
    shape = item.lazy_image.shape
    return shape[-1], shape[:-3], item.lazy_image.dtype, kind.parts(item.target) + _raster_parts(item)


def _raster_parts(item: Item[Any]) -> tuple[str, ...]:
    parts = []
    for name, raster in sorted(item._rasters.items()):
        dtype = f" of {raster.dtype}" if raster.kind in IMAGE_KINDS else ""
        parts.append(f"the raster {name!r} with {raster.channels} channels{dtype}")
    return tuple(parts)


def _describe_item(item: Item[Any]) -> str:
    channels, frames, dtype, target = _layout(item, sample_kind(item, "A batch cannot be made of"))
    pixels = f"{channels} channels" if dtype == np.uint8 else f"{channels} channels of {dtype}"
    return f"{type(item).__name__} with {', '.join([pixels, *(f'{count} frames' for count in frames), *target])}"
