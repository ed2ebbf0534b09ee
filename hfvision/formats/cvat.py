"""CVAT's own XML, for images and for the frames of a video."""

import copy
import math
import re
import sys
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, pairwise
from operator import itemgetter
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from hfvision.data.masks import Patch
from hfvision.errors import DataError
from hfvision.formats.common import limits
from hfvision.formats.common.annotations import (
    Annotation,
    Shape,
    ShapeKind,
    corners,
    cut_holes,
    ellipse,
    placed_mask,
    turned_box,
)
from hfvision.formats.common.class_names import plain_name
from hfvision.formats.common.driver import Document, DocumentFormat
from hfvision.formats.common.extra_fields import Cell
from hfvision.formats.common.file import File, single_file
from hfvision.formats.common.parsers import number, read_xml, stated_size, whole_number
from hfvision.formats.common.report import Location, OptionError, Reporter
from hfvision.formats.common.splits import is_split_name
from hfvision.formats.common.videos import Every, FrameCodec, leave_out_frames, track_ids, video_files, video_frames
from hfvision.shards.schema import standard_name
from hfvision.window import Size

_MARK = r"<annotations[\s>]"
_FRAME = re.compile(r"frame_(\d+)", re.IGNORECASE)
_CUBOID_CORNERS = ("tl1", "tl2", "bl1", "bl2", "tr1", "tr2", "br1", "br2")
_MASK_BOX = ("left", "top", "width", "height")
_KEPT_ATTRIBUTES: tuple[str, ...] = ("occluded", "z_order", "keyframe")
_MOVING = {"box": ("xtl", "ytl", "xbr", "ybr", "rotation"), "ellipse": ("cx", "cy", "rx", "ry", "rotation")}
_KINDS: dict[str, ShapeKind] = {"polygon": "polygon", "polyline": "line", "points": "dots"}


def _parse(document: Document, *, every: Every = 1, frame_codec: FrameCodec = "jpeg") -> list[Annotation]:
    """Read the images and the tracks of one export, and list its labels."""
    if (root := read_xml(document.file, limits.TEXT)).tag != "annotations":
        raise DataError(f"{document.file} starts with <{root.tag}>, not <annotations>. Export it as CVAT 1.1.")
    export = _Export(document, root)
    annotations = export.join_videos(export.read_images() + export.read_frames(frame_codec), every)
    tags = {tag for annotation in annotations for tag in annotation.tags}
    for label in root.findall("meta/*/labels/label"):
        document.listed.bones += _read_skeleton(label.findtext("svg") or "")
        if not label.findtext("parent"):
            name = plain_name(label.findtext("name"))
            kind = label.findtext("type")
            if kind != "tag":
                document.listed.classes.append(name)
            if kind == "tag" or name in tags:
                document.listed.tags.append(name)
                document.listed.optional.add(name)
    return annotations


@dataclass
class _Video:
    """A video, whose frames may lie in several exports.

    Attributes:
        source: The name of its file, if the export tells it.
        created: When its task was made. A job's export tells nothing else of its task.
        frames: The first annotation of each frame, with the frames of the job that has it, if a job does.
    """

    name: str
    file: File
    source: str
    created: str
    is_job: bool
    frames: dict[int, tuple[Annotation, range | None]] = field(default_factory=dict)

    def is_same(self, other: "_Video", frames: Mapping[int, Annotation]) -> bool:
        """Tell whether `other`, which has these frames, is this video too."""
        if self.source and other.source:
            # Uploads of one name may be different videos, and then their frames differ.
            shared = [(self.frames[n][0].image, frames[n].image) for n in sorted(self.frames.keys() & frames)[:1]]
            return self.source == other.source and all(a == b or a.read() == b.read() for a, b in shared)
        if self.is_job and other.is_job and not (self.created and other.created):
            raise OptionError(
                f"The jobs in {self.file} and {other.file} do not tell whether they are of one video, so hold_out "
                "could not keep it whole. Export their tasks instead, or name each job's video in a <source> in <meta>."
            )
        return (self.is_job or other.is_job) and self.created == other.created != ""


