"""`CocoMetric`: the average precision of boxes, masks and keypoints, by the rules of the dataset."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hfvision.data.item import Item
from hfvision.data.metainfo import IGNORED_REGION
from hfvision.data.rotated_boxes import upright_bounds
from hfvision.data.targets import Objects, box_areas
from hfvision.errors import at_least, warn
from hfvision.loader.batch import Batch
from hfvision.metrics.average_precision import (
    RECALLS,
    SIZES,
    Overlaps,
    ScoredImage,
    box_overlaps,
    curves,
    keypoint_areas,
    keypoint_overlaps,
    mask_areas,
    mask_overlaps,
    match_as_coco,
    match_as_voc,
    overlapping_pairs,
    share_in_regions,
)
from hfvision.metrics.base import Metric, SampleName, refuse_other_numbering
from hfvision.metrics.coco_json import annotated_objects
from hfvision.metrics.error_analysis import MatchedImage, analyse, confusions_of_best, plot_analysis
from hfvision.metrics.predictions import (
    NOT_SCORED,
    ClassNames,
    ScoredSample,
    errors_naming,
    original_objects,
    predicted_objects,
)
from hfvision.ops import box_iou
from hfvision.streams.stream import Stream
from hfvision.targets.registry import task_kind
from hfvision.tiling.merge import Prediction, concatenate_objects, join_across_tiles
from hfvision.tiling.rules import is_tile_key
from hfvision.transforms.history import History

_COCO_SIGMAS = np.array((26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89)) / 1000
_POSE_SHARE_OF_BOX = 0.53  # of COCO's people, and so the usual area of a pose without a mask
_COCO_LIMIT = 100
_POSE_LIMIT = 20
_LVIS_LIMIT = 300
_VISDRONE_LIMIT = 500
_VOC_2007_RECALLS = np.arange(0, 1.1, 0.1)
_CASES_OF_OTHER_NUMBERING = 8
_CASES_OF_OTHER_PIXELS = 3
_CLOSE_IOU = 0.75


class _Part(NamedTuple):
    """The xyxy bounds of a sample and its predictions, both in the original image's pixels."""

    bounds: Sequence[float]
    found: Objects
    was_mapped_already: bool


