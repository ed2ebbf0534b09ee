"""The columns of a row, in feature types that stock `datasets` reads, and the names that splits are stored under."""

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
    """Return the columns that every row has, followed by the given ones."""
    return Features(key=Value("string"), image=Image(), height=Value("int32"), width=Value("int32"), **columns)


def object_features(
    classes: Sequence[str], id_type: str = "int64", fields: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Describe the `objects` column: a dict of lists, as on the Hub. Float64 keeps the source's coordinates exact."""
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
    """Describe an object's mask: rings of flat x, y numbers, or COCO's compressed RLE string. The other is empty."""
    return {"polygons": List(List(Value("float64"))), "rle": Value("string")}


def keypoint_fields(count: int) -> dict[str, Any]:
    """Describe an object's keypoints: flat x, y, visibility numbers, as in COCO."""
    return {"keypoints": List(Value("float64"), length=3 * count)}


def corner_fields() -> dict[str, Any]:
    """Describe the four x, y corners of an oriented object. Its `bbox` is the upright box around them."""
    return {"corners": List(Value("float64"), length=8)}


def image_columns(features: Mapping[str, Any]) -> list[str]:
    """List the columns that hold an image, or a list of them."""
    return [name for name, feature in features.items() if isinstance(getattr(feature, "feature", feature), Image)]


def for_stock_readers(features: Features, metainfo: Metainfo) -> Features:
    """Mark native images as bytes for stock readers, since Pillow would silently cut most of them to 8-bit RGB."""
    if metainfo.pixels != "native":
        return features
    names = {"image", *dict(metainfo.rasters)}
    return Features({name: Image(decode=False) if name in names else kind for name, kind in features.items()})


def with_class_names(features: Any, old: Sequence[str], new: Sequence[str]) -> Any:
    """Replace the names of the class labels that have the `old` ones, in features as `Features.to_dict` gives them."""
    labels = (Features(label=ClassLabel(names=list(names))).to_dict()["label"] for names in (old, new))
    return with_replaced(features, *labels)


def with_replaced(nested: Any, old: Any, new: Any) -> Any:
    """Replace each value that equals `old`, at any depth of dicts and lists."""
    if nested == old:
        return new
    if isinstance(nested, dict):
        return {name: with_replaced(value, old, new) for name, value in nested.items()}
    return [with_replaced(value, old, new) for value in nested] if isinstance(nested, list) else nested


def map_images(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to the value of an image column: to its image, or to each of its images."""
    if isinstance(value, list):
        return [change(image) for image in value]
    return None if value is None else change(value)


def row_images(row: Row, columns: Sequence[str]) -> list[Any]:
    """List all the images of a row, in the order of `columns`."""
    values = (row[name] for name in columns if row[name] is not None)
    return [image for value in values for image in (value if isinstance(value, list) else (value,))]


def describe(metainfo: Metainfo) -> str:
    """Encode metainfo as a dataset's description, the one free field that `datasets` keeps through maps and saves."""
    return _METAINFO_MARK + msgspec.json.encode(metainfo).decode()


def with_metainfo(description: str, metainfo: Metainfo) -> str:
    """Put metainfo into a description, in the place of any that it has. The rest of the text stays."""
    before, mark, rest = description.partition(_METAINFO_MARK)
    before += "\n" if before and not mark and not before.endswith("\n") else ""
    return before + describe(metainfo) + "".join(rest.partition("\n")[1:])


def described_metainfo(description: str) -> Metainfo | None:
    """Decode what `describe` wrote. Return None if there is none, or several from datasets that were joined."""
    if description.count(_METAINFO_MARK) != 1:
        return None
    return msgspec.json.decode(description.partition(_METAINFO_MARK)[2].partition("\n")[0], type=Metainfo)


def standard_name(split: str) -> str:
    """Return the name that a split is stored under: "val" and "valid" become "validation"."""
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
    """Find a split by any usual spelling. None stands for the only one. `where` names the source in errors."""
    if split is None and len(splits) == 1:
        return splits[0]
    if split is None:
        raise DataError(f"{where} has the splits {', '.join(splits)}. Choose one with split=.")
    if (name := str(split) if split in splits else standard_name(str(split))) not in splits:
        raise DataError(f"{where} has no split {str(split)!r}. {choices(str(split), splits)}")
    return name
