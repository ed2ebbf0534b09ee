"""`map_dataset`: tiles and transforms inside a `datasets` dataset."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import datasets
import numpy as np
import PIL.Image

from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo
from hfvision.errors import warn
from hfvision.integrations.datasets_names import explain_changed_internals
from hfvision.integrations.sample_pipeline import HostPipeline, TileSize
from hfvision.shards.schema import describe, described_metainfo
from hfvision.streams.constructors import stream
from hfvision.streams.sources.columns import ColumnOptions
from hfvision.streams.sources.dataset_reader import HAS_TRANSFORM, HostRows, host_rows
from hfvision.streams.sources.dataset_rows import HfvisionRows
from hfvision.streams.stream import Stream, tile_stream
from hfvision.targets.base import role_of_column
from hfvision.targets.registry import to_row
from hfvision.tiling.rules import TileRules, Tiling
from hfvision.transforms.base import Context, sample_rng
from hfvision.transforms.containers import TransformLike
from hfvision.transforms.history import stored_item

_POSITION = "hfvision_position"
_ROWS_AT_ONCE = 100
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
    columns: Mapping[str, str | None] | None = None,
    classes: Sequence[str] | None = None,
) -> datasets.Dataset | datasets.DatasetDict | datasets.IterableDataset | datasets.IterableDatasetDict:
    """Tile and transform a dataset from `datasets` lazily, and get the same kind of dataset back.

    Call the result's `set_epoch` before each epoch, or every epoch has the same draws. The result does not declare its
    features, so take class names from the source. `hfvision.write` stores it without holding it in memory.

    A mapped `Dataset` stores only positions, and makes its rows in a transform:

    - `shuffle`, `select` and similar methods keep that transform, and `with_format` removes it.
    - `to_parquet`, `save_to_disk` and the other writers first render all rows in memory, with pictures as PNG.
    - `concatenate_datasets` and `interleave_datasets` give a dataset that writes only positions, so join first.
    - Transforms that mix images choose among all rows, so split first. An `IterableDataset` refuses them, since it
    could not resume exactly.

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
        columns: The column for a role, where its name does not tell, such as `{"mask": "annotation"}`. The roles are
            "image", "key", and one of "objects", "mask", "label", "labels", "values" and "captions". "bbox" and
            "category" name fields of the objects. A name may be a path into a column, such as "json.label". `{"label":
            None}` takes the images alone.
        classes: The name of each label, from 0. Without it, integer labels stay as they are, and names are sorted over
            all splits of a `DatasetDict`. So give it when you pass one split alone.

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
    layout = ColumnOptions(box_format, normalized_boxes, columns, classes)

    def map_split(split: str | None) -> MappedDataset:
        items = stream(dataset, split, **vars(layout))
        rows = _RowsAtPositions(tile_stream(items, run.tiles) if run.tiles else items, run)
        with explain_changed_internals("map_dataset"):
            return MappedDataset(rows, dataset.split if split is None else datasets.NamedSplit(str(split)))

    if isinstance(dataset, datasets.Dataset):
        return map_split(None)
    if isinstance(dataset, datasets.DatasetDict):
        return datasets.DatasetDict({split: map_split(split) for split in dataset})
    if isinstance(dataset, datasets.IterableDataset):
        return _map_iterable_split(dataset, run, layout)
    if isinstance(dataset, datasets.IterableDatasetDict):
        splits = {split: _map_iterable_split(part, run, layout) for split, part in dataset.items()}
        return datasets.IterableDatasetDict(splits)
    raise TypeError(f"map_dataset takes a dataset from `datasets`, not a {type(dataset).__name__}.")


def _map_iterable_split(
    dataset: datasets.IterableDataset, run: HostPipeline, layout: ColumnOptions
) -> datasets.IterableDataset:
    if run.mixes:
        raise ValueError(
            "An IterableDataset could not resume a pipeline that mixes samples, since their partners are gone. Load "
            "without streaming=True, or use hfvision.stream on shards."
        )
    rows = _iterable_rows(dataset, layout)
    with explain_changed_internals("map_dataset of an IterableDataset"):
        from hfvision.integrations.datasets_iterable import map_iterable

        return map_iterable(dataset, rows, run)


def _iterable_rows(dataset: datasets.IterableDataset, layout: ColumnOptions) -> HostRows:
    features = dataset.features or datasets.Dataset.from_list(list(dataset.with_format(None).take(_ROWS_SEEN))).features
    return host_rows(features, dataset.info.description or "", layout)


def dataset_items(dataset: Any, layout: ColumnOptions) -> tuple[Iterator[Item[Any]], Metainfo, bool]:
    """Make one pass over a dataset that no stream can read: an IterableDataset, or one from `map_dataset`.

    Returns the items, their metainfo, and whether their keys are generated.
    """
    is_iterable = isinstance(dataset, datasets.IterableDataset)
    metainfo = described_metainfo(dataset.info.description or "")
    if metainfo and (isinstance(dataset, MappedDataset) or (is_iterable and not dataset.features)):
        if metainfo.pixels == "native" or metainfo.rasters:
            warn("The rows of map_dataset have no no-data value and no georeference. To keep them, write a stream.")
        return (_row_to_item(values, metainfo, number) for number, values in enumerate(dataset)), metainfo, False
    if not is_iterable:
        raise ValueError(HAS_TRANSFORM)
    rows = _iterable_rows(dataset, layout)
    source = dataset.decode(False) if dataset.features else dataset
    numbered = enumerate(source.with_format(None))
    items = (stored_item(rows.row(values, f"row {number}"), rows.metainfo) for number, values in numbered)
    return items, rows.metainfo, getattr(rows, "has_generated_keys", False)


