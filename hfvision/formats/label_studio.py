"""Label Studio's JSON and JSON-MIN exports, whose coordinates are percentages of the image's sides."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any
from urllib.parse import parse_qs, unquote

import msgspec
import numpy as np

from hfvision.codecs.encoded import checksum
from hfvision.data.masks import Patch
from hfvision.errors import DataError, choices
from hfvision.formats.common.annotations import (
    ONE_CLASS,
    Annotation,
    Points,
    Shape,
    ShapeKind,
    corners,
    ellipse,
    turn_points,
)
from hfvision.formats.common.class_names import plain_name
from hfvision.formats.common.driver import AFTER_QUESTION, Document, DocumentFormat
from hfvision.formats.common.file import File
from hfvision.formats.common.images import is_image_name
from hfvision.formats.common.objects import Coordinate
from hfvision.formats.common.parsers import convert_json, read_json
from hfvision.formats.common.report import Location, Reporter
from hfvision.window import Size

_CHANNELS = 4
_ALPHA = 3

_GEOMETRY_KEYS = frozenset(("x", "points", "rle", "vertices", "imageDataURL", "sequence"))
_NO_ANSWERS = _GEOMETRY_KEYS | {"y", "width", "height", "radiusX", "radiusY", "rotation", "closed", "format"}

_MARK = r'"(completed_by|was_cancelled|from_name|annotator|original_width|lead_time)"\s*:'
_BOOKKEEPING = frozenset(("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"))
_CHOICES = ("choice", "choices", "label", "labels")  # what the templates for classification call their control


class _Bits:
    """A reader of numbers from a stream of bits, the highest bit of each byte first."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def take(self, count: int) -> int:
        start = self._position
        self._position += count
        stop = -(-self._position // 8)
        if stop > len(self._data):
            raise EOFError
        return int.from_bytes(self._data[start // 8 : stop]) >> (-self._position % 8) & ((1 << count) - 1)


def _decode_brush(data: bytes, place: object, size: Size) -> Patch:
    """Decode a brush's RGBA runs into the mask of the pixels that are not wholly transparent."""
    try:
        return Patch.from_dense(_decode_alpha(_Bits(data), place, size))
    except EOFError:
        raise DataError(f"{place}: its rle is cut off. Export it again.").about("bad_mask") from None


def _decode_alpha(bits: _Bits, place: object, size: Size) -> np.ndarray:
    """Decode the alpha channel as (H, W) bool. A run is a flag, its length's width, its length, and its value(s)."""
    count = bits.take(32)
    value_bits = bits.take(5) + 1
    if count != _CHANNELS * size[0] * size[1]:
        message = f"{place}: its rle has {count // _CHANNELS} pixels, but the image is {size[1]}x{size[0]}."
        raise DataError(f"{message} Use the image that was annotated.").about("size_mismatch")
    length_bits = [bits.take(4) + 1 for _ in range(4)]
    shown = np.zeros(count, bool)
    done = 0
    while done < count:
        repeats = bits.take(1)
        stop = min(done + bits.take(length_bits[bits.take(2)]) + 1, count)
        if not repeats:
            shown[done:stop] = [bits.take(value_bits) for _ in range(stop - done)]
        elif bits.take(value_bits):
            shown[done:stop] = True
        done = stop
    return shown[_ALPHA::_CHANNELS].reshape(size)


class _LabelResult(msgspec.Struct, rename={"parent": "parentID"}):
    value: dict[str, Any] = {}
    type: str = ""
    id: str | int | None = None
    from_name: str = ""
    to_name: str = ""
    parent: str | int | None = None
    from_id: str | int | None = None
    to_id: str | int | None = None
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


def _read_results(results: Sequence[_LabelResult], image: File, place: Location, report: Reporter) -> Annotation:
    """Read one annotation. Results that share an id are one region: its shape, its labels and the answers on it."""
    regions: dict[object, list[_LabelResult]] = defaultdict(list)
    tags = list[str]()
    attributes = dict[str, Any]()
    for number, result in enumerate(results):
        if _GEOMETRY_KEYS.isdisjoint(result.value):
            attributes |= _read_answers(result)
            tags += (result.from_name + AFTER_QUESTION + answer for answer in _read_choices(result, place))
        else:
            regions[number if result.id is None else str(result.id)].append(result)
    places = {name: Location(place.file, f"{place.record}, region {name}") for name in regions}
    read = report.read_all(regions, lambda name: _read_shape(places[name], name, regions[name], report), places.get)
    shapes = dict(zip(regions, read, strict=True))
    for result in results:
        linked = (result.from_id, result.to_id) if result.type == "relation" else (result.id, result.parent)
        ends = sorted(shapes.keys() & set(map(str, linked)), key=lambda name: shapes[name].kind != "point")
        if [shapes[name].kind == "point" for name in ends] == [True, False]:  # a keypoint of a larger shape
            shapes[ends[0]] = shapes[ends[0]]._replace(group=ends[1])
        elif result.type == "relation":
            report.warning("left_out", place, f"{place} has a relation between regions, which is left out.", "relation")
    sizes = ((result.original_height, result.original_width) for result in results)
    size = next(((round(height), round(width)) for height, width in sizes if height and width), None)
    return Annotation(image, place, list(shapes.values()), tags, attributes, None, size, is_exact=False)


def _read_choices(result: _LabelResult, place: Location) -> list[str]:
    """Return what a result has chosen. A choice in a taxonomy is its whole path."""
    chosen = convert_json(result.value.get("choices", []), list[str], place)
    chosen += map("/".join, convert_json(result.value.get("taxonomy", []), list[list[str]], place))
    return list(map(plain_name, chosen))


def _read_answers(result: _LabelResult) -> dict[str, Any]:
    """Return a result's answers under the name of the control that asked. A list of one answer becomes that answer."""
    given = [value for name, value in result.value.items() if name not in _NO_ANSWERS and not name.endswith("labels")]
    answers = [answer for value in given for answer in (value if isinstance(value, list) else [value])]
    return {result.from_name: answers[0] if len(answers) == 1 else answers} if answers else {}


def _read_shape(place: Location, name: object, results: list[_LabelResult], report: Reporter) -> Shape:
    lists = (value for result in results for key, value in result.value.items() if key.endswith("labels"))
    given = (label for names in lists for label in convert_json(names, list[str], place))
    labels = list(dict.fromkeys(map(plain_name, given)))
    labels = labels or [path for one in results if "taxonomy" in one.value for path in _read_choices(one, place)]
    label = labels[0] if labels else results[0].from_name or ONE_CLASS
    if len(labels) != 1:
        message = f"{place} has {len(labels)} labels, so its class is {label!r}."
        report.warning("bad_annotation", place, message, f"{bool(labels)} labels")
    attributes = {key: value for result in results for key, value in _read_answers(result).items()}
    kind, outline = _read_outline(convert_json(results[0].value, _Geometry, place), place)
    return Shape(kind, label, outline, place, name, attributes)


def _read_outline(shape: _Geometry, place: Location) -> tuple[ShapeKind, Any]:
    """Return a shape's kind, and a function that gives its outline in pixels from the image's size."""
    degrees = shape.rotation or 0

    def oval(size: Size) -> Points:
        centre, radii = _to_pixels([(shape.x, shape.y), (shape.radius_x, shape.radius_y)], size)
        return ellipse(*centre, *radii, degrees)

    def rectangle(size: Size) -> Points:
        (x, y), (width, height) = _to_pixels([(shape.x, shape.y), (shape.width, shape.height)], size)
        return turn_points(corners(x, y, x + width, y + height), degrees, x, y)  # about its first corner

    if shape.rle is not None:
        return "mask", partial(_decode_brush, bytes(shape.rle), place)
    if shape.points is not None:
        return "polygon", partial(_to_pixels, shape.points)
    if shape.x is None:
        raise DataError(f"{place} is no rectangle, ellipse, polygon, keypoint or brush. Take it out.")
    if shape.radius_x is not None:
        return "polygon", oval
    if shape.height is None or shape.width is None:
        return "point", partial(_to_pixels, [(shape.x, shape.y)])
    return "turned_box" if degrees % 360 else "box", rectangle


def _to_pixels(points: Any, size: Size) -> Points:
    return [(x * size[1] / 100, y * size[0] / 100) for x, y in points]


class _TaskAnnotation(msgspec.Struct):
    result: list[_LabelResult] = []
    id: int | str | None = None
    was_cancelled: bool = False
    skipped: bool = False
    ground_truth: bool = False
    created_at: str | None = None
    updated_at: str | None = None


class _LabelingTask(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[_TaskAnnotation] = []
    completions: list[_TaskAnnotation] = []  # the name before version 1


def _parse(document: Document, *, image_field: str | None = None) -> list[Annotation]:
    read = partial(_read_task, document, image_field)
    found = list(filter(None, document.report.read_each(_read_tasks(document.file), read, lambda task: task[0])))
    if not document.classes and document.is_alone and not any(entry.shapes or entry.tags for entry in found):
        raise DataError(
            f"Nothing is labelled in {document.file}. If it has choices, export it as JSON: in JSON-MIN they look like "
            "the task's data."
        )
    return found


def _read_tasks(file: File) -> Iterator[tuple[Location, Any]]:
    given = read_json(file)
    records = convert_json(given if isinstance(given, list) else [given], list[dict[str, Any]], file)
    minimal: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for number, record in enumerate(records, 1):
        name = f"task {record.get('id', f'at position {number}')}"
        if isinstance(record.get("data"), dict):
            yield Location(file, name), record
        else:
            minimal[name].append(record)
    yield from ((Location(file, name), _as_full_task(group)) for name, group in minimal.items())


def _as_full_task(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Convert the JSON-MIN records of one task, one for each annotation, into the full format.

    A record has the task's data beside a list of values for each control. Values with the same shape are one region.
    """
    data = {}
    annotations = []
    for record in records:
        results = []
        for name, value in record.items():
            parts = value if isinstance(value, list) else []
            if parts and all(isinstance(part, dict) and _GEOMETRY_KEYS & part.keys() for part in parts):
                results += [_as_result(name, part) for part in parts]
            elif name in _CHOICES and isinstance(value, str | dict):
                results.append({"from_name": name, "value": value if isinstance(value, dict) else {"choices": [value]}})
            elif name not in _BOOKKEEPING:
                data[name] = value
        if (annotation_id := record.get("annotation_id")) is not None or results:
            annotations.append({"result": results, "id": annotation_id, "updated_at": record.get("updated_at")})
    return {"data": data, "annotations": annotations}


def _as_result(name: str, value: dict[str, Any]) -> dict[str, Any]:
    sizes = {key: side for key, side in value.items() if key.startswith("original_")}
    shape = repr([value.get(key) for key in ("x", "y", "width", "height", "radiusX", "rotation", "points", "rle")])
    rest = {key: field for key, field in value.items() if key not in sizes}
    return {"id": f"{checksum(shape.encode()):x}", "from_name": name, "value": rest} | sizes


def _read_task(document: Document, image_field: str | None, given: tuple[Location, Any]) -> Annotation | None:
    """Read a task's ground truth, or else its latest annotation. Return None if none was submitted."""
    place, record = given
    report = document.report
    task = convert_json(record, _LabelingTask, place)
    done = [entry for entry in task.annotations or task.completions if not (entry.was_cancelled or entry.skipped)]
    if not done:
        report.warning("no_annotation", place, f"{place} has no submitted annotation, so a build leaves it out.", "")
        for address in (value for value in task.data.values() if isinstance(value, str)):
            with suppress(DataError):  # so that its image is not taken for a background
                document.image(_file_name(address), place)
        return None
    if len(done) > 1 and sum(entry.ground_truth for entry in done) != 1:
        problem = f"{place} has {len(done)} annotations, of which the latest counts."
        report.warning("left_out", place, f"{problem} To choose, mark one as ground truth.", "annotations")
    chosen = max(reversed(done), key=lambda entry: (entry.ground_truth, entry.updated_at or entry.created_at or ""))
    field = image_field or _find_image_field(task.data, place)
    if not isinstance(task.data.get(field), str):
        raise DataError(f"{place} has no text in its data under {field!r}. {choices(field, task.data)}")
    drawn_on = {result.to_name for result in chosen.result if result.to_name and _GEOMETRY_KEYS & result.value.keys()}
    if len(drawn_on) > 1 or drawn_on & (task.data.keys() - {field}):
        raise DataError(
            f"{place} has regions on {', '.join(sorted(drawn_on))}, but only its image {field!r} is read. "
            "Choose it with image_field, and keep the regions of one image in each task."
        )
    annotation = _read_results(chosen.result, document.image(_file_name(task.data[field]), place), place, report)
    task_data = {key: value for key, value in task.data.items() if key != field}
    return annotation._replace(attributes={**task_data, **annotation.attributes})


def _find_image_field(data: dict[str, Any], place: Location) -> str:
    fields = [name for name, value in data.items() if isinstance(value, str) and is_image_name(_file_name(value))]
    if isinstance(data.get("image"), str) and (len(fields) < 2 or "image" in fields):
        return "image"
    if len(fields) != 1:
        raise DataError(f"{place} names {len(fields)} images among {', '.join(data)}. Choose one with image_field.")
    return fields[0]


def _file_name(address: str) -> str:
    """Return the path in an image's address: /data/local-files/?d=PATH, or a cloud's URL with a signature."""
    path, _, query = address.partition("?")
    return parse_qs(query).get("d", [unquote(path)])[0]


_FORMAT = DocumentFormat("JSON export of Label Studio", (".json",), _MARK, _parse)
DATASETS = {"label_studio": _FORMAT.declare("boxes, masks, keypoints, rotated boxes, labels")}
