"""The shapes that people draw on images, and how they become a dataset: its objects, classes, splits and rows."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
import PIL.Image
import PIL.ImageDraw
from datasets import ClassLabel, List, Value

from hfvision.data.masks import CompactMask, Patch, Polygons, as_patch, run_length_string
from hfvision.data.metainfo import with_classes
from hfvision.errors import DataError
from hfvision.formats.common import limits
from hfvision.formats.common.class_names import are_numbers, class_numbers, label_finder
from hfvision.formats.common.extra_fields import ExtraFields
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree
from hfvision.formats.common.images import RowImage, Sample, fixed_columns, image_contents
from hfvision.formats.common.mask_files import decode_mask
from hfvision.formats.common.objects import (
    ObjectFields,
    box_object,
    check_outline,
    detection_features,
    is_crowd,
    object_column,
    ring_object,
    sides_by_name,
)
from hfvision.formats.common.records import Contents, warn_of_split_fields
from hfvision.render.warps import enclosing_window
from hfvision.shards.schema import Row, corner_fields, keypoint_fields, mask_fields
from hfvision.window import Size, Window

ShapeKind = Literal["box", "turned_box", "polygon", "line", "point", "dots", "mask", "pose"]
Points = Sequence[tuple[float, float]]
NamedKeypoints = Mapping[str, tuple[float, float, int]]
"""x, y and the visibility, by name."""

BOXES = ("box", "turned_box")
ONE_CLASS = "object"
"""The class of objects that have no name."""

_ELLIPSE_POINTS = 64
_BYTES_PER_SHAPE = 200


class Shape(NamedTuple):
    """One shape. The shapes of an image that share a label and a group are one object.

    Attributes:
        outline: In pixels, or a function of the image's size that gives that. It is the four corners of a box, the
            points of a polygon, a line, a point or dots, the Patch of a mask, or the NamedKeypoints of a pose.
        attributes: What the format does not define. `fields` has what it does.
        width: Of a line, or of each dot, in pixels.
        holes: Shapes that are cut out of it.
    """

    kind: ShapeKind
    label: str
    outline: Any
    place: object
    group: object = None
    attributes: Mapping[str, Any] = {}
    keypoint_names: Sequence[str] = ()
    width: int = 1
    fields: Mapping[str, Any] = {}
    holes: Sequence["Shape"] = ()

    def at(self, size: Size) -> Any:
        return self.outline(size) if callable(self.outline) else self.outline


def corners(left: float, top: float, right: float, bottom: float) -> Points:
    return (left, top), (right, top), (right, bottom), (left, bottom)


def as_points(flat: Sequence[float]) -> Points:
    return list(zip(flat[::2], flat[1::2], strict=True))


def turn_points(points: Points, degrees: float, x: float, y: float) -> Points:
    """Rotate points clockwise on the screen, about (x, y)."""
    if not degrees:
        return points
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return [(x + (px - x) * cos - (py - y) * sin, y + (px - x) * sin + (py - y) * cos) for px, py in points]


def turned_box(left: float, top: float, right: float, bottom: float, degrees: float) -> Points:
    """Return the corners of a box that is turned clockwise about its centre."""
    return turn_points(corners(left, top, right, bottom), degrees, (left + right) / 2, (top + bottom) / 2)


def ellipse(x: float, y: float, across: float, down: float, degrees: float = 0) -> Points:
    """Return a polygon on the ellipse with that centre and those radii."""
    angles = (2 * math.pi * number / _ELLIPSE_POINTS for number in range(_ELLIPSE_POINTS))
    return turn_points([(x + across * math.cos(angle), y + down * math.sin(angle)) for angle in angles], degrees, x, y)


def placed_mask(pixels: np.ndarray, left: int, top: int, size: Size) -> Patch:
    """Place an (h, w) mask at (left, top), and return the part that lies on the image."""
    return Patch(Window(top, left, *pixels.shape), (pixels != 0).view(np.uint8)).cut(size, Window.whole(size)).trimmed()


def picture_mask(data: bytes, name: str, left: int, top: int, size: Size) -> Patch:
    """Place the mask in a picture's file at (left, top)."""
    return placed_mask(np.atleast_3d(decode_mask(data, name).values).max(axis=2), left, top, size)


def cut_holes(layers: Sequence[tuple[float, Shape]], is_hole: Callable[[Shape], bool]) -> list[Shape]:
    """Cut holes out of the shapes on lower layers. One with nothing beneath it is a shape like any other."""
    lowest = min((layer for layer, shape in layers if not is_hole(shape)), default=math.inf)
    holes = [(layer, shape) for layer, shape in layers if is_hole(shape) and layer > lowest]
    return [
        shape._replace(holes=[hole for above, hole in holes if above > layer and not is_hole(shape)])
        for layer, shape in layers
        if not (is_hole(shape) and layer > lowest)
    ]


