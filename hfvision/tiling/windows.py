"""Where the tiles of an image lie: at the places that SAHI gives them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from hfvision.pipeline import arguments
from hfvision.window import Size, Window

# SAHI's automatic sizes: up to so many pixels, the short side has so many tiles without overlap, and they get this one.
_AUTOMATIC = ((2**21, 1, 0.8), (2**24, 2, 0.4), (float("inf"), 4, 0.4))
_NOT_WORTH_TILING = 2**19


@dataclass(frozen=True)
class Tiling:
    """`size` and `overlap` are given for (height, width). Without a size, each image gets SAHI's automatic one."""

    size: Size | None
    overlap: tuple[float, float]

    @classmethod
    def checked(cls, size: int | Sequence[int] | str | None, overlap: float | Sequence[float]) -> Self:
        shares = arguments.numbers(overlap, "overlap", (1, 2))
        if not all(0 <= share < 1 for share in shares):
            raise ValueError(
                f"overlap is the share of a tile that its neighbour covers: from 0 to below 1, not {overlap}."
            )
        automatic = size is None or (isinstance(size, str) and size == "auto")
        return cls(None if automatic else arguments.size(size), (shares[0], shares[-1]))

    def tile_size(self, image: Size) -> Size:
        return self._for(image)[0]

    def starts(self, image: Size) -> tuple[np.ndarray, np.ndarray]:
        """The top of each row of tiles, and the left of each column. The last ones move back, to end with the image."""
        tops, lefts = (
            np.append(np.arange(0, length - side, side - int(share * side)), max(length - side, 0))
            for length, side, share in zip(image, *self._for(image), strict=True)
        )
        return tops, lefts

    def windows(self, image: Size) -> list[Window]:
        """Row by row. An image that is smaller than a tile gives a smaller one."""
        (tops, lefts), (height, width) = self.starts(image), self.tile_size(image)
        size = min(height, image[0]), min(width, image[1])
        return [Window(top, left, *size) for top in tops.tolist() for left in lefts.tolist()]

    def _for(self, image: Size) -> tuple[Size, tuple[float, float]]:
        height, width = image
        if self.size is not None or height * width <= _NOT_WORTH_TILING:
            return self.size or image, self.overlap
        count, share = next((count, share) for most, count, share in _AUTOMATIC if height * width <= most)
        size = max(height // (count * (1 + (height > width))), 1), max(width // (count * (1 + (width > height))), 1)
        return size, (share, share)
