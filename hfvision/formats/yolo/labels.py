"""YOLO's lines of a class and coordinates, which are shares of the image's width and height."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from datasets import Value

from hfvision.errors import DataError
from hfvision.formats.files.file import File
from hfvision.formats.files.text import Line, number, read_label_lines, whole_number
from hfvision.formats.records.findings import read_all_valid, warn_or_note
from hfvision.formats.records.objects import Object, check_outline, object_column, outlined, upright, visibilities
from hfvision.shards.schema import Row, corner_fields, keypoint_fields, mask_fields
from hfvision.window import Size

LabelType = Literal["box", "polygon", "oriented", "pose"]
_EXPECTED = {"box": "4, or x, y pairs", "polygon": "4, or 3 or more x, y pairs", "oriented": "8"}
_SLACK = 0.01
_LAST_COLUMNS = {"track_id": Value("int64"), "score": Value("float64")}


def make_parser(files: list[File], label_type: LabelType | None, classes: int, points: int, numbers: int) -> "Parser":
    """Looks through all files first, since one row does not tell what its numbers are."""
    parser = Parser(label_type or ("pose" if points else "box"), classes, points, numbers)
    by_count: dict[int, Line] = {}
    longer: list[Line] = []
    are_whole = True
    for file in files:
        with suppress(DataError):  # its row will tell
            lines = read_label_lines(file)
            has_last_column = parser.has_last_column(lines)
            by_count |= {len(line.text.split()) - 1 - has_last_column: line for line in lines}
            if has_last_column:
                are_whole &= all(number(line.text.split()[-1], line).is_integer() for line in lines)
                longer.append(lines[0])
    if longer:
        parser = replace(parser, last_column="track_id" if are_whole else "score")
        message = (
            f"The rows of {len(longer)} label file(s) have one number more than their shapes need, such as "
            f"{longer[0]}. The last is read as the objects' {parser.last_column}. If it is another, take it out."
        )
        warn_or_note("bad_annotation", longer[0], message)
    return parser if label_type or points else replace(parser, label_type=_detect(by_count))


def _detect(by_count: dict[int, Line]) -> LabelType:
    """`by_count` has a row for each count of coordinates."""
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
class Parser:
    """A pose has `points` keypoints of `numbers` numbers each. `last_column` names what some rows have after that."""

    label_type: LabelType
    classes: int
    points: int
    numbers: int
    last_column: str | None = None

    @property
    def fields(self) -> Row:
        fields = {"polygon": mask_fields(), "oriented": corner_fields(), "pose": keypoint_fields(self.points)}
        last = {self.last_column: _LAST_COLUMNS[self.last_column]} if self.last_column else {}
        return fields.get(self.label_type, {}) | last

    def has_last_column(self, lines: list[Line]) -> bool:
        """Ultralytics ends each row of its predictions in a confidence or a track id. In a few rows, it is a fault."""
        counts = {len(line.text.split()) - 1 for line in lines}
        return bool(counts) and all(self._fits(count - 1) and not self._fits(count) for count in counts)

    def columns(self, file: File | None, size: Size) -> Row:
        lines = read_label_lines(file)
        has_last_column = self.has_last_column(lines)
        return object_column(read_all_valid(lines, lambda line: self._object(line, size, has_last_column)), self.fields)

    def _object(self, line: Line, size: Size, has_last_column: bool) -> Object:
        first, *cells = line.text.split()
        if (label := whole_number(first, line)) not in range(self.classes):
            raise DataError(
                f"{line} has the class {label}, but the names run from 0 to {self.classes - 1}. Correct it."
            )
        last = number(cells.pop(), line) if has_last_column else -1.0
        if not self._fits(len(cells)):
            expected = _EXPECTED.get(self.label_type, 4 + self.points * self.numbers)
            raise DataError(f"{line} has {len(cells)} numbers after its class, not {expected}. Correct it.")
        shape = self._shape(np.array([number(cell, line) for cell in cells]), label, line, size)
        return shape | {"track_id": int(last), "score": last}

    def _shape(self, values: np.ndarray, label: int, line: Line, size: Size) -> Object:
        if len(values) > 4 and not self._is_pose(len(values)):
            ring = self._in_pixels(values, line, size).ravel().tolist()
            try:
                check_outline([ring])
            except ValueError as error:
                raise DataError(f"{line}: {error}. Correct it.").about("bad_polygon") from None
            return outlined(ring, label, polygons=[ring], rle="", corners=ring)
        centre, sides = self._in_pixels(values[:4], line, size)
        box = upright([*(centre - sides / 2), *(centre + sides / 2)], label, polygons=[], rle="")
        return box | {"keypoints": self._keypoints(values[4:], line, size)} if self.label_type == "pose" else box

    def _is_pose(self, count: int) -> bool:
        return self.label_type in ("pose", "box") and bool(self.points) and count == 4 + self.points * self.numbers

    def _fits(self, count: int) -> bool:
        if self.label_type == "pose" or self._is_pose(count):
            return self._is_pose(count)
        return count == 8 if self.label_type == "oriented" else count >= 4 and count % 2 == 0

    def _keypoints(self, values: np.ndarray, line: Line, size: Size) -> list[float]:
        """Without a visibility, a keypoint is unlabelled if it is at 0, 0 or has a negative coordinate."""
        rows = values.reshape(self.points, self.numbers)
        if self.numbers == 3:
            visibility = np.array(visibilities(rows[:, 2].tolist(), line))
        else:
            visibility = np.where(rows.any(axis=1) & (rows >= 0).all(axis=1), 2.0, 0.0)
        points = self._in_pixels(np.where(visibility[:, None] > 0, rows[:, :2], 0), line, size)
        return np.column_stack((points, visibility)).ravel().tolist()

    def _in_pixels(self, shares: np.ndarray, line: Line, size: Size) -> np.ndarray:
        """(K, 2) x, y. The corners of a turned box may well lie outside the image."""
        slack = 1 if self.label_type == "oriented" else _SLACK
        if shares.min() < -slack or shares.max() > 1 + slack:
            message = f"{line} has coordinates outside 0 to 1. Divide pixels by the image's width and height."
            raise DataError(message).about("box_outside")
        return shares.reshape(-1, 2) * size[::-1]
