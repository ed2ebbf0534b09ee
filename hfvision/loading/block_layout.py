"""Arrays that lie one after another in a block of memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_ALIGNMENT = 64
_Layout = tuple[tuple[int, ...], str]
Move = Callable[[np.ndarray], torch.Tensor]
"""Makes a tensor of an array, on the device of the batch."""


@dataclass
class BlockLayout:
    """`layouts` has the shape and the dtype of each array."""

    layouts: dict[str, _Layout]

    @property
    def nbytes(self) -> int:
        return sum(_aligned(_nbytes(layout)) for layout in self.layouts.values())

    def arrays(self, block: np.ndarray) -> dict[str, np.ndarray]:
        arrays, offset = {}, 0
        for name, layout in self.layouts.items():
            arrays[name] = block[offset : offset + _nbytes(layout)].view(layout[1]).reshape(layout[0])
            offset += _aligned(_nbytes(layout))
        return arrays

    def unpack(self, block: np.ndarray, move: Move) -> Any:
        """The batch. If `move` copies nothing, its large tensors are views of `block`, and keep it alive."""
        raise NotImplementedError


def _nbytes(layout: _Layout) -> int:
    return math.prod(layout[0]) * np.dtype(layout[1]).itemsize


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
