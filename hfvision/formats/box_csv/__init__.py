"""Tables with a row for each box: those of TensorFlow, RetinaNet, Roboflow and Open Images, and any other."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from hfvision.errors import DataError
from hfvision.formats.box_csv.class_lists import listed_classes, open_images_titles
from hfvision.formats.box_csv.columns import BoxFormat, Columns, is_header_of_boxes
from hfvision.formats.box_csv.table import ONE_CLASS, Box, BoxTable, ImageRows
from hfvision.formats.files.file import File
from hfvision.formats.files.listing import Fit, Listing, has_all
from hfvision.formats.files.text import Line, header_cells, whole_number
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.documents import find_documents, searched_files
from hfvision.formats.matching.image_finder import ImageFinder
from hfvision.formats.matching.split_columns import stated_split
from hfvision.formats.matching.splits import PathOption, group_by_split, split_of, warn_if_merged
from hfvision.formats.records.class_names import Classes, given_classes, label_finder
from hfvision.formats.records.contents import Contents
from hfvision.formats.records.extra_fields import ExtraFields
from hfvision.formats.records.findings import leaving_out, read_all_valid, read_valid, remark
from hfvision.formats.records.images import ExifOrientation, Sample, image_files
from hfvision.formats.records.objects import Object, detection_contents, object_column, upright
from hfvision.formats.registry.declaration import Declaration
from hfvision.items.metainfo import with_classes
from hfvision.shards.schema import Row
from hfvision.window import Size

_SUFFIXES = (".csv", ".tsv")
_HEADERLESS = r"""^[^\n]+\.\w{3,4}"?( *[,;\t|] *"?-?[\d.]+(e[-+]?\d+)?"?){4} *[,;\t|][^,;\t|\n]+[,;\t|]?$"""


