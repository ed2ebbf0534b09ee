"""Merges the objects that overlapping tiles predict, by SAHI's rules or by joining the parts of each."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from hfvision import ops
from hfvision.data import rotated_boxes
from hfvision.data.box_grid import BoxGrid
from hfvision.data.masks import Patch
from hfvision.data.targets import BoxTarget, Objects, RotatedBoxTarget, box_areas
from hfvision.errors import one_of
from hfvision.transforms.history import check_boxes
from hfvision.utils import to_numpy
from hfvision.window import Size, Window

Method = Literal["nms", "nmm", "greedy_nmm"]
Metric = Literal["iou", "ios"]
Prediction = Objects | Mapping[str, Any]
"""What a detector finds in one image: a target with scores, or a dict of arrays or tensors."""

_NEAR_THE_EDGE = 0.01  # of a tile's side


def as_objects(predictions: Any, canvas: Size) -> Objects:
    """Convert a model's dict of `boxes`, `scores`, and maybe `labels`, `masks` and `keypoints`, to a target.

    Masks are (N, H, W) or (N, 1, H, W), may have padding, and count from 0.5. A target with scores is returned as it
    is.
    """
    if isinstance(predictions, Objects) and predictions.scores is not None:
        return predictions
    if hasattr(predictions, "orig_shape"):
        predictions = _ultralytics_fields(predictions)
    if not isinstance(predictions, Mapping) or "scores" not in predictions or "boxes" not in predictions:
        raise ValueError(
            f"Predictions are a dict with `boxes` and `scores`, or a target with scores, not {predictions!r:.80}."
        )
    given = {name: value for name, value in predictions.items() if value is not None}
    fields: dict[str, Any] = {name: to_numpy(given[name]) for name in ("masks", "keypoints") if name in given}
    boxes = to_numpy(given["boxes"])
    scores = to_numpy(given["scores"]).astype(np.float32)
    if "masks" in fields:
        planes = fields["masks"][:, 0] if fields["masks"].ndim == 4 else fields["masks"]
        fields["masks"] = planes[:, : canvas[0], : canvas[1]] > 0.5 if len(boxes) else []
    labels = to_numpy(given["labels"]) if "labels" in given else np.zeros(len(boxes))
    kind = RotatedBoxTarget if boxes.shape[1:] == (5,) else BoxTarget
    return kind(boxes, labels, canvas, extras={"scores": scores}, **fields)


def _ultralytics_fields(result: Any) -> dict[str, Any]:
    """Convert a result of Ultralytics, whose angles are clockwise radians."""
    if result.obb is not None:
        x, y, width, height, angle = to_numpy(result.obb.xywhr).T
        boxes = np.column_stack((x - width / 2, y - height / 2, x + width / 2, y + height / 2, -np.degrees(angle)))
        return {"boxes": boxes, "scores": result.obb.conf, "labels": result.obb.cls}
    fields = {"boxes": result.boxes.xyxy, "scores": result.boxes.conf, "labels": result.boxes.cls}
    if result.masks is not None and tuple(result.masks.shape[1:]) != tuple(result.orig_shape):
        raise ValueError("Their masks have another size than the image. Predict with retina_masks=True.")
    parts = {"masks": result.masks, "keypoints": result.keypoints} if len(result.boxes) else {}
    return fields | {name: part.data for name, part in parts.items() if part is not None}


def check_objects(found: Objects) -> None:
    """Refuse numbers that are not finite, and inverted boxes."""
    check_boxes(found.boxes)
    for name, values in (("scores", found.scores), ("keypoints", found.keypoints)):
        if values is not None and not np.isfinite(values).all():
            raise ValueError(f"The {name} hold NaN or infinity. Check the model, or take those objects out.")


def placed_in_image(part: Objects, window: Window, canvas: Size) -> Objects:
    """Move a tile's objects into the whole image, clipped to that. Masks stay as small as their objects."""
    check_objects(part)
    boxes = part.boxes.copy()
    boxes[:, :4] += np.array((window.left, window.top) * 2, np.float32)
    keypoints = part.keypoints
    if keypoints is not None:
        keypoints = keypoints + np.array((window.left, window.top, 0)) * keypoints.any(axis=2, keepdims=True)
    patches = (shape.cut(part.canvas_size, Window.whole(window.size)) for shape in part.shapes or ())
    image_window = Window(-window.top, -window.left, *canvas)  # in the tile's pixels
    masks = [Patch(patch.window.relative_to(image_window), patch.pixels) for patch in patches]
    placed = type(part)(
        to_numpy(ops.clip_boxes_to_image(boxes, canvas)),
        part.labels,
        canvas,
        masks=None if part.shapes is None else masks,
        keypoints=keypoints,
        extras={"scores": part.extras["scores"]},
    )
    return placed[box_areas(placed.boxes) > 0]


