"""`CocoMetric`: COCO's average precision for boxes, masks and keypoints, also over tiles."""

import contextlib
import copy
import io
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from hfvision import ops
from hfvision.data.item import Item
from hfvision.errors import DataError, at_least, warn
from hfvision.loader.batch import Batch
from hfvision.metrics.coco_json import (
    JsonObject,
    ScoredSample,
    annotations,
    errors_naming,
    make_coco,
    pair_with_samples,
    result_entries,
    xywh,
)
from hfvision.metrics.distributed import check_stream, from_all_ranks, warn_of_unseen
from hfvision.streams.stream import Stream, dataset_of
from hfvision.targets.registry import task_kind
from hfvision.tiling.merge import Prediction
from hfvision.tiling.rules import is_tile_key
from hfvision.transforms.history import History

_LEAST_IOU = 0.5
_COCO_KEYPOINTS = 17
# COCOeval's name for each kind of score, the field that it needs, and how the names of its figures begin.
_KINDS = (("bbox", "bbox", ""), ("segm", "segmentation", "mask_"), ("keypoints", "keypoints", "keypoint_"))


class _TileResults(NamedTuple):
    """One tile's xyxy bounds and its results, both in the whole image's pixels."""

    bounds: Sequence[float]
    entries: list[JsonObject]


def _stitch_tiles(tiles: Sequence[_TileResults]) -> list[JsonObject]:
    """Join predictions of different tiles that agree where their tiles overlap.

    The best matches are joined first. An object gets the box around its parts, and their best score.
    """
    groups = {
        (tile, number): {tile: entry} for tile, part in enumerate(tiles) for number, entry in enumerate(part.entries)
    }
    members = {id(group): [place] for place, group in groups.items()}
    for _, first, second in sorted(_matches(tiles), reverse=True):
        kept = groups[first]
        other = groups[second]
        if not kept.keys() & other.keys():
            kept |= other
            members[id(kept)] += (moved := members.pop(id(other)))
            groups |= dict.fromkeys(moved, kept)
    return [_join_parts(list(groups[places[0]].values())) for places in members.values()]


def _corners(entries: Sequence[JsonObject]) -> np.ndarray:
    boxes = np.array([entry["bbox"] for entry in entries], np.float64).reshape(-1, 4)
    return np.hstack((boxes[:, :2], boxes[:, :2] + boxes[:, 2:]))


def _matches(tiles: Sequence[_TileResults]) -> Iterator[tuple[float, tuple[int, int], tuple[int, int]]]:
    """Yield the IoU within the overlap of each matching pair of predictions, and the tile and the number of both."""
    boxes = [_corners(tile.entries) for tile in tiles]
    labels = [np.array([entry["category_id"] for entry in tile.entries]) for tile in tiles]
    for first, second in combinations((number for number, tile in enumerate(tiles) if tile.entries), 2):
        ours = tiles[first].bounds
        theirs = tiles[second].bounds
        low, high = tuple(map(max, ours[:2], theirs[:2])), tuple(map(min, ours[2:], theirs[2:]))
        if low[0] < high[0] and low[1] < high[1]:
            ious = ops.box_iou(*(boxes[tile].clip(low * 2, high * 2) for tile in (first, second)))
            for row, column in np.argwhere((ious >= _LEAST_IOU) & (labels[first][:, None] == labels[second])).tolist():
                yield float(ious[row, column]), (first, row), (second, column)


def _join_parts(parts: list[JsonObject]) -> JsonObject:
    if len(parts) == 1:
        return parts[0]
    parts = sorted(parts, key=lambda entry: -entry["score"])
    corners = _corners(parts)
    (box,) = xywh(np.hstack((corners[:, :2].min(axis=0), corners[:, 2:].max(axis=0)))[None])
    joined = parts[0] | {"bbox": box}
    if "segmentation" in joined:
        mask = coco_mask.merge([part["segmentation"] for part in parts])
        joined["segmentation"] = mask | {"counts": mask["counts"].decode()}
    if "keypoints" in joined:
        points = np.reshape([part["keypoints"] for part in parts], (len(parts), -1, 3))
        joined["keypoints"] = points[points[..., 2].argmax(axis=0), np.arange(points.shape[1])].ravel().tolist()
    return joined


