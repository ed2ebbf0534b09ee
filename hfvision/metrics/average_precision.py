"""Matches predictions to true objects by their overlap, by COCO's rule or VOC's, and computes precision from that."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from hfvision.data import rotated_boxes
from hfvision.data.masks import Polygons
from hfvision.data.targets import Objects, box_areas, xyxy_to_xywh
from hfvision.metrics.coco_json import run_lengths
from hfvision.numba_tools import kernel

LEAST_OVERLAP = 0.5
THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
SIZES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
RIGHT, WRONG, IGNORED = 1, 0, -1
_ROWS_AT_ONCE = 512

Overlaps = Callable[[Objects, Objects], np.ndarray]
"""Gives the (D, G) overlaps of D predictions and G true objects. For a crowd, that is the prediction's share in it."""


class Pairs(NamedTuple):
    """The predictions and true objects of any classes that overlap by LEAST_OVERLAP, as (P,) arrays by prediction."""

    found: np.ndarray
    true: np.ndarray
    overlaps: np.ndarray

    def where(self, kept: np.ndarray) -> "Pairs":
        return Pairs(*(values[kept] for values in self))


def overlapping_pairs(found: Objects, true: Objects, measure: Overlaps) -> Pairs:
    parts = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
    for start in range(0, len(found) if len(true) else 0, _ROWS_AT_ONCE):
        overlaps = measure(found[start : start + _ROWS_AT_ONCE], true)
        rows, columns = np.nonzero(overlaps >= LEAST_OVERLAP)
        parts.append((rows + start, columns, overlaps[rows, columns]))
    return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def box_overlaps(found: Objects, true: Objects) -> np.ndarray:
    """Measure upright boxes, or else rotated ones against the four corners that were annotated."""
    if true.boxes.shape[1] == 4:
        return coco_mask.iou(xyxy_to_xywh(_bounds(found)), xyxy_to_xywh(_bounds(true)), true.iscrowd.astype(np.uint8))
    corners = true.extras.get("corners")
    outlines = rotated_boxes.to_corners(true.boxes) if corners is None else corners.reshape(-1, 4, 2)
    boxes = rotated_boxes.as_rotated(found.boxes).astype(np.float64)
    shared = rotated_boxes.areas_within(boxes, outlines)
    areas = box_areas(boxes)[:, None]
    unions = np.where(true.iscrowd, areas, areas + rotated_boxes.outline_areas(outlines) - shared)
    return shared / np.maximum(unions, 1e-12)


def _bounds(objects: Objects) -> np.ndarray:
    return rotated_boxes.upright_bounds(objects.boxes).astype(np.float64)


def encoded_masks(objects: Objects) -> list[Any]:
    size = objects.canvas_size
    return [
        coco_mask.merge(coco_mask.frPyObjects([ring.ravel().tolist() for ring in shape.rings], *size))
        if isinstance(shape, Polygons) and shape.rings
        else run_lengths(shape, size)
        for shape in objects.shapes or ()
    ]


def mask_overlaps(found: Objects, true: Objects) -> np.ndarray:
    return coco_mask.iou(encoded_masks(found), encoded_masks(true), true.iscrowd.astype(np.uint8))


def mask_areas(objects: Objects) -> np.ndarray:
    return np.array([coco_mask.area(mask) for mask in encoded_masks(objects)], np.float64)


def keypoint_overlaps(sigmas: np.ndarray, area_share: float, found: Objects, true: Objects) -> np.ndarray:
    """Measure COCO's keypoint similarity. For an object without keypoints, any point near its box is right."""
    assert found.keypoints is not None and true.keypoints is not None
    points = found.keypoints[:, None, :, :2].astype(np.float64)
    boxes = _bounds(true)[:, None]
    sides = boxes[..., 2:] - boxes[..., :2]
    beyond = np.maximum(boxes[..., :2] - sides - points, 0) + np.maximum(points - boxes[..., 2:] - sides, 0)
    is_labelled = true.keypoints[..., 2] > 0
    has_none = is_labelled.sum(axis=1, keepdims=True) == 0
    errors = (np.where(has_none[..., None], beyond, points - true.keypoints[..., :2]) ** 2).sum(axis=3)
    areas = true.area[:, None].astype(np.float64) * area_share + np.spacing(1)
    counted = is_labelled | has_none
    return (np.exp(-errors / (8 * sigmas**2 * areas)) * counted).sum(axis=2) / counted.sum(axis=1)