def check_threshold(threshold: float) -> None:
    if not 0 < threshold <= 1:
        raise ValueError(f"threshold is a share above 0 and up to 1, not {threshold!r}.")


def merge_predictions(
    predictions: Prediction,
    image_size: Size | None = None,
    method: Method = "greedy_nmm",
    metric: Metric = "ios",
    threshold: float = 0.5,
    class_agnostic: bool = False,
) -> Objects:
    """Merge duplicate predictions in one image, with the same results as SAHI 0.12.

    Predictions are matched by their boxes, even if they have masks. A merged rotated box keeps the angle of its best
    member. Inverted boxes and NaN are refused.

    Args:
        predictions: A target with scores, or a dict with `boxes` ((N, 4) xyxy or (N, 5) xyxyr), `scores` and optionally
            `labels`, `masks` and `keypoints`, all in the whole image's pixels.
        image_size: The image's (height, width). It is not needed for a target or for a dict with masks.
        method: With "nms", the best box deletes its matches. With "greedy_nmm", it grows to enclose them and takes
            their masks. With "nmm", it also takes the matches of its matches.
        metric: "iou" is intersection over union. "ios" is intersection over the smaller area, which also matches a part
            that a tile cut off.
        threshold: Two boxes match if the metric is at least this value.
        class_agnostic: Whether boxes of different classes can match.

    Returns:
        A `BoxTarget` or `RotatedBoxTarget` with `scores`, best first.

    Example:
        ```python
        found = {"boxes": np.array([[0, 0, 50, 40], [30, 0, 60, 40]]), "scores": np.array([0.9, 0.6])}
        hfvision.merge_predictions(found, image_size=(100, 100)).boxes  # [[0, 0, 60, 40]]
        ```
    """
    method = one_of(method.lower(), "method", Method)
    metric = one_of(metric.lower(), "metric", Metric)
    check_threshold(threshold)
    if image_size is None and isinstance(predictions, Mapping) and predictions.get("masks") is not None:
        image_size = predictions["masks"].shape[-2:]
    found = as_objects(predictions, image_size or (0, 0))
    check_objects(found)
    groups = _group_matches(found, method, metric, threshold, class_agnostic)
    merged = found[np.array(list(groups), np.intp)]
    if method == "nms":
        return merged
    boxes = merged.boxes
    shapes = list(merged.shapes or ())
    scores = found.extras["scores"]
    for number, (keeper, members) in enumerate(groups.items()):
        for member in members:
            # As in SAHI, a member that does not match the grown box any more is dropped.
            if _overlaps(boxes[number], found.boxes[[member]], metric)[0] >= threshold:
                boxes[number] = _enclose(np.stack((boxes[number], found.boxes[member])), leader=0)
                if scores[member] == scores[keeper]:
                    merged.labels[number] = found.labels[member]
                if found.shapes is not None:
                    shapes[number] = Patch.union([shapes[number], found.shapes[member]], found.canvas_size)
    return merged.replace(area=None, masks=None if found.shapes is None else shapes)


