"""MOTChallenge's sequences: frames or a video, and a line in gt.txt for each box. Frames and pixels count from 1."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from datasets import Value

from hfvision.errors import DataError
from hfvision.formats.common.class_names import ClassesOption, given_classes, read_class_names
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, by_paths
from hfvision.formats.common.images import RowImage, Sample, fixed_columns, image_files
from hfvision.formats.common.objects import ObjectFields, box_object
from hfvision.formats.common.parsers import Line, number, read_lines, read_text, whole_number
from hfvision.formats.common.records import Contents
from hfvision.formats.common.videos import (
    Every,
    FrameCodec,
    TrackedFrames,
    leave_out_frames,
    numbered_frames,
    video_files,
    video_frames,
)
from hfvision.window import Size

_CLASSES = (
    *("pedestrian", "person_on_vehicle", "car", "bicycle", "motorbike", "non_mot_vehicle", "static_person"),
    *("distractor", "occluder", "occluder_on_ground", "occluder_full", "reflection", "crowd"),
)
_COLUMNS_OF_2015 = 10  # the last three are a place in the world


def read(
    files: FileTree, *, classes: ClassesOption = None, every: Every = 1, frame_codec: FrameCodec = "jpeg"
) -> Contents:
    """Read the annotated frames of each sequence that has a gt.txt."""
    if not (truths := files.named("gt.txt")):
        raise DataError(f"{files.root} holds no gt.txt. Give each sequence a folder with gt/gt.txt and img1.")
    listed = {read_class_names(file, files.report) for file in files.named("labels.txt")}
    if not (names := given_classes(files, classes)) and len(listed) > 1:
        raise DataError(f"The files labels.txt in {files.root} differ. Make them the same, or give classes.")
    names = names or next(iter(listed), ())
    folders = numbered_frames(image_files(files))
    infos = {file.folder: file for file in files.named("seqinfo.ini")}
    videos = video_files(files)
    tracked = TrackedFrames(files, {"visibility": Value("float64")})
    highest_label = 0
    for truth in truths:
        with files.report.catching("bad_annotation", truth):
            folder = truth.folder.rpartition("/")[0] if truth.folder_name == "gt" else truth.folder
            frames = folders.get(f"{folder}/img1".lstrip("/")) or folders.get(folder)
            if not frames:
                files.report.account_for(video := _find_video(videos, folder, truth))
                frames = dict(enumerate(video_frames(video, frame_codec), 1))
            files.report.account_for(*frames.values())
            size = _stated_size(info := infos.get(folder), len(frames))
            rows = _read_rows(truth, frames, names)
            objects = [found for of_frame in rows.values() for _, found in of_frame]
            highest_label = max([highest_label, *(found["category"] for found in objects)])
            sample = partial(Sample, columns=fixed_columns(), declared=size, declared_in=str(info), annotation=truth)
            samples = [
                (n, sample(frames[n], place_of=[line for line, _ in rows.get(n, ())].__getitem__))
                for n in _annotated_frames(rows, frames, files)[::every]
            ]
            parent, _, name = folder.rpartition("/")
            split = files.split_of(parent) or files.split_of(name)  # val/train_station is no training data
            highest_id = max((found["track_id"] for found in objects), default=0)
            tracked.add_video(name or files.root.name, split, samples, partial(_objects_of, rows), highest_id)
    return tracked.contents(names or (_CLASSES if highest_label else _CLASSES[:1]))


def _objects_of(rows: Mapping[int, Sequence[tuple[Line, ObjectFields]]], frame: int, _: RowImage) -> list[ObjectFields]:
    return [found for _, found in rows.get(frame, ())]


def _find_video(videos: Sequence[File], folder: str, truth: File) -> File:
    found = [video for video in videos if folder in (video.folder, f"{video.folder}/{video.stem}".lstrip("/"))]
    if len(found) != 1:
        problem = f"{found[0]} and {found[1]}" if found else "neither img1/000001.jpg nor a video"
        raise DataError(f"The sequence of {truth} has {problem}. Give it frames, or one video.").about("missing_image")
    return found[0]


def _stated_size(info: File | None, count: int) -> Size | None:
    """Return the size of the frames in a seqinfo.ini, which must agree with their `count`."""
    entries = re.findall(r"^[ \t]*(\w+)[ \t]*=[ \t]*(\d{1,18})", read_text(info).lower() if info else "", re.MULTILINE)
    stated = {name: int(value) for name, value in entries}
    if (length := stated.get("seqlength", count)) != count:
        raise DataError(f"{info} states {length} frames, but there are {count}. Use the frames that were annotated.")
    return (stated["imheight"], stated["imwidth"]) if stated.get("imheight") and stated.get("imwidth") else None


def _read_rows(
    truth: File, frames: Mapping[int, File], names: Sequence[str]
) -> dict[int, list[tuple[Line, ObjectFields]]]:
    """Parse a gt.txt into the objects of each frame, each with its line."""
    if 0 in frames:
        raise DataError(f"{frames[0]} is numbered from 0, but {truth} counts frames from 1. Rename the frames.")
    rows = defaultdict(list)
    classes = len(names or _CLASSES)
    for line in read_lines(truth):
        if not (text := line.text.rstrip(",; \t")):
            continue
        # Beside another separator, a comma is a decimal one.
        cells = text.split(";" if ";" in text else None if re.search(r"\d\s+[-\d]", text) else ",")
        if len(cells) < 6:
            raise DataError(f"{line} has {len(cells)} values, not a frame, an id and a box. Correct it.")
        frame, track = (whole_number(cell, line) for cell in cells[:2])
        left, top, width, height, *more = (number(cell, line) for cell in cells[2:])
        has_class = len(cells) > 7 and more[1] != -1 and (len(cells) < _COLUMNS_OF_2015 or len(names) > 1)
        label = whole_number(cells[7], line) - 1 if has_class else 0
        if frame not in frames:
            raise DataError(
                f"{line} is for frame {frame}, of {len(frames)} from 1. Use the frames that were annotated."
            )
        if not 0 <= label < classes:
            raise DataError(f"{line} has the class {label + 1}, of {classes} from 1. Name them all with classes.")
        fields = {"track_id": track, "iscrowd": int(more[:1] == [0]), "visibility": more[2] if len(more) == 3 else -1.0}
        rows[frame].append((line, box_object((left - 1, top - 1, left - 1 + width, top - 1 + height), label, **fields)))
    return rows


def _annotated_frames(rows: Mapping[int, object], frames: Mapping[int, File], files: FileTree) -> list[int]:
    """List the frames from the first to the last that has a box, in the steps in which they were annotated."""
    first = min(rows, default=1)
    step = math.gcd(*(frame - first for frame in rows)) or 1
    annotated = range(first, max(rows, default=0) + 1, step)
    leave_out_frames((file for frame, file in frames.items() if frame not in annotated), files.report)
    return [frame for frame in annotated if frame in frames]


_SNIFF = by_paths(r"/gt/gt\.txt$")
DATASETS = {"mot": Declaration(read, "boxes with tracks", sniff=_SNIFF, passes_over=r"(^|/)(det|seqmaps)/")}
