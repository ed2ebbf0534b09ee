"""Predictions and annotations in COCO's spelling, on which results, ground truth and exports must agree."""

import io
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import numpy as np

from hfvision.data.item import Item
from hfvision.data.masks import CompactMask, Polygons, run_length_string
from hfvision.data.metainfo import Metainfo
from hfvision.data.rotated_boxes import upright_bounds
from hfvision.data.targets import Objects, RotatedBoxTarget, objects_of
from hfvision.errors import DataError, warn
from hfvision.metrics.predictions import errors_naming, original_objects, pair_with_samples, predicted_objects
from hfvision.render.warps import invert, map_points
from hfvision.streams.stream import Stream, dataset_of
from hfvision.targets.registry import task_kind
from hfvision.tiling.merge import Prediction
from hfvision.transforms.history import History, source_size
from hfvision.window import Size

if TYPE_CHECKING:
    from pycocotools.coco import COCO

    from hfvision.loader.batch import Batch

Id = int | str
JsonObject = dict[str, Any]

_APART = "Score each stream by itself, or give the images distinct ids of one kind."


def source_category_ids(metainfo: Metainfo) -> list[Id]:
    """Return the category id of each label: the source's, or else the label plus 1."""
    ids = list(metainfo.category_ids or range(1, len(metainfo.classes) + 1))
    # COCOeval turns a mix of numbers and text into text, and then finds nothing under the numbers.
    return [str(category) for category in ids] if any(isinstance(category, str) for category in ids) else ids


def _distinct_category_ids(metainfo: Metainfo) -> Sequence[Id]:
    """Return the source's ids unless two clash, as where a split lacks a class and numbers the others anew."""
    ids = source_category_ids(metainfo)
    if len(set(ids)) == len(ids):
        return ids
    warn(
        "Two classes have one category id in this split, so the ids are the labels plus 1. Score against "
        "coco_ground_truth, or keep only this split's classes with select_classes."
    )
    return range(1, len(ids) + 1)


def categories(metainfo: Metainfo, ids: Sequence[Id]) -> list[JsonObject]:
    skeleton = [[start + 1, end + 1] for start, end in metainfo.skeleton]
    pose = {"keypoints": list(metainfo.keypoint_names), "skeleton": skeleton} if metainfo.keypoint_names else {}
    return [{"id": number, "name": name} | pose for number, name in zip(ids, metainfo.classes, strict=True)]


def keypoint_entries(keypoints: Any) -> JsonObject:
    """Convert one object's x, y, visibility numbers, flat or (K, 3), to COCO's two fields."""
    points = np.reshape(keypoints, (-1, 3)).tolist()
    flat = [number for x, y, visibility in points for number in (x, y, math.ceil(visibility))]
    return {"keypoints": flat, "num_keypoints": sum(visibility > 0 for _, _, visibility in points)}


def segmentation(shape: CompactMask, size: Size) -> list[list[float]] | JsonObject:
    """Convert a mask to COCO's polygons or RLE. An empty mask is RLE, since pycocotools fails on an empty list."""
    if isinstance(shape, Polygons) and shape.rings:
        return [ring.ravel().tolist() for ring in shape.rings]
    return run_lengths(shape, size)


def run_lengths(shape: CompactMask, size: Size) -> JsonObject:
    return {"size": list(size), "counts": run_length_string(shape, size)}


def xywh(boxes: np.ndarray) -> list[list[float]]:
    """Convert (N, 4) xyxy boxes to COCO's lists."""
    return [[left, top, right - left, bottom - top] for left, top, right, bottom in boxes.tolist()]


def image_id(given: Any, key: str) -> Id:
    """Return the source's id as a plain number or text, or the key if there is none."""
    return key if given is None else np.asarray(given).item()


