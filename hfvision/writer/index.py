"""`index`: lets a stream read shards where they lie, whoever wrote them, and adds the seek tables that they lack."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace as copy_with
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from tqdm.auto import tqdm

from hfvision.codecs.encoded import is_link, parse_link
from hfvision.data.file_raster import is_tiff_name
from hfvision.data.metainfo import Metainfo, Pixels
from hfvision.errors import DataError, Tally, one_of, warn
from hfvision.formats.common.report import OnError
from hfvision.parallel import Backend, Executor, choose_workers, parallel_map
from hfvision.shards.manifest import MANIFEST_NAME, Origin, Shard, Source, Split
from hfvision.shards.seek_file import make_seek_file, read_seek_file
from hfvision.storage.store import Store
from hfvision.storage.urls import is_signed, join_url, local_path, url_secrets
from hfvision.streams.constructors import stream
from hfvision.streams.sources.columns import ColumnOptions
from hfvision.targets.class_maps import numbered_classes
from hfvision.writer.destinations import Destination, open_destination, warn_of_skipped
from hfvision.writer.index_files import SourceFile, find_source_files
from hfvision.writer.index_tasks import IndexJob, Scanner, plan_tasks
from hfvision.writer.reconcile import joint_metainfo, unnamed_classes_error
from hfvision.writer.tasks import NewShard, Task
from hfvision.writer.transaction import Mode, Transaction, open_transaction
from hfvision.writer.write import WriteSettings, write_splits
from hfvision.writer.write_sources import SplitItems

_REMEDY = "Give mode='append' to add these files, or mode='overwrite' to list only them. Or name another split."
_DESCRIBES_ITSELF = "A shard folder describes itself. Leave out box_format, columns, classes and pixels."
_LINK_COLUMNS = {"key", "image", "height", "width", "label"}

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def index(
    source: Files | Mapping[str, Files],
    out: str | os.PathLike[str],
    split: str | None = None,
    *,
    columns: Mapping[str, str | None] | None = None,
    classes: Sequence[str] | None = None,
    box_format: str | None = None,
    normalized_boxes: bool = False,
    reduce_zero_label: bool = False,
    pixels: Pixels | None = None,
    mode: Mode | None = None,
    on_error: OnError = "raise",
    seek_tables: bool = True,
    num_workers: int | None = None,
    executor: Executor = "local",
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Path | str:
    """Index existing tars, Parquet or Arrow files, so that `stream(out)` reads them where they lie.

    `out` gets only indexes and a manifest, so the source may be read-only. Every file is read in full for its
    checksums and field types, and a remote file is downloaded under `TMPDIR` for that. No image is
    decoded, so damaged pixels and stray mask values show up when they are decoded. After an interruption, run it again:
    it keeps the results for unchanged files, unless their server reports no modification time.

    Compressed tars are refused, because their images cannot be reached directly. The images of a compressed Parquet or
    Arrow file are unpacked into the stream's cache when it is first read, and count against `cache_bytes`.

    The manifest stores each file's address and its path relative to `out`, so a source and its index can be moved or
    uploaded together. It stores no login or query of a URL; give the stream `storage_options` for those. A stream
    raises an error that names any file that has changed since. A file with only a new modification time is hashed once.

    Args:
        source: WebDataset tars, or Parquet or Arrow files as `datasets` writes them: a folder, a file, a URL, a pattern
            with braces or `*`, a list of those, or a dict of them by split. Folders that hfvision wrote are joined.
            TIFFs and slides become unlabelled images.
        out: A folder or an fsspec URL.
        split: The name of the split. By default it comes from the names of the files or their folders, as in
            "train-00000-of-00004.parquet", or else it is "train". If the names show several splits, this chooses one.
        columns: Which column has which role, such as `{"label": "json.species"}`. A tar's columns are its members'
            suffixes and the fields of its `json` member. The usual names are found without it. A key that repeats in
            a split is refused, and `{"key": None}` names each sample by its image instead.
        classes: The name of each label, from 0. Without it, class names are sorted over all files, and class numbers
            stay as they are. To append such numbers from another folder, list them, as ["0", "1"].
        box_format: "xywh", "xyxy" or "cxcywh". It is never guessed.
        normalized_boxes: Whether the boxes run from 0 to 1.
        reduce_zero_label: Whether 0 in the source's masks means no class, so that the other values drop by 1.
        pixels: "native" keeps each image's own bands and dtype. By default images are read as 8-bit RGB.
        mode: By default a split is indexed anew, unless that would drop a file which still exists. "overwrite" allows
            that. "append" adds the files that `out` does not list yet, and refuses a listed file that has changed.
        on_error: "skip" leaves out the samples that cannot be read, and lists them in the manifest.
        seek_tables: Whether to make the seek tables with which JPEGs are decoded by region, as in `build`.
        num_workers: How many files are read at once. The default is the number of cores, up to 8, or 1 for local files
            without seek tables. With 0, this process reads them one by one.
        executor: "local" reads in threads, and "ray" on a Ray cluster.
        storage_options: Options for the file system of the URLs.
        progress: Whether to show a progress bar.

    Returns:
        `out`: a `Path`, or the URL if it is remote.

    Example:
        ```python
        folder = hfvision.index("tars/*.tar", "shards/web", columns={"captions": "txt"})
        stream = hfvision.stream(folder).shuffle(seed=0)
        ```
    """
    one_of(mode or "append", "mode", Mode)
    workers, executor = choose_workers(num_workers, executor)
    layout = ColumnOptions(box_format, normalized_boxes, columns, classes, pixels, reduce_zero_label=reduce_zero_label)
    options = dict(storage_options or {})
    scanner = Scanner(layout, one_of(on_error, "on_error", OnError) == "skip", options, seek_tables)
    is_remote = local_path(out) is None
    destination = open_destination(out, options if is_remote else None, has_shards=False)
    address = os.fspath(out).rstrip("/") if is_remote else os.path.abspath(destination.location)  # noqa: PTH100
    files = find_source_files(source, split, address, options)
    _check_arguments(files, pixels, unused_options=bool(options) and not is_remote)
    if any(is_tiff_name(file.name) for file in files):
        can_make_again = partial(_has_only_links_to, _addresses(files), options, destination)
        splits = _tiff_splits(files, scanner, mode)
        settings = WriteSettings(workers=1, progress=progress)
        write_splits(splits, open_destination(out, destination.options), mode, settings, can_make_again)
    else:
        index_files(files, destination, scanner, mode, workers, executor, progress)
    return destination.location


def index_files(
    files: Sequence[SourceFile],
    destination: Destination,
    scanner: Scanner,
    mode: Mode | None = None,
    workers: int | None = None,
    executor: Executor = "local",
    progress: bool = True,
) -> None:
    """Index tars and tables, or join shard folders, in one transaction."""
    options = scanner.storage_options
    seek_tables = scanner.makes_seek_tables
    tasks = [task for file in files for task in plan_tasks(file, options)]
    if all(file.name == MANIFEST_NAME for file in files):
        _check_layout_of_folders(scanner.layout, [task.source.metainfo for task in tasks])
    destination.check()
    with open_transaction(destination, seek_tables) as transaction:
        listed = _claim_splits(transaction, tasks, mode, options)
        pending = [task for task in tasks if not _seems_unchanged(task.source, listed.get(str(task.source)), options)]
        if workers is None and executor == "local" and not seek_tables and not any(file.is_remote for file in files):
            workers = 1  # with no download to wait for, threads only contend for the interpreter
        local = destination.location.absolute() if isinstance(destination.location, Path) else None
        transaction.start(resumable=pending)
        with tqdm(total=len(pending), desc="index", unit=" files", disable=not progress or not pending) as bar:
            backend: Backend = "ray" if executor == "ray" else "threads"
            found = transaction.run(IndexJob(scanner, local), pending, workers, backend, bar)
        new_shards = _drop_listed(found, listed)
        if scanner.layout.classes is None:
            _check_unnamed_classes(transaction, new_shards)
        given = {new.split: new.schema.metainfo for new in reversed(new_shards)}
        emptied = [task for task in tasks if task.split not in given and task.split in transaction.stored_splits]
        if (not new_shards and not listed) or (emptied and mode != "append"):
            reason = transaction.skipped[0].reason if transaction.skipped else "Check the files."
            raise DataError(f"There is no sample to index in {(emptied or tasks)[0].source} and the rest. {reason}")
        if new_shards:
            transaction.container = tasks[0].source.container
            transaction.commit(new_shards, Source("indexed", {}), Origin("indexed"), given)
    transaction.remarks.warn(listed_by=None)
    if scanner.skips:
        warn_of_skipped(transaction.skipped, destination)


def _check_arguments(files: Sequence[SourceFile], pixels: Pixels | None, unused_options: bool) -> None:
    if pixels and all(file.name == MANIFEST_NAME for file in files):
        raise ValueError(_DESCRIBES_ITSELF)
    if unused_options and not any(file.is_remote for file in files):
        raise ValueError("storage_options are for a URL such as s3://bucket/prefix, but all files are local.")
    if signed := next((file for file in files if file.is_remote and is_signed(file.folder)), None):
        raise ValueError(
            f"The address of {signed} is signed. A signature is a secret that expires, so an index cannot keep it. "
            "Give the signed addresses to hfvision.stream, or index the files by their s3:// or gs:// names."
        )
    if secret := next((file for file in files if file.is_remote and url_secrets(file.folder)), None):
        warn(f"The login or query in the address of {secret} is not stored. Give the stream storage_options for it.")


def _check_layout_of_folders(layout: ColumnOptions, metainfos: Iterable[Metainfo]) -> None:
    """Refuse options that would describe shard folders. `classes` may only repeat theirs, to vouch for numbers."""
    stated = tuple(layout.classes or ())
    renames = stated and any(metainfo.classes != stated[: len(metainfo.classes) or None] for metainfo in metainfos)
    if renames or not copy_with(layout, classes=None).fits_our_rows:
        raise ValueError(_DESCRIBES_ITSELF)


def _tiff_splits(files: Sequence[SourceFile], scanner: Scanner, mode: Mode | None) -> dict[str, SplitItems]:
    """Open TIFFs as streams, whose shards will hold links to them."""
    if other := next((file for file in files if not is_tiff_name(file.name)), None):
        raise DataError(f"{other} is no TIFF, and other files are. Index the two kinds into two folders.")
    if mode == "append" or scanner.skips:
        raise ValueError("'append' and on_error are not for TIFFs. Give new ones to write(files, out, mode='append').")
    places = defaultdict(list)
    for file in files:
        places[file.split].append(join_url(file.folder, file.name) if file.is_remote else Path(file.folder, file.name))
    options = {"storage_options": scanner.storage_options, **vars(scanner.layout)}
    streams = {name: stream(tiffs, **options) for name, tiffs in places.items()}
    return {name: SplitItems(tiffs, tiffs.metainfo) for name, tiffs in streams.items()}


def _has_only_links_to(given: set[str], options: Mapping[str, Any], destination: Destination, split: Split) -> bool:
    """Tell whether a stored split has nothing but links to TIFFs that are given again or gone."""
    for shard in split.shards:
        index = destination.index(shard) if shard.has_links and not shard.outside else None
        if index is None or set(index.schema.names) != _LINK_COLUMNS or index.column("label").null_count < shard.rows:
            return False
        data = memoryview(destination.locator().of(shard).map(shard))
        for image in index.column("image").to_pylist():
            link = data[image["offset"] : image["offset"] + image["length"]].cast("B")
            if not is_link(link) or not _is_given_or_gone(parse_link(link, shard.path).url, given, options):
                return False
    return True


def _claim_splits(
    transaction: Transaction, tasks: Sequence[Task], mode: Mode | None, options: Mapping[str, Any]
) -> dict[str, Shard]:
    """Claim the tasks' splits, and return the stored shards that are appended to, by address."""
    stored = transaction.stored_splits
    given = _addresses(task.source for task in tasks)
    if any(shard.outside is None for split in stored.values() for shard in split.shards):
        raise DataError(f"{transaction.destination} holds shards of its own. Index into a folder that has none.")

    def can_make_again(split: Split) -> bool:
        locator = transaction.destination.locator()  # they follow files that were moved along with the index
        addresses = (f"{locator.of(shard)}/{shard.path}" for shard in split.shards)
        return all(_is_given_or_gone(address, given, options) for address in addresses)

    transaction.claim({task.split for task in tasks}, mode, can_make_again, _REMEDY)
    shards = transaction.kept.shards() if transaction.kept and mode == "append" else []
    return {f"{shard.outside.folder}/{shard.path}": shard for shard in shards if shard.outside}


