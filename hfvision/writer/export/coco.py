"""COCO: a folder of images and a JSON file for each split."""

import itertools
import json
from collections.abc import Iterator, Sequence
from numbers import Integral
from pathlib import Path

from hfvision.metrics import coco_json
from hfvision.metrics.coco_json import Id, JsonObject
from hfvision.shards.schema import Row
from hfvision.writer.export.common import (
    OBJECT_FIELDS,
    ExportedSplit,
    ExportReport,
    FileNames,
    StoredObject,
    is_counted,
    mask_of,
    stored_objects,
)

ANNOTATIONS = "annotations"
_STANDARD_FIELDS = (*OBJECT_FIELDS, "polygons", "rle", "keypoints", "corners")
_NO_IMAGE_EXTRAS = ("key", "image_id", "label", "id", "file_name")
_USUAL_EXTRAS = ("score", "ignore", "track_id", "video_id")  # where other tools look for them


def write(splits: Sequence[ExportedSplit], out: Path, report: ExportReport) -> None:
    splits[0].require("COCO", "objects", "captions")
    (out / ANNOTATIONS).mkdir()
    for split in splits:
        _write_split(split, out, report)


def _write_split(split: ExportedSplit, out: Path, report: ExportReport) -> None:
    metainfo = split.metainfo
    images = []
    of_objects = "person_keypoints" if metainfo.keypoint_names else "instances"
    kind = "captions" if metainfo.task == "captioning" else of_objects
    category_ids = coco_json.source_category_ids(metainfo)
    object_ids = _ObjectIds(split, report)
    track_ids = _TrackIds(split, report)
    image_ids = _choose_image_ids(split, report)
    head: JsonObject = {"info": {}, "licenses": []}
    if kind != "captions":
        head["categories"] = _categories(split, category_ids)

    def annotations() -> Iterator[JsonObject]:
        for number, row, path in split.write_images(out / "images" / split.word, FileNames()):
            image_id = image_ids[number - 1]
            plain = {name: value for name, value in row.items() if isinstance(value, str | int | float)}
            extras = {name: value for name, value in plain.items() if name not in _NO_IMAGE_EXTRAS}
            images.append({"id": image_id, "file_name": path.name} | extras)
            report.add_others(row, [*extras, "captions"] if kind == "captions" else extras, row.get("objects", ()))
            for caption in row["captions"] if kind == "captions" else ():
                yield {"id": object_ids.fresh(), "image_id": image_id, "caption": caption}
            for found in stored_objects(row):
                owners = {"image_id": image_id, "category_id": category_ids[found["category"]]}
                yield object_ids.of(found, row) | owners | _annotation(found | track_ids.of(found, row), row, report)

    # One annotation at a time: those of a large split take gigabytes as Python objects.
    with (out / ANNOTATIONS / f"{kind}_{split.word}.json").open("w", encoding="ascii") as file:
        file.write(json.dumps(head).removesuffix("}") + ', "annotations": [')
        for number, annotation in enumerate(annotations()):
            file.write((",\n" if number else "\n") + json.dumps(annotation))
        file.write(f'\n], "images": {json.dumps(images)}}}\n')


def _categories(split: ExportedSplit, ids: list[Id]) -> list[JsonObject]:
    """List the categories. Of two classes with one id, as after a join, only the one that the split uses is listed."""
    listed = coco_json.categories(split.metainfo, ids)
    for category, color in zip(listed, split.metainfo.palette, strict=False):
        category["color"] = color
    if len(set(ids)) == len(ids):
        return listed
    used = {label for row in split.rows() for label in row["objects"]["category"]}
    owners = {ids[label]: label for label in sorted(range(len(ids)), key=used.__contains__)}
    return [listed[label] for label in sorted(owners.values())]


