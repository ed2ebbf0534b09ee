"""A bag of instances with its key, and its kind of target. torch is loaded only when a bag's tensors are needed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hfvision.data.metainfo import Metainfo
from hfvision.shards.schema import Row
from hfvision.targets.base import BatchFields, PendingArray, RowCounts, TargetKind
from hfvision.window import Size


@dataclass(eq=False)
class Bag:
    """A bag inside the package. Users get only its `tensors`, and one that they hand in has no key."""

    key: str | None
    fields: Mapping[str, Any]
    is_row: bool = False  # the fields are still a stored row, so looking at the bag copies nothing

    @property
    def source_key(self) -> str | None:
        return self.key

    def tensors(self) -> Mapping[str, Any]:
        from hfvision.bags import row_bag

        return row_bag(self.fields) if self.is_row else self.fields


class Bags(TargetKind):
    item_class = Bag
    column = "X"

    def read_sample(self, row: Row, metainfo: Metainfo) -> Bag:
        return Bag(row["key"], row, is_row=True)

    def count(self, row: Row, metainfo: Metainfo) -> RowCounts:
        is_labelled = isinstance(row["Y"], int) and row["Y"] >= 0
        return RowCounts([row["Y"]] if is_labelled else [], {"instances": len(row["X"])})

    def info(self, item: Bag) -> dict[str, Any]:
        return {"key": item.key, "instances": len(item.fields["X"]), "Y": item.fields["Y"]}

    def batch_fields(self, items: Sequence[Bag], canvas: Size) -> BatchFields:
        """Collate the bags. A sparse field travels as its indices and its values."""
        from hfvision.bags import assemble_bags, collate_bags

        arrays = {}
        sparse_shapes = {}
        for name, value in collate_bags([bag.tensors() for bag in items]).items():
            if value.is_sparse:
                arrays[f"{name} indices"] = value.indices().numpy()
                sparse_shapes[name] = tuple(value.shape)
            arrays[name] = (value.values() if value.is_sparse else value).numpy()
        pending = {
            name: PendingArray(array.shape, array.dtype, partial(np.copyto, src=array))
            for name, array in arrays.items()
        }
        keys = {} if items[0].key is None else {"keys": [bag.key for bag in items]}
        return BatchFields(pending | keys, assemble=partial(assemble_bags, sparse_shapes))
