"""YouTube-VIS and OVIS: a JSON file like COCO's, in which an annotation is a track with an entry for each frame."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial

import msgspec

from hfvision.errors import DataError
from hfvision.formats.coco.objects import parse_segmentation
from hfvision.formats.common import limits
from hfvision.formats.common.class_names import distinct_names
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, Fit, by_text, excerpt, has_all
from hfvision.formats.common.images import RowImage, Sample, fixed_columns, image_files
from hfvision.formats.common.objects import Coordinate, ObjectFields, box_object
from hfvision.formats.common.pairs import ImageFinder
from hfvision.formats.common.parsers import read_json
from hfvision.formats.common.records import Contents
from hfvision.formats.common.report import Location
from hfvision.formats.common.splits import PathOption
from hfvision.formats.common.videos import Every, TrackedFrames
from hfvision.shards.schema import mask_fields

_MARK = r'"(file_names|segmentations)"\s*:'


class _Video(msgspec.Struct):
    id: int
    file_names: list[str]
    height: int
    width: int


class _Track(msgspec.Struct):
    id: int
    video_id: int
    category_id: int
    segmentations: list[msgspec.Raw]
    bboxes: list[tuple[Coordinate, Coordinate, Coordinate, Coordinate] | None]
    areas: list[float | None] = []
    iscrowd: int = 0


class _Category(msgspec.Struct):
    id: int
    name: str


class _Document(msgspec.Struct):
    videos: list[_Video]
    categories: list[_Category]
    annotations: list[_Track] | None = None


def read(files: FileTree, *, ann_file: PathOption = None, every: Every = 1) -> Contents:
    """Read the frames of the videos that the JSON files have tracks for."""
    usual = (file for file in files if file.suffix == ".json" and has_all(excerpt(file), _MARK))
    found = files.annotation_files(ann_file, usual, lambda file: files.split_of(file.path))
    if not (documents := {file: read_json(file, _Document, limits.COCO_JSON) for file in found}):
        raise DataError(f"{files.root} holds no .json file with videos. Check data_dir, or name it with ann_file.")
    listed = (category for document in documents.values() for category in document.categories)
    categories = dict(sorted({category.id: category.name for category in listed}.items()))
    labels = {category: label for label, category in enumerate(categories)}
    images = ImageFinder(image_files(files), files.report, None)
    tracked = TrackedFrames(files, mask_fields())
    seen: dict[Hashable, Location] = {}
    for file, document in documents.items():
        files.report.account_for(file)
        if any(categories[category.id] != category.name for category in document.categories):
            raise DataError(f"{file} numbers its categories otherwise than the other files. Name one with ann_file.")
        if not document.annotations:
            files.report.warning("left_out", file, f"{file} has no annotations, so its videos are left out.")
            continue
        tracks = defaultdict(list)
        for track in document.annotations:
            tracks[track.video_id].append(track)
        for video in document.videos:
            place = Location(file, f"video {video.id}")
            with files.report.catching("bad_annotation", place):
                video_tracks = tracks.pop(video.id, [])
                _check_tracks(video_tracks, video, labels, file)
                frames = [images.require([name], file.folder, found[file], place) for name in video.file_names]
                for mark in ((file, video.id), *((found[file], frame) for frame in frames[:1])):
                    if (first := seen.setdefault(mark, place)) is not place:
                        raise DataError(f"{place} has the id or the frames of {first}. Keep one, or name one ann_file.")
                size = video.height, video.width
                samples = [(n, Sample(frame, fixed_columns(), size, str(place))) for n, frame in enumerate(frames)]
                name = frames[0].folder.rpartition("/")[2] if frames else ""
                highest_id = max((track.id for track in video_tracks), default=0)
                files.report.account_for(*frames)
                read_objects = partial(_objects_of, video_tracks, labels, file)
                tracked.add_video(name, found[file], samples[::every], read_objects, highest_id)
        for video_id in tracks:
            files.report.error("missing_image", file, f"{file} has tracks of video {video_id}, which it lacks. Add it.")
    return tracked.contents(distinct_names(categories.values(), files.root, files.report), category_ids=tuple(labels))


def _check_tracks(tracks: Sequence[_Track], video: _Video, labels: Mapping[int, int], file: File) -> None:
    count = len(video.file_names)
    uses = Counter(track.id for track in tracks)
    for track in tracks:
        if uses[track.id] > 1:
            raise DataError(f"{file}, video {video.id} has the annotation {track.id} twice. Give each its own id.")
        if {len(track.segmentations), len(track.bboxes), len(track.areas) or count} != {count}:
            raise DataError(f"{file}, annotation {track.id} needs an entry for each of {count} frames. Correct it.")
        if track.category_id not in labels:
            raise DataError(f"{file}, annotation {track.id} has the unknown category {track.category_id}. Add that.")


def _objects_of(
    tracks: Sequence[_Track], labels: Mapping[int, int], file: File, frame: int, image: RowImage
) -> Iterator[ObjectFields]:
    """Yield the object of each track that the frame shows. A missing box is measured from the mask."""
    for track in tracks:
        try:
            mask = parse_segmentation(track.segmentations[frame], image.size)
        except (ValueError, msgspec.DecodeError) as error:
            raise DataError(f"{file}, annotation {track.id}, frame {frame}: {error}. Correct it.") from None
        box: Sequence[float] | None = track.bboxes[frame]
        if box is None and (measured := mask.measure(image.size)) and measured[1]:
            box = measured[0]
        if box is None:
            continue
        left, top, width, height = box
        fields = {"track_id": track.id, "iscrowd": track.iscrowd, "polygons": mask.polygons, "rle": mask.rle}
        area = {"area": track.areas[frame]} if track.areas and track.areas[frame] is not None else {}
        yield box_object((left, top, left + width, top + height), labels[track.category_id], **fields, **area)


DATASETS = {"youtube_vis": Declaration(read, "masks with tracks", sniff=by_text(".json", _MARK, fit=Fit.DATASET))}
