"""`hfvision.json`: what a shard folder holds."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from hfvision.data.metainfo import Metainfo
from hfvision.errors import DataError

FORMAT_VERSION = 2
"""The highest that is read. A folder is written as version 1 unless a reader of that version would misread it."""
MANIFEST_NAME = "hfvision.json"
CARD_NAME = "README.md"
INDEX_FOLDER = "index"
_APPENDED = "#appended"  # among the source's options, where version 0.2.0 has added rows from elsewhere
_CHECKSUM = "checksum"

Format = Literal["arrow", "tar", "parquet"]
StoredCodec = Literal["original", "tiled"]
ImageCodec = Literal["original", "png", "jpeg", "tiled"]
"""All but the last keep the bytes of an image that was not changed, and are "original" to a reader."""


_OWN_PATH = re.compile(rf"({INDEX_FOLDER}/)?\w+-\d+\.\w+")


class StoredFile(msgspec.Struct, frozen=True, omit_defaults=True):
    # The pattern keeps a manifest from naming anything outside the cache.
    path: str
    bytes: Annotated[int, msgspec.Meta(ge=1)]
    sha256: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Outside(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where a shard lies that `index` has left in place.

    Attributes:
        folder: An absolute path, or a URL.
        relative: The way to a local `folder` from the manifest's, which holds when the two are moved together.
        changed: The modification time of a local file when it was indexed, in nanoseconds.
        is_foreign: Others wrote it, so its masks may be palette images, and have not been checked.
        tiled: Its images are in the tiled codec.
        unpacked, columns: Of a compressed file: these columns' images, row after row, into which the index points.
    """

    folder: str
    relative: str | None = None
    changed: int = 0
    is_foreign: bool = False
    tiled: bool = False
    unpacked: StoredFile | None = None
    columns: tuple[str, ...] = ()


class Shard(StoredFile, frozen=True):
    """`arrays` tells what an extra was that Arrow holds otherwise: such as "tensor float32", "raster" or "json".

    `by_region` are the columns in which some image is another's tiled TIFF, or a link to one. `key_range` and
    `id_range` are the lowest and the highest key and image id, so that an append need not read every index.
    `seek_tables` lies beside the index, if the shard has JPEGs that can be decoded by region.
    """

    rows: Annotated[int, msgspec.Meta(ge=1)]
    index: StoredFile
    arrays: tuple[tuple[str, str], ...] = ()
    outside: Outside | None = None
    by_region: tuple[str, ...] = ()
    has_links: bool = False
    key_range: tuple[str, str] | None = None
    id_range: tuple[int, int] | None = None
    seek_tables: StoredFile | None = None

    def __post_init__(self) -> None:
        """A build deletes the files of a manifest, so those must lie in its folder."""
        if "/" in self.path or not all(_OWN_PATH.fullmatch(file.path) for file in self.own_files):
            raise ValueError(f"{self.path!r} or {self.index.path!r} is not the name of a shard or an index")

    @property
    def is_own_index(self) -> bool:
        return self.index.path == self.path

    @property
    def own_files(self) -> tuple[StoredFile, ...]:
        """The files of this shard that lie in the manifest's folder."""
        tables = (self.seek_tables,) if self.seek_tables else ()
        if self.outside is None:
            return self, self.index, *tables
        return tables if self.is_own_index else (self.index, *tables)


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """What made a split: a dataset's name, with digests of the paths that it read and of its options, where known."""

    name: str
    folder: str = ""
    options: str = ""


class Split(msgspec.Struct, frozen=True, omit_defaults=True):
    """`category_ids` is set where this split's source numbers the classes otherwise than the metainfo says."""

    shards: tuple[Shard, ...]
    category_ids: tuple[int | str, ...] | None = None
    origin: Origin | None = None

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
    image_codec: StoredCodec = "original"
    skipped: tuple[Skipped, ...] = ()

    def shards(self) -> list[Shard]:
        return [shard for split in self.splits.values() for shard in split.shards]

    def files(self) -> list[StoredFile]:
        """The shards, indexes and seek tables that lie in the manifest's own folder."""
        return [file for shard in self.shards() for file in shard.own_files]

    def digest(self) -> str:
        """A hash that changes whenever any row changes."""
        files = (file for shard in self.shards() for file in shard.own_files if file is not shard.seek_tables)
        return hashlib.sha256("".join(file.sha256 for file in files).encode()).hexdigest()

    def split_metainfo(self, split: str) -> Metainfo:
        ids = self.splits[split].category_ids
        return self.metainfo if ids is None else msgspec.structs.replace(self.metainfo, category_ids=ids)

    def to_bytes(self) -> bytes:
        """The manifest as JSON, with a checksum of its other fields. Version 0.1.0 ignores that field."""
        fields = msgspec.json.decode(msgspec.json.encode(self))
        return msgspec.json.format(msgspec.json.encode(fields | {_CHECKSUM: _checksum(fields)})) + b"\n"


class DamagedManifestError(DataError):
    pass


def format_version(metainfo: Metainfo, shards: Iterable[Shard], is_shrunk: bool) -> int:
    """The format version to write: 1, unless the shards hold something that version 0.1.0 cannot read."""
    has_new_images = metainfo.pixels != "rgb" or metainfo.rasters or is_shrunk
    has_new_files = any(shard.has_links or "raster" in dict(shard.arrays).values() for shard in shards)
    return 2 if has_new_images or has_new_files or metainfo.task in ("multilabel", "regression", "soft_labels") else 1


def with_origins(manifest: Manifest) -> Manifest:
    """Give each split an origin. Before version 0.3.0 there was only the source of the whole folder."""
    origin = Origin("written" if _APPENDED in manifest.source.options else manifest.source.name)
    splits = {
        name: msgspec.structs.replace(split, origin=split.origin or origin) for name, split in manifest.splits.items()
    }
    return msgspec.structs.replace(manifest, splits=splits)


def built_files(splits: Iterable[Split]) -> set[str]:
    """The paths of those that lie in the manifest's folder."""
    return {file.path for split in splits for shard in split.shards for file in shard.own_files}


def stored_codec(codec: ImageCodec) -> StoredCodec:
    return "tiled" if codec == "tiled" else "original"


def _checksum(fields: dict[str, Any]) -> str:
    """Hash the manifest's values, not its text, so that tools may reformat it or change its line ends."""
    covered = {name: value for name, value in fields.items() if name != _CHECKSUM}
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()


def has_checksum(data: bytes) -> bool:
    """Whether a manifest has a checksum. Version 0.1.0 wrote none."""
    return _CHECKSUM in msgspec.json.decode(data, type=dict[str, msgspec.Raw])


def read_manifest(path: Path) -> Manifest:
    return parse_manifest(path.read_bytes(), str(path))


def parse_manifest(data: bytes, path: str) -> Manifest:
    try:
        version = msgspec.json.decode(data, type=_Versioned).format_version
        if version <= FORMAT_VERSION:
            manifest = msgspec.json.decode(data, type=Manifest)
            fields = msgspec.json.decode(data)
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
