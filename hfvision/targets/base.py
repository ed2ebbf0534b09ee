"""`TargetKind`: all that the package needs to know about one kind of target, and what a kind gives to a batch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfvision.codecs.decode import encoded_file
from hfvision.codecs.encoded import Encoded
from hfvision.data.extras import Extras, file_raster, is_depth
from hfvision.data.file_raster import FileRaster
from hfvision.data.item import Item
from hfvision.data.metainfo import IGNORE_INDEX, FlipPairs, Metainfo, RasterRole
from hfvision.data.raster import Raster
from hfvision.data.targets import MaskTarget, objects_of
from hfvision.errors import DataError
from hfvision.render.batch_plan import Plans
from hfvision.render.chain import Chain
from hfvision.render.collage import Layer
from hfvision.render.fused_raster import warp_raster
from hfvision.shards.schema import SOURCE_SIZE, Restored, Row
from hfvision.shards.writer import holds_floats
from hfvision.utils import is_tensor, to_numpy
from hfvision.window import Size, Window

GONE = -1
"""The label of a class that a relabelling leaves out."""

_NO_EXTRAS = Extras()
KNOWN_COLUMNS = frozenset(
    ("key", "image", "height", "width", "image_id", "objects", "semantic", "polygons", SOURCE_SIZE)
)
TILE_COLUMNS = ("source_key", "window")
KNOWN_FIELDS = frozenset(("bbox", "category", "area", "iscrowd", "polygons", "rle", "keypoints", "corners"))
# What new pixels get: no instance, and the colour of what is unlabelled.
_FILLS = {"instance": 0, "color": 0}

Facts = dict[str, pa.Array]
"""Entries of `Stream.info` for many samples, as columns."""
ReadColumn = Callable[[str], pa.Array | None]
"""A function that returns a stored column of a shard, or None if there is none of that name or it holds images."""
RasterChange = Callable[[str, Raster], Raster]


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


def collate_extra(values: Sequence[Any], canvas: Size, may_stack: bool = True) -> Any:
    """Collate one extra of all the samples, with None where a sample lacks it. See `Batch.extras`."""
    given = [value.to_plane() if isinstance(value, Raster) else value for value in values]
    arrays = [_as_numbers(value) for value in given]
    numbers = [array for array in arrays if array is not None]
    if not numbers or len(numbers) < sum(value is not None for value in given):
        return given
    if may_stack and len(numbers) == len(values):
        are_rasters = all(isinstance(value, Raster) for value in values)
        if are_rasters and len({array.shape[2:] for array in numbers}) == 1:
            return stack_padded(numbers, [raster.fill for raster in values], canvas)
        if len({array.shape for array in numbers}) == 1:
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


class RowCounts(NamedTuple):
    """What a stored row holds.

    Attributes:
        labels: The classes that occur, each once.
        totals: Counts by name. Names of the form "group.part" are shown together.
        by_label: For a measure such as "pixels", how many each class has.
    """

    labels: Collection[int] = ()
    totals: Mapping[str, int] = {}
    by_label: Mapping[str, Mapping[int, int]] = {}


class Relabeling:
    """A map from the classes of `old` to those of `new`, by their names, of which `renamed` changes some.

    `labels[i]` is the new label of old class i, or GONE. `without` names the parts of targets to leave out.
    """

    def __init__(
        self, old: Metainfo, new: Metainfo, without: Collection[str] = (), renamed: Mapping[str, str | None] = {}
    ) -> None:
        self.old = old
        self.new = new
        self.without = without
        self.renamed = renamed
        label_of: dict[str | None, int] = {name: label for label, name in enumerate(new.classes)}
        self.labels = np.array([label_of.get(renamed.get(name, name), GONE) for name in old.classes], np.int64)

    @cached_property
    def pixel_table(self) -> np.ndarray:
        """The new value for every value of a semantic mask."""
        ignore = self.new.ignore_index
        table = np.full(2**16, ignore, np.min_scalar_type(ignore))
        table[: len(self.labels)] = np.where(self.labels == GONE, ignore, self.labels)
        return table


class TargetKind:
    """How one kind of target is stored, warped, tiled, drawn and batched.

    The defaults suit a target that has no geometry and no classes. The rasters in its `extras` follow the image.

    Attributes:
        item_class: The class of the samples.
        column: The column of a stored row that this kind cannot do without.
        classifies: What the dataset's classes are given to. An image has one class, or any number as its tags. A
            target for objects or pixels has a `canvas_size`.
    """

    item_class: type[Any]
    column: str
    classifies: Literal["image", "tags", "objects", "pixels"] | None = None

    @property
    def has_geometry(self) -> bool:
        return self.classifies in ("objects", "pixels")

    @property
    def gives_items(self) -> bool:
        return issubclass(self.item_class, Item)

    # Rows

    def read_sample(self, row: Row, metainfo: Metainfo) -> Any:
        """Make the sample of a row, which holds lists of numbers as arrays, and images as `Encoded` or as rasters."""
        details = {"key": row["key"], "image_id": row.get("image_id"), "metainfo": metainfo}
        if isinstance(row.get("window"), dict):
            details |= {"source_key": row["source_key"], "window": Window(**row["window"])}
            row = {name: value for name, value in row.items() if name not in TILE_COLUMNS}
        if metainfo.rasters:
            details["rasters"] = {name: stored_image(row[name], row, metainfo, role) for name, role in metainfo.rasters}
            row = {name: value for name, value in row.items() if name not in details["rasters"]}
        target = self.read_target(row, metainfo)
        if not hasattr(target, "extras") and (extras := stored_extras(row, metainfo, self.column)):
            details["extras"] = {name: value for name, value in extras.items() if not isinstance(value, Raster)}
        return self.item_class(self.read_image(row, metainfo), target, **details)

    def read_image(self, row: Row, metainfo: Metainfo) -> Raster:
        return stored_image(row["image"], row, metainfo)

    def read_target(self, row: Row, metainfo: Metainfo) -> Any:
        raise NotImplementedError

    def columns(self, item: Item[Any]) -> Row:
        """Return the columns that `read_target` reads, except for the image's extras. Pictures stay rasters."""
        raise NotImplementedError

    def stored_columns(self, item: Item[Any]) -> Row:
        """Return `columns` with the image, which is a raster too, so that a writer can keep its bytes."""
        row = self.columns(item)
        row.setdefault("image", item.lazy_image)
        return row

    def count(self, row: Row, metainfo: Metainfo) -> RowCounts:
        return RowCounts(totals={self.column: len(row[self.column])})

    def facts(self, read: ReadColumn, names: Collection[str], metainfo: Metainfo) -> Facts | None:
        """Read entries of `info` for a whole shard at once. Return None unless the stored columns hold them all."""
        facts = {name: _source_keys(read) if name == "source_key" else read(name) for name in names}
        return None if any(column is None for column in facts.values()) else facts

    # Geometry

    def warp(self, target: Any, chain: Chain) -> Any:
        """Move the target onto the chain's last canvas."""
        return map_rasters(target, lambda _, raster: warp_raster(raster, chain))

    def cut(self, target: Any, window: Window, chain: Chain, min_area_ratio: float) -> Any:
        """Cut out the target of a tile. `chain` crops to `window`. An object needs `min_area_ratio` inside it."""
        return self.warp(target, chain)

    def unwarp(self, target: Any, back: Chain, flip_pairs: FlipPairs, /) -> Any:
        """Move a prediction onto the original canvas. `back` is the inverse of the item's warps."""
        return self.warp(target, back)

    def join(self, targets: Sequence[Any], layers: Sequence[Layer]) -> Any:
        """Join the targets of several samples that lie on one canvas, each in its layer."""
        raise NotImplementedError

    # Classes

    def labels(self, target: Any) -> np.ndarray:
        """Return the (N,) classes that occur. They may repeat."""
        raise NotImplementedError

    def relabel(self, target: Any, relabeling: Relabeling) -> Any:
        if self.classifies:
            raise NotImplementedError
        return target

    # Descriptions and batches

    def info(self, item: Any) -> dict[str, Any]:
        """Return the entries of `Stream.info` for one sample."""
        facts = {"key": item.key, "image_id": item.image_id, "height": item.size[0], "width": item.size[1]}
        if item.window is not None:
            facts |= {"source_key": item.source_key, "window": item.window}
        return facts | {name: value for name, value in sample_extras(item).items() if not isinstance(value, Raster)}

    def drawn(self, target: Any, with_masks: bool = True) -> dict[str, Any]:
        """Return what a drawing shows: any of `boxes`, `labels`, `keypoints`, `masks`, `semantic` and `text`."""
        return {}

    def parts(self, target: Any) -> tuple[str, ...]:
        """Name the target's parts. A batch's targets must agree in them, and so must joined streams."""
        return ()

    def batch_fields(self, items: Sequence[Any], canvas: Size) -> BatchFields:
        """Collate the targets for a batch whose images are padded to `canvas`. The images' extras are added later."""
        return BatchFields()


