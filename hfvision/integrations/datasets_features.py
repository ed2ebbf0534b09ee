"""The features of mapped rows: how they are declared, stored in Arrow, made into tensors and matched by class name."""

import copy
import functools
import io
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import datasets
import msgspec
import numpy as np
import PIL.Image
import pyarrow as pa
from datasets import ClassLabel, Features, List, Value
from datasets.arrow_writer import TypedSequence
from datasets.formatting.np_formatter import NumpyFormatter
from datasets.formatting.torch_formatter import TorchFormatter

from hfvision.data.metainfo import Metainfo, with_classes
from hfvision.shards.schema import Row, describe, described_metainfo, mask_fields, object_features
from hfvision.streams.sources.dataset_rows import KNOWN_CLASSES, feature_classes
from hfvision.targets.base import role_of_column
from hfvision.targets.registry import is_picture, marked_metainfo, marked_pixels

_PNM_HEADER = re.compile(rb"P([56])\n(\d+) (\d+)\n255\n")
_TIFF_MARK = "hfvision pixels"
_SIZE_COLUMNS = {"key": Value("string"), "height": Value("int32"), "width": Value("int32")}
_OBJECT_FIELDS = object_features(
    (), fields=mask_fields() | dict.fromkeys(("keypoints", "corners"), List(Value("float64")))
)


class Pixels(datasets.Image):
    """An image column whose values are arrays. It is stored as a plain `Image`, so any reader opens it."""

    def __init__(
        self,
        *args: Any,
        metainfo: Metainfo | None = None,
        has_channels: bool = True,
        has_labels: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.metainfo = metainfo
        self.has_channels = has_channels
        self.has_labels = has_labels

    def encode_example(self, value: Any) -> Any:
        is_array = isinstance(value, np.ndarray) or hasattr(value, "numpy")
        return {"bytes": _image_file(np.asarray(value)), "path": None} if is_array else super().encode_example(value)

    def decode_example(self, value: Any, token_per_repo_id: Any = None) -> np.ndarray:
        data = (value["bytes"] if isinstance(value, dict) else None) or b""
        if header := _PNM_HEADER.match(data):
            shape = int(header[3]), int(header[2]), *([3] if header[1] == b"6" else [])
            pixels = np.frombuffer(data, np.uint8, offset=header.end()).reshape(shape).copy()
        elif _TIFF_MARK.encode() in data[:1024]:
            import tifffile

            pixels = tifffile.imread(io.BytesIO(data))
        else:
            pixels = np.array(super().decode_example(value, token_per_repo_id))
        return marked_pixels(np.atleast_3d(pixels) if self.has_channels else pixels, self.metainfo)


def _image_file(pixels: np.ndarray) -> bytes:
    """Put pixels into a file that loses nothing and is quick to make."""
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (3,)):
        return b"P%d\n%d %d\n255\n" % (pixels.ndim + 3, pixels.shape[1], pixels.shape[0]) + pixels.tobytes()
    file = io.BytesIO()
    if pixels.ndim == 2 and pixels.dtype in (np.uint16, np.float32):
        PIL.Image.fromarray(pixels).save(file, "PNG" if pixels.dtype == np.uint16 else "TIFF")
    else:
        import tifffile

        tifffile.imwrite(file, pixels, photometric="minisblack", planarconfig="contig", software=_TIFF_MARK)
    return file.getvalue()


def columns_of(rows: Sequence[Row], names: Any = None) -> dict[str, list[Any]]:
    """Gather the values of each column, with None where a row has none."""
    names = dict.fromkeys(name for row in rows for name in row) if names is None else names
    return {name: [row.get(name) for row in rows] for name in names}


def to_arrow(rows: Sequence[Row], features: Features) -> pa.Table:
    arrays = []
    for name, values in columns_of(rows, features).items():
        if _loses_fractions(values, features[name]):
            raise ValueError(
                f"The column {name!r} was found to hold whole numbers, from its first rows, and a later one has a "
                "fraction. Have the function give floats in every row, or give map its features=."
            )
        arrays.append(pa.array(TypedSequence(features.encode_column(values, name), type=features[name])))
    return pa.Table.from_arrays(arrays, schema=features.arrow_schema)


def _loses_fractions(values: Any, feature: Any) -> bool:
    """Tell whether `datasets` would cut some of the values off, as it does without a word."""
    values = [value for value in values if value is not None]
    if isinstance(feature, dict):
        return any(_loses_fractions((row.get(name) for row in values), inner) for name, inner in feature.items())
    if isinstance(feature, List):
        return any(_loses_fractions(elements, feature.feature) for elements in values)
    is_whole = isinstance(feature, Value) and pa.types.is_integer(feature.pa_type)
    return is_whole and any(not isinstance(value, int | str) and value % 1 for value in values)


def from_arrow(table: pa.Table, features: Features) -> list[Row]:
    return [features.decode_example(row) for row in table.to_pylist()]


