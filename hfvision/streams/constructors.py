"""`stream`, which opens a source, and `concat` and `mix`, which make one stream of several."""

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import permutations
from pathlib import Path
from typing import Any, cast

import datasets
import numpy as np

from hfvision.data.file_raster import is_tiff_name
from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo, Pixels
from hfvision.errors import DataError, at_least, one_of, warn
from hfvision.shards.folders import Access
from hfvision.shards.schema import choose_split
from hfvision.storage.store import DEFAULT_TIMEOUT
from hfvision.streams.seeded_dataset import SeededDataset
from hfvision.streams.sources.columns import ColumnOptions
from hfvision.streams.sources.dataset_reader import DatasetReader
from hfvision.streams.sources.loose_files import TiffFiles
from hfvision.streams.sources.parquet_reader import ParquetReader
from hfvision.streams.sources.shard_reader import RowSource, ShardReader
from hfvision.streams.stages.base import Change, Stage, sources
from hfvision.streams.stages.combine import Concatenated, Mixed
from hfvision.streams.stages.map import Rows
from hfvision.streams.stream import Sample, Stream, dataset_of, map_stream, relabel_stream
from hfvision.targets.class_maps import look_alike_classes, numbered_classes, unite_metainfos
from hfvision.targets.registry import sample_kind, task_kind
from hfvision.transforms.adapters import FromTorchvision
from hfvision.transforms.base import ItemPart
from hfvision.transforms.containers import TransformLike, as_transform
from hfvision.utils import key_of

_OPTIONAL_PARTS = ("masks", "instances")
_NAMES_SHOWN = 30
_READERS = (ShardReader, DatasetReader, ParquetReader)

_FileOpener = Callable[[Any, str | None, ColumnOptions, Access], RowSource]
_open_files: _FileOpener


def set_file_opener(opener: _FileOpener) -> None:
    """Set what opens folders, patterns and lists of files. It builds and indexes them, so it lives in `writer`."""
    global _open_files
    _open_files = opener