def _source_keys(read: ReadColumn) -> pa.Array | None:
    return read("key") if read("window") is None else pc.coalesce(read("source_key"), read("key"))


def target_extras(target: Any) -> Extras:
    return getattr(target, "extras", _NO_EXTRAS)


def image_extras(target: Any) -> dict[str, Any]:
    """Return the target's extras that belong to the whole image and not to each object. Rasters stay unread."""
    if (objects := objects_of(target)) is None:
        return target_extras(target).stored
    extras = {name: value for name, value in objects.extras.stored.items() if not isinstance(value, np.ndarray)}
    return extras if objects is target else extras | target.extras.stored


def sample_extras(item: Item[Any]) -> dict[str, Any]:
    """Return the item's extras together with the `image_extras` of its target."""
    return {**item._extras, **image_extras(item.target)}


def map_extras(target: Any, change: Callable[[Extras], Extras]) -> Any:
    """Return the target with `change` applied to its extras and to those of its instances, or itself if none differ."""
    changes = {}
    extras = target_extras(target)
    if extras.stored and (new_extras := change(extras)) is not extras:
        changes["extras"] = new_extras
    if isinstance(target, MaskTarget) and (instances := map_extras(target.instances, change)) is not target.instances:
        changes["instances"] = instances
    return target.replace(**changes) if changes else target


