"""`write`: stores items from any source as a shard folder."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tqdm.auto import tqdm

from hfvision.errors import DataError, Tally, warn
from hfvision.formats.records.items import EncodedRow, ItemRows
from hfvision.items.item import Item
from hfvision.items.metainfo import Metainfo, Pixels
from hfvision.shards.card import Columns, merged_columns, render_card
from hfvision.shards.manifest import Format, ImageCodec, Manifest, Source, Split, built_files, stored_codec
from hfvision.shards.shard_writer import DEFAULT_SHARD_SIZE
from hfvision.shards.staging import paths_of
from hfvision.sources.hf_datasets.layout import Layout
from hfvision.streaming.stream import Stream
from hfvision.validation import at_least, one_of, parse_size
from hfvision.writing import adding
from hfvision.writing.adding import Mode
from hfvision.writing.attempts import Attempt
from hfvision.writing.destinations import Destination, open_destination
from hfvision.writing.identities import AppendedIds, stored_indexes
from hfvision.writing.items.encoding import Encoder, encoded_rows
from hfvision.writing.items.sharding import Sharder
from hfvision.writing.items.sources import SplitItems, split_items
from hfvision.writing.parallel import Executor, check_executor
from hfvision.writing.shrinking import checked_max_size

if TYPE_CHECKING:
    import datasets

Writable: TypeAlias = "Stream | datasets.Dataset | datasets.IterableDataset | Iterable[Item[Any]]"


def write(
    source: "Writable | Mapping[str, Writable] | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]",
    out: str | os.PathLike[str],
    split: str | None = None,
    *,
    mode: Mode = "overwrite",
    format: Format | None = None,
    image_codec: ImageCodec | None = None,
    max_size: int | None = None,
    shard_size: int | str = DEFAULT_SHARD_SIZE,
    num_workers: int | None = None,
    executor: Executor = "local",
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
    metainfo: Metainfo | None = None,
    classes: Sequence[str] | None = None,
    columns: Mapping[str, str | None] | None = None,
    box_format: str | None = None,
    normalized_boxes: bool = False,
    pixels: Pixels | None = None,
) -> Path | str:
    """Write a stream, a dataset or items as shards.

    A write that fails or is killed leaves the folder as it was. Unlike a build it then starts afresh, because a source
    may give other items the second time.

    An item without a key is named by its position, and objects without an `id` are numbered from 1. A tile becomes an
    image with its own `image_id`, and keeps its `source_key` and `window`. Extras may be numbers, text, arrays,
    tensors, rasters, and lists or dicts of those. Each extra has one type in all rows, so a dict gets None for a key
    that only other rows have. An extra that is None is not stored.

    To append, the task, the keypoints and the presence of masks must agree with the folder. Classes are matched by
    name, so labels that are only numbers need `classes` to join named ones. New classes follow the old ones, and get
    unused category ids if they bring none. From the first image id that the split already has, the new rows are
    renumbered, with a warning.

    Args:
        source: A stream, a `datasets` dataset, any iterable of items, a dict of those by split, or a shard folder.
        out: A folder or an fsspec URL.
        split: The name of the split. The default is the split that a stream was opened from, or else "train". If the
            source has several splits, this chooses the only one to write.
        mode: "overwrite" replaces the splits that are written. Other splits stay if they have the same classes and
            settings, and a warning names any that go. "append" adds rows or a split, and changes no existing shard.
        format: "arrow", "tar" or "parquet". The default is "arrow", or the format of the folder that is appended to.
        image_codec: The codec of images that were changed; the others keep their bytes. It is "png" (the default),
            "jpeg" at quality 95, or "original", with which a JPEG that was only shrunk stays a JPEG. "tiled" applies
            to all images, as in `build`. Masks are always lossless.
        max_size: The longest side to store, in pixels. Shrunk JPEGs stay JPEGs only with `image_codec="original"`.
        shard_size: The approximate size of a shard: bytes, or text such as "500MB".
        num_workers: How many workers transform and encode a stream's items. On Linux the default is the number of
            cores, up to 8. The bytes written do not depend on it. Other iterables are read in the calling process.
        executor: "local" uses forked processes. "ray" uses Ray tasks, whose nodes must reach the stream's shards.
        storage_options: Options for the file system of `out`, and of a source that is a URL.
        progress: Whether to show a progress bar.
        metainfo: The metainfo for items that have none.
        classes: The name of each label, for such items or for a dataset. Without names, a class is named by its number.
        columns: Which column of a `datasets` dataset has which role, such as `{"mask": "annotation"}`.
        box_format: The format of that dataset's boxes: "xywh", "xyxy" or "cxcywh".
        normalized_boxes: Whether that dataset's boxes run from 0 to 1.
        pixels: "native" keeps the images' own bands and dtype. The default follows the source's metainfo, or the folder
            that is appended to. A TIFF that is read in place stays where it is.

    Returns:
        The shard folder: a `Path`, or the URL if it is remote.

    Example:
        ```python
        tiles = hfvision.stream("shards/coco", "train").tile(512)
        hfvision.write(tiles, "shards/tiles", image_codec="jpeg")
        ```
    """
    one_of(mode, "mode", Mode)
    check_executor(executor)
    settings = Settings(
        None if format is None else one_of(format, "format", Format),
        None if image_codec is None else one_of(image_codec, "image_codec", ImageCodec),
        checked_max_size(max_size),
        parse_size(shard_size, "shard_size"),
        None if num_workers is None else at_least(0, num_workers, "num_workers"),
        executor,
        progress,
        None if pixels is None else one_of(pixels, "pixels", Pixels),
    )
    if not isinstance(metainfo, Metainfo | None):
        raise TypeError(f"metainfo is an hfvision.Metainfo, such as a stream's, not a {type(metainfo).__name__}.")
    options = dict(storage_options or {})
    only_source_is_remote = isinstance(source, str) and "://" in source and "://" not in os.fspath(out)
    destination = open_destination(out, None if only_source_is_remote else options)
    splits = split_items(
        source, split, Layout(box_format, normalized_boxes, columns, classes, pixels), metainfo, options
    )
    if (executor == "ray" or (num_workers or 0) > 1) and not all(isinstance(s.items, Stream) for s in splits.values()):
        warn("Only a stream is shared among workers. An iterable is read and written in this process.")
    write_splits(splits, destination, mode, settings)
    return destination.location


@dataclass(frozen=True)
class Settings:
    """The arguments of `write`, checked."""

    format: Format | None
    codec: ImageCodec | None
    max_size: int | None
    shard_bytes: int
    workers: int | None
    executor: Executor
    progress: bool
    pixels: Pixels | None

    def beside(self, earlier: Manifest | None, where: Destination) -> tuple[Format, ImageCodec]:
        """The container and the codec for rows that join those of `earlier`."""
        if earlier is None:
            return self.format or "arrow", self.codec or "png"
        codec = self.codec or ("tiled" if earlier.image_codec == "tiled" else "png")
        if self.format not in (None, earlier.format) or stored_codec(codec) != earlier.image_codec:
            raise DataError(
                f"{where} has {earlier.format} shards with the image codec {earlier.image_codec!r}, and appended ones "
                "must be alike. Leave out format and image_codec."
            )
        return earlier.format, codec


def write_splits(splits: Mapping[str, SplitItems], destination: Destination, mode: Mode, settings: Settings) -> None:
    destination.check()
    with destination.staging(resume=False) as store, (attempt := Attempt(store)).running():
        extended, card = adding.manifest_to_extend(destination, mode), destination.card()
        container, codec = settings.beside(extended, destination)
        sharder = Sharder(attempt, container, settings.shard_bytes, (extended and card.columns) or [])
        new = _write_shards(splits, sharder, codec, destination, extended, settings)
        earlier, columns = destination.manifest(), sharder.columns
        if new is None:
            if extended is None:
                raise DataError(f"The source has no items, so nothing was written to {destination}.")
            return
        if extended:
            adding.check_parts(destination, extended, sharder.parts)
            final, kept = adding.appended(extended, new), paths_of(extended)
        else:
            final, columns = _with_other_splits(earlier, card.columns or [], new, columns)
            kept = built_files(split for name, split in final.splits.items() if name not in new.splits)
        is_whole = not any(shard.outside for shard in final.shards())  # or stock readers would see only a part
        destination.commit(final, render_card(final, columns, card) if is_whole else None, kept, attempt.check_turn)
    if loss := adding.loss(earlier, final, destination):
        warn(loss)


def _with_other_splits(
    earlier: Manifest | None, old: Columns, new: Manifest, columns: Columns
) -> tuple[Manifest, Columns]:
    if (final := adding.with_other_splits(earlier, new)) is not new:
        with suppress(ValueError):
            return final, merged_columns(old, columns)
    return new, columns


def _write_shards(
    splits: Mapping[str, SplitItems],
    sharder: Sharder,
    codec: ImageCodec,
    destination: Destination,
    earlier: Manifest | None,
    settings: Settings,
) -> Manifest | None:
    """The manifest of the new shards alone, with metainfo for the earlier ones too. None if there are no items."""
    metainfo, parts, remarks, written = earlier.metainfo if earlier else None, None, Tally(), {}
    lengths = [len(own.items) if isinstance(own.items, Sized) else None for own in splits.values()]
    total = None if None in lengths else sum(filter(None, lengths))
    with tqdm(total=total, desc="write", unit=" items", disable=not settings.progress) as bar:
        for name, source in splits.items():
            rows = ItemRows(source.metainfo, settings.pixels, metainfo, parts)
            first = earlier.splits[name].rows if earlier and name in earlier.splits else 0
            encoder = Encoder(codec, settings.max_size, first, settings.pixels)
            ids = AppendedIds(name, (index for _, index in stored_indexes(destination, earlier, name)))
            with closing(encoded_rows(source, rows, encoder, remarks, settings.executor, settings.workers)) as encoded:
                shards = tuple(sharder.shards(_finished(encoded, ids, bar), rows, adding.shard_names(name, earlier)))
            if shards and rows.metainfo:
                metainfo, parts = rows.metainfo, rows.parts
                written[name] = Split(shards, adding.own_ids(metainfo, source.metainfo or metainfo))
    if metainfo is None or not written:
        return None
    if empty := [name for name in splits if name not in written]:
        warn(f"The {' and '.join(empty)} split has no items, so it was not written.")
    remarks.warn(listed_by=None)
    origin = Source("written", {"max_size": settings.max_size} if settings.max_size else {})
    stored = adding.ordered_splits(written, metainfo)
    return Manifest(sharder.version, sharder.container, origin, metainfo, stored, stored_codec(codec))


def _finished(rows: Iterator[EncodedRow], ids: AppendedIds, bar: tqdm) -> Iterator[EncodedRow]:
    for row in rows:
        ids.make_distinct(row.row)
        bar.update()
        yield row
