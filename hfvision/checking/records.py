"""What can be wrong with one row that a builder has read."""

from typing import NamedTuple

import numpy as np
import xxhash

from hfvision.codecs.encoded import Encoded
from hfvision.formats.records.contents import Contents, Record
from hfvision.formats.records.findings import Finding, Purpose, collecting, leaving_out, note
from hfvision.formats.records.images import decoded_row
from hfvision.shards.schema import Row, image_columns, row_images
from hfvision.targets.table import task_kind
from hfvision.window import Size

# Exports round their coordinates, so a box at the edge may reach a little beyond it.
_SLACK = 0.05


class Checked(NamedTuple):
    """`digest` is of the row's image, and empty if the row cannot be read. A bare row has no annotation."""

    findings: list[Finding]
    digest: bytes = b""
    is_bare: bool = False


def check_record(contents: Contents, purpose: Purpose, record: Record) -> Checked:
    with collecting(purpose) as findings, leaving_out("bad_annotation", record.place(None)):
        row = decoded_row(record)
        objects, size = row.get("objects", {"bbox": []}), (row["height"], row["width"])
        for number, box in enumerate(objects["bbox"]):
            _check_box(record, number, box, size)
            if "polygons" in objects:
                _check_rings(record, number, objects["polygons"][number], box)
            elif "corners" in objects and min(box[2:]) > 0:
                _check_rings(record, number, [objects["corners"][number]], box)
        pictures = row_images(row, ["frames" if "frames" in image_columns(contents.features) else "image"])
        return Checked(findings, xxhash.xxh3_128_digest(b"".join(pictures)), _is_bare(row, contents))
    return Checked(findings)


def _check_box(record: Record, number: int, box: list[float], size: Size) -> None:
    left, top, width, height = box
    right, bottom = left + width, top + height
    inside = min(left, top, size[1] - right, size[0] - bottom) >= -_SLACK
    if inside and min(width, height) > 0:
        return
    place = record.place(number)
    subject = f"{place}: the box from ({left:g}, {top:g}) to ({right:g}, {bottom:g})"
    canvas = f"the image of {size[1]}x{size[0]}"
    if min(width, height) < 0:
        note("box_inverted", place, f"{subject} is inverted, so items leave it out. Swap its corners.", "error")
    elif min(width, height) == 0:
        note("box_empty", place, f"{subject} is empty, so items leave it out. Correct it, or take it out.")
    elif min(right, bottom, size[1] - left, size[0] - top) <= 0:
        note("box_outside", place, f"{subject} lies outside {canvas}, so items leave it out. Correct it.", "error")
    else:
        note("box_outside", place, f"{subject} reaches outside {canvas}, so items have it clipped.")


def _check_rings(record: Record, number: int, rings: list[list[float]], box: list[float]) -> None:
    for ring in filter(None, rings):
        points, problem = np.reshape(ring, (-1, 2)), ""
        if len(points) < 3:
            problem = "has fewer than three points, so masks ignore it"
        elif np.linalg.matrix_rank(points - points[0]) < 2:
            problem = "encloses nothing"
        elif (points.min(axis=0) > np.add(box[:2], box[2:])).any() or (points.max(axis=0) < box[:2]).any():
            problem = "lies apart from the object's box"
        if problem:
            note("bad_polygon", record.place(number), f"{record.place(number)}: a ring {problem}. Correct it.")


def _is_bare(row: Row, contents: Contents) -> bool:
    kind = task_kind(contents.metainfo)
    if isinstance(row[kind.column], bytes):
        row = row | {kind.column: Encoded.from_bytes(row[kind.column], row["key"])}
    counts = kind.count(row, contents.metainfo)
    return not counts.labels and not counts.totals.get(kind.column)
