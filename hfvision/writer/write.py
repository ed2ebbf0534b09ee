"""`write`: stores items from any source as a shard folder."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import datasets
from tqdm.auto import tqdm

from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo, Pixels
from hfvision.errors import DataError, one_of, parse_size, warn
from hfvision.parallel import Executor, choose_workers, default_workers
from hfvision.shards.index import summarize
from hfvision.shards.manifest import Format, ImageCodec, Source, Split
from hfvision.shards.writer import DEFAULT_SHARD_BYTES, DEFAULT_SHARD_SIZE
from hfvision.storage.urls import local_path
from hfvision.streams.constructors import numbers_and_origins
from hfvision.streams.constructors import stream as open_stream
from hfvision.streams.sources.columns import ColumnOptions
from hfvision.streams.stream import Stream
from hfvision.targets.class_maps import numbered_classes
from hfvision.writer.destinations import Destination, open_destination
from hfvision.writer.max_size import check_max_size
from hfvision.writer.reconcile import joint_metainfo, unnamed_classes_error
from hfvision.writer.tasks import NewShard, Schema, Task
from hfvision.writer.transaction import WRITTEN, Mode, Transaction, open_transaction
from hfvision.writer.write_sources import SplitItems, split_items
from hfvision.writer.write_tasks import IterableJob, StreamJob, cut_evenly, estimate_row_sizes, shards_needed

_SIZE_TOLERANCE = 1.5  # stored shards keep their rows unless a new plan has this many times more or fewer
_FACTS_OF_ROWS = ("task", "pixels", "ignore_index", "rasters", "keypoint_names")

Writable: TypeAlias = (
    "Stream | datasets.Dataset | datasets.IterableDataset | Iterable[Item[Any]] | Iterable[dict[str, Any]]"
)

_REMEDY = "Give mode='append' to add to those rows, or mode='overwrite' to replace them. Or name another split."


def write(
    source: "Writable | Mapping[str, Writable] | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]",
    out: str | os.PathLike[str],
    split: str | None = None,
    *,
    mode: Mode | None = None,
    format: Format | None = None,
    image_codec: ImageCodec | None = None,
    max_size: int | None = None,
    seek_tables: bool = True,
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
    reduce_zero_label: bool = False,
    pixels: Pixels | None = None,
) -> Path | str:
    """Write a stream, a dataset, items or dicts as shards.

    A write that fails or is killed leaves the folder as it was. Unlike a build it then starts afresh, because a source
    may give other items the second time.

    A key that the split has already is refused. An item without a key is named by its position and its image, and
    objects without an `id` are numbered from 1. A tile becomes an image with its own `image_id`, and keeps its
    `source_key` and `window`. Extras may be numbers, text, arrays, tensors, rasters, and lists or dicts of those. Each
    extra has one type in all rows, so a dict gets None for a key that only other rows have. An extra that is None is
    not stored.

    Splits that are not written always stay, and the task, the keypoints and the presence of masks must agree with
    theirs. Classes are matched by name, so labels that are only numbers need `classes` to join named ones. New classes
    follow the old ones, and get unused category ids if they bring none. Appended rows are renumbered from the first
    image id that the split already has, with a warning.

    Args:
        source: A stream, a dataset of `datasets` or of Ray Data, any iterable of items or of rows as dicts, a dict of
            those by split, or a shard folder.
        out: A folder or an fsspec URL.
        split: The name of the split. The default is the split that a stream was opened from, or else "train". If the
            source has several splits, this chooses the only one to write.
        mode: What to do if `out` has the split already, which is refused by default. "append" adds rows, and changes
            no existing shard. "overwrite" replaces the split. If the source is that split with other targets or
            classes, only the shards that change are written.
        format: "arrow", "tar" or "parquet". The default is the format that `out` has, or else "arrow".
        image_codec: The codec of images that were changed; the others keep their bytes. It is "png" (the default),
            "jpeg" at quality 95, or "original", with which a JPEG that was only shrunk stays a JPEG. "tiled" applies
            to all images, as in `build`. Masks are always lossless. A TIFF takes the place of a PNG where that keeps a
            georeference or a pixel size, which a JPEG loses.
        max_size: The longest side to store, in pixels. Shrunk JPEGs stay JPEGs only with `image_codec="original"`.
        seek_tables: Whether to make the seek tables with which JPEGs are decoded by region, as in `build`.
        shard_size: The approximate size of a shard: bytes, or text such as "500MB". A stream is cut by the size of a
            few of its rows, and into up to 8 smaller shards if each then has 8 MB or 512 rows.
        num_workers: How many shards of a stream are written at once. On Linux the default is the number of cores, up
            to 8. The bytes do not depend on it. With 0, and for other iterables, this process writes them one by one.
        executor: "local" uses forked processes. "ray" uses Ray tasks, whose nodes must reach the source and `out`.
        storage_options: Options for the file system of `out`, and of a source that is a URL.
        progress: Whether to show a progress bar.
        metainfo: The metainfo for items that have none.
        classes: The name of each label, for such items or for a dataset. Without names, a class is named by its number.
            To append another dataset whose numbers mean the same as the stored ones, list them, as ["0", "1"].
        columns: Which column of a dataset or of dicts has which role, such as `{"mask": "annotation"}`.
        box_format: The format of that dataset's boxes: "xywh", "xyxy" or "cxcywh".
        normalized_boxes: Whether that dataset's boxes run from 0 to 1.
        reduce_zero_label: Whether 0 in that dataset's masks means no class, so that the other values drop by 1.
        pixels: "native" keeps the images' own bands and dtype. The default follows the source's metainfo, or the rows
            that stay in `out`. A TIFF that is read in place stays where it is.

    Returns:
        The shard folder: a `Path`, or the URL if it is remote.

    Example:
        ```python
        tiles = hfvision.stream("shards/coco", "train").tile(512)
        hfvision.write(tiles, "shards/tiles", image_codec="jpeg")
        ```
    """
    one_of(mode or "append", "mode", Mode)
    workers, executor = choose_workers(num_workers, executor)
    settings = WriteSettings(
        format=None if format is None else one_of(format, "format", Format),
        codec=None if image_codec is None else one_of(image_codec, "image_codec", ImageCodec),
        max_size=check_max_size(max_size),
        shard_bytes=parse_size(shard_size, "shard_size"),
        workers=workers,
        executor=executor,
        progress=progress,
        pixels=None if pixels is None else one_of(pixels, "pixels", Pixels),
        seek_tables=seek_tables,
        has_stated_classes=classes is not None or metainfo is not None,
    )
    if not isinstance(metainfo, Metainfo | None):
        raise TypeError(f"metainfo is an hfvision.Metainfo, such as a stream's, not a {type(metainfo).__name__}.")
    options = dict(storage_options or {})
    only_source_is_remote = isinstance(source, str) and not local_path(source) and local_path(out)
    destination = open_destination(out, None if only_source_is_remote else options)
    layout = ColumnOptions(box_format, normalized_boxes, columns, classes, pixels, reduce_zero_label)
    splits = split_items(source, split, layout, metainfo, options)
    are_streams = all(isinstance(source.items, Stream) for source in splits.values())
    if (executor == "ray" or (workers or 0) > 1) and not are_streams:
        warn("Only a stream is shared among workers. An iterable is read and written in this process.")
    write_splits(splits, destination, mode, settings)
    return destination.location


@dataclass(frozen=True)
class WriteSettings:
    """The arguments of `write`, checked. A caller who has stated the classes vouches for their numbers."""

    format: Format | None = None
    codec: ImageCodec | None = None
    max_size: int | None = None
    shard_bytes: int = DEFAULT_SHARD_BYTES
    workers: int | None = None
    executor: Executor = "local"
    progress: bool = True
    pixels: Pixels | None = None
    seek_tables: bool = True
    has_stated_classes: bool = False


def write_splits(
    splits: Mapping[str, SplitItems],
    destination: Destination,
    mode: Mode | None,
    settings: WriteSettings,
    can_make_again: Callable[[Split], bool] = lambda split: False,
) -> None:
    """Write each split's items in one transaction. Without a mode, `can_make_again` tells which splits may go."""
    destination.check()
    with open_transaction(destination, settings.seek_tables) as transaction:
        stored = transaction.stored_splits
        are_named = all(split.is_named for split in splits.values())
        if mode == "overwrite" and len(stored) > 1 and "train" in stored and not are_named:
            raise DataError(f"{destination} has the splits {', '.join(stored)}. Name the one to replace with split=.")
        transaction.claim(splits, mode, can_make_again, _REMEDY)
        transaction.store_as(settings.format, settings.codec, like=transaction.earlier)
        transaction.start(resumable=None)
        lengths = [len(split.items) if isinstance(split.items, Sized) else None for split in splits.values()]
        total = None if None in lengths else sum(filter(None, lengths))
        if mode == "append" and transaction.kept and not settings.has_stated_classes:
            guard = partial(_guard_unnamed_classes, stored=transaction.kept.metainfo, destination=destination)
            splits = {name: guard(source) if name in stored else source for name, source in splits.items()}
        new_shards: list[NewShard] = []
        with tqdm(total=total, desc="write", unit=" items", disable=not settings.progress) as bar:
            for name, source in splits.items():
                new_shards += _write_split(transaction, name, source, new_shards, settings, bar)
        written = {new.split: splits[new.split].metainfo or new.schema.metainfo for new in new_shards}
        empty = [name for name in splits if name not in written]
        if mode == "append" and stored and not new_shards:
            return
        if not new_shards or (mode != "append" and stored.keys() & empty):
            raise DataError(
                f"The source has no items for {' and '.join(empty)}, so nothing was written to {destination}."
            )
        options = {"max_size": settings.max_size} if settings.max_size else {}
        transaction.commit(new_shards, Source(WRITTEN.name, options), WRITTEN, written)
    if empty:
        warn(f"The {' and '.join(empty)} split has no items, so it was not written.")
    transaction.remarks.warn(listed_by=None)


