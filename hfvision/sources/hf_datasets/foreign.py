"""The rows of a dataset that others made: an image, its target, and the other fields as extras."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import PIL.Image
import pyarrow as pa
from datasets import ClassLabel, Dataset, Features, Value

from hfvision.codecs.encoded import Encoded, checksum
from hfvision.codecs.links import is_link
from hfvision.codecs.losses import file_losses, picture_losses
from hfvision.errors import DataError, FirstCases, warn
from hfvision.formats.files.file import storable
from hfvision.formats.records.findings import counting, remark
from hfvision.formats.records.inspection import inspect_objects
from hfvision.items.metainfo import Metainfo
from hfvision.shards.schema import Row
from hfvision.sources.hf_datasets.images import row_image
from hfvision.sources.hf_datasets.layout import Layout
from hfvision.sources.hf_datasets.paths import JSON, feature_at, spread, value_at
from hfvision.sources.hf_datasets.roles import choose, find_target, image_column
from hfvision.sources.hf_datasets.tar_samples import feature_of
from hfvision.sources.hf_datasets.targets import LabelTarget, foreign_target
from hfvision.targets.base import KNOWN_COLUMNS
from hfvision.targets.table import task_kind

_KEYS = ("key", "__key__", "image_id")
_IMAGE_IDS = ("image_id", f"{JSON}.image_id")
_RESERVED = KNOWN_COLUMNS | {"label", "window"}
_GEOMETRY = re.compile(r"box|polygon|point|segment|mask|landmark|corner|contour|objects|annotations", re.IGNORECASE)
_ROWS_INSPECTED = 100


class ForeignRows:
    """`splits` and `grows` are as for `ForeignTarget`.

    `earlier` is the metainfo of one of our datasets whose columns have been changed. With `inspects_all`, every
    row gets remarks, which the caller counts.
    """

    def __init__(
        self,
        features: Features,
        layout: Layout,
        splits: Sequence[Dataset] = (),
        earlier: Metainfo | None = None,
        grows: bool = False,
        inspects_all: bool = False,
    ) -> None:
        self.image_column, self._earlier = image_column(features, layout), earlier
        self._pixels = layout.pixels or (earlier.pixels if earlier else "rgb")
        found = find_target(features, layout, self.image_column)
        self.target = foreign_target(found, features, layout, splits, grows)
        self._keys: tuple[str, ...] = _KEYS
        if layout.columns and "key" in layout.columns:
            self._keys = () if layout.columns["key"] is None else (choose(layout, "key", features),)
        self.has_generated_keys = all(feature_at(features, name) is None for name in self._keys)
        columns = spread(features)
        # A label holds at any size, and such datasets often list the size from before they were shrunk.
        sizes = (("height", "width"), (f"{JSON}.height", f"{JSON}.width")) if self.target.has_geometry else ()
        self._sizes = next((pair for pair in sizes if all(isinstance(columns.get(name), Value) for name in pair)), None)

        used = {"__key__", "__url__", "__local_path__", "key", *_IMAGE_IDS, "height", "width", self.image_column}
        self._extra_names: dict[str, str | None] = dict.fromkeys(used | self.target.used)
        self._columns = set(columns)
        lost = [name for name, own in columns.items() if name not in self._extra_names and not _is_extra(name, own)]
        self._leave_out(lost)
        self._remarks, self._inspected, self._inspects_all = FirstCases(), 0, inspects_all
        self.metainfo = self.current_metainfo()

    def current_metainfo(self) -> Metainfo:
        """The metainfo, with the classes that have been seen so far."""
        metainfo = msgspec.structs.replace(self.target.metainfo, pixels=self._pixels)
        if metainfo.task != "detection":
            return metainfo
        return msgspec.structs.replace(metainfo, **_source_ids(metainfo.classes, self._earlier))

    def row(self, values: Mapping[str, Any], where: str) -> Row:
        key = next((storable(str(own)) for name in self._keys if (own := value_at(values, name)) is not None), None)
        where = where if key is None or repr(key) in where else f"{where} ({key!r})"
        given = value_at(values, self.image_column)
        image = row_image(given, f"The image in {where}", self._pixels)
        if key is None:
            # Unlike a row number, this is the same after a shuffle, and where the dataset can only be iterated.
            key = f"{checksum((image.data if isinstance(image, Encoded) else image.to_array()).data):016x}"
        height, width = image.size
        if self._sizes and (stated := tuple(value_at(values, name) for name in self._sizes)) not in (
            image.size,
            (None, None),
        ):
            raise DataError(
                f"The image in {where} is {width}x{height}, but its row says {stated[1]}x{stated[0]}. If the "
                "annotations fit the image as it is, remove the columns height and width."
            )
        image_id = next((own for name in _IMAGE_IDS if (own := value_at(values, name)) is not None), None)
        row = {"key": key, "image": image, "height": height, "width": width, "image_id": image_id}
        row |= self.target.columns(self.target.value(values), image.size, where)
        if self._inspects_all:
            _inspect(row, given, where, self._pixels == "native")
        elif self._inspected < _ROWS_INSPECTED:  # only these, since rows are read again in every epoch
            self._inspected += 1
            with counting(self._remarks):
                _inspect(row, given, where, self._pixels == "native")
        for name, value in spread(values).items():
            if own := self._extra_name(name, value):
                row[own] = _plain(value)
        return row

    def _extra_name(self, name: str, value: Any) -> str | None:
        """A field of the JSON member goes by its own name, if that is free. A tar's samples may bring new ones."""
        if name not in self._extra_names:
            short, reserved = name.removeprefix(f"{JSON}."), _RESERVED | {task_kind(self.metainfo).column}
            own = short if short not in reserved and (short == name or short not in self._columns) else name
            self._extra_names[name] = own if own not in reserved else f"source_{own}"
            if name not in self._columns and not _is_extra(name, feature_of(value)):
                self._leave_out([name])
        return self._extra_names[name]

    def _leave_out(self, names: list[str]) -> None:
        self._extra_names |= dict.fromkeys(names)
        if names:
            warn(
                f"Left out the columns {', '.join(names)}: files, and what may be places in the image, do not become "
                "extras, since they would not follow the transforms."
            )

    def column(self, name: str, read: Callable[[str], pa.Array]) -> pa.Array | None:
        """A whole column, or None if its values can be found only by reading each row."""
        if name == "label" and isinstance(target := self.target, LabelTarget) and target.column:
            values = enumerate(read(target.column).to_pylist())
            return pa.array([target.label(value, f"row {number}") for number, value in values], pa.int64())
        return read(name) if self._sizes and name in self._sizes else None

    def stored_column(self, name: str, features: Features, read: Callable[[str], pa.Array]) -> pa.Array | None:
        return read(name) if name in features and self._extra_name(name, None) == name else None


