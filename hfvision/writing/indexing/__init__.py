"""`index`: makes shards a stream where they lie, be they others' or those of several of our own folders."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from hfvision.errors import DataError, warn
from hfvision.formats.records.findings import OnError
from hfvision.items.linked import is_tiff_name
from hfvision.items.metainfo import Metainfo as Metainfo
from hfvision.items.metainfo import Pixels
from hfvision.shards.index import Index as Index
from hfvision.shards.manifest import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    Manifest,
    Shard,
    Source,
    built_files,
)
from hfvision.shards.manifest import Split as Split
from hfvision.shards.manifest import StoredFile as StoredFile
from hfvision.shards.shard_writer import shard_paths as shard_paths
from hfvision.sources.hf_datasets.layout import Layout
from hfvision.storage.store import Store
from hfvision.storage.urls import joined, url_secrets
from hfvision.streaming.opening import stream
from hfvision.validation import at_least, one_of
from hfvision.writing import adding
from hfvision.writing.adding import Mode
from hfvision.writing.attempts import Attempt
from hfvision.writing.destinations import Destination, open_destination, warn_of_skipped
from hfvision.writing.indexing.joining import stored_splits
from hfvision.writing.indexing.listing import SourceFile, source_files
from hfvision.writing.indexing.numbering import joint_metainfo
from hfvision.writing.indexing.numbering import renumbered_index as renumbered_index
from hfvision.writing.indexing.parts import SCANS, Part, Parts, scanned
from hfvision.writing.indexing.scanning import Scanner
from hfvision.writing.items import write
from hfvision.writing.parallel import Executor, check_executor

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
    pixels: Pixels | None = None,
    mode: Mode = "overwrite",
    on_error: OnError = "raise",
    num_workers: int | None = None,
    executor: Executor = "local",
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Path | str:
    """Index existing tars, Parquet or Arrow files, so that `stream(out)` reads them where they lie.

    `out` gets only indexes and a manifest, so the source may be read-only. Every file is read in full for its
    checksums and field types, and a remote file is downloaded under `TMPDIR` for that. Only the headers of images are
    parsed, so damaged pixels and stray mask values show up when they are decoded. After an interruption, run it again:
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
            suffixes and the fields of its `json` member. The usual names are found without it.
        classes: The name of each label, from 0. Without it, class names are sorted over all files, and class numbers
            stay as they are.
        box_format: "xywh", "xyxy" or "cxcywh". It is never guessed.
        normalized_boxes: Whether the boxes run from 0 to 1.
        pixels: "native" keeps each image's own bands and dtype. By default images are read as 8-bit RGB.
        mode: "overwrite" replaces the splits that are indexed. "append" adds the files that `out` does not list yet,
            and refuses a listed file that has changed.
        on_error: "skip" leaves out the samples that cannot be read, and lists them in the manifest.
        num_workers: How many files are read at once. Local files take one thread by default, because threads do not
            speed up the parsing of headers.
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
    one_of(mode, "mode", Mode)
    check_executor(executor)
    workers = None if num_workers is None else at_least(1, num_workers, "num_workers")
    layout, options = Layout(box_format, normalized_boxes, columns, classes, pixels), dict(storage_options or {})
    scanner = Scanner(layout, one_of(on_error, "on_error", OnError) == "skip", options)
    is_remote = "://" in os.fspath(out)
    destination = open_destination(out, options if is_remote else None, has_shards=False)
    local = destination.location.absolute() if isinstance(destination.location, Path) else None
    files = source_files(source, split, os.path.normpath(local) if local else os.fspath(out).rstrip("/"), options)
    _check_arguments(files, layout, unused_options=bool(options) and not is_remote)
    if any(is_tiff_name(file.name) for file in files):
        return _index_tiffs(files, out, layout, mode, scanner, progress)

    destination.check()
    with destination.staging(resume=True) as store:
        earlier, extended = destination.manifest(), adding.manifest_to_extend(destination, mode)
        if earlier and any(shard.outside is None for shard in earlier.shards()):
            raise DataError(f"{destination} holds shards of its own. Index into a folder that has none.")
        with (attempt := Attempt(store)).running(lambda name: name.startswith(f"{SCANS}/")):
            parts, files = Parts(local, options), _new_files(files, extended, options)
            _gather(parts, files, scanner, attempt, executor, workers, progress)
            found = _new_parts(parts.found, extended)
            if not found and not extended:
                reason = parts.skipped[0].reason if parts.skipped else "Check the files."
                raise DataError(f"There is no sample to index in {files[0]} and the rest. {reason}")
            final = _commit(found, parts, destination, attempt, earlier, extended)
    parts.remarks.warn(listed_by=None)
    if scanner.skips:
        warn_of_skipped(parts.skipped, destination)
    if loss := adding.loss(earlier, final, destination):
        warn(loss)
    return destination.location