def _addresses(files: Iterable[object]) -> set[str]:
    return {_resolve_address(str(file)) for file in files}


def _resolve_address(address: str) -> str:
    return str(path.resolve()) if (path := local_path(address)) else address


def _is_given_or_gone(address: str, given: set[str], options: Mapping[str, Any]) -> bool:
    if _resolve_address(address) in given:
        return True
    with suppress(OSError, ImportError):  # a file that cannot be reached may well exist
        store, name = Store.of_file(address, options)
        return store.size(name) is None
    return False


def _seems_unchanged(file: object, listed: Shard | None, options: Mapping[str, Any]) -> bool:
    if not isinstance(file, SourceFile) or listed is None or listed.outside is None:
        return False
    if file.is_remote:
        return Store.at(file.folder, options).size(file.name) in (None, listed.bytes)
    status = Path(file.folder, file.name).stat()
    return (status.st_size, status.st_mtime_ns) == (listed.bytes, listed.outside.changed)


def _check_unnamed_classes(transaction: Transaction, new_shards: Sequence[NewShard]) -> None:
    """Refuse to append files from another folder whose classes would be merged with a split's only by their numbers."""
    if (kept := transaction.kept) is None:
        return
    unnamed = numbered_classes(kept.metainfo)
    folders = {shard.outside.folder for shard in kept.shards() if shard.outside}
    for new in new_shards:
        is_foreign = new.split in kept.splits and new.shard.outside and new.shard.outside.folder not in folders
        if is_foreign and unnamed & numbered_classes(new.schema.metainfo):
            classes = joint_metainfo(kept.metainfo, new_shards).classes
            remedy = "index or write each dataset again with its own classes="
            raise unnamed_classes_error(f"{new}, from another folder,", transaction.destination, classes, remedy)