def _source_ids(classes: Sequence[str], earlier: Metainfo | None) -> dict[str, Any]:
    if earlier and earlier.classes == tuple(classes):
        return {"category_ids": earlier.category_ids, "unknown": tuple(set(earlier.unknown) & {"category_ids"})}
    return {"unknown": ("category_ids",)}


def _is_extra(name: str, feature: Any) -> bool:
    if isinstance(feature, ClassLabel | Value):
        return not feature.dtype.endswith("binary")
    if _GEOMETRY.search(name):
        return False
    if isinstance(feature, dict):
        return all(_is_extra(field, own) for field, own in feature.items())
    return _is_extra(name, feature.feature) if hasattr(feature, "feature") else hasattr(feature, "shape")


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(own) for name, own in value.items()}
    if isinstance(value, list):
        return [_plain(own) for own in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def _inspect(row: Row, image: Any, where: str, is_native: bool) -> None:
    """Look for the flaws in a row that a build would warn of."""
    name = f"The image in {where}"
    data = row["image"].data.tobytes() if isinstance(row["image"], Encoded) else None
    losses = picture_losses(image, name) if isinstance(image, PIL.Image.Image) and not is_native else []
    for loss in file_losses(data, name, is_native) if data and not is_link(data) else losses:
        remark("lost_pixels", name, f"{name} {loss}.", loss)
    inspect_objects(row, lambda number: f"Object {number} in {where}")
