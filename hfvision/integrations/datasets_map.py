"""`map_dataset`: tiles and transforms inside a `datasets` dataset."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import datasets

from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo
from hfvision.errors import one_of
from hfvision.integrations.datasets_builder import explain_changed_internals
from hfvision.integrations.sample_pipeline import HostPipeline, Skips, TileSize
from hfvision.shards.schema import described_metainfo
from hfvision.streams.constructors import stream
from hfvision.streams.sources.columns import ColumnOptions
from hfvision.streams.sources.dataset_reader import HAS_TRANSFORM, HostRows, host_rows
from hfvision.streams.stream import Stream, tile_stream
from hfvision.tiling.rules import TileRules, Tiling
from hfvision.transforms.containers import TransformLike
from hfvision.transforms.history import stored_item

_ROWS_SEEN = 16  # to find the columns of a dataset that declares none


def map_dataset(
    dataset: datasets.Dataset | datasets.DatasetDict | datasets.IterableDataset | datasets.IterableDatasetDict,
    pipeline: TransformLike | None = None,
    *,
    tile: TileSize = None,
    overlap: float | Sequence[float] = 0.2,
    min_area_ratio: float = 0.1,
    keep_empty: float = 1.0,
    include_whole: bool = False,
    pad: bool = False,
    seed: int = 0,
    box_format: str | None = None,
    normalized_boxes: bool = False,
    reduce_zero_label: bool = False,
    columns: Mapping[str, str | None] | None = None,
    classes: Sequence[str] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
) -> datasets.Dataset | datasets.DatasetDict | datasets.IterableDataset | datasets.IterableDatasetDict:
    """Tile and transform a dataset from `datasets` lazily, and get the same kind of dataset back.

    The result declares its features, with class names, and the methods of `datasets` work on it. A few rows are made at
    once to find its columns. Each pass and each repeat draws afresh, until `set_epoch` pins the draws.

    Transforms that mix images choose among the rows of their own part, also after a split. An `IterableDataset`
    refuses them, since it could not resume exactly. Split the images before they are tiled.

    Do not make the source with `to_iterable_dataset`, which drops hfvision's metainfo, and with it keypoints and
    rotated boxes. Load it with `streaming=True`.

    Args:
        dataset: A `Dataset`, an `IterableDataset`, or a dict of either.
        pipeline: A transform, or a function from item to item. It runs after tiling.
        tile: The side of a tile, (height, width) or "auto". None keeps the images whole. For labelled images, and
            without `height` and `width` columns, each image's header is read first.
        overlap: The share of a tile that its neighbour covers. This and the next four are as for `Stream.tile`.
        min_area_ratio: An object stays in a tile that holds this share of its box's area.
        keep_empty: The chance that a tile without objects stays.
        include_whole: Add each image that has several tiles as one more sample.
        pad: Pad an image that is smaller than a tile.
        seed: Seeds the transforms and `keep_empty`.
        box_format: "xywh", "xyxy" or "cxcywh". It is needed for the boxes of a dataset that hfvision did not make, and
            is never guessed.
        normalized_boxes: Whether those boxes run from 0 to 1.
        reduce_zero_label: Whether 0 in the source's masks means no class, so that the other values drop by 1.
        columns: The column for a role, where its name does not tell, such as `{"mask": "annotation"}`. The roles are
            "image", "key", and one of "objects", "mask", "label", "labels", "values" and "captions". "bbox",
            "category" and "keypoints" name fields of the objects. "second_image" and "depth" name further rasters.
            A name may be a path into a column, such as "json.label". `{"label":
            None}` takes the images alone.
        classes: The name of each label, from 0. Without it, integer labels stay as they are, and names are sorted over
            all splits of a `DatasetDict`. For the names of one split alone, it is needed.
        on_error: With "skip", a sample that cannot be read or decoded is counted and told in a warning. An
            `IterableDataset` leaves it out. A `Dataset` keeps its length, so another sample stands in.

    Returns:
        A dataset whose rows have the columns of a shard, with `bbox` as xywh in pixels. `image` is an (H, W, C) uint8
        array, and `semantic` an (H, W) array. A tile also has `source_key` and `window`.

    Example:
        ```python
        rows = datasets.load_dataset("hfvision/coco_detection", data_dir="coco", split="train")
        mapped = hfvision.map_dataset(rows, T.Letterbox(64))
        assert mapped[0]["image"].shape == (64, 64, 3)
        ```
    """
    tiles = TileRules(Tiling.from_arguments(tile, overlap), min_area_ratio, keep_empty, include_whole, pad, seed)
    run = HostPipeline.from_options(pipeline, tiles, is_tiled=tile is not None)
    layout = ColumnOptions(box_format, normalized_boxes, columns, classes, reduce_zero_label=reduce_zero_label)
    skips = Skips(one_of(on_error, "on_error", ("raise", "skip")) == "skip")

    def map_split(split: str | None) -> datasets.Dataset:
        source = dataset if split is None else dataset[split]
        _refuse_mapped(source)
        with explain_changed_internals("map_dataset"):
            from hfvision.integrations.datasets_dataset import map_stream

        items = stream(dataset, split, **vars(layout))
        if run.tiles and skips.is_allowed and "height" not in source.features:  # tiles need each image's header
            readable = source.select(_readable_rows(items, skips))
            splits = readable if split is None else datasets.DatasetDict({**dataset, split: readable})
            items = stream(splits, split, **vars(layout))
        return map_stream(tile_stream(items, run.tiles) if run.tiles else items, run, skips, source)

    if isinstance(dataset, datasets.Dataset):
        return map_split(None)
    if isinstance(dataset, datasets.DatasetDict):
        return datasets.DatasetDict({split: map_split(split) for split in dataset})
    if isinstance(dataset, datasets.IterableDataset):
        return _map_iterable_split(dataset, run, layout, skips)
    if isinstance(dataset, datasets.IterableDatasetDict):
        splits = {split: _map_iterable_split(part, run, layout, skips) for split, part in dataset.items()}
        return datasets.IterableDatasetDict(splits)
    raise TypeError(f"map_dataset takes a dataset from `datasets`, not a {type(dataset).__name__}.")


def _readable_rows(items: Stream, skips: Skips) -> list[int]:
    numbers = []
    for number in range(len(items)):
        with skips.catching():
            items[number]
            numbers.append(number)
    return numbers


def _map_iterable_split(
    dataset: datasets.IterableDataset, run: HostPipeline, layout: ColumnOptions, skips: Skips
) -> datasets.IterableDataset:
    _refuse_mapped(dataset)
    if run.mixes:
        raise ValueError(
            "An IterableDataset could not resume a pipeline that mixes samples, since their partners are gone. Load "
            "without streaming=True, or use hfvision.stream on shards."
        )
    rows = _iterable_rows(dataset, layout)
    with explain_changed_internals("map_dataset of an IterableDataset"):
        from hfvision.integrations.datasets_iterable import map_iterable

    return map_iterable(dataset, rows, run, skips)


def _is_mapped(dataset: Any) -> bool:
    """Tell a dataset from `map_dataset`, without importing the private names that its adapters need."""
    if isinstance(dataset, datasets.Dataset):
        return hasattr(dataset, "set_epoch")
    if not dataset.features:  # after a further map
        return described_metainfo(dataset.info.description or "") is not None
    return hasattr(dataset.features.get("image"), "metainfo")


def _refuse_mapped(dataset: Any) -> None:
    if dataset.features and _is_mapped(dataset):
        raise ValueError("This dataset is mapped already. Give map_dataset both steps at once, in a Compose.")


def _iterable_rows(dataset: datasets.IterableDataset, layout: ColumnOptions) -> HostRows:
    features = dataset.features or datasets.Dataset.from_list(list(dataset.with_format(None).take(_ROWS_SEEN))).features
    first_rows = (dataset.decode(False) if dataset.features else dataset).with_format(None)
    return host_rows(features, dataset.info.description or "", layout, first_rows=first_rows)


def dataset_items(dataset: Any, layout: ColumnOptions) -> tuple[Iterator[Item[Any]], Metainfo, bool]:
    """Make one pass over a dataset that no stream can read: an IterableDataset, or one from `map_dataset`.

    Returns the items, their metainfo, and whether their keys are generated.
    """
    is_iterable = isinstance(dataset, datasets.IterableDataset)
    if _is_mapped(dataset) and described_metainfo(dataset.info.description or ""):
        from hfvision.integrations.datasets_features import current_metainfo
        from hfvision.integrations.datasets_table import Samples
        from hfvision.loader.collate import row_item

        metainfo = current_metainfo(dataset.info)
        assert metainfo is not None
        if not is_iterable and isinstance(samples := dataset.data.rows, Samples):
            draw = dataset.current_draw()
            return (
                (samples.make(position, draw, samples.checked) for position in samples.positions.tolist()),
                metainfo,
                False,
            )
        if metainfo.pixels == "native" or "continuous" in dict(metainfo.rasters).values():
            raise ValueError(
                "These rows of map_dataset have lost the no-data value and the georeference of their pixels. Write "
                "what map_dataset gives for a Dataset, without streaming=True and with no further columns."
            )
        return (row_item(row, metainfo) for row in dataset.with_format(None)), metainfo, False
    if not is_iterable:
        raise ValueError(HAS_TRANSFORM)
    rows = _iterable_rows(dataset, layout)
    source = dataset.decode(False) if dataset.features else dataset
    numbered = enumerate(source.with_format(None))
    items = (stored_item(rows.row(values, f"row {number}"), rows.metainfo) for number, values in numbered)
    return items, rows.metainfo, getattr(rows, "has_generated_keys", False)