def _group_matches(
    found: Objects, method: Method, metric: Metric, threshold: float, class_agnostic: bool
) -> dict[int, list[int]]:
    """Map each box that stays, best first, to the boxes that it claims."""
    boxes = found.boxes
    scores = found.extras["scores"]
    order = np.lexsort((*boxes[:, 3::-1].T, -scores))
    keepers = np.full(len(boxes), -1)
    groups = dict[int, list[int]]()
    ranks = order.argsort()
    bounds = rotated_boxes.upright_bounds(boxes)
    grid = BoxGrid(bounds)
    for best in order.tolist():
        if keepers[best] < 0:
            keepers[best] = best
            groups[best] = []
        elif method != "nmm":
            continue
        near = grid.near(bounds[best].tolist())
        free = near[keepers[near] < 0]
        if not class_agnostic:
            free = free[found.labels[free] == found.labels[best]]
        if method == "nmm":  # in SAHI's, a box claims no other of its own score but a copy of itself
            free = free[(scores[free] < scores[best]) | (boxes[free] == boxes[best]).all(axis=1)]
        else:
            free = free[ranks[free].argsort()]
        claimed = free[_overlaps(boxes[best], boxes[free], metric) >= threshold]
        keepers[claimed] = keepers[best]
        groups[keepers.item(best)] += claimed.tolist()
    return groups


def _overlaps(box: np.ndarray, others: np.ndarray, metric: Metric) -> np.ndarray:
    if len(box) == 5:
        return rotated_boxes.overlaps(box[None], others, metric)[0]
    shared = box_areas(np.hstack((np.maximum(box[:2], others[:, :2]), np.minimum(box[2:], others[:, 2:]))))
    area = box_areas(box[None])
    areas = box_areas(others)
    return shared / np.maximum(area + areas - shared if metric == "iou" else np.minimum(area, areas), 1e-12)


def concatenate_objects(parts: Sequence[Objects]) -> Objects:
    """Put predictions on one canvas into one target."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if len({(type(part), part.shapes is None, part.keypoints is None) for part in parts}) > 1:
        raise ValueError("The predictions of all tiles must have the same fields, and one kind of box.")
    keypoints = [part.keypoints for part in parts if part.keypoints is not None]
    return type(parts[0])(
        np.concatenate([part.boxes for part in parts]),
        np.concatenate([part.labels for part in parts]),
        parts[0].canvas_size,
        masks=None if parts[0].shapes is None else [shape for part in parts for shape in part.shapes or ()],
        keypoints=np.concatenate(keypoints) if keypoints else None,
        extras={"scores": np.concatenate([part.extras["scores"] for part in parts])},
    )


def join_across_tiles(
    found: Objects, tiles: np.ndarray, bounds: np.ndarray, threshold: float = 0.5, class_agnostic: bool = False
) -> Objects:
    """Join predictions that agree where their tiles overlap, the best matches first. The result is best first too.

    `tiles` has the (N,) tile of each prediction, and `bounds` the (T, 4) xyxy of the tiles.
    """
    groups = [[number] for number in range(len(found))]
    labels = np.zeros_like(found.labels) if class_agnostic else found.labels
    for _, first, second in sorted(_matches(found.boxes, labels, tiles, bounds, threshold), reverse=True):
        kept = groups[first]
        other = groups[second]
        if set(tiles[kept].tolist()).isdisjoint(tiles[other].tolist()):
            kept += other
            for number in other:
                groups[number] = kept
    scores = found.extras["scores"]
    distinct = [group for number, group in enumerate(groups) if group[0] == number]
    for group in distinct:
        group.sort(key=lambda member: -scores[member])
    distinct.sort(key=lambda group: -scores[group[0]])
    joined = found[np.array([group[0] for group in distinct], np.intp)]
    shapes = list(joined.shapes or ())
    for number, group in enumerate(distinct):
        if len(group) > 1:
            parts = found[_parts_to_join(found.boxes[group], np.array(group), bounds[tiles[group]])]
            joined.boxes[number] = _enclose(parts.boxes)
            if parts.shapes is not None:
                shapes[number] = Patch.union(parts.shapes, found.canvas_size)
            if joined.keypoints is not None and found.keypoints is not None:
                points = found.keypoints[group]
                joined.keypoints[number] = points[points[..., 2].argmax(axis=0), np.arange(points.shape[1])]
    return joined.replace(area=None, masks=None if found.shapes is None else shapes)


def _parts_to_join(boxes: np.ndarray, group: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the best prediction whose tile shows all of the object, or else all predictions."""
    around = rotated_boxes.upright_bounds(_enclose(boxes)[None])
    shows_all = (bounds[:, :2] <= around[:, :2]).all(axis=1) & (around[:, 2:] <= bounds[:, 2:]).all(axis=1)
    # A tile that ends just where a box does may have cut it, and a prediction may hold less than its tile shows.
    is_whole = shows_all & (box_areas(boxes) >= 0.8 * box_areas(boxes).max())
    return group[is_whole][:1] if is_whole.any() else group


