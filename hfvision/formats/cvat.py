"""CVAT's own XML, for images and for the frames of a video."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from hfvision.data.masks import Patch
from hfvision.errors import DataError
from hfvision.formats.common import limits
from hfvision.formats.common.class_names import ClassesOption, given_classes, plain_name
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, Fit, Listing, has_all
from hfvision.formats.common.images import ExifOrientation, image_files
from hfvision.formats.common.objects import Cell
from hfvision.formats.common.pairs import ImageFinder
from hfvision.formats.common.parsers import number, read_xml, whole_number
from hfvision.formats.common.records import Contents
from hfvision.formats.common.report import Location, leaving_out, read_all_valid, read_valid, remark
from hfvision.formats.common.shapes import (
    Drawing,
    Drawings,
    Figure,
    LabelType,
    ShapeKind,
    corners,
    ellipse,
    placed_mask,
    turned,
)
from hfvision.formats.common.split_lists import find_documents, searched_files
from hfvision.formats.common.splits import PathOption, is_split_name
from hfvision.shards.schema import standard_name
from hfvision.window import Size

_MARK = r"<annotations[\s>]"
_FRAME = re.compile(r"frame_(\d+)", re.IGNORECASE)
_KINDS: dict[str, ShapeKind] = {"polygon": "polygon", "polyline": "line", "points": "dots"}


def read(
    files: FileTree,
    *,
    ann_file: PathOption = None,
    image_dir: str | None = None,
    classes: ClassesOption = None,
    label_type: LabelType = None,
    rotated_boxes: bool | None = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    images = image_files(searched_files(files, image_dir))
    finder = ImageFinder(images)
    drawings = list[Drawing]()
    labels = list[Element]()
    documents = find_documents(files, ann_file, (".xml",), lambda text: has_all(text, _MARK), "XML file of CVAT")
    for file, split in documents.items():
        with leaving_out("unreadable_dataset", file, whole_file=True):
            if (root := read_xml(file, limits.TEXT)).tag != "annotations":
                raise DataError(f"{file} starts with <{root.tag}>, not <annotations>. Export it as CVAT 1.1.")
            export = _Export(file, root, split, isinstance(ann_file, dict), finder)
            drawings += export.images() + export.frames(images)
            labels += root.findall("meta/*/labels/label")
    has_figures = label_type != "tags" and any(drawing.figures for drawing in drawings)
    others = {tag for own in drawings for tag in own.tags} - {
        figure.label for own in drawings for figure in own.figures
    }
    named = {plain_name(own.findtext("name")): own.findtext("type") for own in labels if not own.findtext("parent")}
    listed = [name for name, kind in named.items() if (kind == "tag" or name in others) != has_figures]
    bones = [bone for label in labels for bone in _bones(label.findtext("svg") or "")]
    found = Drawings(files.root, drawings, listed, bones)
    return found.contents(given_classes(files, classes), label_type, rotated_boxes, exif_orientation)


class _Export:
    """One file. Unless its split `is_chosen` by the user, the subsets in it count."""

    def __init__(self, file: File, root: Element, split: str | None, is_chosen: bool, finder: ImageFinder) -> None:
        self._file = file
        self._root = root
        self._split = split
        self._is_chosen = is_chosen
        self._finder = finder
        self._subset = (root.findtext("meta/task/subset") or root.findtext("meta/job/subset") or "").strip()
        # These are looked up once, since each search passes over all tracks.
        self._sizes = root.findall("meta/original_size") or root.findall("meta/*/original_size")
        self._is_project = root.find("meta/project") is not None
        step = re.search(r"step=(\d+)", root.findtext("meta/*/frame_filter") or "")
        self._step = int(step[1]) if step else 1

    def images(self) -> list[Drawing]:
        placed = [(Location(self._file, f"image {own.get('name')!r}"), own) for own in self._root.findall("image")]
        return read_valid(placed, lambda pair: self._image(*pair), "bad_annotation", lambda pair: pair[0])

    def frames(self, images: list[File]) -> list[Drawing]:
        """Each frame in a folder of the tracks' frames is a sample, also if it shows no track."""
        shapes: dict[tuple[str, int], list[tuple[Location, Element, Element]]] = defaultdict(list)
        for track in self._root.findall("track"):
            self._remark_on_gaps(track)
            for shape in (shape for shape in track if shape.tag != "attribute" and not _is_outside(shape)):
                place = Location(self._file, f"track {track.get('id')}, frame {shape.get('frame')}")
                shapes[track.get("subset", self._subset), whole_number(shape.get("frame", ""), place)].append(
                    (place, shape, track)
                )
        drawings = read_valid(
            shapes, lambda key: self._frame(*key, shapes[key]), "bad_annotation", lambda key: shapes[key][0][0]
        )
        by_folder = {drawing.image.folder: drawing for drawing in drawings}
        taken = {self._find_frame(*key) for key in shapes}
        first, last = (self._root.findtext(f"meta/job/{end}_frame") for end in ("start", "stop"))
        own = range(whole_number(first, self._file), whole_number(last, self._file) + 1) if first and last else None
        for image in images:
            found = _FRAME.fullmatch(image.stem) if image.folder in by_folder and image not in taken else None
            if found and (own is None or int(found[1]) in own):
                drawings.append(
                    by_folder[image.folder]._replace(image=image, figures=(), attributes={"frame": int(found[1])})
                )
        return sorted(drawings, key=lambda drawing: drawing.image.path)

    def _image(self, place: Location, element: Element) -> Drawing:
        name = element.get("name", "")
        subset = element.get("subset", self._subset)
        split = self._split_of(subset, place)
        image = self._finder.required([name], f"{self._file.folder}/images/{subset}".strip("/"), split, place)
        tags = [own for own in element if own.tag == "tag"]
        shapes = [own for own in element if own.tag != "tag" and not _is_outside(own)]
        placed = [(Location(self._file, f"{place.record}, shape {count}"), own) for count, own in enumerate(shapes, 1)]
        drawn = read_all_valid(placed, lambda pair: _figure(*pair, pair[1]), lambda pair: pair[0])
        attributes = {name: value for tag in tags for name, value in _attributes(tag).items()}
        labels = [_label(tag, place) for tag in tags]
        return Drawing(image, place, drawn, labels, attributes, split, _size(element.get, place))

    def _frame(self, subset: str, frame: int, shapes: list[tuple[Location, Element, Element]]) -> Drawing:
        place = shapes[0][0]
        if (image := self._find_frame(subset, frame)) is None:
            raise DataError(
                f"{place} has no image frame_{frame:06d}. Export with 'Save images', or make the frames with "
                "`ffmpeg -i VIDEO -start_number 0 frame_%06d.png`."
            ).about("missing_image")
        drawn = read_all_valid(shapes, lambda own: _figure(*own), lambda own: own[0])
        # A project's videos may have several sizes.
        size = _size(self._sizes[0].findtext, place) if len(self._sizes) == 1 else None
        return Drawing(image, place, drawn, (), {"frame": frame}, self._split_of(subset, place), size)

    def _find_frame(self, subset: str, frame: int) -> File | None:
        near = f"{self._file.folder}/images/{subset}".strip("/").removesuffix("/default")
        try:
            return self._finder.find_any_suffix(f"frame_{frame:06d}", near, self._split_of(subset, self._file))
        except DataError as error:
            raise DataError(f"{self._file}: {error}. Name the folder with image_dir.").about("missing_image") from None

    def _split_of(self, subset: str, place: object) -> str | None:
        if self._is_chosen or subset.lower() in ("", "default"):
            return self._split
        if not is_split_name(name := standard_name(re.sub(r"[\s-]+", "_", subset))):
            raise DataError(f"{place} is in the subset {subset!r}. Name it with letters, digits and _.")
        return name

    def _remark_on_gaps(self, track: Element) -> None:
        """CVAT writes every frame of a track, but other tools may write only the key frames."""
        place = Location(self._file, f"track {track.get('id')}")
        shapes = sorted(
            (whole_number(own.get("frame", ""), place), _is_outside(own)) for own in track if own.tag != "attribute"
        )
        if not self._is_project and any(
            not is_out and end - start > self._step for (start, is_out), (end, _) in pairwise(shapes)
        ):
            remark("no_annotation", place, f"{place} skips frames, which are not interpolated. Export it again.", "gap")


