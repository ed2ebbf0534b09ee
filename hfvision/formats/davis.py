"""DAVIS and YouTube-VOS: a folder of frames for each video, and one of masks whose values are the ids of tracks."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import msgspec

from hfvision.errors import DataError
from hfvision.formats.common.annotations import ONE_CLASS
from hfvision.formats.common.class_names import plain_name
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, by_paths
from hfvision.formats.common.images import RowImage, Sample, fixed_columns, image_files
from hfvision.formats.common.mask_files import MaskPixels, read_mask
from hfvision.formats.common.masks import mask_values
from hfvision.formats.common.objects import ObjectFields, instance_objects
from hfvision.formats.common.parsers import read_json, read_lines
from hfvision.formats.common.records import Contents
from hfvision.formats.common.splits import split_of
from hfvision.formats.common.videos import Every, TrackedFrames, leave_out_frames, numbered_frames
from hfvision.shards.schema import mask_fields

_MASK_FOLDER = re.compile(r"(.*?)\bannotations\w*/((?:[^/]+/)?([^/]+))", re.IGNORECASE)
_VOID = 255
_HIGHEST_ID = 2**16 - 1


class _Track(msgspec.Struct):
    category: str = ONE_CLASS
    frames: list[str] = []


class _Video(msgspec.Struct):
    objects: dict[int, _Track] = {}


class _Meta(msgspec.Struct):
    videos: dict[str, _Video]


def read(files: FileTree, *, ann_dir: str | None = None, every: Every = 1) -> Contents:
    """Read each video's annotated frames, with an object for each track in their masks."""
    folders = numbered_frames(image_files(files))
    by_lower = {folder.lower(): frames for folder, frames in folders.items()}
    within = "" if ann_dir is None else f"{files.folder_option('ann_dir', ann_dir).path}/"
    inside = (folder for folder in folders if f"{folder}/".startswith(within))
    places = list(filter(None, map(_MASK_FOLDER.fullmatch, inside)))
    if not places:
        raise DataError(f"{files.root} holds no masks such as Annotations/VIDEO/00000.png. Check data_dir.")
    metas = {file.folder: read_json(file, _Meta) for file in files.named("meta.json")}
    videos = (video for meta in metas.values() for video in meta.videos.values())
    categories = {plain_name(track.category) for video in videos for track in video.objects.values()}
    classes = sorted(categories) or [ONE_CLASS]
    listed = _listed_splits(files)
    tracked = TrackedFrames(files, mask_fields())
    seen: dict[tuple[str, str], str] = {}
    for place in places:
        folder = place[0]
        root, inner, name = place.groups()
        if (first := seen.setdefault((root, name), folder)) != folder:
            raise DataError(f"{files.root} has masks of {name} in {first} and in {folder}. Choose one with ann_dir.")
        masks = folders[folder]
        frames = by_lower.get(f"{root}jpegimages/{inner}".lower(), {})
        files.report.account_for(*masks.values(), *frames.values())
        for mask in (mask for number, mask in masks.items() if number not in frames):
            files.report.error("missing_image", mask, f"{mask} has no frame in JPEGImages. Add it, or take this out.")
        labels = None
        if (meta := metas.get(root.rstrip("/"))) and name in meta.videos:
            labels = {n: classes.index(plain_name(track.category)) for n, track in meta.videos[name].objects.items()}
            masks = _whole_masks(masks, meta.videos[name])
        elif len(classes) > 1:
            labels = {}
        leave_out_frames((frame for number, frame in frames.items() if number not in masks), files.report)
        samples = [(n, Sample(frames[n], fixed_columns(), mask=mask)) for n, mask in masks.items() if n in frames]
        split = listed.get(name) or files.split_of(root)
        tracked.add_video(name, split, samples[::every], _VideoMasks(masks, labels).objects, _HIGHEST_ID)
    return tracked.contents(classes)


def _whole_masks(masks: dict[int, File], video: _Video) -> dict[int, File]:
    """Keep only the first mask if each shows just the objects that enter there, as in YouTube-VOS's `valid`."""
    firsts = {min(track.frames) for track in video.objects.values() if track.frames}
    listed = {frame for track in video.objects.values() for frame in track.frames}
    has_only_firsts = {mask.stem for mask in masks.values()} <= firsts < listed
    return {min(masks): masks[min(masks)]} if has_only_firsts else masks


def _listed_splits(files: FileTree) -> dict[str, str]:
    """Read which split each video is in. DAVIS has lists for each year, of which the latest count."""
    splits: dict[str, str] = {}
    for file in (file for file in files if file.suffix == ".txt" and "imagesets/" in file.path.lower()):
        files.report.account_for(file)
        if (split := split_of(file.stem)) not in (None, "trainval"):
            # In the lists of 2016, a line has the paths of a frame and of its mask.
            paths = (line.text.split()[0] for line in read_lines(file))
            splits |= {path.split("/")[-2] if "/" in path else path: split for path in paths}
    return splits


@dataclass
class _VideoMasks:
    """The masks of one video, by frame. `labels` has the class of each track, if meta.json tells them."""

    masks: Mapping[int, File]
    labels: Mapping[int, int] | None

    @cached_property
    def _starts_black_and_white(self) -> bool:
        return _is_black_and_white(read_mask(self.masks[min(self.masks)]))

    def objects(self, frame: int, image: RowImage) -> Iterator[ObjectFields]:
        mask = read_mask(file := self.masks[frame], image)

        def describe(value: int) -> ObjectFields | None:
            # The masks of 2016 have one object, in white. In a video with other ids, that value is void.
            track = 1 if value == _VOID and _is_black_and_white(mask) and self._starts_black_and_white else value
            if track == _VOID:
                return {"category": 0, "track_id": -1, "iscrowd": 1}
            if track and self.labels is not None and track not in self.labels:
                raise DataError(f"{file} has the object {track}, which meta.json does not list. Add it there.")
            return {"category": self.labels[track] if self.labels else 0, "track_id": track} if track else None

        return instance_objects(mask_values(mask, file), describe)


def _is_black_and_white(mask: MaskPixels) -> bool:
    return min(mask.colors.get(_VOID, [_VOID])) == _VOID and bool(((mask.values == 0) | (mask.values == _VOID)).all())


_SNIFF = by_paths(r"/annotations\w*/.+/\d+\.png$", r"/jpegimages/.+/\d+\.jpe?g$")
DATASETS = {
    "davis": Declaration(read, "masks with tracks", sniff=_SNIFF, format="davis", passes_over="scribbles/"),
    "youtube_vos": Declaration(read, "masks with tracks", sniff=_SNIFF, format="davis"),
}
