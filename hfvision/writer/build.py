"""`build`: makes a shard folder from a dataset's own files, and tells which stored splits it makes again."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import xxhash
from datasets import Features
from tqdm.auto import tqdm

from hfvision.codecs.encoded import checksum
from hfvision.data.metainfo import Metainfo, Pixels
from hfvision.errors import DataError, one_of, parse_size, warn
from hfvision.formats.common.records import Record
from hfvision.formats.common.report import OnError, Reporter
from hfvision.formats.registry import SourceDataset
from hfvision.parallel import Executor, choose_workers, default_workers, parallel_map
from hfvision.shards.index import Index
from hfvision.shards.manifest import Format, ImageCodec, Origin, Source, Split
from hfvision.shards.schema import requested_splits
from hfvision.shards.writer import DEFAULT_SHARD_SIZE
from hfvision.targets.base import Relabeling
from hfvision.targets.detection import relabel_column
from hfvision.targets.registry import task_kind
from hfvision.utils import no_garbage_collection, only_new_garbage_collected
from hfvision.writer.build_tasks import BuildJob, ImageEncoding, list_skipped, plan_shards, suggest_check
from hfvision.writer.destinations import Destination, open_destination, warn_of_skipped
from hfvision.writer.max_size import check_max_size
from hfvision.writer.reconcile import join_metainfo, new_labels
from hfvision.writer.transaction import Transaction, open_transaction

_RECORDS_TRIED = 100
_STORAGE_OPTIONS = ("pixels", "in_place")
_REMEDY = "Choose another folder with out, or replace those rows with overwrite=True (--overwrite)."
_SMALL_ROW_BYTES = 16_000


def _describe_origin(source: SourceDataset) -> Origin:
    """Describe a source for the manifest. Its path is hashed, since shards travel to people who need not know it."""
    options = sorted((name, value) for name, value in source.options.items() if name not in _STORAGE_OPTIONS)
    files = [option for option in options if option[0].endswith(("_file", "_dir"))]
    folder = source.data_dir and source.data_dir.resolve(), files
    return Origin(source.name, *(xxhash.xxh3_64_hexdigest(ascii(fact).encode()) for fact in (folder, options)))


class _Rebuild:
    """Compares a source with the splits that `destination` has."""

    def __init__(
        self, source: SourceDataset, encoding: ImageEncoding, destination: Destination, stored: Metainfo
    ) -> None:
        self._source = source
        self._encoding = encoding
        self._destination = destination
        self._stored = stored
        self._origin = _describe_origin(source)
        self._digests: dict[tuple[str, ...], set[int]] = {}

    def makes_again(self, split: Split) -> bool:
        """Tell whether the split is of this source, or else has only images and targets that this source gives too."""
        assert split.origin
        contents = self._source.contents
        kind = task_kind(contents.metainfo)
        if split.origin == self._origin or split.origin.name != self._origin.name:
            return split.origin == self._origin
        if split.origin.folder == self._origin.folder:  # the same files, read in another way
            return self._reproduced_share(split, ("image",)) == 1
        names_masks_alike = kind.classifies != "pixels" or self._stored.classes == contents.metainfo.classes
        return names_masks_alike and self._reproduced_share(split, ("image", kind.column)) == 1

    def has_moved(self, name: str, split: Split) -> bool:
        """Tell whether the source has no such split now, and most of its images are in those that are built."""
        is_lost = split.origin == self._origin and self._source.splits is None and name not in self._source.all_splits
        return is_lost and self._reproduced_share(split, ("image",)) > 0.5

    def stale_warning(self, name: str, split: Split, skipped: int) -> str | None:
        """Return a warning if the source now has other images for a split that stays.

        Raise DataError if some of its images have moved into the splits that are built.
        """
        source = self._source
        if source.data_dir is None or split.origin not in (self._origin, Origin(source.name)):
            return None  # official files do not change, and those of other splits are not here
        records = source.all_splits.get(name, ())
        if 0 <= len(records) - split.rows <= skipped and len(self._missing_keys(split, records)) <= skipped:
            return None
        stays = f"The {name} split in {self._destination} stays as it was built, but {source.data_dir} has"
        if self._reproduced_share(split, ("image",)):
            remedy = "Build it again too" if records else "Build into another folder"
            raise DataError(
                f"The {name} split in {self._destination} has images that {source.data_dir} now has in "
                f"{' or '.join(source.contents.splits)}, so two splits would share them. {remedy}."
            )
        if not records:
            return f"{stays} no images for it now. To be rid of it, build into another folder."
        return f"{stays} other images for it now. To have those, build it again too."

    def _missing_keys(self, split: Split, records: Sequence[Record]) -> set[str]:
        """Find the keys of a sample of records that the stored split lacks."""
        keys = set()
        for record in records[:: math.ceil(len(records) / _RECORDS_TRIED)]:
            with suppress(DataError):
                keys.add(record.load(Reporter())["key"])
        for shard in split.shards:
            keys.difference_update(self._destination.index(shard).column("key").to_pylist())
        return keys

    def _reproduced_share(self, split: Split, columns: tuple[str, ...]) -> float:
        """Find the share of the stored rows whose `columns` the build gives too. This reads the whole source."""
        if columns not in self._digests:
            records = chain.from_iterable(self._source.contents.splits.values())
            self._digests[columns] = set(parallel_map(partial(self._digest_of_record, columns), records))
        found = 0
        for shard in split.shards:
            with suppress(DataError, KeyError, pa.ArrowException):  # the index is lost, or has other columns
                index = self._destination.index(shard)
                rows = zip(*(self._stored_values(index, name).to_pylist() for name in columns), strict=True)
                found += sum(_digest(row) in self._digests[columns] for row in rows)
        return found / split.rows

    def _stored_values(self, index: Index, name: str) -> pa.Array:
        values = index.column(name)
        metainfo = self._source.contents.metainfo
        if name in index.image_columns:
            return values.field("xxh3")
        has_labels = task_kind(metainfo).classifies is not None
        return relabel_column(values, Relabeling(self._stored, metainfo).labels) if has_labels else values

    def _digest_of_record(self, columns: tuple[str, ...], record: Record) -> int:
        contents = self._source.contents
        skipped = (DataError,) if self._source.skips else ()
        with suppress(*skipped):  # flaws are reported when the shards are written
            row = self._encoding.row(record.load(Reporter()), contents.features, contents.metainfo)
            return _digest(_as_indexed(row.get(name), name, contents.features) for name in columns)
        return -1


def _as_indexed(value: object, column: str, features: Features) -> object:
    """Return a row's value as an index gives it back. An image stands there as its checksum."""
    if isinstance(value, bytes):
        return checksum(value)
    return pa.scalar(value, features.arrow_schema.field(column).type).as_py()