def _figure(place: Location, shape: Element, owner: Element) -> Figure:
    """`owner` has the label and the group: it is the shape itself, or its track."""

    def numbers(*names: str) -> list[float]:
        return [number(shape.get(name, ""), f"{place}, {name}") for name in names]

    degrees = number(shape.get("rotation", "0"), place) % 360
    names = []
    kind: ShapeKind
    outline: Any
    if shape.tag == "box":
        left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
        kind = "turned_box" if degrees else "box"
        outline = corners(left, top, right, bottom)
        outline = turned(outline, degrees, (left + right) / 2, (top + bottom) / 2) if degrees else outline
    elif shape.tag == "ellipse":
        kind, outline = "polygon", ellipse(*numbers("cx", "cy", "rx", "ry"), degrees)  # type: ignore[call-arg]
    elif shape.tag == "mask":
        kind = "mask"
        outline = partial(_mask, dict(shape.attrib), place)
    elif shape.tag == "skeleton":
        kind = "pose"
        outline = {_label(own, place): _keypoint(own, place) for own in shape.findall("points")}
        names = list(outline)
    elif shape.tag == "cuboid":
        remark("bad_annotation", place, f"{place} is a cuboid, and becomes the box around it.", "cuboid")
        xs, ys = (
            numbers(*(f"{axis}{corner}{face}" for corner in ("tl", "bl", "tr", "br") for face in "12")) for axis in "xy"
        )
        kind = "box"
        outline = corners(min(xs), min(ys), max(xs), max(ys))
    elif shape.tag in _KINDS:
        kind = _KINDS[shape.tag]
        outline = _points(shape, place)
    else:
        raise DataError(f"{place} is a <{shape.tag}>, which is no shape of CVAT's. Take it out.")
    attributes: dict[str, Cell] = {
        name: Cell(shape.attrib[name]) for name in ("occluded", "z_order", "keyframe") if name in shape.attrib
    }
    attributes |= {"track_id": Cell(owner.get("id", ""))} if owner is not shape else {}
    group = None if owner.get("group_id", "0") == "0" else owner.attrib["group_id"]
    attributes |= _attributes(owner) | _attributes(shape) | ({"group_id": Cell(group)} if group else {})
    # A track or a skeleton is a whole object, even in a group with others of its class.
    is_part = owner is shape and kind != "pose"
    return Figure(kind, _label(owner, place), outline, place, group if is_part else None, attributes, names)


