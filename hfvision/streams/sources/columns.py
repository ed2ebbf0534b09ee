"""Finds which columns of a dataset that others made hold its image and its target."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from datasets import ClassLabel, Image, List, Value

from hfvision.data.extras import is_depth
from hfvision.data.metainfo import Pixels, RasterRole
from hfvision.errors import DataError, choices, one_of, warn

BOX_FORMATS = ("xywh", "xyxy", "cxcywh")
_TARGETS = ("objects", "mask", "label", "labels", "values", "captions")
_RASTERS: dict[str, RasterRole] = {"second_image": "image", "depth": "depth"}
_ROLES = ("image", *_TARGETS, "bbox", "category", "keypoints", *_RASTERS, "key")

JSON = "json"
"""The member of a tar's sample whose fields count as columns."""
IMAGE_SUFFIX = re.compile(r"(^|\.)(jpe?g|png|webp|ppm|pgm|bmp|tiff?|gif|avif|jp2)$")
TOP_LEVEL = ""
"""As the column of objects: their boxes and classes are columns of their own."""

_NAMES = {
    "image": ("image", "img"),
    "mask": ("mask", "semantic", "annotation", "segmentation", "segmentation_mask", "label", "labels", "seg"),
    "label": ("label", "labels", "cls"),
    "labels": ("labels", "label", "classes", "tags"),
    "values": ("values", "value", "target", "targets", "label", "labels"),
    "captions": ("captions", "caption", "txt", "text"),
    "objects": ("objects", "annotations"),
    "bbox": ("bbox", "bboxes", "box", "boxes"),
    "category": ("category", "categories", "category_id", "label", "labels", "class", "class_id"),
    "keypoints": ("keypoints",),
}
_BESIDE_BOXES = ("area", "iscrowd", "segmentation", "keypoints")
# What tells of the image alone, with the fields that img2dataset and timm write.
_NO_TARGET = re.compile(
    r"(json\.)?(__\w+__|key|(image_)?id|(original_)?(height|width)|url|file_?name|path"
    r"|status|error_message|exif|sha256|md5)"
)


@dataclass(frozen=True)
class ColumnOptions:
    """The arguments of the same names of `hfvision.stream`."""

    box_format: str | None = None
    normalized_boxes: bool = False
    columns: Mapping[str, str | None] | None = None
    classes: Sequence[str] | None = None
    pixels: Pixels | None = None
    reduce_zero_label: bool = False

    def __post_init__(self) -> None:
        if self.pixels is not None:
            one_of(self.pixels, "pixels", Pixels)
        if self.box_format is not None:
            one_of(self.box_format, "box_format", BOX_FORMATS)
        for role in self.columns or ():
            if role not in _ROLES:
                raise ValueError(f"columns has the key {role!r}, which is no role. {choices(str(role), _ROLES)}")
        if len(self.chosen_targets) > 1:
            raise ValueError(f"columns chooses {' and '.join(self.chosen_targets)}. An item has one target: give one.")
        names = self.classes
        if names is not None and (
            isinstance(names, str)
            or not isinstance(names, Sequence)
            or not all(isinstance(name, str) for name in names)
            or len(set(names)) != len(names)
        ):
            raise ValueError(f"classes is a list of distinct names, in the order of their labels, not {names!r}.")

    @property
    def fits_our_rows(self) -> bool:
        stated = self.normalized_boxes, self.columns, self.classes, self.reduce_zero_label
        return self.box_format in (None, "xywh") and not any(stated)

    @property
    def chosen_targets(self) -> list[str]:
        return [role for role in _TARGETS if role in (self.columns or ())]


