"""Builds a shard folder from a dataset's own files."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

from tqdm.auto import tqdm

from hfvision.builders.source import SourceDataset
from hfvision.building import on_ray, on_threads
from hfvision.building.job import Job
from hfvision.building.planning import plan_shards
from hfvision.building.targets import open_target
from hfvision.errors import choices
from hfvision.shards.card import render_card
from hfvision.shards.containers import WRITERS
from hfvision.shards.manifest import FORMAT_VERSION, Format, ImageCodec, Manifest, Source, Split
from hfvision.shards.sizes import parse_size

DEFAULT_SHARD_SIZE = "256MB"

Executor = Literal["local", "ray"]


def build(
    name: str,
    data_dir: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    format: Format = "arrow",
    *,
    image_codec: ImageCodec = "original",
    splits: str | Iterable[str] | None = None,
    shuffle: bool = False,
    shard_size: int | str = DEFAULT_SHARD_SIZE,
    num_workers: int | None = None,
    executor: Executor = "local",
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
    **options: Any,
) -> Path | str:
    """Write a dataset as shards, and return their folder: a Path, or the URL if it is remote.

    A build that is interrupted leaves the earlier one in place. Run it again, and it keeps the shards it had finished.

    Args:
        name: The dataset or format, such as "coco_detection".
        data_dir: The folder with the dataset's files, unpacked or not. Without it, the official ones are downloaded.
        out: The folder or fsspec URL for the shards, `shards/NAME` by default. An earlier build in it is replaced.
        format: "arrow", "tar" or "parquet".
        image_codec: "original" keeps each file's bytes. "tiled" stores images and masks without loss, in blocks, of
            which crops and tiles decode only those that they touch.
        splits: The splits to build, and to download. All by default.
        shuffle: Store the rows in a fixed random order, so that data that is sorted by class mixes well.
        shard_size: About how large a shard gets: bytes, or text such as "500MB" or "1GiB".
        num_workers: How many shards are written at once. The bytes written do not depend on it.
        executor: "local" writes in threads. "ray" writes on the connected Ray cluster, else on that of RAY_ADDRESS,
            else on one that it starts here. The bytes are the same.
        storage_options: For the file system of a URL in `out`, such as its keys.
        progress: Whether to show a progress bar.
        options: The dataset's own, such as `ann_file`.
    """
    if format not in WRITERS:
        raise ValueError(f"There is no format {format!r}. {choices(format, WRITERS)}")
    if num_workers is not None and num_workers < 1:
        raise ValueError(f"num_workers must be 1 or more, not {num_workers}.")
    if image_codec not in get_args(ImageCodec):
        raise ValueError(f"There is no image_codec {image_codec!r}. {choices(image_codec, get_args(ImageCodec))}")
    if executor not in get_args(Executor):
        raise ValueError(f"There is no executor {executor!r}. {choices(executor, get_args(Executor))}")
    if executor == "ray":
        on_ray.require_ray()
    limit = parse_size(shard_size, "shard_size")
    source = replace(SourceDataset.open(name, data_dir, options), shuffled=shuffle)
    if splits is not None:
        source = source.only([splits] if isinstance(splits, str) else splits)
    target = open_target(Path("shards", source.name) if out is None else out, storage_options)
    target.check()  # before the source is downloaded and parsed
    contents = source.contents
    plan = plan_shards(contents, limit, format, image_codec)
    write_shards = on_ray.write_shards if executor == "ray" else on_threads.write_shards
    with target.staging(contents.left_out) as store:
        target.card()  # edits that cannot be kept must not show only at the end
        job = Job.of(source, format, image_codec, store)
        total = sum(len(planned.rows) for planned in plan)
        with job.running(plan):
            with tqdm(total=total, desc=source.name, unit=" images", disable=not progress) as bar:
                shards = write_shards(job, plan, num_workers, bar.update)
            stored = {
                split: Split(tuple(shards[p] for p in plan if p.split == split), contents.category_ids.get(split))
                for split in contents.splits
            }
            origin = Source(source.name, source.options)
            manifest = Manifest(FORMAT_VERSION, format, origin, contents.metainfo, stored, image_codec)
            card = render_card(manifest, contents.features, contents.frames, target.card())
            target.commit(manifest, card, job.check_turn)
    return target.location
