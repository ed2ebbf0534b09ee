"""The mask of one object, in the three compact forms that it takes before it is made dense."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import ArrayLike

from hfvision.codecs import rle
from hfvision.codecs.headers import MAX_PIXELS
from hfvision.window import Size, Window


@dataclass(frozen=True, slots=True, eq=False)
class Patch:
    """A mask that is stored as the uint8 0/1 `pixels` inside `window`. Everything outside it is 0."""

    window: Window
    pixels: np.ndarray

    @classmethod
    def empty(cls) -> Self:
        return cls(Window(0, 0, 0, 0), np.zeros((0, 0), np.uint8))

    @classmethod
    def from_dense(cls, plane: np.ndarray) -> "Patch":
        return cls(Window(0, 0, *plane.shape), (plane != 0).view(np.uint8)).trimmed()

    @staticmethod
    def union(shapes: Sequence["CompactMask"], canvas: Size) -> "Patch":
        patches = [patch for shape in shapes if not (patch := as_patch(shape, canvas)).window.is_empty]
        return _overlay(patches)

    @property
    def is_blank(self) -> bool:
        return not self.pixels.any()

    def trimmed(self) -> "Patch":
        """Return the mask in the smallest window that holds it."""
        if self.window.is_empty:
            return self
        left, top, width, height = cv2.boundingRect(self.pixels)
        window = Window(self.window.top + top, self.window.left + left, height, width)
        return Patch(window, self.pixels[top : top + height, left : left + width].copy())

    def cut(self, canvas: Size, window: Window) -> "Patch":
        inside = self.window.overlap(window)
        return Patch.empty() if inside.is_empty else Patch(inside, self.pixels[inside.relative_to(self.window).slices])


@dataclass(frozen=True, slots=True, eq=False)
class RunLengths:
    """COCO's compressed RLE string for the whole canvas."""

    counts: str

    @property
    def is_blank(self) -> bool:
        return not rle.expand(self.counts)[1::2].any()

    def cut(self, canvas: Size, window: Window) -> Patch:
        return _unite([rle.expand(self.counts)], canvas, window)


@dataclass(frozen=True, slots=True, eq=False)
class Polygons:
    """The union of rings, each a (K, 2) float64 array of x, y points."""

    rings: tuple[np.ndarray, ...]

    @classmethod
    def from_coco(cls, rings: Iterable[ArrayLike]) -> Self:
        """Read flat x, y lists. A ring of one or two points encloses nothing and is left out."""
        points = (np.array(ring, np.float64).reshape(-1, 2) for ring in rings)
        return cls(tuple(ring for ring in points if len(ring) >= 3))

    @property
    def is_blank(self) -> bool:
        return not self.rings

    def cut(self, canvas: Size, window: Window) -> Patch:
        if canvas[0] * canvas[1] > MAX_PIXELS:  # a slide, whose pixels pycocotools cannot count
            return self.drawn_in(window)
        # Filled on the whole canvas, as run lengths: pycocotools gives other pixels for a shifted ring.
        return _unite([rle.ring_runs(ring, canvas) for ring in self.rings], canvas, window)

    def drawn(self, canvas: Size, matrix: Sequence[float] = (1, 0, 0, 0, 1, 0)) -> Patch:
        """Map the rings, and fill only the box around them. Unlike with `cut`, some pixels differ from pycocotools'."""
        from hfvision.codecs.polygon_kernels import fill_rings

        if not self.rings:
            return Patch.empty()
        ends = np.array(list(accumulate(map(len, self.rings))))
        points = np.concatenate(self.rings, dtype=np.float64)
        top, left, mask = fill_rings(np.ascontiguousarray(points), ends, tuple(map(float, matrix)), *canvas)
        return Patch(Window(top, left, *mask.shape), mask) if mask.size else Patch.empty()

    def drawn_in(self, window: Window, matrix: Sequence[float] = (1, 0, 0, 0, 1, 0)) -> Patch:
        """Map the rings, and fill only the part of them that then lies in `window`."""
        xx, xy, x0, yx, yy, y0 = matrix
        patch = self.drawn(window.size, (xx, xy, x0 - window.left, yx, yy, y0 - window.top)).trimmed()
        return Patch(patch.window.relative_to(Window(-window.top, -window.left, 0, 0)), patch.pixels)


CompactMask = Patch | RunLengths | Polygons


