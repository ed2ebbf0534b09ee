"""Finds the objects of a row that are plainly not what was meant."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hfvision.errors import FaultKind
from hfvision.formats.common.report import ReportedError, Reporter
from hfvision.shards.schema import Row
from hfvision.window import Size

PlaceOf = Callable[[int], object]
"""Tells where the object with a number from 0 stands."""

# Exports round their coordinates, so a box at the edge may reach a little beyond it.
_SLACK = 0.05
_SMALLEST_SIDE = 8  # of an image in which nobody would mark only the first pixel
_SHAPE_FIELDS = ("polygons", "rle", "keypoints", "corners")
_NEARLY_EQUAL = 0.9  # the IoU of two boxes
_MOST_NEIGHBOURS = 200


def inspect_objects(row: Row, place_of: PlaceOf, report: Reporter) -> None:
    """Report each flaw of a row's objects."""
    if "objects" not in row or not len(row["objects"]["bbox"]):
        return
    objects = row["objects"]
    size = (row["height"], row["width"])
    for number, box in enumerate(objects["bbox"]):
        has_points = "keypoints" in objects and any(objects["keypoints"][number][2::3])
        _inspect_box(box, size, has_points, place_of, number, report)
        if "polygons" in objects:
            _inspect_rings(objects["polygons"][number], box, place_of, number, report)
        elif "corners" in objects and min(box[2:]) > 0:
            _inspect_rings([objects["corners"][number]], box, place_of, number, report)
    _inspect_repeats(objects, place_of, report)


def _inspect_box(
    box: Sequence[float], size: Size, has_points: bool, place_of: PlaceOf, number: int, report: Reporter
) -> None:
    left, top, width, height = box
    right, bottom = left + width, top + height
    inside = min(left, top, size[1] - right, size[0] - bottom) >= -_SLACK
    if (inside and min(width, height) > 0) or (has_points and min(width, height) == 0):
        return
    place = place_of(number)
    subject = f"{place}: the box from ({left:g}, {top:g}) to ({right:g}, {bottom:g})"
    canvas = f"the image of {size[1]}x{size[0]}"
    if min(width, height) < 0:
        message = f"{subject} is inverted, which loses its object. Swap its corners."
        report.warning("box_inverted", place, message, "", "error")
    elif min(width, height) == 0:
        message = f"{subject} is empty, so items leave it out. Correct it, or take it out."
        report.warning("box_empty", place, message, "")
    elif min(right, bottom, size[1] - left, size[0] - top) <= 0:
        message = f"{subject} lies outside {canvas}, so items leave it out. Correct it."
        report.warning("box_outside", place, message, "wholly", "error")
    else:
        report.warning("box_outside", place, f"{subject} reaches outside {canvas}, so items have it clipped.", "")


def _inspect_rings(
    rings: Sequence[Sequence[float]], box: Sequence[float], place_of: PlaceOf, number: int, report: Reporter
) -> None:
    left, top, width, height = box
    for ring in filter(len, rings):
        xs, ys = ring[::2], ring[1::2]
        if len(xs) < 3:
            problem = "has fewer than three points, so masks ignore it"
        elif _are_in_line(xs, ys):
            problem = "encloses nothing"
        elif _all_beyond(xs, left, left + width) or _all_beyond(ys, top, top + height):
            problem = "lies apart from the object's box"
        else:
            continue
        report.warning("bad_polygon", place_of(number), f"{place_of(number)}: a ring {problem}. Correct it.", problem)


def _all_beyond(values: Sequence[float], low: float, high: float) -> bool:
    return not low <= values[0] <= high and (min(values) > high or max(values) < low)


def _are_in_line(xs: Sequence[float], ys: Sequence[float]) -> bool:
    steps = ((x - xs[0], y - ys[0]) for x, y in zip(xs, ys, strict=True))
    along_x, along_y = next((step for step in steps if any(step)), (0, 0))
    return all(abs(along_x * y - along_y * x) < 1e-9 for x, y in steps)


