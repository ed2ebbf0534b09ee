"""What all export formats share: a split's rows, safe file names, and the report of what a format cannot hold."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hfvision.codecs.encoded import is_link
from hfvision.codecs.headers import TIFF_MAGICS, open_image
from hfvision.data.file_raster import FileRaster
from hfvision.data.masks import CompactMask, stored_shape
from hfvision.data.metainfo import Metainfo
from hfvision.errors import DataError, Tally, warn
from hfvision.formats.common.images import encode_png
from hfvision.formats.common.pairs import fold_name
from hfvision.shards.schema import Row
from hfvision.streams.sources.shard_reader import ShardReader
from hfvision.targets.registry import task_kind

_SUFFIXES = {
    "JPEG": (".jpg", ".jpeg"),
    "MPO": (".jpg", ".jpeg"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "PPM": (".ppm", ".pgm"),
    "JPEG2000": (".jp2",),
}
"""For each of Pillow's formats, the usual suffix first."""

_ANY_SUFFIX = {".jpe", ".jfif"}.union(*_SUFFIXES.values())
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_MAX_STEM_BYTES = 200
_COLUMNS = ("key", "image", "height", "width", "image_id", "objects")
OBJECT_FIELDS = ("id", "bbox", "category", "area", "iscrowd")
_PLAIN_NAMES = {"polygons": "masks", "rle": "masks", "corners": "oriented corners"}
StoredObject = dict[str, Any]


class FileNames:
    """Hands out names for one folder. Their stems differ too, since annotation files go by them."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._uses = Counter[str]()

    def new(self, key: str, codec: str) -> str:
        """Return an unused name for an image: its key, if that is safe and has a suffix of `codec`."""
        key = re.sub(r"#\d+$", "", key)  # a repeat is numbered below
        stem, dot, ending = key.rpartition(".")
        if (suffix := dot + ending).lower() not in _ANY_SUFFIX:
            stem = key
        if suffix.lower() not in _SUFFIXES[codec]:
            suffix = _SUFFIXES[codec][0]
        stem = base = _safe_stem(stem)
        # A list may name an image with or without its suffix, so no stem may be another's whole name.
        while not self._taken.isdisjoint(spellings := (fold_name(stem), fold_name(stem + suffix))):
            self._uses[fold_name(base)] += 1
            stem = f"{base}_{self._uses[fold_name(base)] + 1}"
        self._taken.update(spellings)
        return stem + suffix


def folder_names(names: Iterable[str]) -> list[str]:
    """Make safe folder names. A name is changed only if it is unsafe, or differs from another only in case."""
    taken: dict[str, str] = {}
    for name in map(_safe_stem, names):
        while fold_name(name) in taken:
            name += "_"
        taken[fold_name(name)] = name
    return list(taken.values())


def _safe_stem(stem: str) -> str:
    plain = "".join(letter if letter.isprintable() and letter not in '/\\:*?"<>|' else "_" for letter in stem)
    # Readers skip files that start with a dot and lines that start with #, and strip spaces and quotes.
    plain = plain.encode()[:_MAX_STEM_BYTES].decode(errors="ignore").lstrip(".#' ").rstrip(".' ")
    return f"_{plain}" if _DEVICE.match(plain) else plain or "image"


class ExportReport(Tally):
    """Gives one warning for each kind of loss, and one for the images that need a safe and distinct name."""

    def __init__(self, format: str) -> None:
        super().__init__()
        self._format = format
        self.renamed: list[tuple[str, str]] = []

    def add_others(self, row: Row, columns: Collection[str], fields: Collection[str]) -> None:
        """Record as lost every column and object field of the row that is neither standard nor listed."""
        for name in row:
            if name not in _COLUMNS and name not in columns:
                self.add(f"the column {name!r} is left out", row["key"])
        if len(objects := row.get("objects", {})) and len(objects["id"]):
            others = (_PLAIN_NAMES.get(name, name) for name in objects if name not in (*OBJECT_FIELDS, *fields))
            for name in dict.fromkeys(others):
                self.add(f"the objects' field {name!r} is left out", row["key"])

    def add_renamed(self, what: str, names: Sequence[str], new_names: Sequence[str]) -> None:
        for name, new_name in zip(names, new_names, strict=True):
            if name != new_name:
                self.add(what, name)

    def add_ids(self, row: Row, number: int, metainfo: Metainfo) -> None:
        """Record the row's ids as lost, unless they merely count the images and their objects."""
        if metainfo.category_ids or not is_counted(row) or row.get("image_id") not in (None, number):
            self.add("the source's ids of images, objects and categories are left out", row["key"])

    def issue_warnings(self) -> None:
        for what, (count, first) in self.cases.items():
            warn(f"In the {self._format} export, {what}: {count} case(s), such as {first!r}.")
        if self.renamed:
            key, name = self.renamed[0]
            count = len(self.renamed)
            warn(f"The {self._format} export renames {count} file(s), such as {key!r} to {name!r}. That loses nothing.")


