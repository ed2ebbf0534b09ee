"""Targets: what is known about an image."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from hfvision.items.masks import Patch, Shape, paint
from hfvision.items.window import Size


class BoxTarget:
    """The N objects of one image. `target[index]` selects objects, with all their fields together.

    Attributes:
        boxes: (N, 4) float32 xyxy in pixels; pixel i spans i to i + 1.
        labels: (N,) int64, from 0.
        canvas_size: (height, width) of the image.
        area: (N,) float32 in pixels; that of the box unless given.
        iscrowd: (N,) int64, 0 or 1.
        masks: (N, H, W) uint8, 0 or 1, or None. Made dense on first use, and read-only.
        extras: Further fields. A NumPy array has one entry per object; any other value belongs to the image.
    """

    def __init__(
        self,
        boxes: ArrayLike,
        labels: ArrayLike,
        canvas_size: Size,
        *,
        area: ArrayLike | None = None,
        iscrowd: ArrayLike | None = None,
        masks: ArrayLike | Sequence[Shape] | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        self.boxes = np.asarray(boxes, np.float32)
        if not self.boxes.size:
            self.boxes = self.boxes.reshape(0, 4)
        if self.boxes.shape[1:] != (4,):
            raise ValueError(f"boxes must have shape (N, 4), as x1, y1, x2, y2, not {self.boxes.shape}.")
        height, width = canvas_size
        self.canvas_size = int(height), int(width)
        self.labels = np.asarray(labels, np.int64)
        self.area = box_areas(self.boxes) if area is None else np.asarray(area, np.float32)
        self.iscrowd = np.zeros(len(self), np.int64) if iscrowd is None else np.asarray(iscrowd, np.int64)
        self.shapes = None if masks is None else _as_shapes(masks, self.canvas_size)
        self.extras = dict(extras or {})
        if self.shapes is not None and len(self.shapes) != len(self):
            raise ValueError(f"There are {len(self)} boxes, but {len(self.shapes)} masks.")
        for name, values in self.object_fields().items():
            if values.shape[:1] != (len(self),):
                raise ValueError(f"There are {len(self)} boxes, but {name} has shape {values.shape}.")

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: int | slice | ArrayLike) -> Self:
        kept = np.atleast_1d(np.arange(len(self))[index])  # type: ignore[index]
        return type(self)(
            self.boxes[kept],
            self.labels[kept],
            self.canvas_size,
            area=self.area[kept],
            iscrowd=self.iscrowd[kept],
            masks=None if self.shapes is None else [self.shapes[i] for i in kept],
            extras={k: v[kept] if isinstance(v, np.ndarray) else v for k, v in self.extras.items()},
        )

    def __repr__(self) -> str:
        masks = "" if self.shapes is None else " with masks"
        return f"<{type(self).__name__}: {len(self)} objects{masks}, canvas_size={self.canvas_size}>"

    @cached_property
    def masks(self) -> np.ndarray | None:
        if self.shapes is None:
            return None
        planes = np.zeros((len(self), *self.canvas_size), np.uint8)
        paint(self.shapes, self.canvas_size, planes)
        planes.flags.writeable = False  # an edit would not reach the compact form that transforms read
        return planes

    def object_fields(self) -> dict[str, np.ndarray]:
        """Every array with one entry per object, but for the masks."""
        extras = {name: value for name, value in self.extras.items() if isinstance(value, np.ndarray)}
        return {**extras, "boxes": self.boxes, "labels": self.labels, "area": self.area, "iscrowd": self.iscrowd}

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for some of the constructor's arguments."""
        fields = {name: getattr(self, name) for name in ("boxes", "labels", "canvas_size", "area", "iscrowd", "extras")}
        return type(self)(**{**fields, "masks": self.shapes, **changes})


def box_areas(boxes: np.ndarray) -> np.ndarray:
    """(N,) areas of (N, 4) xyxy boxes; 0 for inverted ones."""
    sides = np.maximum(boxes[:, 2:] - boxes[:, :2], 0)
    return sides[:, 0] * sides[:, 1]


def clip_boxes(boxes: np.ndarray, canvas: Size) -> np.ndarray:
    height, width = canvas
    return np.minimum(np.maximum(boxes, 0), np.array((width, height, width, height), boxes.dtype))


def _as_shapes(masks: Any, canvas: Size) -> tuple[Shape, ...]:
    if isinstance(masks, list | tuple) and all(isinstance(mask, Shape) for mask in masks):
        return tuple(masks)
    planes = np.asarray(masks)
    if planes.shape[1:] != canvas:
        raise ValueError(f"masks must have shape (N, {canvas[0]}, {canvas[1]}), as the canvas, not {planes.shape}.")
    return tuple(Patch.from_dense(plane) for plane in planes)
