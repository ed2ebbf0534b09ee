"""Where a stream's rows come from: a shard folder, or a `datasets` dataset."""

import os
from pathlib import Path
from typing import Any, Protocol

import datasets
import numpy as np

from hfvision.errors import DataError
from hfvision.items.metainfo import Metainfo
from hfvision.items.pictures import EncodedPicture
from hfvision.shards.reading import ShardReader, choose_split
from hfvision.shards.schema import Row, described_metainfo, image_columns


class RowSource(Protocol):
    metainfo: Metainfo
    shard_rows: np.ndarray

    def row(self, shard: int, number: int) -> Row: ...


def open_source(source: Any, split: str | None) -> RowSource:
    if isinstance(source, str | os.PathLike):
        return ShardReader(Path(source).expanduser(), split)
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
        if metainfo is None or not {"key", "image", "height", "width", "objects"} <= set(dataset.column_names):
            raise DataError(
                f"The dataset, with columns {', '.join(dataset.column_names)}, lacks hfvision's columns or metainfo. "
                "Stream one from load_dataset('hfvision/NAME'), or give the path of a shard folder."
            )
        if tuple(getattr(dataset.features["objects"]["category"].feature, "names", ())) != metainfo.classes:
            raise DataError("The dataset's classes were changed after hfvision loaded it. Stream the original.")
        self.metainfo = metainfo
        self.shard_rows = np.array([len(dataset)], np.int64)
        self._images = image_columns(dataset.features)
        self._dataset = dataset.with_format(None)
        for column in self._images:
            self._dataset = self._dataset.cast_column(column, datasets.Image(decode=False))

    def row(self, shard: int, number: int) -> Row:
        row = self._dataset[number]
        for column in self._images:
            if image := row[column]:
                data = image["bytes"] or Path(image["path"]).read_bytes()
                row[column] = EncodedPicture.from_bytes(data, f"Image {row['key']!r} in row {number}")
        return row
