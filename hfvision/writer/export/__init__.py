"""`export`: writes a shard folder or a stream as COCO, VOC, YOLO, DOTA, MOT, GeoJSON or class folders."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from tqdm import tqdm

from hfvision.errors import DataError, one_of
from hfvision.formats.common.splits import parse_split, split_of
from hfvision.parallel import choose_workers
from hfvision.shards.folders import Folder, open_folder
from hfvision.shards.schema import choose_split, requested_splits
from hfvision.shards.staging import claim_folder
from hfvision.storage.urls import local_path
from hfvision.streams.constructors import stream
from hfvision.streams.sources.columns import ColumnOptions
from hfvision.streams.sources.shard_reader import ShardReader
from hfvision.streams.stream import Stream
from hfvision.writer.destinations import open_destination
from hfvision.writer.export import coco, dota, geojson, mot, voc, yolo
from hfvision.writer.export.common import ExportedSplit, ExportReport, FileNames, folder_names
from hfvision.writer.write import WriteSettings, write_splits
from hfvision.writer.write_sources import split_items, stored_split

ExportFormat = Literal["coco", "voc", "yolo", "dota", "mot", "image_folder", "geojson"]

_Source = str | os.PathLike[str] | Mapping[str, Stream]

_UNFINISHED = ".hfvision-export"
_MOVING = ".moving"  # lists what is being moved up
_MOVED_LAST = (coco.ANNOTATIONS, yolo.CONFIG)


def _write_class_folders(splits: Sequence[ExportedSplit], out: Path, report: ExportReport) -> None:
    """Write each split's images into a folder for each class."""
    splits[0].require("a folder for each class", "label")
    classes = splits[0].metainfo.classes
    used = set()
    folders = folder_names(classes)
    report.add_renamed("a class is renamed, for a safe and distinct name of its folder", classes, folders)
    for split in splits:
        for _, row, image in split.write_images(out / split.word, FileNames()):
            report.add_others(row, ("label",), ())
            if row["label"] is None or row["label"] < 0:
                report.add("an image has no label, so it lies beside the folders of the classes", row["key"])
                continue
            name = folders[row["label"]]
            used.add(name)
            (out / split.word / name).mkdir(exist_ok=True)
            image.rename(out / split.word / name / image.name)
    if sorted(used) != folders:
        report.add("the order of the classes, and those without images, are left out", folders[0])


_WRITERS = {
    "coco": coco.write,
    "voc": voc.write,
    "yolo": yolo.write,
    "dota": dota.write,
    "mot": mot.write,
    "image_folder": _write_class_folders,
}


def export(
    source: str | os.PathLike[str] | Stream | Mapping[str, Stream],
    out: str | os.PathLike[str],
    format: ExportFormat = "coco",
    *,
    split: str | None = None,
    splits: str | Iterable[str] | None = None,
    num_workers: int | None = None,
    storage_options: dict[str, Any] | None = None,
    progress: bool = True,
) -> Path:
    """Write shards or streams as COCO, VOC, YOLO, DOTA, MOT, GeoJSON or class folders.

    Each kind of data that the format cannot hold gives one `DataWarning`. A task that it cannot hold is a `DataError`.
    Files appear in `out` once all are written. A failed export removes its files, and the next export removes those
    that a killed one left.

    Args:
        source: A shard folder or its URL, a stream, or a dict of streams by split. A stream is exported with its
            transforms applied, and changed images become PNGs. It is first written as shards inside `out`, which
            therefore needs room for it twice.
        out: A new or empty local folder.
        format: "coco", "voc", "yolo", "dota", "mot", "image_folder" or "geojson". The last writes no images, and so
            needs no room for shards.
        split: The only split to export. By default all are exported. For a single stream, the name of its split.
        splits: Several splits to export, in the place of `split`.
        num_workers: How many processes run a stream, as in `write`. With 0, this process does.
        storage_options: Options for the file system of a URL in `source`.
        progress: Whether to show a progress bar.

    Returns:
        The folder `out`.

    Example:
        ```python
        hfvision.export("shards/coco", "exported", format="coco", split="train")
        ```
    """
    one_of(format, "export format", ExportFormat)
    streams = [source] if not isinstance(source, Mapping) else list(source.values())
    if not isinstance(source, str | os.PathLike) and not all(isinstance(stream, Stream) for stream in streams):
        raise TypeError(
            f"export takes a shard folder, a stream or a dict of streams, not a {type(source).__name__}. "
            "Open a dataset with hfvision.stream, and store items with hfvision.write."
        )
    if (target := local_path(out)) is None:
        raise ValueError("An export goes into a local folder, not to a URL. Upload it afterwards.")
    workers, _ = choose_workers(num_workers)
    wanted = requested_splits(split, splits)
    if isinstance(source, Stream):
        if wanted is not None and len(wanted) != 1:
            raise ValueError("A stream is one split, so it takes one name. For several, give a dict of streams.")
        source = {wanted[0] if wanted else stored_split(source) or "train": source}

    report = ExportReport(format if format == "image_folder" else format.upper())
    with _staging_folder(target) as staging:
        if format == "geojson":
            geojson.write(_open_streams(source, wanted, storage_options), staging, report, progress)
        else:
            with tempfile.TemporaryDirectory(dir=staging, prefix=".") as scratch:
                shards = _as_shards(source, Path(scratch, "shards"), workers, progress)
                folder = open_folder(shards, storage_options)
                shown = "The stream" if isinstance(source, Mapping) else str(folder)
                _export_shards(folder, shown, wanted, format, staging, report, progress)
    report.issue_warnings()
    return target