def _row_to_item(values: dict[str, Any], metainfo: Metainfo, number: int) -> Item[Any]:
    if "frames" in values:
        values = values | {"frames": list(values["frames"])}
    pictures = [name for name, value in values.items() if role_of_column(name, metainfo) or _is_picture(value)]
    return stored_item(HfvisionRows(metainfo, pictures).row(values, f"row {number}"), metainfo)


def _is_picture(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in (np.uint8, np.uint16) and value.ndim > 1


class _RowsAtPositions:
    """The transform that turns a batch of positions into a batch of rows."""

    def __init__(self, items: Stream, run: HostPipeline) -> None:
        import torch

        self.items = items
        self.run = run
        # Shared, so that it reaches a DataLoader's persistent workers.
        self.epoch = torch.tensor(0).share_memory_()

    def __call__(self, batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        if _POSITION not in batch:
            return batch  # `Dataset.map` has stored the rows
        epoch = int(self.epoch)
        rows = []
        for position in batch[_POSITION]:
            context = Context(sample_rng(self.run.seed, epoch, position), epoch)
            if self.run.mixes:
                context = context._with_partners(partial(self._partner, position, context.rng))
            rows.append(to_row(self.run.apply(self.items[position], context)))
        names = dict.fromkeys(name for row in rows for name in row)
        added = {name: values for name, values in batch.items() if name != _POSITION}
        return {name: [row.get(name) for row in rows] for name in names} | added

    def _partner(self, position: int, rng: np.random.Generator) -> Item[Any]:
        """Choose any other row at random."""
        return self.items[(position + int(rng.integers(1, max(len(self.items), 2)))) % len(self.items)]


class MappedDataset(datasets.Dataset):
    """A Dataset that stores only positions in a stream, since an image may give several rows."""

    def __init__(self, rows: _RowsAtPositions, split: datasets.NamedSplit | None) -> None:
        info = datasets.DatasetInfo(description=describe(rows.run.metainfo(rows.items.metainfo)))
        positions = datasets.table.InMemoryTable.from_pydict({_POSITION: np.arange(len(rows.items))})
        # Random, as the positions say nothing of the rows.
        super().__init__(positions, info, split, fingerprint=datasets.fingerprint.generate_random_fingerprint())
        # `set_transform` would pickle the whole stream to hash it.
        self._format_type = "custom"
        self._format_kwargs = {"transform": rows}
        if self.format["type"] != "custom":
            raise AttributeError("Dataset has no _format_type")

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, on which the random numbers of the transforms depend."""
        self.format["format_kwargs"]["transform"].epoch.fill_(epoch)


def _render_rows(dataset: datasets.Dataset) -> datasets.Dataset:
    """Render all rows into a plain Dataset in memory, with their pictures as PNG."""
    metainfo = described_metainfo(dataset.info.description or "")

    def encode(value: Any) -> Any:
        is_picture = _is_picture(value)
        if isinstance(value, np.ndarray) and value.ndim == 3 and metainfo and metainfo.pixels == "native":
            raise ValueError(
                "These pixels are native, which a Pillow image cannot hold. Store them with hfvision.write."
            )
        if is_picture and value.ndim == 4:
            return list(map(encode, value))
        return PIL.Image.fromarray(value[..., 0] if value.shape[2:] == (1,) else value) if is_picture else value

    stored = datasets.Dataset.map(
        dataset,
        lambda row: {name: encode(value) for name, value in row.items()},
        new_fingerprint=datasets.fingerprint.generate_random_fingerprint(),
        writer_batch_size=_ROWS_AT_ONCE,
    ).with_format(None)
    stored.__class__ = datasets.Dataset
    return stored.remove_columns([name for name in stored.column_names if name == _POSITION])


def _wrap_writer(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method that writes a Dataset, so that it writes the rendered rows."""

    @functools.wraps(method)
    def write(self: MappedDataset, *arguments: Any, **options: Any) -> Any:
        if _POSITION in self.column_names and self.format["type"] != "custom":
            raise ValueError("This dataset has lost its transform to with_format, so it has no rows. Leave that out.")
        return method(_render_rows(self) if _POSITION in self.column_names else self, *arguments, **options)

    return write


def _wrap_deriver(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method that derives a Dataset, so that its result keeps `set_epoch` and these wrappers."""

    @functools.wraps(method)
    def derive(self: MappedDataset, *arguments: Any, **options: Any) -> Any:
        result = method(self, *arguments, **options)
        rows = self.format["format_kwargs"].get("transform")
        is_part = isinstance(result, dict) or len(result) < len(self)
        if is_part and isinstance(rows, _RowsAtPositions) and rows.run.mixes:
            warn("The rows that are left out still serve as partners in mixing. Choose the rows before map_dataset.")
        for part in result.values() if isinstance(result, dict) else [result]:
            part.__class__ = MappedDataset
        return result

    return derive


# These would write the stored positions, since they ignore a dataset's transform.
_WRITERS = ("to_parquet", "to_csv", "to_json", "to_sql", "to_pandas", "to_polars", "to_dict", "to_list")
for _name in (*_WRITERS, "save_to_disk", "push_to_hub"):
    setattr(MappedDataset, _name, _wrap_writer(getattr(datasets.Dataset, _name)))
_CHOOSERS = ("select", "shuffle", "filter", "shard", "take", "skip", "train_test_split", "repeat")
for _name in (*_CHOOSERS, "add_column", "map", "with_format"):
    setattr(MappedDataset, _name, _wrap_deriver(getattr(datasets.Dataset, _name)))