def _enclose(boxes: np.ndarray, leader: int | None = None) -> np.ndarray:
    """Return the box around (N, 4) or (N, 5) boxes. A rotated one has the angle of `leader`, or else of the longest."""
    if len(boxes) == 1:
        return boxes[0]
    if boxes.shape[1] == 4:
        return np.concatenate((boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)))
    if leader is None:
        leader = (boxes[:, 2:4] - boxes[:, :2]).max(axis=1).argmax()
    return rotated_boxes.enclosing_at(rotated_boxes.to_corners(boxes).reshape(1, -1, 2), boxes[leader, 4:])[0]


def _matches(
    boxes: np.ndarray, labels: np.ndarray, tiles: np.ndarray, bounds: np.ndarray, threshold: float
) -> Iterator[tuple[float, int, int]]:
    """Yield how well each matching pair of predictions agrees, and their numbers."""
    boxes = boxes.astype(np.float64)
    extents = rotated_boxes.upright_bounds(boxes)
    order = tiles.argsort(kind="stable")
    members = np.split(order, tiles[order].searchsorted(np.arange(1, len(bounds))))
    grid = BoxGrid(bounds)
    for first in np.unique(tiles).tolist():
        for second in grid.near(bounds[first].tolist()).tolist():
            overlap = np.concatenate((bounds[[first, second], :2].max(axis=0), bounds[[first, second], 2:].min(axis=0)))
            if second <= first or (overlap[2:] <= overlap[:2]).any():
                continue
            ours = members[first][_touches(extents[members[first]], overlap)]
            theirs = members[second][_touches(extents[members[second]], overlap)]
            if not len(ours) or not len(theirs):
                continue
            shared, our_areas, their_areas = _areas_in(overlap, boxes[ours], boxes[theirs])
            ious = shared / np.maximum(our_areas[:, None] + their_areas - shared, 1e-12)
            # A model's box for the stump of an object is rough, so it need only lie in the other tile's box.
            our_shares = shared / box_areas(boxes[ours])[:, None] * _is_cut(extents[ours], bounds[first])[:, None]
            their_shares = shared / box_areas(boxes[theirs]) * _is_cut(extents[theirs], bounds[second])
            is_match = (np.maximum(our_shares, their_shares) >= threshold) | (ious >= threshold)
            for row, column in np.argwhere(is_match & (labels[ours][:, None] == labels[theirs])).tolist():
                yield ious.item(row, column), ours.item(row), theirs.item(column)


def _touches(extents: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    along_axes = (extents[:, :2] < bounds[2:]) & (bounds[:2] < extents[:, 2:])
    return along_axes[:, 0] & along_axes[:, 1]


def _is_cut(extents: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Tell which (N, 4) boxes end so near to the edge of their tile that it may have cut them."""
    margin = _NEAR_THE_EDGE * (bounds[2:] - bounds[:2])
    return ((extents[:, :2] <= bounds[:2] + margin) | (extents[:, 2:] >= bounds[2:] - margin)).any(axis=1)


def _areas_in(window: np.ndarray, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (N, M) areas that boxes share inside an xyxy window, and the (N,) and (M,) areas of each there."""
    if first.shape[1] == 4:
        first, second = (boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2)) for boxes in (first, second))
        sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
        return sides.clip(0).prod(axis=2), box_areas(first), box_areas(second)
    size = window[3] - window[1], window[2] - window[0]
    ours, theirs = (
        rotated_boxes.clipped_outlines(rotated_boxes.to_corners(boxes) - window[:2], size) + window[:2]
        for boxes in (first, second)
    )
    shared = rotated_boxes.areas_within(first, theirs)
    return shared, rotated_boxes.outline_areas(ours), rotated_boxes.outline_areas(theirs)