class CocoMetric(Metric[_Part]):
    """The average precision of boxes, masks and keypoints, with the figures of each dataset's official tool.

    Predictions are mapped back to the original images, and scored against the stream's annotations as they were made,
    without clipping. The manual's page on scores lists the rules for LVIS, VOC, DOTA and VisDrone.

    Args:
        stream: The validation stream. A stream of tiles is scored tile by tile. To score whole images from batches of
            tiles, give the stream before `tile`.
        max_detections: The number of predictions of each class that count in an image. The default is the dataset's
            own limit, or else COCO's 100 unless an image has more objects than that.
        sigmas: The tolerance of each keypoint. The default is COCO's for 17 keypoints, and otherwise 1 / K.
        first_label: The model's label for the first class: 1 for torchvision's detectors.
        classes: The model's class names, as a list or a dict by label, such as `model.config.id2label`. They are
            matched with the stream's by name. The default is those of the batches.

    Example:
        ```python
        validation = hfvision.stream(hfvision.build("coco_detection", "coco", "shards/coco"), "validation")
        metric = hfvision.CocoMetric(validation)
        for item in validation:
            perfect = {"boxes": item.target.boxes, "labels": item.target.labels, "scores": np.ones(len(item.target))}
            metric.update([item], [perfect])
        print(metric.compute()["map"])
        ```
    """

    def __init__(
        self,
        stream: Stream,
        *,
        max_detections: int | None = None,
        sigmas: Sequence[float] | None = None,
        first_label: int = 0,
        classes: ClassNames | None = None,
    ) -> None:
        super().__init__(stream, classes)
        metainfo = self._metainfo
        if not task_kind(metainfo).has_geometry or not metainfo.classes:
            raise ValueError(
                f"CocoMetric scores objects of named classes, and this stream for {metainfo.task} has none."
            )
        count = len(metainfo.keypoint_names)
        if sigmas is not None and len(sigmas) != count:
            raise ValueError(f"There are {len(sigmas)} sigmas, but the stream has {count} keypoints.")
        usual = _COCO_SIGMAS if count == len(_COCO_SIGMAS) else np.ones(count) / count
        self._sigmas = usual if sigmas is None else np.array(sigmas)
        self._max_detections = None if max_detections is None else at_least(1, max_detections, "max_detections")
        self._first_label = first_label

    def update(self, batch: Batch | Sequence[Item[Any]], predictions: Sequence[Prediction]) -> None:
        """Add the predictions for one batch.

        Samples that are False in `batch.valid` are left out. A sample that comes twice counts once.

        Args:
            batch: The batch, or the list of items, that the model saw.
            predictions: For each sample, in the pixels that the model saw: a target with scores, a result of
                Ultralytics, or a dict with `boxes`, `scores`, `labels` and optionally `masks` and `keypoints`.
                `coco_results` gives the shapes.
        """
        for sample, given in self._pairs(batch, predictions):
            name = self._name_of(sample)
            with errors_naming(sample):
                table = self._model_classes.table(sample.metainfo)
                seen = predicted_objects(given, sample)
                found = original_objects(seen, sample, range(self._first_label, self._first_label + len(table)))
            found.labels = table[found.labels]
            was_mapped = _fits_only_as_given(seen, found, self._truth[name])
            self._add(sample, name, _Part(self._bounds(sample, name), found[found.labels != NOT_SCORED], was_mapped))

    def compute(self) -> dict[str, Any]:
        """Compute the scores of all ranks together. Under `torch.distributed`, every rank must call this.

        If some samples of the stream were not seen, the others are scored and a warning is issued.

        Returns:
            A dict with `map`, `map_50`, `map_75`, `map_small`, `map_medium`, `map_large` and `mar`, each from 0 to 1,
            and `map_per_class`, a dict by class name. LVIS adds `map_rare`, `map_common` and `map_frequent`. If masks
            or keypoints are both predicted and annotated, their scores are added with the prefixes `mask_` and
            `keypoint_`. Rotated boxes add `dota_map`, and upright ones that may be `difficult` add `voc_map` and
            `voc07_map`. A score without any true object is -1, as in pycocotools.

        Raises:
            ValueError: If the model finds the objects, but nearly always under labels of another numbering, or in the
                pixels of the original images.
        """
        parts = self._gather()
        were_mapped = [part.was_mapped_already for of_source in parts.values() for part in of_source]
        if sum(were_mapped) >= max(_CASES_OF_OTHER_PIXELS, len(were_mapped) / 3):
            raise ValueError(
                "The boxes seem to be in the pixels of the original images already, but update takes those that the "
                "model saw. Leave out to_original, and post-process with target_sizes=batch.sizes, not orig_size."
            )
        images = list(self._scored_images(parts).values())
        if any(len(image.true) for image in images) and not any(len(image.found) for image in images):
            warn(
                "CocoMetric got no prediction at all, so every score is 0. Train longer, or lower the score threshold."
            )
        boxes = self._match_boxes(images)
        if not self._model_classes.are_stated:
            classes = self._metainfo.classes
            refuse_other_numbering(confusions_of_best(boxes, len(classes)), classes, _CASES_OF_OTHER_NUMBERING)
        figures = self._figures(boxes) | self._voc_figures(images)
        if _are_found_and_annotated(images, "shapes"):
            figures |= {f"mask_{name}": value for name, value in self._figures(self._match_masks(images)).items()}
        if _are_found_and_annotated(images, "keypoints"):
            figures |= {f"keypoint_{name}": value for name, value in self._figures(self._match_poses(images)).items()}
        return figures

    def analysis(self) -> dict[str, Any]:
        """Describe the errors of the boxes, at an IoU of 0.5. Under `torch.distributed`, call `compute` first.

        Returns:
            A dict. `recall` is (101,), and `precision` has the (101,) precision at those for each class, by name.
            `best_threshold` has for each class the `score` with the highest F1, and its `f1`, `precision` and `recall`.
            The rest counts the predictions that reach those scores. `confusion` is (classes + 1, classes + 1), with a
            row for each true class, a column for each predicted one, and the background last. `images` lists those with
            errors, worst first, each with its `key` and the targets `right`, `wrong` and `missed`.
        """
        return self._analyse()[0]

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the figures of `analysis`, and the worst images with their errors. It needs matplotlib.

        Args:
            path: The file to write, such as "scores.png" or "scores.pdf".
        """
        analysis, worst = self._analyse()
        plot_analysis(analysis, worst, self._metainfo, path)

    def _analyse(self) -> tuple[dict[str, Any], list[Item[Any]]]:
        images = self._scored_images(self._gathered or self._gather())
        items = [self._items[name] for name in images]
        return analyse(self._match_boxes(list(images.values())), items, self._metainfo.classes)

    def _bounds(self, sample: ScoredSample, name: SampleName) -> Sequence[float]:
        """Return a tile's xyxy in its original image. An object crop gets empty bounds, so it is never joined."""
        item = self._items[name]
        height, width = History.of(item).original_size
        if sample.window is None or item.window is not None:
            return 0, 0, width, height
        if not is_tile_key(sample.key):
            return 0, 0, 0, 0
        return [side * width / item.size[1] for side in sample.window.xyxy]

    @cached_property
    def _truth(self) -> dict[SampleName, Objects]:
        return {name: annotated_objects(item) for name, item in self._items.items()}

    def _scored_images(self, parts: dict[SampleName, list[_Part]]) -> dict[SampleName, ScoredImage]:
        # Of equal scores, pycocotools takes that of the lower image id first.
        names = sorted(parts, key=lambda name: name.image_id if isinstance(name.image_id, int) else 0)
        return {name: self._scored_image(name, parts[name]) for name in names}

    def _scored_image(self, name: SampleName, parts: list[_Part]) -> ScoredImage:
        """Join an image's predictions, and apply its dataset's rules."""
        found = parts[0].found
        if len(parts) > 1:
            tiles = np.arange(len(parts)).repeat([len(part.found) for part in parts])
            together = concatenate_objects([part.found for part in parts])
            found = join_across_tiles(together, tiles, np.array([part.bounds for part in parts], np.float64))
        found = found[np.argsort(-found.extras["scores"], kind="stable")]
        true = self._truth[name]
        provenance = self._items[name].provenance
        if provenance.ignored_regions:
            regions = np.array(provenance.ignored_regions)
            found, true = (objects[share_in_regions(objects, regions) < 0.5] for objects in (found, true))
        is_excused = np.zeros(len(found), bool)
        if provenance.partial_classes is not None:
            found = found if self._max_detections else found[:_LVIS_LIMIT]
            found = found[np.isin(found.labels, [*self._labels_of(provenance.known_classes), *true.labels])]
            is_excused = np.isin(found.labels, self._labels_of(provenance.partial_classes))
        elif self._is_visdrone and not self._max_detections:
            found = found[:_VISDRONE_LIMIT]
            is_excused = is_excused[:_VISDRONE_LIMIT]
        is_difficult = true.extras["difficult"] > 0 if _has_difficulty(true) else False
        return ScoredImage(found, true, (true.iscrowd != 0) | is_difficult, is_excused)

    def _labels_of(self, names: Sequence[str] | None) -> list[int]:
        return [self._label_of[name] for name in names or () if name in self._label_of]

    @cached_property
    def _label_of(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self._metainfo.classes)}

    @cached_property
    def _is_visdrone(self) -> bool:
        return IGNORED_REGION in self._label_of or any(item.provenance.ignored_regions for item in self._items.values())

    def _limit(self, usual: int, counts: Callable[[Objects], int] = len) -> int | None:
        """Return how many predictions of a class count in an image, or None if all do."""
        is_federated = any(item.provenance.partial_classes is not None for item in self._items.values())
        return None if self._is_visdrone or is_federated or max(map(counts, self._truth.values())) > usual else usual

    def _match_boxes(self, images: list[ScoredImage]) -> list[MatchedImage]:
        limit = self._max_detections or self._limit(_COCO_LIMIT)
        return [_match(image, limit, box_overlaps, lambda found: box_areas(found.boxes)) for image in images]

    def _match_masks(self, images: list[ScoredImage]) -> list[MatchedImage]:
        images = [image.keeping(np.full(len(image.found), image.found.shapes is not None)) for image in images]
        if self._stage.traits.shared_decoding:  # a tile may have a corner of a box, and no pixel
            images = list(map(_without_blank_masks, images))
        limit = self._max_detections or self._limit(_COCO_LIMIT)
        return [_match(image, limit, mask_overlaps, mask_areas) for image in images]

    def _match_poses(self, images: list[ScoredImage]) -> list[MatchedImage]:
        images = [image.keeping(np.full(len(image.found), image.found.keypoints is not None)) for image in images]
        if any(_has_points(image.found).any() for image in images):  # or the model tells no visibility at all
            images = [image.keeping(_has_points(image.found)) for image in images]
        shares = np.concatenate([true.area / box_areas(true.boxes).clip(1e-9) for true in self._truth.values()])
        measure = partial(keypoint_overlaps, self._sigmas, _POSE_SHARE_OF_BOX if np.median(shares) > 0.99 else 1)
        limit = self._limit(_POSE_LIMIT, lambda true: int(_has_points(true).sum()))
        return [_match(image, limit, measure, keypoint_areas, ~_has_points(image.true)) for image in images]

    def _figures(self, matched: list[MatchedImage]) -> dict[str, Any]:
        classes = self._metainfo.classes
        precision = np.full((len(classes), len(SIZES), matched[0].matches.outcomes.shape[1]), np.nan)
        recall = precision.copy()
        images, _, matches = zip(*matched, strict=True)
        for label, size, levels in curves(images, matches, len(classes)):
            precision[label, size] = [curve.precision_at(RECALLS).mean() for curve in levels]
            recall[label, size] = [curve.recall.max(initial=0) for curve in levels]
        figures: dict[str, Any] = {
            "map": _mean(precision[:, 0]),
            "map_50": _mean(precision[:, 0, 0]),
            "map_75": _mean(precision[:, 0, 5]),
            **{f"map_{size}": _mean(precision[:, number]) for number, size in enumerate(SIZES) if number},
            "mar": _mean(recall[:, 0]),
            "map_per_class": {name: _mean(precision[label, 0]) for label, name in enumerate(classes)},
        }
        for group, names in self._metainfo.frequencies:
            figures[f"map_{group}"] = _mean(precision[self._labels_of(names), 0])
        return figures

    def _voc_figures(self, images: list[ScoredImage]) -> dict[str, float]:
        is_rotated = self._metainfo.task == "rotated_detection"
        if not is_rotated and not any(_has_difficulty(image.true) for image in images):
            return {}
        matches = [match_as_voc(image, is_strict=is_rotated) for image in images]
        found = [curve for _, _, (curve,) in curves(images, matches, len(self._metainfo.classes))]
        eleven_points = _mean(np.array([curve.precision_at(_VOC_2007_RECALLS).mean() for curve in found]))
        if is_rotated:
            return {"dota_map": eleven_points}
        return {"voc_map": _mean(np.array([curve.area for curve in found])), "voc07_map": eleven_points}


