"""The results of one annotation as figures, tags and attributes. Coordinates are percentages of the image's sides."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple

import msgspec

from hfvision.errors import DataError
from hfvision.formats.files.documents import converted
from hfvision.formats.label_studio.brush import brush_mask
from hfvision.formats.records import figures
from hfvision.formats.records.class_names import plain_name
from hfvision.formats.records.figures import Figure, Keypoints, Kind, Points
from hfvision.formats.records.findings import Place, read_all_valid, remark
from hfvision.formats.records.objects import Coordinate
from hfvision.window import Size

GEOMETRY = frozenset(("x", "points", "rle", "vertices", "imageDataURL", "sequence"))
_NO_ANSWERS = GEOMETRY | {"y", "width", "height", "radiusX", "radiusY", "rotation", "closed", "format"}


class Result(msgspec.Struct, rename={"parent": "parentID"}):
    value: dict[str, Any] = {}
    type: str = ""
    id: str | int | None = None
    from_name: str = ""
    to_name: str = ""
    parent: str | int | None = None
    original_height: float | None = None
    original_width: float | None = None


class _Geometry(msgspec.Struct, rename="camel"):
    x: Coordinate | None = None
    y: Coordinate = 0
    width: Coordinate | None = None
    height: Coordinate | None = None
    radius_x: Coordinate | None = None
    radius_y: Coordinate = 0
    rotation: Coordinate | None = 0
    points: list[tuple[Coordinate, Coordinate]] | None = None
    rle: list[Annotated[int, msgspec.Meta(ge=0, le=255)]] | None = None


class Marked(NamedTuple):
    figures: list[Figure]
    tags: list[str]
    attributes: dict[str, Any]
    size: Size | None


def read_results(results: Sequence[Result], place: Place) -> Marked:
    """The results that share an id are one region: its shape, its labels and the answers about it."""
    regions: dict[object, list[Result]] = defaultdict(list)
    tags, attributes = list[str](), dict[str, Any]()
    for number, result in enumerate(results):
        if result.type == "relation":
            remark("left_out", place, f"{place} has a relation between regions, which is left out.", "relation")
        elif GEOMETRY.isdisjoint(result.value):
            attributes |= _answers(result)
            tags += map(plain_name, converted(result.value.get("choices", []), list[str], place))
        else:
            regions[number if result.id is None else str(result.id)].append(result)
    placed = [(Place(place.file, f"{place.record}, region {name}"), name, own) for name, own in regions.items()]
    shapes = dict(zip(regions, read_all_valid(placed, lambda own: _figure(*own), lambda own: own[0]), strict=True))
    for name, (first, *_) in regions.items():
        owner = shapes.get(str(first.parent))
        if (figure := shapes[name]).kind == "dots" and owner and owner.kind not in ("dots", "pose"):
            outline = partial(_keypoints, figure.label, figure.outline)
            shapes[name] = Figure(
                "pose", owner.label, outline, figure.place, owner.group, keypoint_names=[figure.label]
            )
    sizes = ((own.original_height, own.original_width) for own in results)
    size = next(((round(height), round(width)) for height, width in sizes if height and width), None)
    return Marked(list(shapes.values()), tags, attributes, size)


def _answers(result: Result) -> dict[str, Any]:
    """By the name of the control that asked. A list of one answer is that answer."""
    given = [value for name, value in result.value.items() if name not in _NO_ANSWERS and not name.endswith("labels")]
    answers = [own for value in given for own in (value if isinstance(value, list) else [value])]
    return {result.from_name: answers[0] if len(answers) == 1 else answers} if answers else {}


def _figure(place: Place, name: object, results: list[Result]) -> Figure:
    lists = (own for result in results for key, own in result.value.items() if key.endswith("labels"))
    labels = list(dict.fromkeys(plain_name(label) for own in lists for label in converted(own, list[str], place)))
    if len(labels) != 1:
        labels, count = labels or [results[0].from_name or "object"], len(labels)
        remark(
            "bad_annotation",
            place,
            f"{place} has {count} labels, so its class is {labels[0]!r}.",
            f"{count > 0} labels",
        )
    attributes = {key: value for result in results for key, value in _answers(result).items()}
    return Figure(*_outline(converted(results[0].value, _Geometry, place), place, labels[0]), place, name, attributes)


def _outline(shape: _Geometry, place: Place, label: str) -> tuple[Kind, str, Any]:
    if shape.rle is not None:
        return "mask", label, partial(brush_mask, bytes(shape.rle), place)
    if shape.points is not None:
        return "polygon", label, partial(_in_pixels, shape.points)
    if shape.x is None:
        raise DataError(f"{place} is no rectangle, ellipse, polygon, keypoint or brush. Take it out.")
    if shape.radius_x is not None:
        return "polygon", label, partial(_ellipse, shape)
    if shape.height is None or shape.width is None:
        return "dots", label, partial(_in_pixels, [(shape.x, shape.y)])
    return "turned_box" if (shape.rotation or 0) % 360 else "box", label, partial(_rectangle, shape)


def _in_pixels(points: Any, size: Size) -> Points:
    return [(x * size[1] / 100, y * size[0] / 100) for x, y in points]


def _keypoints(name: str, dots: Any, size: Size) -> Keypoints:
    return {name: (*dots(size)[0], 2)}


def _rectangle(shape: _Geometry, size: Size) -> Points:
    """It turns about its first corner, in pixels."""
    (x, y), (width, height) = _in_pixels([(shape.x, shape.y), (shape.width, shape.height)], size)
    corners = figures.corners(x, y, x + width, y + height)
    return figures.turned(corners, shape.rotation, x, y) if shape.rotation else corners


def _ellipse(shape: _Geometry, size: Size) -> Points:
    (x, y), (across, down) = _in_pixels([(shape.x, shape.y), (shape.radius_x, shape.radius_y)], size)
    return figures.ellipse(x, y, across, down, shape.rotation or 0)
