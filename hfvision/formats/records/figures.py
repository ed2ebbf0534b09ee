"""The shapes that people draw in a labelling tool, and the objects that those make."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
import PIL.Image
import PIL.ImageDraw

from hfvision.errors import DataError
from hfvision.formats.records.findings import remark
from hfvision.formats.records.objects import Object, check_outline, outlined, upright
from hfvision.items.masks import Patch, Polygons, Shape, run_length_string
from hfvision.render.matrices import enclosing_window
from hfvision.window import Size, Window

Kind = Literal["box", "turned_box", "polygon", "line", "dots", "mask", "pose"]
Points = Sequence[tuple[float, float]]
Keypoints = Mapping[str, tuple[float, float, int]]
"""x, y and the visibility, by name."""

_ELLIPSE_POINTS = 64


class Figure(NamedTuple):
    """One shape. The figures of an image that share a label and a group are one object.

    Attributes:
        outline: In pixels, or a function of the image's size that gives that. It is the four corners of a box, the
            points of a polygon, a line or dots, the Patch of a mask, or the Keypoints of a pose.
        width: Of a line, or of each dot, in pixels.
    """

    kind: Kind
    label: str
    outline: Any
    place: object
    group: object = None
    attributes: Mapping[str, Any] = {}
    keypoint_names: Sequence[str] = ()
    width: int = 1

    def at(self, size: Size) -> Any:
        return self.outline(size) if callable(self.outline) else self.outline


def corners(left: float, top: float, right: float, bottom: float) -> Points:
    return (left, top), (right, top), (right, bottom), (left, bottom)


def turned(points: Points, degrees: float, x: float, y: float) -> Points:
    """Clockwise on the screen, about (x, y)."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return [(x + (px - x) * cos - (py - y) * sin, y + (px - x) * sin + (py - y) * cos) for px, py in points]


def ellipse(x: float, y: float, across: float, down: float, degrees: float = 0) -> Points:
    """A polygon on the ellipse with that centre and those radii."""
    angles = (2 * math.pi * number / _ELLIPSE_POINTS for number in range(_ELLIPSE_POINTS))
    return turned([(x + across * math.cos(angle), y + down * math.sin(angle)) for angle in angles], degrees, x, y)


def placed_mask(pixels: np.ndarray, left: int, top: int, size: Size) -> Patch:
    """The part of an (h, w) mask that lies on the image."""
    return Patch(Window(top, left, *pixels.shape), (pixels != 0).view(np.uint8)).cut(size, Window.whole(size)).trimmed()


def figures_object(
    figures: Sequence[Figure], size: Size, category: int, fields: Mapping[str, Any], slots: Mapping[str, int]
) -> Object:
    """With those of `polygons`, `rle`, `corners` and `keypoints` that are among `fields`."""
    shapes = [(figure, figure.at(size)) for figure in figures if figure.kind != "pose"]
    keypoints = _joined_keypoints([figure for figure in figures if figure.kind == "pose"], size)
    masks = [_shape(figure, outline, size) for figure, outline in shapes]
    points = [
        point for (figure, outline), mask in zip(shapes, masks, strict=True) for point in _extent(figure, outline, mask)
    ]
    xs, ys = zip(*(points or [(x, y) for x, y, shows in keypoints.values() if shows] or [(0, 0)]), strict=True)
    found = upright((min(xs), min(ys), max(xs), max(ys)), category)
    if len(shapes) == 1 and shapes[0][0].kind == "box":  # an inverted one must not pass as its mirror image
        (left, top), _, (right, bottom), _ = shapes[0][1]
        found = upright((left, top, right, bottom), category)
    if "rle" in fields:
        found |= _mask_fields(masks, size)
    elif len(shapes) == 1 and shapes[0][0].kind == "turned_box":
        found["area"] = outlined(np.ravel(points).tolist(), category)["area"]
    if "corners" in fields:
        is_box = len(shapes) == 1 and shapes[0][0].kind in ("box", "turned_box")
        around = points if is_box else cv2.boxPoints(cv2.minAreaRect(np.column_stack((xs, ys)).astype(np.float32)))
        found["corners"] = np.ravel(around).astype(float).tolist()
    if "keypoints" in fields:
        found["keypoints"] = [0.0] * (3 * len(slots))
        for name, (x, y, shows) in keypoints.items():
            found["keypoints"][3 * slots[name] : 3 * slots[name] + 3] = (
                (x, y, float(shows)) if shows else (0.0, 0.0, 0.0)
            )
    return found


def _joined_keypoints(poses: Sequence[Figure], size: Size) -> Keypoints:
    joined: dict[str, tuple[float, float, int]] = {}
    for pose in poses:
        if repeated := joined.keys() & (own := pose.at(size)).keys():
            raise DataError(
                f"{pose.place} repeats the keypoint {min(repeated)!r} of its group. Rename it, or ungroup it."
            )
        joined |= own
    return joined


def _shape(figure: Figure, outline: Any, size: Size) -> Shape:
    if figure.kind == "mask":
        return outline
    flat = [float(number) for point in outline for number in point]
    try:
        check_outline([flat])
    except ValueError as error:
        raise DataError(f"{figure.place}: {error}. Correct it, or take it out.").about("bad_polygon") from None
    if not flat:
        raise DataError(f"{figure.place} has no points. Draw it again, or take it out.")
    if figure.kind == "polygon" and len(outline) < 3:
        remark("bad_polygon", figure.place, f"{figure.place} has fewer than three points, so its mask is empty.")
    return _stroked(figure, outline, size) if figure.kind in ("line", "dots") else Polygons.from_coco([flat])


def _stroked(figure: Figure, points: Points, size: Size) -> Patch:
    """By Pillow, as LabelMe draws them."""
    xs, ys = zip(*points, strict=True)
    window = enclosing_window((min(xs), min(ys), max(xs), max(ys)), figure.width + 1).overlap(Window.whole(size))
    if window.is_empty:
        return Patch.empty()
    canvas, shifted = PIL.Image.new("L", window.size[::-1]), [(x - window.left, y - window.top) for x, y in points]
    pen, radius = PIL.ImageDraw.Draw(canvas), figure.width // 2
    if figure.kind == "line" and len(points) > 1:
        pen.line(shifted, 1, figure.width)
    elif radius:
        for x, y in shifted:
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), 1, 1)
    else:
        pen.point(shifted, 1)
    return Patch(window, np.array(canvas)).trimmed()


def _extent(figure: Figure, outline: Any, mask: Shape) -> Points:
    """Points that the object's box must hold."""
    if not isinstance(mask, Patch):
        return outline
    return () if mask.window.is_empty else corners(*mask.window.xyxy)


def _mask_fields(masks: Sequence[Shape], size: Size) -> Object:
    union = Patch.union(masks, size)
    area = {"area": float(np.count_nonzero(union.pixels))} if masks else {}
    if all(isinstance(mask, Polygons) for mask in masks):
        rings = [ring.ravel().tolist() for mask in masks if isinstance(mask, Polygons) for ring in mask.rings]
        return area | {"polygons": rings, "rle": ""}
    return area | {"polygons": [], "rle": run_length_string(union, size)}
