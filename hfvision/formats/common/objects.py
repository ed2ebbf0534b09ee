"""The `objects` column of a row, and the fields of one object."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from datasets import Value

from hfvision.codecs import rle
from hfvision.formats.common import limits
from hfvision.formats.common.extra_fields import Cell
from hfvision.formats.common.report import Reporter
from hfvision.shards.schema import Row, object_features

ObjectFields = dict[str, Any]
Coordinate = Annotated[float, msgspec.Meta(ge=-limits.COORDINATE, le=limits.COORDINATE)]
_BODY_PART = "sho|elb|wri|hip|kne|ank|eye|ear|hand|foot|arm|leg|wing|heel|toe|paw|thigh|thumb"
_LEFT = re.compile(rf"(?i:left)|(?<![A-Za-z])(?:l(?![A-Za-z])|L(?![a-z])|(?i:l(?={_BODY_PART})))")
_FIELDS = tuple(object_features(["any"]))
_CROWD_FLAGS = ("iscrowd", "is_crowd", "ignore")


def box_object(xyxy: Sequence[float], category: int, **fields: Any) -> ObjectFields:
    """Return the fields of an object with an upright box. Its area is that of the box unless given."""
    left, top, right, bottom = map(float, xyxy)
    area = max(right - left, 0.0) * max(bottom - top, 0.0)
    return {"bbox": [left, top, right - left, bottom - top], "category": category, "area": area, "iscrowd": 0} | fields


def box_ring(xywh: Sequence[float]) -> list[float]:
    """Return the corners of an upright box as flat x, y numbers, clockwise from the top left."""
    left, top, width, height = xywh
    return [left, top, left + width, top, left + width, top + height, left, top + height]


def is_crowd(fields: Mapping[str, Any]) -> bool:
    """Tell whether an object's further fields mark it as a crowd or as a region to ignore."""
    flags = (value for name, value in fields.items() if name.lower() in _CROWD_FLAGS)
    return any((Cell(flag).typed() if isinstance(flag, str) else flag) == 1 for flag in flags)


def ring_object(ring: Sequence[float], category: int, **fields: Any) -> ObjectFields:
    """Return the fields of an object with the box and the area of a ring of flat x, y numbers."""
    xs, ys = list(ring[::2]), list(ring[1::2])
    twice = sum(x * (after - before) for x, before, after in zip(xs, ys[-1:] + ys, ys[1:] + ys[:1], strict=False))
    return box_object((min(xs), min(ys), max(xs), max(ys)), category, area=abs(twice) / 2, **fields)


def visibilities(given: Sequence[float], place: object, report: Reporter) -> list[float]:
    """Clip keypoints' visibilities to 0..2. Ultralytics and MMPose take any value above 0 as labelled."""
    if min(given, default=0) < 0 or max(given, default=0) > 2:
        message = f"{place} has a keypoint whose visibility is not from 0 to 2."
        report.warning("bad_annotation", place, f"{message} Those above become 2, and those below 0.", "visibility")
    return [min(max(value, 0.0), 2.0) for value in given]


def sides_by_name(names: Sequence[str]) -> dict[str, Any]:
    """Infer the metainfo's `flip_pairs` from names such as left_eye and right_eye, L_ear and R_ear, or wristLeft.

    They are `unknown` if the keypoints are only numbered.
    """
    if len(names) > 1 and len({re.sub(r"\d+", "", name) for name in names}) == 1:
        return {"unknown": ("flip_pairs",)}
    slots = {name.lower(): slot for slot, name in enumerate(names)}
    mirrored = (_LEFT.sub(lambda side: "r" if len(side[0]) == 1 else "right", name).lower() for name in names)
    pairs = ((slot, slots.get(other, slot)) for slot, other in enumerate(mirrored))
    return {"flip_pairs": tuple(pair for pair in pairs if pair[0] != pair[1])}


def check_outline(rings: Sequence[Sequence[float]]) -> None:
    """Raise ValueError if an object's rings of flat x, y numbers would cost too much to fill."""
    reach = max((max(max(ring), -min(ring)) for ring in rings if ring), default=0)
    if reach > limits.COORDINATE:
        raise ValueError(f"its polygon has a coordinate beyond the limit of ±{limits.COORDINATE:,}")
    if reach * sum(map(len, rings)) > limits.OUTLINE:  # else it cannot be that long
        points = (np.reshape([*ring, *ring[:2]], (-1, 2)) for ring in rings if ring)
        if (length := sum(np.abs(np.diff(xy, axis=0)).max(axis=1).sum() for xy in points)) > limits.OUTLINE:
            raise ValueError(f"its outline is {length:,.0f} pixels long, and the limit is {limits.OUTLINE:,}")


def object_column(objects: Iterable[ObjectFields], fields: Iterable[str] = ()) -> Row:
    """Return the `objects` column, with the usual fields and `fields`. Objects without an id count from 1."""
    numbered = [{"id": number} | values for number, values in enumerate(objects, 1)]
    return {"objects": {field: [values[field] for values in numbered] for field in (*_FIELDS, *fields)}}


def detection_features(classes: Sequence[str], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the features of `image_id` and of `objects`, which have the usual fields and `fields`."""
    return {"image_id": Value("int64"), "objects": object_features(classes, fields=fields)}


def instance_objects(ids: np.ndarray, describe: Callable[[int], ObjectFields | None]) -> Iterator[ObjectFields]:
    """Yield an object with box, area and mask for each value of the (H, W) `ids` that `describe` gives fields for."""
    height = ids.shape[0]
    flat = ids.T.ravel()
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
    ends = np.append(starts[1:], flat.size)
    values = flat[starts]
    for value in np.unique(values).tolist():
        if (fields := describe(value)) is not None:
            edges = np.column_stack((starts[values == value], ends[values == value])).ravel()
            runs = np.diff(edges, prepend=0) if edges[-1] == flat.size else np.diff(edges, prepend=0, append=flat.size)
            counts = rle.compress(runs.tolist(), (height, ids.shape[1]))
            box = rle.extent(runs, height).xyxy
            yield box_object(box, id=value, area=float(runs[1::2].sum()), polygons=[], rle=counts, **fields)
