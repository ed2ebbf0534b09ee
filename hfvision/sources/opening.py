"""Where a stream's rows come from: a shard folder, or a `datasets` dataset."""

import os
from typing import Any, Protocol

import datasets
import numpy as np
import pyarrow as pa

from hfvision.items.metainfo import Metainfo
from hfvision.shards.folders import open_folder
from hfvision.shards.schema import Row
from hfvision.shards.split_names import choose_split
from hfvision.sources.hf_datasets.layout import Layout
from hfvision.sources.hf_datasets.reader import DatasetReader
from hfvision.sources.shard_reader import RemoteShard, ShardReader


class RowSource(Protocol):
    metainfo: Metainfo
    shard_rows: np.ndarray

    @property
    def identity(self) -> str: ...

    def row(self, shard: int, number: int) -> Row: ...

    def column(self, shard: int, name: str) -> pa.Array: ...

    def remote_shard(self, shard: int) -> RemoteShard | None: ...


def open_source(source: Any, split: str | None, layout: Layout, **access: Any) -> RowSource:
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