def is_counted(row: Row) -> bool:
    """Tell whether a row's objects are numbered from 1, as they are where the source has no ids."""
    ids = list(row["objects"]["id"]) if "objects" in row else []
    return ids == list(range(1, len(ids) + 1))


def split_word(split: str) -> str:
    """Return a split's name in exported files."""
    return "val" if split == "validation" else split


class ExportedSplit:
    """A split that is being exported. `word` is its name in the files, and `source` names its origin in errors."""

    def __init__(self, reader: ShardReader, source: str, report: ExportReport, advance: Callable[[], object]) -> None:
        self.word = split_word(reader.split)
        self.metainfo = reader.metainfo
        self._reader = reader
        self._source = source
        self._report = report
        self._advance = advance

    def rows(self) -> Iterator[Row]:
        for shard, count in enumerate(self._reader.shard_rows.tolist()):
            yield from (self._reader.row(shard, number) for number in range(count))

    def require(self, format: str, *columns: str) -> None:
        """Raise unless the dataset's annotations are in one of the columns that the format can hold."""
        task = self.metainfo.task
        first = next(self.rows())
        kind = task_kind(self.metainfo)
        annotated = (kind.column, "objects") if kind.has_geometry else (kind.column,)
        if not any(column in first and column in annotated for column in columns):
            other = {
                "captioning": "Export it as coco.",
                "segmentation": "Export it as voc.",
                "classification": "Export it as image_folder.",
            }
            remedy = other.get(task, "Read the shards with datasets.load_dataset.")
            raise DataError(f"{self._source} is a dataset for {task}, which {format} cannot hold. {remedy}")

    def write_images(
        self, folder: Path, names: FileNames, unread: Collection[str] = ()
    ) -> Iterator[tuple[int, Row, Path]]:
        """Write the images into `folder`, and yield each row with its number, from 1, and its file.

        Images in the `unread` formats of Pillow become PNGs.
        """
        folder.mkdir(parents=True, exist_ok=True)
        for number, row in enumerate(self.rows(), 1):
            data, codec = _image_file(row, self.metainfo, unread)
            path = folder / names.new(row["key"], codec)
            if path.name != row["key"]:
                self._report.renamed.append((row["key"], path.name))
            path.write_bytes(data)
            yield number, row, path
            self._advance()


def _image_file(row: Row, metainfo: Metainfo, unread: Collection[str]) -> tuple[bytes, str]:
    """Return the stored bytes and Pillow's name for their format. What few tools can read becomes a PNG."""
    image = row["image"]
    if image.by_region and is_link(image.checked().data):
        raise DataError(
            f"{image.name} is read in place, and is not copied. Write its tiles as shards, and export those."
        )
    if (metainfo.pixels == "native" or image.by_region) and image.data[:4].tobytes() in TIFF_MAGICS:
        return image.checked().tobytes(), "TIFF"
    if not image.tiled or metainfo.pixels == "native":
        data = image.checked().tobytes()
        with open_image(data) as opened:
            if opened.format and opened.format in _SUFFIXES and opened.format not in unread:
                return data, opened.format
    return encode_png(FileRaster(image).to_array()), "PNG"


def stored_objects(row: Row) -> list[StoredObject]:
    """Return a dict of plain Python values for each of a row's objects."""
    fields = {name: _to_python(values) for name, values in row.get("objects", {}).items()}
    return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]


def single_objects(row: Row, report: ExportReport) -> list[StoredObject]:
    """Return a row's objects without its crowds and ignored regions, for a format that cannot mark those."""
    objects = stored_objects(row)
    for _ in filter(is_region, objects):
        report.add("a crowd or an ignored region is left out, so that it does not train as an object", row["key"])
    return [found for found in objects if not is_region(found)]


def is_region(found: StoredObject) -> bool:
    """Tell whether a stored object is a crowd, or is marked to be ignored."""
    return bool(found["iscrowd"]) or found.get("ignore") == 1


def _to_python(values: Any) -> Any:
    if isinstance(values, Sequence) and not isinstance(values, str | bytes):
        return [_to_python(value) for value in values]
    return values.tolist() if hasattr(values, "tolist") else values


def mask_of(found: StoredObject) -> CompactMask:
    return stored_shape(found["polygons"], found["rle"])
