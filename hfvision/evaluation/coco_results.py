"""A model's predictions as COCO's results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hfvision.errors import warn
from hfvision.evaluation import coco_fields
from hfvision.evaluation.coco_fields import Entry, Id
from hfvision.items import rotated
from hfvision.items.item import Item
from hfvision.items.masks import Patch, Shape, paint
from hfvision.items.metainfo import Metainfo
from hfvision.items.objects import Objects, clip_boxes
from hfvision.pipeline.history import History
from hfvision.render.matrices import IDENTITY
from hfvision.tiling.merging import Prediction, as_objects, inverted_boxes
from hfvision.window import Window

if TYPE_CHECKING:
    from hfvision.loading.batch import Batch


class Shown(NamedTuple):
    key: str
    source_key: str
    image_id: Id | None
    window: Window | None
    history: History
    metainfo: Metainfo | None


def coco_results(
    samples: "Batch | Sequence[Item[Any]]", predictions: Sequence[Prediction], *, first_label: int
) -> list[Entry]:
    """Convert predictions to COCO's results format, in the original images' pixels and with the source's ids.

    Predictions for tiles are moved into the whole image but not merged, and those of a repeated image appear twice. For
    large images, pass the result of `predict_tiled`.

    Args:
        samples: The batch, or the list of items, that the model saw. Samples that are False in `batch.valid` are left
            out, so the results of all ranks can be concatenated.
        predictions: For each sample, in the pixels that the model saw: a target with scores, or a dict of tensors or
            arrays. The dict has `boxes` ((N, 4) xyxy or (N, 5) xyxyr), `labels` (N,) and `scores` (N,), and optionally
            `keypoints` (N, K, 2 or 3) and `masks` ((N, H, W) or (N, 1, H, W)). Masks are thresholded at 0.5, so logits
            need a sigmoid. An inverted box is an error.
        first_label: The model's label for the first class: 1 for torchvision's detectors, and 0 for a model that was
            trained on `batch.targets`. It has no default, because the wrong value can still give scores.

    Returns:
        Plain dicts for `COCO.loadRes` or a JSON file. `coco_ground_truth` describes their ids.
    """
    results: list[Entry] = []
    for sample, given in shown_samples(samples, predictions, "coco_results"):
        with named_errors(sample):
            ids, history = _category_ids(sample.metainfo), History.unpacked(sample.history.packed())
            found = checked_predictions(given, history, range(first_label, first_label + len(ids)))
            owner = {"image_id": coco_fields.image_id(sample.image_id, sample.source_key)}
            for entry in result_entries(found, history, first_label):
                results.append(owner | entry | {"category_id": ids[entry["category_id"]]})
    return results


def shown_samples(samples: Any, predictions: Sequence[Any], caller: str) -> list[tuple[Shown, Any]]:
    """Each valid sample of a batch or of a list of items, with its predictions."""
    if hasattr(samples, "_origins"):
        metainfo, histories = samples._unpickled()
        facts = zip(samples.keys, samples.source_keys, samples.image_ids, samples.windows, histories, strict=True)
        listed, valid = [Shown(*own, metainfo) for own in facts], samples.valid.tolist()
    else:
        items = [] if isinstance(samples, Item) else list(samples)
        if isinstance(samples, Item) or not all(isinstance(item, Item) for item in items):
            raise TypeError(f"{caller} takes a batch or a list of items. For one item, give [item] and [predictions].")
        listed = [
            Shown(item.key, item.source_key, item.image_id, item.window, History.of(item), item.metainfo)
            for item in items
        ]
        valid = [True] * len(listed)
    if isinstance(predictions, Mapping | Objects) or len(predictions) != len(listed):
        raise ValueError(f"{caller} takes a list with the predictions for each of the {len(listed)} images.")
    return list(compress(zip(listed, predictions, strict=True), valid))


@contextmanager
def named_errors(sample: Shown) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"The predictions for {sample.source_key!r}: {error}") from None


def _category_ids(metainfo: Metainfo | None) -> Sequence[Id]:
    if not metainfo or not metainfo.classes:
        raise ValueError("Its classes are not known. Take all samples of a batch from one stream.")
    ids = coco_fields.distinct_category_ids(metainfo)
    if "category_ids" in metainfo.unknown:
        warn(
            "The source's category ids are not known, since the dataset was joined, converted or made by others, so "
            "the results have the labels plus 1. Score them against coco_ground_truth, not against the source's file."
        )
    return ids


def checked_predictions(predictions: Any, history: History, labels: range) -> Objects:
    found = as_objects(predictions, history.size)
    if isinstance(predictions, Mapping) and "labels" not in predictions:
        raise ValueError("They have no `labels`. Add them.")
    _check(found, history, labels)
    return found


def result_entries(found: Objects, history: History, first_label: int) -> list[Entry]:
    """In the original picture's pixels, without `image_id`, and with the label from 0 as `category_id`."""
    if not len(found):
        return []
    moved, size = history.to_original({"boxes": found.boxes, "keypoints": found.keypoints}), history.original_size
    boxes = moved["boxes"] if found.boxes.shape[1] == 4 else rotated.upright_bounds(moved["boxes"])
    entries = []
    for number, box in enumerate(coco_fields.xywh(clip_boxes(boxes, size))):
        label = found.labels.item(number) - first_label
        entry = {"category_id": label, "bbox": box, "score": float(found.extras["scores"][number])}
        if found.shapes is not None:
            entry["segmentation"] = coco_fields.run_lengths(_original_mask(found.shapes[number], history), size)
        if found.keypoints is not None:
            entry["keypoints"] = moved["keypoints"][number].ravel().tolist()
        entries.append(entry)
    return entries


def _check(found: Objects, history: History, labels: range) -> None:
    if found.canvas_size != history.size:
        raise ValueError(f"They are on a canvas of {found.canvas_size}, but the sample has {history.size}.")
    if stray := [label for label in found.labels.tolist() if label not in labels]:
        raise ValueError(
            f"The label {stray[0]} is not among the classes, {labels[0]} to {labels[-1]}. Check first_label: "
            "torchvision's detectors count from 1, and hfvision's targets from 0."
        )
    for name, values in found.object_fields().items():
        if name in ("boxes", "scores", "keypoints") and not np.isfinite(values).all():
            raise ValueError(f"Their {name} hold NaN or infinity. Check the model.")
    if len(inverted := inverted_boxes(found)):
        raise ValueError(
            f"The box {inverted[0].tolist()} is inverted. Boxes are two corners, x1, y1, x2, y2: convert them."
        )


def _original_mask(shape: Shape, history: History) -> Shape:
    """Map a mask to the original image. If no transform moved it, it stays compressed to save memory."""
    if history.size == history.original_size and all(
        warp.is_affine and warp.matrix == IDENTITY for warp in history.operations
    ):
        return shape
    planes = np.zeros((1, *history.size), np.uint8)
    paint([shape], history.size, planes)
    return Patch.from_dense(history.to_original({"masks": planes})["masks"][0])
