"""Where a stream's rows come from: a shard folder, or a `datasets` dataset."""

from pathlib import Path
from typing import Any, Protocol

import datasets
import numpy as np
import pyarrow as pa

from hfvision.errors import DataError
from hfvision.items.encoded import Encoded
from hfvision.items.metainfo import Metainfo
from hfvision.shards.index import row_reader
from hfvision.shards.reading import choose_split
from hfvision.shards.rows import TASKS
from hfvision.shards.schema import Row, described_metainfo, image_columns, map_images


class RowSource(Protocol):
    metainfo: Metainfo
    shard_rows: np.ndarray

    @property
    def identity(self) -> str: ...

    def row(self, shard: int, number: int) -> Row: ...

    def column(self, shard: int, name: str) -> pa.Array: ...


def open_source(source: Any, split: str | None) -> RowSource:
    if isinstance(source, datasets.DatasetDict):
        return _DatasetReader(source[choose_split(split, list(source), "The dataset")])
    if isinstance(source, datasets.Dataset):
        if split is not None:
            choose_split(split, [str(source.split)], "The dataset")
        return _DatasetReader(source)
    raise TypeError(
        f"A stream reads a shard folder or a datasets.Dataset, not a {type(source).__name__}. "
        "It needs random access: load without streaming=True, or build shards."
    )


class _DatasetReader:
    """A dataset from `load_dataset` on one of our names, or on a folder of Arrow or Parquet shards."""

    def __init__(self, dataset: datasets.Dataset) -> None:
        metainfo = described_metainfo(dataset.info.description or "")
        if (
            metainfo is None
            or metainfo.task not in TASKS
            or {"key", "image", "height", "width", TASKS[metainfo.task][2]} - set(dataset.features)
        ):
            raise DataError(
                f"The dataset, with columns {', '.join(dataset.column_names)}, lacks hfvision's columns or metainfo. "
                "Stream one from load_dataset('hfvision/NAME'), or give the path of a shard folder."
            )
        if _class_names(dataset.features, metainfo) != metainfo.classes:
            raise DataError("The dataset's classes were changed after hfvision loaded it. Stream the original.")
        self.metainfo, self.identity = metainfo, dataset._fingerprint
        self.shard_rows = np.array([len(dataset)], np.int64)
        self._images = image_columns(dataset.features)
        self._dataset = dataset.with_format("arrow")

    def row(self, shard: int, number: int) -> Row:
        (batch,) = self._dataset[number].to_batches()
        row = row_reader(batch.drop_columns(self._images))[0]

        def encoded(image: dict[str, Any]) -> Encoded:
            data = image["bytes"] or Path(image["path"]).read_bytes()
            return Encoded.from_bytes(data, f"Image {row['key']!r} in row {number}")

        return row | {name: map_images(encoded, batch[name][0].as_py()) for name in self._images}

    def column(self, shard: int, name: str) -> pa.Array:
        return self._dataset.select_columns(name)[:][name].combine_chunks()


def _class_names(features: datasets.Features, metainfo: Metainfo) -> tuple[str, ...]:
    column = TASKS[metainfo.task][2]
    if column not in ("label", "objects"):
        return metainfo.classes
    feature = features["label"] if column == "label" else features["objects"]["category"].feature
    return tuple(getattr(feature, "names", ()))
