"""The bytes of an image file, or the link to a TIFF that stays where it is, on their way to a decoder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
import numpy as np
import xxhash

from hfvision.errors import DataError
from hfvision.utils import GOLDEN, MASK
from hfvision.window import Size

LINK_MAGIC = b"hfvision link\n"

checksum = xxhash.xxh3_64_intdigest
STALE_SHARD_REMEDY = "If the folder was built again, open the stream again. Otherwise copy or build the folder again."


class Link(msgspec.Struct, frozen=True, omit_defaults=True):
    """A reference to a TIFF that is read in place. It stands in a shard instead of the file's bytes.

    `url` is an absolute path, or a URL without its secrets. `fingerprint` is that of its `TiffImage`. For a uint8 mask,
    `labels` has the label of each value, or -1 where there is none.
    """

    url: str
    height: int
    width: int
    fingerprint: int
    labels: tuple[int, ...] = ()

    def to_bytes(self) -> bytes:
        return LINK_MAGIC + msgspec.json.encode(self)


def is_link(data: bytes | memoryview) -> bool:
    return data[: len(LINK_MAGIC)] == LINK_MAGIC


def parse_link(data: bytes | memoryview, name: str) -> Link:
    try:
        return msgspec.json.decode(data[len(LINK_MAGIC) :], type=Link)
    except msgspec.DecodeError as error:
        raise DataError(f"{name} is a damaged link to a file: {error}. Build the shards again.") from None


class Fetchable(Protocol):
    def fetch(self, anew: bool) -> np.ndarray: ...


class PixelStore(Protocol):
    def find(self, key: int) -> np.ndarray | None: ...

    def has_room(self, nbytes: int) -> bool: ...

    def add(self, key: int, pixels: np.ndarray) -> None: ...


class SeekTables(Protocol):
    def find(self, xxh3: int) -> np.ndarray | None: ...


OpenStore = Callable[[str], tuple[Any, str]]
"""Maps a link's address to its folder, opened with the right credentials, and the file's name there."""

Bytes = np.ndarray | Fetchable
"""A uint8 array, often a view of a mapped shard, or what fetches it."""


@dataclass(eq=False, slots=True)
class Encoded:
    """An encoded image file. Its bytes are not read until it is decoded.

    Attributes:
        source: The bytes, or an object that fetches them.
        size: The (height, width) of the upright image.
        orientation: The EXIF orientation.
        name: Names the file in messages.
        xxh3: The checksum of the bytes, if known.
        tiled: Whether the file is in the tiled codec, if known.
        store: Keeps the pixels once they are decoded.
        by_region: Whether the file may be a tiled TIFF from another writer, or a link to one.
        open_store: Opens the folder of a linked file.
        seek_tables: Where its seek table is, if it is a JPEG that has one.
        is_checked: Its bytes have matched their checksum, so a further tile of it need not read them all.
    """

    source: Bytes
    size: Size
    orientation: int
    name: str
    xxh3: int | None = None
    tiled: bool | None = None
    store: PixelStore | None = None
    by_region: bool = False
    open_store: OpenStore | None = None
    seek_tables: SeekTables | None = None
    is_checked: bool = False
    _seek_table: np.ndarray | None = None

    @property
    def seek_table(self) -> np.ndarray | None:
        """The JPEG's seek table, or None. It is looked for once."""
        if self.seek_tables is not None and self.xxh3 is not None:
            self._seek_table = self.seek_tables.find(self.xxh3)
            self.seek_tables = None
        return self._seek_table

    @property
    def data(self) -> np.ndarray:
        return self.source if isinstance(self.source, np.ndarray) else self.source.fetch(anew=False)

    def fetch_again(self) -> np.ndarray:
        """Fetch the bytes again, bypassing the cache."""
        return self.source if isinstance(self.source, np.ndarray) else self.source.fetch(anew=True)

    def checked(self) -> np.ndarray:
        """Return the bytes once they match their checksum. A cached copy that does not is fetched once more."""
        data = self.data
        if self.xxh3 is not None and checksum(data.data) != self.xxh3:
            data = self.fetch_again()
            if checksum(data.data) != self.xxh3:
                raise DataError(f"{self.name} does not match its checksum. {STALE_SHARD_REMEDY}")
        self.is_checked = True
        return data

    def damaged(self) -> DataError:
        return DataError(
            f"{self.name} cannot be decoded: the image is cut off or damaged. "
            "Replace it in the source dataset, or take it out, and build again."
        ).about("unreadable_image")


def pixel_key(xxh3: Any, variant: int) -> Any:
    """Return a nonzero cache key for one way of decoding the file with this checksum. Accepts uint64 arrays too."""
    return xxh3 ^ (variant * GOLDEN & MASK) | 1 << 63