def _match(
    image: ScoredImage,
    limit: int | None,
    measure: Overlaps,
    areas_of: Callable[[Objects], np.ndarray],
    is_unmeasured: Any = False,
) -> MatchedImage:
    if limit and len(labels := image.found.labels) > limit:
        order = labels.argsort(kind="stable")
        ranks = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
        image = image.keeping(ranks[order.argsort()] < limit)
    pairs = overlapping_pairs(image.found, image.true, measure)
    return MatchedImage(image, pairs, match_as_coco(image, pairs, areas_of(image.found), is_unmeasured))


def _are_found_and_annotated(images: list[ScoredImage], field: str) -> bool:
    """Tell whether some predictions and some true objects have that field, such as "keypoints"."""
    is_found = any(len(image.found) and getattr(image.found, field) is not None for image in images)
    return is_found and any(len(image.true) and getattr(image.true, field) is not None for image in images)


def _without_blank_masks(image: ScoredImage) -> ScoredImage:
    has_pixels = mask_areas(image.true) > 0
    image = image._replace(true=image.true[has_pixels], is_ignored=image.is_ignored[has_pixels])
    return image.keeping(mask_areas(image.found) > 0)


def _has_points(objects: Objects) -> np.ndarray:
    return np.zeros(len(objects), bool) if objects.keypoints is None else objects.keypoints[..., 2].sum(axis=1) > 0


def _fits_only_as_given(given: Objects, mapped: Objects, true: Objects) -> bool:
    """Tell whether the best prediction lies on a true object before it is mapped back, and on none after that."""
    if not len(given) or not len(true) or np.array_equal(given.boxes, mapped.boxes):
        return False
    best = given.extras["scores"].argmax()
    truth = upright_bounds(true.boxes)
    before, after = (box_iou(upright_bounds(version.boxes[best][None]), truth).max() for version in (given, mapped))
    return bool(before >= _CLOSE_IOU > after)


def _has_difficulty(true: Objects) -> bool:
    difficult = true.object_fields().get("difficult")
    return difficult is not None and difficult.dtype.kind in "biuf"


def _mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return round(float(known.mean()), 12) if known.size else -1.0
