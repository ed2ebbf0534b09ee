"""What was applied to an item, and the way back from its canvas to the original picture."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hfvision import ops
from hfvision.data import rotated_boxes
from hfvision.data.item import Item
from hfvision.data.metainfo import IGNORE_INDEX, FlipPairs, Metainfo
from hfvision.data.raster import ArrayRaster
from hfvision.data.targets import clip_boxes, objects_of, with_objects
from hfvision.render.chain import Chain
from hfvision.render.masks import warp_labels
from hfvision.render.objects import move_boxes, move_keypoints, move_rotated, swap_sides, unmove_rotated
from hfvision.render.warps import IDENTITY, Matrix, Warp, determinant, map_bounds, resize
from hfvision.shards.schema import SOURCE_SIZE, Row
from hfvision.targets.registry import geometric_kind, task_kind
from hfvision.utils import like, to_numpy
from hfvision.window import Size

PackedHistory = tuple[Any, ...]


@dataclass(eq=False)
class History:
    """The operations on one item.

    Attributes:
        original_size, size: (height, width) before and after.
        operations: In the order in which they were applied.
        unknown_step: The name of a step that moved pixels in a way that is not known.
        flip_pairs, ignore_index: The values that the item's target had.
        starts_in_shard: Whether the first operation is the one by which `max_size` shrank the stored image.
    """

    original_size: Size
    size: Size
    operations: tuple[Any, ...] = ()
    unknown_step: str = ""
    flip_pairs: FlipPairs = ()
    ignore_index: int = IGNORE_INDEX
    starts_in_shard: bool = False

    @classmethod
    def of(cls, item: Item[Any]) -> "History":
        """Return the item's history, or an empty one."""
        if not isinstance(item.history, History):
            objects = objects_of(item.lazy_target)
            ignore = getattr(item.lazy_target, "ignore_index", IGNORE_INDEX)
            return cls(item.size, item.size, (), "", () if objects is None else objects.flip_pairs, ignore)
        return item.history if item.history.size == item.size else item.history.after_unknown("A function", item.size)

    def then(self, operations: tuple[Any, ...], size: Size) -> "History":
        facts = self.unknown_step, self.flip_pairs, self.ignore_index, self.starts_in_shard
        return History(self.original_size, size, self.operations + operations, *facts)

    def after_unknown(self, step: str, size: Size) -> "History":
        return replace(self, size=size, unknown_step=self.unknown_step or step)

    @property
    def warps(self) -> list[Warp]:
        """The operations that move pixels, as they move targets."""
        return [operation.for_targets for operation in self.operations if isinstance(operation, Warp)]

    def packed(self) -> PackedHistory:
        """Return only what `to_original` needs, as values that are quick to pickle."""
        matrix = IDENTITY
        warps = self.warps
        for warp in warps:
            matrix = warp.matrix @ matrix
        geometry = tuple(matrix) if all(warp.is_affine for warp in warps) else warps
        return self.original_size, self.size, geometry, self.unknown_step, self.flip_pairs, self.ignore_index

    @classmethod
    def unpacked(cls, packed: PackedHistory) -> "History":
        original_size, size, geometry, *rest = packed
        warps = tuple(geometry) if isinstance(geometry, list) else (Warp(Matrix(*geometry), size),)
        return cls(original_size, size, warps, *rest)

    @property
    def matrix(self) -> Matrix:
        """The map from the original picture to the canvas. Raises ValueError if the operations are not affine."""
        self._require_known()
        chain = Chain(self.original_size, tuple(self.warps))
        if not chain.is_affine:
            raise ValueError(
                "A perspective or elastic step has moved its pixels, so it cannot be scored. Leave it out."
            )
        return chain.matrix

    @property
    def shows_whole_image(self) -> bool:
        """Whether the canvas shows all of the original picture and nothing else."""
        if self.unknown_step or not all(warp.is_affine for warp in self.warps):
            return False
        bounds = map_bounds(self.matrix, (0, 0, *self.original_size[::-1]))
        return np.allclose(bounds, (0, 0, *self.size[::-1]), rtol=0, atol=0.01)

    def to_original(self, predictions: Any) -> Any:
        self._require_known()
        warps = History.unpacked(self.packed()).operations
        old_sizes = (self.original_size, *(warp.size for warp in warps))
        back = Chain(self.size, tuple(warp.inverted(size) for warp, size in zip(warps, old_sizes, strict=False))[::-1])
        return self._map(predictions, back, is_back=True)

    def from_original(self, predictions: Any) -> Any:
        self._require_known()
        warps = self.warps or [Warp(IDENTITY, self.size)]
        return self._map(predictions, Chain(self.original_size, tuple(warps)), is_back=False)

    def _require_known(self) -> None:
        if self.unknown_step:
            raise ValueError(f"{self.unknown_step} moved pixels in a way that is not known, so there is no way back.")

    def _map(self, predictions: Any, chain: Chain, is_back: bool) -> Any:
        size = chain.source_size
        if kind := geometric_kind(predictions):
            if predictions.canvas_size != size:
                raise ValueError(f"The predictions are on a canvas of {predictions.canvas_size}, not {size}.")
            if (objects := objects_of(predictions)) is not None:
                check_boxes(objects.boxes)
                objects = objects.replace(flip_pairs=objects.flip_pairs or self.flip_pairs)
                predictions = with_objects(predictions, objects)
            return kind.unwarp(predictions, chain, self.flip_pairs) if is_back else kind.warp(predictions, chain)
        if isinstance(predictions, Mapping):
            return {name: self._map_field(name, value, chain, is_back) for name, value in predictions.items()}
        if np.shape(predictions)[-2:] == size and size[1] > 5:
            raise ValueError('A bare array counts as boxes. Name a mask or logits: {"semantic": values}.')
        return self._map_field("boxes", predictions, chain, is_back)

    def _map_field(self, name: str, given: Any, chain: Chain, is_back: bool) -> Any:
        if name == "boxes":
            boxes = to_numpy(ops.as_boxes(given))
            check_boxes(boxes)
            moved = _move_rotated(boxes, chain, is_back) if boxes.shape[1] == 5 else move_boxes(boxes, chain).boxes
            return like(given, moved.astype(np.float32))
        if name not in ("keypoints", "keypoints_scores", "visibility", "masks", "semantic") or np.ndim(given) < 2:
            return given
        values = to_numpy(given)
        if name in ("masks", "semantic"):
            fill = self.ignore_index if name == "semantic" and values.dtype.kind in "iu" else 0
            return like(given, _move_planes(name, values, chain, fill).astype(values.dtype, copy=False))
        if name != "keypoints":
            return like(given, swap_sides(values, self.flip_pairs if determinant(chain.matrix) < 0 else ()))
        with_visibility = np.pad(values, ((0, 0), (0, 0), (0, 3 - values.shape[2])), constant_values=1)
        keypoints = move_keypoints(with_visibility, self.flip_pairs, chain)
        return like(given, keypoints[..., : values.shape[2]].astype(np.float32))