def _annotation(found: StoredObject, row: Row, report: ExportReport) -> JsonObject:
    entry = {name: found[name] for name in ("bbox", "area", "iscrowd")}
    if "rle" in found:
        # pycocotools fails on an empty list, and on a ring of fewer than three points.
        size = (row["height"], row["width"])
        rings = [ring for ring in found["polygons"] if len(ring) >= 6]
        if len(rings) < len(found["polygons"]):
            report.add("a ring of fewer than three points is left out", row["key"])
        runs = {"size": list(size), "counts": found["rle"]}
        entry["segmentation"] = runs if found["rle"] else rings or coco_json.run_lengths(mask_of(found), size)
    elif "corners" in found:
        entry["segmentation"] = [found["corners"]]
    if "corners" in found:
        report.add("an oriented box becomes the upright one around it, and a polygon", row["key"])
    if "keypoints" in found:
        entry |= coco_json.keypoint_entries(found["keypoints"])
    entry |= {name: found[name] for name in _USUAL_EXTRAS if name in found}
    if others := {name: value for name, value in found.items() if name not in (*_STANDARD_FIELDS, *_USUAL_EXTRAS)}:
        report.add(f"{', '.join(others)} become `attributes`, which COCO's readers ignore", row["key"])
        entry["attributes"] = others
    return entry


def _choose_image_ids(split: ExportedSplit, report: ExportReport) -> list[Id]:
    """Keep the source's image ids, unless some repeat, as after an append or a join. Then number the images."""
    ids = [row.get("image_id", number) for number, row in enumerate(split.rows(), 1)]
    if len(set(ids)) == len(ids):
        return ids
    for number, row in enumerate(split.rows(), 1):
        if ids[number - 1] != number:
            report.add("the images are numbered anew, since some ids repeat", row["key"])
    return list(range(1, len(ids) + 1))


class _TrackIds:
    """Keeps each track id for the first video that has it, since in COCO's files an id stands for one track."""

    def __init__(self, split: ExportedSplit, report: ExportReport) -> None:
        self._report = report
        self._first_videos: dict[int, object] = {}
        self._new_ids: dict[tuple[object, int], int] = {}
        for row in split.rows():
            tracks = row.get("objects", {}).get("track_id") if "video" in row else None
            for track in () if tracks is None else tracks:
                if isinstance(track, Integral) and int(track) >= 0:
                    self._first_videos.setdefault(int(track), row["video"])
        self._first_unused = max(self._first_videos, default=0) + 1

    def of(self, found: StoredObject, row: Row) -> JsonObject:
        """Return the fields that change in an object whose track id another video has."""
        track = found.get("track_id")
        if "video" not in row or not isinstance(track, int):
            return {}
        if self._first_videos.get(track, row["video"]) == row["video"]:
            return {}
        self._report.add("a track id that another video has too moves to `source_track_id`", row["key"])
        new_id = self._new_ids.setdefault((row["video"], track), self._first_unused + len(self._new_ids))
        return {"track_id": new_id, "source_track_id": found.get("source_track_id", track)}


class _ObjectIds:
    """Keeps the source's object ids where it can. COCOeval takes 0 for no match, loses repeats, and fails on text."""

    def __init__(self, split: ExportedSplit, report: ExportReport) -> None:
        self._report = report
        self._counted = True
        self._unused: set[int] = set()
        for row in split.rows():
            self._counted &= is_counted(row)
            ids = row["objects"]["id"] if "objects" in row else ()
            self._unused.update(object_id for object_id in ids if not isinstance(object_id, str) and object_id != 0)
        self._fresh = itertools.filterfalse(frozenset(self._unused).__contains__, itertools.count(1))

    def fresh(self) -> int:
        return next(self._fresh)

    def of(self, found: StoredObject, row: Row) -> JsonObject:
        if found["id"] in self._unused:
            self._unused.remove(found["id"])
            return {"id": found["id"]}
        if self._counted:
            return {"id": self.fresh()}
        self._report.add("an object id that is 0, repeats or is text moves to `source_id`", row["key"])
        return {"id": self.fresh(), "source_id": found["id"]}