class StoredShapes(Sequence[CompactMask]):
    """The masks of a row that has very many. Each is made when it is asked for. `rows` chooses (N,) of them."""

    def __init__(self, polygons: Sequence[Any], counts: Sequence[str], rows: np.ndarray | None = None) -> None:
        self._polygons = polygons
        self._counts = counts
        self._rows = range(len(counts)) if rows is None else rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> CompactMask:  # type: ignore[override]
        row = int(self._rows[number])
        return stored_shape(self._polygons[row], self._counts[row])

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (list(self),)

    def take(self, numbers: np.ndarray) -> "StoredShapes":
        rows = numbers if isinstance(self._rows, range) else self._rows[numbers]
        return StoredShapes(self._polygons, self._counts, rows)


def join_holes(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Make one (K, 2) ring of a closed outline and its closed holes, since COCO's rings have none.

    It walks from its first point to each hole, around that, and back. Those two ways cancel when it is filled.
    """
    outline, *holes = rings
    return np.vstack([outline, *(part for hole in holes for part in (hole, outline[:1]))])[:-1]


def split_holes(ring: np.ndarray) -> list[np.ndarray]:
    """Undo `join_holes`. Any other ring gives itself, closed."""
    points = np.vstack((ring, ring[:1]))
    parts = []
    start = 0
    while len(ends := np.flatnonzero((points[start + 3 :] == points[start : start + 1]).all(axis=1))):
        stop = start + 4 + ends.item(0)
        parts.append(points[start:stop])
        start = stop + (len(parts) > 1)
    is_joined = len(parts) > 1 and start == len(points) and np.array_equal(join_holes(parts), ring)
    if is_joined:
        return parts
    is_closed = len(ring) > 3 and (ring[0] == ring[-1]).all()
    return [ring if is_closed else points]


def _unite(parts: Sequence[np.ndarray], canvas: Size, window: Window) -> Patch:
    """Return the part inside `window` of the union of masks given as run lengths."""
    height = canvas[0]
    extents = [(runs, rle.extent(runs, height).overlap(window)) for runs in parts]
    return _overlay(
        [Patch(extent, rle.pixels(runs, height, extent)) for runs, extent in extents if not extent.is_empty]
    )


def _overlay(patches: Sequence[Patch]) -> Patch:
    if not patches:
        return Patch.empty()
    lefts, tops, rights, bottoms = zip(*(patch.window.xyxy for patch in patches), strict=True)
    around = Window.between(min(lefts), min(tops), max(rights), max(bottoms))
    pixels = np.zeros(around.size, np.uint8)
    for patch in patches:
        pixels[patch.window.relative_to(around).slices] |= patch.pixels
    return Patch(around, pixels)


def paint(shapes: Sequence[CompactMask], canvas: Size, planes: np.ndarray) -> None:
    """Write N masks into zeroed uint8 `planes` (N, H, W), which may be larger than the canvas."""
    for shape, plane in zip(shapes, planes, strict=True):
        patch = as_patch(shape, canvas)
        plane[patch.window.slices] = patch.pixels


def paint_bits(shapes: Sequence[CompactMask], canvas: Size, planes: np.ndarray) -> None:
    """Write N masks into zeroed `planes` whose rows have eight pixels to a byte."""
    for shape, plane in zip(shapes, planes, strict=True):
        patch = as_patch(shape, canvas)
        first, skipped = divmod(patch.window.left, 8)
        packed = np.packbits(np.pad(patch.pixels, ((0, 0), (skipped, 0))), axis=1)
        plane[patch.window.slices[0], first : first + packed.shape[1]] = packed


def as_patch(shape: CompactMask, canvas: Size) -> Patch:
    return shape.cut(canvas, Window.whole(canvas))


def stored_shape(rings: Iterable[ArrayLike], counts: str) -> Polygons | RunLengths:
    """Return an object's mask from the `polygons` and the `rle` that its row has."""
    return RunLengths(counts) if counts else Polygons.from_coco(rings)


def run_length_string(shape: CompactMask, size: Size) -> str:
    """Encode a mask as COCO's compressed RLE. Only the columns that the object touches are ever dense."""
    if isinstance(shape, RunLengths):
        return shape.counts
    height, width = size
    patch = as_patch(shape, size)
    columns = np.zeros((patch.window.width, height), np.int8)
    columns[:, patch.window.slices[0]] = patch.pixels.T
    edges = np.flatnonzero(np.diff(columns.ravel(), prepend=np.int8(0), append=np.int8(0))) + patch.window.left * height
    runs = np.diff(edges[edges < height * width], prepend=0, append=height * width)
    return rle.compress(runs.tolist(), size)
