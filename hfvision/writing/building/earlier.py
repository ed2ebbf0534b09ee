"""What becomes of the build that a folder holds already."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
import pyarrow as pa

from hfvision.errors import DataError
from hfvision.formats.records.contents import Record
from hfvision.formats.registry.source import SourceDataset
from hfvision.shards.card import Columns
from hfvision.shards.index import Index
from hfvision.shards.manifest import APPENDED, Manifest, Skipped, Split
from hfvision.writing.destinations import Destination

_RECORDS_TRIED = 100


class Earlier(NamedTuple):
    """The splits that stay, with what was skipped in their build. `loss` tells of those that go, or are stale."""

    splits: dict[str, Split]
    skipped: tuple[Skipped, ...] = ()
    loss: str = ""


def weigh_earlier(destination: Destination, source: SourceDataset, head: Manifest, columns: Columns) -> Earlier:
    """A build of chosen splits keeps the others, if one manifest can describe them all.

    `head` is the new manifest without its splits, and `columns` are those of its card.
    """
    if (manifest := destination.manifest()) is None:
        return Earlier({})
    contents = source.contents
    others = {name: split for name, split in manifest.splits.items() if name not in contents.splits}
    difference = _difference(manifest, head, destination.card().columns == columns)
    if source.splits is not None and others and not difference:
        files = (file for split in others.values() for shard in split.shards for file in shard.own_files)
        if all(map(destination.holds, files)):
            return Earlier(others, manifest.skipped, _staleness(destination, source, others, manifest.skipped))
        difference = "missing or cut files"
    if lost := others.keys() & contents.left_out:
        raise DataError(
            f"{destination} has shards of the {min(lost)} split, whose images are missing now, and a new build would "
            "delete them. Put the images back, or build into another folder."
        )
    is_other_data = (manifest.source.name, manifest.metainfo.classes) != (source.name, contents.metainfo.classes)
    gone = manifest.splits if is_other_data or APPENDED in manifest.source.options else others
    listed = " and ".join(f"{name} ({split.rows} rows)" for name, split in gone.items())
    reason = f"had {difference}" if difference else "the source no longer has"
    return Earlier(
        {}, (), listed and f"This build replaced {listed} of {manifest.source.name} in {destination}, which {reason}."
    )


def _difference(earlier: Manifest, new: Manifest, has_same_columns: bool) -> str:
    agrees = {
        "another source": earlier.source.name == new.source.name,
        "appended rows": APPENDED not in earlier.source.options,
        "other options": earlier.source.options == msgspec.json.decode(msgspec.json.encode(new.source.options)),
        "another format": earlier.format == new.format,
        "another image codec": earlier.image_codec == new.image_codec,
        "other classes or metainfo": earlier.metainfo == new.metainfo,
        "other columns": has_same_columns,
    }
    return next((difference for difference, is_same in agrees.items() if not is_same), "")


def _staleness(
    destination: Destination, source: SourceDataset, kept: dict[str, Split], skipped: Sequence[Skipped]
) -> str:
    """Images may have moved between splits since, and would then be in two."""
    if source.data_dir is None:  # official files do not change, and those of other splits are not here
        return ""
    now = source.all_splits
    for name, split in kept.items():
        fits = name in now and 0 <= len(now[name]) - split.rows <= len(skipped)
        if not fits or not _has_keys(destination, split, now[name], len(skipped)):
            return (
                f"The {name} split in {destination} stays as it was built, but {source.data_dir} has other images for "
                "it now, so it may share some with the new splits. Build it again too."
            )
    return ""


def _has_keys(destination: Destination, split: Split, records: Sequence[Record], skipped: int) -> bool:
    """Whether the stored split still has the keys of a sample of the source's records."""
    sought = set()
    for record in records[:: -(-len(records) // _RECORDS_TRIED)]:
        with suppress(DataError):
            sought.add(record.load()["key"])
    for shard in split.shards:
        with suppress(pa.ArrowException):
            sought.difference_update(
                Index(pa.py_buffer(destination.read(shard.index) or b"")).column("key").to_pylist()
            )
    return len(sought) <= skipped