def stream(
    source: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | datasets.Dataset | datasets.DatasetDict,
    split: str | None = None,
    *,
    transform: TransformLike | None = None,
    target_transform: TransformLike | None = None,
    item_transform: TransformLike | None = None,
    storage_options: dict[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    box_format: str | None = None,
    normalized_boxes: bool = False,
    reduce_zero_label: bool = False,
    columns: Mapping[str, str | None] | None = None,
    classes: Sequence[str] | None = None,
    pixels: Pixels | None = None,
    bands: Sequence[int] | None = None,
) -> Stream[Item[Any]]:
    """Open one split of a dataset as a `Stream` of items.

    Files that are no shard folder are built or indexed into the cache first, once for all processes that share it, and
    again when they have changed. Parquet files need no index: a row group is read at its first use. Nothing is
    written into the source.

    `transform`, `target_transform` and `item_transform` run in that order. Each may be a transform, or a function that
    returns the same kind of value as it gets. If the target has geometry, such as boxes or masks, only `item_transform`
    may move pixels. hfvision refuses its own geometric transforms elsewhere, but in a function of yours it can notice
    only a flip or a change of size.

    Args:
        source: A shard folder or its URL. A folder or archive of annotated images, as for `build`. WebDataset tars or
            Parquet files, as a folder, a pattern with braces or `*`, or a list. A dataset on the Hub, as
            "hf://datasets/OWNER/NAME". A `Dataset` or `DatasetDict` from `datasets`. The path or URL of a TIFF or a
            slide, or a list of those, gives unlabelled images that are read in place.
        split: The name of the split. It is needed only if there are several.
        transform: For the (H, W, C) image alone. It may also be a torchvision v2 transform.
        target_transform: For the target alone.
        item_transform: For the whole item, like `Stream.map`.
        storage_options: Options for the fsspec file system of a URL, such as credentials.
        cache_dir: The local folder for remote shards and for what is built or indexed, shared by all processes that
            name it. The default is `hfvision-shards` in the cache of `datasets` or, if that is on a network file
            system, a folder under `TMPDIR` or `/var/tmp`.
        cache_bytes: The limit for the remote and unpacked shards in that folder, in bytes or as text such as "50GB".
            The default is half the free disk, up to 100 GB.
        timeout: The seconds for which a server may send nothing before that is an error.
        box_format: "xywh", "xyxy" or "cxcywh". It is needed for the boxes of a `Dataset` that hfvision did not make.
        normalized_boxes: Whether those boxes run from 0 to 1.
        reduce_zero_label: Whether 0 in the source's masks means no class, so that the other values drop by 1.
        columns: Which column of such a dataset holds what, as for `map_dataset`.
        classes: The name of each label of such a dataset, from 0. It is needed for labels that are text, unless a
            `DatasetDict` has several splits with them, which are then numbered together.
        pixels: "native" reads images with their own bands and dtype, and "rgb" as 8-bit RGB. The default is as the
            shards were built, or else RGB.
        bands: Keep only these bands, counted from 0, in this order. If a file stores its bands apart, the others are
            not decoded.

    Example:
        ```python
        stream = hfvision.stream("shards/coco", "train", item_transform=T.Resize(64))
        print(len(stream), stream.metainfo.classes, stream[0].target.boxes)
        ```
    """
    layout = ColumnOptions(
        box_format=box_format,
        normalized_boxes=normalized_boxes,
        columns=columns,
        classes=classes,
        pixels=pixels,
        reduce_zero_label=reduce_zero_label,
    )
    access = {"storage_options": storage_options, "cache_dir": cache_dir, "cache_bytes": cache_bytes}
    rows = _open_source(source, split, layout, timeout=timeout, **access)
    if isinstance(rows, DatasetReader) and rows.is_numbered_alone:
        names = list(rows.metainfo.classes)
        listed = repr(names) if len(names) <= _NAMES_SHOWN else f"{repr(names[:_NAMES_SHOWN])[:-1]}, ...]"
        raise DataError(
            "The dataset's labels are text, and numbers made from one split would mean other classes in a split that "
            "has other names. Give a DatasetDict of all splits, or give each split the same classes=. This one has "
            f"{listed}."
        )
    stage = Rows(rows, bands=_parse_bands(bands, rows.metainfo))
    items: Stream[Item[Any]] = Stream(SeededDataset(stage), rows.metainfo)
    if transform is not None:
        items = _with_hook(items, "transform", "image", transform)
    if target_transform is not None:
        items = _with_hook(items, "target_transform", "target", target_transform)
    return items if item_transform is None else items.map(item_transform)


def stream_to_store(
    source: datasets.Dataset | datasets.DatasetDict, split: str | None, layout: ColumnOptions
) -> Stream[Item[Any]]:
    """Open a dataset for a writer. That matches classes by name, so text labels may be numbered from one split."""
    rows = _open_source(source, split, layout)
    return Stream(SeededDataset(Rows(rows)), rows.metainfo)


def are_tiffs(source: object) -> bool:
    """Tell whether a source names a TIFF file, or is a list of such names."""
    if isinstance(source, list | tuple):
        return bool(source) and all(map(is_tiff_name, source))
    return isinstance(source, str | os.PathLike) and is_tiff_name(source) and not Path(source).is_dir()


def _are_paths(source: object) -> bool:
    if isinstance(source, list | tuple):
        return bool(source) and all(map(_are_paths, source))
    return isinstance(source, str | os.PathLike)


def _parse_bands(bands: Sequence[int] | None, metainfo: Metainfo) -> tuple[int, ...] | None:
    if bands is None:
        return None
    chosen = np.asarray(bands)
    if chosen.ndim != 1 or not chosen.size or chosen.dtype.kind not in "iu" or chosen.min() < 0:
        raise ValueError(f"bands is a list of numbers that count from 0, such as [3, 2, 1], not {bands!r}.")
    if not task_kind(metainfo).gives_items:
        raise ValueError(f"bands is for images, and this is a dataset of {metainfo.task}.")
    return tuple(chosen.tolist())


def _with_hook(items: Stream[Any], hook: str, part: ItemPart, given: TransformLike) -> Stream[Any]:
    """Map a transform of only the image or the target, unless it would move them apart."""
    from_torchvision = part == "image" and type(given).__module__.startswith("torchvision.")
    transform = FromTorchvision(given) if from_torchvision else as_transform(given)
    if (moving := transform._geometric_name()) and (part == "target" or task_kind(items.metainfo).has_geometry):
        wrapped = " in FromTorchvision(...)" if from_torchvision else ""
        raise ValueError(
            f"{hook} changes only the {part}, so {moving} would move image and target apart. "
            f"Give it{wrapped} as item_transform, which moves them together."
        )
    return map_stream(items, transform._for_part(part), part)


def _open_source(source: Any, split: str | None, layout: ColumnOptions, **access: Any) -> RowSource:
    """Choose the reader of a source. `layout` describes a dataset that others made, and `access` is for URLs."""
    if are_tiffs(source):
        if split is not None or not layout.fits_our_rows:
            raise ValueError("TIFFs have no splits and no labels. Give them some with with_targets.")
        places = source if isinstance(source, list | tuple) else [source]
        return TiffFiles(places, layout.pixels, access["storage_options"] or {}, access["timeout"])
    if _are_paths(list(source.values()) if type(source) is dict else source):
        return _open_files(source, split, layout, Access.parse(**access))
    if isinstance(source, datasets.DatasetDict):
        return DatasetReader(source[choose_split(split, list(source), "The dataset")], layout, source)
    if isinstance(source, datasets.Dataset):
        if split is not None:
            choose_split(split, [str(source.split)], "The dataset")
        return DatasetReader(source, layout)
    raise TypeError(
        f"A stream reads a folder, files or a datasets.Dataset, not a {type(source).__name__}. "
        "It needs random access: load without streaming=True, build shards, or use hfvision.map_dataset."
    )


def concat(
    *streams: Stream[Sample] | Sequence[Stream[Sample]], without: str | None = None, by_number: bool = False
) -> Stream[Sample]:
    """Join streams, one after another.

    Classes are matched by name. The first stream keeps its labels, and the classes that it lacks get the next numbers.

    Args:
        *streams: The streams, one by one or as a list.
        without: Leave out the objects' "masks", or the "instances" beside semantic masks. It is needed if only some
            streams have them.
        by_number: Whether classes that have only a number, such as "0" or "class_0", are the same in all streams. It
            is needed to join such classes of different datasets. If they differ, name them with `map_classes`.

    Example:
        ```python
        both = hfvision.concat(hfvision.stream("shards/coco", "train"), hfvision.stream("shards/coco", "validation"))
        ```
    """
    parts = _flatten_streams(streams)
    stages, metainfo = _unify_classes(parts, "concat", without, by_number)
    return Stream(_seed_joined(Concatenated(stages), parts), metainfo)


def mix(
    *streams: Stream[Sample] | Sequence[Stream[Sample]] | Sequence[float],
    weights: Sequence[float] | None = None,
    length: int | None = None,
    without: str | None = None,
    by_number: bool = False,
) -> Stream[Sample]:
    """Interleave streams in fixed proportions.

    A stream that runs out starts over, and one that does not run out continues in the next epoch. Classes are matched
    as in `concat`. Shuffle either the streams or the mix.

    Args:
        *streams: The streams, as in `mix(a, b, weights=[3, 1])`, or a list of them and a list of weights, as in
            `mix([a, b], [3, 1])`.
        weights: Each stream's share of the samples, on any scale. The shares are rounded to whole samples, and are
            equal by default.
        length: The number of samples in an epoch. The default is as many as the streams have together.
        without: "masks" or "instances", as for `concat`.
        by_number: Whether classes that have only a number are the same in all streams, as for `concat`.

    Example:
        ```python
        a, b = hfvision.stream("shards/coco", "train"), hfvision.stream("shards/coco", "validation")
        mixed = hfvision.mix([a, b], [3, 1], length=100).shuffle(seed=0)
        ```
    """
    parts = _flatten_streams(streams)
    if weights is None and len(streams) == 2 and not isinstance(parts[-1], Stream):
        parts = _flatten_streams(streams[:1])
        weights = cast(Sequence[float], streams[1])
    stages, metainfo = _unify_classes(parts, "mix", without, by_number)
    shares = (1.0,) * len(stages) if weights is None else tuple(map(float, weights))
    if len(shares) != len(stages) or not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise ValueError(f"weights are {len(stages)} numbers of 0 or more, one a stream and not all 0, not {weights}.")
    mixed = Mixed(stages, shares, None if length is None else at_least(1, length, "length"))
    for number, (share, count) in enumerate(zip(shares, mixed.shares, strict=True)):
        if share and not count:
            raise ValueError(
                f"The share of stream {number} rounds to no sample, so no epoch would have any of it. Raise its weight "
                "or the length, or give it the weight 0."
            )
    return Stream(_seed_joined(mixed, parts), metainfo)


def _flatten_streams(streams: Sequence[Any]) -> list[Any]:
    return [part for given in streams for part in (given if isinstance(given, list | tuple) else [given])]


def _unify_classes(
    parts: list[Any], function: str, without: str | None, by_number: bool
) -> tuple[tuple[Stage, ...], Metainfo]:
    """Give the streams one numbering of classes, and return their stages and their metainfo."""
    if not parts or not all(isinstance(part, Stream) for part in parts):
        raise TypeError(f"{function} takes one or more streams, from hfvision.stream.")
    dropped = () if without is None else (one_of(without, "part to leave out", _OPTIONAL_PARTS),)
    metainfo = unite_metainfos([part.metainfo for part in parts])
    if not by_number:
        _check_numbers(parts, function)
    if alike := look_alike_classes([part.metainfo.classes for part in parts]):
        listed = ", ".join(f"{first!r} and {second!r}" for first, second in alike[:8])
        warn(
            f"{function} keeps classes apart that look like one: {listed}. To join them, rename one stream's with "
            f"map_classes({{{alike[0][1]!r}: {alike[0][0]!r}}})."
        )
    if task_kind(metainfo).gives_items:
        _check_parts(parts, function, dropped)
    relabeled = (
        part if part.metainfo == metainfo and not dropped else relabel_stream(part, metainfo, dropped) for part in parts
    )
    return tuple(dataset_of(part).stage for part in relabeled), metainfo


def _check_numbers(streams: list[Stream], function: str) -> None:
    """Refuse classes of different datasets that would be merged only because they have the same number."""
    found = list(map(numbers_and_origins, streams))
    for second, (numbers, origins) in enumerate(found):
        for first, (other_numbers, other_origins) in enumerate(found[:second]):
            if (shared := numbers & other_numbers) and origins.isdisjoint(other_origins):
                name = min(shared)
                remedy = f"map_classes({{{name!r}: NAME, ...}})" if name else "classes= where you build or open them"
                raise ValueError(
                    f"Streams {first} and {second} are from different datasets whose classes have no names, so a "
                    f"number may mean another class in each. Name them with {remedy}. If the numbers mean the same, "
                    f"give {function} by_number=True."
                )


def numbers_and_origins(
    stream: Stream, readers: tuple[type[ShardReader | DatasetReader | ParquetReader], ...] = _READERS
) -> tuple[set[str], set[object]]:
    """Return a stream's classes that have no name, and the datasets that they come from. Only `readers` count."""
    numbers: set[str] = set()
    origins: set[object] = set()
    for leaf in sources(dataset_of(stream).stage):
        source = leaf.source if isinstance(leaf, Rows) else None
        if not isinstance(source, readers) or getattr(source, "has_stated_classes", False):
            continue
        if unnamed := numbered_classes(source.metainfo).intersection(stream.metainfo.classes or [""]):
            numbers |= unnamed
            origins |= source.origins
    return numbers, origins


def _check_parts(streams: list[Stream], function: str, dropped: Collection[str]) -> None:
    """Refuse streams whose targets could not share a batch, once the `dropped` parts are gone."""

    def parts_of(item: Item[Any]) -> set[str]:
        parts = set(sample_kind(item).parts(item.target))
        return set() if "instances" in parts.intersection(dropped) else parts.difference(dropped)

    filled = {number: dataset_of(stream) for number, stream in enumerate(streams) if len(stream)}
    have = {number: parts_of(dataset.raw_item(0, 0)) for number, dataset in filled.items()}
    if len(set(map(frozenset, have.values()))) > 1:
        # A function may add or drop a part, which shows only when it runs.
        mapped = {number: dataset for number, dataset in filled.items() if dataset.stage.traits.change > Change.OBJECTS}
        have |= {number: parts_of(dataset.item(0, 0)) for number, dataset in mapped.items()}
    for (first, parts), (second, others) in permutations(have.items(), 2):
        if lacking := parts - others:
            part = "instances" if "instances" in lacking else min(lacking)
            remedy = f"To join them without any, give {function} without={part!r}." if part in _OPTIONAL_PARTS else ""
            raise ValueError(
                f"Stream {first} has {part} and stream {second} does not, so they cannot share a batch. "
                f"{remedy or 'Give them alike targets first.'}"
            )


def _seed_joined(joined: Stage, parts: list[Stream]) -> SeededDataset:
    """Seed a joined stage by the seeds of all its parts."""
    seeded = list(map(dataset_of, parts))
    if len({part.fixed for part in seeded}) > 1:
        raise ValueError("These streams are at different epochs. Join them first, and call at_epoch on the result.")
    return SeededDataset(joined, key_of(*(part.seed for part in seeded)), seeded[0].fixed)