def keypoint_areas(objects: Objects) -> np.ndarray:
    return np.zeros(0) if objects.keypoints is None else np.ptp(objects.keypoints[..., :2], axis=1).prod(axis=1)


def share_in_regions(objects: Objects, regions: np.ndarray) -> np.ndarray:
    """Return the (N,) share of each object's upright box that lies in any of the (R, 4) xyxy regions."""
    # The regions' edges cut the image into cells, each of which is covered wholly or not at all.
    boxes = _bounds(objects)
    covered = []
    lengths = []
    for axis in (0, 1):
        edges = np.unique(regions[:, axis::2])
        covered.append((regions[:, axis, None] <= edges[:-1]) & (edges[1:] <= regions[:, axis + 2, None]))
        lengths.append(np.diff(edges.clip(boxes[:, axis, None], boxes[:, axis + 2, None])))
    cells = covered[0].T @ covered[1]
    return (lengths[0] @ cells * lengths[1]).sum(axis=1) / np.maximum(box_areas(boxes), 1e-12)


class ScoredImage(NamedTuple):
    """The objects of one image.

    Attributes:
        found: The D predictions, best first.
        is_ignored: (G,) bool: the true objects that need not be found, such as crowds.
        is_excused: (D,) bool: the predictions that are not wrong if they match nothing.
    """

    found: Objects
    true: Objects
    is_ignored: np.ndarray
    is_excused: np.ndarray

    def keeping(self, kept: np.ndarray) -> "ScoredImage":
        """Keep the predictions that (D,) `kept` marks."""
        return self if kept.all() else self._replace(found=self.found[kept], is_excused=self.is_excused[kept])


class Matches(NamedTuple):
    """One image's matches for S sizes and T thresholds.

    Attributes:
        outcomes: (S, T, D) int8: RIGHT, WRONG or IGNORED.
        partners: (D,) the true object of each prediction for the first size and threshold, or -1.
        is_counted: (S, G) bool: the true objects that must be found.
    """

    outcomes: np.ndarray
    partners: np.ndarray
    is_counted: np.ndarray


def match_as_coco(image: ScoredImage, pairs: Pairs, areas: np.ndarray, is_unmeasured: np.ndarray) -> Matches:
    """Give each prediction the free object that it overlaps most. `areas` are those of the predictions.

    The (G,) `is_unmeasured` objects are ignored too, but unlike crowds they take only one prediction each.
    """
    true = image.true
    pairs = pairs.where(image.found.labels[pairs.found] == true.labels[pairs.true])
    low, high = np.array(list(SIZES.values())).T[..., None]
    is_counted = ~(image.is_ignored | is_unmeasured) & (low <= true.area) & (true.area <= high)
    starts = pairs.found.searchsorted(np.arange(len(image.found) + 1))
    partners = greedy_partners(starts, pairs.true, pairs.overlaps, is_counted, image.is_ignored, THRESHOLDS)
    unmatched = np.where(image.is_excused | (areas < low) | (areas > high), IGNORED, WRONG)[:, None]
    of_partners = np.pad(np.where(is_counted, RIGHT, IGNORED), ((0, 0), (0, 1)))
    matched = of_partners[np.arange(len(SIZES))[:, None, None], partners]
    return Matches(np.where(partners < 0, unmatched, matched).astype(np.int8), partners[0, 0].copy(), is_counted)


