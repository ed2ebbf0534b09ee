"""The objects of a whole shard as columns: those that items have, with no item made."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from hfvision.items.objects import with_flat_boxes_widened
from hfvision.targets.base import Facts, ReadColumn

_STORED_NAMES = {"labels": "category", "area": "area", "iscrowd": "iscrowd", "id": "id"}
OBJECT_FACTS = frozenset(("boxes", *_STORED_NAMES))


def object_facts(read: ReadColumn, names: Collection[str]) -> Facts | None:
    """`names` are among OBJECT_FACTS. This chooses as `stored_boxes` does."""
    from hfvision.targets.box_kernels import clipped_boxes

    objects, heights, widths = read("objects"), read("height"), read("width")
    if objects is None or heights is None or widths is None:
        return None
    fields = {field.name for field in objects.type}
    if "corners" in fields or not fields >= {_STORED_NAMES.get(name, "bbox") for name in names}:
        return None
    offsets, stored = list_parts(objects.field("bbox"))
    xywh = stored.flatten().to_numpy().reshape(-1, 4)
    if "keypoints" in fields and len(xywh):
        xywh = _widened(xywh, objects.field("keypoints").flatten().flatten().to_numpy().reshape(len(xywh), -1, 3))
    clipped, has_area = clipped_boxes(xywh, offsets, heights.to_numpy(), widths.to_numpy())

    facts = {name: objects.field(_STORED_NAMES[name]) for name in names if name != "boxes"}
    if "boxes" in names:
        boxes = pa.FixedSizeListArray.from_arrays(clipped.ravel(), 4)
        facts["boxes"] = pa.ListArray.from_arrays(offsets, boxes)
    return only_objects(facts, has_area)


def _widened(xywh: np.ndarray, keypoints: np.ndarray) -> np.ndarray:
    """As `with_flat_boxes_widened`, for (N, 4) xywh boxes."""
    corners = np.hstack((xywh[:, :2], xywh[:, :2] + xywh[:, 2:]), dtype=np.float64)
    widened = with_flat_boxes_widened(corners, keypoints)
    is_changed = (widened != corners).any(axis=1, keepdims=True)
    return np.where(is_changed, np.hstack((widened[:, :2], widened[:, 2:] - widened[:, :2])), xywh)


def list_parts(lists: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Of N lists: the (N + 1,) offsets from 0, and all their values."""
    offsets = lists.offsets.to_numpy()
    return offsets - offsets[0], lists.flatten()


def only_objects(facts: Facts, kept: np.ndarray) -> Facts:
    """`kept` has a flag for each object of all the samples. Each of the `facts` has a list for each sample."""
    if kept.all():
        return facts
    before = np.concatenate(([0], kept.cumsum())).astype(np.int32)
    parts = {name: list_parts(lists) for name, lists in facts.items()}
    return {
        name: pa.ListArray.from_arrays(before[offsets], values.filter(kept))
        for name, (offsets, values) in parts.items()
    }


def relabel_column(values: pa.Array, labels: np.ndarray) -> pa.Array:
    """Replace each label v by `labels[v]`, in a stored column of labels, of lists of them, or of objects."""
    if pa.types.is_struct(values.type):
        fields = {field.name: values.field(field.name) for field in values.type}
        fields["category"] = relabel_column(fields["category"], labels)
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))
    if pa.types.is_list(values.type):
        offsets, flat = list_parts(values)
        return pa.ListArray.from_arrays(offsets, relabel_column(flat, labels))
    return pa.array(labels).take(values)