def _check_arguments(files: Sequence[SourceFile], layout: Layout, unused_options: bool) -> None:
    if all(file.name == MANIFEST_NAME for file in files) and (layout.pixels or not layout.fits_our_rows):
        raise ValueError("A shard folder describes itself. Leave out box_format, columns, classes and pixels.")
    if unused_options and not any(file.is_remote for file in files):
        raise ValueError("storage_options are for a URL such as s3://bucket/prefix, but all files are local.")
    if secret := next((file for file in files if file.is_remote and url_secrets(file.folder)), None):
        warn(f"The login or query in the address of {secret} is not stored. Give the stream storage_options for it.")


def _index_tiffs(
    files: Sequence[SourceFile],
    out: str | os.PathLike[str],
    layout: Layout,
    mode: Mode,
    scanner: Scanner,
    progress: bool,
) -> Path | str:
    """Write shards that hold links to the TIFFs, which stay where they are."""
    if other := next((file for file in files if not is_tiff_name(file.name)), None):
        raise DataError(f"{other} is no TIFF, and other files are. Index the two kinds into two folders.")
    if mode != "overwrite" or scanner.skips:
        raise ValueError("mode and on_error are not for TIFFs. Give new ones to write(files, out, mode='append').")
    places = defaultdict(list)
    for file in files:
        places[file.split].append(joined(file.folder, file.name) if file.is_remote else Path(file.folder, file.name))
    options = scanner.storage_options
    splits = {name: stream(own, storage_options=options, **vars(layout)) for name, own in places.items()}
    return write(
        splits, out, num_workers=0, storage_options=options if "://" in os.fspath(out) else None, progress=progress
    )


def _listed_shards(extended: Manifest | None) -> dict[str, Shard]:
    """The indexed files that the manifest already lists, by their addresses."""
    shards = extended.shards() if extended else ()
    return {f"{shard.outside.folder}/{shard.path}": shard for shard in shards if shard.outside}


def _new_files(files: list[SourceFile], extended: Manifest | None, options: Mapping[str, Any]) -> list[SourceFile]:
    """The files to scan: those that are not listed yet, and listed ones that seem to have changed."""
    listed = _listed_shards(extended)
    return [file for file in files if str(file) not in listed or not _seems_unchanged(file, listed[str(file)], options)]


def _seems_unchanged(file: SourceFile, shard: Shard, options: Mapping[str, Any]) -> bool:
    assert shard.outside
    if file.is_remote:
        return Store.at(file.folder, options).size(file.name) in (None, shard.bytes)
    status = Path(file.folder, file.name).stat()
    return (status.st_size, status.st_mtime_ns) == (shard.bytes, shard.outside.changed)


def _new_parts(parts: list[Part], extended: Manifest | None) -> list[Part]:
    listed = _listed_shards(extended)
    for part in parts:
        if listed.get(part.name, part.shard).sha256 != part.shard.sha256:
            raise DataError(f"{part.name} has changed since it was indexed. Index all files again, without 'append'.")
    known = {(shard.path, shard.sha256) for shard in listed.values()}
    return [part for part in parts if (part.shard.path, part.shard.sha256) not in known]


def _gather(
    parts: Parts,
    files: list[SourceFile],
    scanner: Scanner,
    attempt: Attempt,
    executor: Executor,
    workers: int | None,
    progress: bool,
) -> None:
    foreign = [file for file in files if file.name != MANIFEST_NAME]
    scans = scanned(foreign, scanner, attempt, executor, workers)
    shown = tqdm(scans, total=len(foreign), desc="index", unit=" files", disable=not progress or not foreign)
    results = {file: (receipt, read) for file, receipt, read in shown}
    for file in files:
        if file in results:
            parts.add_scan(file, *results[file])
        else:
            parts.add_folder(file)


def _commit(
    found: list[Part],
    parts: Parts,
    destination: Destination,
    attempt: Attempt,
    earlier: Manifest | None,
    extended: Manifest | None,
) -> Manifest:
    if extended and not found:
        destination.commit(extended, None, built_files(extended.splits.values()), attempt.check_turn)
        return extended
    metainfo = joint_metainfo(found, extended.metainfo if extended else None)
    splits = stored_splits(found, metainfo, attempt.store, destination, extended)
    new = Manifest(
        FORMAT_VERSION, found[0].container, Source("indexed", {}), metainfo, splits, skipped=tuple(parts.skipped)
    )
    final = adding.appended(extended, new) if extended else adding.with_other_splits(earlier, new)
    kept = built_files(final.splits.values()) - built_files(splits.values())
    destination.commit(final, None, kept, attempt.check_turn)
    return final