@kernel
def greedy_partners(
    starts: np.ndarray,
    candidates: np.ndarray,
    overlaps: np.ndarray,
    is_counted: np.ndarray,
    takes_many: np.ndarray,
    thresholds: np.ndarray,
) -> np.ndarray:
    """Return the (S, T, D) partner of each prediction, or -1. Prediction d has the pairs from `starts[d]` on."""
    partners = np.full((len(is_counted), len(thresholds), len(starts) - 1), -1, np.int64)
    for size in range(len(is_counted)):
        for level in range(len(thresholds)):
            is_taken = np.zeros(len(takes_many), np.bool_)
            for found in range(len(starts) - 1):
                best = -1
                most = thresholds[level]
                for counted in (True, False):
                    for pair in range(starts[found], starts[found + 1]):
                        true = candidates[pair]
                        if is_counted[size, true] == counted and not is_taken[true] and overlaps[pair] >= most:
                            best = true
                            most = overlaps[pair]
                    if best >= 0:
                        partners[size, level, found] = best
                        is_taken[best] = not takes_many[best]
                        break
    return partners


def match_as_voc(image: ScoredImage, is_strict: bool) -> Matches:
    """Give each prediction the object that it overlaps most, and count it as wrong if that is taken.

    With `is_strict`, as in DOTA, an overlap of exactly one half is too little.
    """
    pairs = overlapping_pairs(image.found, image.true, box_overlaps)
    is_alike = image.found.labels[pairs.found] == image.true.labels[pairs.true]
    pairs = pairs.where(is_alike & (pairs.overlaps > THRESHOLDS[0]) if is_strict else is_alike)
    pairs = pairs.where(np.lexsort((-pairs.overlaps, pairs.found)))
    pairs = pairs.where(np.unique(pairs.found, return_index=True)[1])
    outcomes = np.where(image.is_excused, IGNORED, WRONG).astype(np.int8)
    outcomes[pairs.found] = WRONG
    outcomes[pairs.found[np.unique(pairs.true, return_index=True)[1]]] = RIGHT
    outcomes[pairs.found[image.is_ignored[pairs.true]]] = IGNORED
    partners = np.full(len(outcomes), -1)
    partners[pairs.found] = pairs.true
    return Matches(outcomes[None, None], partners, ~image.is_ignored[None])


class Curve(NamedTuple):
    """The (N,) score of each counted prediction of a class, best first, and the precision and recall up to it."""

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, outcomes: np.ndarray, true_count: int) -> "Curve":
        counted = outcomes != IGNORED
        right = (outcomes[counted] == RIGHT).cumsum()
        return cls(scores[counted], right / np.arange(1, len(right) + 1), right / true_count)

    def precision_at(self, recalls: np.ndarray) -> np.ndarray:
        """Return the best precision that is reached with at least each of the recalls."""
        best = np.maximum.accumulate(self.precision[::-1])[::-1]
        return np.append(best, 0)[self.recall.searchsorted(recalls)]

    @property
    def area(self) -> float:
        return float(self.precision_at(self.recall) @ np.diff(self.recall, prepend=0))


def curves(
    images: Sequence[ScoredImage], matches: Sequence[Matches], class_count: int
) -> Iterator[tuple[int, int, list[Curve]]]:
    """Yield each label and size that has true objects, with a curve for each threshold."""
    labels = np.concatenate([image.found.labels for image in images])
    scores = np.concatenate([image.found.extras["scores"] for image in images])
    order = np.lexsort((-scores, labels))
    scores = scores[order]
    outcomes = np.concatenate([of_image.outcomes for of_image in matches], axis=2)[..., order]
    starts = labels[order].searchsorted(np.arange(class_count + 1))
    true_labels = np.concatenate([image.true.labels for image in images])
    for size, is_counted in enumerate(np.concatenate([of_image.is_counted for of_image in matches], axis=1)):
        for label, count in zip(*np.unique(true_labels[is_counted], return_counts=True), strict=True):
            part = slice(starts[label], starts[label + 1])
            yield int(label), size, [Curve.of(scores[part], level[part], count) for level in outcomes[size]]
