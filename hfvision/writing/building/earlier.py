"""What becomes of the build that a folder holds already."""

from typing import NamedTuple

import msgspec

from hfvision.errors import DataError
from hfvision.formats.registry.source import SourceDataset
from hfvision.shards.card import has_features
from hfvision.shards.manifest import Format, ImageCodec, Manifest, Skipped, Split
from hfvision.writing.building.destinations import LocalDestination, RemoteDestination


class Earlier(NamedTuple):
    """The splits that stay, with what was skipped in their build. `loss` tells the user of those that go."""

    splits: dict[str, Split]
    skipped: tuple[Skipped, ...] = ()
    loss: str = ""


def weigh_earlier(
    destination: LocalDestination | RemoteDestination, source: SourceDataset, container: Format, codec: ImageCodec
) -> Earlier:
    """A build of chosen splits keeps the others, if one manifest can describe them all."""
    if (manifest := destination.manifest()) is None:
        return Earlier({})
    contents = source.contents
    others = {name: split for name, split in manifest.splits.items() if name not in contents.splits}
    difference = _difference(destination, manifest, source, container, codec)
    if source.splits is not None and others and not difference:
        files = (file for split in others.values() for shard in split.shards for file in (shard, shard.index))
        if all(map(destination.holds, files)):
            return Earlier(others, manifest.skipped)
        difference = "missing or cut files"
    if lost := others.keys() & contents.left_out:
        raise DataError(
            f"{destination} has shards of the {min(lost)} split, whose images are missing now, and a new build would "
            "delete them. Put the images back, or build into another folder."
        )
    is_other_data = (manifest.source.name, manifest.metainfo.classes) != (source.name, contents.metainfo.classes)
    gone = manifest.splits if is_other_data else others
    listed = " and ".join(f"{name} ({split.rows} rows)" for name, split in gone.items())
    reason = f"had {difference}" if difference else "the source no longer has"
    return Earlier(
        {}, (), listed and f"This build replaced {listed} of {manifest.source.name} in {destination}, which {reason}."
    )


def _difference(
    destination: LocalDestination | RemoteDestination,
    manifest: Manifest,
    source: SourceDataset,
    container: Format,
    codec: ImageCodec,
) -> str:
    contents = source.contents
    agrees = {
        "another source": manifest.source.name == source.name,
        "other options": manifest.source.options == msgspec.json.decode(msgspec.json.encode(source.options)),
        "another format": manifest.format == container,
        "another image codec": manifest.image_codec == codec,
        "other classes or metainfo": manifest.metainfo == contents.metainfo,
        "other columns": has_features(destination.card(), contents.features, container, contents.frames),
    }
    return next((difference for difference, is_same in agrees.items() if not is_same), "")
