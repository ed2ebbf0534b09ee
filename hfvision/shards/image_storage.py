"""How a build stores the images of a row."""

from datasets import Features, Image

from hfvision.codecs.encoded import Encoded
from hfvision.codecs.tiff import encode_tiled
from hfvision.errors import DataError
from hfvision.items.rasters import EncodedRaster
from hfvision.shards.manifest import ImageCodec
from hfvision.shards.schema import Row

_MAX_IMAGE_BYTES = 2**31 - 2**25  # Arrow and Parquet count the bytes of a group of rows in 31 bits


def stored_row(row: Row, features: Features, codec: ImageCodec) -> Row:
    """With "tiled", the image is stored as upright RGB and its masks as they are, all without loss."""
    for name in (name for name, feature in features.items() if isinstance(feature, Image)):
        if codec == "tiled":
            file = Encoded.from_bytes(row[name], f"The {name} of {row['key']!r}")
            row[name] = encode_tiled(EncodedRaster(file, "photo" if name == "image" else "labels").to_array())
        if len(row[name]) > _MAX_IMAGE_BYTES:
            raise DataError(f"The {name} of {row['key']!r} takes over 2 GB, which no shard holds. Cut it into parts.")
    return row