def read(
    files: FileTree,
    *,
    ann_file: PathOption = None,
    image_dir: str | None = None,
    columns: Columns = None,
    box_format: BoxFormat | None = None,
    normalized_boxes: bool | None = None,
    classes: Classes = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    found = find_documents(files, ann_file, _SUFFIXES, lambda text: columns or _fits(text), "CSV file of boxes")
    images, tables = image_files(searched_files(files, image_dir)), []
    for file, split in _without_whole(found).items():
        with leaving_out("unreadable_dataset", file, whole_file=True):
            tables.append(BoxTable(file, split, columns, box_format, images, is_alone=len(found) == 1))
    given = given_classes(files, classes)
    if len(given) != 1 and (table := next((own for own in tables if own.others and not own.layout.label), None)):
        raise DataError(
            f"{table.file} has no known column of classes. If it is among {', '.join(table.others)}, name it, as in "
            f"columns={{'label': {table.others[0]!r}}}. If all boxes have one class, give its name with `classes`."
        )
    listed = (own for table in tables for own in table.images.values())
    entries = list(
        filter(
            None, read_valid(listed, partial(_entry, ImageFinder(images)), "bad_annotation", lambda own: own.rows[0][0])
        )
    )
    named = {Path(name).stem for table in tables for name in table.images}
    _check_images(entries, [image for image in images if image.stem not in named])
    boxes = [box for entry in entries for box in entry.boxes]
    _check_corners(entries)
    in_shares = {table: _has_shares(table, entries, normalized_boxes) for table in tables}
    titles = open_images_titles(files) if any(table.is_open_images for table in tables) else {}
    titles |= {ONE_CLASS: given[0]} if len(given) == 1 and not any(table.layout.label for table in tables) else {}
    used = {titles.get(box.label, box.label) for box in boxes}
    names = given or listed_classes(files, titles, used) or tuple(sorted(used, key=_natural))
    label_of, extras = label_finder(names), ExtraFields((box.extras for box in boxes), files.root)

    def stored(table: BoxTable, size: Size, box: Box) -> Object:
        xyxy = _corners(box.numbers, table.layout.box_format, size if in_shares[table] else (1, 1))
        label = label_of(titles.get(box.label, box.label), box.line)
        return upright(xyxy, label, iscrowd=box.iscrowd, **extras.of(box.extras))

    def columns_of(entry: _Entry, size: Size) -> Row:
        return object_column(
            read_all_valid(entry.boxes, partial(stored, entry.table, size), lambda box: box.line), extras.features
        )

    if not any(entry.split for entry in entries):
        warn_if_merged({entry.image.folder for entry in entries}, files.root)
    splits = group_by_split(
        ((own.split, own) for own in entries), lambda own: own.line, "Name each split's file with ann_file."
    )
    samples = {
        split: [
            Sample(e.image, partial(columns_of, e), e.size, str(e.line), places=[box.line for box in e.boxes])
            for e in own
        ]
        for split, own in splits.items()
    }
    return detection_contents(with_classes("detection", names), samples, exif_orientation, extras.features)


class _Entry(NamedTuple):
    table: BoxTable
    line: Line
    image: File
    split: str | None
    size: Size | None
    boxes: list[Box]


def _entry(finder: ImageFinder, listed: ImageRows) -> _Entry | None:
    table, name, rows = listed
    line, first = rows[0]
    if len(stated := {stated_split(row, table.split_column, own_line) for own_line, row in rows}) > 1:
        raise DataError(f"{line}: the rows of {name!r} have the splits {sorted(stated)}. Give them one.")
    split = stated.pop() or table.split
    if table.is_open_images and not finder.find_any_suffix(name, table.file.folder, split):
        remark("missing_image", line, f"{line} names {name!r}, which this split lacks, so a build leaves it out.")
        return None
    image = finder.required([name], table.file.folder, split, line)
    height, width = [whole_number(first[column] or "0", line) for column in table.layout.size] or (0, 0)
    boxes = list(filter(None, read_all_valid(rows, lambda row: table.box(*row), lambda row: row[0])))
    return _Entry(
        table, line, image, split or split_of(image.folder), (height, width) if height and width else None, boxes
    )


def _check_images(entries: list[_Entry], images: list[File]) -> None:
    firsts: dict[tuple[File, str | None], _Entry] = {}
    for entry in entries:
        if (first := firsts.setdefault((entry.image, entry.split), entry)) is not entry:
            raise DataError(
                f"{entry.image} is named by {first.line} and by {entry.line}. Name it one way, in one table."
            )
    taken = {image for image, _ in firsts}
    for image in (image for image in images if image not in taken):
        remark("no_annotation", image, f"{image} is in no row of a table, so a build leaves it out.")


def _without_whole(found: dict[File, str | None]) -> dict[File, str | None]:
    """A table of all rows often lies beside those of the splits."""
    groups = group_by_split(
        ((split, file) for file, split in found.items()), str, "Name each split's file with ann_file."
    )
    return {file: found[file] and split for split, own in groups.items() for file in own}


def _check_corners(entries: list[_Entry]) -> None:
    """A table without a header may hold sizes. Taken for corners, those soon give an inverted box."""
    for box in (box for entry in entries if entry.table.is_assumed for box in entry.boxes):
        left, top, right, bottom = box.numbers
        if right < left or bottom < top:
            raise DataError(
                f"{box.line}: the box is inverted if its numbers are two corners, so the last two may be a size. "
                "Say which they are with box_format: xyxy, xywh or cxcywh."
            )


def _has_shares(table: BoxTable, entries: list[_Entry], stated: bool | None) -> bool:
    if stated is not None or table.is_open_images:
        return stated is not False
    numbers = [own for entry in entries if entry.table is table for box in entry.boxes for own in box.numbers]
    if numbers and max(numbers) < 2 and any(own % 1 for own in numbers):
        raise DataError(
            f"No coordinate in {table.file} reaches 2, so they may be shares of the image's sides. Say so with "
            "normalized_boxes=True, or give False for pixels."
        )
    return False


def _corners(numbers: tuple[float, ...], box_format: BoxFormat, size: Size) -> tuple[float, ...]:
    x, y, third, fourth = (own * side for own, side in zip(numbers, size[::-1] * 2, strict=True))
    if box_format == "cxcywh":
        x, y = x - third / 2, y - fourth / 2
    return (x, y, third, fourth) if box_format == "xyxy" else (x, y, x + third, y + fourth)


def _natural(name: str) -> tuple[int, str]:
    return len(name) if name.isdecimal() else 2**31, name


def _fits(text: str) -> bool:
    return any(is_header_of_boxes(header_cells(line)) for line in text.splitlines()) or has_all(text, _HEADERLESS)


def sniff(listing: Listing) -> Fit:
    return Fit.FORMAT.when(any(_fits(text) for suffix in _SUFFIXES for _, text in listing.excerpts(suffix)))


DATASETS = {"box_csv": Declaration(read, "boxes", sniff=sniff)}
