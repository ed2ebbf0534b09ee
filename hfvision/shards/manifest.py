"""`hfvision.json`: what a shard folder holds."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from hfvision.errors import DataError
from hfvision.items.metainfo import Metainfo

FORMAT_VERSION = 1
MANIFEST_NAME = "hfvision.json"
CARD_NAME = "README.md"
INDEX_FOLDER = "index"
_CHECKSUM = "checksum"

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
        """With a checksum of all the rest, which readers of the first release pass over."""
        fields = msgspec.json.decode(msgspec.json.encode(self))
        return msgspec.json.format(msgspec.json.encode(fields | {_CHECKSUM: _checksum(fields)})) + b"\n"


class DamagedManifestError(DataError):
    pass


def _checksum(fields: dict[str, Any]) -> str:
    """Of the values, so that a tool may change the layout of the text, or its line ends."""
    covered = {name: value for name, value in fields.items() if name != _CHECKSUM}
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()


def has_checksum(data: bytes) -> bool:
    """The first release wrote none."""
    return _CHECKSUM in msgspec.json.decode(data, type=dict[str, msgspec.Raw])


def read_manifest(path: Path) -> Manifest:
    return parse_manifest(path.read_bytes(), str(path))


def parse_manifest(data: bytes, path: str) -> Manifest:
    try:
        version = msgspec.json.decode(data, type=_Versioned).format_version
        if version <= FORMAT_VERSION:
            manifest, fields = msgspec.json.decode(data, type=Manifest), msgspec.json.decode(data)
            if _CHECKSUM in fields and fields[_CHECKSUM] != _checksum(fields):
                raise damaged_manifest(path, "it does not match its checksum, so it has been changed")
            return manifest
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged_manifest(path, error) from None
    raise DataError(
        f"{path} has format version {version}, and this hfvision reads up to {FORMAT_VERSION}. Upgrade hfvision."
    )


def damaged_manifest(path: str, reason: object) -> DamagedManifestError:
    return DamagedManifestError(f"{path} is damaged: {reason}. Copy the folder again, or build into a new one.")
