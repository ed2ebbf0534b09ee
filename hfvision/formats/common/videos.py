"""What the formats of video share: a file's frames as images, the frames that count, and track ids."""

import io
import os
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from datasets import Value

from hfvision.data.metainfo import with_classes
from hfvision.errors import DataError
from hfvision.formats.common.file import Derived, File
from hfvision.formats.common.file_tree import FileTree
from hfvision.formats.common.images import RowImage, Sample, encode_png, image_contents
from hfvision.formats.common.objects import ObjectFields, detection_features, object_column
from hfvision.formats.common.records import Contents
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.splits import group_by_split
from hfvision.shards.schema import Row
from hfvision.shards.writer import encode_jpeg

Every = Annotated[int, msgspec.Meta(ge=1)]
FrameCodec = Literal["jpeg", "png"]

_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".mts")
# FFmpeg goes by a file's content, and some of its formats are lists of other files and of URLs.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,asf"}
_WITH_EXACT_TIMES = ("mov", "matroska")
_TRACK_FIELDS = {"track_id": Value("int64"), "source_track_id": Value("int64")}
_PIXELS_PER_BYTE = {"jpeg": 3, "png": 0.7}


def video_files(files: Iterable[File]) -> list[File]:
    return [file for file in files if file.suffix in _SUFFIXES]


@dataclass(frozen=True, eq=False)
class _Video:
    """`times` has each frame's time, in the order of showing, and `keyframes` the numbers of those to seek to.

    Both are empty if the container does not tell them exactly. Frames are then counted from the start.
    """

    file: File
    times: list[int]
    keyframes: list[int]


def video_frames(file: File, codec: FrameCodec) -> list[File]:
    """List a video's frames in the order in which they are shown, as CVAT numbers them. Nothing is decoded."""
    with _explain_errors(file), _open(file) as container:
        stream = container.streams.video[0]
        shown = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
        packets = [(packet.pts, packet.is_keyframe) for packet in shown]
        nbytes = int(stream.width * stream.height / _PIXELS_PER_BYTE[codec])
        times = {time for time, _ in packets} - {None}
        if container.format.name.startswith(_WITH_EXACT_TIMES) and len(times) == len(packets):
            video = _Video(file, sorted(times), [n for n, (_, is_key) in enumerate(sorted(packets)) if is_key])
        else:
            video = _Video(file, [], [])
        if not packets:
            raise EOFError("it has no frame")
    names = (f"/frame_{number:06d}.{'jpg' if codec == 'jpeg' else 'png'}" for number in range(len(packets)))
    return [
        File(
            file.path + name, file.location + name, nbytes, file.changed, Derived(partial(_read_frame, video, n, codec))
        )
        for n, name in enumerate(names)
    ]


def _read_frame(video: _Video, number: int, codec: FrameCodec) -> bytes:
    try:
        with _explain_errors(video.file):
            frame = _decoder(video, os.getpid(), threading.get_ident()).frame(number)
            pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
    except DataError:
        _decoder.cache_clear()
        raise
    return encode_jpeg(pixels) if codec == "jpeg" else encode_png(pixels)


class _Decoder:
    """Goes on from the last frame that it gave, so that a video which is read in order is decoded once."""

    def __init__(self, video: _Video) -> None:
        self._video = video
        self._next = 0
        self._start()

    def frame(self, number: int) -> Any:
        """Decode the frame of that number, and seek only if that is quicker than going on."""
        times = self._video.times
        keyframes = self._video.keyframes
        key = keyframes[found - 1] if (found := bisect_right(keyframes, number)) else 0
        if key > self._next or (number < self._next and key):
            self._container.seek(times[key], stream=self._container.streams.video[0])
            self._frames = self._container.decode(video=0)
        elif number < self._next:
            self._start()
        for frame in self._frames:
            self._next += 1
            if frame.pts >= times[number] if times else self._next > number:
                self._next = number + 1
                if not frame.is_corrupt and (not times or frame.pts == times[number]):
                    return frame
                break
        raise EOFError(f"its frame {number} cannot be decoded")

    def _start(self) -> None:
        self._container = _open(self._video.file)
        self._frames = self._container.decode(video=0)
        self._next = 0


@lru_cache(4)
def _decoder(video: _Video, process: int, thread: int) -> _Decoder:
    return _Decoder(video)


def _open(file: File) -> Any:
    import av

    source = io.BytesIO(file.read()) if file.member else file.location
    return av.open(source, "r", options=_OPTIONS, metadata_errors="ignore")


@contextmanager
def _explain_errors(file: File) -> Iterator[None]:
    if find_spec("av") is None:
        raise ImportError(f'{file} is a video, which needs PyAV. Run: pip install "hfvision[video]"')
    import av

    try:
        yield
    except (av.FFmpegError, EOFError, IndexError) as error:
        message = f"{file} is no video, or is damaged: {error}. Replace it, or take it out."
        raise DataError(message).about("unreadable_image", file) from None


def numbered_frames(images: Iterable[File]) -> dict[str, dict[int, File]]:
    """Map each folder to its images whose names are numbers, in rising order."""
    folders = defaultdict(list)
    for image in images:
        if image.stem.isdecimal() and len(image.stem) < 19:
            folders[image.folder].append((int(image.stem), image))
    return {folder: dict(sorted(frames, key=lambda frame: frame[0])) for folder, frames in folders.items()}


def leave_out_frames(frames: Iterable[File], report: Reporter) -> None:
    """Report frames that nobody has annotated. They may show objects, so they cannot be kept as backgrounds."""
    for frame in frames:
        report.warning("no_annotation", frame, f"The frame {frame} is not annotated, so it is left out.", "frame")


class TrackedFrames:
    """Collects the frames of videos. The tracks of each video get ids that follow those of the video before it."""

    def __init__(self, files: FileTree, fields: Mapping[str, Any]) -> None:
        self._files = files
        self._fields = _TRACK_FIELDS | dict(fields)
        self._samples: list[tuple[str | None, Sample]] = []
        self._names: set[tuple[str | None, str]] = set()
        self._first_id = 0

    def add_video(
        self,
        name: str,
        split: str | None,
        frames: Sequence[tuple[int, Sample]],
        read: Callable[[int, RowImage], Iterable[ObjectFields]],
        highest_id: int,
    ) -> None:
        """Add the numbered frames. `read` gives the objects of one, each with the source's `track_id`."""
        while (split, name) in self._names:
            name += "_"
        self._names.add((split, name))
        first_id = self._first_id
        self._first_id += highest_id + 1

        def columns(number: int, image: RowImage) -> Row:
            objects = [found | track_ids(found["track_id"], first_id) for found in read(number, image)]
            return object_column(objects, self._fields) | {"video": name, "frame": number}

        for number, sample in frames:
            key = f"{name}/{sample.image.name}"
            self._samples.append((split, sample._replace(columns=partial(columns, number), key=key)))

    def contents(self, classes: Sequence[str], **facts: Any) -> Contents:
        remedy = "Put each video into the folder of a split."
        splits = group_by_split(self._samples, lambda sample: sample.image, remedy, self._files.report)
        columns = detection_features(classes, self._fields) | {"video": Value("string"), "frame": Value("int64")}
        return image_contents(self._files, with_classes("detection", classes, **facts), splits, columns)


def track_ids(source_id: int, first_id: int) -> dict[str, int]:
    """Return the two ids of an object. One below 0 is in no track."""
    return {"track_id": source_id + first_id if source_id >= 0 else -1, "source_track_id": source_id}
