"""LabelMe's and X-AnyLabeling's files: one JSON file of shapes for each image."""

import base64
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from hfvision.codecs.headers import read_header
from hfvision.data.masks import Patch
from hfvision.errors import DataError
from hfvision.formats.common import limits
from hfvision.formats.common.class_names import ClassesOption, given_classes, plain_name
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.file import File, split_path
from hfvision.formats.common.file_tree import FileTree, Fit, Listing, excerpt, has_all
from hfvision.formats.common.images import ExifOrientation, image_files
from hfvision.formats.common.masks import picture_values
from hfvision.formats.common.objects import Coordinate
from hfvision.formats.common.pairs import FilePairs, ImageFinder, Pair
from hfvision.formats.common.parsers import convert_json, read_json
from hfvision.formats.common.records import Contents
from hfvision.formats.common.report import Location, read_all_valid, read_valid, remark
from hfvision.formats.common.shapes import (
    Drawing,
    Drawings,
    Figure,
    LabelType,
    ShapeKind,
    corners,
    ellipse,
    placed_mask,
    remark_on_unannotated,
)
from hfvision.formats.common.split_lists import apply_loose_lists, searched_files
from hfvision.formats.common.splits import split_of
from hfvision.window import Size

_MARK = r'"(shapes|imagePath|shape_type)"\s*:'
_IGNORED = "__ignore__"
_BACKGROUND = "_background_"
_STROKE = 10  # the width of a line, and of a point, in LabelMe's own masks
_KINDS: dict[str, ShapeKind] = {
    "polygon": "polygon",
    "quadrilateral": "polygon",
    "circle": "polygon",
    "rectangle": "box",
    "mask": "mask",
    "rotation": "turned_box",
    "oriented_rectangle": "turned_box",
    "line": "line",
    "linestrip": "line",
    "point": "dots",
    "points": "dots",
    "cuboid": "box",
}
_POINT_COUNTS = {"rectangle": (2, 4), "circle": (2,), "mask": (2,), "rotation": (4,), "oriented_rectangle": (4,)}
_NO_ATTRIBUTES = ("version", "shapes", "imagePath", "imageData", "imageHeight", "imageWidth", "lineColor", "fillColor")
_NO_SHAPE_ATTRIBUTES = ("label", "points", "shape_type", "mask", "direction", "line_color", "fill_color", "locked")


class _LabelMeShape(msgspec.Struct):
    label: str | int
    points: list[tuple[Coordinate, Coordinate]]
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: str | None = None


class _LabelMeFile(msgspec.Struct, rename="camel"):
    shapes: list[Any]
    flags: dict[str, Any] | None = None
    image_path: str | None = None
    image_data: str | None = None
    image_height: int | None = None
    image_width: int | None = None


@dataclass(frozen=True)
class _EmbeddedImage:
    """An image inside a JSON file. It is decoded on each read, so that a dataset's images are never all in memory."""

    file: File

    def read(self) -> bytes:
        return _decode_base64(read_json(self.file, limits.TEXT)["imageData"], f"The imageData of {self.file}")

    def excerpts(self, length: int) -> list[bytes]:
        return [self.read()[:length]]


