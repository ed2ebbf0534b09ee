"""YOLO, as Ultralytics lays it out: a text file for each image, and data.yaml."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import yaml

from hfvision.data.extras import file_raster
from hfvision.data.masks import Patch, Polygons, as_patch
from hfvision.data.metainfo import Metainfo
from hfvision.formats.common.objects import box_ring
from hfvision.shards.schema import Row
from hfvision.window import Size
from hfvision.writer.export.common import ExportedSplit, ExportReport, FileNames, StoredObject, mask_of, single_objects

CONFIG = "data.yaml"
_SLACK = 0.01  # Ultralytics drops an image that has a number further beyond 0 to 1
_SMALLEST_SIDE = 10
_UNREAD = ("GIF", "PPM")  # Ultralytics passes such files over
_CLIPPED = "an object that is inverted or reaches far outside its image is clipped"

_Note = Callable[[str], None]


def write(splits: Sequence[ExportedSplit], out: Path, report: ExportReport) -> None:
    splits[0].require("YOLO", "objects")
    channels = set[int]()
    for split in splits:
        labels = out / "labels" / split.word
        labels.mkdir(parents=True)
        for number, row, image in split.write_images(out / "images" / split.word, FileNames(), _UNREAD):
            # A line holds one kind of shape.
            fields, numbers_of = next(kind for kind in _KINDS if set(kind[0]) <= row["objects"].keys())
            report.add_others(row, (), fields)
            report.add_ids(row, number, split.metainfo)
            note = partial(report.add, case=row["key"])
            channels.add(_write_as_pages(row, image, note) if split.metainfo.pixels == "native" else 3)
            lines = []
            if min(row["height"], row["width"]) < _SMALLEST_SIDE:
                note(f"an image is under {_SMALLEST_SIDE} pixels on a side, so Ultralytics will pass it over")
            for found in single_objects(row, report):
                numbers = numbers_of(found, (row["height"], row["width"]), note)
                lines.append(" ".join(map(str, [found["category"], *numbers])) + "\n")
            (labels / f"{image.stem}.txt").write_bytes("".join(lines).encode())
    if len(channels) > 1:
        report.add("the images have different numbers of bands, and Ultralytics needs one", CONFIG)
    stated = "" if channels == {3} else f"channels: {max(channels)}\n"
    (out / CONFIG).write_bytes((stated + _config(splits, splits[0].metainfo, report)).encode())


def _write_as_pages(row: Row, image: Path, note: _Note) -> int:
    """Rewrite an image of many bands as a TIFF with a page for each, as Ultralytics reads it. Return the bands."""
    raster = file_raster(row["image"], "image", "native")
    if raster.dtype != np.uint8:
        note("an image has more than 8 bits, which Ultralytics does not scale. Map Rescale(dtype='uint8') first")
    if raster.channels not in (1, 3):
        import tifffile

        image.unlink()
        pages = np.moveaxis(raster.to_array(), 2, 0)
        tifffile.imwrite(image.with_suffix(".tiff"), pages, photometric="minisblack", compression="deflate")
    return raster.channels


def _config(splits: Sequence[ExportedSplit], metainfo: Metainfo, report: ExportReport) -> str:
    lines = [f"{split.word}: images/{split.word}" for split in splits]
    words = [split.word for split in splits]
    for word in ("train", "val"):
        if word not in words:
            # Ultralytics needs both keys. With an empty one it reads the other splits, and refuses to train.
            lines.append(f"{word}: null  # to train, export this split too, such as a part from Stream.hold_out")
            report.add(f"there is no `{word}` split, which Ultralytics needs to train", CONFIG)
    if count := len(metainfo.keypoint_names):
        mirrored = dict(metainfo.flip_pairs) | {right: left for left, right in metainfo.flip_pairs}
        lines.append(f"kpt_shape: [{count}, 3]")
        if "flip_pairs" not in metainfo.unknown:
            lines.append(f"flip_idx: {[mirrored.get(slot, slot) for slot in range(count)]}")
        if metainfo.skeleton or metainfo.keypoint_names != tuple(map(str, range(count))):
            report.add("the names and the skeleton of the keypoints are left out", metainfo.keypoint_names[0])
    lines += [f"nc: {len(metainfo.classes)}", "names:"]
    lines += [f"  {label}: {_quote_name(name)}" for label, name in enumerate(metainfo.classes)]
    return "\n".join(lines) + "\n"


def _quote_name(name: str) -> str:
    """Quote a name, whatever it is, since versions of YAML differ in what they take for a number."""
    return yaml.safe_dump(name, default_style='"', allow_unicode=True, width=math.inf).strip()


def _box(found: StoredObject, size: Size, note: _Note) -> list[float]:
    start, sides = np.reshape(found["bbox"], (2, 2))
    shares = np.array([start + sides / 2, sides]) / size[::-1]
    if _is_outside(shares):
        note(_CLIPPED)
        start, end = np.clip([start, start + sides.clip(0)], 0, size[::-1])
        shares = np.array([(start + end) / 2, end - start]) / size[::-1]
    return shares.ravel().tolist()


def _oriented_box(found: StoredObject, size: Size, note: _Note) -> list[float]:
    return _to_shares(found["corners"], size, note).ravel().tolist()


def _pose(found: StoredObject, size: Size, note: _Note) -> list[float]:
    points = np.reshape(found["keypoints"], (-1, 3))
    shares = _to_shares(points[:, :2] * (points[:, 2:] > 0), size, note).tolist()
    visible = np.ceil(points[:, 2]).astype(int).tolist()
    keypoints = [number for (x, y), flag in zip(shares, visible, strict=True) for number in (x, y, flag)]
    return _box(found, size, note) + keypoints


def _polygon(found: StoredObject, size: Size, note: _Note) -> list[float]:
    shape = mask_of(found)
    if isinstance(shape, Polygons) and len(shape.rings) == 1:
        return _to_shares(shape.rings[0], size, note).ravel().tolist()
    if (patch := as_patch(shape, size)).is_blank:
        note("an object without a mask gets its box as its polygon")
        return _to_shares(box_ring(found["bbox"]), size, note).ravel().tolist()
    note("a mask that is RLE or has several parts is traced as one polygon")
    return _to_shares(_trace_outline(patch), size, note).ravel().tolist()


def _trace_outline(patch: Patch) -> np.ndarray:
    """Trace a mask as one ring of (K, 2) x, y along the pixels' edges. Bridges of no width reach parts and holes."""
    # OpenCV goes through the centres of pixels. At twice the size, each of those is next to one true corner.
    doubled = patch.pixels.repeat(2, axis=0).repeat(2, axis=1)
    contours, _ = cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    ring, *others = ((contour[:, 0] + 1) // 2 for contour in contours)
    for other in others:
        # A short bridge, since other tools than pycocotools draw it as a line.
        here = int(np.abs(ring - other[0]).sum(axis=1).argmin())
        other = np.roll(other, -int(np.abs(other - ring[here]).sum(axis=1).argmin()), axis=0)
        ring = np.concatenate((ring[: here + 1], other, other[:1], ring[here:]))
    return ring + np.array((patch.window.left, patch.window.top))


def _to_shares(points: Sequence[float] | np.ndarray, size: Size, note: _Note) -> np.ndarray:
    """Convert pixel coordinates into (K, 2) x, y shares of the width and the height."""
    shares = np.reshape(points, (-1, 2)) / size[::-1]
    if not _is_outside(shares):
        return shares
    note(_CLIPPED)
    return shares.clip(0, 1)


def _is_outside(shares: np.ndarray) -> bool:
    return bool(shares.min() < -_SLACK or shares.max() > 1 + _SLACK)


_KINDS = ((("corners",), _oriented_box), (("keypoints",), _pose), (("polygons", "rle"), _polygon), ((), _box))
"""The object fields that a kind of line holds, and what gives its numbers."""
