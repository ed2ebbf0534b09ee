"""Bags as tensors: padded into a batch, and as the rows of shards."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict

from hfvision.shards.schema import Row

DENSE_UP_TO = 1024  # instances; the adjacency matrix of a larger bag is sparse


def collate_bags(bags: Sequence[Mapping[str, torch.Tensor]], sparse: bool | None = None) -> TensorDict:
    """Stack bags into a batch, padding each with zeros to the N instances of the largest.

    `hfvision.collate` calls this function for bags.

    Args:
        bags: Mappings with the same fields, among them `X`, which has one row for each instance.
        sparse: Whether the (B, N, N) `adj` is a sparse tensor. By default it is sparse if any bag's is.

    Returns:
        A `TensorDict` in which each field has a first axis of B. It also has `mask`: (B, N) uint8, with 1 for real
        instances.
    """
    fields = [set(bag.keys()) for bag in bags]
    if not bags or "X" not in fields[0] or any(names != fields[0] for names in fields):
        raise ValueError(f"A batch needs one or more bags with the same fields, X among them, not {fields}.")
    counts = [len(bag["X"]) for bag in bags]
    batch = {"mask": (torch.arange(max(counts)) < torch.tensor(counts)[:, None]).to(bags[0]["X"].device, torch.uint8)}
    for name in sorted(fields[0] - {"mask"}):
        values = [bag[name] for bag in bags]
        if name == "adj":
            batch[name] = _pad_adjacency(values, counts, any(v.is_sparse for v in values) if sparse is None else sparse)
        elif name == "Y" or not values[0].ndim:
            batch[name] = torch.stack(values)
        elif [len(value) for value in values] == counts and len({value.shape[1:] for value in values}) == 1:
            batch[name] = torch.nn.utils.rnn.pad_sequence(values, batch_first=True)
        else:
            shapes = [tuple(value.shape) for value in values]
            raise ValueError(
                f"{name} must have one entry of one shape for each of the {counts} instances, not {shapes}."
            )
    return TensorDict(batch, batch_size=[len(bags)])


def _pad_adjacency(matrices: list[torch.Tensor], counts: list[int], sparse: bool) -> torch.Tensor:
    if [tuple(matrix.shape) for matrix in matrices] != [(count, count) for count in counts]:
        raise ValueError(f"adj must be (N, N) for each bag's N, {counts}, not {[tuple(m.shape) for m in matrices]}.")
    most = max(counts)
    if not sparse:
        return torch.stack([torch.nn.functional.pad(m.to_dense(), (0, most - len(m)) * 2) for m in matrices])
    parts = (matrix.to_sparse().coalesce() for matrix in matrices)
    return torch.stack([sparse_matrix(part.indices(), part.values(), (most, most)) for part in parts]).coalesce()


def sparse_matrix(indices: torch.Tensor, values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, tuple(shape), check_invariants=True).coalesce()


def assemble_bags(
    sparse_shapes: Mapping[str, Sequence[int]],
    fields: dict[str, torch.Tensor],
    normalize: Callable[[torch.Tensor], torch.Tensor] | None,
) -> TensorDict:
    """The batch again, from fields in which each sparse one is its values, beside "NAME indices"."""
    for name, shape in sparse_shapes.items():
        parts = fields.pop(f"{name} indices"), fields[name]
        fields[name] = torch.sparse_coo_tensor(*parts, tuple(shape), check_invariants=False, is_coalesced=True)
    if normalize is not None:
        if fields["X"].ndim < 4:
            raise ValueError("normalize is for images, but these bags hold features.")
        fields["X"] = normalize(fields["X"])
    keys: Any = fields.pop("keys", None)
    batch = TensorDict(fields, batch_size=[len(fields["mask"])])
    return batch if keys is None else batch.set("keys", NonTensorStack(*keys))


def bag_row(key: str, bag: Mapping[str, torch.Tensor]) -> Row:
    """`adj` is stored as its `edges` and their `weights`."""
    row: Row = {"key": key} | {name: bag[name].cpu().numpy() for name in sorted(bag.keys()) if name != "adj"}
    if "adj" in bag.keys():  # noqa: SIM118 - a TensorDict's `in` is for its batch
        matrix = bag["adj"].cpu().to_sparse().coalesce()
        row |= {"edges": matrix.indices().T.contiguous().numpy(), "weights": matrix.values().numpy()}
    return row


def row_bag(row: Row) -> TensorDict:
    bag = {name: torch.tensor(value) for name, value in row.items() if name != "key"}
    if "edges" in bag:
        matrix = sparse_matrix(bag.pop("edges").T, bag.pop("weights"), (len(bag["X"]),) * 2)
        bag["adj"] = matrix if len(matrix) > DENSE_UP_TO else matrix.to_dense()
    return TensorDict(bag)
