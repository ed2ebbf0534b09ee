"""Items: an image, its target and its name. The class of an item names its task."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, SupportsIndex, TypeVar

import numpy as np
import PIL.Image

from hfvision.codecs.decode import encoded_file, native_pixels, upright_pixels
from hfvision.codecs.geo_info import Georeference
from hfvision.data.extras import Extras, LeftBehind, file_raster, wrap_array
from hfvision.data.file_raster import is_tiff_name, link_to, linked_file
from hfvision.data.metainfo import UNKNOWN_PROVENANCE, Metainfo, Provenance
from hfvision.data.raster import ArrayRaster, Frames, Raster, image_raster
from hfvision.data.targets import BoxTarget, MaskTarget, RotatedBoxTarget, check_objects, objects_of, shares_arguments
from hfvision.errors import name_sample
from hfvision.utils import to_numpy
from hfvision.window import Size, Window

Target = TypeVar("Target")
Predictions = TypeVar("Predictions")


class ItemHistory(Protocol):
    """What an item needs of its transforms so far: the size that they end at, and the way back."""

    size: Size

    def to_original(self, predictions: Any) -> Any: ...

    def from_original(self, predictions: Any) -> Any: ...


class Label(int):
    """A class index that also carries further fields. It is an `int` in every other respect.

    Args:
        label: The class, counted from 0.
        extras: Further fields by name. They are kept as the attribute `extras`.
    """

    extras: Extras

    def __new__(cls, label: SupportsIndex, extras: Mapping[str, Any] | None = None) -> Self:
        target = super().__new__(cls, operator.index(label))
        target.extras = Extras(extras)
        return target

    @property
    def label(self) -> int:
        """The class as a plain `int`."""
        return int(self)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed.

        Args:
            **changes: New values for any of the constructor's arguments, such as `label`.
        """
        return type(self)(**{"label": self.label, "extras": self.extras, **changes})


@dataclass(eq=False)
class Deferred(Generic[Target]):
    """A target that is worked out on first use."""

    canvas_size: Size
    resolve: Callable[[], Target]