class _Export:
    """One XML file. Its subsets name the splits, unless the user has chosen the file's split."""

    def __init__(self, document: Document, root: Element) -> None:
        self._document = document
        self._file = document.file
        self._report = document.report
        self._root = root
        self._subset = (root.findtext("meta/task/subset") or root.findtext("meta/job/subset") or "").strip()
        # These are looked up once, since each search passes over all tracks.
        self._sizes = root.findall("meta/original_size") or root.findall("meta/*/original_size")
        self._is_project = root.find("meta/project") is not None
        self._step = _read_step(root.findtext("meta/*/frame_filter"))
        self._tasks = {task.findtext("id"): task for task in root.iterfind("meta/project/tasks/task")}
        self._lone_task = next(iter(root.findall("meta/task") or root.findall("meta/job")), Element("task"))
        self._is_job = root.find("meta/job") is not None
        self._source = root.findtext("meta/source") or self._lone_task.findtext("source") or ""
        first, last = (root.findtext(f"meta/*/{end}_frame") for end in ("start", "stop"))
        self._span = None
        if first and last:
            self._span = range(whole_number(first, self._file), whole_number(last, self._file) + 1)
        self._video_file: File | None = None
        self._first_id = 0

    def read_images(self) -> list[Annotation]:
        """Return the annotation of each <image>. That of a video's frame has the id of its task as its `video`."""
        places = {image: Location(self._file, f"image {image.get('name')!r}") for image in self._root.findall("image")}
        return self._report.read_each(places, lambda image: self._read_image(places[image], image), places.get)

    def read_frames(self, codec: FrameCodec) -> list[Annotation]:
        """Return an annotation for each frame of the tracks' videos, even one that shows no track."""
        by_subset = defaultdict(list)
        for track in self._root.findall("track"):
            by_subset[track.get("subset", self._subset)].append(track)
        ids = [whole_number(track.get("id", "-1"), self._file) for track in chain(*by_subset.values())]
        self._first_id = self._document.shared.get("first_id", 0)
        self._document.shared["first_id"] = self._first_id + max(ids, default=-1) + 1
        return [entry for subset in sorted(by_subset) for entry in self._read_subset(subset, by_subset[subset], codec)]

    def join_videos(self, annotations: list[Annotation], every: int) -> list[Annotation]:
        """Name the video of each frame, and keep every `every`th frame of it once. CVAT's jobs overlap."""
        kept = []
        by_task = defaultdict(list)
        for entry in annotations:
            if type(frame := entry.attributes.get("frame")) is int:  # an attribute of a tag is text
                by_task[entry.attributes["video"], entry.split].append((frame, entry))
            else:
                kept.append(entry)
        job = self._span if self._is_job else None
        for (task_id, _), frames in by_task.items():
            video = self._find_video(task_id, dict(frames))
            earlier = dict(video.frames)
            video.frames |= {frame: (entry, job) for frame, entry in frames if frame not in earlier}
            start = next(iter(video.frames))
            step = every * (math.gcd(*(frame - start for frame in video.frames)) or 1)
            for frame, entry in frames:
                first, first_job = earlier.get(frame, (entry, job))
                if job and first_job and job != first_job:
                    message = f"{entry.place} is left out, since the job of {first.place} has that frame too."
                    self._report.warning("left_out", entry.place, message, "overlap")
                elif (frame - start) % step == 0:
                    # With the first image of the frame, the driver sees that it is annotated twice.
                    attributes = {**entry.attributes, "video": video.name}
                    key = entry.key and f"{video.name}/{entry.key}"
                    kept.append(entry._replace(image=first.image, attributes=attributes, key=key))
        return kept

    def _find_video(self, task_id: str, frames: Mapping[int, Annotation]) -> _Video:
        """Return the video of a task or a job: that of an earlier export, or else a new one with a distinct name."""
        task = self._tasks.get(task_id, self._lone_task)
        source = self._video_file.path if self._video_file else self._source
        name = source or task.findtext("source") or task.findtext("name") or self._file.folder or self._file.stem
        video = _Video(name, self._file, source, task.findtext("created") or "", self._is_job)
        known: list[_Video] = self._document.shared.setdefault("videos", [])
        if same := next((other for other in known if other.is_same(video, frames)), None):
            return same
        if any(other.name == name for other in known):
            video.name = f"{self._file.path}/{task_id}/{name}".replace("//", "/")
        known.append(video)
        return video

    def _read_subset(self, subset: str, tracks: list[Element], codec: FrameCodec) -> list[Annotation]:
        """Return an annotation for each of a subset's frames in which the shapes of all tracks are known."""
        frames = self._find_frames(subset, tracks, codec)
        spans = self._task_spans()
        task_of: dict[int, str] = {}
        for task_id in dict.fromkeys(track.get("task_id", "") for track in tracks):
            task_of |= {frame: task_id for frame in frames if not self._is_project or frame in spans.get(task_id, ())}
        shapes: dict[int, list[tuple[Location, Element, Element]]] = defaultdict(list)
        gaps = {}
        for track in tracks:
            task_id = track.get("task_id", "")
            for frame, shape in self._track_shapes(track, list(frames), spans.get(task_id, range(0)).stop):
                place = Location(self._file, f"track {track.get('id')}, frame {frame}")
                task_of[frame] = task_id
                if shape is None:
                    gaps[frame] = place
                else:
                    shapes[frame].append((place, shape, track))
        leave_out_frames((image for frame, image in frames.items() if frame not in task_of), self._report)
        for place in gaps.values():
            message = (
                f"{place} is not annotated, though the frames around it are, so the frame is left out. Unless it was "
                "deleted, upload the file to CVAT and export it again, which writes the shape of every frame."
            )
            self._report.warning("no_annotation", place, message, "track")

        def read(frame: int) -> Annotation:
            return self._read_frame(task_of[frame], subset, frame, frames.get(frame), shapes[frame])

        numbers = sorted(task_of.keys() - gaps.keys())
        return self._report.read_each(numbers, read, lambda frame: shapes[frame][0][0] if shapes[frame] else self._file)

    def _task_spans(self) -> dict[str | None, range]:
        """Return the frames of a project's tasks. CVAT numbers them on through the tasks of each subset."""
        ends: dict[str | None, int] = defaultdict(int)
        spans = {}
        for task_id, task in self._tasks.items():
            start, size = (whole_number(task.findtext(name) or "0", self._file) for name in ("start_frame", "size"))
            first = ends[subset := task.findtext("subset")]
            ends[subset] += start + size * _read_step(task.findtext("frame_filter"))
            spans[task_id] = range(first, ends[subset])
        return spans

    def _find_frames(self, subset: str, tracks: list[Element], codec: FrameCodec) -> dict[int, File]:
        """Return a subset's frames by number: images such as frame_000000.png, or else those of the video."""
        named = ((_FRAME.fullmatch(image.stem), image) for image in self._document.images.files)
        images = [(int(found[1]), image) for found, image in named if found]
        texts = (shape.get("frame", "") for track in tracks for shape in track if images and not _is_outside(shape))
        shown = (self._find_frame(subset, whole_number(text, self._file)) for text in texts if text)
        span = self._span
        frames = {}
        if sample := next(filter(None, shown), None):
            frames = dict(sorted((pair for pair in images if pair[1].folder == sample.folder), key=itemgetter(0)))
        elif video := self._find_video_file():
            self._video_file = video
            whole = video_frames(video, codec)
            is_whole = span is not None and not self._is_job and not span.start and self._step == 1
            if span and (span.stop > len(whole) or (is_whole and span.stop != len(whole))):
                raise DataError(
                    f"{video} has {len(whole)} frames, but {self._file} is for {span.stop}. Use the video that "
                    "was annotated, or export with 'Save images'."
                )
            frames = {number: whole[number] for number in (span or range(len(whole)))[:: self._step]}
        self._report.account_for(*frames.values())
        return {number: image for number, image in frames.items() if not self._is_job or span is None or number in span}

    def _find_video_file(self) -> File | None:
        """Return the video that the file names or is named after, or else the only one beside it."""
        videos = [] if self._is_project else video_files(self._document.files)
        named = [video for video in videos if video.name == self._source or video.stem == self._file.stem]
        beside = [video for video in named or videos if video.folder == self._file.folder]
        alone = videos if self._document.is_alone else []
        video = single_file(beside or named or alone, f"the video of {self._file}", "Name the two files alike.")
        self._report.account_for(video)
        return video

    def _track_shapes(self, track: Element, frames: list[int], task_end: int) -> Iterator[tuple[int, Element | None]]:
        """Yield a track's shape in each frame that shows it, or None where that is not known.

        CVAT writes every frame but those that were deleted. Other tools write only keyframes. In a project, the frames
        from `task_end` on are another video's.
        """
        place = Location(self._file, f"track {track.get('id')}")
        given = {whole_number(shape.get("frame", ""), place): shape for shape in track if shape.tag != "attribute"}
        for frame, following in pairwise([*sorted(given), task_end if self._is_project else sys.maxsize]):
            if _is_outside(shape := given[frame]):
                continue
            yield frame, shape
            for between in frames[bisect_right(frames, frame) : bisect_left(frames, following)]:
                share = (between - frame) / (following - frame)
                yield between, _interpolated(shape, given.get(following, shape), share, place)

    def _read_image(self, place: Location, element: Element) -> Annotation:
        name = element.get("name", "")
        subset = element.get("subset", self._subset)
        split = self._split_of(subset, place)
        image = self._document.images.require([name], f"{self._file.folder}/images/{subset}".strip("/"), split, place)
        tags = element.findall("tag")
        shapes = [child for child in element if child.tag != "tag" and not _is_outside(child)]
        placed = [(Location(self._file, f"{place.record}, shape {n}"), shape) for n, shape in enumerate(shapes, 1)]
        drawn = self._read_shapes([(at, shape, shape) for at, shape in placed])
        attributes: dict[str, Any] = {name: value for tag in tags for name, value in _read_attributes(tag).items()}
        task_id = element.get("task_id", "")
        is_video = self._tasks.get(task_id, self._lone_task).findtext("mode") == "interpolation"
        if is_video and (frame := _FRAME.match(name)):
            attributes |= {"video": task_id, "frame": int(frame[1])}
        labels = [_read_label(tag, place) for tag in tags]
        size = stated_size(element.get("height"), element.get("width"), place)
        return Annotation(image, place, drawn, labels, attributes, split, size)

    def _read_frame(
        self, task_id: str, subset: str, frame: int, image: File | None, shapes: list[tuple[Location, Element, Element]]
    ) -> Annotation:
        place = shapes[0][0] if shapes else Location(self._file, f"frame {frame}")
        if image is None:
            raise DataError(
                f"{place} has no image frame_{frame:06d}. Export with 'Save images', or put the whole video beside it."
            ).about("missing_image")
        drawn = []
        for shape in self._read_shapes(shapes):
            ids = track_ids(whole_number(str(shape.attributes["track_id"]), place), self._first_id)
            drawn.append(shape._replace(attributes={**shape.attributes, **ids}))
        size = None
        if len(self._sizes) == 1:  # a project's videos may have several
            size = stated_size(self._sizes[0].findtext("height"), self._sizes[0].findtext("width"), place)
        attributes = {"video": task_id, "frame": frame}
        return Annotation(image, place, drawn, (), attributes, self._split_of(subset, place), size, key=image.name)

    def _read_shapes(self, entries: list[tuple[Location, Element, Element]]) -> list[Shape]:
        """Parse shapes. In CVAT, one that is labelled background cuts a hole into those on lower layers."""
        shapes = self._report.read_all(entries, lambda entry: _read_shape(*entry, self._report), lambda entry: entry[0])
        layers = [(number(shape.attributes.get("z_order", "0"), shape.place), shape) for shape in shapes]
        return cut_holes(layers, lambda shape: shape.label == "background")

    def _find_frame(self, subset: str, frame: int) -> File | None:
        near = f"{self._file.folder}/images/{subset}".strip("/").removesuffix("/default")
        try:
            return self._document.images.find_any_suffix(f"frame_{frame:06d}", near, self._split_of(subset, self._file))
        except DataError as error:
            message = f"{self._file}: {error}. Keep one, or {self._document.images.remedy}."
            raise DataError(message).about("missing_image") from None

    def _split_of(self, subset: str, place: object) -> str | None:
        if self._document.is_split_given or subset.lower() in ("", "default"):
            return self._document.split
        if not is_split_name(name := standard_name(re.sub(r"[\s-]+", "_", subset))):
            raise DataError(f"{place} is in the subset {subset!r}. Name it with letters, digits and _.")
        return name


