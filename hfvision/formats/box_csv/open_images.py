"""Open Images: its tables list millions of images, of which people fetch some."""

from collections.abc import Collection, Iterable, Iterator
from itertools import groupby

from hfvision.errors import DataError
from hfvision.formats.files import limits
from hfvision.formats.files.file import File
from hfvision.formats.files.listing import excerpt, has_all
from hfvision.formats.files.text import Line
from hfvision.formats.matching.image_finder import path_parts
from hfvision.formats.records.findings import warn_or_note

PlacedRow = tuple[Line, dict[str, str]]
_COLUMNS = ("imageid", "labelname")


def has_its_columns(header: Collection[str]) -> bool:
    return set(_COLUMNS) <= set(header)


def size_limit(file: File) -> int:
    """In bytes, for a table of boxes in any layout."""
    return limits.OPEN_IMAGES_TABLE if has_all(excerpt(file), *_COLUMNS) else limits.TEXT


def rows_of_present(rows: Iterable[PlacedRow], column: str, images: Iterable[File]) -> Iterator[PlacedRow]:
    """Leave out the rows whose `column` names none of the images, with one warning for them all."""
    names = {part for image in images for name in (image.name, image.stem) for part in path_parts(name)}
    kept, absent, first_absent = 0, 0, None
    for name, own in groupby(rows, lambda row: row[1][column]):
        is_present = not names.isdisjoint(path_parts(name)[-1:])
        for line, row in own:
            if not is_present:
                absent, first_absent = absent + 1, first_absent or (line, name)
                continue
            if (kept := kept + 1) > limits.OPEN_IMAGES_BOXES:
                raise DataError(
                    f"{line}: the images that are there have more than {limits.OPEN_IMAGES_BOXES:,} boxes, which is "
                    "the limit. Build a part of them at a time with image_dir, and join the folders with index."
                )
            yield line, row
    if first_absent:
        line, name = first_absent
        message = f"{line} names {name!r}, which is not there. A build leaves out this table's {absent:,} such row(s)."
        warn_or_note("missing_image", line, message)