class Item(Generic[Target]):
    """One sample: an image, its target and its name. It unpacks as `image, target = item`.

    This is the base class. Make one of its subclasses, such as `ImageWithBoxes`, whose name tells the task.

    Args:
        image: An (H, W, C) array of uint8, uint16, int16 or float32, a Pillow image, the bytes of an image file, or the
            `Path` of a TIFF, which is then read in place. Files are read as `metainfo.pixels` says. Pillow images and
            files are turned upright by their EXIF data. An array is not copied, and a transformed item reads it only
            when its pixels are used, so do not write to it before then.
        target: The annotations, of the type that the subclass calls for.
        key: A name that is unique within the split.
        image_id: The id that the source dataset gives to the image.
        metainfo: The class names, the colours and the skeleton of the keypoints.
        history: The geometric transforms so far, which `to_original` undoes. Transforms set it.
        source_key: For a tile, the key of the whole image.
        window: For a tile, its place in the whole image, in pixels.
        extras: Further fields, for an item whose target has no place for them. Transforms do not change them.
        rasters: Further arrays of the image's size, (H, W) or (H, W, C), by name. Geometric transforms move them with
            the image.
        nodata: The value that marks missing pixels, for an image that is given as an array. A file states its own.
        provenance: Which stream the item is from, and which classes its source labels. Streams set it.
    """

    target_type: ClassVar[type] = object
    _repr_png_: ClassVar[Callable[["Item[Any]"], bytes]]  # the notebook preview, which `draw.sheets` sets
    _is_draft: ClassVar[bool] = False  # see transforms/draft.py
    _extras: Mapping[str, Any] = {}
    _rasters: Mapping[str, Raster] = {}
    _pixels: np.ndarray | None = None

    def __init__(
        self,
        image: np.ndarray | PIL.Image.Image | bytes | Path | Raster,
        target: Target | Deferred[Target],
        *,
        key: str = "",
        image_id: int | str | None = None,
        metainfo: Metainfo | None = None,
        history: ItemHistory | None = None,
        source_key: str | None = None,
        window: Window | None = None,
        extras: Mapping[str, Any] | None = None,
        rasters: Mapping[str, Any] | None = None,
        nodata: float | None = None,
        provenance: Provenance = UNKNOWN_PROVENANCE,
    ) -> None:
        self.provenance = provenance
        if extras:
            self._extras = dict(extras)
        self.key = key
        self.image_id = image_id
        self.metainfo = metainfo
        self.history = history
        self._source_key = source_key
        self.window = window
        self.lazy_image = _as_raster(image, key, metainfo, nodata)
        if rasters:
            self._rasters = {name: self._wrap_raster(name, value) for name, value in Extras(rasters).stored.items()}
        self.lazy_target = target if isinstance(target, Deferred) else self._check_target(target)
        if (canvas := getattr(target, "canvas_size", self.size)) != self.size:
            raise ValueError(
                f"Item {key!r}: the image has (height, width) {self.size}, but its target has {canvas}. "
                "Change both with one of hfvision's transforms."
            )

    @property
    def source_key(self) -> str:
        """The key of the whole image if this item is a tile, and otherwise the item's own key."""
        return self.key if self._source_key is None else self._source_key

    @property
    def size(self) -> Size:
        """The image's (height, width) in pixels. Reading it decodes nothing."""
        return self.lazy_image.size

    @property
    def image(self) -> np.ndarray:
        """The (H, W, C) pixels: uint8 RGB, or the file's own bands and dtype with `pixels="native"`.

        They are decoded and transformed on first use. Later transforms start from these pixels.
        """
        if self._pixels is None:
            try:
                self._pixels = self.lazy_image.to_array()
            except Exception as error:
                name_sample(error, self.key, "rendering")
                raise
            self.lazy_image = self.lazy_image.with_values(self._pixels)
        return self._pixels

    @property
    def target(self) -> Target:
        """The annotations. Transforms are applied to them on first use."""
        if isinstance(self.lazy_target, Deferred):
            self.lazy_target = self.lazy_target.resolve()
        return self.lazy_target

    @property
    def extras(self) -> Extras:
        """A read-only mapping of the item's further fields together with those of its target."""
        return Extras(self._extras) | getattr(self.target, "extras", {})

    @property
    def rasters(self) -> Extras:
        """The further rasters by name, including those among the extras of the target and of its instances.

        Each is an (H, W) or (H, W, C) array, which is decoded on first use.
        """
        objects = objects_of(self.target)
        of_objects = {} if objects is None else objects.extras.rasters()
        return Extras(of_objects | self.extras.rasters()) | self._rasters

    @property
    def nodata(self) -> float | None:
        """The pixel value that marks missing data, or None."""
        return self.lazy_image.nodata

    @property
    def level_sizes(self) -> list[Size]:
        """The (height, width) of each pyramid level, from level 0. A transformed item has only one level."""
        image = getattr(self.lazy_image, "decoded_from", None) or self.lazy_image
        return [self.size, *(level.size for level in image.levels)]

    @property
    def georeference(self) -> Georeference | None:
        """The image's place on the ground, as a named tuple `(crs, transform)`, or None.

        `crs` is a text such as "EPSG:32633", or None if the file has no EPSG code. `transform` has the six numbers that
        `rasterio.Affine` takes. The georeference comes from a GeoTIFF and follows tiles and affine transforms. It is
        None after any other transform that moves pixels.
        """
        return place.georeference if (place := self.lazy_image.place) else None

    @property
    def microns_per_pixel(self) -> tuple[float, float] | None:
        """The (width, height) of one pixel in micrometres, after any scaling, or None if the file does not state it."""
        return place.microns if (place := self.lazy_image.place) else None

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed.

        Args:
            **changes: New values for any of the constructor's arguments, such as `image` or `target`.
        """
        if isinstance(image := changes.get("image"), np.ndarray) and not isinstance(self.lazy_image, Frames):
            is_in_place = image.shape[:2] == self.size and changes.get("history", self.history) is self.history
            changes["image"] = self._replacement_image(image, changes.pop("nodata", None), is_in_place)
        return type(self)(**{**self.details(), "image": self.lazy_image, "target": self.lazy_target, **changes})

    def _replacement_image(self, values: np.ndarray, nodata: float | None, is_in_place: bool) -> Raster:
        """Wrap new pixels for the image. They keep its no-data value, and its place if they have not moved."""
        old = self.lazy_image
        if old.kind == "photo" and nodata is None and not (self.metainfo and self.metainfo.pixels == "native"):
            # The result stays an 8-bit photo, since floats from 0 to 255 would be normalised as if they ran to 1.
            return ArrayRaster(values, place=old.place if is_in_place else None)
        nodata = old.nodata if nodata is None and np.can_cast(old.dtype, values.dtype) else nodata
        return image_raster(values, nodata, old.place if is_in_place else None)

    def _wrap_raster(self, name: str, value: Any) -> Raster:
        """Wrap a further array as a raster of the kind that the metainfo states, or else of the likely one."""
        raster = value
        if not isinstance(value, Raster):
            roles = dict(self.metainfo.rasters if self.metainfo else ())
            raster = wrap_array(name, to_numpy(value), self.lazy_image, roles.get(name))
        if raster.size != self.size:
            raise ValueError(
                f"Item {self.key!r}: the image has (height, width) {self.size}, "
                f"but its raster {name!r} has {raster.size}. "
                "Change both with one of hfvision's transforms."
            )
        return raster

    def _with_rasters(self, change: Callable[[str, Raster], Raster]) -> Self:
        """Change each further raster of an item that has just been made, in place, and return the item."""
        if self._rasters:
            self._rasters = {name: change(name, raster) for name, raster in self._rasters.items()}
        return self

    def _moved(self, image: Raster, target: Any, history: ItemHistory | None) -> Self:
        """Return a copy with a transform's image, target and history. Unlike `replace`, it checks nothing."""
        item = object.__new__(type(self))
        item.__dict__ = self.__dict__ | {"lazy_image": image, "lazy_target": target, "history": history}
        item._pixels = None
        return item

    def details(self) -> dict[str, Any]:
        """Return the constructor's arguments other than the image and the target."""
        details: dict[str, Any] = {
            "key": self.key,
            "source_key": self._source_key,
            "image_id": self.image_id,
            "provenance": self.provenance,
            "metainfo": self.metainfo,
            "history": self.history,
            "window": self.window,
        }
        if self._extras:
            details["extras"] = self._extras
        if self._rasters:
            details["rasters"] = self._rasters
        return details

    def to_original(self, predictions: Predictions) -> Predictions:
        """Map predictions from this item's pixels to those of the image before any tiling or transform.

        Args:
            predictions: (N, 4) xyxy or (N, 5) xyxyr boxes, a target, or a dict. In a dict, `boxes`, `masks`,
                `keypoints` and `semantic` are mapped and the other entries are kept.

        Returns:
            The predictions in the same form and order. Arrays give arrays, and tensors give tensors.
        """
        history = self._known_history()
        return predictions if history is None else history.to_original(predictions)

    def from_original(self, predictions: Predictions) -> Predictions:
        """Map predictions from the pixels of the original image to this item's. It is the inverse of `to_original`.

        Args:
            predictions: In any form that `to_original` takes.

        Returns:
            The predictions in the same form. A target loses the objects that the item does not show. Boxes in an array
            or a dict keep their rows, and have no area then.

        Example:
            ```python
            item = hfvision.ImageWithLabel(np.zeros((40, 100, 3), np.uint8), None)
            weak, strong = T.Resize((20, 50))(item), T.RandomHorizontalFlip(p=1)(item)
            strong.from_original(weak.to_original(np.array([[5, 2, 20, 12]])))  # [[60, 4, 90, 24]]
            ```
        """
        history = self._known_history()
        return predictions if history is None else history.from_original(predictions)

    def _known_history(self) -> ItemHistory | None:
        if self.history is not None and self.history.size != self.size:
            raise ValueError(
                f"A function has resized {self.key!r} in a way that is not known, so there is no way back."
            )
        return self.history

    def __iter__(self) -> Iterator[Any]:
        yield self.image
        yield self.target

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.key!r}, size={self.size}>"

    def _check_target(self, target: Any) -> Target:
        if not isinstance(target, self.target_type):
            raise TypeError(
                f"The target of {type(self).__name__} is a {self.target_type.__name__}, not {type(target).__name__}."
            )
        if (objects := objects_of(target)) is not None and not objects._is_stored:
            check_objects([objects], [self.key])
        return target  # type: ignore[return-value]


