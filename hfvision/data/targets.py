"""The targets of detection and segmentation: `BoxTarget`, `RotatedBoxTarget` and `MaskTarget`."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from hfvision.data import rotated_boxes
from hfvision.data.box_grid import BoxGrid
from hfvision.data.extras import Extras
from hfvision.data.masks import CompactMask, Patch, StoredShapes, paint
from hfvision.data.metainfo import IGNORE_INDEX
from hfvision.data.raster import Raster, label_raster
from hfvision.errors import DataError
from hfvision.utils import is_tensor, to_numpy
from hfvision.window import Size, Window

AnyClass = TypeVar("AnyClass", bound=type)

MANY_OBJECTS = 5000
"""With more objects on an image, as on a slide, a tile or a crop looks only at those near it."""


def shares_arguments(source: type, name: str) -> Callable[[AnyClass], AnyClass]:
    """Complete a class's docstring, which describes only the argument `name`, with the other arguments of `source`."""
    entry = re.compile(rf"( +){name}: .*\n(?:\1 +\S.*\n)*")

    def complete(cls: AnyClass) -> AnyClass:
        if source.__doc__ and cls.__doc__:  # python -OO strips them
            arguments = source.__doc__.partition("Args:\n")[2].partition("\n\n")[0].rstrip() + "\n"
            cls.__doc__ = entry.sub(lambda described: entry.sub(described[0], arguments), cls.__doc__)
        return cls

    return complete


