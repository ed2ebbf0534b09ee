"""Our own rows, as a stock reader shows them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from datasets import Features, Image

from hfvision.codecs.encoded import Encoded
from hfvision.errors import DataError
from hfvision.items.further_rasters import array_raster, is_depth
from hfvision.items.metainfo import IGNORE_INDEX, Metainfo, Pixels, with_pixels
from hfvision.items.rasters import Raster, label_raster
from hfvision.shards.containers import tar_images
from hfvision.shards.schema import Row, described_metainfo, image_columns, map_images
from hfvision.sources.hf_datasets.images import decoded_values, file_bytes, native_values, one_plane, row_image
from hfvision.targets.base import column_raster, mask_fill, role_of_column
from hfvision.targets.table import KINDS, task_kind


class OwnRows:
    """`images` are the columns that hold them. None stands for a tar's members, where the rest is in `json`."""

    def __init__(self, metainfo: Metainfo, images: Sequence[str] | None) -> None:
        self.metainfo, self._images = metainfo, images

    def row(self, values: Mapping[str, Any], where: str) -> Row:
        if self._images is None:
            row, images = _json_columns(values["json"], where), tar_images(values)
        else:
            row, images = dict(values), {name: values[name] for name in self._images}
        if missing := _needed(self.metainfo) - row.keys() - images.keys():
            raise DataError(f"{where} lacks {min(missing)!r}, which {self.metainfo.task} needs. Keep all its parts.")
        name = f"Image {row['key']!r} in {where}"
        for column, value in images.items():
            read = partial(self._picture, column, name=name)
            row[column] = read(value) if column == "image" else map_images(read, value)
        return {name: value for name, value in row.items() if value is not None or name == "label"}

    def column(self, name: str, read: Callable[[str], pa.Array]) -> pa.Array | None:
        return read(name) if self._images is not None else read("json").field(name)

    def stored_column(self, name: str, features: Features, read: Callable[[str], pa.Array]) -> pa.Array | None:
        return read(name) if self._images is not None and name in features and name not in self._images else None

    def _picture(self, column: str, value: Any, name: str) -> Encoded | Raster:
        if (role := role_of_column(column, self.metainfo)) == "image":
            return row_image(value, name, self.metainfo.pixels)
        if (data := file_bytes(value, name)) is not None:
            return column_raster(column, data, name, self.metainfo)
        if role or is_depth(column) or getattr(value, "mode", None) == "F":
            return array_raster(native_values(value, name), role or ("depth" if is_depth(column) else "continuous"))
        values, fill = decoded_values(value, name), mask_fill(column, self.metainfo)
        if fill > IGNORE_INDEX and values.dtype == np.uint8:
            raise DataError(f"{name} has a 16-bit mask, which was decoded to 8 bits. Leave the decoding to hfvision.")
        has_colors = column == "color" and values.ndim == 3
        return label_raster(values[..., :3] if has_colors else one_plane(values, name), fill)


def own_rows(features: Features, description: str, pixels: Pixels | None = None) -> OwnRows | None:
    """A reader for rows that hfvision made, or None if the dataset lacks hfvision's metainfo or columns."""
    metainfo = described_metainfo(description)
    if metainfo is None or metainfo.task not in KINDS or not task_kind(metainfo).gives_items:
        return None
    in_tar = "jpg" in features and isinstance(features.get("json"), dict)
    columns = features["json"] | tar_images(features) if in_tar else features
    if _needed(metainfo) - columns.keys() or not isinstance(columns["image"], Image):
        return None
    if _class_names(columns, metainfo) not in (None, metainfo.classes):
        raise DataError(
            "The dataset's classes were changed after hfvision loaded it. Take the original, or give classes=."
        )
    return OwnRows(with_pixels(metainfo, pixels, "The dataset"), None if in_tar else image_columns(features))


def _needed(metainfo: Metainfo) -> set[str]:
    return {"key", "image", "height", "width", task_kind(metainfo).column, *dict(metainfo.rasters)}


def _class_names(columns: Mapping[str, Any], metainfo: Metainfo) -> tuple[str, ...] | None:
    """The class names in the columns' features, or None if they have none."""
    column = task_kind(metainfo).column
    feature = columns["objects"]["category"].feature if column == "objects" else columns[column]
    feature = feature.feature if column == "labels" else feature
    return tuple(feature.names) if hasattr(feature, "names") else None


def _json_columns(member: Any, where: str) -> Row:
    try:
        row = msgspec.json.decode(member, type=dict) if isinstance(member, bytes) else dict(member)
    except msgspec.DecodeError as error:
        raise DataError(f"{where} has a damaged json member: {error}. Copy or build the shard again.") from None
    if "objects" in row:
        # JSON gives an empty list no type, and a batch has only the fields that are numbers in all of its items.
        empty = np.zeros(0, np.int64)
        row["objects"] = {name: values if len(values) else empty for name, values in row["objects"].items()}
    return row