def _open_streams(source: _Source, wanted: list[str] | None, options: dict[str, Any] | None) -> dict[str, Stream]:
    """Return a stream for each wanted split, or for all."""
    if not isinstance(source, Mapping):
        names = open_folder(source, options).manifest().splits if wanted is None else wanted
        return {parse_split(name): stream(source, name, storage_options=options) for name in names}
    chosen = source if wanted is None else wanted
    return {parse_split(name): source[choose_split(name, list(source), "The dict")] for name in chosen}


def _as_shards(source: _Source, scratch: Path, workers: int | None, progress: bool) -> str | os.PathLike[str]:
    """Return the shard folder of a source. Streams are written into `scratch` for that."""
    if not isinstance(source, Mapping):
        return source
    splits = split_items(source, None, ColumnOptions(), None, None)
    # An export may repeat an image, as in a stream that is balanced.
    repeatable = {name: items._replace(has_generated_keys=True) for name, items in splits.items()}
    settings = WriteSettings(workers=workers, progress=progress, seek_tables=False)
    write_splits(repeatable, open_destination(scratch, None), None, settings)
    return scratch


def _export_shards(
    folder: Folder, shown: str, wanted: list[str] | None, format: str, out: Path, report: ExportReport, progress: bool
) -> None:
    """Write the wanted splits of a shard folder, or all. `shown` names it in errors."""
    stored = folder.manifest().splits
    chosen = (ShardReader(folder, name) for name in (stored if wanted is None else wanted))
    if not (readers := {reader.split: reader for reader in chosen}):
        raise ValueError(f"splits is empty. Choose from: {', '.join(stored)}.")
    total = sum(int(reader.shard_rows.sum()) for reader in readers.values())
    with tqdm(total=total, unit="image", desc="Exporting", disable=not progress) as bar:
        _WRITERS[format]([ExportedSplit(reader, shown, report, bar.update) for reader in readers.values()], out, report)
    for name in readers:
        if split_of(name, alone=True) != name:
            report.add("readers know no split of this name, so they must be pointed to its files", name)


@contextmanager
def _staging_folder(out: Path) -> Iterator[Path]:
    """Yield a hidden folder in `out`, and move its contents up once all is written."""
    staging = out / _UNFINISHED
    with claim_folder(out):
        _remove_unfinished(out)
        staging.mkdir()
        try:
            yield staging
        except BaseException:
            shutil.rmtree(staging)
            raise
        entries = sorted(staging.iterdir(), key=lambda entry: entry.name in _MOVED_LAST)
        (staging / _MOVING).write_text("\n".join(entry.name for entry in entries))
        for entry in entries:
            entry.rename(out / entry.name)
        shutil.rmtree(staging)


def _remove_unfinished(out: Path) -> None:
    """Remove what a killed export left. Any other file belongs to the user, and is an error."""
    moving = out / _UNFINISHED / _MOVING
    ours = {_UNFINISHED, *(moving.read_text().split("\n") if moving.exists() else ())}
    entries = sorted(out.iterdir(), key=lambda entry: entry.name == _UNFINISHED)
    if other := next((entry for entry in entries if entry.name not in ours), None):
        raise DataError(f"{out} is not empty: it holds {other.name!r}. Export into a new or empty folder.")
    for entry in entries:
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()