class CocoMetric:
    """COCO's average precision for boxes, masks and keypoints, computed by pycocotools.

    Predictions are mapped back to the original images and scored against the stream's annotations. A rotated box is
    scored as the upright box around it.

    Args:
        stream: The validation stream. A stream of tiles is scored tile by tile. To score whole images from batches of
            tiles, give the stream before `tile`.
        max_detections: The number of predictions of each class that count in an image. Keypoints always use COCO's 20.
        sigmas: The tolerance of each keypoint. The default is COCO's for 17 keypoints, and otherwise 1 / K.
        first_label: The model's label for the first class: 1 for torchvision's detectors.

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
        self, stream: Stream, *, max_detections: int = 100, sigmas: Sequence[float] | None = None, first_label: int = 0
    ) -> None:
        metainfo = check_stream(stream, "CocoMetric").metainfo
        if not task_kind(metainfo).has_geometry or not metainfo.classes:
            raise ValueError(
                f"CocoMetric scores objects of named classes, and this stream for {metainfo.task} has none."
            )
        count = len(metainfo.keypoint_names)
        if sigmas is not None and len(sigmas) != count:
            raise ValueError(f"There are {len(sigmas)} sigmas, but the stream has {count} keypoints.")
        self._sigmas = [1 / count] * count if sigmas is None and count not in (0, _COCO_KEYPOINTS) else sigmas
        self._stage = dataset_of(stream).stage
        self._classes = metainfo.classes
        self._max_detections = at_least(1, max_detections, "max_detections")
        self._labels = range(first_label, first_label + len(self._classes))
        self.reset()

    def reset(self) -> None:
        """Forget all predictions. Call this before the next validation."""
        self._found: dict[Hashable, tuple[Hashable, _TileResults]] = {}

    def update(self, batch: Batch | Sequence[Item[Any]], predictions: Sequence[Prediction]) -> None:
        """Add the predictions for one batch.

        Samples that are False in `batch.valid` are left out. A sample that comes twice counts once.

        Args:
            batch: The batch, or the list of items, that the model saw.
            predictions: For each sample, in the pixels that the model saw: a target with scores, or a dict with
                `boxes`, `scores`, `labels` and optionally `masks` and `keypoints`. `coco_results` gives the shapes.
        """
        for sample, given in pair_with_samples(batch, predictions, "CocoMetric.update"):
            identity = (sample.key, sample.image_id)
            whole = (sample.source_key, sample.image_id)
            if (name := identity if identity in self._truth else whole) not in self._truth:
                raise ValueError(f"{sample.key!r} is no sample of the stream that this CocoMetric was made with.")
            with errors_naming(sample):
                entries = result_entries(given, sample, self._labels)
                self._found[identity] = name, _TileResults(self._bounds(sample, name), entries)

    def compute(self) -> dict[str, Any]:
        """Compute the scores of all ranks together. Under `torch.distributed`, every rank must call this.

        If some samples of the stream were not seen, the others are scored and a warning is issued.

        Returns:
            A dict with `map`, `map_50`, `map_75`, `map_small`, `map_medium`, `map_large` and `mar`, each from 0 to 1,
            and `map_per_class`, a dict by class name. If masks or keypoints are both predicted and annotated, their
            scores are added with the prefixes `mask_` and `keypoint_`. A score without any true object is -1, as in
            pycocotools.
        """
        parts = defaultdict[Hashable, list[Any]](list)
        for name, part in from_all_ranks(self._found, "CocoMetric").values():
            parts[name].append(part)
        warn_of_unseen("CocoMetric", len(parts), len(self._truth))
        images = []
        true = []
        predicted = []
        for number, name in enumerate((name for name in self._truth if name in parts), 1):
            image, entries = self._truth[name]
            images.append(image | {"id": number})
            true += [entry | {"image_id": number} for entry in entries]
            predicted += [entry | {"image_id": number} for entry in _stitch_tiles(parts[name])]
        if true and not predicted:
            warn(
                "CocoMetric got no prediction at all, so every score is 0. Train longer, or lower the score threshold."
            )
        figures: dict[str, Any] = {}
        for kind, field, prefix in _KINDS:
            if not prefix or all(any(field in entry for entry in entries) for entries in (true, predicted)):
                truth, found = self._entries_to_score(field, true, [entry for entry in predicted if field in entry])
                figures |= {prefix + name: value for name, value in self._evaluate(kind, images, truth, found).items()}
        return figures

    def _bounds(self, sample: ScoredSample, name: Hashable) -> Sequence[float]:
        """Return a tile's xyxy in its original image. An object crop gets empty bounds, so it is never joined."""
        image = self._truth[name][0]
        if sample.window is None:
            return 0, 0, image["width"], image["height"]
        return [side * image["scale"] * is_tile_key(sample.key) for side in sample.window.xyxy]

    def _entries_to_score(
        self, field: str, true: list[JsonObject], found: list[JsonObject]
    ) -> tuple[list[JsonObject], list[JsonObject]]:
        """Drop the entries whose mask or keypoints are empty, and keep only the fields that pycocotools needs."""
        if (
            field == "segmentation" and self._stage.traits.shared_decoding
        ):  # a tile may have a corner of a box, and no pixel
            true, found = ([entry for entry in entries if _has_pixels(entry[field])] for entries in (true, found))
        if field == "keypoints":  # unless the model tells no visibility at all
            found = [entry for entry in found if any(entry[field][2::3])] or found
        # With a box, pycocotools would take the box's area for that of a mask or of keypoints.
        kept = "image_id", "category_id", "score", field
        return true, [{name: copy.copy(entry[name]) for name in kept} for entry in found]

    @cached_property
    def _truth(self) -> dict[Hashable, tuple[JsonObject, list[JsonObject]]]:
        """The image and the annotations of each sample, by its key and its image's id."""
        truth: dict[Hashable, tuple[JsonObject, list[JsonObject]]] = {}
        for item in self._samples():
            height, width = History.of(item).original_size
            entries = [entry | {"category_id": label} for label, entry in annotations(item)]
            described = {"height": height, "width": width, "scale": width / item.size[1]}, entries
            if truth.setdefault((item.key, item.image_id), described) != described:
                raise DataError(f"Two different samples have the key {item.key!r}. Score each stream by itself.")
        return truth

    def _samples(self) -> Iterator[Item[Any]]:
        if not self._stage.traits.shared_decoding:
            return (item for _, item in self._stage.whole_images())
        stage = self._stage.unshuffled()
        return (stage.raw_item(position, 0) for position in range(stage.length))

    def _evaluate(
        self, kind: str, images: list[JsonObject], true: list[JsonObject], found: list[JsonObject]
    ) -> dict[str, Any]:
        categories = [{"id": label, "name": name} for label, name in enumerate(self._classes)]
        truth = make_coco(images, copy.deepcopy(true), categories)
        with contextlib.redirect_stdout(io.StringIO()):
            scoring = COCOeval(truth, truth.loadRes(found) if found else COCO(), kind)
            scoring.params.maxDets = scoring.params.maxDets if kind == "keypoints" else [self._max_detections]
            if self._sigmas is not None:
                scoring.params.kpt_oks_sigmas = np.array(self._sigmas)
            scoring.evaluate()
            scoring.accumulate()
        # The axes are the thresholds of overlap, the recalls, the classes and the sizes.
        precision = scoring.eval["precision"][..., -1]
        sizes = scoring.params.areaRngLbl
        return {
            "map": _mean(precision[..., 0]),
            "map_50": _mean(precision[0, ..., 0]),
            "map_75": _mean(precision[5, ..., 0]),
            **{f"map_{size}": _mean(precision[..., number]) for number, size in enumerate(sizes) if number},
            "mar": _mean(scoring.eval["recall"][:, :, 0, -1]),
            "map_per_class": {name: _mean(precision[:, :, label, 0]) for label, name in enumerate(self._classes)},
        }


def _has_pixels(segmentation: Any) -> bool:
    return isinstance(segmentation, list) or coco_mask.area(segmentation) > 0


def _mean(values: np.ndarray) -> float:
    known = values[values > -1]
    return round(float(known.mean()), 12) if known.size else -1.0  # pycocotools divides by a count and an epsilon