def _guard_unnamed_classes(source: SplitItems, stored: Metainfo, destination: Destination) -> SplitItems:
    """Refuse to append a source whose classes would be merged with the stored ones only by their numbers.

    An iterable is checked while it is read. Items without metainfo pass, since their labels are the folder's own.
    """
    unnamed = numbered_classes(stored)

    def refusal(metainfo: Metainfo) -> DataError:
        remedy = "name the classes of both with map_classes, and write their concat"
        return unnamed_classes_error("the dataset to append", destination, metainfo.classes, remedy)

    def checked_items() -> Iterator[Any]:
        checked = None
        for item in source.items:
            metainfo = getattr(item, "metainfo", None)
            if metainfo and metainfo is not checked:
                checked = metainfo
                # An IterableDataset has not listed its numbers, so they may be any.
                if unnamed & numbered_classes(metainfo if metainfo.classes else stored):
                    raise refusal(metainfo if len(metainfo.classes) > len(stored.classes) else stored)
            yield item

    if not isinstance(source.items, Stream):
        return source._replace(items=checked_items())
    numbers, origins = numbers_and_origins(source.items)
    location = destination.location
    if numbers & unnamed and (location.resolve() if isinstance(location, Path) else location) not in origins:
        raise refusal(source.items.metainfo)
    return source


