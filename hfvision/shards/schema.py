"""The columns of a row, and the names that splits are stored under.

The columns of a row. Only built-in feature types, so that stock `datasets` reads them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from datasets import ClassLabel, Features, Image, List, Value

from hfvision.data.metainfo import Metainfo
from hfvision.errors import DataError, choices

Row = dict[str, Any]
"""One sample, by column. An image is the bytes of its file while it is written, and `Encoded` when it is read."""

CONTENT = "#content"
"""A column that sources work out: 63 bits of the checksum of each row's image file, or -1 where there is none."""

SOURCE_SIZE = "source_size"
"""The column with the height and width that an image had before `max_size`."""

_METAINFO_MARK = "hfvision metainfo: "

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
    "trainval": "trainval",
    "unlabeled": "unlabeled",
    "unlabelled": "unlabeled",
}


class Restored(NamedTuple):
    """An extra in a row that has been read, as the array or tensor that it was when it was written."""

    value: Any


def image_features(**columns: Any) -> Features:
    """The columns that every row has, then the given ones."""
    return Features(key=Value("string"), image=Image(), height=Value("int32"), width=Value("int32"), **columns)


def object_features(
    classes: Sequence[str], id_type: str = "int64", fields: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The `objects` column: a dict of lists, as on the Hub. Coordinates are float64 to stay as the source has them."""
    one_object = {
        "id": Value(id_type),
        "bbox": List(Value("float64"), length=4),
        "category": ClassLabel(names=list(classes)),
        "area": Value("float64"),
        "iscrowd": Value("int8"),
        **(fields or {}),
    }
    return {name: List(feature) for name, feature in one_object.items()}


def mask_fields() -> dict[str, Any]:
    """An object has rings of flat x, y numbers, or else COCO's compressed RLE string; the other is empty."""
    return {"polygons": List(List(Value("float64"))), "rle": Value("string")}


def keypoint_fields(count: int) -> dict[str, Any]:
    """Flat x, y, visibility numbers, as in COCO."""
    return {"keypoints": List(Value("float64"), length=3 * count)}


def corner_fields() -> dict[str, Any]:
    """The four x, y corners of an oriented object, as the source has them. Its `bbox` is the upright one around."""
    return {"corners": List(Value("float64"), length=8)}


def image_columns(features: Mapping[str, Any]) -> list[str]:
    """The columns that hold an image, or a list of them."""
    return [name for name, feature in features.items() if isinstance(getattr(feature, "feature", feature), Image)]


def for_stock_readers(features: Features, metainfo: Metainfo) -> Features:
    """Native images reach them as bytes, since Pillow would cut most of those to 8-bit RGB without a word."""
    if metainfo.pixels != "native":
        return features
    names = {"image", *dict(metainfo.rasters)}
    return Features({name: Image(decode=False) if name in names else own for name, own in features.items()})


def with_class_names(features: Any, old: Sequence[str], new: Sequence[str]) -> Any:
    """Replace the names of the class labels that have the `old` ones, in features as `Features.to_dict` gives them."""
    return with_replaced(
        features, *(Features(label=ClassLabel(names=list(names))).to_dict()["label"] for names in (old, new))
    )


def with_replaced(nested: Any, old: Any, new: Any) -> Any:
    """Replace each value that equals `old`, at any depth of dicts and lists."""
    if nested == old:
        return new
    if isinstance(nested, dict):
        return {name: with_replaced(value, old, new) for name, value in nested.items()}
    return [with_replaced(value, old, new) for value in nested] if isinstance(nested, list) else nested


def map_images(change: Callable[[Any], Any], value: Any) -> Any:
    """The value of an image column, with `change` applied to its image or to each of its images."""
    if isinstance(value, list):
        return [change(image) for image in value]
    return None if value is None else change(value)


def row_images(row: Row, columns: Sequence[str]) -> list[Any]:
    """All the images of a row, in the order of `columns`."""
    values = (row[name] for name in columns if row[name] is not None)
    return [image for value in values for image in (value if isinstance(value, list) else (value,))]


def describe(metainfo: Metainfo) -> str:
    """Metainfo as a dataset's description: the one free field that `datasets` keeps through maps and saves."""
    return _METAINFO_MARK + msgspec.json.encode(metainfo).decode()


def with_metainfo(description: str, metainfo: Metainfo) -> str:
    """Put metainfo into a description, in the place of any that it has. The rest of the text stays."""
    before, mark, rest = description.partition(_METAINFO_MARK)
    before += "\n" if before and not mark and not before.endswith("\n") else ""
    return before + describe(metainfo) + "".join(rest.partition("\n")[1:])


def described_metainfo(description: str) -> Metainfo | None:
    """What `describe` wrote, unless there is none, or several from datasets that were joined."""
    if description.count(_METAINFO_MARK) != 1:
        return None
    return msgspec.json.decode(description.partition(_METAINFO_MARK)[2].partition("\n")[0], type=Metainfo)


def standard_name(split: str) -> str:
    """A split as the user names it: "val" and "valid" are "validation"."""
    return SPLIT_WORDS.get(split.lower(), split)


def requested_splits(split: str | None, splits: str | Iterable[str] | None) -> list[str] | None:
    """Return the splits that either argument names, or None for all."""
    if split is not None and splits is not None:
        raise TypeError("Give split for one split, or splits for several, but not both.")
    names = splits if split is None else split
    if isinstance(names, Mapping):
        raise TypeError("splits chooses among the dataset's own splits. To set a share aside, use Stream.hold_out.")
    return None if names is None else [names] if isinstance(names, str) else list(names)


def choose_split(split: str | None, splits: list[str], where: str) -> str:
    if split is None and len(splits) == 1:
        return splits[0]
    if split is None:
        raise DataError(f"{where} has the splits {', '.join(splits)}. Choose one with split=.")
    if (name := str(split) if split in splits else standard_name(str(split))) not in splits:
        raise DataError(f"{where} has no split {str(split)!r}. {choices(str(split), splits)}")
    return name
