"""Builds a shard folder from a dataset's own files."""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from tqdm.auto import tqdm

from hfvision.errors import DataError, Tally, warn
from hfvision.formats.matching.splits import in_order
from hfvision.formats.records.findings import OnError
from hfvision.formats.registry.catalog import CATALOG, known_name
from hfvision.formats.registry.source import SourceDataset
from hfvision.garbage import no_garbage_collection, only_new_garbage_collected
from hfvision.items.metainfo import Pixels
from hfvision.shards.card import card_columns, render_card
from hfvision.shards.manifest import (
    Format,
    ImageCodec,
    Manifest,
    Source,
    Split,
    built_files,
    format_version,
    stored_codec,
)
from hfvision.shards.schema import SOURCE_SIZE
from hfvision.shards.shard_writer import DEFAULT_SHARD_SIZE
from hfvision.validation import at_least, one_of, parse_size
from hfvision.writing.attempts import Attempt
from hfvision.writing.building import on_ray
from hfvision.writing.building.earlier import Earlier, weigh_earlier
from hfvision.writing.building.job import Advance, BuildJob, Written, listed, pointing_to_check
from hfvision.writing.building.planning import PlannedShard, plan_shards
from hfvision.writing.building.storing import Storing
from hfvision.writing.destinations import open_destination, warn_of_skipped
from hfvision.writing.parallel import Executor, check_executor, default_workers
from hfvision.writing.shrinking import checked_max_size

_SMALL_ROW_BYTES = 16_000