@shares_arguments(Item, "target")
class ImageWithBoxes(Item[BoxTarget]):
    """An item for detection, instance segmentation and keypoints. It takes all the arguments of `Item`.

    Args:
        target: A `BoxTarget` whose `canvas_size` is the image's size.

    Example:
        ```python
        target = hfvision.BoxTarget([[10, 5, 40, 25]], labels=[0], canvas_size=(40, 100))
        item = hfvision.ImageWithBoxes(np.zeros((40, 100, 3), np.uint8), target, key="first")
        T.RandomHorizontalFlip(p=1)(item).target.boxes  # [[60, 5, 90, 25]]
        ```
    """

    target_type = BoxTarget


@shares_arguments(Item, "target")
class ImageWithRotatedBoxes(Item[RotatedBoxTarget]):
    """An item for the detection of oriented objects. It takes all the arguments of `Item`.

    Args:
        target: A `RotatedBoxTarget` whose `canvas_size` is the image's size.
    """

    target_type = RotatedBoxTarget


@shares_arguments(Item, "target")
class ImageWithMasks(Item[MaskTarget]):
    """An item for semantic segmentation, with or without instances. It takes all the arguments of `Item`.

    Args:
        target: A `MaskTarget` of the image's size.
    """

    target_type = MaskTarget