def coco_results(
    samples: "Batch | Sequence[Item[Any]]", predictions: Sequence[Prediction], *, first_label: int
) -> list[JsonObject]:
    """Convert predictions to COCO's results format, in the original images' pixels and with the source's ids.

    Predictions for tiles are moved into the whole image but not merged, and those of a repeated image appear twice. For
    large images, pass the result of `predict_tiled`.

    Args:
        samples: The batch, or the list of items, that the model saw. Samples that are False in `batch.valid` are left
            out, so the results of all ranks can be concatenated.
        predictions: For each sample, in the pixels that the model saw: a target with scores, or a dict of tensors or
            arrays. The dict has `boxes` ((N, 4) xyxy or (N, 5) xyxyr), `labels` (N,) and `scores` (N,), and optionally
            `keypoints` (N, K, 2 or 3) and `masks` ((N, H, W) or (N, 1, H, W)). Masks are thresholded at 0.5, so logits
            need a sigmoid. An inverted box is an error. So is a best box that lies outside what the model saw but
            inside the original image, as one does that has been mapped back already.
        first_label: The model's label for the first class: 1 for torchvision's detectors, and 0 for a model that was
            trained on `batch.targets`. It has no default, because the wrong value can still give scores.

    Returns:
        Plain dicts for `COCO.loadRes` or a JSON file. `coco_ground_truth` describes their ids.
    """
    results: list[JsonObject] = []
    pairs = pair_with_samples(samples, predictions, "coco_results")
    sizes = [samples.images.shape[-2:]] if hasattr(samples, "images") else [sample.history.size for sample, _ in pairs]
    for sample, given in pairs:
        with errors_naming(sample):
            ids = _category_ids(sample.metainfo)
            owner = {"image_id": image_id(sample.image_id, sample.source_key)}
            seen = predicted_objects(given, sample)
            found = original_objects(seen, sample, range(first_label, first_label + len(ids)))
            _refuse_original_pixels(seen, np.max(sizes, axis=0), sample.history.original_size)
            results += [owner | entry for entry in _result_entries(found, ids)]
    return results


def _refuse_original_pixels(found: Objects, padded_size: Size, original_size: Size) -> None:
    """Raise if a best box lies wholly beyond the padded canvas that the model saw, yet within the original image."""
    scores = found.extras["scores"]
    best = upright_bounds(found.boxes[scores == scores.max(initial=-np.inf)])
    is_beyond = (best[:, :2] >= padded_size[::-1]).any(axis=1)
    fits_original = (best[:, :2] + best[:, 2:] <= np.multiply(original_size[::-1], 2)).all(axis=1)  # by its centre
    if (is_beyond & fits_original).any():
        raise ValueError(
            f"The box {best[is_beyond & fits_original][0].tolist()} lies outside the {found.canvas_size} pixels that "
            "the model saw, so the boxes seem to be in those of the original image already. Leave out to_original, "
            "and post-process with target_sizes=batch.sizes, not orig_size."
        )


def _category_ids(metainfo: Metainfo | None) -> Sequence[Id]:
    if not metainfo or not metainfo.classes:
        raise ValueError("Its classes are not known. Take all samples of a batch from one stream.")
    ids = _distinct_category_ids(metainfo)
    if "category_ids" in metainfo.unknown:
        warn(
            "The source's category ids are not known, since the dataset was joined, converted or made by others, so "
            "the results have the labels plus 1. Score them against coco_ground_truth, not against the source's file."
        )
    return ids


def _result_entries(found: Objects, ids: Sequence[Id]) -> Iterator[JsonObject]:
    boxes = found.to_upright().boxes if isinstance(found, RotatedBoxTarget) else found.boxes
    for number, box in enumerate(xywh(boxes)):
        entry = {"category_id": ids[found.labels[number]], "bbox": box, "score": float(found.extras["scores"][number])}
        if found.shapes is not None:
            entry["segmentation"] = run_lengths(found.shapes[number], found.canvas_size)
        if found.keypoints is not None:
            entry["keypoints"] = found.keypoints[number].ravel().tolist()
        yield entry