def join_poses(shapes: Sequence[Shape]) -> list[Shape]:
    """Make keypoints of the points in a group, named by their labels, and give a skeleton to the shape in its group."""
    groups = defaultdict(list)
    for shape in shapes:
        if shape.group is not None:
            groups[shape.group].append(shape)
    return [_as_part(shape, groups[shape.group]) if shape.group in groups else shape for shape in shapes]


def _as_part(shape: Shape, group: list[Shape]) -> Shape:
    """Return a point or a skeleton as a part of the object of its group. Any other shape stays as it is."""
    if shape.kind not in ("point", "pose"):
        return shape
    owners = [other.label for other in group if other.kind not in ("point", "dots", "pose")]
    skeletons = sum(other.kind == "pose" for other in group)
    if shape.kind == "pose":
        return shape._replace(label=owners[0]) if owners and skeletons == 1 else shape._replace(group=None)
    if not owners and len({other.label for other in group if other.kind == "point"}) < 2:
        return shape
    visibility = 1 if shape.attributes.get("difficult") is True or shape.attributes.get("occluded") == "1" else 2

    def keypoint(size: Size) -> NamedKeypoints:
        return {shape.label: (*shape.at(size)[0], visibility)}

    return Shape("pose", [*owners, ONE_CLASS][0], keypoint, shape.place, shape.group, keypoint_names=[shape.label])


def shapes_object(
    shapes: Sequence[Shape], image: RowImage, category: int, fields: Mapping[str, Any], slots: Mapping[str, int]
) -> ObjectFields:
    """Join shapes into one object, with those of `polygons`, `rle`, `corners` and `keypoints` that `fields` has."""
    drawn = [(shape, shape.at(image.size)) for shape in shapes if shape.kind != "pose"]
    keypoints = _join_keypoints([shape for shape in shapes if shape.kind == "pose"], image.size)
    kind = drawn[0][0].kind if len(drawn) == 1 else None
    masks = [_mask(shape, outline, image) for shape, outline in drawn if "rle" in fields or kind not in BOXES]
    points = [point for (_, outline), mask in zip(drawn, masks, strict=False) for point in _extent(outline, mask)]
    points = drawn[0][1] if kind in BOXES else points
    xs, ys = zip(*(points or [(x, y) for x, y, shows in keypoints.values() if shows] or [(0, 0)]), strict=True)
    # An inverted box must not pass as its mirror image.
    found = box_object((*points[0], *points[2]) if kind == "box" else (min(xs), min(ys), max(xs), max(ys)), category)
    if "rle" in fields:
        found |= _mask_fields(masks, image.size)
    elif kind == "turned_box":
        found["area"] = ring_object([number for point in points for number in point], category)["area"]
    if "corners" in fields:
        if kind not in BOXES:
            points = cv2.boxPoints(cv2.minAreaRect(np.column_stack((xs, ys)).astype(np.float32))).tolist()
        found["corners"] = [float(number) for point in points for number in point]
    if "keypoints" in fields:
        found["keypoints"] = [0.0] * (3 * len(slots))
        for name, (x, y, shows) in keypoints.items():
            if shows:
                found["keypoints"][3 * slots[name] : 3 * slots[name] + 3] = x, y, float(shows)
    return found


def _join_keypoints(poses: Sequence[Shape], size: Size) -> NamedKeypoints:
    joined: dict[str, tuple[float, float, int]] = {}
    for pose in poses:
        if repeated := joined.keys() & (keypoints := pose.at(size)).keys():
            name = min(repeated)
            raise DataError(f"{pose.place} repeats the keypoint {name!r} of its group. Rename it, or ungroup it.")
        joined |= keypoints
    return joined


def _mask(shape: Shape, outline: Any, image: RowImage) -> CompactMask:
    mask = outline if shape.kind == "mask" else _fill(shape, outline, image)
    for hole in shape.holes:
        patch = as_patch(mask, image.size)
        cut = _mask(hole, hole.at(image.size), image).cut(image.size, patch.window)
        inner = cut.window.relative_to(patch.window).slices
        if not cut.window.is_empty and (patch.pixels[inner] & cut.pixels).any():
            pixels = patch.pixels.copy()
            pixels[inner] &= 1 - cut.pixels
            mask = Patch(patch.window, pixels).trimmed()
    return mask