def _digest(values: Iterable[object]) -> int:
    return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(list(values)))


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
    split: str | None = None,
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
        pixels: "native" keeps each image's own bands and dtype. By default images are read as 8-bit RGB, and those
            that would lose bands or most of their levels are refused. "rgb" converts them too.
        in_place: Whether TIFFs stay where they are, so that the shards hold only their paths. By default this applies
            to slides, and to tiled TIFFs that are too large for a shard.
        split: The only split to download and build. By default all are built. Other splits in `out` stay, and classes
            are matched with theirs by name. A warning names any whose images have changed in the source, and the
            build is refused if some have moved into a split that is built.
        splits: Several such splits, in the place of `split`.
        shuffle: Whether to store the rows in a fixed random order, so that data that is sorted by class mixes well.
        on_error: "raise" stops at the first unreadable record. "skip" decodes every image, leaves out those whose
            pixels or annotations cannot be read, and lists each under `skipped` in the manifest, with its `file`,
            `record` and `reason`.
        seek_tables: Whether to make the seek tables with which JPEGs are decoded by region. They add under 5% to the
            JPEGs' bytes. Making them also finds the JPEGs that are cut off.
        shard_size: The approximate size of a shard: bytes, or text such as "500MB" or "1GiB". A shard holds at least
            one row.
        num_workers: How many shards are written at once. The default is the number of cores, up to 8, or 1 for rows
            under 16 kB. On Ray it is the cluster's CPUs. With 0, this process writes them one by one.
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
    one_of(on_error, "on_error", OnError)
    workers, executor = choose_workers(num_workers, executor)
    limit = parse_size(shard_size, "shard_size")
    options |= {name: value for name, value in (("pixels", pixels), ("in_place", in_place)) if value is not None}
    encoding = ImageEncoding(image_codec or "original", check_max_size(max_size))
    source = replace(SourceDataset.open(name, data_dir, options), shuffled=shuffle, mode=on_error)
    if (names := requested_splits(split, splits)) is not None:
        source = source.only(names)
    destination = open_destination(Path("shards", source.name) if out is None else out, storage_options)
    destination.check()  # before the source is downloaded and parsed
    source.find_files()  # outside suggest_check: `check` cannot help with a missing folder
    with no_garbage_collection(), suggest_check(source):
        contents = source.contents
    with only_new_garbage_collected(), open_transaction(destination, seek_tables) as transaction:
        stale = _claim_splits(transaction, source, encoding, overwrite)
        transaction.store_as(format, image_codec, like=transaction.kept)
        encoding = replace(encoding, codec="tiled") if transaction.codec == "tiled" else encoding
        tasks = plan_shards(contents, limit, transaction.container, encoding)
        job = BuildJob(source, transaction.container, encoding, executor == "ray")
        transaction.start(resumable=tasks)
        transaction.skipped += list_skipped(source, source.report.findings)
        workers = workers or (None if executor == "ray" else _default_workers(source, encoding))
        total = sum(len(task.rows) for task in tasks)
        with tqdm(total=total, desc=source.name, unit=" images", disable=not progress) as bar:
            # Reading, hashing and writing release the GIL, and with threads a script needs no `__main__` guard.
            new_shards = transaction.run(job, tasks, workers, "ray" if executor == "ray" else "threads", bar)
        _check_readable(transaction, source, {new.split for new in new_shards})
        ids = {name: contents.category_ids.get(name) or contents.metainfo.category_ids for name in contents.splits}
        transaction.commit(
            new_shards,
            Source(source.name, source.options | ({"max_size": encoding.max_size} if encoding.max_size else {})),
            _describe_origin(source),
            {name: msgspec.structs.replace(contents.metainfo, category_ids=ids[name]) for name in ids},
        )
    for message in stale:
        warn(message)
    transaction.remarks.warn()
    if source.skips:
        warn_of_skipped(transaction.skipped, destination)
    return destination.location


