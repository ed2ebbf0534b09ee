"""Pairs a model's predictions with their samples, matches its classes by name, and maps objects to the originals."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from hfvision.data.item import Item
from hfvision.data.masks import CompactMask, Patch, RunLengths, paint, run_length_string
from hfvision.data.metainfo import Metainfo, Provenance
from hfvision.data.targets import Objects
from hfvision.render.warps import IDENTITY, is_axis_aligned, map_points
from hfvision.tiling.merge import as_objects, check_objects
from hfvision.transforms.history import History
from hfvision.window import Window

ClassNames = Sequence[str] | Mapping[int, str]
NOT_SCORED = -1


class ScoredSample(NamedTuple):
    key: str
    source_key: str
    image_id: int | str | None
    window: Window | None
    history: History
    metainfo: Metainfo | None
    provenance: Provenance


def pair_with_samples(samples: Any, predictions: Any, caller: str) -> list[tuple[ScoredSample, Any]]:
    """Pair each valid sample of a batch, or of a list of items, with its predictions."""
    if hasattr(samples, "_origins"):
        metainfo, histories, provenances = samples._unpickled()
        names = zip(samples.keys, samples.source_keys, samples.image_ids, samples.windows, strict=True)
        scored = [
            ScoredSample(*name, history, metainfo, provenance)
            for name, history, provenance in zip(names, histories, provenances, strict=True)
        ]
        valid = samples.valid.tolist()
    else:
        items = [] if isinstance(samples, Item) else list(samples)
        if isinstance(samples, Item) or not all(isinstance(item, Item) for item in items):
            raise TypeError(f"{caller} takes a batch or a list of items. For one item, give [item] and [predictions].")
        scored = [
            ScoredSample(
                item.key, item.source_key, item.image_id, item.window, History.of(item), item.metainfo, item.provenance
            )
            for item in items
        ]
        valid = [True] * len(scored)
    if isinstance(predictions, Mapping | Objects) or len(predictions) != len(scored):
        raise ValueError(f"{caller} takes a list with the predictions for each of the {len(scored)} images.")
    return list(compress(zip(scored, predictions, strict=True), valid))


@contextmanager
def errors_naming(sample: ScoredSample) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"The predictions for {sample.source_key!r}: {error}") from None


class ModelClasses:
    """Tells which `scored` class a model's label means. Without `given` names, the model has those of its samples."""

    def __init__(self, scored: tuple[str, ...], given: ClassNames | None) -> None:
        if isinstance(given, Mapping):
            names = {int(label): name for label, name in given.items()}
            given = [names.get(label, "") for label in range(max(names) + 1)]
        self.are_stated = given is not None
        self._given = None if given is None else tuple(given)
        self._scored = scored
        self.table(None)

    def table(self, metainfo: Metainfo | None) -> np.ndarray:
        """Return the (model's classes,) int64 scored label of each, or NOT_SCORED."""
        return label_table(self._given or (metainfo and metainfo.classes) or self._scored, self._scored)


@lru_cache(16)
def label_table(names: tuple[str, ...], scored: tuple[str, ...]) -> np.ndarray:
    if lacking := sorted(set(scored).difference(names)):
        raise ValueError(
            f"The model has no class {lacking[0]!r}, which the metric's stream has. Give that stream the model's "
            "classes, with select_classes or map_classes."
        )
    label_of = {name: label for label, name in enumerate(scored)}
    return np.arange(len(names)) if names == scored else np.array([label_of.get(name, NOT_SCORED) for name in names])


def predicted_objects(predictions: Any, sample: ScoredSample) -> Objects:
    """Convert one sample's predictions to a target, in the pixels that the model saw."""
    found = as_objects(predictions, sample.history.size)
    if isinstance(predictions, Mapping) and "labels" not in predictions:
        raise ValueError("They have no `labels`. Add them.")
    return found


def original_objects(found: Objects, sample: ScoredSample, labels: range) -> Objects:
    """Check one sample's predictions, and map them to the original image. The labels then count from 0."""
    history = History.unpacked(sample.history.packed())
    if found.canvas_size != history.size:
        raise ValueError(f"They are on a canvas of {found.canvas_size}, but the sample has {history.size}.")
    if stray := [label for label in found.labels.tolist() if label not in labels]:
        raise ValueError(
            f"The label {stray[0]} is not among the classes, {labels[0]} to {labels[-1]}. Check first_label: "
            "torchvision's detectors count from 1, and hfvision's targets from 0."
        )
    check_objects(found)
    moved = history.to_original({"boxes": found.boxes, "keypoints": found.keypoints})
    return type(found)(
        _unclipped_boxes(found.boxes, history) if history.shows_whole_image else moved["boxes"],
        found.labels - labels.start,
        history.original_size,
        masks=None if found.shapes is None else [_original_mask(shape, history) for shape in found.shapes],
        keypoints=moved["keypoints"],
        extras={"scores": found.extras["scores"]},
    )


def _unclipped_boxes(boxes: np.ndarray, history: History) -> np.ndarray:
    """Map boxes back but let them reach beyond the image, as annotations may. Only padding would be no such reach."""
    (warp,) = history.operations
    if warp.matrix == IDENTITY:
        return boxes
    if boxes.shape[1] == 5 or not is_axis_aligned(warp.matrix):
        return history.to_original(boxes)
    corners = map_points(warp.inverse, boxes.astype(np.float64).reshape(-1, 2, 2))
    return np.hstack((corners.min(axis=1), corners.max(axis=1)))


def _original_mask(shape: CompactMask, history: History) -> RunLengths:
    """Map a mask to the original image, and compress it. If no transform moved it, it is never made dense."""
    is_unmoved = all(warp.is_affine and warp.matrix == IDENTITY for warp in history.operations)
    if not is_unmoved or history.size != history.original_size:
        planes = np.zeros((1, *history.size), np.uint8)
        paint([shape], history.size, planes)
        shape = Patch.from_dense(history.to_original({"masks": planes})["masks"][0])
    return RunLengths(run_length_string(shape, history.original_size))
