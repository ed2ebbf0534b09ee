"""Bags of features as rows of shards."""

from collections.abc import Mapping

import torch
from datasets import Features, List, Value
from tensordict import TensorDict

from hfvision.bags.batching import sparse_matrix
from hfvision.bags.spatial import DENSE_UP_TO
from hfvision.shards.schema import Row


def bag_row(key: str, bag: Mapping[str, torch.Tensor]) -> Row:
    """`adj` is stored as its `edges` and their `weights`."""
    row: Row = {"key": key} | {name: bag[name].cpu().numpy() for name in sorted(bag.keys()) if name != "adj"}
    if "adj" in bag.keys():  # noqa: SIM118 - a TensorDict's `in` is for its batch
        matrix = bag["adj"].cpu().to_sparse().coalesce()
        row |= {"edges": matrix.indices().T.contiguous().numpy(), "weights": matrix.values().numpy()}
    return row


def bag_features(row: Row) -> Features:
    features = Features(key=Value("string"))
    for name, array in list(row.items())[1:]:
        features[name] = Value(array.dtype.name)
        for axis in reversed(range(array.ndim)):
            features[name] = List(features[name], length=array.shape[axis] if axis else -1)
    return features


def row_bag(row: Row) -> TensorDict:
    bag = {name: torch.tensor(value) for name, value in row.items() if name != "key"}
    if "edges" in bag:
        matrix = sparse_matrix(bag.pop("edges").T, bag.pop("weights"), (len(bag["X"]),) * 2)
        bag["adj"] = matrix if len(matrix) > DENSE_UP_TO else matrix.to_dense()
    return TensorDict(bag)
