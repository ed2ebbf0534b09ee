"""YOLO's lines of a class and coordinates, which are shares of the image's width and height."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from hfvision.errors import DataError, warn
from hfvision.formats.files import limits
from hfvision.formats.files.file import File
from hfvision.formats.files.text import Line, number, read_label_lines, whole_number
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.label_files import find_label_files
from hfvision.formats.matching.pairing import Pair
from hfvision.formats.matching.splits import PathOption
from hfvision.formats.records.class_names import Classes, given_classes
from hfvision.formats.records.contents import Contents
from hfvision.formats.records.findings import purpose, read_all_valid, warn_or_note
from hfvision.formats.records.images import ExifOrientation, Sample
from hfvision.formats.records.objects import Object, check_outline, detection_contents, object_column, outlined, upright
from hfvision.formats.yolo.config import Config, darknet_splits, find_config
from hfvision.items.metainfo import with_classes
from hfvision.shards.schema import Row, corner_fields, keypoint_fields, mask_fields
from hfvision.window import Size

LabelType = Literal["box", "polygon", "oriented", "pose"]
_EXPECTED = {"box": "4, or x, y pairs", "polygon": "4, or 3 or more x, y pairs", "oriented": "8"}
_SLACK = 0.01


def read(
    files: FileTree,
    *,
    label_type: LabelType | None = None,
    ann_file: str | None = None,
    classes: Classes = None,
    image_dir: PathOption = None,
    ann_dir: PathOption = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    config = find_config(files, ann_file)
    listed = config.classes() if config and classes is None else ()
    if not (names := listed or given_classes(files, classes, "classes.txt", "obj.names", "_darknet.labels")):
        raise DataError(
            f"{files.root} holds no YAML file with `names`, and no classes.txt. Add one, or give `classes`."
        )
    pairs = find_label_files(files, image_dir, ann_dir)
    pairs.log_orphans()
    if pairs.orphans and not purpose():
        warn(pairs.orphan_message())
    listed_splits = {} if image_dir else config.splits(files, pairs) if config else darknet_splits(files, pairs)
    splits = listed_splits or pairs.splits
    _warn_if_mostly_unlabelled(splits)
    points, numbers = _keypoint_shape(config)
    if label_type == "pose" and not points:
        raise DataError("label_type='pose' needs kpt_shape in the dataset's YAML file. Add it.")
    label_files = [pair.annotation for found in splits.values() for pair in found if pair.annotation]
    parser = _Parser(label_type or ("pose" if points else _detect(label_files)), len(names), points, numbers)
    facts = {}
    if config and parser.label_type == "pose":
        mirrored = config.numbers("flip_idx")
        if mirrored and (
            sorted(mirrored) != list(range(points)) or [mirrored[slot] for slot in mirrored] != sorted(mirrored)
        ):
            problem = f"flip_idx must have each number from 0 to {points - 1} once, and swap them in pairs"
            raise DataError(f"{config.file}: {problem}. Correct it.")
        pairs_that_swap = tuple((slot, other) for slot, other in enumerate(mirrored) if slot < other)
        facts = {"keypoint_names": tuple(map(str, range(points))), "flip_pairs": pairs_that_swap}
    metainfo = with_classes("rotated_detection" if label_type == "oriented" else "detection", names, (), **facts)
    samples = {
        split: [Sample(p.image, partial(parser.columns, p.annotation), annotation=p.annotation) for p in found]
        for split, found in splits.items()
    }
    return detection_contents(metainfo, samples, exif_orientation, parser.fields)


def _warn_if_mostly_unlabelled(splits: dict[str, list[Pair]]) -> None:
    """A few images without a label file are backgrounds, and a test split often has no labels."""
    for split, pairs in splits.items():
        bare = [pair.image for pair in pairs if not pair.annotation]
        if split != "test" and len(bare) > max(len(pairs) / 2, 1):
            message = (
                f"{len(bare)} of the {len(pairs)} images of {split} have no label file, such as {bare[0]}, so they "
                "count as showing no object. Add the files, empty for a background, or take the images out."
            )
            warn_or_note("no_annotation", bare[0], message)


def _keypoint_shape(config: Config | None) -> tuple[int, int]:
    if not config or not (shape := config.numbers("kpt_shape")):
        return 0, 0
    if len(shape) != 2 or not 1 <= shape[0] <= limits.KEYPOINTS or shape[1] not in (2, 3):
        raise DataError(
            f"{config.file}: kpt_shape is [1 to {limits.KEYPOINTS} keypoints, 2 or 3], not {shape}. Correct it."
        )
    return shape[0], shape[1]


def _detect(label_files: list[File]) -> LabelType:
    by_count: dict[int, Line] = {}
    for file in label_files:
        with suppress(DataError):  # its row will tell
            by_count |= {len(line.text.split()) - 1: line for line in read_label_lines(file)}
    if set(by_count) - {4} == {8}:
        raise DataError(
            f"{by_count[8]} and the other rows have four corners, which may be oriented boxes or polygons. "
            "Say which with label_type='oriented' or 'polygon'."
        )
    if not any(count >= 6 and count % 2 == 0 for count in by_count):
        return "box"
    if 4 in by_count:
        message = f"{by_count[4]} and others are boxes among polygons, so their masks are empty."
        warn_or_note("bad_polygon", by_count[4], f"{message} Or set label_type='box'.")
    return "polygon"


@dataclass(frozen=True)
class _Parser:
    """A pose has `points` keypoints of `numbers` numbers each."""

    label_type: LabelType
    classes: int
    points: int
    numbers: int

    @property
    def fields(self) -> Row:
        fields = {"polygon": mask_fields(), "oriented": corner_fields(), "pose": keypoint_fields(self.points)}
        return fields.get(self.label_type, {})

    def columns(self, file: File | None, size: Size) -> Row:
        lines = read_label_lines(file)
        return object_column(read_all_valid(lines, lambda line: self._object(line, size)), self.fields)

    def _object(self, line: Line, size: Size) -> Object:
        first, *cells = line.text.split()
        if (label := whole_number(first, line)) not in range(self.classes):
            raise DataError(
                f"{line} has the class {label}, but the names run from 0 to {self.classes - 1}. Correct it."
            )
        if not self._fits(len(cells)):
            expected = _EXPECTED.get(self.label_type, 4 + self.points * self.numbers)
            raise DataError(f"{line} has {len(cells)} numbers after its class, not {expected}. Correct it.")
        values = np.array([number(cell, line) for cell in cells])
        if len(values) > 4 and self.label_type != "pose":
            ring = self._in_pixels(values, line, size).ravel().tolist()
            try:
                check_outline([ring])
            except ValueError as error:
                raise DataError(f"{line}: {error}. Correct it.").about("bad_polygon") from None
            return outlined(ring, label, polygons=[ring], rle="", corners=ring)
        centre, sides = self._in_pixels(values[:4], line, size)
        box = upright([*(centre - sides / 2), *(centre + sides / 2)], label, polygons=[], rle="")
        return box | {"keypoints": self._keypoints(values[4:], line, size)} if self.label_type == "pose" else box

    def _fits(self, count: int) -> bool:
        if self.label_type == "pose":
            return count == 4 + self.points * self.numbers
        return count == 8 if self.label_type == "oriented" else count >= 4 and count % 2 == 0

    def _keypoints(self, values: np.ndarray, line: Line, size: Size) -> list[float]:
        rows = values.reshape(self.points, self.numbers)
        visibility = rows[:, 2] if self.numbers == 3 else 2.0 * rows.any(axis=1)
        if visibility.min() < 0 or visibility.max() > 2:
            raise DataError(f"{line} has a keypoint whose visibility is not from 0 to 2. Correct it.")
        points = self._in_pixels(rows[:, :2] * np.reshape(visibility > 0, (-1, 1)), line, size)
        return np.column_stack((points, visibility)).ravel().tolist()

    def _in_pixels(self, shares: np.ndarray, line: Line, size: Size) -> np.ndarray:
        """(K, 2) x, y. The corners of a turned box may well lie outside the image."""
        slack = 1 if self.label_type == "oriented" else _SLACK
        if shares.min() < -slack or shares.max() > 1 + slack:
            message = f"{line} has coordinates outside 0 to 1. Divide pixels by the image's width and height."
            raise DataError(message).about("box_outside")
        return shares.reshape(-1, 2) * size[::-1]
