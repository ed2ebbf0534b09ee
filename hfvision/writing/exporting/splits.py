"""One split on its way out: its stored rows, its images as files, and what the format could not hold of it."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from hfvision.codecs.headers import TIFF_MAGICS, open_image
from hfvision.codecs.links import is_link
from hfvision.errors import DataError, Tally, warn
from hfvision.formats.records.images import encode_png
from hfvision.items.masks import Shape, stored_shape
from hfvision.items.metainfo import Metainfo
from hfvision.items.rasters import EncodedRaster
from hfvision.shards.schema import Row
from hfvision.sources.shard_reader import ShardReader
from hfvision.targets.table import task_kind
from hfvision.writing.exporting.file_names import SUFFIXES, FileNames

_COLUMNS = ("key", "image", "height", "width", "image_id", "objects")
OBJECT_FIELDS = ("id", "bbox", "category", "area", "iscrowd")
_PLAIN_NAMES = {"polygons": "masks", "rle": "masks", "corners": "oriented corners"}
Object = dict[str, Any]


class Losses(Tally):
    """Gives one warning for each kind of loss, with a count and the first case."""

    def __init__(self, format: str) -> None:
        super().__init__()
        self._format = format

    def add_others(self, row: Row, columns: Collection[str], fields: Collection[str]) -> None:
        """Record as lost every column and object field of the row that is neither standard nor listed."""
        for name in row:
            if name not in _COLUMNS and name not in columns:
                self.add(f"the column {name!r} is left out", row["key"])
        if len(objects := row.get("objects", {})) and len(objects["id"]):
            others = (_PLAIN_NAMES.get(name, name) for name in objects if name not in (*OBJECT_FIELDS, *fields))
            for name in dict.fromkeys(others):
                self.add(f"the objects' field {name!r} is left out", row["key"])

    def add_ids(self, row: Row, number: int, metainfo: Metainfo) -> None:
        """Record the row's ids as lost, unless they merely count the images and their objects."""
        if metainfo.category_ids or not is_counted(row) or row.get("image_id") not in (None, number):
            self.add("the source's ids of images, objects and categories are left out", row["key"])

    def tell(self) -> None:
        for what, (count, first) in self.cases.items():
            warn(f"In the {self._format} export, {what}: {count} case(s), such as {first!r}.")


def is_counted(row: Row) -> bool:
    """Whether its objects are numbered from 1, as they are where the source has no ids."""
    ids = list(row["objects"]["id"]) if "objects" in row else []
    return ids == list(range(1, len(ids) + 1))


class ExportedSplit:
    """`word` is its name in the files, and `source` names where it comes from."""

    def __init__(self, reader: ShardReader, source: str, losses: Losses, advance: Callable[[], object]) -> None:
        self.word, self.metainfo = "val" if reader.split == "validation" else reader.split, reader.metainfo
        self._reader, self._source, self._losses, self._advance = reader, source, losses, advance

    def rows(self) -> Iterator[Row]:
        for shard, count in enumerate(self._reader.shard_rows.tolist()):
            yield from (self._reader.row(shard, number) for number in range(count))

    def require(self, format: str, *columns: str) -> None:
        """The format can only hold a dataset whose annotations are in one of these columns."""
        task, first = self.metainfo.task, next(self.rows())
        kind = task_kind(self.metainfo)
        own = (kind.column, "objects") if kind.has_geometry else (kind.column,)
        if not any(column in first and column in own for column in columns):
            other = {
                "captioning": "Export it as coco.",
                "segmentation": "Export it as voc.",
                "classification": "Export it as image_folder.",
            }
            remedy = other.get(task, "Read the shards with datasets.load_dataset.")
            raise DataError(f"{self._source} is a dataset for {task}, which {format} cannot hold. {remedy}")

    def written(self, folder: Path, names: FileNames) -> Iterator[tuple[int, Row, Path]]:
        """Writes the images into `folder`, and gives each row with its number from 1 and its file."""
        folder.mkdir(parents=True, exist_ok=True)
        for number, row in enumerate(self.rows(), 1):
            data, codec = _image_file(row, self.metainfo)
            path = folder / names.new(row["key"], codec)
            if path.name != row["key"]:
                self._losses.add("an image is renamed, for a safe and distinct name with the right suffix", row["key"])
            path.write_bytes(data)
            yield number, row, path
            self._advance()


def _image_file(row: Row, metainfo: Metainfo) -> tuple[bytes, str]:
    """The stored bytes and Pillow's name of their format. What few tools read becomes PNG."""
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
            if opened.format and opened.format in SUFFIXES:
                return data, opened.format
    return encode_png(EncodedRaster(image).to_array()), "PNG"


def stored_objects(row: Row) -> list[Object]:
    """One dict an object, of plain Python values."""
    fields = {name: _plain(values) for name, values in row.get("objects", {}).items()}
    return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]


def _plain(values: Any) -> Any:
    if isinstance(values, list):
        return [_plain(value) for value in values]
    return values.tolist() if hasattr(values, "tolist") else values


def mask_of(found: Object) -> Shape:
    return stored_shape(found["polygons"], found["rle"])