class Objects:
    """The base of `BoxTarget` and `RotatedBoxTarget`, which describe the fields."""

    box_columns: ClassVar[tuple[str, ...]]
    # (N,): the share of each box that crops and other images have left. It is 1 until one has.
    _shown: Any = 1.0
    # Whether the boxes and keypoints come from a stored row, so that an item need not check them.
    _is_stored = False
    # The extras that have an entry for each object, but may as well belong to the image.
    _in_doubt: frozenset[str] = frozenset()

    def __init__(
        self,
        boxes: ArrayLike,
        labels: ArrayLike,
        canvas_size: Size,
        *,
        area: ArrayLike | None = None,
        iscrowd: ArrayLike | None = None,
        masks: ArrayLike | Sequence[CompactMask] | None = None,
        keypoints: ArrayLike | None = None,
        flip_pairs: Iterable[Sequence[int]] = (),
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        self.boxes = _copy_array(boxes, np.float32)
        columns = len(self.box_columns)
        if not self.boxes.size:
            self.boxes = self.boxes.reshape(0, columns)
        if self.boxes.shape[1:] != (columns,):
            raise ValueError(
                f"boxes must have shape (N, {columns}), as {', '.join(self.box_columns)}, not {self.boxes.shape}."
            )
        height, width = canvas_size
        self.canvas_size = int(height), int(width)
        self.labels = _as_labels(labels)
        self.area = box_areas(self.boxes) if area is None else _copy_array(area, np.float32)
        self.iscrowd = np.zeros(len(self), np.int64) if iscrowd is None else _copy_array(iscrowd, np.int64)
        self.shapes = None if masks is None else _as_shapes(masks, self.canvas_size)
        self.keypoints = None if keypoints is None else _as_keypoints(keypoints)
        self.flip_pairs = tuple((int(left), int(right)) for left, right in flip_pairs)
        self.extras = Extras(extras)
        if extras and not self._is_stored:
            self.extras, self._in_doubt = self.extras.sort_lists(len(self))
        self.extras = self.extras.wrap_rasters(self.canvas_size, len(self))
        if self.shapes is not None and len(self.shapes) != len(self):
            raise ValueError(f"There are {len(self)} boxes, but {len(self.shapes)} masks.")
        for name, values in self.object_fields().items():
            if values.shape[:1] != (len(self),):
                advice = " Give an extra that belongs to the image to the item." if name in self.extras else ""
                raise ValueError(f"There are {len(self)} boxes, but {name} has shape {values.shape}.{advice}")

    @classmethod
    def _of_row(cls, boxes: ArrayLike, **arguments: Any) -> Self:
        """Construct the target of a stored row, whose boxes are sound and whose lists belong to the image."""
        target = object.__new__(cls)
        target._is_stored = True
        Objects.__init__(target, boxes, **arguments)
        return target

    def __len__(self) -> int:
        return len(self.boxes)

    @property
    def scores(self) -> np.ndarray | None:
        """The (N,) confidence of predictions, taken from `extras["scores"]`, or None for annotations."""
        return self.extras.get("scores")

    def __getitem__(self, index: int | slice | ArrayLike) -> Self:
        if isinstance(index, str):
            raise TypeError(f"An item's target is no dict, and an index selects objects. Write target.{index}.")
        selection: Any = to_numpy(index) if is_tensor(index) else index
        return self._take(np.atleast_1d(np.arange(len(self))[selection]))

    def _near(self, window: Window) -> Self:
        """Leave out most objects that do not touch the window, if there are many."""
        if len(self) <= MANY_OBJECTS or self.keypoints is not None:
            return self
        return self._take(self._grid.near(window.xyxy))

    @cached_property
    def _grid(self) -> BoxGrid:
        return BoxGrid(rotated_boxes.upright_bounds(self.boxes))

    def _take(self, kept: np.ndarray) -> Self:
        shapes = self.shapes
        if isinstance(shapes, StoredShapes) and len(kept) > MANY_OBJECTS:
            shapes = shapes.take(kept)
        elif shapes is not None:
            shapes = tuple(shapes[i] for i in kept.tolist())
        if self._in_doubt and not np.array_equal(kept, np.arange(len(self))):
            self._refuse_doubt()
        extras = {name: v[kept] if isinstance(v, np.ndarray) else v for name, v in self.extras.stored.items()}
        return self._fitted(
            boxes=self.boxes.take(kept, 0),
            labels=self.labels[kept],
            area=self.area[kept],
            iscrowd=self.iscrowd[kept],
            _shown=self._shown[kept] if isinstance(self._shown, np.ndarray) else 1.0,
            shapes=shapes,
            keypoints=None if self.keypoints is None else self.keypoints[kept],
            extras=Extras(extras, self.extras.plain),
        )

    def _fitted(self, **attributes: Any) -> Self:
        """Return a copy with attributes that are known to fit, and so are neither checked nor copied."""
        target = object.__new__(type(self))
        target.__dict__ = self.__dict__ | attributes
        target.__dict__.pop("masks", None)
        target.__dict__.pop("_grid", None)
        if self._in_doubt and len(target) != len(self):
            self._refuse_doubt()
        return target

    def _refuse_doubt(self) -> None:
        """Raise if an extra may belong to the objects or to the image. Call it where that makes a difference."""
        if self._in_doubt:
            name = min(self._in_doubt)
            raise ValueError(
                f"The extra {name!r} has as many entries as there are objects, so it may belong to them or to the "
                "image. If it has an entry for each object, give it as a NumPy array. If it describes the whole "
                f"image, give it to the item, as extras={{{name!r}: values}}."
            )

    def __repr__(self) -> str:
        masks = "" if self.shapes is None else " with masks"
        return f"<{type(self).__name__}: {len(self)} objects{masks}, canvas_size={self.canvas_size}>"

    @cached_property
    def masks(self) -> np.ndarray | None:
        """The (N, H, W) uint8 instance masks of 0 and 1, or None.

        They stay compressed until first use. The array is read-only: change it with `target.replace(masks=...)`.
        """
        if self.shapes is None:
            return None
        planes = np.zeros((len(self), *self.canvas_size), np.uint8)
        paint(self.shapes, self.canvas_size, planes)
        planes.flags.writeable = False  # an edit would not reach the compact form that transforms read
        return planes

    def object_fields(self) -> dict[str, np.ndarray]:
        """Return every array that has one entry per object, except the masks."""
        fields = {name: value for name, value in self.extras.stored.items() if isinstance(value, np.ndarray)}
        if self.keypoints is not None:
            fields["keypoints"] = self.keypoints
        return {**fields, "boxes": self.boxes, "labels": self.labels, "area": self.area, "iscrowd": self.iscrowd}

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed.

        Args:
            **changes: New values for any of the constructor's arguments, such as `boxes` or `masks`.
        """
        return self._rebuild_as(type(self), **changes)

    def _rebuild_as(self, kind: type["AnyObjects"], **changes: Any) -> "AnyObjects":
        """Construct a target of that class from this one's fields, with some changes."""
        names = ("boxes", "labels", "canvas_size", "area", "iscrowd", "keypoints", "flip_pairs", "extras")
        arguments: dict[str, Any] = {name: getattr(self, name) for name in names} | {"masks": self.shapes} | changes
        # A field of the objects stays one, even if its new values happen to have the image's size.
        given = Extras(arguments.pop("extras"))
        fields = self.object_fields()
        plain = [
            name
            for name, value in given.stored.items()
            if name in fields and isinstance(value, np.ndarray) and value.shape[1:] == fields[name].shape[1:]
        ]
        # What has been decided about a list holds, whatever number of objects it meets.
        lists = {name for name in given if name not in fields and given.stored[name] is self.extras.stored.get(name)}
        given = Extras(given, frozenset({*plain, *lists}))
        if "extras" in changes:
            given, _ = given.sort_lists(len(arguments["boxes"]), fields)
        target = kind(**arguments, extras=given)
        target._is_stored = self._is_stored and "boxes" not in changes and "keypoints" not in changes
        target._in_doubt |= self._in_doubt & lists
        target._shown = self._shown if len(target) == len(self) else 1.0
        return target


AnyObjects = TypeVar("AnyObjects", bound=Objects)


class BoxTarget(Objects):
    """The objects of one image, with upright boxes and optional masks and keypoints.

    `len(target)` is the number of objects, N. `target[index]` selects objects with all their fields, by a number, a
    slice, positions or a boolean mask. Each argument is kept as an attribute of the same name.

    Args:
        boxes: (N, 4) float32 x1, y1, x2, y2 in pixels. Pixel i spans the coordinates i to i + 1. An item refuses boxes
            that are inverted or not finite. A batch has them clipped to the image, without those that lie outside it.
        labels: (N,) int64 classes, from 0.
        canvas_size: The image's (height, width).
        area: (N,) float32 areas in square pixels. The default is the area of each box.
        iscrowd: (N,) int64, with 1 for a region that holds a crowd of objects. The default is 0.
        masks: (N, H, W) instance masks of 0 and 1.
        keypoints: (N, K, 3) float32 x, y and visibility, or (N, K, 2) if all are visible. (x, y) is the centre of pixel
            (x, y). Visibility is 0 for a point that is unlabelled or outside the image, 1 for a hidden point and 2 for
            a visible one. In an item, a point of NaN is unlabelled.
        flip_pairs: The pairs of keypoints that a flip swaps, such as the left and right eye. Without any, several
            keypoints cannot be mirrored. `[(0, 0)]` says that they have no sides.
        extras: Further fields by name. A NumPy array has one entry per object, unless it has the image's height and
            width, which makes it a raster. If it fits both, only depth is accepted. A list of N texts becomes such an
            array. Any other list or tensor of N entries is in doubt, so it is an error to drop, join or store objects
            beside it. Other values belong to the image.

    Example:
        ```python
        target = hfvision.BoxTarget([[10, 5, 40, 25], [0, 0, 4, 4]], labels=[0, 1], canvas_size=(40, 100))
        large = target[target.area > 100]
        ```
    """

    box_columns = ("x1", "y1", "x2", "y2")

    def to_rotated(self) -> "RotatedBoxTarget":
        """Return the same objects as a `RotatedBoxTarget`, each with an angle of 0."""
        return self._rebuild_as(RotatedBoxTarget, boxes=rotated_boxes.as_rotated(self.boxes))


@shares_arguments(BoxTarget, "boxes")
class RotatedBoxTarget(Objects):
    """The objects of one image, with rotated boxes. It has the arguments, length and indexing of `BoxTarget`.

    Args:
        boxes: (N, 5) float32 xyxyr: x1, y1, x2, y2 of the box before it is turned, in pixels, and then its angle in
            degrees counter-clockwise about its centre. Pixel i spans the coordinates i to i + 1.
    """

    box_columns = ("x1", "y1", "x2", "y2", "degrees")

    @property
    def corners(self) -> np.ndarray:
        """The (N, 4, 2) float32 x and y of the corners, clockwise from the one that was top left before turning."""
        return rotated_boxes.to_corners(self.boxes).astype(np.float32)

    def to_upright(self) -> BoxTarget:
        """Return the same objects as a `BoxTarget`, with the enclosing upright boxes clipped to the image."""
        return self._rebuild_as(BoxTarget, boxes=clip_boxes(rotated_boxes.upright_bounds(self.boxes), self.canvas_size))


def objects_of(target: Any) -> Objects | None:
    """Return the target if it is a list of objects, or its instances if it has any."""
    objects = getattr(target, "instances", target)
    return objects if isinstance(objects, Objects) else None


def all_objects(target: Any) -> list[Objects]:
    """List the objects of a target, or those of each of a clip's frames."""
    found = map(objects_of, target if isinstance(target, list) else [target])
    return [objects for objects in found if objects is not None]


def with_all_objects(target: Any, objects: Sequence[Objects]) -> Any:
    """Return the target with `objects` in the place of those that `all_objects` gives."""
    return list(map(with_objects, target, objects)) if isinstance(target, list) else with_objects(target, objects[0])


def with_objects(target: Any, objects: Objects) -> Any:
    """Return the target with `objects` in the place of those that `objects_of` gives."""
    return objects if isinstance(target, Objects) else target.replace(instances=objects)


def check_objects(targets: Sequence[Objects], keys: Sequence[str]) -> None:
    """Raise for a box that is inverted or not finite. Keypoints of NaN become unlabelled ones, in place."""
    boxes = np.concatenate([target.boxes for target in targets])
    points = [target.keypoints.ravel() for target in targets if target.keypoints is not None]
    is_finite = np.isfinite(boxes).all() and (not points or np.isfinite(np.concatenate(points)).all())
    if is_finite and (boxes[:, 2:4] >= boxes[:, :2]).all():
        return
    for target, key in zip(targets, keys, strict=True):
        for box in target.boxes[~np.isfinite(target.boxes).all(axis=1)]:
            raise DataError(f"Item {key!r} has the box {box.tolist()}, which is not finite. Correct it, or drop it.")
        for box in target.boxes[(target.boxes[:, 2:4] < target.boxes[:, :2]).any(axis=1)]:
            raise DataError(
                f"Item {key!r} has the box {box.tolist()}, which is inverted: x2 and y2 may not be less than x1 and "
                "y1. Swap them, or convert another format with ops.box_convert."
            )
        if target.keypoints is not None:
            target.keypoints[np.isnan(target.keypoints).any(axis=2)] = 0
            if np.isinf(target.keypoints).any():
                raise DataError(f"Item {key!r} has an infinite keypoint. Give one that is unlabelled as 0, 0, 0.")


def box_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the (N,) areas of xyxy or xyxyr boxes, with 0 for inverted ones."""
    return np.maximum(boxes[:, 2] - boxes[:, 0], 0) * np.maximum(boxes[:, 3] - boxes[:, 1], 0)


def xywh_to_xyxy(boxes: ArrayLike) -> np.ndarray:
    """Convert N boxes from corner and size to two corners, as a new (N, 4) float64 array."""
    corners = np.array(boxes, np.float64).reshape(-1, 4)
    corners[:, 2:] += corners[:, :2]
    return corners


def xyxy_to_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.hstack((boxes[:, :2], boxes[:, 2:] - boxes[:, :2]))


def widen_flat_boxes(boxes: np.ndarray, keypoints: np.ndarray | None) -> np.ndarray:
    """Give each box of no area, as of one keypoint or some in a line, the box around its keypoints' pixels.

    `boxes` are (N, 4) or (N, 5), and `keypoints` (N, K, 3).
    """
    if keypoints is None or boxes.shape[1] != 4:
        return boxes
    is_flat = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) == 0
    if not is_flat.any():
        return boxes
    boxes = boxes.copy()
    for number in np.flatnonzero(is_flat & keypoints[..., 2].any(axis=1)):
        points = keypoints[number, keypoints[number, :, 2] > 0, :2]
        boxes[number] = *points.min(axis=0), *(points.max(axis=0) + 1)
    return boxes


def clip_boxes(boxes: np.ndarray, canvas: Size) -> np.ndarray:
    height, width = canvas
    return np.minimum(np.maximum(boxes, 0), np.array((width, height, width, height), boxes.dtype))


def _copy_array(values: ArrayLike, dtype: type) -> np.ndarray:
    """Convert values to a new array, so that an edit to one target never shows in another."""
    return to_numpy(values).astype(dtype)


def _as_labels(labels: ArrayLike) -> np.ndarray:
    """Copy labels as int64. A cast would make class 0 of a score that was given in their place."""
    values = to_numpy(labels)
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == values.round())).all():
        raise ValueError(f"labels are whole numbers, from 0, not {values.tolist()!r:.60}.")
    return values.astype(np.int64)


def _as_shapes(masks: Any, canvas: Size) -> Sequence[CompactMask]:
    if isinstance(masks, StoredShapes):
        return masks
    if isinstance(masks, list | tuple) and all(isinstance(mask, CompactMask) for mask in masks):
        return tuple(masks)
    planes = to_numpy(masks)
    if planes.shape[1:] != canvas:
        raise ValueError(f"masks must have shape (N, {canvas[0]}, {canvas[1]}), as the canvas, not {planes.shape}.")
    return tuple(Patch.from_dense(plane) for plane in planes)


def _as_keypoints(keypoints: ArrayLike) -> np.ndarray:
    """Convert keypoints to (N, K, 3) float32. Points given as x, y alone are visible."""
    points = _copy_array(keypoints, np.float32)
    if points.ndim != 3 or points.shape[2] not in (2, 3):
        raise ValueError(f"keypoints must have shape (N, K, 3), as x, y, visibility, not {points.shape}.")
    return points if points.shape[2] == 3 else np.pad(points, ((0, 0), (0, 0), (0, 1)), constant_values=2)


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
        self.polygons = None
        if polygons is not None:
            self.polygons = [Outline(name, np.asarray(points, np.float64).reshape(-1, 2)) for name, points in polygons]
        self.extras = Extras(extras).wrap_rasters(self.canvas_size)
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
        keeps_fill = "semantic" in changes or changes.get("ignore_index", self.ignore_index) == self.ignore_index
        fields["semantic"] = self.lazy_semantic if keeps_fill else self.semantic  # the raster pads with the old index
        return type(self)(**(fields | changes))

    def __repr__(self) -> str:
        instances = "" if self.instances is None else f"{len(self.instances)} instances, "
        return f"<{type(self).__name__}: {instances}canvas_size={self.canvas_size}>"