def flatten_json(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return features or values with the JSON member replaced by its fields, named as in "json.label"."""
    if not isinstance(columns.get(JSON), Mapping):
        return dict(columns)
    others = {name: value for name, value in columns.items() if name != JSON}
    return others | {f"{JSON}.{name}": value for name, value in columns[JSON].items()}


def feature_at(feature: Any, path: str) -> Any:
    """Return the feature at a dotted path such as "json.label", or None. Through a list of dicts it is a list."""
    if hasattr(feature, "feature"):
        inner = feature_at(feature.feature, path)
        return None if inner is None else List(inner)
    if not isinstance(feature, Mapping):
        return None
    if path in feature:
        return feature[path]
    head, rest = _first_step(feature, path)
    return None if head is None else feature_at(feature[head], rest)


def value_at(value: Any, path: str) -> Any:
    """Return the value at a dotted path, or None. Through a list of dicts it is a list."""
    if isinstance(value, list):
        return [value_at(element, path) for element in value]
    if not isinstance(value, Mapping):
        return None
    if path in value:
        return value[path]
    head, rest = _first_step(value, path)
    return None if head is None else value_at(value[head], rest)


def columns_on_path(names: Iterable[str], path: str) -> list[str]:
    """List the columns in which a dotted path may begin."""
    return [name for name in names if f"{path}.".startswith(f"{name}.")]


def _first_step(columns: Mapping[str, Any], path: str) -> tuple[str | None, str]:
    """Split a path into its first column and the rest. A name may have dots itself, as "meta.json" has."""
    head = next((path[:end] for end, mark in enumerate(path) if mark == "." and path[:end] in columns), None)
    return head, path[len(head or "") + 1 :]


class TargetColumn(NamedTuple):
    """The kind of target, and the column that holds it. That is None for images without labels."""

    role: str
    column: str | None


def image_column(features: Mapping[str, Any], options: ColumnOptions) -> str:
    chosen = (options.columns or {}).values()
    images = [name for name, feature in features.items() if isinstance(feature, Image) and name not in chosen]
    photos = [name for name in images if _stem(name) not in _NAMES["mask"] and not is_depth(_stem(name))]
    return choose(options, "image", features, photos or images)


def raster_columns(features: Mapping[str, Any], options: ColumnOptions, used: Collection[str]) -> dict[str, RasterRole]:
    """Find the columns that may hold a second image or a depth map, and tell which. A role of None turns that off."""
    stated = options.columns or {}
    found = {choose(options, role, features): kind for role, kind in _RASTERS.items() if stated.get(role)}
    for name, feature in features.items():
        role = "depth" if _is_depth_map(name, feature) else "second_image"
        is_raster = role == "depth" or (isinstance(feature, Image) and _stem(name) not in _NAMES["mask"])
        if is_raster and name not in used and stated.get(role, name) is not None:
            found.setdefault(name, _RASTERS[role])
    return found


def raster_name(column: str) -> str:
    """Name a raster after its column, in the letters that shards allow."""
    return re.sub("[^a-z0-9_]", "_", (_stem(column).removesuffix(".npy") or column).lower())


def _is_depth_map(name: str, feature: Any) -> bool:
    is_grid = hasattr(feature, "shape") or hasattr(getattr(feature, "feature", None), "feature")
    return is_depth(raster_name(name)) and (is_grid or isinstance(feature, Image))


def find_target(features: Mapping[str, Any], options: ColumnOptions, image: str) -> TargetColumn:
    """Take the stated target, or find the only likely one by the columns' names and types."""
    stated = options.columns or {}
    if options.chosen_targets:
        (role,) = options.chosen_targets
        if role == "label" and stated[role] is None:
            return TargetColumn(role, None)
        column = choose(options, role, features)
        return _by_type(TargetColumn(role, column), feature_at(features, column))
    path = str(stated.get("bbox"))
    parent = path.rpartition(".")[0]
    if "bbox" in stated and (feature_at(features, path) is not None or _is_empty_list(feature_at(features, parent))):
        return TargetColumn("objects", TOP_LEVEL if path in features else parent)
    taken = {image, *map(stated.get, _RASTERS)}
    others = {name: one for name, one in features.items() if name not in taken and not _is_depth_map(name, one)}
    fields = {name: feature for name, feature in flatten_json(others).items() if name not in others}
    boxes = {path} if "bbox" in stated else set(_NAMES["bbox"])
    # The first of these groups that has any decides, so a caption beside a class is an extra.
    for found in (
        _annotations(others, boxes),
        _annotations(fields, boxes) + [TargetColumn("objects", TOP_LEVEL) for name in others if name in boxes][:1],
        _columns_named("labels", others, ("int", "uint", "string"))
        + _columns_named("labels", fields, ("int", "uint", "string")),
        _columns_named("captions", others, ("string",))[:1] or _columns_named("captions", fields, ("string",))[:1],
        _columns_named("values", others | fields, ("float",)),
    ):
        if len(found) == 1:
            return _by_type(found[0], feature_at(features, found[0].column or ""))
        if found:
            ways = " or ".join(f"columns={dict([pair])}" for pair in found)
            raise DataError(f"The dataset has several columns that could be the target. Choose with {ways}.")
    return _no_target(flatten_json(others))


def _annotations(features: Mapping[str, Any], boxes: set[str]) -> list[TargetColumn]:
    labels = [
        name for name in features if _stem(name) in _NAMES["label"] and isinstance(features[name], ClassLabel | Value)
    ]
    labels = labels or [name for name in features if isinstance(features[name], ClassLabel)]
    objects = [name for name in features if _object_fields(features[name]).keys() & boxes]
    objects += [name for name in features if _stem(name) in _NAMES["objects"] and _is_empty_list(features[name])]
    masks = [name for name in features if _stem(name) in _NAMES["mask"] and isinstance(features[name], Image)]
    found = {"objects": objects, "mask": masks, "label": labels}
    return [TargetColumn(role, name) for role, names in found.items() for name in names]


def _columns_named(role: str, features: Mapping[str, Any], kinds: tuple[str, ...]) -> list[TargetColumn]:
    """Return the columns with a usual name for `role` that hold one of these kinds of value, or a list of them."""
    names = [name for usual in _NAMES[role] for name in features if _stem(name) == usual]
    if role == "labels":
        names = [name for name in names if hasattr(features[name], "feature")]
    return [TargetColumn(role, name) for name in names if _kind(features[name]).startswith(kinds)]


def _by_type(target: TargetColumn, feature: Any) -> TargetColumn:
    """Correct the role by the column's type: a float label is a value, and a list of classes is several labels."""
    if target.role in ("label", "labels") and _kind(feature).startswith("float"):
        return target._replace(role="values")
    return target._replace(role="labels") if target.role == "label" and hasattr(feature, "feature") else target


def _no_target(features: Mapping[str, Any]) -> TargetColumn:
    doubtful = [name for name in features if not _NO_TARGET.fullmatch(name)]
    message = (
        f"None of the dataset's columns ({', '.join(doubtful)}) is known to hold a target. Name one, as in "
        "columns={'label': NAME} or {'mask': NAME}, or take the images alone with columns={'label': None}."
    )
    if any(not isinstance(features[name], Value) for name in doubtful):
        raise DataError(message)
    if doubtful:
        warn(f"The images have no labels. {message}")
    return TargetColumn("label", None)


def fields_of_objects(features: Mapping[str, Any], column: str, options: ColumnOptions) -> dict[str, Any]:
    """Return the features of one object. At the top level, only columns known to belong to the boxes count."""
    if column == TOP_LEVEL:
        known = {*_NAMES["bbox"], *_NAMES["category"], *_BESIDE_BOXES, *(options.columns or {}).values()}
        return {name: feature for name, feature in _object_fields(dict(features)).items() if name in known}
    if _is_empty_list(feature_at(features, column)):
        stated = {role: (options.columns or {}).get(role) or role for role in ("bbox", "category")}
        return {name.removeprefix(f"{column}."): Value("null") for name in stated.values()}
    return _object_fields(feature_at(features, column))


def choose_field(options: ColumnOptions, role: str, fields: Mapping[str, Any], column: str) -> str:
    """Choose the objects' field for `role`. The user may state it with the path that leads to the objects."""
    if (stated := (options.columns or {}).get(role)) and (name := stated.removeprefix(f"{column}.")) in fields:
        return name
    return choose(options, role, fields)


def choose(options: ColumnOptions, role: str, among: Mapping[str, Any], otherwise: Sequence[str] = ()) -> str:
    """Return the stated name for `role`, or else the only usual one, or else the only one of `otherwise`."""
    if role in (options.columns or ()):
        if feature_at(among, name := str((options.columns or {})[role])) is None:
            raise DataError(f"The dataset has no {name!r} to take as {role}. {choices(name, flatten_json(among))}")
        return name
    found = [name for name in among if _stem(name) in _NAMES[role]] or otherwise
    if len(found) != 1:
        problem = f"Each of {', '.join(found)} could be" if found else f"None of {', '.join(among)} is known as"
        raise DataError(f"{problem} the dataset's {role}. Choose with columns={{{role!r}: NAME}}.")
    return found[0]


def _object_fields(feature: Any) -> dict[str, Any]:
    """Return the features of one object, from a dict of lists or a list of dicts, or {} for any other column."""
    if isinstance(feature, dict):
        return {name: field.feature for name, field in feature.items() if hasattr(field, "feature")}
    one = getattr(feature, "feature", None)
    return dict(one) if isinstance(one, dict) else {}


def is_picture_name(name: str) -> bool:
    return bool(IMAGE_SUFFIX.search(name)) or name in (*_NAMES["image"], *_NAMES["mask"]) or is_depth(name)


def _stem(name: str) -> str:
    return IMAGE_SUFFIX.sub("", name.removeprefix(f"{JSON}."))


def _kind(feature: Any) -> str:
    """Return the dtype of a value, or of those in a list."""
    one = getattr(feature, "feature", feature)
    return one.dtype.removeprefix("large_") if isinstance(one, ClassLabel | Value) else ""


def _is_empty_list(feature: Any) -> bool:
    """Return whether a feature is an untyped list, as the objects are in a tar where no image has any."""
    return hasattr(feature, "feature") and _kind(feature) == "null"
