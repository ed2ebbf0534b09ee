"""Finds the boxes near a place, at a cost that does not grow with the number of those elsewhere."""

from collections.abc import Sequence

import numpy as np

_GROWTH = 4
_MOST_CELLS = 2**30  # along an axis, so that a row and a column fit into one number


class BoxGrid:
    """Grids over (N, 4) xyxy boxes. Each is listed at its top left corner, in the finest grid whose cell holds it."""

    def __init__(self, boxes: np.ndarray) -> None:
        sides = (boxes[:, 2:] - boxes[:, :2].astype(np.float64)).max(axis=1)
        finest = 2 * float(np.quantile(sides[sides > 0], 0.75)) if (sides > 0).any() else 1.0
        ranks = np.ceil(np.log(np.maximum(sides / finest, 1)) / np.log(_GROWTH) + 1e-9 * (sides > finest))
        self._grids = []
        for rank in np.unique(ranks).tolist():
            members = np.flatnonzero(ranks == rank).astype(np.int32)
            cell = finest * _GROWTH**rank
            columns, rows = np.floor(boxes[members, :2] / np.float64(cell)).clip(0, _MOST_CELLS).astype(np.int64).T
            keys = rows << 32 | columns
            order = keys.argsort()
            self._grids.append((cell, keys[order], members[order]))

    def near(self, bounds: Sequence[float]) -> np.ndarray:
        """Return the sorted indices of some boxes, among which are all that touch these xyxy bounds."""
        found = [np.zeros(0, np.int32)]
        for cell, keys, members in self._grids:
            left, top = (int(min(max(edge // cell - 1, 0), _MOST_CELLS)) for edge in bounds[:2])
            right, bottom = (int(min(max(edge // cell + 1, 0), _MOST_CELLS)) for edge in bounds[2:])
            if bottom - top >= len(keys):
                found.append(members)
                continue
            edges = keys.searchsorted([row << 32 | end for row in range(top, bottom + 1) for end in (left, right + 1)])
            found += [members[start:stop] for start, stop in edges.reshape(-1, 2).tolist() if start < stop]
        return np.sort(np.concatenate(found))
