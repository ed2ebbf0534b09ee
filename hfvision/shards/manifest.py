"""`hfvision.json`: what a shard folder holds."""

import hashlib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from hfvision.errors import DataError
from hfvision.items.metainfo import Metainfo

FORMAT_VERSION = 1
MANIFEST_NAME = "hfvision.json"
CARD_NAME = "README.md"
INDEX_FOLDER = "index"

Format = Literal["arrow", "tar", "parquet"]
ImageCodec = Literal["original", "tiled"]


class StoredFile(msgspec.Struct, frozen=True):
    # The patterns keep a manifest from naming anything outside its folder, or outside the cache.
    path: Annotated[str, msgspec.Meta(pattern=rf"^({INDEX_FOLDER}/)?\w+-\d+\.\w+\Z")]
    bytes: Annotated[int, msgspec.Meta(ge=1)]
    sha256: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Shard(StoredFile, frozen=True):
    rows: Annotated[int, msgspec.Meta(ge=1)]
    index: StoredFile


class Split(msgspec.Struct, frozen=True, omit_defaults=True):
    """`category_ids` is set where this split's source numbers the classes otherwise than the metainfo says."""

    shards: tuple[Shard, ...]
    category_ids: tuple[int | str, ...] | None = None

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)


class Source(msgspec.Struct, frozen=True):
    name: str
    options: dict[str, Any]


class Skipped(msgspec.Struct, frozen=True):
    """What a build left out. `record` is such as "line 3", or empty for a whole file."""

    file: str
    record: str
    reason: str


class _Versioned(msgspec.Struct, frozen=True):
    format_version: int


class Manifest(_Versioned, frozen=True):
    format: Format
    source: Source
    metainfo: Metainfo
    splits: dict[Annotated[str, msgspec.Meta(pattern=r"^\w+\Z")], Split]  # they name files too
    image_codec: ImageCodec = "original"
    skipped: tuple[Skipped, ...] = ()

    def files(self) -> list[StoredFile]:
        return [file for split in self.splits.values() for shard in split.shards for file in (shard, shard.index)]

    def digest(self) -> str:
        """Changes whenever any row does."""
        return hashlib.sha256("".join(file.sha256 for file in self.files()).encode()).hexdigest()

    def split_metainfo(self, split: str) -> Metainfo:
        ids = self.splits[split].category_ids
        return self.metainfo if ids is None else msgspec.structs.replace(self.metainfo, category_ids=ids)

    def to_bytes(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def read_manifest(path: Path) -> Manifest:
    return parse_manifest(path.read_bytes(), str(path))


def parse_manifest(data: bytes, path: str) -> Manifest:
    try:
        version = msgspec.json.decode(data, type=_Versioned).format_version
        if version <= FORMAT_VERSION:
            return msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DataError(f"{path} is damaged: {error}. Copy the folder again, or build into a new one.") from None
    raise DataError(
        f"{path} has format version {version}, and this hfvision reads up to {FORMAT_VERSION}. Upgrade hfvision."
    )
