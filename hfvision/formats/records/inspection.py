"""Finds the objects of a row that items leave out or change, and those that are plainly not what was meant."""

from collections.abc import Callable, Sequence
from typing import Any

from hfvision.formats.records.findings import remark
from hfvision.shards.schema import Row
from hfvision.window import Size

# Exports round their coordinates, so a box at the edge may reach a little beyond it.
_SLACK = 0.05
_SMALLEST_SIDE = 8  # of an image in which nobody would mark only the first pixel
_SHAPE_FIELDS = ("polygons", "rle", "keypoints", "corners")

PlaceOf = Callable[[int], object]


def inspect_objects(row: Row, place_of: PlaceOf) -> None:
    """Makes a remark on each flaw. `place_of` tells where the object with a number from 0 stands in its file."""
    if "objects" not in row or not len(row["objects"]["bbox"]):
        return
    objects, size = row["objects"], (row["height"], row["width"])
    for number, box in enumerate(objects["bbox"]):
        has_points = "keypoints" in objects and any(objects["keypoints"][number][2::3])
        _inspect_box(box, size, has_points, place_of, number)
        if "polygons" in objects:
            _inspect_rings(objects["polygons"][number], box, place_of, number)
        elif "corners" in objects and min(box[2:]) > 0:
            _inspect_rings([objects["corners"][number]], box, place_of, number)
    _inspect_repeats(objects, place_of)


def _inspect_box(box: Sequence[float], size: Size, has_points: bool, place_of: PlaceOf, number: int) -> None:
    left, top, width, height = box
    right, bottom = left + width, top + height
    inside = min(left, top, size[1] - right, size[0] - bottom) >= -_SLACK
    if (inside and min(width, height) > 0) or (has_points and min(width, height) == 0):
        return
    place = place_of(number)
    subject = f"{place}: the box from ({left:g}, {top:g}) to ({right:g}, {bottom:g})"
    canvas = f"the image of {size[1]}x{size[0]}"
    if min(width, height) < 0:
        message = f"{subject} is inverted, so items leave it out. Swap its corners."
        remark("box_inverted", place, message, severity="error")
    elif min(width, height) == 0:
        remark("box_empty", place, f"{subject} is empty, so items leave it out. Correct it, or take it out.")
    elif min(right, bottom, size[1] - left, size[0] - top) <= 0:
        message = f"{subject} lies outside {canvas}, so items leave it out. Correct it."
        remark("box_outside", place, message, "wholly", severity="error")
    else:
        remark("box_outside", place, f"{subject} reaches outside {canvas}, so items have it clipped.")


def _inspect_rings(rings: Sequence[Sequence[float]], box: Sequence[float], place_of: PlaceOf, number: int) -> None:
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
        remark("bad_polygon", place_of(number), f"{place_of(number)}: a ring {problem}. Correct it.", problem)


def _all_beyond(values: Sequence[float], low: float, high: float) -> bool:
    return not low <= values[0] <= high and (min(values) > high or max(values) < low)


def _are_in_line(xs: Sequence[float], ys: Sequence[float]) -> bool:
    steps = ((x - xs[0], y - ys[0]) for x, y in zip(xs, ys, strict=True))
    along_x, along_y = next((step for step in steps if any(step)), (0, 0))
    return all(abs(along_x * y - along_y * x) < 1e-9 for x, y in steps)


def _inspect_repeats(objects: dict[str, Any], place_of: PlaceOf) -> None:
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
            remark("repeated_object", place_of(number), message)
        seen.add(identity)


def inspect_scale(row: Row, place_of: PlaceOf) -> None:
    """For a format that has pixels, and no option for coordinates from 0 to 1."""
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
    remark("wrong_scale", place_of(0), message, subject)


def _has_only_tiny_keypoints(keypoints: Sequence[Sequence[float]]) -> bool:
    labelled = [max(flat[at : at + 2]) for flat in keypoints for at in range(0, len(flat), 3) if flat[at + 2]]
    return bool(labelled) and 0 < max(labelled) < 1