def coco_ground_truth(stream: Stream) -> "COCO":
    """Return a stream's annotations as a `pycocotools.coco.COCO`, without decoding any image.

    Each image appears once, whole and untransformed, however the stream is shuffled, repeated or tiled. `filter`,
    `select_classes`, `map_classes` and `with_targets` apply, and a filter on tiles keeps the images that still have a
    tile. A build's `max_size` is undone.

    The objects are as they were annotated, without clipping. Rotated boxes become the upright boxes around them, and
    VOC's difficult objects count like any other. `CocoMetric` has the rules of those datasets.

    An image has the source's id, a number or a text, or its key if there is none. A category has the source's id, or
    its label plus 1 if there is none. There is a warning if two classes share an id. `coco_results` also warns if ids
    may have been lost, as in joined streams whose classes or ids differ and in datasets without hfvision's metainfo.

    Args:
        stream: A stream with objects. Joined streams whose image ids clash, or mix numbers and text, are rejected:
            score each by itself. A `mix` whose epoch leaves images out is rejected too.
    """
    if not isinstance(stream, Stream):
        raise TypeError(f"coco_ground_truth takes a stream, from hfvision.stream, not a {type(stream).__name__}.")
    if not task_kind(stream.metainfo).has_geometry:
        raise ValueError(f"COCO scores objects, and a stream for {stream.metainfo.task} has none.")
    ids = _distinct_category_ids(stream.metainfo)
    seen: dict[Id, tuple[Hashable, JsonObject, list[JsonObject]]] = {}
    for origin, item in dataset_of(stream).stage.whole_images():
        coco_id = image_id(item.image_id, item.key)
        height, width = source_size(item) or item.size
        image = {"id": coco_id, "file_name": item.key, "height": height, "width": width}
        objects = [entry | {"image_id": coco_id, "category_id": ids[label]} for label, entry in annotations(item)]
        first = seen.setdefault(coco_id, (origin, image, objects))
        if first != (origin, image, objects):
            raise DataError(
                f"{first[1]['file_name']!r} and {item.key!r} are different samples with the one image id "
                f"{coco_id!r}, so predictions could not be told apart. {_APART}"
            )
    if len({type(image_id) for image_id in seen}) > 1:
        raise DataError(f"Some image ids are numbers and some are text, which COCOeval confuses. {_APART}")
    images = [image for _, image, _ in seen.values()]
    entries = (entry for *_, objects in seen.values() for entry in objects)
    return make_coco(images, entries, categories(stream.metainfo, ids))


def make_coco(images: list[JsonObject], entries: Iterable[JsonObject], categories: list[JsonObject]) -> "COCO":
    from pycocotools.coco import COCO

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": images,
        # Numbered anew: COCOeval takes the id 0 for no match, and loses objects whose ids repeat.
        "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
        "categories": categories,
    }
    with redirect_stdout(io.StringIO()):
        truth.createIndex()
    return truth


def annotated_objects(item: Item[Any]) -> Objects:
    """Return an untransformed sample's objects in the pixels of its original image."""
    if (objects := objects_of(item.target)) is None:
        raise ValueError(f"COCO scores objects, and {item.key!r} has no instances. Build the dataset with them.")
    if item.history is None:
        return objects
    moved = item.to_original(objects)
    if "corners" not in moved.extras:
        return moved
    corners = map_points(invert(History.of(item).matrix), moved.extras["corners"].reshape(-1, 4, 2))
    return moved.replace(extras=moved.extras | {"corners": corners.reshape(-1, 8)})


def annotations(item: Item[Any]) -> Iterator[tuple[int, JsonObject]]:
    """Yield each object's label, and its annotation without ids."""
    objects = annotated_objects(item)
    if isinstance(objects, RotatedBoxTarget):
        objects = objects.to_upright()
    for number, box in enumerate(xywh(objects.boxes)):
        entry: JsonObject = {"bbox": box, "area": objects.area.item(number), "iscrowd": objects.iscrowd.item(number)}
        if objects.shapes is not None:
            entry["segmentation"] = segmentation(objects.shapes[number], objects.canvas_size)
        if objects.keypoints is not None:
            entry |= keypoint_entries(objects.keypoints[number])
        yield objects.labels.item(number), entry