def map_rasters(target: Any, change: RasterChange) -> Any:
    """Return the target with `change(name, raster)` in the place of each of its rasters."""
    target = map_extras(target, lambda extras: extras.map_rasters(change))
    if isinstance(target, MaskTarget):
        return target.replace(semantic=change("semantic", target.lazy_semantic))
    return target


def map_item_rasters(item: Item[Any], change: RasterChange) -> Item[Any]:
    """Return the item with `change(name, raster)` in the place of its "image" and of all its other rasters.

    `change` may not move pixels. The targets of a clip's frames stay as they are, since their rasters share names.
    """
    target = map_rasters(item.target, change)
    return item._moved(change("image", item.lazy_image), target, item.history)._with_rasters(change)


def stored_image(image: Encoded | Raster, row: Row, metainfo: Metainfo, role: RasterRole = "image") -> Raster:
    """Wrap a row's image, or one of its further rasters, as a lazy Raster."""
    _check_size(image, row)
    return file_raster(image, role, metainfo.pixels) if isinstance(image, Encoded) else image


def stored_mask(column: str, row: Row, metainfo: Metainfo) -> Raster:
    """Wrap the picture in one of a target's columns as a lazy Raster."""
    mask = row[column]
    _check_size(mask, row)
    if not isinstance(mask, Encoded):
        return mask
    return FileRaster(mask, "depth") if is_depth(column) else FileRaster(mask, "mask", mask_fill(column, metainfo))


def role_of_column(column: str, metainfo: Metainfo) -> RasterRole | None:
    """Return the role of a column of images, or None if it belongs to the target."""
    return "image" if column in ("image", "frames") else dict(metainfo.rasters).get(column)


def column_raster(column: str, data: bytes, name: str, metainfo: Metainfo) -> Raster:
    """Wrap the bytes of a file from any column of images as a lazy Raster."""
    role = role_of_column(column, metainfo)
    if role is None and is_depth(column):
        role = "depth"
    elif role is None and holds_floats(data):
        role = "continuous"
    if role is None:
        return FileRaster(encoded_file(data, name, is_native=False), "mask", mask_fill(column, metainfo))
    file = encoded_file(data, name, is_native=role != "image" or metainfo.pixels == "native")
    return file_raster(file, role, metainfo.pixels)


def mask_fill(column: str, metainfo: Metainfo) -> int:
    """Return the value that the pixels which a transform adds get in a column of masks."""
    return metainfo.ignore_index if column == "semantic" else _FILLS.get(column, IGNORE_INDEX)


def stored_extras(row: Row, metainfo: Metainfo, *target_columns: str) -> dict[str, Any]:
    """Return the row's non-standard columns. Lists stay lists, since an array would be taken for an object field."""
    extras = {name: value for name, value in row.items() if name not in KNOWN_COLUMNS and name not in target_columns}
    for name, value in extras.items():
        if isinstance(value, Encoded | Raster):
            extras[name] = stored_mask(name, row, metainfo)
        elif isinstance(value, np.ndarray):
            extras[name] = value.tolist()
        elif isinstance(value, Restored):
            extras[name] = value.value
    return extras


def _check_size(image: Encoded | Raster, row: Row) -> None:
    if image.size != (row["height"], row["width"]):
        name = image.name if isinstance(image, Encoded) else f"An image of {row['key']!r}"
        raise DataError(
            f"{name} is {image.size[1]}x{image.size[0]}, but its row says {row['width']}x{row['height']}, "
            "so the annotations would not fit. Resize with hfvision.transforms, which moves them too."
        )