@shares_arguments(Item, "target")
class ImageWithLabel(Item[Label | None]):
    """An item for classification. It takes all the arguments of `Item`.

    Args:
        target: The class from 0, as an `int` or a `Label`, or None for an unlabelled image.
    """

    target_type = Label

    def _check_target(self, target: Any) -> Label | None:
        if target is None:
            return None
        label = target if isinstance(target, Label) or not hasattr(target, "__index__") else Label(target)
        super()._check_target(label)
        return _with_label_rasters(label, self) if label.extras else label


def _with_label_rasters(label: Label, item: Item[Any]) -> Label:
    """Wrap the label's arrays of the image's size as rasters. Unlike other targets, it does not know that size."""
    # The label stays valid when a function resizes the image, so only the use of a raster is refused.
    extras = label.extras.wrap_rasters(item.size).map_rasters(
        lambda name, raster: raster if raster.size == item.size else LeftBehind(name, item.key, item.size)
    )
    return label.replace(extras=extras)


@shares_arguments(Item, "target")
class ImageWithLabels(Item[np.ndarray]):
    """An item for multi-label classification. It takes all the arguments of `Item`.

    Args:
        target: The classes that the image has, from 0. They are kept as a sorted (N,) int64 array.
    """

    target_type = np.ndarray

    def _check_target(self, target: Any) -> np.ndarray:
        labels = to_numpy(sorted(target) if isinstance(target, set | frozenset) else target)
        if labels.ndim != 1 or (labels.size and (labels.dtype.kind not in "iu" or labels.min() < 0)):
            raise TypeError(f"The target of ImageWithLabels is a list of labels from 0, not {target!r:.80}.")
        return np.unique(labels.astype(np.int64))


@shares_arguments(Item, "target")
class ImageWithValues(Item[np.ndarray]):
    """An item for regression. It takes all the arguments of `Item`.

    Args:
        target: One number or D numbers. They are kept as a float32 array of shape () or (D,).
    """

    target_type = np.ndarray

    def _check_target(self, target: Any) -> np.ndarray:
        values = to_numpy(target)
        if values.ndim > 1 or values.dtype.kind not in "biuf":
            raise TypeError(f"The target of ImageWithValues is a number or a list of numbers, not {target!r:.80}.")
        return values.astype(np.float32)


