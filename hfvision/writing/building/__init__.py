"""Builds a shard folder from a dataset's own files."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from tqdm.auto import tqdm

from hfvision.errors import DataError, warn
from hfvision.formats.records.findings import OnError
from hfvision.formats.registry.catalog import CATALOG, known_name
from hfvision.formats.registry.source import SourceDataset
from hfvision.garbage import no_garbage_collection, only_new_garbage_collected
from hfvision.items.metainfo import Pixels
from hfvision.parallel import Executor, check_executor, default_workers
from hfvision.shards.manifest import Format, ImageCodec, Source, stored_codec
from hfvision.shards.shard_writer import DEFAULT_SHARD_SIZE
from hfvision.validation import at_least, one_of, parse_size
from hfvision.writing.building.job import BuildJob, listed, pointing_to_check
from hfvision.writing.building.planning import plan_shards
from hfvision.writing.building.rebuilding import Rebuild, origin_of
from hfvision.writing.building.storing import Storing
from hfvision.writing.destinations import open_destination, warn_of_skipped
from hfvision.writing.joining import join_metainfo, new_labels
from hfvision.writing.shrinking import checked_max_size
from hfvision.writing.transaction import Transaction, open_transaction

_REMEDY = "Choose another folder with out, or replace those rows with overwrite=True (--overwrite)."
_SMALL_ROW_BYTES = 16_000


def build(
    name: str = "auto",
    data_dir: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    format: Format | None = None,
    *,
    overwrite: bool = False,
    image_codec: ImageCodec | None = None,
    max_size: int | None = None,
    pixels: Pixels | None = None,
    in_place: bool | None = None,
    splits: str | Iterable[str] | None = None,
    shuffle: bool = False,
    on_error: OnError = "raise",
    seek_tables: bool = True,
    shard_size: int | str = DEFAULT_SHARD_SIZE,
    num_workers: int | None = None,
    executor: Executor = "local",
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
    **options: Any,
) -> Path | str:
    """Write a dataset's files as shards.

    An interrupted build leaves the earlier one in place. When you run it again, it keeps the shards that it finished.
    For one version of pyarrow and `datasets`, the same input gives the same bytes, whatever the executor, the number
    of workers, the destination or the interruptions.

    Args:
        name: The dataset or format, such as "coco_detection". "auto" recognises it from the files, and prints it.
        data_dir: The folder with the dataset's files, unpacked or not. Without it, the official files are downloaded.
        out: The folder or fsspec URL for the shards, `shards/NAME` by default. The splits of an earlier build from
            this source are replaced. Other splits and files stay, and so does what you added to the dataset card. A
            trial write checks a bucket and its keys before the source is read.
        format: The container: "arrow", "tar" or "parquet". hfvision reads all three in the same way. The default is
            "arrow", or the container of the splits that stay.
        overwrite: Whether to replace splits whose rows this build cannot make again, such as appended rows or those of
            another dataset. Without it, such a build is refused.
        image_codec: "original" keeps each file's bytes, and is the default unless tiled splits stay. "tiled" stores
            images and masks losslessly in blocks, so that crops and tiles decode only the blocks that they touch.
            "png" and "jpeg" choose the codec of the images that `max_size` shrinks. With "original", a shrunk JPEG
            stays a JPEG, at quality 95, and any other shrunk image becomes a PNG.
        max_size: The longest side to store, in pixels. Larger images are shrunk with their boxes, masks and keypoints,
            and smaller ones keep their bytes. `to_original`, `coco_results` and `coco_ground_truth` still use the
            source's pixels, but an export has the shrunk images.
        pixels: "native" keeps each image's own bands and dtype. By default images are read as 8-bit RGB.
        in_place: Whether TIFFs stay where they are, so that the shards hold only their paths. By default this applies
            to slides, and to tiled TIFFs that are too large for a shard.
        splits: The splits to download and build, all by default. Other splits in `out` stay, and classes are matched
            with theirs by name. A warning names any whose images have changed in the source.
        shuffle: Whether to store the rows in a fixed random order, so that data that is sorted by class mixes well.
        on_error: "raise" stops at the first unreadable record. "skip" decodes every image, leaves out those whose
            pixels or annotations cannot be read, and lists each under `skipped` in the manifest, with its `file`,
            `record` and `reason`.
        seek_tables: Whether to make the seek tables with which JPEGs are decoded by region. They add under 5% to the
            JPEGs' bytes. Making them also finds the JPEGs that are cut off.
        shard_size: The approximate size of a shard: bytes, or text such as "500MB" or "1GiB". A shard holds at least
            one row.
        num_workers: How many shards are written at once. The default is the number of cores, up to 8, or 1 for rows
            under 16 kB. On Ray it is the cluster's CPUs.
        executor: "local" writes in threads. "ray" uses the connected Ray cluster, else that of `RAY_ADDRESS`, else one
            that it starts and stops on this machine.
        storage_options: Options for the file system of a URL in `out`, such as its keys.
        progress: Whether to show a progress bar.
        **options: The dataset's own options, such as `ann_file`. `hfvision list` shows them.

    Returns:
        The shard folder: a `Path`, or the URL if it is remote.

    Example:
        ```python
        folder = hfvision.build(data_dir="coco", out="shards/coco", max_size=1280)
        stream = hfvision.stream(folder, "train")
        ```
    """
    one_of(format or "arrow", "format", Format)
    one_of(image_codec or "original", "image_codec", ImageCodec)
    check_executor(executor)
    one_of(on_error, "on_error", OnError)
    num_workers = None if num_workers is None else at_least(1, num_workers, "num_workers")
    limit = parse_size(shard_size, "shard_size")
    if max_size is not None and isinstance(name, str) and "max_size" in CATALOG[known_name(name)].option_types():
        options, max_size = options | {"max_size": max_size}, None  # a registered function has its own use for it
    options |= {name: value for name, value in (("pixels", pixels), ("in_place", in_place)) if value is not None}
    storing = Storing(image_codec or "original", checked_max_size(max_size))
    source = replace(SourceDataset.open(name, data_dir, options), shuffled=shuffle, skips=on_error == "skip")
    if isinstance(splits, Mapping):
        raise TypeError("splits chooses among the dataset's own splits. To set a share aside, use Stream.hold_out.")
    if splits is not None:
        source = source.only([splits] if isinstance(splits, str) else splits)
    destination = open_destination(Path("shards", source.name) if out is None else out, storage_options)
    destination.check()  # before the source is downloaded and parsed
    source.find_files()  # outside pointing_to_check: `check` cannot help with a missing folder
    with no_garbage_collection(), pointing_to_check(source):
        contents = source.contents
    with only_new_garbage_collected(), open_transaction(destination, seek_tables) as transaction:
        stale = _claim_splits(transaction, source, storing, overwrite)
        transaction.store_as(format, image_codec and stored_codec(image_codec), like=transaction.kept)
        storing = replace(storing, codec="tiled") if transaction.codec == "tiled" else storing
        tasks = plan_shards(contents, limit, transaction.container, storing)
        job = BuildJob(source, transaction.container, storing, executor == "ray")
        transaction.start(resumable=tasks)
        transaction.skipped += listed(source, source.skipped)
        workers = num_workers or (None if executor == "ray" else _default_workers(source, storing))
        total = sum(len(task.rows) for task in tasks)
        with tqdm(total=total, desc=source.name, unit=" images", disable=not progress) as bar:
            # Reading, hashing and writing release the GIL, and with threads a script needs no `__main__` guard.
            parts = transaction.run(job, tasks, workers, "ray" if executor == "ray" else "threads", bar)
        _check_readable(transaction, source, {part.split for part in parts})
        ids = {name: contents.category_ids.get(name) or contents.metainfo.category_ids for name in contents.splits}
        transaction.commit(
            parts,
            Source(source.name, source.options | ({"max_size": storing.max_size} if storing.max_size else {})),
            origin_of(source),
            {name: msgspec.structs.replace(contents.metainfo, category_ids=ids[name]) for name in ids},
        )
    for message in stale:
        warn(message)
    transaction.remarks.warn()
    if source.skips:
        warn_of_skipped(transaction.skipped, destination)
    return destination.location


def _claim_splits(transaction: Transaction, source: SourceDataset, storing: Storing, overwrite: bool) -> list[str]:
    """Claim the splits that the build replaces, and return warnings about those that stay."""
    stored, contents, destination = transaction.stored_splits, source.contents, transaction.destination
    if transaction.earlier is None:
        return []
    if transaction.earlier.image_codec == "tiled":
        storing = replace(storing, codec="tiled")  # rows are compared as they are stored
    rebuild = Rebuild(source, storing, destination, transaction.earlier.metainfo)
    names = {*contents.splits, *(name for name, split in stored.items() if rebuild.has_moved(name, split))}
    transaction.claim(
        names, "overwrite" if overwrite else None, lambda name: rebuild.makes_again(stored[name]), _REMEDY
    )
    if (kept := transaction.kept) is None:
        return []
    others = f"the {' and '.join(kept.splits)} split in {destination}"
    new_labels(contents.metainfo, join_metainfo(kept.metainfo, contents.metainfo, source.name, others), source.name)
    return list(
        filter(None, (rebuild.staleness(name, split, len(kept.skipped)) for name, split in kept.splits.items()))
    )


def _check_readable(transaction: Transaction, source: SourceDataset, written: set[str]) -> None:
    """Raise if all images were skipped, or all of a split that the folder has."""
    emptied = [name for name in source.contents.splits if name not in written and name in transaction.stored_splits]
    if emptied or not written:
        what = f"the {emptied[0]} split of {source.name}" if written else source.name
        raise DataError(f"Not one image of {what} can be read. The first fault: {transaction.skipped[0].reason}")


def _default_workers(source: SourceDataset, storing: Storing) -> int:
    """The time of small rows is all in Python, where threads only hold each other up."""
    sizes = [record.nbytes for records in source.contents.splits.values() for record in records]
    is_small = storing.keeps_all_bytes and sum(sizes) < _SMALL_ROW_BYTES * len(sizes)
    return 1 if is_small else default_workers()