def _is_outside(shape: Element) -> bool:
    points = shape.findall("points") if shape.tag == "skeleton" else []
    return shape.get("outside") == "1" or (bool(points) and all(map(_is_outside, points)))


def _label(element: Element, place: Location) -> str:
    if not (label := plain_name(element.get("label", ""))):
        raise DataError(f"{place} has a <{element.tag}> without a label. Give it one, or take it out.")
    return label


def _attributes(element: Element) -> dict[str, Cell]:
    return {own.get("name", ""): Cell((own.text or "").strip()) for own in element.findall("attribute")}


def _size(get: Any, place: Location) -> Size | None:
    height, width = (whole_number(get(name) or "0", f"{place}, {name}") for name in ("height", "width"))
    return (height, width) if height and width else None


def _points(shape: Element, place: Location) -> list[tuple[float, float]]:
    pairs = [pair.split(",") for pair in shape.get("points", "").strip().rstrip(";").split(";")]
    if any(len(pair) != 2 for pair in pairs):
        raise DataError(f"{place}: its points are not x,y;x,y. Correct it, or take it out.")
    return [(number(x, place), number(y, place)) for x, y in pairs]


def _keypoint(point: Element, place: Location) -> tuple[float, float, int]:
    return *_points(point, place)[0], 0 if _is_outside(point) else 1 if point.get("occluded") == "1" else 2


def _mask(fields: dict[str, str], place: Location, size: Size) -> Patch:
    """Its runs go row by row through its box, and begin with the background."""
    left, top, width, height = (
        whole_number(fields.get(name, ""), f"{place}, {name}") for name in ("left", "top", "width", "height")
    )
    runs = [whole_number(run, f"{place}, rle") for run in fields.get("rle", "").split(",")]
    if min(*runs, width, height) < 0 or sum(runs) != width * height or width * height > 4 * size[0] * size[1]:
        message = f"{place}: its runs cover {sum(runs)} pixels, but its box is {width}x{height}"
        raise DataError(f"{message} on an image of {size[1]}x{size[0]}. Export it again.").about("bad_mask")
    return placed_mask((np.arange(len(runs)) % 2).astype(np.uint8).repeat(runs).reshape(height, width), left, top, size)


def _bones(svg: str) -> Iterator[tuple[str, str]]:
    elements = [dict(re.findall(r'data-([\w-]+)="([^"]*)"', element)) for element in svg.split("<")]
    names = {
        own["node-id"]: plain_name(own["label-name"]) for own in elements if {"node-id", "label-name"} <= own.keys()
    }
    edges = ((own.get("node-from"), own.get("node-to")) for own in elements)
    return ((names[start], names[end]) for start, end in edges if start in names and end in names)


def sniff(listing: Listing) -> Fit:
    return Fit.FORMAT.when(listing.shows(".xml", _MARK))


DATASETS = {"cvat": Declaration(read, "boxes, masks, keypoints, rotated boxes, labels", sniff=sniff)}
