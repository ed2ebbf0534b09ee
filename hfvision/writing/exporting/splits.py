"""One split on its way out: its stored rows, and its images as files."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hfvision.codecs.headers import open_image
from hfvision.errors import DataError
from hfvision.formats.records.images import encode_png
from hfvision.items.masks import Shape, stored_shape
from hfvision.items.rasters import EncodedRaster
from hfvision.shards.schema import Row
from hfvision.sources.shard_reader import ShardReader
from hfvision.targets.table import task_kind
from hfvision.writing.exporting.file_names import SUFFIXES, FileNames
from hfvision.writing.exporting.losses import Losses

Object = dict[str, Any]


class ExportedSplit:
    """`word` is its name in the files."""

    def __init__(self, name: str, reader: ShardReader, losses: Losses, advance: Callable[[], object]) -> None:
        self.word, self.metainfo = "val" if name == "validation" else name, reader.metainfo
        self._reader, self._losses, self._advance = reader, losses, advance

    def rows(self) -> Iterator[Row]:
        for shard, count in enumerate(self._reader.shard_rows.tolist()):
            yield from (self._reader.row(shard, number) for number in range(count))

    def require(self, format: str, *columns: str) -> None:
        """The format can only hold a dataset whose annotations are in one of these columns."""
        task, first = self.metainfo.task, next(self.rows())
        kind = task_kind(self.metainfo)
        own = (kind.column, "objects") if kind.has_geometry else (kind.column,)
        if not any(column in first and column in own for column in columns):
            other = {"captioning": "Export it as coco.", "segmentation": "Export it as voc."}
            remedy = other.get(task, "Read the shards with datasets.load_dataset.")
            raise DataError(f"{self._reader.folder} is a dataset for {task}, which {format} cannot hold. {remedy}")

    def written(self, folder: Path, names: FileNames) -> Iterator[tuple[int, Row, Path]]:
        """Writes the images into `folder`, and gives each row with its number from 1 and its file."""
        folder.mkdir(parents=True, exist_ok=True)
        for number, row in enumerate(self.rows(), 1):
            data, codec = _image_file(row)
            path = folder / names.new(row["key"], codec)
            if path.name != row["key"]:
                self._losses.add("an image is renamed, for a safe and distinct name with the right suffix", row["key"])
            path.write_bytes(data)
            yield number, row, path
            self._advance()


def _image_file(row: Row) -> tuple[bytes, str]:
    """The stored bytes and Pillow's name of their format. What few tools read becomes PNG."""
    image = row["image"]
    if not image.tiled:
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