class ImageWithSoftLabels(ImageWithValues):
    """An item mixed from labelled images. The target is the (classes,) float32 share of each class."""


@shares_arguments(Item, "target")
class ImageWithCaptions(Item[list[str]]):
    """An item for captioning. It takes all the arguments of `Item`.

    Args:
        target: A list of strings.
    """

    target_type = list


class Clip(Item[Any]):
    """A sequence of frames. A random transform draws its parameters once and applies them to every frame.

    Args:
        image: A (T, H, W, C) array, or a list of images of one size.
        target: Always None. A `ClipWithTargets` has annotations.
        **details: The keyword arguments of `Item`, such as `key`.
    """

    target_type: ClassVar[type] = type(None)

    def __init__(
        self,
        image: np.ndarray | Iterable[np.ndarray | PIL.Image.Image | bytes | Path | Raster] | Frames,
        target: Sequence[object] | None = None,
        **details: Any,
    ) -> None:
        if not isinstance(image, Frames):
            key = details.get("key", "")
            nodata = details.pop("nodata", None)
            image = Frames([_as_raster(frame, key, details.get("metainfo"), nodata) for frame in image])
        super().__init__(image, target, **details)

    @property
    def frames(self) -> np.ndarray:
        """The (T, H, W, C) frames. This is the same array as `image`."""
        return self.image


class FrameTargets(list[Any]):
    """The targets of a clip's frames, which share a canvas."""

    def __init__(self, targets: Iterable[Any], canvas_size: Size) -> None:
        super().__init__(targets)
        self.canvas_size = canvas_size


class ClipWithTargets(Clip):
    """A clip with a target for each frame, as `Stream.clips` gives it. They all follow its transforms.

    Args:
        image: A (T, H, W, C) array, or a list of images of one size.
        target: A list of T box targets, mask targets or labels.
        **details: The keyword arguments of `Item`, such as `key`.
    """

    target_type = FrameTargets

    def _check_target(self, target: Any) -> FrameTargets:
        if not isinstance(target, list | tuple) or len(target) != self.lazy_image.shape[0]:
            raise TypeError(f"The target of clip {self.key!r} is a list with one target for each frame.")
        targets = [self._check_frame_target(frame_target) for frame_target in target]
        kinds = {Label if frame_target is None else type(frame_target) for frame_target in targets}
        if len(kinds) > 1 or not kinds <= {Label, BoxTarget, RotatedBoxTarget, MaskTarget}:
            raise TypeError(f"The frames of clip {self.key!r} need all box targets, all mask targets or all labels.")
        return FrameTargets(targets, self.size)

    def _check_frame_target(self, target: Any) -> Any:
        if isinstance(target, Label):
            return _with_label_rasters(target, self) if target.extras else target
        if isinstance(target, int | np.integer):
            return Label(target)
        if (canvas := getattr(target, "canvas_size", self.size)) != self.size:
            raise ValueError(f"Clip {self.key!r} has (height, width) {self.size}, but a target has {canvas}.")
        if (objects := objects_of(target)) is not None and not objects._is_stored:
            check_objects([objects], [self.key])
        return target


def _as_raster(image: object, key: str, metainfo: Metainfo | None, nodata: float | None) -> Raster:
    if isinstance(image, np.ndarray):
        return image_raster(image, nodata)
    if nodata is not None:
        raise TypeError(f"Item {key!r}: nodata is for an image that is given as an array.")
    if isinstance(image, Raster):
        return image
    pixels = metainfo.pixels if metainfo else "rgb"
    if isinstance(image, PIL.Image.Image):
        return image_raster(native_pixels(image)) if pixels == "native" else ArrayRaster(upright_pixels(image))
    if isinstance(image, bytes):
        return file_raster(encoded_file(image, f"The image of item {key!r}", pixels == "native"), "image", pixels)
    if isinstance(image, Path) and is_tiff_name(image):
        return file_raster(linked_file(link_to(image)[0]), "image", pixels)
    raise TypeError(
        "An image is a NumPy array, a Pillow image, the bytes of a file or the Path of a TIFF, not "
        f"{type(image).__name__}."
    )