def _inspect_repeats(objects: dict[str, Any], place_of: PlaceOf, report: Reporter) -> None:
    shapes = [objects[name] for name in _SHAPE_FIELDS if name in objects]
    seen: set[tuple[object, ...]] = set()
    firsts: dict[tuple[object, ...], int] = {}
    for number, (label, box) in enumerate(zip(objects["category"], objects["bbox"], strict=True)):
        if (first := firsts.setdefault((label, *box), number)) == number:
            continue
        # Shapes are costly to compare, so only those of objects with one class and one box are.
        seen.add((first, repr([values[first] for values in shapes])))
        if (identity := (first, repr([values[number] for values in shapes]))) in seen:
            message = f"{place_of(number)} repeats an earlier object of its image, so that counts twice. Take it out."
            report.warning("repeated_object", place_of(number), message, "")
        seen.add(identity)


def find_coinciding_boxes(row: Row, place_of: PlaceOf, report: Reporter) -> None:
    """Report boxes that nearly coincide. `inspect_objects` has the equal ones of one class."""
    objects = row.get("objects")
    if not objects or "corners" in objects:  # turned objects that lie side by side share their upright box
        return
    xywh = np.reshape(objects["bbox"], (-1, 4))
    order = np.array([n for n in np.argsort(xywh[:, 0]) if xywh[n, 2:].min() > 0 and not objects["iscrowd"][n]], int)
    starts = xywh[order, :2]
    ends = starts + xywh[order, 2:]
    areas = xywh[order, 2:].prod(axis=1)
    # Such boxes begin at nearly the same x, so each is compared with its next neighbours in that order.
    for step in range(1, min(len(order), _MOST_NEIGHBOURS)):
        shared = (np.minimum(ends[step:], ends[:-step]) - np.maximum(starts[step:], starts[:-step])).clip(0).prod(1)
        for at in np.flatnonzero(shared >= _NEARLY_EQUAL * (areas[step:] + areas[:-step] - shared)):
            first, second = sorted(order[[at, at + step]].tolist())
            is_one_class = objects["category"][first] == objects["category"][second]
            if not is_one_class or (xywh[first] != xywh[second]).any():
                doubt = "so one object may count twice" if is_one_class else "but another class"
                message = f"{place_of(second)} has nearly the box of {place_of(first)}, {doubt}. Check them."
                report.warning("repeated_object", place_of(second), message)


def _refuse_image(report: Reporter, kind: FaultKind, place: object, message: str) -> None:
    report.error(kind, place, message)
    raise ReportedError


def check_inverted(row: Row, place_of: PlaceOf, report: Reporter) -> None:
    """Raise DataError for an inverted box, whose object would be lost. A check has it from `inspect_objects`."""
    for number, (left, top, width, height) in enumerate(row["objects"]["bbox"] if "objects" in row else ()):
        if min(width, height) < -_SLACK and not report.is_checking:
            box = f"the box from ({left:g}, {top:g}) to ({left + width:g}, {top + height:g})"
            message = f"{place_of(number)}: {box} is inverted. Swap its corners, or take it out."
            _refuse_image(report, "box_inverted", place_of(number), message)


def check_scale(row: Row, place_of: PlaceOf, report: Reporter) -> None:
    """Raise DataError for boxes or keypoints that run from 0 to 1 where the format has pixels."""
    if "objects" not in row or min(row["height"], row["width"]) < _SMALLEST_SIDE:
        return
    objects = row["objects"]
    boxes = objects["bbox"]
    if all(max(box) <= 1 for box in boxes) and any(0 < side < 1 for box in boxes for side in box[2:]):
        subject = "all boxes of its image"
    elif "keypoints" in objects and _has_only_tiny_keypoints(objects["keypoints"]):
        subject = "all keypoints of its image"
    else:
        return
    message = (
        f"{place_of(0)}: {subject} lie at the first pixel, as if they had been divided by the image's size once too "
        "often. Multiply them by its width and height."
    )
    _refuse_image(report, "wrong_scale", place_of(0), message)


def _has_only_tiny_keypoints(keypoints: Sequence[Sequence[float]]) -> bool:
    labelled = [max(flat[at : at + 2]) for flat in keypoints for at in range(0, len(flat), 3) if flat[at + 2]]
    return bool(labelled) and 0 < max(labelled) < 1
