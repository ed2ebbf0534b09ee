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
    objects, heights, widths = read("objects"), read("height"), read("width")
    if objects is None or heights is None or widths is None:
        return None
    fields = {field.name for field in objects.type}
    if "corners" in fields or not fields >= {_STORED_NAMES.get(name, "bbox") for name in names}:
        return None
    offsets, stored = list_parts(objects.field("bbox"))
    left, top, width, height = stored.flatten().to_numpy().reshape(-1, 4).T
    edges = [left, top, left + width, top + height]
    if "keypoints" in fields and len(left):
        keypoints = objects.field("keypoints").flatten().flatten().to_numpy().reshape(len(left), -1, 3)
        edges = list(with_flat_boxes_widened(np.column_stack(edges), keypoints).T)
    # Rounding keeps the order of numbers, so it may come before the clipping, which is then faster.
    clipped = np.array(edges, np.float32)
    limits = np.array((widths.to_numpy(), heights.to_numpy()), np.float32).repeat(np.diff(offsets), axis=1)
    np.minimum(np.maximum(clipped, 0, out=clipped).reshape(2, 2, -1), limits, out=clipped.reshape(2, 2, -1))
    sides = np.maximum(clipped[2:] - clipped[:2], 0)
    facts = {name: objects.field(_STORED_NAMES[name]) for name in names if name != "boxes"}
    if "boxes" in names:
        boxes = pa.FixedSizeListArray.from_arrays(np.ascontiguousarray(clipped.T).ravel(), 4)
        facts["boxes"] = pa.ListArray.from_arrays(offsets, boxes)
    return only_objects(facts, sides[0] * sides[1] > 0)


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