def _fill(shape: Shape, outline: Points, image: RowImage) -> CompactMask:
    flat = [float(number) for point in outline for number in point]
    try:
        check_outline([flat])
    except ValueError as error:
        raise DataError(f"{shape.place}: {error}. Correct it, or take it out.").about("bad_polygon") from None
    if not flat:
        raise DataError(f"{shape.place} has no points. Draw it again, or take it out.")
    if shape.kind == "polygon" and len(outline) < 3:
        message = f"{shape.place} has fewer than three points, so its mask is empty."
        image.report.warning("bad_polygon", shape.place, message, "")
    is_stroke = shape.kind in ("line", "point", "dots")
    return _stroke(shape, outline, image.size) if is_stroke else Polygons.from_coco([flat])


def _stroke(shape: Shape, points: Points, size: Size) -> Patch:
    """Draw a line or dots with Pillow, as LabelMe does."""
    xs, ys = zip(*points, strict=True)
    window = enclosing_window((min(xs), min(ys), max(xs), max(ys)), shape.width + 1).overlap(Window.whole(size))
    if window.is_empty:
        return Patch.empty()
    canvas = PIL.Image.new("L", window.size[::-1])
    shifted = [(x - window.left, y - window.top) for x, y in points]
    pen = PIL.ImageDraw.Draw(canvas)
    radius = shape.width // 2
    if shape.kind == "line" and len(points) > 1:
        pen.line(shifted, 1, shape.width)
    elif radius:
        for x, y in shifted:
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), 1, 1)
    else:
        pen.point(shifted, 1)
    return Patch(window, np.array(canvas)).trimmed()


def _extent(outline: Any, mask: CompactMask) -> Points:
    """Return points that the object's box must hold."""
    if not isinstance(mask, Patch):
        return outline
    return () if mask.window.is_empty else corners(*mask.window.xyxy)


def _mask_fields(masks: Sequence[CompactMask], size: Size) -> ObjectFields:
    union = Patch.union(masks, size)
    area = {"area": float(np.count_nonzero(union.pixels))} if masks else {}
    if all(isinstance(mask, Polygons) for mask in masks):
        rings = [ring.ravel().tolist() for mask in masks if isinstance(mask, Polygons) for ring in mask.rings]
        return area | {"polygons": rings, "rle": ""}
    return area | {"polygons": [], "rle": run_length_string(union, size)}


class Annotation(NamedTuple):
    """All that is annotated on one image. `declared` is the size that `place` states, and with `is_exact` must have."""

    image: File
    place: object
    shapes: Sequence[Shape] = ()
    tags: Sequence[str] = ()
    attributes: Mapping[str, Any] = {}
    split: str | None = None
    declared: Size | None = None
    is_exact: bool = True
    key: str = ""


Splits = Mapping[str, Sequence[Annotation]]
LabelType = Literal["objects", "tags"] | None
"""What the items are labelled by. By default that is their tags only if nothing is drawn."""


def all_annotations(splits: Splits) -> list[Annotation]:
    return [annotation for found in splits.values() for annotation in found]


def shape_labels(splits: Splits) -> set[str]:
    return {shape.label for annotation in all_annotations(splits) for shape in annotation.shapes} - {""}


def tag_labels(splits: Splits) -> set[str]:
    return {tag for annotation in all_annotations(splits) for tag in annotation.tags}


def class_finder(classes: tuple[str, ...], used: Iterable[str]) -> Callable[[str, object], int]:
    """Return a function from a class's name to its label. Names that are all numbers may be labels themselves."""
    label_of = label_finder(classes)
    names = set(used)
    if any(map(str.isdecimal, classes)) or not are_numbers(names):
        return label_of
    labels = {number: label for label, number in enumerate(class_numbers(classes, set(map(int, names))))}
    return lambda name, place: label_of(labels.get(int(name), int(name)), place)


def tag_contents(files: FileTree, splits: Splits, classes: tuple[str, ...], multilabel: bool = False) -> Contents:
    """Make a dataset whose labels are the images' tags."""
    annotations = all_annotations(splits)
    warn_of_split_fields((entry.attributes for entry in splits.get("train", ())), files.root, files.report)
    label_of = class_finder(classes, (tag for annotation in annotations for tag in annotation.tags))
    extras = ExtraFields((annotation.attributes for annotation in annotations), files)
    multilabel = multilabel or any(len(set(annotation.tags)) > 1 for annotation in annotations)

    def sample(annotation: Annotation) -> Sample:
        labels = sorted({label_of(tag, annotation.place) for tag in annotation.tags})
        target = {"labels": labels} if multilabel else {"label": labels[0] if labels else None}
        return Sample(annotation.image, fixed_columns(**target, **extras.of(annotation.attributes)), key=annotation.key)

    label = ClassLabel(names=list(classes))
    target = {"labels": List(label)} if multilabel else {"label": label}
    metainfo = with_classes("multilabel" if multilabel else "classification", classes)
    samples = files.report.read_splits(splits, sample, attrgetter("place"))
    return image_contents(files, metainfo, samples, target | extras.features)


