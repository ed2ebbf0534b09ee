"""Finds the boxes that may overlap one, without looking at all."""

from collections import defaultdict
from itertools import product

import numpy as np

_MOST_CELLS = 64


class Neighbours:
    """A grid over (N, 4) xyxy boxes. The few that cover many of its cells count as near to all."""

    def __init__(self, boxes: np.ndarray) -> None:
        boxes = np.nan_to_num(boxes.astype(np.float64)).clip(-1e12, 1e12)
        sides = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
        cell_side = 2 * np.quantile(sides[sides > 0], 0.75) if (sides > 0).any() else 1.0
        cells = np.floor(boxes / cell_side).clip(-1e9, 1e9).astype(np.int64)
        is_large = (cells[:, 2:] - cells[:, :2] + 1).clip(1).prod(axis=1) > _MOST_CELLS
        self._cells, self._is_large = cells.tolist(), is_large.tolist()
        self._large = np.flatnonzero(is_large)
        members = defaultdict(list)
        for number in np.flatnonzero(~is_large).tolist():
            for cell in self._covered(number):
                members[cell].append(number)
        self._members = {cell: np.array(numbers) for cell, numbers in members.items()}

    def of(self, number: int) -> np.ndarray:
        """The rising positions of some boxes, among which are all that overlap this one."""
        if self._is_large[number]:
            return np.arange(len(self._cells))
        return np.unique(np.concatenate([self._large, *(self._members[cell] for cell in self._covered(number))]))

    def _covered(self, number: int) -> "product[tuple[int, int]]":
        left, top, right, bottom = self._cells[number]
        return product(range(left, right + 1), range(top, bottom + 1))
