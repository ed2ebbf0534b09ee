"""The features of mapped rows: how they are declared, stored in Arrow, made into tensors and matched by class name."""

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

    def __init__(self, *args: Any, metainfo: Metainfo | None = None, has_channels: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.metainfo = metainfo
        self.has_channels = has_channels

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
    arrays = [
        pa.array(TypedSequence(features.encode_column(values, name), type=features[name]))
        for name, values in columns_of(rows, features).items()
    ]
    return pa.Table.from_arrays(arrays, schema=features.arrow_schema)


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
            features[name] = Pixels(metainfo=metainfo, has_channels=first.ndim == 3)
        elif name == "objects":
            given = source[name] if isinstance(source.get(name), dict) else {}
            fields = _OBJECT_FIELDS | {"category": List(label)}
            features[name] = {
                field: feature_of(lists, fields.get(field), given.get(field))
                for field, lists in columns_of([value for value in values if value]).items()
            }
        else:
            features[name] = known[name] if name in known else feature_of(values, source.get(name))
    return datasets.DatasetInfo(description=describe(metainfo), features=Features(features))


@dataclass(frozen=True)
class Relabel:
    """Gives a row the labels of a joined dataset. `labels` has the new label for each old one."""

    features: Features
    labels: tuple[int, ...]
    metainfo: Metainfo
    ignored: int

    def __call__(self, row: Row) -> Row:
        return row | {name: self._value(name, row.get(name), feature) for name, feature in self.features.items()}

    def _value(self, name: str, value: Any, feature: Any) -> Any:
        if value is None:
            return None
        if isinstance(feature, ClassLabel) and feature.names == list(self.metainfo.classes):
            return self.labels[value] if value >= 0 else value
        if isinstance(feature, Pixels):
            if name == "semantic":
                table = np.full(self.ignored + 1, self.ignored, value.dtype)
                table[: len(self.labels)] = self.labels
                value = table[value]
            return marked_pixels(value, self.metainfo)
        if isinstance(feature, dict):
            return {field: self._value(field, value.get(field), inner) for field, inner in feature.items()}
        if isinstance(feature, List) and isinstance(feature.feature, ClassLabel | Pixels):
            return [self._value(name, element, feature.feature) for element in value]
        return value


def match_classes(infos: Sequence[datasets.DatasetInfo]) -> tuple[str, list[Relabel]] | None:
    """Match the classes of datasets by name. Return their joint description and a step for each, or None if alike."""
    found = [described_metainfo(info.description or "") for info in infos]
    known = [metainfo for metainfo in found if metainfo]
    if len({metainfo.classes for metainfo in known}) < 2:
        return None
    classes = tuple(dict.fromkeys(name for metainfo in known for name in metainfo.classes))
    first = known[0]
    if (
        len(known) < len(infos)
        or not all(info.features for info in infos)
        or any(not metainfo.classes or metainfo.task != first.task for metainfo in known)
        or first.task in ("soft_labels", "regression")
        or (first.task == "segmentation" and any(len(classes) > metainfo.ignore_index for metainfo in known))
    ):
        raise ValueError(
            "These datasets have different classes, which cannot be matched by name. Join them straight after "
            "map_dataset, with the same task and with classes= for each, or use hfvision.concat on their streams."
        )
    palette, unknown = with_classes(first.task, classes).palette, (*set(first.unknown) | {"category_ids"},)
    things = tuple(dict.fromkeys(name for metainfo in known for name in metainfo.things))
    joint = msgspec.structs.replace(
        first, classes=classes, palette=palette, category_ids=(), unknown=tuple(sorted(unknown)), things=things
    )
    steps = []
    for info, part_metainfo in zip(infos, known, strict=True):
        features = Features(_with_classes(info.features, part_metainfo, joint))
        steps.append(
            Relabel(features, tuple(map(classes.index, part_metainfo.classes)), joint, part_metainfo.ignore_index)
        )
    return describe(joint), steps


def _with_classes(feature: Any, old: Metainfo, new: Metainfo) -> Any:
    if isinstance(feature, dict):
        return {name: _with_classes(inner, old, new) for name, inner in feature.items()}
    if isinstance(feature, List):
        return List(_with_classes(feature.feature, old, new), feature.length)
    if isinstance(feature, Pixels):
        return Pixels(metainfo=new, has_channels=feature.has_channels)
    is_ours = isinstance(feature, ClassLabel) and feature.names == list(old.classes)
    return ClassLabel(names=list(new.classes)) if is_ours else feature


def _keep_pixels(formatter_class: Any, convert: Callable[[np.ndarray], Any]) -> None:
    """Have a formatter hand the pixels of mapped rows on as they are. It would copy them into int64."""
    original = formatter_class.recursive_tensorize

    def column(formatter: Any, value: Any) -> Any:
        if isinstance(value, dict):  # for which the formatter would set up a progress bar
            return {name: column(formatter, inner) for name, inner in value.items()}
        if not _is_marked(value):
            if isinstance(value, list) and isinstance(value := _as_arrays(value), np.ndarray):
                return convert(value.astype(np.float32) if value.dtype.kind == "f" else value)  # as the formatter does
            return value if isinstance(value, str) else original(formatter, value)
        if isinstance(value, list):
            return formatter._consolidate([column(formatter, element) for element in value])
        return convert(value)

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