def feature_of(values: list[Any], *guesses: Any) -> Any:
    """Return the first of the guesses that holds the values, or else the feature that `datasets` finds for them."""
    for guess in filter(None, guesses):
        with suppress(ValueError, TypeError, AttributeError, pa.ArrowException):
            if not isinstance(guess, dict) or all(value is None or set(value) == set(guess) for value in values):
                to_arrow([{"value": value} for value in values], Features(value=guess))
                return guess
    if is_picture(values[0]):
        return Pixels(metainfo=marked_metainfo(values[0]), has_channels=values[0].ndim == 3)
    return datasets.Dataset.from_dict({"value": values}).features["value"]


def declare(rows: Sequence[Row], metainfo: Metainfo, source: Mapping[str, Any]) -> datasets.DatasetInfo:
    """Describe a mapped dataset by its first rows. The source's features give the types that these leave open."""
    label = ClassLabel(names=list(metainfo.classes)) if metainfo.classes else Value("int64")
    known = _SIZE_COLUMNS | {"label": label, "labels": List(label), "captions": List(Value("string"))}
    known["polygons"] = {"label": List(label), "points": List(List(Value("float64")))}
    features: dict[str, Any] = {"key": known["key"], "image": Pixels(metainfo=metainfo)}
    for name, values in columns_of(rows).items():
        first = next((value for value in values if value is not None), None)
        if name == "frames":
            features[name] = List(Pixels(metainfo=metainfo))
        elif first is not None and (role_of_column(name, metainfo) or is_picture(first)):
            features[name] = Pixels(metainfo=metainfo, has_channels=first.ndim == 3, has_labels=name == "semantic")
        elif name == "objects":
            given = _object_fields(source.get(name))
            fields = _OBJECT_FIELDS | {"category": List(label)}
            features[name] = {
                field: feature_of(lists, fields.get(field), given.get(field))
                for field, lists in columns_of([value for value in values if value]).items()
            }
        else:
            features[name] = known[name] if name in known else feature_of(values, source.get(name))
    return datasets.DatasetInfo(description=describe(metainfo), features=Features(features))


def _object_fields(feature: Any) -> dict[str, Any]:
    """Return the feature of each field's list, for objects that are a dict of lists or a list of dicts."""
    if isinstance(feature, List) and isinstance(feature.feature, dict):
        return {name: List(inner) for name, inner in feature.feature.items()}
    return feature if isinstance(feature, dict) else {}


def current_metainfo(info: datasets.DatasetInfo) -> Metainfo | None:
    """Return a mapped dataset's metainfo, with the class names that its features have now."""
    metainfo = described_metainfo(info.description or "")
    if metainfo is None or (names := feature_classes(info.features or {}, metainfo)) in (None, metainfo.classes):
        return metainfo
    things = tuple(name for name in metainfo.things if name in names)
    return _renumbered(metainfo, names, things)


def with_metainfo(features: Features, metainfo: Metainfo) -> Features:
    """Return the features with this metainfo in those of pixels."""
    return Features(_with_classes(features, metainfo, metainfo))


def with_marked_pixels(features: Features, row: Row) -> Row:
    """Mark a row's arrays of pixels with the metainfo of their features."""
    names = (name for name, feature in features.items() if isinstance(feature, Pixels))
    return row | {
        name: marked_pixels(row[name], features[name].metainfo) for name in names if is_picture(row.get(name))
    }


def _renumbered(metainfo: Metainfo, classes: Any, things: tuple[str, ...]) -> Metainfo:
    """Return the metainfo with other classes, and without the colours and ids of the old ones."""
    return msgspec.structs.replace(
        metainfo,
        classes=classes,
        palette=with_classes(metainfo.task, classes).palette,
        category_ids=(),
        unknown=tuple(sorted({*metainfo.unknown, "category_ids"})),
        things=things,
    )


@dataclass(frozen=True)
class Relabel:
    """Gives a row the labels of a joined dataset. `labels` has the new label for each old one.

    Where the row's dataset lacks some of the classes, the column `known_classes` names those that it has.
    """

    features: Features
    labels: tuple[int, ...]
    metainfo: Metainfo
    ignored: int

    def __call__(self, row: Row) -> Row:
        row = row | {name: self._value(row.get(name), feature) for name, feature in self.features.items()}
        if KNOWN_CLASSES in self.features and row[KNOWN_CLASSES] is None:
            row[KNOWN_CLASSES] = [self.metainfo.classes[label] for label in self.labels]
        return row

    def _value(self, value: Any, feature: Any) -> Any:
        if value is None:
            return None
        if isinstance(feature, ClassLabel) and feature.names == list(self.metainfo.classes):
            return self.labels[value] if value >= 0 else value
        if isinstance(feature, Pixels):
            if feature.has_labels:
                table = np.full(self.ignored + 1, self.ignored, value.dtype)
                table[: len(self.labels)] = self.labels
                value = table[value]
            return marked_pixels(value, self.metainfo)
        if isinstance(feature, dict):
            return {field: self._value(value.get(field), inner) for field, inner in feature.items()}
        if isinstance(feature, List) and isinstance(feature.feature, ClassLabel | Pixels):
            return [self._value(element, feature.feature) for element in value]
        return value