def _claim_splits(
    transaction: Transaction, source: SourceDataset, encoding: ImageEncoding, overwrite: bool
) -> list[str]:
    """Claim the splits that the build replaces, and return warnings about those that stay."""
    stored = transaction.stored_splits
    contents = source.contents
    destination = transaction.destination
    if transaction.earlier is None:
        return []
    if transaction.earlier.image_codec == "tiled":
        encoding = replace(encoding, codec="tiled")  # rows are compared as they are stored
    rebuild = _Rebuild(source, encoding, destination, transaction.earlier.metainfo)
    names = {*contents.splits, *(name for name, split in stored.items() if rebuild.has_moved(name, split))}
    transaction.claim(names, "overwrite" if overwrite else None, rebuild.makes_again, _REMEDY)
    if (kept := transaction.kept) is None:
        return []
    others = f"the {' and '.join(kept.splits)} split in {destination}"
    new_labels(contents.metainfo, join_metainfo(kept.metainfo, contents.metainfo, source.name, others), source.name)
    messages = (rebuild.stale_warning(name, split, len(kept.skipped)) for name, split in kept.splits.items())
    return list(filter(None, messages))


def _check_readable(transaction: Transaction, source: SourceDataset, written: set[str]) -> None:
    """Raise if all images were skipped, or all of a split that the folder has."""
    emptied = [name for name in source.contents.splits if name not in written and name in transaction.stored_splits]
    if emptied or not written:
        what = f"the {emptied[0]} split of {source.name}" if written else source.name
        raise DataError(f"Not one image of {what} can be read. The first fault: {transaction.skipped[0].reason}")


def _default_workers(source: SourceDataset, encoding: ImageEncoding) -> int:
    """Choose the number of threads. Small rows get one, since their time is all in Python."""
    sizes = [record.nbytes for records in source.contents.splits.values() for record in records]
    is_small = encoding.keeps_all_bytes and sum(sizes) < _SMALL_ROW_BYTES * len(sizes)
    return 1 if is_small else default_workers()
