"""What the labels of a dataset mean, where a sample comes from, and what its source's annotations cover."""

import colorsys
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

Color = tuple[int, int, int]
FlipPairs = tuple[tuple[int, int], ...]
Pixels = Literal["rgb", "native"]
RasterRole = Literal["image", "continuous", "depth", "labels"]

IGNORE_INDEX = 255


class Metainfo(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a dataset's labels mean. Streams, items and shards all carry it.

    It is immutable. Each attribute is also a keyword argument.

    Attributes:
        task: The task, such as "detection", "segmentation" or "classification". It decides the class of the items.
        classes: The class names. Label i is `classes[i]`.
        palette: The RGB colour of each class, from 0 to 255.
        category_ids: The id that the source files give to each class.
        reduce_zero_label: Whether the source's value 0 was ignored and the other values were lowered by 1. This has
            already been applied to the labels.
        label_map: The mapping of values that was applied after `reduce_zero_label`, or None.
        ignore_index: The value of mask pixels that have no class.
        keypoint_names: The name of each keypoint.
        skeleton: The pairs of keypoints that a drawing joins, counted from 0.
        flip_pairs: The pairs of keypoints that a flip swaps, counted from 0.
        unknown: Lists "category_ids" or "flip_pairs" if that field is empty because it was lost or never stated. Code
            that needs the field then warns or raises.
        things: In a panoptic dataset, the names of the classes whose segments are objects. The other classes are stuff,
            such as sky or road.
        frequencies: For LVIS, pairs of "rare", "common" or "frequent" and the names of those classes.
        pixels: "rgb" reads images as 8-bit RGB. "native" keeps the bands and the dtype of their files.
        rasters: Pairs of a further raster's name and its kind: "image", "continuous", "depth" or "labels".

    Example:
        ```python
        metainfo = hfvision.Metainfo(task="classification", classes=("cat", "dog"))
        item = hfvision.ImageWithLabel(np.zeros((32, 32, 3), np.uint8), 1, metainfo=metainfo)
        ```
    """

    task: str = "detection"
    classes: tuple[str, ...] = ()
    palette: tuple[Color, ...] = ()
    category_ids: tuple[int | str, ...] = ()
    reduce_zero_label: bool = False
    label_map: dict[int, int] | None = None
    ignore_index: int = IGNORE_INDEX
    keypoint_names: tuple[str, ...] = ()
    skeleton: FlipPairs = ()
    flip_pairs: FlipPairs = ()
    unknown: tuple[str, ...] = ()
    things: tuple[str, ...] = ()
    pixels: Pixels = "rgb"
    rasters: tuple[tuple[str, RasterRole], ...] = ()
    frequencies: tuple[tuple[str, tuple[str, ...]], ...] = ()

    def __post_init__(self) -> None:
        # msgspec omits a default only if it is the same object, and an unpickled copy must give the same JSON.
        msgspec.structs.force_setattr(self, "pixels", sys.intern(self.pixels))


TRIMAP = Metainfo(
    task="segmentation",
    classes=("pet", "background", "border"),
    palette=((230, 120, 30), (40, 40, 40), (240, 240, 240)),
    reduce_zero_label=True,
)
"""The classes of the semantic mask that a trimap's values 1, 2 and 3 become."""


def with_classes(task: str, classes: Iterable[str], palette: Iterable[Color] = (), **facts: Any) -> Metainfo:
    """Make a `Metainfo` with these classes. Those that `palette` does not reach get distinct colours."""
    names = tuple(classes)
    given = tuple(palette)
    colors = tuple(given[label] if label < len(given) else distinct_color(label) for label in range(len(names)))
    return Metainfo(task=task, classes=names, palette=colors, **facts)


def with_pixels(metainfo: Metainfo, pixels: Pixels | None, source: object) -> Metainfo:
    """Return the metainfo with which to read `source` as `pixels`. Files stored for RGB still have all their bands."""
    if pixels == "rgb" and metainfo.pixels == "native":
        raise ValueError(
            f'{source} has native pixels. For 8-bit RGB, choose three with bands= and map Rescale(dtype="uint8").'
        )
    return metainfo if pixels is None else msgspec.structs.replace(metainfo, pixels=pixels)


def hex_colors(text: str) -> tuple[Color, ...]:
    """Parse colours that are written as words such as 804080."""
    return tuple((red, green, blue) for red, green, blue in map(bytes.fromhex, text.split()))


def distinct_color(label: int) -> Color:
    """Pick a colour for a class that has none. Golden-ratio steps keep neighbouring hues apart."""
    red, green, blue = colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.85 - 0.2 * (label % 3), 1 - 0.2 * (label % 2))
    return round(red * 255), round(green * 255), round(blue * 255)


