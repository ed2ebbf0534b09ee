"""`stream`: opens a source, and maps the three hooks over it."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import datasets

from hfvision.items.metainfo import Metainfo
from hfvision.pipeline.functions import TransformLike, as_transform
from hfvision.pipeline.transform import Part, Transform
from hfvision.shards.folders import open_folder
from hfvision.shards.split_names import choose_split
from hfvision.sources import RowSource
from hfvision.sources.hf_datasets.layout import Layout
from hfvision.sources.hf_datasets.reader import DatasetReader
from hfvision.sources.shard_reader import ShardReader
from hfvision.storage.store import DEFAULT_TIMEOUT
from hfvision.streaming.epochs import Epochs
from hfvision.streaming.stages.samples import Rows
from hfvision.streaming.stream import Stream
from hfvision.targets.table import task_kind
from hfvision.transforms.torchvision_bridge import FromTorchvision


def stream(
    source: str | os.PathLike[str] | datasets.Dataset | datasets.DatasetDict,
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
) -> Stream:
    """The items of a shard folder, its URL, or a dataset from `load_dataset`. `split` is needed if there are several.

    The three hooks run in this order. A function in them gets the (H, W, C) uint8 image, the target, or the whole item,
    and returns the same kind. Steps that move pixels belong in `item_transform` wherever the target has geometry.

    Args:
        storage_options: For the fsspec filesystem of a URL.
        cache_dir: Where remote shards are kept, for all processes that name it. By default in the cache of `datasets`
            or, if that is on a network file system, under TMPDIR.
        cache_bytes: Its limit, in bytes or such as "50GB". By default half the free disk, up to 100 GB.
        timeout: The seconds after which a server that sends nothing is an error.
        box_format, normalized_boxes, columns, classes: Describe a dataset that others made, as for `map_dataset`.
    """
    layout = Layout(box_format=box_format, normalized_boxes=normalized_boxes, columns=columns, classes=classes)
    access = {"storage_options": storage_options, "cache_dir": cache_dir, "cache_bytes": cache_bytes}
    rows = _open_source(source, split, layout, timeout=timeout, **access)
    items = Stream(Epochs(Rows(rows)), rows.metainfo)
    hooks: tuple[tuple[str, Part, TransformLike | None], ...] = (
        ("transform", "image", transform),
        ("target_transform", "target", target_transform),
    )
    for name, part, given in hooks:
        if given is not None:
            items = items.map(_for_part(name, part, given, rows.metainfo))
    return items if item_transform is None else items.map(item_transform)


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
    if isinstance(source, str | os.PathLike):
        if not layout.fits_our_rows:
            raise ValueError("A shard folder describes itself. Leave out box_format, columns and classes.")
        return ShardReader(open_folder(source, **access), split)
    if isinstance(source, datasets.DatasetDict):
        return DatasetReader(source[choose_split(split, list(source), "The dataset")], layout, source)
    if isinstance(source, datasets.Dataset):
        if split is not None:
            choose_split(split, [str(source.split)], "The dataset")
        return DatasetReader(source, layout)
    raise TypeError(
        f"A stream reads a shard folder or a datasets.Dataset, not a {type(source).__name__}. "
        "It needs random access: load without streaming=True, build shards, or use hfvision.map_dataset."
    )