def _interpolated(first: Element, second: Element, share: float, place: Location) -> Element | None:
    """Return the shape between two keyframes as CVAT has it. For most outlines that is not known here."""
    if "0" in (first.get("keyframe"), second.get("keyframe")) and first is not second:
        return None
    shape = copy.deepcopy(first)
    if "keyframe" in shape.attrib:
        shape.set("keyframe", "0")
    if first is second:
        return shape
    if first.tag != second.tag or first.tag not in _MOVING:
        return None
    for name in _MOVING[first.tag]:
        start, stop = (number(keyframe.get(name, "0"), place) for keyframe in (first, second))
        change = (stop - start + 180) % 360 - 180 if name == "rotation" else stop - start
        shape.set(name, repr(start + change * share))
    return shape


def _read_shape(place: Location, shape: Element, owner: Element, report: Reporter) -> Shape:
    """Parse a shape. `owner` has the label and the group: it is the shape itself, or its track."""

    def numbers(*names: str) -> list[float]:
        return [number(shape.get(name, ""), f"{place}, {name}") for name in names]

    degrees = number(shape.get("rotation", "0"), place) % 360
    names = []
    kind: ShapeKind
    outline: Any
    if shape.tag == "box":
        kind = "turned_box" if degrees else "box"
        outline = turned_box(*numbers("xtl", "ytl", "xbr", "ybr"), degrees)  # type: ignore[call-arg]
    elif shape.tag == "ellipse":
        kind = "polygon"
        outline = ellipse(*numbers("cx", "cy", "rx", "ry"), degrees)  # type: ignore[call-arg]
    elif shape.tag == "mask":
        kind = "mask"
        outline = partial(_decode_mask, dict(shape.attrib), place)
    elif shape.tag == "skeleton":
        kind = "pose"
        outline = {_read_label(point, place): _read_keypoint(point, place) for point in shape.findall("points")}
        names = list(outline)
    elif shape.tag == "cuboid":
        report.warning("bad_annotation", place, f"{place} is a cuboid, and becomes the box around it.", "cuboid")
        xs, ys = (numbers(*(axis + corner for corner in _CUBOID_CORNERS)) for axis in "xy")
        kind = "box"
        outline = corners(min(xs), min(ys), max(xs), max(ys))
    elif shape.tag in _KINDS:
        outline = _read_points(shape, place)
        kind = "point" if shape.tag == "points" and len(outline) == 1 else _KINDS[shape.tag]
    else:
        raise DataError(f"{place} is a <{shape.tag}>, which is no shape of CVAT's. Take it out.")
    attributes: dict[str, Any] = {key: Cell(shape.attrib[key]) for key in _KEPT_ATTRIBUTES if key in shape.attrib}
    if owner is not shape:
        attributes["track_id"] = whole_number(owner.get("id", "-1"), place)
    group = None if owner.get("group_id", "0") == "0" else owner.attrib["group_id"]
    attributes |= _read_attributes(owner) | _read_attributes(shape) | ({"group_id": Cell(group)} if group else {})
    is_part = owner is shape  # a track is a whole object, even in a group with others of its class
    return Shape(kind, _read_label(owner, place), outline, place, group if is_part else None, attributes, names)


