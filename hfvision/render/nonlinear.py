"""The warps that are no affine map."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import cv2
import numpy as np

from hfvision.lazy import lazy
from hfvision.render.warps import Margins, Warp, shifted
from hfvision.window import Size

EdgeMode = Literal["edge", "reflect", "symmetric"]
_INVERSION_ROUNDS = 12


@dataclass(eq=False, kw_only=True)
class Perspective(Warp):
    """`homography` is (3, 3) and maps forwards, with a positive third coordinate all over the canvas."""

    is_affine: ClassVar[bool] = False
    homography: np.ndarray

    def forward(self, points: np.ndarray) -> np.ndarray:
        mapped = points @ self.homography[:, :2].T + self.homography[:, 2]
        return mapped[..., :2] / np.maximum(mapped[..., 2:], 1e-9)

    def backward(self, points: np.ndarray) -> np.ndarray:
        return cv2.perspectiveTransform(points, np.linalg.inv(self.homography))

    def inverted(self, old_size: Size) -> Warp:
        return replace(self, matrix=self.inverse, size=old_size, homography=np.linalg.inv(self.homography))


@dataclass(eq=False, kw_only=True)
class Displacement(Warp):
    """Each pixel shows what lay an offset away. `make_offsets` gives them all, as (H, W, 2) float32 x, y."""

    is_affine: ClassVar[bool] = False
    make_offsets: Callable[[], np.ndarray]
    undoes: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_offsets"}

    def forward(self, points: np.ndarray) -> np.ndarray:
        # OpenCV takes fewer than 2^15 rows and columns.
        rows = np.resize(points.astype(np.float32), (-(-points.size // 512) or 1, 256, 2))
        moved = self._pull(rows) if self.undoes else self._push(rows)
        return moved.ravel()[: points.size].reshape(points.shape).astype(np.float64)

    def backward(self, points: np.ndarray) -> np.ndarray:
        return self._push(points) if self.undoes else self._pull(points)

    def inverted(self, old_size: Size) -> Warp:
        return replace(self, undoes=not self.undoes)

    @lazy
    def _offsets(self) -> np.ndarray:
        return self.make_offsets()

    def _offsets_at(self, points: np.ndarray) -> np.ndarray:
        indices = shifted(points, -0.5, -0.5)
        return cv2.remap(self._offsets, indices, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    def _pull(self, points: np.ndarray) -> np.ndarray:
        return points + self._offsets_at(points)

    def _push(self, points: np.ndarray) -> np.ndarray:
        """The points that `_pull` takes to these. Damped steps settle even where the field is steep."""
        found = points - self._offsets_at(points)
        for _ in range(_INVERSION_ROUNDS):
            found += 0.7 * (points - self._pull(found))
        return found


@dataclass(eq=False, kw_only=True)
class EdgePad(Warp):
    """Padding with the image's own pixels. To a target they are new pixels like any other."""

    is_affine: ClassVar[bool] = False
    margins: Margins
    mode: EdgeMode

    @lazy
    def resamples(self) -> bool:
        return False

    @property
    def for_targets(self) -> Warp:
        return Warp(self.matrix, self.size)

    def backward(self, points: np.ndarray) -> np.ndarray:
        left, top, right, bottom = self.margins
        points = shifted(points, -left, -top)
        for axis, length in enumerate((self.size[1] - left - right, self.size[0] - top - bottom)):
            # "reflect" mirrors about the centres of the outer pixels, and "symmetric" about their edges.
            low, high = (0, length) if self.mode == "symmetric" else (0.5, length - 0.5)
            values = points[..., axis]
            if self.mode != "edge" and high > low:
                values = high - np.abs((values - low) % (2 * (high - low)) - (high - low))
            points[..., axis] = values.clip(0.5, length - 0.5)
        return points