def read(
    files: FileTree,
    *,
    image_dir: str | None = None,
    classes: ClassesOption = None,
    label_type: LabelType = None,
    rotated_boxes: bool | None = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    images = image_files(searched_files(files, image_dir))
    stems = {image.stem for image in images}
    found = [file for file in files if file.suffix == ".json" and (file.stem in stems or has_all(excerpt(file), _MARK))]
    if not found:
        raise DataError(f"{files.root} holds no .json file with shapes. Check data_dir.")
    drawings = read_valid(found, partial(_read_drawing, files, ImageFinder(images)), "bad_annotation")
    beside = {drawing.image.folder for drawing in drawings}
    remark_on_unannotated((image for image in images if image.folder in beside), drawings, ".json file")
    by_image = {drawing.image: drawing for drawing in drawings}
    with_splits = [(drawing.split, Pair(drawing.image, drawing.image, drawing.image.stem)) for drawing in drawings]
    pairs = FilePairs(with_splits, [], files.root)
    if (listed := apply_loose_lists(files, pairs)) is not pairs:
        drawings = [by_image[pair.image]._replace(split=split) for split, pair in listed.found]
    used = {label for drawing in drawings for label in (*drawing.tags, *(shape.label for shape in drawing.figures))}
    has_figures = label_type != "tags" and any(drawing.figures for drawing in drawings)
    usual = given_classes(files, None, "labels.txt" if has_figures else "flags.txt") if classes is None else ()
    names = [name for name in usual if name != _BACKGROUND or name in used]
    given = given_classes(files, classes)
    return Drawings(files.root, drawings, names).contents(given, label_type, rotated_boxes, exif_orientation)


def _read_drawing(files: FileTree, finder: ImageFinder, file: File) -> Drawing:
    given = read_json(file, limits.TEXT)
    document = convert_json(given, _LabelMeFile, file)
    placed = [(Location(file, f"shape {number}"), shape) for number, shape in enumerate(document.shapes, 1)]
    shapes = read_all_valid(placed, lambda pair: _read_figure(*pair), lambda pair: pair[0])
    for figure in shapes:
        if figure.label == _IGNORED:
            remark("left_out", figure.place, f"{figure.place} is labelled {_IGNORED}, so it is no object.", _IGNORED)
    kept = list(_attach_keypoints([figure for figure in shapes if figure.label != _IGNORED]))
    tags = [plain_name(name) for name, is_set in (document.flags or {}).items() if is_set is True and name != _IGNORED]
    size = (document.image_height, document.image_width) if document.image_height and document.image_width else None
    attributes = _read_attributes(given, (*_NO_ATTRIBUTES, "flags"))
    attributes |= {name: value for name, value in (document.flags or {}).items() if not isinstance(value, bool)}
    return Drawing(_find_image(finder, file, document), file, kept, tags, attributes, files.split_of(file.folder), size)


def _find_image(finder: ImageFinder, file: File, document: _LabelMeFile) -> File:
    """Return the embedded image, if any. Else prefer the file of the same stem, since pairs are often renamed."""
    named = document.image_path or file.stem
    base_name = "".join(split_path(named)[-1:])
    split = split_of(file.folder)
    if not document.image_data:
        beside = finder.find_any_suffix(f"{file.folder}/{file.stem}", file.folder, split)
        if beside and beside.folder == file.folder and beside.stem != base_name.rpartition(".")[0]:
            return beside
        return finder.require([named, file.stem], file.folder, split, file)
    name = file.stem + (File(base_name, "", 0, file.changed).suffix or ".png")
    path, location = (text.removesuffix(file.name) + name for text in (file.path, file.location))
    decoded_bytes = len(document.image_data) * 3 // 4
    return replace(file, path=path, location=location, size=decoded_bytes, member=_EmbeddedImage(file))


def _read_figure(place: Location, given: Any) -> Figure:
    shape = convert_json(given, _LabelMeShape, place)
    name = (shape.shape_type or "polygon").lower()
    points = shape.points
    if name not in _KINDS:
        raise DataError(f"{place} has the shape_type {name!r}, which is none of {', '.join(_KINDS)}. Take it out.")
    if not points or len(points) not in _POINT_COUNTS.get(name, (len(points),)) or not plain_name(shape.label):
        raise DataError(
            f"{place} is a {name} with {len(points)} point(s) and the label {shape.label!r}. Draw it again."
        )
    xs, ys = zip(*points, strict=True)
    outline: Any = points
    if name == "cuboid":
        remark("bad_annotation", place, f"{place} is a cuboid, and becomes the box around it.", name)
    if _KINDS[name] == "box":
        outline = corners(min(xs), min(ys), max(xs), max(ys))
    elif name == "circle":
        outline = ellipse(xs[0], ys[0], radius := math.dist(*points), radius)
    elif name == "mask":
        outline = partial(_decode_mask, shape.mask or "", int(min(xs)), int(min(ys)), place)
    attributes = _read_attributes(given, _NO_SHAPE_ATTRIBUTES)
    return Figure(_KINDS[name], plain_name(shape.label), outline, place, shape.group_id, attributes, width=_STROKE)


def _attach_keypoints(shapes: Sequence[Figure]) -> Iterator[Figure]:
    """Turn each point in the group of a larger shape into a keypoint of that shape, named by the point's label."""
    owners = {figure.group: figure for figure in reversed(shapes) if figure.kind != "dots" and figure.group is not None}
    for figure in shapes:
        if figure.kind != "dots" or len(figure.outline) > 1 or (owner := owners.get(figure.group)) is None:
            yield figure
            continue
        keypoints = {figure.label: (*figure.outline[0], 1 if figure.attributes.get("difficult") is True else 2)}
        yield Figure("pose", owner.label, keypoints, figure.place, figure.group, keypoint_names=[figure.label])


def _read_attributes(given: dict[str, Any], known: Sequence[str]) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for name, value in given.items():
        if name in ("flags", "attributes") and name not in known and isinstance(value, dict):
            attributes |= value
        elif name not in known and value not in (None, "", [], {}):
            attributes[name] = value
    return attributes


def _decode_mask(text: str, left: int, top: int, place: Location, size: Size) -> Patch:
    name = f"The mask of {place}"
    data = _decode_base64(text, name)
    pixels = picture_values(data, name, read_header(data, name).orientation)
    return placed_mask(np.atleast_3d(pixels).max(axis=2), left, top, size)


def _decode_base64(text: str, name: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise DataError(f"{name} is not valid base64: {error}. Save the file again in the tool.") from None


def sniff(listing: Listing) -> Fit:
    return Fit.FORMAT.when(listing.shows(".json", _MARK))


DATASETS = {"labelme": Declaration(read, "boxes, masks, keypoints, rotated boxes, labels", sniff=sniff)}