def build(
    name: str = "auto",
    data_dir: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    format: Format = "arrow",
    *,
    image_codec: ImageCodec = "original",
    max_size: int | None = None,
    pixels: Pixels | None = None,
    in_place: bool | None = None,
    splits: str | Iterable[str] | None = None,
    shuffle: bool = False,
    on_error: OnError = "raise",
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
        out: The folder or fsspec URL for the shards, `shards/NAME` by default. An earlier build in it is replaced.
            Other files stay, and so does what you added to the dataset card. A trial write checks a bucket and its
            keys before the source is read.
        format: The container: "arrow", "tar" or "parquet". hfvision reads all three in the same way.
        image_codec: "original" keeps each file's bytes. "tiled" stores images and masks losslessly in blocks, so that
            crops and tiles decode only the blocks that they touch. "png" and "jpeg" choose the codec of the images
            that `max_size` shrinks. With "original", a shrunk JPEG stays a JPEG, at quality 95, and any other shrunk
            image becomes a PNG.
        max_size: The longest side to store, in pixels. Larger images are shrunk with their boxes, masks and keypoints,
            and smaller ones keep their bytes. `to_original`, `coco_results` and `coco_ground_truth` still use the
            source's pixels, but an export has the shrunk images.
        pixels: "native" keeps each image's own bands and dtype. By default images are read as 8-bit RGB.
        in_place: Whether TIFFs stay where they are, so that the shards hold only their paths. By default this applies
            to slides, and to tiled TIFFs that are too large for a shard.
        splits: The splits to download and build, all by default. Other splits in `out` stay if they have the same
            dataset name, options, format, classes and columns. A warning names any that are replaced, or whose images
            have changed in the source.
        shuffle: Whether to store the rows in a fixed random order, so that data that is sorted by class mixes well.
        on_error: "raise" stops at the first unreadable record. "skip" decodes every image, leaves out those whose
            pixels or annotations cannot be read, and lists each under `skipped` in the manifest, with its `file`,
            `record` and `reason`.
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
    one_of(format, "format", Format)
    one_of(image_codec, "image_codec", ImageCodec)
    check_executor(executor)
    one_of(on_error, "on_error", OnError)
    num_workers = None if num_workers is None else at_least(1, num_workers, "num_workers")
    limit = parse_size(shard_size, "shard_size")
    if max_size is not None and isinstance(name, str) and "max_size" in CATALOG[known_name(name)].option_types():
        options, max_size = options | {"max_size": max_size}, None  # a registered function has its own use for it
    options |= {name: value for name, value in (("pixels", pixels), ("in_place", in_place)) if value is not None}
    storing = Storing(image_codec, checked_max_size(max_size))
    source = replace(SourceDataset.open(name, data_dir, options), shuffled=shuffle, skips=on_error == "skip")
    if isinstance(splits, Mapping):
        raise TypeError("splits chooses among the dataset's own splits. To set a share aside, use Stream.hold_out.")
    if splits is not None:
        source = source.only([splits] if isinstance(splits, str) else splits)
    destination = open_destination(Path("shards", source.name) if out is None else out, storage_options)
    destination.check()  # before the source is downloaded and parsed
    source.find_files()  # outside pointing_to_check: `check` cannot help with a missing folder
    with no_garbage_collection():
        with pointing_to_check(source):
            contents = source.contents
        plan = plan_shards(contents, limit, format, storing)
    write_shards = on_ray.write_shards if executor == "ray" else _write_in_threads
    features = storing.features(contents.features)
    columns = card_columns(features, format, contents.frames)
    origin = Source(source.name, source.options | ({"max_size": storing.max_size} if storing.max_size else {}))
    head = Manifest(
        format_version(contents.metainfo, (), SOURCE_SIZE in features),
        format,
        origin,
        contents.metainfo,
        {},
        stored_codec(image_codec),
    )
    with only_new_garbage_collected(), destination.staging(resume=True) as store:
        earlier = weigh_earlier(destination, source, head, columns)
        destination.card()  # fail early if the user's edits to the card cannot be kept
        job = BuildJob.of(source, format, storing, Attempt(store))
        total = sum(len(planned.rows) for planned in plan)
        with job.attempt.running(job.paths(plan).__contains__):
            with tqdm(total=total, desc=source.name, unit=" images", disable=not progress) as bar:
                written = write_shards(job, plan, num_workers, bar.update)
            manifest = _manifest(head, source, {planned: written[planned] for planned in plan}, earlier)
            card = render_card(manifest, columns, destination.card())
            destination.commit(manifest, card, built_files(earlier.splits.values()), job.attempt.check_turn)
    if earlier.loss:
        warn(earlier.loss)
    remarks = Tally()
    for planned in plan:
        remarks.update(written[planned].remarks)
    remarks.warn()
    if source.skips:
        warn_of_skipped(manifest.skipped, destination)
    return destination.location


def _manifest(
    head: Manifest, source: SourceDataset, written: dict[PlannedShard, Written], earlier: Earlier
) -> Manifest:
    contents = source.contents
    skipped = (*listed(source, source.skipped), *(entry for own in written.values() for entry in own.skipped))
    splits = {}
    for split in contents.splits:
        if shards := tuple(own.shard for planned, own in written.items() if own.shard and planned.split == split):
            splits[split] = Split(shards, contents.category_ids.get(split))
    if not splits:
        raise DataError(f"Not one image of {source.name} can be read. The first fault: {skipped[0].reason}")
    splits |= earlier.splits
    splits = {name: splits[name] for name in in_order(splits)}
    skipped = tuple(dict.fromkeys((*skipped, *earlier.skipped))) if earlier.skipped else skipped
    manifest = msgspec.structs.replace(head, splits=splits, skipped=skipped)
    version = format_version(head.metainfo, manifest.shards(), is_shrunk=False)
    return msgspec.structs.replace(manifest, format_version=max(version, head.format_version))


def _write_in_threads(
    job: BuildJob, plan: Sequence[PlannedShard], workers: int | None, advance: Advance
) -> dict[PlannedShard, Written]:
    """Reading, hashing and writing release the GIL, and with threads a script needs no `__main__` guard."""
    stopped, counting = threading.Event(), threading.Lock()

    def advance_or_stop(rows: int) -> None:
        if stopped.is_set():
            raise CancelledError
        with counting:
            advance(rows)

    pool = ThreadPoolExecutor(workers or _default_workers(job))
    try:
        futures = {pool.submit(job.shard, planned, advance_or_stop): planned for planned in plan}
        return {futures[future]: future.result() for future in as_completed(futures)}
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)


def _default_workers(job: BuildJob) -> int:
    """The time of small rows is all in Python, where threads only hold each other up."""
    sizes = [record.nbytes for records in job.source.contents.splits.values() for record in records]
    is_small = job.storing.keeps_all_bytes and sum(sizes) < _SMALL_ROW_BYTES * len(sizes)
    return 1 if is_small else default_workers()
