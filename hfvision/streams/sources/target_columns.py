"""Turns the values of a column that others made into the target of a row, with one numbering of classes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Dataset, Features, Value

from hfvision.data.extras import may_describe_image
from hfvision.data.metainfo import IGNORE_INDEX, Metainfo, with_classes
from hfvision.errors import DataError, choices, warn
from hfvision.formats.coco.objects import StoredMask, parse_segmentation
from hfvision.formats.common.mask_files import black_and_white, value_counts
from hfvision.formats.common.masks import MASKS_PROBED, MaskRules
from hfvision.formats.common.objects import sides_by_name
from hfvision.shards.schema import Row, image_features, object_features
from hfvision.streams.sources.columns import (
    BOX_FORMATS,
    TOP_LEVEL,
    ColumnOptions,
    TargetColumn,
    choose_field,
    columns_on_path,
    feature_at,
    fields_of_objects,
    value_at,
)
from hfvision.streams.sources.image_values import ForeignMask
from hfvision.targets.base import KNOWN_FIELDS
from hfvision.window import Size

_MOST_UNNAMED = 100_000
_LARGEST_SHARE = 2  # a normalised box may reach somewhat beyond its image
_ONE_HOT = {(0, 1), (1, 0)}
_ROWS_PROBED = 1000
_TWO_CLASSES = ("background", "foreground")
_MASKS_SEARCHED = 100  # for some that are not blank
_IMAGES_PROBED = 32
_SLACK = 2  # pixels
_MISFIT_SHARE = 0.2  # a wrong format puts a third of the boxes or more beyond their image

FirstRows = Callable[[], Iterable[Mapping[str, Any]]]
"""Gives the values of a dataset's rows from its start, for what its features do not tell."""
SizeOf = Callable[[Mapping[str, Any]], Size]

_LabelScanner = Callable[[], Sequence[set[Any]]]
"""Gives the distinct values of each split."""


class Labels:
    """Turns a name, or a number from 0, into a label. Without `classes`, any such number is one.

    With `grows`, each new name becomes a class, and each number up to the highest.

    Attributes:
        are_stated: Whether the user or a ClassLabel has named the classes.
        are_from_one_split: Whether the classes are the names that occur in a single split.
    """

    def __init__(
        self, classes: Iterable[str], grows: bool = False, are_stated: bool = False, are_from_one_split: bool = False
    ) -> None:
        self.are_stated = are_stated
        self.are_from_one_split = are_from_one_split
        self.classes = list(classes)
        self._grows = grows
        self._of_name = {name: label for label, name in enumerate(self.classes)}
        self.are_names = False

    def __call__(self, value: Any, where: str) -> int:
        if self._grows:
            self._grow(value, where)
        if isinstance(value, str):
            if value not in self._of_name:
                raise DataError(
                    f"{where} has the class {value!r}, which classes= lacks. {choices(value, self.classes)}"
                )
            return self._of_name[value]
        if not hasattr(value, "__index__") or value < 0 or (self.classes and value >= len(self.classes)):
            raise DataError(
                f"{where} has the class {value}, but labels count from 0 and {len(self.classes)} have a name. "
                "Correct the row, or give classes= a name for each number."
            )
        return int(value)

    def _grow(self, value: Any, where: str) -> None:
        if self.classes and self.are_names != isinstance(value, str):
            raise DataError(f"{where} has the class {value!r}, so names and numbers are mixed. Give classes=.")
        self.are_names = isinstance(value, str)
        if isinstance(value, str) and value not in self._of_name:
            self._of_name[value] = len(self.classes)
            self.classes.append(value)
        elif hasattr(value, "__index__") and value >= _MOST_UNNAMED:
            raise DataError(f"{where} has the class {value}, which is too high for a label. Number them from 0.")
        elif hasattr(value, "__index__"):
            self.classes += map(str, range(len(self.classes), value + 1))


