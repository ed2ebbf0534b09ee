"""Random access to the rows of a `datasets` dataset."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features

from hfvision.shards.arrow_rows import row_reader
from hfvision.shards.schema import Row, describe
from hfvision.sources.hf_datasets.foreign import ForeignRows, read_column
from hfvision.sources.hf_datasets.identity import dataset_digest
from hfvision.sources.hf_datasets.layout import Layout
from hfvision.sources.hf_datasets.own import OwnRows, own_rows

HostRows = OwnRows | ForeignRows


def host_rows(features: Features, description: str, layout: Layout, splits: Sequence[Dataset] = ()) -> HostRows:
    """Who states a layout for one of our datasets has changed it, so it is then read as anybody's."""
    own = own_rows(features, description) if layout.fits_our_rows else None
    return own or ForeignRows(features, layout, splits)


class DatasetReader:
    """`splits` are those of the DatasetDict that `dataset` is in."""

    def __init__(self, dataset: Dataset, layout: Layout, splits: Mapping[str, Dataset] | None = None) -> None:
        if dataset.format["type"] == "custom":
            raise ValueError(
                "The dataset has a transform, which hfvision would not run, as it reads the stored rows. "
                "Take the dataset without it, and give hfvision the transform."
            )
        together = list(splits.values()) if splits else [dataset]
        self._rows = host_rows(dataset.features, dataset.info.description or "", layout, together)
        self._dataset, self._layout = dataset.with_format("arrow"), layout
        self.metainfo = self._rows.metainfo
        self.shard_rows = np.array([len(dataset)], np.int64)

    @cached_property
    def identity(self) -> str:
        """The same for the same rows in the same order, wherever they are stored."""
        layout = self._layout
        stated = layout.box_format or "xywh", layout.normalized_boxes, sorted((layout.columns or {}).items())
        return dataset_digest(self._dataset, f"{describe(self.metainfo)} {stated}")

    def row(self, shard: int, number: int) -> Row:
        (batch,) = (batch for batch in self._dataset[number].to_batches() if len(batch))
        return self._rows.row(row_reader(batch)[0], f"row {number}")

    def column(self, shard: int, name: str) -> pa.Array:
        stored = self._rows.column(name, partial(read_column, self._dataset))
        return self._from_rows[name] if stored is None else stored

    def remote_shard(self, shard: int) -> None:
        return None

    @cached_property
    def _from_rows(self) -> dict[str, pa.Array]:
        """For images with no size columns, or no label column. One pass reads the header of each."""
        names, facts = ("height", "width", "label"), np.empty((3, len(self._dataset)), np.int64)
        for number in range(len(self._dataset)):
            row = self.row(0, number)
            facts[:, number] = [row.get(name, -1) for name in names]
        return dict(zip(names, map(pa.array, facts), strict=True))