def _write_split(
    transaction: Transaction, name: str, source: SplitItems, before: list[NewShard], settings: WriteSettings, bar: tqdm
) -> list[NewShard]:
    """Stage one split's shards. Its classes go on from those of `before`, the shards of this call's other splits."""
    kept = transaction.kept
    number = transaction.first_number(name)
    items = source.items
    metainfo = kept.metainfo if kept else None
    job_class = StreamJob if isinstance(items, Stream) else IterableJob
    job = job_class(
        source,
        transaction.container,
        codec=settings.codec or ("tiled" if transaction.codec == "tiled" else "png"),
        max_size=settings.max_size,
        pixels=settings.pixels,
        stored_rows=kept.splits[name].rows if kept and name in kept.splits else 0,
        metainfo=joint_metainfo(metainfo, before) if before else metainfo,
    )
    if not isinstance(items, Stream):
        task = Task(name, name, source=(number, settings.shard_bytes))
        return transaction.run(job, [task], 1, "threads", bar)
    assert isinstance(job, StreamJob)
    if not len(items):
        return []
    sizes = estimate_row_sizes(len(items), job.measure)
    tasks = _plan_corrections(transaction, name, job, shards_needed(sizes, settings.shard_bytes), settings.shard_bytes)
    if not tasks:
        blocks = enumerate(cut_evenly(sizes, settings.shard_bytes), number)
        tasks = [Task(f"{name}-{shard:05d}", name, rows) for shard, rows in blocks]
    if settings.executor == "ray":
        return transaction.run(job, tasks, settings.workers, "ray", bar)
    workers = settings.workers if transaction.destination.is_shared_with_forks else 1
    if workers is None:
        workers = default_workers() if sys.platform == "linux" else 1  # forks are safe only there
    return transaction.run(job, tasks, min(workers, len(tasks)), "processes", bar)


def _plan_corrections(transaction: Transaction, name: str, job: StreamJob, needed: int, limit: int) -> list[Task]:
    """Make a task for each stored shard, or none unless the stream has stored keys in their order.

    `needed` is the number of shards of `limit` bytes that the stream would fill.
    """
    earlier = transaction.earlier
    destination = transaction.destination
    stream = job.source.items
    assert isinstance(stream, Stream)
    if earlier is None or name not in earlier.splits or job.stored_rows or job.max_size or job.metainfo is None:
        return []
    shards = earlier.splits[name].shards
    if (
        (transaction.container, transaction.codec) != (earlier.format, earlier.image_codec)
        or any(getattr(earlier.metainfo, fact) != getattr(job.metainfo, fact) for fact in _FACTS_OF_ROWS)
        or needed > _SIZE_TOLERANCE * len(shards)
        or (limit != DEFAULT_SHARD_BYTES and len(shards) > _SIZE_TOLERANCE * needed)
        or any(shard.outside or not all(map(destination.holds, shard.own_files)) for shard in shards)
    ):
        return []
    keys = (stream.info(position)["key"] for position in range(len(stream)))
    tasks = []
    sought = next(keys)
    position = 0
    stored_position = 0
    for shard in shards:
        index = destination.index(shard)
        start = position
        for key in index.column("key").to_pylist():
            if key == sought:
                position += 1
                sought = next(keys, None)
        new = NewShard(name, shard, Schema(job.metainfo), summarize(index), is_in_place=True)
        tasks.append(Task(Path(shard.path).stem, name, range(start, position), (new, stored_position)))
        stored_position += shard.rows
    if sought is not None:
        return []
    job.stored = open_stream(destination.location, name, storage_options=destination.options)
    return [task for task in tasks if task.rows]
