"""`stream`: opens a source, and maps the three hooks over it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from hfvision.items.linked import is_tiff_name
from hfvision.items.metainfo import Metainfo, Pixels
from hfvision.pipeline.functions import TransformLike, as_transform
from hfvision.pipeline.transform import Part, Transform
from hfvision.shards.folders import open_folder
from hfvision.shards.split_names import choose_split
from hfvision.sources import RowSource
from hfvision.sources.hf_datasets.layout import Layout
from hfvision.sources.hf_datasets.reader import DatasetReader
from hfvision.sources.shard_reader import ShardReader
from hfvision.sources.tiff_files import TiffFiles
from hfvision.storage.store import DEFAULT_TIMEOUT
from hfvision.streaming.epochs import Epochs
from hfvision.streaming.stages.samples import Rows
from hfvision.streaming.stream import Stream
from hfvision.targets.table import task_kind
from hfvision.transforms.torchvision_bridge import FromTorchvision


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
    columns: Mapping[str, str | None] | None = None,
    classes: Sequence[str] | None = None,
    pixels: Pixels | None = None,
    bands: Sequence[int] | None = None,
) -> Stream:
    """Open one split of a dataset as a `Stream` of items.

    `transform`, `target_transform` and `item_transform` run in that order. Each may be a transform, or a function that
    returns the same kind of value as it gets. If the target has geometry, such as boxes or masks, only `item_transform`
    may move pixels. hfvision refuses its own geometric transforms elsewhere, but in a function of yours it can notice
    only a change of size.

    Args:
        source: A shard folder, its URL, or a `Dataset` or `DatasetDict` from `datasets`. The path or URL of a TIFF or a
            slide, or a list of those, gives unlabelled images that are read in place.
        split: The name of the split. It is needed only if there are several.
        transform: For the (H, W, C) image alone. It may also be a torchvision v2 transform.
        target_transform: For the target alone.
        item_transform: For the whole item, like `Stream.map`.
        storage_options: Options for the fsspec file system of a URL, such as credentials.
        cache_dir: The local folder for remote shards, shared by all processes that name it. The default is
            `hfvision-shards` in the cache of `datasets` or, if that is on a network file system, a folder under
            `TMPDIR` or `/var/tmp`.
        cache_bytes: The limit of that folder, in bytes or as text such as "50GB". The default is half the free disk, up
            to 100 GB.
        timeout: The seconds for which a server may send nothing before that is an error.
        box_format: "xywh", "xyxy" or "cxcywh". It is needed for the boxes of a `Dataset` that hfvision did not make.
        normalized_boxes: Whether those boxes run from 0 to 1.
        columns: Which column of such a dataset holds what, as for `map_dataset`.
        classes: The name of each label of such a dataset, from 0.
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
    layout = Layout(
        box_format=box_format, normalized_boxes=normalized_boxes, columns=columns, classes=classes, pixels=pixels
    )
    access = {"storage_options": storage_options, "cache_dir": cache_dir, "cache_bytes": cache_bytes}
    rows = _open_source(source, split, layout, timeout=timeout, **access)
    items = Stream(Epochs(Rows(rows, bands=_checked_bands(bands, rows.metainfo))), rows.metainfo)
    hooks: tuple[tuple[str, Part, TransformLike | None], ...] = (
        ("transform", "image", transform),
        ("target_transform", "target", target_transform),
    )
    for name, part, given in hooks:
        if given is not None:
            items = items.map(_for_part(name, part, given, rows.metainfo))
    return items if item_transform is None else items.map(item_transform)


def are_tiffs(source: object) -> bool:
    if isinstance(source, list | tuple):
        return bool(source) and all(map(is_tiff_name, source))
    return isinstance(source, str | os.PathLike) and is_tiff_name(source) and not Path(source).is_dir()


def _checked_bands(bands: Sequence[int] | None, metainfo: Metainfo) -> tuple[int, ...] | None:
    if bands is None:
        return None
    chosen = np.asarray(bands)
    if chosen.ndim != 1 or not chosen.size or chosen.dtype.kind not in "iu" or chosen.min() < 0:
        raise ValueError(f"bands is a list of numbers that count from 0, such as [3, 2, 1], not {bands!r}.")
    if not task_kind(metainfo).gives_items:
        raise ValueError(f"bands is for images, and this is a dataset of {metainfo.task}.")
    return tuple(chosen.tolist())


def _for_part(hook: str, part: Part, given: TransformLike, metainfo: Metainfo) -> Transform:
    from_torchvision = part == "image" and type(given).__module__.startswith("torchvision.")
    transform = FromTorchvision(given) if from_torchvision else as_transform(given)
    if (moving := transform._geometric_name()) and (part == "target" or task_kind(metainfo).has_geometry):
        wrapped = " in FromTorchvision(...)" if from_torchvision else ""
        raise ValueError(
            f"{hook} changes only the {part}, so {moving} would move image and target apart. "
            f"Give it{wrapped} as item_transform, which moves them together."
        )
    return transform._given(part)


def _open_source(source: Any, split: str | None, layout: Layout, **access: Any) -> RowSource:
    """`layout` is for a dataset that others made, and `access` for `open_folder`."""
    if are_tiffs(source):
        if split is not None or not layout.fits_our_rows:
            raise ValueError("TIFFs have no splits and no labels. Give them some with with_targets.")
        places = source if isinstance(source, list | tuple) else [source]
        return TiffFiles(places, layout.pixels or "rgb", access["storage_options"] or {}, access["timeout"])
    if isinstance(source, str | os.PathLike):
        if not layout.fits_our_rows:
            raise ValueError("A shard folder describes itself. Leave out box_format, columns and classes.")
        return ShardReader(open_folder(source, **access), split, layout.pixels)
    if isinstance(source, datasets.DatasetDict):
        return DatasetReader(source[choose_split(split, list(source), "The dataset")], layout, source)
    if isinstance(source, datasets.Dataset):
        if split is not None:
            choose_split(split, [str(source.split)], "The dataset")
        return DatasetReader(source, layout)
    raise TypeError(
        f"A stream reads a shard folder, TIFFs or a datasets.Dataset, not a {type(source).__name__}. "
        "It needs random access: load without streaming=True, build shards, or use hfvision.map_dataset."
    )
