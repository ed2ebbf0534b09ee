"""How a build stores the images of its rows."""

from dataclasses import dataclass
from functools import partial

from datasets import Features, List, Value

from hfvision.codecs.jpeg.seek_tables import make_seek_table
from hfvision.items.metainfo import Metainfo
from hfvision.shards.images import check_sizes, encoded_row
from hfvision.shards.manifest import ImageCodec
from hfvision.shards.schema import SOURCE_SIZE, Row, image_columns, map_images
from hfvision.targets.base import column_raster
from hfvision.writing.shrinking import codec_for_shrunk, is_too_large, shrunk


@dataclass(frozen=True)
class Storing:
    codec: ImageCodec
    max_size: int | None

    def __post_init__(self) -> None:
        if self.codec in ("png", "jpeg") and self.max_size is None:
            raise ValueError(
                f"image_codec {self.codec!r} is for the images that max_size shrinks. Give that too, or choose from: "
                "original, tiled."
            )

    @property
    def keeps_all_bytes(self) -> bool:
        return self.codec == "original" and self.max_size is None

    def features(self, given: Features) -> Features:
        return Features(given | {SOURCE_SIZE: List(Value("int32"))}) if self.max_size else given

    def row(self, row: Row, features: Features, metainfo: Metainfo) -> Row:
        """With "tiled", the images are stored upright and as they are read, all without loss."""
        images, codec = image_columns(features), self.codec
        if self.max_size:
            row[SOURCE_SIZE] = row.get(SOURCE_SIZE) or [row["height"], row["width"]]
        if codec != "tiled" and not is_too_large(row, self.max_size):
            check_sizes(row, images)
            return row
        make_seek_table(row["image"], f"The image of {row['key']!r}")  # raises if grey would be stored for a lost part
        for column in images:
            read = partial(column_raster, column, name=f"The {column} of {row['key']!r}", metainfo=metainfo)
            row[column] = map_images(read, row[column])
        if self.max_size and is_too_large(row, self.max_size):
            row, codec = shrunk(row, self.max_size), codec_for_shrunk(row["image"], codec)
        return encoded_row(row, codec, metainfo.pixels)
