"""Supervisely's projects: meta.json with the classes, and for each image in img a JSON file in ann."""

import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec

from hfvision.data.masks import Patch
from hfvision.errors import DataError
from hfvision.formats.common import limits
from hfvision.formats.common.annotations import Annotation, Shape, ShapeKind, corners, picture_mask
from hfvision.formats.common.class_names import plain_name
from hfvision.formats.common.driver import Document, DocumentFormat
from hfvision.formats.common.objects import Coordinate
from hfvision.formats.common.parsers import convert_json, decode_base64, read_json
from hfvision.formats.common.report import Location
from hfvision.window import Size

_MARK = r'"classTitle"|"size"\s*:\s*\{(?s:.*)"objects"\s*:\s*\[\s*\]'
_KINDS: dict[str, ShapeKind] = {"polygon": "polygon", "line": "line", "point": "point"}
_Points = list[tuple[Coordinate, Coordinate]]


class _Tag(msgspec.Struct):
    name: str
    value: Any = None


class _Rings(msgspec.Struct):
    exterior: _Points = []
    interior: list[_Points] = []


class _Bitmap(msgspec.Struct):
    data: str
    origin: tuple[int, int]


class _Node(msgspec.Struct):
    loc: tuple[Coordinate, Coordinate]
    disabled: bool = False


class _Object(msgspec.Struct, rename="camel"):
    class_title: str
    geometry_type: str = ""
    points: _Rings | None = None
    bitmap: _Bitmap | None = None
    nodes: dict[str, _Node] = {}
    tags: list[_Tag | str] = []


class _ImageFile(msgspec.Struct):
    size: dict[str, int]
    objects: list[_Object]
    tags: list[_Tag | str] = []


class _Class(msgspec.Struct):
    title: str
    shape: str = ""
    geometry_config: dict[str, Any] = {}


def _parse(document: Document) -> Iterator[Annotation]:
    file = document.file
    given = read_json(file, _ImageFile, limits.ONE_IMAGES_ANNOTATION)
    if "classes" not in document.shared:
        metas = [read_json(meta, dict) for meta in document.files.named("meta.json")]
        listed = [found for meta in metas for found in convert_json(meta.get("classes", []), list[_Class], "meta.json")]
        document.shared["classes"] = {found.title: found for found in listed}
        document.listed.classes += (plain_name(found.title) for found in listed)
    image = document.image(f"{file.folder.rpartition('/')[0]}/img/{file.stem}", file)
    placed = [(Location(file, f"object {number}"), found) for number, found in enumerate(given.objects, 1)]
    read = partial(_read_shape, document.shared["classes"])
    shapes = document.report.read_all(placed, lambda pair: read(*pair), lambda pair: pair[0])
    values = _tag_values(given.tags)
    tags = [plain_name(name if value is True else f"{name}: {value}") for name, value in values.items()]
    size = given.size.get("height", 0), given.size.get("width", 0)
    yield Annotation(image, file, shapes, tags, declared=size if all(size) else None)


def _tag_values(tags: list[_Tag | str]) -> dict[str, Any]:
    named = (_Tag(tag) if isinstance(tag, str) else tag for tag in tags)
    return {tag.name: True if tag.value is None else tag.value for tag in named}


def _read_shape(classes: dict[str, _Class], place: Location, found: _Object) -> Shape:
    declared = classes.get(found.class_title) or _Class("")
    kind = found.geometry_type or declared.shape  # old projects have it only in meta.json
    shape = Shape("mask", plain_name(found.class_title), None, place, attributes=_tag_values(found.tags))
    points = found.points.exterior if found.points else []
    if kind in ("bitmap", "alpha_mask") and found.bitmap:
        return shape._replace(outline=partial(_decode_bitmap, found.bitmap, place))
    if kind == "rectangle" and len(points) == 2:
        xs, ys = zip(*points, strict=True)
        return shape._replace(kind="box", outline=corners(min(xs), min(ys), max(xs) + 1, max(ys) + 1))  # ends included
    if kind == "graph":
        nodes = convert_json(declared.geometry_config.get("nodes", {}), dict[str, dict], "meta.json")
        names = {key: str(nodes.get(key, {}).get("label") or key) for key in (*nodes, *found.nodes)}
        pose = {names[key]: (*node.loc, 0 if node.disabled else 2) for key, node in found.nodes.items()}
        return shape._replace(kind="pose", outline=pose, keypoint_names=list(names.values()))
    if kind in _KINDS and found.points and points:
        holes = [shape._replace(kind="polygon", outline=ring) for ring in found.points.interior]
        return shape._replace(kind=_KINDS[kind], outline=points, holes=holes)
    raise DataError(f"{place} is no whole rectangle, polygon, line, point, bitmap or graph, but {kind!r}. Take it out.")


def _decode_bitmap(bitmap: _Bitmap, place: Location, size: Size) -> Patch:
    data = decode_base64(bitmap.data, name := f"The bitmap of {place}")
    try:
        data = zlib.decompressobj().decompress(data, limits.ONE_IMAGES_ANNOTATION) if data.startswith(b"x") else data
    except zlib.error as error:
        raise DataError(f"{name} is damaged: {error}. Export it again.") from None
    return picture_mask(data, name, *bitmap.origin, size)


_OTHER_FILES = r"(^|/)((meta|img_info|masks_\w+)/|(key_id_map|obj_class_to_machine_color)\.json$)"
_FORMAT = DocumentFormat("annotations of Supervisely", (".json",), _MARK, _parse, has_file_an_image=True)
DATASETS = {"supervisely": _FORMAT.declare("boxes, masks, keypoints, labels", _OTHER_FILES)}