IGNORED_REGION = "ignored region"
"""VisDrone's class for the areas that nobody has annotated."""


class Provenance(NamedTuple):
    """What a stream knows about a sample beside its target. Classes are given by name.

    Attributes:
        dataset: A checksum of the stored rows, which tells images of one key apart.
        source: The number of the sample's stream in a `concat` or `mix`.
        known_classes: The classes that the source labels in this image, or None for all.
        partial_classes: Those of which only some objects are labelled. It is None unless the source is federated.
        ignored_regions: The xyxy boxes, in the original image's pixels, in which nothing is labelled.
    """

    dataset: int = 0
    source: int = 0
    known_classes: tuple[str, ...] | None = None
    partial_classes: tuple[str, ...] | None = None
    ignored_regions: tuple[Sequence[float], ...] = ()

    def of_row(self, row: Mapping[str, Any], metainfo: Metainfo, scale: float) -> "Provenance":
        """Add what a stored row tells. `scale` is the width of the original image over the stored one."""
        objects = row.get("objects")
        if objects is not None and "neg_category_ids" in row and metainfo.category_ids:
            name_of = dict(zip(metainfo.category_ids, metainfo.classes, strict=True))
            absent, partial = (
                tuple(name_of[number] for number in row.get(column, ()) if number in name_of)
                for column in ("neg_category_ids", "not_exhaustive_category_ids")
            )
            present = (metainfo.classes[label] for label in objects["category"])
            return self._replace(known_classes=tuple(dict.fromkeys((*present, *absent))), partial_classes=partial)
        if objects is not None and metainfo.classes[:1] == (IGNORED_REGION,):
            xywh = np.reshape(objects["bbox"], (-1, 4))[np.equal(objects["category"], 0)] * scale
            return self._replace(ignored_regions=tuple(np.hstack((xywh[:, :2], xywh[:, :2] + xywh[:, 2:])).tolist()))
        return self

    def renamed(self, classes: Sequence[str], new_names: Mapping[str, str | None]) -> "Provenance":
        """Follow a renaming of the `classes`. A merged class is known only if all its parts are."""

        def rename(names: Iterable[str]) -> dict[str, None]:
            return dict.fromkeys(new for name in names if (new := new_names.get(name, name)))

        if self.known_classes is None:
            return self
        unknown = rename(set(classes).difference(self.known_classes))
        known = rename(self.known_classes)
        if self.partial_classes is None:
            return self._replace(known_classes=tuple(name for name in known if name not in unknown))
        # A federated image must keep the classes of its objects, and so has some of them only in part.
        partial = (*rename(self.partial_classes), *(name for name in known if name in unknown))
        return self._replace(known_classes=tuple(known), partial_classes=partial)

    def mixed_with(self, others: Iterable["Provenance"]) -> "Provenance":
        """Return the provenance of a mixed image, in which a class is known only if it is in all parts."""
        lists = [part.known_classes for part in (self, *others) if part.known_classes is not None]
        if not lists or lists.count(self.known_classes or ()) == len(lists):
            return self
        return self._replace(known_classes=tuple(sorted(set(lists[0]).intersection(*lists))))


UNKNOWN_PROVENANCE = Provenance()