def match_classes(infos: Sequence[datasets.DatasetInfo]) -> tuple[str, list[Relabel]] | None:
    """Match the classes of datasets by name. Return their joint description and a step for each, or None if alike."""
    known = [metainfo for metainfo in map(current_metainfo, infos) if metainfo]
    if len({metainfo.classes for metainfo in known}) < 2:
        return None
    classes = tuple(dict.fromkeys(name for metainfo in known for name in metainfo.classes))
    first = known[0]
    if (
        len(known) < len(infos)
        or not all(_has_labels(info.features, part) for info, part in zip(infos, known, strict=True))
        or any(not metainfo.classes or metainfo.task != first.task for metainfo in known)
        or first.task in ("soft_labels", "regression")
        or (first.task == "segmentation" and any(len(classes) > metainfo.ignore_index for metainfo in known))
    ):
        raise ValueError(
            "These datasets have different classes, which cannot be matched by name. Join them straight after "
            "map_dataset, with the same task and with classes= for each, or use hfvision.concat on their streams."
        )
    joint = _renumbered(first, classes, tuple(dict.fromkeys(name for metainfo in known for name in metainfo.things)))
    lacks_classes = any(len(part.classes) < len(classes) for part in known)
    more = {KNOWN_CLASSES: List(Value("string"))} if lacks_classes else {}
    steps = []
    for info, part in zip(infos, known, strict=True):
        features = Features(_with_classes(info.features, part, joint) | more)
        steps.append(Relabel(features, tuple(map(classes.index, part.classes)), joint, part.ignore_index))
    return describe(joint), steps


def _has_labels(feature: Any, metainfo: Metainfo) -> bool:
    """Tell whether a feature, or any part of it, is known to hold labels of these classes."""
    if isinstance(feature, dict):
        return any(_has_labels(inner, metainfo) for inner in feature.values())
    if isinstance(feature, List):
        return _has_labels(feature.feature, metainfo)
    if isinstance(feature, Pixels):
        return feature.has_labels
    return isinstance(feature, ClassLabel) and feature.names == list(metainfo.classes)


def _with_classes(feature: Any, old: Metainfo, new: Metainfo) -> Any:
    if isinstance(feature, dict):
        return {name: _with_classes(inner, old, new) for name, inner in feature.items()}
    if isinstance(feature, List):
        return List(_with_classes(feature.feature, old, new), feature.length)
    if isinstance(feature, Pixels):
        feature = copy.copy(feature)
        feature.metainfo = new
        return feature
    return ClassLabel(names=list(new.classes)) if _has_labels(feature, old) else feature


def _keep_pixels(formatter_class: Any, convert: Callable[[np.ndarray], Any]) -> None:
    """Have a formatter hand the pixels of mapped rows on as they are. It would copy them into int64."""
    original = formatter_class.recursive_tensorize

    def column(formatter: Any, value: Any) -> Any:
        if isinstance(value, dict):  # for which the formatter would set up a progress bar
            return {name: column(formatter, inner) for name, inner in value.items()}
        if not _is_marked(value):
            if isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], str)):
                return value
            if isinstance(value, list) and isinstance(value := _as_arrays(value), np.ndarray):
                return convert(value.astype(np.float32) if value.dtype.kind == "f" else value)  # as the formatter does
            return original(formatter, value)
        if isinstance(value, list):
            return formatter._consolidate([column(formatter, element) for element in value])
        return convert(value) if isinstance(value, np.ndarray) else value

    @functools.wraps(original)
    def recursive_tensorize(self: Any, data: Any) -> Any:
        has_options = getattr(self, "torch_tensor_kwargs", None) or getattr(self, "np_array_kwargs", None)
        if isinstance(data, dict) and not has_options and any(map(_is_marked, data.values())):
            return {name: column(self, value) for name, value in data.items()}
        return original(self, data)

    formatter_class.recursive_tensorize = recursive_tensorize


def _is_marked(value: Any) -> bool:
    return marked_metainfo(value[0] if isinstance(value, list) and value else value) is not None


def _as_arrays(value: Any) -> Any:
    """Turn lists of numbers into arrays, since a formatter would make a tensor of each number."""
    if isinstance(value, dict):
        return {name: _as_arrays(inner) for name, inner in value.items()}
    if not isinstance(value, list) or not value:
        return value
    with suppress(ValueError):  # it is ragged
        if isinstance(value[0], int | float | list) and (array := np.array(value)).dtype.kind in "bif":
            return array
    return [_as_arrays(element) for element in value]


def _tensor(pixels: np.ndarray) -> Any:
    import torch

    tensor = torch.from_numpy(pixels.astype(np.int32) if pixels.dtype == np.uint16 else pixels)
    tensor.hfvision_metainfo = marked_metainfo(pixels)  # type: ignore[attr-defined]
    return tensor


_keep_pixels(TorchFormatter, _tensor)
_keep_pixels(NumpyFormatter, lambda pixels: pixels)