def _drop_listed(new_shards: list[NewShard], listed: dict[str, Shard]) -> list[NewShard]:
    """Drop the shards that the manifest lists already. Raise if one of those has changed."""
    for new in new_shards:
        if listed.get(str(new), new.shard).sha256 != new.shard.sha256:
            raise DataError(f"{new} has changed since it was indexed. Index all files again, without 'append'.")
    known = {(shard.path, shard.sha256) for shard in listed.values()}
    return [new for new in new_shards if (new.shard.path, new.shard.sha256) not in known]


def add_seek_tables(
    folder: str | os.PathLike[str], workers: int | None, storage_options: Mapping[str, Any], progress: bool
) -> int:
    """Add the tables, and return the number of shards that got some. No shard, index or card changes."""
    workers, _ = choose_workers(workers)
    destination = open_destination(folder, storage_options, has_shards=False)
    with open_transaction(destination) as transaction:
        if (manifest := transaction.earlier) is None:
            raise DataError(f"{destination} holds no finished build. Name a folder of shards.")
        transaction.start(resumable=None)
        shards = [shard for shard in manifest.shards() if not shard.is_own_index]
        remarks = Tally()
        results = parallel_map(partial(_with_tables, transaction, remarks), shards, workers)
        pairs = zip(shards, tqdm(results, total=len(shards), disable=not progress), strict=True)
        changes = {shard: changed for shard, changed in pairs if changed is not shard}
        splits = {
            name: replace(split, shards=tuple(changes.get(shard, shard) for shard in split.shards))
            for name, split in manifest.splits.items()
        }
        if staged := {shard.seek_tables.path for shard in changes.values() if shard.seek_tables}:
            transaction.commit_manifest(replace(manifest, splits=splits), None, staged)
    remarks.warn(listed_by=None)
    return len(staged)


def _with_tables(transaction: Transaction, remarks: Tally, shard: Shard) -> Shard:
    """Stage the seek tables of a shard whose own are missing or damaged, and return its new entry."""
    locator = transaction.destination.locator()
    if read_seek_file(shard, locator.of_index(shard)):
        return shard
    data = make_seek_file(shard, locator, remarks)
    return replace(shard, seek_tables=transaction.staging.add_seek_file(Path(shard.index.path).stem, data))