def check_boxes(boxes: np.ndarray) -> None:
    """Refuse predicted (N, 4) or (N, 5) boxes that are inverted or not finite."""
    if not np.isfinite(boxes).all():
        raise ValueError("The boxes hold NaN or infinity. Check the model, or take those objects out.")
    if len(inverted := boxes[(boxes[:, 2:4] < boxes[:, :2]).any(axis=1)]):
        raise ValueError(
            f"The box {inverted[0].tolist()} is inverted. Boxes are two corners, x1, y1, x2, y2: convert them."
        )


def shrink_warp(old: Size, new: Size) -> Warp:
    return resize(old, new, "bilinear", antialias=True)


def with_source_size(sample: Any, row: Row) -> Any:
    """Give a sample that was just read from a shrunk `row` the way back to the pixels of its source."""
    if (stored := row.get(SOURCE_SIZE)) is None:
        return sample
    size = int(stored[0]), int(stored[1])
    if size != sample.size:
        shrunk = shrink_warp(size, sample.size)
        sample.history = replace(History.of(sample), original_size=size, operations=(shrunk,), starts_in_shard=True)
    return sample


def stored_item(row: Row, metainfo: Metainfo) -> Any:
    """Make the sample that a stored row holds."""
    return with_source_size(task_kind(metainfo).read_sample(row, metainfo), row)


def source_size(item: Item[Any]) -> Size | None:
    """Return the image's size from before `max_size`, or None if anything else has moved its pixels."""
    history = History.of(item)
    is_only_shrunk = history.starts_in_shard and len(history.warps) == 1
    return history.original_size if is_only_shrunk and not history.unknown_step else None


def _move_rotated(boxes: np.ndarray, chain: Chain, is_back: bool) -> np.ndarray:
    """Map (N, 5) boxes. One that lies outside the new canvas becomes empty on its edge, as upright ones do."""
    moved = unmove_rotated(boxes, chain) if is_back else move_rotated(boxes, chain).boxes
    is_beside = rotated_boxes.clip_rotated(moved, chain.size)[1] == 0
    centres = (moved[is_beside, :2] + moved[is_beside, 2:4]) / 2
    moved[is_beside, :4] = clip_boxes(np.tile(centres, 2), chain.size)
    return moved


def _move_planes(name: str, planes: np.ndarray, chain: Chain, fill: int) -> np.ndarray:
    """Warp (..., H, W) planes, which may have a batch's padding. What was cropped away gets `fill`."""
    if planes.ndim < 2 or planes.shape[-2] < chain.source_size[0] or planes.shape[-1] < chain.source_size[1]:
        raise ValueError(f"{name} has shape {planes.shape}, but the image has {chain.source_size}. Enlarge it to that.")
    planes = planes if planes.dtype == np.uint8 else planes.astype(np.float32)
    moved = np.empty((*planes.shape[:-2], *chain.size), planes.dtype)
    for index in np.ndindex(planes.shape[:-2]):
        moved[index] = warp_labels(ArrayRaster(planes[index], "labels", fill), chain)[..., 0]
    return moved