def _is_outside(shape: Element) -> bool:
    points = shape.findall("points") if shape.tag == "skeleton" else []
    return shape.get("outside") == "1" or (bool(points) and all(map(_is_outside, points)))


def _read_label(element: Element, place: Location) -> str:
    if not (label := plain_name(element.get("label", ""))):
        raise DataError(f"{place} has a <{element.tag}> without a label. Give it one, or take it out.")
    return label


def _read_attributes(element: Element) -> dict[str, Cell]:
    return {child.get("name", ""): Cell((child.text or "").strip()) for child in element.findall("attribute")}


def _read_step(frame_filter: str | None) -> int:
    step = re.search(r"step=(\d+)", frame_filter or "")
    return max(int(step[1]), 1) if step else 1


def _read_points(shape: Element, place: Location) -> list[tuple[float, float]]:
    pairs = [pair.split(",") for pair in shape.get("points", "").strip().rstrip(";").split(";")]
    if any(len(pair) != 2 for pair in pairs):
        raise DataError(f"{place}: its points are not x,y;x,y. Correct it, or take it out.")
    return [(number(x, place), number(y, place)) for x, y in pairs]


def _read_keypoint(point: Element, place: Location) -> tuple[float, float, int]:
    visibility = 0 if _is_outside(point) else 1 if point.get("occluded") == "1" else 2
    return *_read_points(point, place)[0], visibility


