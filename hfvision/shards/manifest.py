"""`hfvision.json`: what a shard folder holds."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from hfvision.data.metainfo import Metainfo
from hfvision.errors import DataError
from hfvision.shards.schema import described_metainfo

FORMAT_VERSION = 3
"""The highest version that is read. A folder is written as version 1 unless a reader of that would misread it."""
MANIFEST_NAME = "hfvision.json"
CARD_NAME = "README.md"
INDEX_FOLDER = "index"
_CHECKSUM = "checksum"

Format = Literal["arrow", "tar", "parquet"]
StoredCodec = Literal["original", "tiled"]
ImageCodec = Literal["original", "png", "jpeg", "tiled"]
"""A writer's codec. All but "tiled" keep the bytes of an unchanged image, and are "original" to a reader."""

_OWN_PATH = re.compile(rf"({INDEX_FOLDER}/)?\w+-\d+\.\w+")


class StoredFile(msgspec.Struct, frozen=True, omit_defaults=True):
    # The pattern keeps a manifest from naming anything outside the cache.
    path: str
    bytes: Annotated[int, msgspec.Meta(ge=1)]
    sha256: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class ExternalLocation(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where a shard lies that `index` has left in place.

    Attributes:
        folder: An absolute path, or a URL.
        relative: The way to a local `folder` from the manifest's, which holds when the two are moved together.
        changed: The modification time of a local file when it was indexed, in nanoseconds.
        is_foreign: Others wrote it, so its masks may be palette images, and have not been checked.
        mask_rule: How those masks' values become labels, as for `ForeignMask`.
        tiled: Its images are in the tiled codec.
        unpacked, columns: The images of a compressed file's `columns`, row after row. The index points into them.
    """

    folder: str
    relative: str | None = None
    changed: int = 0
    is_foreign: bool = False
    mask_rule: str = ""
    tiled: bool = False
    unpacked: StoredFile | None = None
    columns: tuple[str, ...] = ()


class Shard(StoredFile, frozen=True):
    """A shard's entry in the manifest.

    `arrays` tells what an extra was that Arrow holds otherwise, such as "tensor float32", "raster" or "json".
    `by_region` are the columns in which some image is another tool's tiled TIFF, or a link to one. `key_range` and
    `id_range` are the lowest and the highest key and image id, so that an append need not read every index.
    `seek_tables` lies beside the index, if the shard has JPEGs that can be decoded by region. `begins_append` marks the
    first shard of each append, so that `hold_out` can leave the earlier images on their sides. With `is_warped`, a
    transform has moved the pixels of some image, and nothing tells where they were in its source.
    """

    rows: Annotated[int, msgspec.Meta(ge=1)]
    index: StoredFile
    arrays: tuple[tuple[str, str], ...] = ()
    outside: ExternalLocation | None = None
    by_region: tuple[str, ...] = ()
    has_links: bool = False
    key_range: tuple[str, str] | None = None
    id_range: tuple[int, int] | None = None
    seek_tables: StoredFile | None = None
    begins_append: bool = False
    is_warped: bool = False

    def __post_init__(self) -> None:
        """Refuse files outside the manifest's folder, since a build deletes the files that a manifest lists."""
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
    """A split's shards. `category_ids` is set where its source numbers the classes otherwise than the metainfo."""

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
        """List the shards, indexes and seek tables that lie in the manifest's own folder."""
        return [file for shard in self.shards() for file in shard.own_files]

    def digest(self) -> str:
        """Return a hash that changes whenever any row changes."""
        files = (file for shard in self.shards() for file in shard.own_files if file is not shard.seek_tables)
        return hashlib.sha256("".join(file.sha256 for file in files).encode()).hexdigest()

    def split_metainfo(self, split: str) -> Metainfo:
        ids = self.splits[split].category_ids
        return self.metainfo if ids is None else replace(self.metainfo, category_ids=ids)

    def to_bytes(self) -> bytes:
        """Serialise the manifest as JSON, with a checksum of its other fields."""
        fields = msgspec.json.decode(msgspec.json.encode(self))
        return msgspec.json.format(msgspec.json.encode(fields | {_CHECKSUM: _checksum(fields)})) + b"\n"


class DamagedManifestError(DataError):
    pass


def index_path(shard_name: str) -> str:
    return f"{INDEX_FOLDER}/{shard_name}.idx"


def _checksum(fields: dict[str, Any]) -> str:
    """Hash the manifest's values, not its text, so that tools may reformat it or change its line ends."""
    covered = {name: value for name, value in fields.items() if name != _CHECKSUM}
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()


def read_manifest(path: Path) -> Manifest:
    return parse_manifest(path.read_bytes(), str(path))


def parse_manifest(data: bytes, path: str, read_card_header: Callable[[], Any] = dict) -> Manifest:
    """Decode a manifest, and check it against its checksum or, if it has none, against the YAML header of its card."""
    try:
        if (version := msgspec.json.decode(data, type=_Versioned).format_version) > FORMAT_VERSION:
            raise DataError(
                f"{path} has format version {version}, and this hfvision reads up to {FORMAT_VERSION}. "
                "Upgrade hfvision."
            )
        manifest = msgspec.json.decode(data, type=Manifest)
        fields = msgspec.json.decode(data)
        is_changed = _CHECKSUM in fields and fields[_CHECKSUM] != _checksum(fields)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _damage_error(path, error) from None
    if is_changed:
        raise _damage_error(path, "it does not match its checksum, so it has been changed")
    if _CHECKSUM not in fields and (reason := _compare_with_card(manifest, read_card_header)):
        raise _damage_error(path, reason)
    return manifest


def _damage_error(path: str, reason: object) -> DamagedManifestError:
    return DamagedManifestError(f"{path} is damaged: {reason}. Copy the folder again, or build into a new one.")


# All that serves the folders and the readers of earlier releases follows.


def _compare_with_card(manifest: Manifest, read_card_header: Callable[[], Any]) -> str | None:
    """Say how a manifest of 0.1.0, which has no checksum, contradicts its card. A lost or replaced card cannot."""
    try:
        info = read_card_header()["dataset_info"]
        metainfo = described_metainfo(info["description"])
        rows = {split["name"]: split["num_examples"] for split in info["splits"]}
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        return None
    if rows != {name: split.rows for name, split in manifest.splits.items()}:
        return f"its rows are not those that {CARD_NAME} counts, {rows}"
    return f"its metainfo is not that of {CARD_NAME}" if metainfo not in (None, manifest.metainfo) else None


def with_origins(manifest: Manifest) -> Manifest:
    """Give each split an origin. Before 0.3.0, only the folder had a source, whose options marked appended rows."""
    origin = Origin("written" if "#appended" in manifest.source.options else manifest.source.name)
    splits = {name: replace(split, origin=split.origin or origin) for name, split in manifest.splits.items()}
    return replace(manifest, splits=splits)


def lowest_format_version(metainfo: Metainfo, shard: Shard, is_shrunk: bool) -> int:
    """Return the format version that a shard needs: 1, unless it holds something that 0.1.0 cannot read."""
    if shard.outside and shard.outside.mask_rule:
        return 3
    has_new_images = metainfo.pixels != "rgb" or metainfo.rasters or is_shrunk
    has_new_files = shard.outside or shard.has_links or "raster" in dict(shard.arrays).values()
    return 2 if has_new_images or has_new_files or metainfo.task in ("multilabel", "regression", "soft_labels") else 1