def shape_contents(
    files: FileTree,
    splits: Splits,
    classes: tuple[str, ...],
    rotated_boxes: bool | None = None,
    format_fields: Mapping[str, Any] | None = None,
    bones: Iterable[tuple[str, str]] = (),
    **facts: Any,
) -> Contents:
    """Make a dataset of objects. `format_fields` describes the shapes' `fields`, and `facts` go to the metainfo."""
    annotations = all_annotations(splits)
    warn_of_split_fields((entry.attributes for entry in splits.get("train", ())), files.root, files.report)
    shapes = [shape for annotation in annotations for shape in annotation.shapes]
    kinds = {shape.kind for shape in shapes}
    keypoints = tuple(dict.fromkeys(name for shape in shapes for name in shape.keypoint_names))
    if len(keypoints) > limits.KEYPOINTS:
        raise DataError(f"{files.root} names more than the limit of {limits.KEYPOINTS:,} keypoints. Correct it.")
    has_masks = bool(kinds - {*BOXES, "pose"})
    is_rotated = "turned_box" in kinds and not has_masks if rotated_boxes is None else rotated_boxes
    fields = (mask_fields() if has_masks else {}) | (corner_fields() if is_rotated else {})
    fields |= (keypoint_fields(len(keypoints)) if keypoints else {}) | dict(format_fields or {})
    for place in (shape.place for shape in shapes if shape.kind == "turned_box" and not (is_rotated or has_masks)):
        message = f"{place} is turned, and becomes the upright box around it. To keep the angle"
        files.report.warning("bad_annotation", place, f"{message}, set rotated_boxes=True.", "rotation")
    tags = {"tags": List(Value("string"))} if any(annotation.tags for annotation in annotations) else {}
    extras = ExtraFields((shape.attributes for shape in shapes), files, {*tags, *fields})
    image_extras = ExtraFields((annotation.attributes for annotation in annotations), files, {*extras.features, *tags})
    slots = {name: slot for slot, name in enumerate(keypoints)}
    label_of = class_finder(classes, (shape.label for shape in shapes))

    def read_object(image: RowImage, parts: list[Shape]) -> ObjectFields:
        attributes = {name: value for shape in reversed(parts) for name, value in shape.attributes.items()}
        found = shapes_object(parts, image, label_of(parts[0].label, parts[0].place), fields, slots)
        return found | {"iscrowd": int(is_crowd(attributes))} | extras.of(attributes) | dict(parts[0].fields)

    def columns(annotation: Annotation, objects: list[list[Shape]], image: RowImage) -> Row:
        _check_proportions(annotation, image)
        found = image.report.read_all(objects, partial(read_object, image), lambda parts: parts[0].place)
        row = object_column(found, (*fields, *extras.features)) | image_extras.of(annotation.attributes)
        return row | ({"tags": list(annotation.tags)} if tags else {})

    def sample(annotation: Annotation) -> Sample:
        groups = defaultdict[object, list[Shape]](list)
        for number, shape in enumerate(annotation.shapes):
            groups[number if shape.group is None else (shape.label, shape.group)].append(shape)
        firsts = [parts[0] for parts in groups.values()]
        files.report.read_all(firsts, lambda shape: label_of(shape.label, shape.place), attrgetter("place"))
        return Sample(
            annotation.image,
            partial(columns, annotation, list(groups.values())),
            annotation.declared,
            str(annotation.place) if annotation.is_exact else "",
            extra_bytes=_BYTES_PER_SHAPE * len(annotation.shapes),
            place_of=lambda number: firsts[number].place,
            key=annotation.key,
        )

    if keypoints:
        skeleton = dict.fromkeys((slots[start], slots[end]) for start, end in bones if {start, end} <= slots.keys())
        facts |= {"keypoint_names": keypoints, "skeleton": tuple(skeleton), **sides_by_name(keypoints)}
    metainfo = with_classes("rotated_detection" if is_rotated else "detection", classes, **facts)
    features = detection_features(classes, fields | extras.features) | tags | image_extras.features
    return image_contents(files, metainfo, files.report.read_splits(splits, sample, attrgetter("place")), features)


def _check_proportions(annotation: Annotation, image: RowImage) -> None:
    stated = annotation.declared
    size = image.size
    if stated and not annotation.is_exact and not math.isclose(stated[0] * size[1], stated[1] * size[0], rel_tol=0.05):
        sizes = f"{annotation.place} was drawn on {stated[1]}x{stated[0]}, but {image.file} is {size[1]}x{size[0]}"
        message = f"{sizes}. Check that it is the image that was annotated."
        image.report.warning("size_mismatch", annotation.place, message, "")
