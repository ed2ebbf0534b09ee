"""The columns of a row. Only built-in feature types, so that stock `datasets` reads them."""

from collections.abc import Sequence
from typing import Any

import msgspec
from datasets import ClassLabel, Features, Image, List, Value

from hfvision.items.metainfo import Metainfo

Row = dict[str, Any]
"""One sample, by column. An image is the bytes of its file."""

_METAINFO_MARK = "hfvision metainfo: "


def image_features(**columns: Any) -> Features:
    """The columns that every row has, then the given ones."""
    return Features(key=Value("string"), image=Image(), height=Value("int32"), width=Value("int32"), **columns)


def object_features(classes: Sequence[str], id_type: str = "int64", **fields: Any) -> dict[str, Any]:
    """The `objects` column: a dict of lists, as on the Hub. Coordinates are float64 to stay as the source has them."""
    one_object = {
        "id": Value(id_type),
        "bbox": List(Value("float64"), length=4),
        "category": ClassLabel(names=list(classes)),
        "area": Value("float64"),
        "iscrowd": Value("int8"),
        **fields,
    }
    return {name: List(feature) for name, feature in one_object.items()}


def mask_fields() -> dict[str, Any]:
    """An object has rings of flat x, y numbers, or else COCO's compressed RLE string; the other is empty."""
    return {"polygons": List(List(Value("float64"))), "rle": Value("string")}


def image_columns(features: Features) -> list[str]:
    return [name for name, feature in features.items() if isinstance(feature, Image)]


def describe(metainfo: Metainfo) -> str:
    """Metainfo as a dataset's description: the one free field that `datasets` keeps through maps and saves."""
    return _METAINFO_MARK + msgspec.json.encode(metainfo).decode()


def described_metainfo(description: str) -> Metainfo | None:
    """What `describe` wrote, unless there is none, or several from datasets that were joined."""
    if description.count(_METAINFO_MARK) != 1:
        return None
    return msgspec.json.decode(description.partition(_METAINFO_MARK)[2].partition("\n")[0], type=Metainfo)