def _number_classes(
    name: str, features: Sequence[Any], stated: Sequence[str] | None, scan: _LabelScanner | None, grows: bool
) -> Labels:
    """Number the classes of a column or field `name`, from its feature in each split. An iterable has no `scan`."""
    feature = features[0]
    if any(isinstance(in_split, ClassLabel) for in_split in features):
        if len({tuple(getattr(in_split, "names", ())) for in_split in features}) > 1:
            raise DataError(f"The splits number the classes of {name!r} differently. Give them the same ClassLabel.")
        if stated is not None and len(stated) != len(feature.names):
            raise DataError(f"classes has {len(stated)} names, but {name!r} has {len(feature.names)}. Name each.")
        if stated is not None and set(stated) == set(feature.names) and list(stated) != feature.names:
            raise DataError(f"classes renames the labels of {name!r} in turn. To reorder them, use select_classes.")
        return Labels(feature.names if stated is None else stated, are_stated=True)
    kind = str(getattr(feature, "dtype", "")) if not hasattr(feature, "feature") else "list"
    if not kind.startswith(("int", "uint", "bool", "null")) and not kind.endswith("string"):
        raise DataError(f"{name!r} holds {feature}, but a class is one integer or one name. Cast it, or use columns=.")
    if stated is not None:
        return Labels(stated, are_stated=True)
    if grows:
        return Labels((), grows=True)
    if scan is None:
        if kind.endswith("string"):
            raise DataError(f"{name!r} holds names, and an iterable cannot be searched for all of them. Give classes=.")
        return Labels(())
    splits = scan()
    values = sorted(set().union(*splits) - {None})
    if not kind.endswith("string"):
        if (highest := max(values, default=-1)) >= _MOST_UNNAMED:
            raise DataError(f"{name!r} has the class {highest}, which is too high for a label. Number them from 0.")
        return Labels(map(str, range(highest + 1)))
    return Labels(values, are_from_one_split=len(splits) == 1 and bool(values))


def _scalar_type(feature: Any) -> np.dtype | None:
    """Return the dtype of a number or string field. Any other might be geometry, which transforms would not move."""
    kind = feature.dtype if isinstance(feature, ClassLabel | Value) else ""
    if kind.endswith("string"):
        return np.dtype(str)
    return np.dtype(kind) if kind.startswith(("int", "uint", "float", "bool")) else None


def _as_xywh(boxes: np.ndarray, box_format: str) -> np.ndarray:
    """Convert (N, 4) boxes in place."""
    if box_format == "xyxy":
        boxes[:, 2:] -= boxes[:, :2]
    elif box_format == "cxcywh":
        boxes[:, :2] -= boxes[:, 2:] / 2
    return boxes