def _decode_mask(fields: dict[str, str], place: Location, size: Size) -> Patch:
    """Decode a mask, whose runs go row by row through its box and begin with the background."""
    left, top, width, height = (whole_number(fields.get(name, ""), f"{place}, {name}") for name in _MASK_BOX)
    runs = [whole_number(run, f"{place}, rle") for run in fields.get("rle", "").split(",")]
    if min(*runs, width, height) < 0 or sum(runs) != width * height or width * height > 4 * size[0] * size[1]:
        message = f"{place}: its runs cover {sum(runs)} pixels, but its box is {width}x{height}"
        raise DataError(f"{message} on an image of {size[1]}x{size[0]}. Export it again.").about("bad_mask")
    return placed_mask((np.arange(len(runs)) % 2).astype(np.uint8).repeat(runs).reshape(height, width), left, top, size)


def _read_skeleton(svg: str) -> Iterator[tuple[str, str]]:
    """Return the pairs of keypoint names that a skeleton's SVG joins."""
    elements = [dict(re.findall(r'data-([\w-]+)="([^"]*)"', element)) for element in svg.split("<")]
    nodes = (element for element in elements if {"node-id", "label-name"} <= element.keys())
    names = {node["node-id"]: plain_name(node["label-name"]) for node in nodes}
    edges = ((element.get("node-from"), element.get("node-to")) for element in elements)
    return ((names[start], names[end]) for start, end in edges if start in names and end in names)


_FORMAT = DocumentFormat("XML file of CVAT", (".xml",), _MARK, _parse)
DATASETS = {"cvat": _FORMAT.declare("boxes, masks, keypoints, rotated boxes, labels")}
