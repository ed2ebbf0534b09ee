"""Streams as Ray datasets, and the rows of a Ray dataset or any other dicts as items."""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import PIL.Image
from datasets import Features, Image

from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo
from hfvision.shards.schema import Row, describe, described_metainfo
from hfvision.streams.seeded_dataset import SeededDataset
from hfvision.streams.sources.columns import IMAGE_SUFFIX, ColumnOptions, is_picture_name
from hfvision.streams.sources.dataset_rows import ForeignRows, HfvisionRows, sample_features
from hfvision.targets.base import role_of_column
from hfvision.targets.registry import task_kind, to_row
from hfvision.transforms.history import stored_item

_METAINFO = "metainfo"  # a column, since a Ray dataset keeps nothing else through its maps
_ROWS_SEEN = 64  # to find the columns
_PICTURE_ROLES = ("image", "mask", "second_image", "depth")


def ray_dataset(samples: SeededDataset, metainfo: Metainfo) -> Any:
    """Make a lazy Ray dataset. Each task gets consecutive positions, so tiles share the decoding of their image."""
    if not task_kind(metainfo).gives_items:
        raise ValueError(f"A row has one image, and this is a stream of {metainfo.task}. Call to_ray before that step.")
    try:
        import ray.data
    except ImportError:
        raise ImportError('to_ray needs Ray Data: pip install "ray[data]"') from None
    description = describe(metainfo)

    def read_sample(row: Row) -> Row:
        return to_row(samples.item(int(row["id"]), epoch=0)) | {_METAINFO: description}

    return ray.data.range(samples.stage.length).map(read_sample)


def is_ray_dataset(source: object) -> bool:
    return "ray.data" in sys.modules and isinstance(source, sys.modules["ray.data"].Dataset)


def row_items(rows: Iterable[Row], options: ColumnOptions) -> Iterator[Item[Any]]:
    """Turn dicts into items. Those of `ray_dataset` describe themselves, and in others the columns are found."""
    rows = iter(rows)
    first = list(islice(rows, _ROWS_SEEN))
    earlier = _metainfo_of(first[0])
    if earlier and options.fits_our_rows and _is_whole(first[0], earlier):
        yield from _described_items(chain(first, rows))
        return
    if earlier and earlier.classes and options.classes is None and not options.columns:
        has_labels = task_kind(earlier).column in first[0]
        options = replace(options, classes=earlier.classes if has_labels else None)
    without = partial(_without, names={_METAINFO} if earlier else set())
    first = list(map(without, first))
    stated = {(options.columns or {}).get(role) for role in _PICTURE_ROLES}
    pictures = {name for row in first for name, value in row.items() if name in stated or _is_picture(name, value)}
    others = sample_features(_without(row, pictures) for row in first)
    features = Features(others | dict.fromkeys(sorted(pictures), Image()))
    foreign = ForeignRows(features, options, earlier=earlier, grows=True, first_rows=first)
    metainfo = foreign.metainfo
    for number, values in enumerate(chain(first, map(without, rows))):
        row = foreign.row(values, f"row {number}")
        if len(foreign.target.labels.classes) > len(metainfo.classes):
            metainfo = foreign.current_metainfo()
        yield stored_item(row | {"key": ""} if foreign.has_generated_keys else row, metainfo)


def _described_items(rows: Iterable[Row]) -> Iterator[Item[Any]]:
    """Read each row by its own metainfo, since a union of datasets has several."""
    description = metainfo = None
    for number, values in enumerate(rows):
        if values.get(_METAINFO) != description:
            description = values.get(_METAINFO)
            metainfo = _metainfo_of(values)
        if metainfo is None or metainfo.pixels == "native":
            raise ValueError(
                f"Row {number} lacks its metainfo, or has native pixels without their no-data value and georeference. "
                "Write the stream itself, with executor='ray'."
            )
        values = _without(values, {_METAINFO}) | ({"frames": list(values["frames"])} if "frames" in values else {})
        pictures = [name for name in values if role_of_column(name, metainfo) or _is_plane(values, name)]
        yield stored_item(HfvisionRows(metainfo, pictures).row(values, f"row {number}"), metainfo)


def _metainfo_of(row: Row) -> Metainfo | None:
    return described_metainfo(row[_METAINFO]) if isinstance(row.get(_METAINFO), str) else None


def _is_whole(row: Row, metainfo: Metainfo) -> bool:
    """Tell whether a row still has the columns that `ray_dataset` gave it."""
    has_columns = {"key", "image", "height", "width", task_kind(metainfo).column} <= row.keys()
    return has_columns and ("objects" not in row or {"bbox", "category", "area", "iscrowd"} <= set(row["objects"]))


def _without(row: Row, names: set[str]) -> Row:
    return {name: value for name, value in row.items() if name not in names}


def _is_plane(row: Row, name: str) -> bool:
    return isinstance(row[name], np.ndarray) and row[name].shape[:2] == (row["height"], row["width"])


def _is_picture(name: str, value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return is_picture_name(name) and bool(IMAGE_SUFFIX.search(os.fspath(value).lower()))
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"}
    if getattr(value, "ndim", 0) > 1:
        return is_picture_name(name) or (value.ndim == 3 and value.dtype == np.uint8)
    return isinstance(value, PIL.Image.Image) or (isinstance(value, bytes) and is_picture_name(name))
