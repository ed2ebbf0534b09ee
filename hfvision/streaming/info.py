"""What can be said of a sample without decoding it."""

from typing import Any

import numpy as np

from hfvision.items.index_maps import IndexMap
from hfvision.items.item import Item
from hfvision.items.labels import Label
from hfvision.items.objects import objects_of
from hfvision.items.pictures import Frames


def describe(item: Item[Any] | dict[str, Any]) -> dict[str, Any]:
    """A stage of bags gives the facts themselves."""
    if isinstance(item, dict):
        return item
    target, classes = item.target, item.metainfo.classes if item.metainfo else ()
    facts: dict[str, Any] = {"key": item.key, "image_id": item.image_id, "height": item.size[0], "width": item.size[1]}
    facts |= {} if item.window is None else {"source_key": item.source_key, "window": item.window}
    extras = target.extras.stored if hasattr(target, "extras") else {}
    facts |= {name: value for name, value in extras.items() if not isinstance(value, IndexMap | np.ndarray)}
    if (objects := objects_of(target)) is not None:
        facts |= objects.object_fields() | {"classes": [classes[label] for label in objects.labels]}
    elif item.metainfo and item.metainfo.task == "classification":
        labelled = isinstance(target, Label)
        facts |= {"label": target.label if labelled else None, "classes": [classes[target]] if labelled else []}
    elif isinstance(target, list):
        facts["captions"] = target
    elif isinstance(item.picture, Frames):
        facts["frames"] = len(item.picture.pictures)
    return facts
