"""The target of semantic segmentation."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from hfvision.items.extras import Extras
from hfvision.items.metainfo import IGNORE_INDEX
from hfvision.items.objects import Objects
from hfvision.items.rasters import Raster, label_raster


class Outline(NamedTuple):
    """A polygon under the source's name for it. `points` is (K, 2) float64 x, y, naming pixel centres."""

    label: str
    points: np.ndarray


def _of_instances(name: str) -> property:
    return property(lambda target: getattr(target.instances, name, None), doc=f"The `{name}` of `instances`, or None.")


class MaskTarget:
    """The target of semantic segmentation: a class for each pixel, and optionally the instances.

    Each argument is kept as an attribute of the same name.

    Args:
        semantic: (H, W) integer classes, from 0.
        ignore_index: The value of pixels that have no class. Pixels that a transform adds get it too.
        instances: A `BoxTarget` with the objects, or None. `boxes`, `labels`, `iscrowd` and `masks` are read from it.
        polygons: Pairs of a label's name and (K, 2) x and y, in painting order. They move with the image and are not
            clipped at its edges.
        extras: Further fields by name. An array of the image's height and width moves with the image.

    Example:
        ```python
        target = hfvision.MaskTarget(np.array([[0, 0, 2], [0, 255, 2]]))
        planes, classes = target.class_masks()  # shape (2, 2, 3), and [0, 2]
        ```
    """

    def __init__(
        self,
        semantic: ArrayLike | Raster,
        *,
        ignore_index: int = IGNORE_INDEX,
        instances: Objects | None = None,
        polygons: Iterable[tuple[str, ArrayLike]] | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(semantic, Raster):
            if np.ndim(semantic) != 2:
                raise ValueError(f"semantic must have shape (H, W), not {np.shape(semantic)}.")
            semantic = label_raster(semantic, ignore_index)
        self.lazy_semantic = semantic
        self.canvas_size = semantic.size
        self.ignore_index = ignore_index
        self.instances = instances
        self.polygons = None if polygons is None else [_outline(*polygon) for polygon in polygons]
        self.extras = Extras(extras).on_canvas(self.canvas_size)
        if instances is not None and instances.canvas_size != self.canvas_size:
            raise ValueError(f"semantic has shape {self.canvas_size}, but the instances {instances.canvas_size}.")

    boxes = _of_instances("boxes")
    labels = _of_instances("labels")
    iscrowd = _of_instances("iscrowd")
    masks = _of_instances("masks")

    @cached_property
    def semantic(self) -> np.ndarray:
        """The read-only (H, W) classes, decoded on first use: uint8, or uint16 if labels exceed 255."""
        values = self.lazy_semantic.to_plane().view()
        values.flags.writeable = False  # an edit would not reach the form that transforms read
        return values

    def class_masks(self, classes: Iterable[int] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Split the mask into one binary mask for each class.

        Args:
            classes: The classes to return. The default is every class that is present.

        Returns:
            (K, H, W) uint8 masks of 0 and 1, and their (K,) int64 classes.
        """
        if classes is None:
            classes = (label for label in np.unique(self.semantic) if label != self.ignore_index)
        labels = np.fromiter(classes, np.int64)
        return (self.semantic == labels[:, None, None]).view(np.uint8), labels

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed.

        Args:
            **changes: New values for any of the constructor's arguments, such as `semantic`.
        """
        fields = {name: getattr(self, name) for name in ("ignore_index", "instances", "polygons", "extras")}
        return type(self)(**{**fields, "semantic": self.lazy_semantic, **changes})

    def __repr__(self) -> str:
        instances = "" if self.instances is None else f"{len(self.instances)} instances, "
        return f"<{type(self).__name__}: {instances}canvas_size={self.canvas_size}>"


def _outline(label: str, points: ArrayLike) -> Outline:
    return Outline(label, np.asarray(points, np.float64).reshape(-1, 2))
