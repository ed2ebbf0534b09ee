"""The annotations of a stream as COCO's ground truth."""

import contextlib
import io
from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from hfvision.errors import DataError
from hfvision.evaluation import coco_fields
from hfvision.evaluation.coco_fields import Entry, Id
from hfvision.items.item import Item
from hfvision.items.objects import RotatedBoxTarget, objects_of
from hfvision.pipeline.history import source_size
from hfvision.streaming.stream import Stream, epochs_of
from hfvision.targets.table import task_kind

if TYPE_CHECKING:
    from pycocotools.coco import COCO

_APART = "Score each stream by itself, or give the images distinct ids of one kind."


def coco_ground_truth(stream: Stream) -> "COCO":
    """Return a stream's annotations as a `pycocotools.coco.COCO`, without decoding any image.

    Each image appears once, whole and untransformed, however the stream is shuffled, repeated or tiled. `filter`,
    `select_classes`, `map_classes` and `with_targets` apply, and a filter on tiles keeps the images that still have a
    tile. A build's `max_size` is undone.

    The objects are those of the items: they are clipped to the image, those without area are dropped, and rotated boxes
    become the upright boxes around them. VOC's difficult objects count like any other.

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
    ids = coco_fields.distinct_category_ids(stream.metainfo)
    seen: dict[Id, tuple[Hashable, Entry, list[Entry]]] = {}
    for origin, item in epochs_of(stream).stage.whole_images():
        image_id = coco_fields.image_id(item.image_id, item.key)
        height, width = source_size(item) or item.size
        image = {"id": image_id, "file_name": item.key, "height": height, "width": width}
        own = [entry | {"image_id": image_id, "category_id": ids[label]} for label, entry in annotations(item)]
        if (first := seen.setdefault(image_id, (origin, image, own))) != (origin, image, own):
            raise DataError(
                f"{first[1]['file_name']!r} and {item.key!r} are different samples with the one image id "
                f"{image_id!r}, so predictions could not be told apart. {_APART}"
            )
    if len({type(image_id) for image_id in seen}) > 1:
        raise DataError(f"Some image ids are numbers and some are text, which COCOeval confuses. {_APART}")
    images, entries = [image for _, image, _ in seen.values()], (entry for *_, own in seen.values() for entry in own)
    return indexed(images, entries, coco_fields.categories(stream.metainfo, ids))


def indexed(images: list[Entry], entries: Iterable[Entry], categories: list[Entry]) -> "COCO":
    from pycocotools.coco import COCO

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": images,
        # Numbered anew: COCOeval takes the id 0 for no match, and loses objects whose ids repeat.
        "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
        "categories": categories,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
    return truth


def annotations(item: Item[Any]) -> Iterator[tuple[int, Entry]]:
    """Each object's label, and its annotation without ids."""
    if (objects := objects_of(item.target)) is None:
        raise ValueError(f"COCO scores objects, and {item.key!r} has no instances. Build the dataset with them.")
    if item.history is not None:
        objects = item.to_original(objects)
    if isinstance(objects, RotatedBoxTarget):
        objects = objects.to_upright()
    for number, box in enumerate(coco_fields.xywh(objects.boxes)):
        entry: Entry = {"bbox": box, "area": objects.area.item(number), "iscrowd": objects.iscrowd.item(number)}
        if objects.shapes is not None:
            entry["segmentation"] = coco_fields.segmentation(objects.shapes[number], objects.canvas_size)
        if objects.keypoints is not None:
            entry |= coco_fields.keypoint_entries(objects.keypoints[number])
        yield objects.labels.item(number), entry
