"""Rows that wait in a file until their features are known, since those follow from all of them."""

import json
import mmap
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from datasets import ClassLabel, Features, Image, List, Value

from hfvision.data.metainfo import Metainfo
from hfvision.errors import DataError
from hfvision.shards.schema import (
    SOURCE_SIZE,
    Row,
    corner_fields,
    for_stock_readers,
    image_features,
    keypoint_fields,
    mask_fields,
    object_features,
)
from hfvision.utils import is_tensor, to_numpy

_SCALARS = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64(), bytes: pa.binary()}
_OUTLINES = {"label": List(Value("string")), "points": List(List(Value("float64")))}
_OBJECT_FIELDS = ("bbox", "category", "area", "iscrowd", "polygons", "rle", "keypoints", "corners")


class Spool:
    """Rows in an unnamed temporary file, with the types that they have shown. `column` holds the target.

    With `takes_any_type`, an extra whose values have no one type is stored as JSON text.

    Attributes:
        arrays: As in a manifest's shard.
        frames: The length of the longest clip.
        ends: Where each row ends in the file.
    """

    def __init__(self, column: str, folder: Path | None = None, takes_any_type: bool = False) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._column = column
        self._features = Features()
        self._takes_any_type = takes_any_type
        self._types = _Types()
        self._object_types = _Types()
        self._known_fields: set[str] = set()
        self.arrays: dict[str, str] = {}
        self.frames = 0
        self.ends = array("q", [0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self.ends) - 1

    def add(self, row: Row, images: Collection[str]) -> None:
        """Append a row. Its extras and its objects' further fields may be arrays or tensors."""
        row = {name: value for name, value in row.items() if value is not None}
        for name, value in row.items():
            if name in images:
                self._features[name] = List(Image()) if isinstance(value, list) else Image()
            elif name == "objects":
                row[name] = self._objects(value, row["key"])
            elif name in ("polygons", SOURCE_SIZE):
                self._features[name] = _OUTLINES if name == "polygons" else List(Value("int32"))
            elif not images and name != "key":  # a bag
                self._types.add(name, _array_type(value, fixed=True), row["key"])
            elif name not in ("key", "height", "width"):
                try:
                    row[name] = self._extra(name, value, row["key"])
                except DataError:
                    if not self._takes_any_type or name in (self._column, "image_id"):
                        raise
                    self.arrays[name] = "json"
        self.frames = max(self.frames, len(row["frames"]) if "frames" in images else 0)
        data = pickle.dumps(row, pickle.HIGHEST_PROTOCOL)
        with open(self._file.fileno(), "wb", closefd=False) as file:
            file.write(data)
        self.ends.append(self.ends[-1] + len(data))

    def features(self, metainfo: Metainfo) -> Features:
        if "image" not in self._features:
            return Features(key=Value("string"), **self._types.features())
        label = ClassLabel(names=list(metainfo.classes))
        targets = {"label": label, "labels": List(label), "captions": List(Value("string"))}
        columns = self._types.features() | {name: kind for name, kind in self._features.items() if name != "image"}
        columns |= dict.fromkeys(self._as_json(), Value("string"))
        if self._column in targets:
            columns[self._column] = targets[self._column]
        if self._known_fields:
            optional = mask_fields() | keypoint_fields(len(metainfo.keypoint_names)) | corner_fields()
            fields = {name: kind for name, kind in optional.items() if name in self._known_fields}
            further = {name: feature.feature for name, feature in self._object_types.features().items()}
            columns["objects"] = object_features(metainfo.classes, fields=fields | further)
            if self._column == "semantic" and not metainfo.classes:
                columns["objects"]["category"] = List(Value("int64"))
        return for_stock_readers(image_features(**columns), metainfo)

    def row(self, number: int, features: Features) -> Row:
        """Read a row back, with None for the columns that it lacks. Threads and forked processes may read at once."""
        start, stop = self.ends[number : number + 2]
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            row = dict.fromkeys(features) | pickle.loads(mapped[start:stop])
        if objects := row.get("objects"):
            row["objects"] = dict.fromkeys(features["objects"], None if objects["id"] else []) | objects
        return row | {name: json.dumps(row[name]) for name in self._as_json() if row[name] is not None}

    def _as_json(self) -> list[str]:
        return [name for name, form in self.arrays.items() if form == "json"]

    def rows(self, features: Features) -> Iterator[Row]:
        return (self.row(number, features) for number in range(len(self)))

    def _objects(self, objects: dict[str, Any], key: str) -> dict[str, Any]:
        objects = {"id": np.arange(1, len(objects["bbox"]) + 1)} | objects
        for name, values in objects.items():
            if name in _OBJECT_FIELDS:
                self._known_fields.add(name)
            else:
                # An empty array has a type by chance.
                self._object_types.add(name, _array_type(values, fixed=True), key, is_sure=len(values) > 0)
        return {name: values.tolist() if isinstance(values, np.ndarray) else values for name, values in objects.items()}

    def _extra(self, name: str, value: Any, key: str) -> Any:
        try:
            if is_tensor(value) or isinstance(value, np.ndarray):
                values = to_numpy(value)
                form = "tensor" if is_tensor(value) else "array"
                kind = _array_type(values, fixed=False)
                value = values.tolist()
                if name != self._column and values.dtype.kind in "biuf":
                    self.arrays[name] = f"{form} {values.dtype.name}"
            else:
                is_scalar = type(value) in _SCALARS and (type(value) is not int or abs(value) < 2**63)
                kind = _SCALARS[type(value)] if is_scalar else pa.array([value]).type
                value = value.item() if isinstance(value, np.generic) else value
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise DataError(
                f"The extra {name!r} of {key!r} cannot be stored: {error}. Make it a number, text, an array, or a list "
                "or dict of those."
            ) from None
        self._types.add(name, kind, key)
        return value


class _Types:
    """For each name, the narrowest Arrow type that holds all its values so far."""

    def __init__(self) -> None:
        self._sure: dict[str, pa.DataType] = {}
        self._likely: dict[str, pa.DataType] = {}

    def add(self, name: str, kind: pa.DataType, key: str, is_sure: bool = True) -> None:
        self._likely.setdefault(name, kind)
        if is_sure and (known := self._sure.setdefault(name, kind)) != kind:
            try:
                both = [pa.schema({name: known}), pa.schema({name: kind})]
                self._sure[name] = pa.unify_schemas(both, promote_options="permissive").field(name).type
            except pa.ArrowException:
                message = f"{name!r} is {kind} in {key!r}, but {known} before it. Give it one type throughout."
                raise DataError(message) from None

    def features(self) -> dict[str, Any]:
        return dict(Features.from_arrow_schema(pa.schema(self._likely | self._sure)))


def _array_type(values: np.ndarray, fixed: bool) -> pa.DataType:
    """Return the Arrow type of an array. With `fixed`, only its first axis may have another length in other rows."""
    if values.dtype.kind == "O":
        kind = pa.infer_type(values.ravel().tolist() or [None])
    else:
        kind = pa.from_numpy_dtype(values.dtype)
    for axis in reversed(range(values.ndim)):
        kind = pa.list_(kind, values.shape[axis] if axis and fixed else -1)
    return kind