def _keypoint_shape(points: Any) -> tuple[int, int] | None:
    """Find how many keypoints an object has, and how many numbers each. Return None if this one does not tell."""
    with suppress(TypeError, ValueError):
        values = np.nan_to_num(np.array(points, np.float64))
        if values.ndim == 2 and len(values) and values.shape[1] in (2, 3):
            return values.shape[0], values.shape[1]
        if values.ndim == 1 and values.any():
            are_flags = np.isin(values[2::3], (0, 1, 2)).all() or values[2::3].max() <= 2 < values.max()
            width = 3 if len(values) % 3 == 0 and (are_flags or len(values) % 2) else 2
            return None if len(values) % width else (len(values) // width, width)
    return None


class _ForeignObjects:
    """Converts the objects of a row. `fields` are the features of one object.

    `keypoints` is their field, with their number and the numbers that each has.
    """

    def __init__(
        self,
        fields: Mapping[str, Any],
        options: ColumnOptions,
        bbox: str,
        category: str,
        labels: Labels,
        keypoints: tuple[str, int, int] | None,
    ) -> None:
        self.keypoints = keypoints
        self._bbox = bbox
        self._category = category
        self._labels = labels
        if options.box_format is None:
            raise DataError(
                f"The boxes in {self._bbox!r} do not tell their format, and hfvision does not guess it. Give "
                f"box_format={' or '.join(map(repr, BOX_FORMATS))}, and normalized_boxes=True if they run from 0 to 1."
            )
        self._format = options.box_format
        self._normalized = options.normalized_boxes
        self._others = {
            name: kind
            for name, feature in fields.items()
            if name not in KNOWN_FIELDS | {category, "segmentation"} and (kind := _scalar_type(feature)) is not None
        }
        self._masks = [name for name in ("segmentation", "rle", "polygons") if name in fields]
        # An area beside normalised boxes may be in either unit.
        self._has_area = "area" in fields and not self._normalized
        self._fields = [self._bbox, category, *self._others, *self._masks, *fields.keys() & {"area", "iscrowd"}]
        self._fields += keypoints[:1] if keypoints else ()
        if "corners" in fields:
            warn("The objects' corners are left out: they are read only from a dataset with hfvision's metainfo.")
        if lost := fields.keys() - self._fields - {"corners", "area"}:
            warn(f"Left out the objects' {', '.join(sorted(lost))}: only single numbers and text become extras.")

    def __call__(self, value: Any, size: Size, where: str) -> dict[str, Any]:
        """Convert a row's objects to hfvision's columns, with xywh boxes in pixels."""
        given = self._by_field(value, where)
        boxes = self._boxes(given[self._bbox], size, where)
        objects: dict[str, Any] = {
            "bbox": boxes,
            "category": [self._labels(entry, where) for entry in given[self._category]],
            "iscrowd": [int(entry or 0) for entry in given.get("iscrowd", [0] * len(boxes))],
        }
        areas = list(given["area"]) if self._has_area else [None] * len(boxes)
        if self._masks:
            by_object = zip(*(given[name] for name in self._masks), strict=True)
            masks = [_parse_mask(forms, size, where) for forms in by_object]
            objects |= {"polygons": [mask.polygons for mask in masks], "rle": [mask.rle for mask in masks]}
            for number, mask in enumerate(masks):
                if areas[number] is None and (measured := mask.measure(size)):
                    areas[number] = measured[1]
        objects["area"] = [box[2] * box[3] if area is None else area for area, box in zip(areas, boxes, strict=True)]
        if self.keypoints:
            objects["keypoints"] = self._points(given[self.keypoints[0]], *self.keypoints[1:], size, where)
        for name, kind in self._others.items():
            objects[name] = np.array(given[name], object if any(entry is None for entry in given[name]) else kind)
        return objects

    def _points(self, values: Any, count: int, width: int, size: Size, where: str) -> np.ndarray:
        """Convert keypoints to (N, 3 * count) x, y and visibility. One that is NaN, or a bare (0, 0), is unlabelled."""
        points = np.zeros((len(values), count, 3))
        for object_points, given in zip(points, values, strict=True):
            try:
                if given is not None and len(given):
                    object_points[:, :width] = np.array(given, np.float64).reshape(count, width)
            except (TypeError, ValueError):
                raise DataError(
                    f"{where} has the keypoints {given!r:.80}, but the first object has {count} of {width} numbers "
                    "each. Give all as many, or leave them out with columns={'keypoints': None}."
                ) from None
        points[~np.isfinite(points).all(axis=2)] = 0
        points[..., 2] = points[..., 2].clip(0, 2) if width == 3 else 2 * (points[..., :2] > 0).any(axis=2)
        reach = points[points[..., 2] > 0, :2].max(initial=0)
        if self._normalized and reach <= _LARGEST_SHARE:
            points[..., :2] *= size[::-1]
        elif 0 < reach < 1:
            raise DataError(f"{where} has boxes in pixels, but keypoints from 0 to 1. Multiply them by its size.")
        return points.reshape(len(points), 3 * count)

    def check_format(self, samples: Iterable[tuple[Any, Size]]) -> None:
        """Refuse the stated format if many boxes of these rows leave their image, and another format holds them."""
        found = []
        sides = []
        for value, size in samples:
            with suppress(TypeError, ValueError):  # the error is raised when its row is read
                boxes = np.array(self._by_field(value, "")[self._bbox], np.float64).reshape(-1, 4)
                if not self._normalized or (boxes <= _LARGEST_SHARE).all():
                    found += list(boxes * (size[::-1] * 2 if self._normalized else 1))
                    sides += [size[::-1]] * len(boxes)
        if len(found) < 2:
            return
        misfits = {}
        for box_format in BOX_FORMATS:
            starts, sizes = np.hsplit(_as_xywh(np.array(found), box_format), 2)
            is_misfit = (sizes < 0) | (starts < -_SLACK) | (starts + sizes - _SLACK > sides)
            misfits[box_format] = int(is_misfit.any(axis=1).sum())
            if box_format == self._format:
                lost = ((starts >= sides) | (starts + sizes < 0)).any(axis=1).sum()
        count = misfits[self._format]
        fitting = [name for name in BOX_FORMATS if 10 * misfits[name] <= count]
        if count >= max(2, _MISFIT_SHARE * len(found)) and (fitting or 2 * lost > len(found)):
            remedy = f"They fit as box_format={' or '.join(map(repr, fitting))}. Give that, or clip them to the image."
            raise DataError(
                f"With box_format={self._format!r}, {count} of the first {len(found)} boxes in {self._bbox!r} have a "
                f"negative size or leave their image. {remedy if fitting else 'Convert them to its pixels, x first.'}"
            )

    def _by_field(self, value: Any, where: str) -> dict[str, Any]:
        """Return a list for each field, from a list of dicts or a dict of lists."""
        if not isinstance(value, Mapping):
            return {name: [fields.get(name) for fields in value or ()] for name in self._fields}
        count = 0 if value.get(self._bbox) is None else len(value[self._bbox])
        given = {name: [None] * count if value.get(name) is None else value[name] for name in self._fields}
        for name, values in given.items():
            if len(values) != count:
                raise DataError(f"{where} has {count} boxes, but {len(values)} of {name!r}. Correct the row.")
        return given

    def _boxes(self, values: Any, size: Size, where: str) -> np.ndarray:
        try:
            given = np.array(values, np.float64).reshape(len(values), 4)
        except (TypeError, ValueError):
            given = np.full((1, 4), np.nan)
        if not np.isfinite(given).all():
            raise DataError(f"{where} has a box that is not four numbers, among {values}. Correct the row.")
        if self._normalized and (given > _LARGEST_SHARE).any():
            raise DataError(f"{where} has boxes that reach {given.max()}, so they are not normalised. Leave that out.")
        if not self._normalized and (given <= 1).all() and (given % 1).any():
            raise DataError(
                f"{where} has all its boxes within the first pixel, such as {given[0].tolist()}. If they run from 0 to "
                "1, give normalized_boxes=True. Otherwise correct the row."
            )
        boxes = _as_xywh(given * (size[::-1] * 2 if self._normalized else 1), self._format)
        if (inverted := (boxes[:, 2:] < 0).any(axis=1)).any():
            raise DataError(
                f"{where} has the box {given[inverted][0].tolist()}, which as {self._format} has a negative size. "
                "Check box_format, or correct the row."
            )
        return boxes


def _parse_mask(forms: tuple[Any, ...], size: Size, where: str) -> StoredMask:
    """Parse the first of an object's mask fields that is not empty. Text is COCO's RLE string, or else JSON."""
    value = next((form for form in forms if form is not None and len(form)), None)
    if isinstance(value, str):
        try:
            value = msgspec.json.decode(value, type=list | dict | None)
        except msgspec.DecodeError:
            value = {"counts": value}
    try:
        return parse_segmentation(msgspec.Raw(msgspec.json.encode(value, enc_hook=lambda array: array.tolist())), size)
    except ValueError as error:
        raise DataError(f"{where} has an object that cannot be read: {error}. Correct the row.") from None


class ForeignTarget:
    """Converts the values of a target column. `splits` are all that must share one numbering of the classes.

    An iterable has no splits to search. With `grows`, names of classes are then numbered as they come.

    Attributes:
        used: The columns and paths that it reads.
        mask_rule: As for `ForeignMask`.
    """

    task: str
    has_geometry = False
    mask_rule = ""

    def __init__(
        self, column: str | None, features: Features, options: ColumnOptions, splits: Sequence[Dataset], grows: bool
    ) -> None:
        self.column = column
        self._features = features
        self._options = options
        self._grows = grows
        self.used = {column} if column else set()
        # A test split may have no annotations.
        self._splits = [
            split for split in splits if column == TOP_LEVEL or feature_at(split.features, column or "") is not None
        ]
        self.labels = Labels(options.classes or (), are_stated=bool(options.classes))
        self._prepare()

    def _prepare(self) -> None:
        if self._options.classes is not None:
            raise ValueError(f"{self.column!r} is read for {self.task}, which has no classes. Leave out classes=.")

    def probe(self, first_rows: FirstRows, size_of: SizeOf) -> None:
        """Settle what only the values tell. It is called once, before any row is converted."""

    @property
    def metainfo(self) -> Metainfo:
        return with_classes(self.task, self.labels.classes)

    def value(self, values: Mapping[str, Any]) -> Any:
        return None if self.column is None else value_at(values, self.column)

    def columns(self, value: Any, size: Size, where: str) -> Row:
        raise NotImplementedError

    def _find_labels(self, path: str, name: str, in_lists: bool) -> Labels:
        schemas = [split.features for split in self._splits] or [self._features]
        kinds = [feature_at(features, path) for features in schemas]
        kinds = [getattr(kind, "feature", kind) if in_lists else kind for kind in kinds]
        kinds = [kind or Value("null") for kind in kinds]  # a field of objects where there are none
        scan = partial(_distinct_values, self._splits, path) if self._splits else None
        return _number_classes(name, kinds, self._options.classes, scan, self._grows)


class LabelTarget(ForeignTarget):
    task = "classification"

    def _prepare(self) -> None:
        if self.column:
            self.labels = self._find_labels(self.column, self.column, in_lists=False)

    def columns(self, value: Any, size: Size, where: str) -> Row:
        return {"label": self.label(value, where)}

    def label(self, value: Any, where: str) -> int:
        return -1 if value is None or (isinstance(value, int) and value == -1) else self.labels(value, f"The {where}")


class _Tags(ForeignTarget):
    task = "multilabel"

    def _prepare(self) -> None:
        self.labels = self._find_labels(str(self.column), str(self.column), in_lists=True)
        # The lists of the first rows, for as long as they may be a 0 or 1 for each of two classes.
        self._lists_seen: set[tuple[Any, ...]] | None = set()
        feature = getattr(feature_at(self._features, str(self.column)), "feature", None)
        if "labels" in (self._options.columns or ()) or isinstance(feature, ClassLabel):
            self._lists_seen = None
        elif self._splits:
            first_rows = self._splits[0].select(range(min(len(self._splits[0]), _ROWS_PROBED)))
            self._check_one_hot(read_column(first_rows, str(self.column)).to_pylist())
            self._lists_seen = None

    def _check_one_hot(self, values: list[Any]) -> None:
        if self._lists_seen is None:
            return
        self._lists_seen |= {tuple(_as_list(value)) for value in values}
        if self._lists_seen == _ONE_HOT:
            raise DataError(
                f"The rows have [0, 1] or [1, 0] in {self.column!r}. If that is a 0 or 1 for each class, take them as "
                f"they are with columns={{'values': {self.column!r}}}. If each image has both classes, give "
                f"columns={{'labels': {self.column!r}}}."
            )
        if not self._lists_seen < _ONE_HOT:
            self._lists_seen = None

    def columns(self, value: Any, size: Size, where: str) -> Row:
        labels = [self.labels(tag, f"The {where}") for tag in _as_list(value)]
        if len(labels) > len(set(labels)) and not isinstance(value[0], str) and max(labels) <= 1:
            raise DataError(
                f"The {where} has the labels {labels}, which look like a 0 or 1 for each class. Take them as they "
                f"are with columns={{'values': {self.column!r}}}, or list the classes that the image has."
            )
        self._check_one_hot([value])
        return {"labels": np.unique(np.array(labels, np.int64))}


class _Values(ForeignTarget):
    task = "regression"

    def columns(self, value: Any, size: Size, where: str) -> Row:
        with suppress(TypeError, ValueError):
            if value is not None and (values := np.array(value, np.float32)).ndim <= 1:
                return {"values": values}
        raise DataError(f"The {where} has {value!r:.80} as {self.column}, which is no number nor a list. Correct it.")


class _Captions(ForeignTarget):
    task = "captioning"

    def columns(self, value: Any, size: Size, where: str) -> Row:
        if not all(isinstance(caption, str) for caption in _as_list(value)):
            raise DataError(
                f"The {where} has {value!r:.80} as {self.column}, which is no text. Name the text in it, as in "
                f"columns={{'captions': '{self.column}.NAME'}}."
            )
        return {"captions": _as_list(value)}


class _Masks(ForeignTarget):
    has_geometry = True

    def _prepare(self) -> None:
        classes = tuple(self._options.classes or ())
        self._metainfo = MaskRules(classes, reduce_zero_label=self._options.reduce_zero_label).metainfo()
        self.mask_rule = "reduce" if self._options.reduce_zero_label else ""

    def probe(self, first_rows: FirstRows, size_of: SizeOf) -> None:
        """Make two classes of black and white masks, unless `classes` is empty or names more."""
        classes = self._metainfo.classes
        if self._metainfo.ignore_index != IGNORE_INDEX or (self._options.classes is not None and not classes):
            return
        counts: list[np.ndarray] = []
        for values in islice(first_rows(), _MASKS_SEARCHED):
            with suppress(ValueError):  # the error is raised when its row is read
                counts.append(value_counts(ForeignMask(self.value(values), "", Metainfo()).to_plane()))
            if sum(count[1:].any() for count in counts) == MASKS_PROBED:
                break
        if len(classes) in (0, 2) and not self.mask_rule and not any(count[1:].any() for count in counts):
            self.mask_rule = "undecided"
        if not (how := black_and_white(counts, len(classes))):
            return
        is_sharp = not any(count[1:IGNORE_INDEX].any() for count in counts)
        message = f"The first masks in {self.column!r} {how}, and 255 marks pixels of no class."
        if is_sharp and len(classes) in (0, 2) and not self._options.reduce_zero_label:
            self._metainfo = MaskRules(classes or _TWO_CLASSES, label_map={IGNORE_INDEX: 1}).metainfo()
            self.mask_rule = "binary"
        elif is_sharp and len(classes) > 2:  # later masks may have the other classes
            warn(f"{message} If white is the foreground, name only two classes.")
        else:
            raise DataError(
                f"{message} If white is the foreground, make it 1, as with mask.convert('L').point(lambda v: v > 127), "
                "and name two classes or none. To take the values as they are, give classes=[]."
            )

    @property
    def metainfo(self) -> Metainfo:
        return self._metainfo

    def columns(self, value: Any, size: Size, where: str) -> Row:
        return {"semantic": ForeignMask(value, f"The mask in {where}", self._metainfo, self.mask_rule)}


class _ObjectsColumn(ForeignTarget):
    task = "detection"
    has_geometry = True

    def _prepare(self) -> None:
        column = str(self.column)
        options = self._options
        if not (fields := fields_of_objects(self._features, column, options)):
            raise DataError(f"{column!r} is neither a dict of lists nor a list of dicts, so it holds no objects.")
        if options.box_format is None and _has_our_columns(self._features):
            options = replace(options, box_format="xywh")
        bbox, category = (choose_field(options, role, fields, column) for role in ("bbox", "category"))
        prefix = "" if column == TOP_LEVEL else f"{column}."
        self.used |= {prefix + name for name in fields}
        self._beside = {name: one for name, one in self._lists_beside(prefix + bbox).items() if name not in fields}
        self._points = (options.columns or {}).get("keypoints", "keypoints")
        if self._points and self._points.removeprefix(prefix) in fields:
            self._points = self._points.removeprefix(prefix)
        elif self._points and hasattr(self._features.get(self._points), "feature"):
            self._beside[self._points] = self._features[self._points].feature
        else:
            if self._points and "keypoints" in (options.columns or ()) and "null" not in repr(fields[bbox]):
                choose_field(options, "keypoints", fields, column)  # which lists the fields that there are
            self._points = None
        self.used |= self._beside.keys()
        fields |= self._beside
        self.labels = self._find_labels(prefix + category, category, in_lists=True)
        self._converter = partial(_ForeignObjects, fields, options, bbox, category, self.labels)

    def probe(self, first_rows: FirstRows, size_of: SizeOf) -> None:
        self._objects = self._converter(self._find_keypoints(first_rows))
        samples = []
        count = min(_IMAGES_PROBED, len(self._splits[0])) if self._splits else _IMAGES_PROBED  # more may cost a fetch
        for values in islice(first_rows(), count):
            with suppress(ValueError):  # the error is raised when its row is read
                samples.append((self.value(values), size_of(values)))
        self._objects.check_format(samples)

    def _find_keypoints(self, first_rows: FirstRows) -> tuple[str, int, int] | None:
        if (name := self._points) is None:
            return None
        for values in islice(first_rows(), _ROWS_PROBED):
            for points in _as_list(values.get(name) if name in self._beside else value_at(self.value(values), name)):
                if shape := _keypoint_shape(points):
                    return name, *shape
        if "keypoints" in (self._options.columns or ()):
            raise DataError(
                f"The first rows have no keypoints in {name!r}. Give each object a list of x, y or x, y, visibility."
            )
        self._beside.pop(name, None)
        return None

    @property
    def metainfo(self) -> Metainfo:
        names = tuple(map(str, range(self._objects.keypoints[1] if self._objects.keypoints else 0)))
        return with_classes(self.task, self.labels.classes, keypoint_names=names, **sides_by_name(names))

    def _lists_beside(self, boxes: str) -> dict[str, Any]:
        """Find the further columns that have an entry for each box, and return the feature of an entry of each."""
        lists = {
            name: feature.feature
            for name, feature in self._features.items()
            if name not in self.used | KNOWN_FIELDS and _scalar_type(getattr(feature, "feature", None)) is not None
        }
        if not self._splits:  # an iterable cannot be searched, so text beside columns of boxes is taken for theirs
            texts = [name for name, feature in lists.items() if feature.dtype.endswith("string")]
            return {name: lists[name] for name in texts if self.column == TOP_LEVEL and not may_describe_image(name)}
        lists = {name: one for name, one in lists.items() if all(name in split.features for split in self._splits)}
        if not lists:
            return {}
        is_list = hasattr(feature_at(self._features, str(self.column)), "feature")
        counts = _list_lengths(self._splits, str(self.column) if is_list else boxes)
        # Where all images have as many objects, the lengths tell nothing.
        is_telling = len(np.unique(counts)) > 1
        return {
            name: one
            for name, one in lists.items()
            if (is_telling or (one.dtype.endswith("string") and not may_describe_image(name)))
            and np.array_equal(_list_lengths(self._splits, name), counts)
        }

    def value(self, values: Mapping[str, Any]) -> Any:
        objects = values if self.column == TOP_LEVEL else super().value(values)
        if not self._beside or self.column == TOP_LEVEL or not objects:
            return objects
        beside = {name: values[name] for name in self._beside}
        if isinstance(objects, Mapping):
            return {**objects, **beside}
        return [one | {name: beside[name][number] for name in beside} for number, one in enumerate(objects)]

    def columns(self, value: Any, size: Size, where: str) -> Row:
        return {"objects": self._objects(value, size, f"The {where}")}


def foreign_target(
    target: TargetColumn, features: Features, options: ColumnOptions, splits: Sequence[Dataset], grows: bool
) -> ForeignTarget:
    """Make the converter for a target's role."""
    kinds: dict[str, type[ForeignTarget]] = {
        "label": LabelTarget,
        "labels": _Tags,
        "values": _Values,
        "captions": _Captions,
        "mask": _Masks,
        "objects": _ObjectsColumn,
    }
    if options.reduce_zero_label and target.role != "mask":
        raise ValueError(
            f"reduce_zero_label is for masks, and the dataset's target is its {target.role}. Leave it out."
        )
    if (options.columns or {}).get("keypoints") and target.role != "objects":
        raise DataError("Keypoints belong to objects, and the dataset has none. Add a box and a class for each.")
    return kinds[target.role](target.column, features, options, splits, grows)


def read_column(dataset: Dataset, path: str) -> pa.Array:
    """Read the column or field at a dotted path, and flatten the lists on the way to it."""
    name = max(columns_on_path(dataset.column_names, path), key=len)
    values = dataset.with_format("arrow").select_columns(name)[:][name].combine_chunks()
    for field in filter(None, path.removeprefix(name).split(".")):
        while not pa.types.is_struct(values.type):
            values = values.flatten()
        values = values.flatten()[values.type.get_field_index(field)]
    return values


def _as_list(value: Any) -> list[Any]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def _list_lengths(splits: Sequence[Dataset], path: str) -> np.ndarray:
    lengths = [pc.list_value_length(read_column(split, path)).fill_null(0).to_numpy() for split in splits if len(split)]
    return np.concatenate([np.zeros(0, np.int64), *lengths])


def _distinct_values(splits: Sequence[Dataset], path: str) -> list[set[Any]]:
    found = []
    for split in splits:
        values = read_column(split, path)
        while pa.types.is_nested(values.type):
            values = values.flatten()
        found.append(set(values.unique().to_pylist()))
    return found


def _has_our_columns(features: Features) -> bool:
    """Return whether the schema is ours, which tells the box format after `to_iterable_dataset` drops the metainfo."""
    ours = image_features()
    objects = features.get("objects")
    fields = {name: field for name, field in object_features(["any"]).items() if name not in ("id", "category")}
    return (
        all(features.get(name) == ours[name] for name in ("key", "height", "width"))
        and isinstance(objects, dict)
        and all(objects.get(name) == field for name, field in fields.items())
    )
