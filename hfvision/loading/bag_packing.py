"""Takes a batch of bags from a worker to the training process, through one block of memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from hfvision.bags.batching import collate_bags
from hfvision.loading.block_layout import BlockLayout, Move


@dataclass
class PackedBags(BlockLayout):
    """A sparse field lies in the block as its indices and its values, and has its shape in `sparse_shapes`."""

    sparse_shapes: dict[str, tuple[int, ...]]

    def unpack(self, block: np.ndarray, move: Move) -> TensorDict:
        fields = {name: move(array) for name, array in self.arrays(block).items()}
        for name, shape in self.sparse_shapes.items():
            # Already coalesced. Doing that again would make new tensors, whose copy to the device nobody waits for.
            parts = fields.pop(f"{name} indices"), fields[name]
            fields[name] = torch.sparse_coo_tensor(*parts, shape, check_invariants=False, is_coalesced=True)
        return TensorDict(fields, batch_size=[len(fields["mask"])])


def pack_bags(bags: Sequence[Any], allocate: Callable[[int], np.ndarray]) -> tuple[PackedBags, np.ndarray]:
    arrays, sparse_shapes = {}, {}
    for name, value in collate_bags(bags).items():
        if value.is_sparse:
            arrays[f"{name} indices"], sparse_shapes[name] = value.indices().numpy(), tuple(value.shape)
        arrays[name] = (value.values() if value.is_sparse else value).numpy()
    packed = PackedBags({name: (array.shape, array.dtype.name) for name, array in arrays.items()}, sparse_shapes)
    block = allocate(packed.nbytes)
    for name, place in packed.arrays(block).items():
        place[...] = arrays[name]
    return packed, block
