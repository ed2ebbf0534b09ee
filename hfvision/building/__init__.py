"""Builds a shard folder from a dataset's own files."""

import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from tqdm.auto import tqdm

from hfvision.builders.contents import Contents, Record
from hfvision.builders.source import SourceDataset
from hfvision.errors import choices
from hfvision.shards.card import read_card, render_card
from hfvision.shards.codecs import stored_row
from hfvision.shards.containers import WRITERS
from hfvision.shards.manifest import CARD_NAME, FORMAT_VERSION, Format, ImageCodec, Manifest, Shard, Source, Split
from hfvision.shards.schema import Row, image_columns, row_images
from hfvision.shards.staging import commit, staging_folder
from hfvision.shards.writing import write_shard

DEFAULT_SHARD_SIZE = "256MB"
_MAX_DEFAULT_WORKERS = 8
_BYTES_PER_ROW: dict[Format, int] = {"arrow": 100, "parquet": 100, "tar": 2048}


def build(
    name: str,
    data_dir: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    format: Format = "arrow",
    *,
    image_codec: ImageCodec = "original",
    splits: str | Iterable[str] | None = None,
    shard_size: int | str = DEFAULT_SHARD_SIZE,
    num_workers: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Path:
    """Write a dataset as shards, and return their folder. A build that fails leaves the folder as it was.

    Args:
        name: The dataset or format, such as "coco_detection".
        data_dir: The folder with the dataset's files, unpacked or not. Without it, the official ones are downloaded.
        out: The folder for the shards, `shards/NAME` by default. An earlier build in it is replaced.
        format: "arrow", "tar" or "parquet".
        image_codec: "original" keeps each file's bytes. "tiled" stores images and masks without loss, in blocks, of
            which crops and tiles decode only those that they touch.
        splits: The splits to build, and to download. All by default.
        shard_size: About how large a shard gets: bytes, or text such as "500MB" or "1GiB".
        num_workers: How many shards are written at once. The bytes written do not depend on it.
        progress: Whether to show a progress bar.
        options: The dataset's own, such as `ann_file`.
    """
    if format not in WRITERS:
        raise ValueError(f"There is no format {format!r}. {choices(format, WRITERS)}")
    if num_workers is not None and num_workers < 1:
        raise ValueError(f"num_workers must be 1 or more, not {num_workers}.")
    if image_codec not in get_args(ImageCodec):
        raise ValueError(f"There is no image_codec {image_codec!r}. {choices(image_codec, get_args(ImageCodec))}")
    limit = _parse_size(shard_size)
    source = SourceDataset.open(name, data_dir, options)
    if splits is not None:
        source = source.only([splits] if isinstance(splits, str) else splits)
    contents = _with_codec(source.contents, image_codec)
    folder = Path("shards", source.name) if out is None else Path(out).expanduser()
    plan = {split: _plan_shards(records, limit, _BYTES_PER_ROW[format]) for split, records in contents.splits.items()}
    workers = num_workers or min(os.cpu_count() or 1, _MAX_DEFAULT_WORKERS)
    total = sum(len(records) for records in contents.splits.values())
    with staging_folder(folder, must_keep=contents.left_out) as staging:
        users_card = read_card(folder / CARD_NAME)
        with tqdm(total=total, desc=source.name, unit=" images", disable=not progress) as bar:
            shards = _write_shards(staging, format, contents, plan, workers, bar)
        stored = {split: Split(shards[split], contents.category_ids.get(split)) for split in plan}
        origin = Source(source.name, source.options)
        manifest = Manifest(FORMAT_VERSION, format, origin, contents.metainfo, stored, image_codec)
        commit(staging, manifest, render_card(manifest, contents.features, contents.frames, users_card))
    return folder


def _with_codec(contents: Contents, codec: ImageCodec) -> Contents:
    """Shards are planned before any row is read, so one row of middling size tells how much larger the codec's are."""

    def load(record: Record) -> Row:
        return stored_row(record.load(), contents.features, codec)

    growth = 1.0
    if codec != "original":
        by_size = sorted((record for records in contents.splits.values() for record in records), key=lambda r: r.nbytes)
        middle = by_size[(len(by_size) - 1) // 2]
        growth = sum(map(len, row_images(load(middle), image_columns(contents.features)))) / max(middle.nbytes, 1)
    splits = {
        split: [Record(round(record.nbytes * growth), partial(load, record)) for record in records]
        for split, records in contents.splits.items()
    }
    return replace(contents, splits=splits)


def _parse_size(size: int | str) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", str(size), re.IGNORECASE)
    if match:
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        if count := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return count
    raise ValueError(f"shard_size is a positive number of bytes, or text such as '500MB', not {size!r}.")


def _plan_shards(records: Sequence[Record], limit: int, overhead: int) -> list[list[Record]]:
    """Cut before any row is read, so that shards can be written apart and in any order."""
    shards: list[list[Record]] = []
    size = limit
    for record in records:
        if size + record.nbytes + overhead > limit:
            shards.append([])
            size = 0
        shards[-1].append(record)
        size += record.nbytes + overhead
    return shards


def _write_shards(
    folder: Path, container: Format, contents: Contents, plan: dict[str, list[list[Record]]], workers: int, bar: tqdm
) -> dict[str, tuple[Shard, ...]]:
    """In threads: reading, hashing and writing release the GIL, and a script needs no `__main__` guard."""
    stopped, counting = threading.Event(), threading.Lock()

    def rows(records: list[Record]) -> Iterator[Row]:
        for record in records:
            if stopped.is_set():
                raise CancelledError
            yield record.load()
            with counting:
                bar.update()

    pool = ThreadPoolExecutor(workers)
    try:
        jobs = {
            split: [
                pool.submit(write_shard, folder, f"{split}-{number:05d}", container, contents.features, rows(records))
                for number, records in enumerate(shards)
            ]
            for split, shards in plan.items()
        }
        done, _ = wait([job for split in jobs.values() for job in split], return_when=FIRST_EXCEPTION)
        for job in done:
            job.result()
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
    return {split: tuple(job.result() for job in jobs[split]) for split in jobs}
