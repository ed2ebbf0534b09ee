"""The kind of target for each task, and the ways to find it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo
from hfvision.data.raster import Raster
from hfvision.errors import DataError, choices
from hfvision.shards.schema import Row
from hfvision.targets.bags import Bag, Bags
from hfvision.targets.base import TargetKind, sample_extras
from hfvision.targets.clips import Clips
from hfvision.targets.detection import Detection, RotatedDetection
from hfvision.targets.segmentation import Segmentation
from hfvision.targets.whole_image import Captioning, Classification, Regression, SoftLabels, Tagging, Video


class ViewSet(dict[str, Item[Any] | list[Item[Any]]]):
    """Several views of one image: an item or a list of items for each name. It is no item itself."""

    def by_place(self) -> dict[tuple[str, int | None], Item[Any]]:
        """Return each item under its name and its index in a list, or None if it is in no list."""
        items: dict[tuple[str, int | None], Item[Any]] = {}
        for name, view in self.items():
            if isinstance(view, list):
                items |= {(name, number): item for number, item in enumerate(view)}
            else:
                items[name, None] = view
        return items


class Views(TargetKind):
    item_class = ViewSet
    column = "image"


KINDS: dict[str, TargetKind] = {
    "detection": Detection(),
    "classification": Classification(),
    "segmentation": Segmentation(),
    "rotated_detection": RotatedDetection(),
    "captioning": Captioning(),
    "multilabel": Tagging(),
    "soft_labels": SoftLabels(),
    "regression": Regression(),
    "clips": Clips([Detection(), RotatedDetection(), Segmentation(), Classification()]),
    "video": Video(),
    "views": Views(),
    "bags": Bags(),
}


def from_user(sample: Any, key: str | None = None) -> Any:
    """Wrap a mapping that has the field `X` as a `Bag`. Return any other sample as it is."""
    is_bag = not isinstance(sample, (Item, ViewSet)) and isinstance(sample, Mapping) and "X" in list(sample.keys())
    return Bag(key, sample) if is_bag else sample


def for_user(sample: Any) -> Any:
    """Unwrap a `Bag` to its TensorDict. Return any other sample as it is."""
    return sample.tensors() if isinstance(sample, Bag) else sample


def task_kind(metainfo: Metainfo) -> TargetKind:
    if metainfo.task not in KINDS:
        raise DataError(f"This hfvision knows no task {metainfo.task!r}. Upgrade it. {choices(metainfo.task, KINDS)}")
    return KINDS[metainfo.task]


def find_kind(sample: object) -> TargetKind | None:
    for kind in KINDS.values():
        if isinstance(sample, kind.item_class):
            return kind
    return None


def sample_kind(sample: object, refusal: str = "hfvision's transforms cannot serve") -> TargetKind:
    if kind := find_kind(sample):
        return kind
    known = ", ".join(kind.item_class.__name__ for kind in KINDS.values() if kind.gives_items)
    raise TypeError(f"{refusal} a {type(sample).__name__}. Use one of these items: {known}.")


def geometric_kind(target: object) -> TargetKind | None:
    """Return the kind of a target that comes without its item, or None unless it has places in the image."""
    kinds = (kind for kind in KINDS.values() if kind.has_geometry)
    return next((kind for kind in kinds if isinstance(target, kind.item_class.target_type)), None)


def with_target(item: Item[Any], target: Any) -> Item[Any]:
    """Return the item with another target, as the class of item that this target calls for."""
    if not isinstance(target, item.target_type) and (kind := geometric_kind(target)):
        return kind.item_class(item.lazy_image, target, **item.details())
    return item.replace(target=target)


def to_row(item: Item[Any]) -> Row:
    """Convert an item to a row like the stored ones, with arrays for its images. It shares no memory with tiles."""
    kind = sample_kind(item, "There is no row for")
    image = np.require(item.image, requirements=("C", "W", "O"))
    row: Row = {"key": item.key, "image": image, "height": item.size[0], "width": item.size[1]}
    if item.image_id is not None:
        row["image_id"] = item.image_id
    if item.window is not None:
        row |= {"source_key": item.source_key, "window": item.window._asdict()}
    row |= kind.columns(item)
    if "frames" in row:
        frames = image.copy()
        row |= {"image": frames[0], "frames": frames}
    for name, value in (sample_extras(item) | dict(item._rasters)).items():
        row.setdefault(name, value)
    return {name: value.to_plane().copy() if isinstance(value, Raster) else value for name, value in row.items()}


def is_picture(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in (np.uint8, np.uint16) and value.ndim > 1


class _Marked(np.ndarray):
    hfvision_metainfo: Metainfo | None = None


def marked_pixels(pixels: np.ndarray, metainfo: Metainfo | None) -> np.ndarray:
    """Return a plain view of pixels whose base holds the metainfo, since `datasets` hands rows on as bare dicts."""
    base = pixels.view(_Marked).view(_Marked)  # NumPy would skip a single view as a base
    base.hfvision_metainfo = metainfo
    return base.view(np.ndarray)


def marked_metainfo(pixels: Any) -> Metainfo | None:
    """Return the metainfo of what `marked_pixels` gave, or of the tensor that a format made of it."""
    return getattr(pixels.base if isinstance(pixels, np.ndarray) else pixels, "hfvision_metainfo", None)


def sample_info(sample: object) -> dict[str, Any]:
    return sample_kind(sample).info(sample)
