"""Items: an image, its target and its name. The class of an item names its task."""

import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, SupportsIndex, TypeVar

import numpy as np
import PIL.Image

from hfvision.codecs.decoding import upright_pixels
from hfvision.codecs.native import native_pixels
from hfvision.codecs.opening import encoded_file
from hfvision.codecs.places import Georeference
from hfvision.errors import name_sample
from hfvision.items.extras import Extras
from hfvision.items.further_rasters import array_raster, file_raster, likely_role, storable_values
from hfvision.items.linked import is_tiff_name, link_to, linked_file
from hfvision.items.metainfo import Metainfo
from hfvision.items.objects import BoxTarget, RotatedBoxTarget
from hfvision.items.rasters import ArrayRaster, Frames, Raster, image_raster
from hfvision.items.semantic import MaskTarget
from hfvision.items.tensors import to_numpy
from hfvision.window import Size, Window

if TYPE_CHECKING:
    from hfvision.pipeline.history import History

Target = TypeVar("Target")


class Label(int):
    """A class, counted from 0. It is an int that also carries the dataset's further fields, as `extras`."""

    extras: Extras

    def __new__(cls, label: SupportsIndex, extras: Mapping[str, Any] | None = None) -> Self:
        target = super().__new__(cls, operator.index(label))
        target.extras = Extras(extras)
        return target

    @property
    def label(self) -> int:
        """As a plain int."""
        return int(self)

    def replace(self, **changes: Any) -> Self:
        """A copy with another `label` or other `extras`."""
        return type(self)(**{"label": self.label, "extras": self.extras, **changes})


@dataclass(eq=False)
class Deferred(Generic[Target]):
    """A target that is worked out on first use."""

    canvas_size: Size
    resolve: Callable[[], Target]


class Item(Generic[Target]):
    """One sample, and the base of every class of item. It unpacks as `image, target = item`.

    Args:
        image: An (H, W, C) array of uint8, uint16, int16 or float32 (not copied), a Pillow image, the bytes of an image
            file, or the Path of a TIFF, which is then read in place. Files are read as `metainfo.pixels` says.
        target: What the item's class calls for.
        key: Names the sample within its split.
        image_id: The source's id for the image.
        metainfo: Class names and colours, and the skeleton of keypoints.
        history: Set by transforms.
        source_key, window: For a tile, the key of the whole image and the tile's place in it.
        extras: Further fields, for an item whose target has no place for them. They do not follow the transforms.
        rasters: Further arrays of the image's size, (H, W) or (H, W, C), by name. They follow its geometry.
        nodata: The value of the pixels of an array that hold nothing. A file states its own.
    """

    target_type: ClassVar[type] = object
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
        history: "History | None" = None,
        source_key: str | None = None,
        window: Window | None = None,
        extras: Mapping[str, Any] | None = None,
        rasters: Mapping[str, Any] | None = None,
        nodata: float | None = None,
    ) -> None:
        if extras:
            self._extras = dict(extras)
        self.key = key
        self.image_id = image_id
        self.metainfo = metainfo
        self.history = history
        self._source_key, self.window = source_key, window
        self.lazy_image = _as_raster(image, key, metainfo, nodata)
        if rasters:
            self._rasters = {name: self._further_raster(name, value) for name, value in Extras(rasters).stored.items()}
        self.lazy_target = target if isinstance(target, Deferred) else self._checked(target)
        if (canvas := getattr(target, "canvas_size", self.size)) != self.size:
            raise ValueError(
                f"Item {key!r}: the image has (height, width) {self.size}, but its target has {canvas}. "
                "Change both with one of hfvision's transforms."
            )

    @property
    def source_key(self) -> str:
        """For a tile, the key of the whole image. Otherwise the item's own."""
        return self.key if self._source_key is None else self._source_key

    @property
    def size(self) -> Size:
        """(height, width), known without decoding."""
        return self.lazy_image.size

    @property
    def image(self) -> np.ndarray:
        """(H, W, C), made on first use: uint8 RGB unless its pixels are native. Later transforms start from these."""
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
        """Of the kind that the item's class calls for, moved by the transforms on first use."""
        if isinstance(self.lazy_target, Deferred):
            self.lazy_target = self.lazy_target.resolve()
        return self.lazy_target

    @property
    def extras(self) -> Extras:
        """The item's own further fields, with those of its target."""
        return Extras(self._extras) | getattr(self.target, "extras", {})

    @property
    def rasters(self) -> Extras:
        """Its further rasters, and any among its target's extras, by name: (H, W) or (H, W, C), made on first use."""
        return Extras(self.extras.rasters()) | self._rasters

    @property
    def nodata(self) -> float | None:
        """The value of the image's pixels that hold nothing, if it has one."""
        return self.lazy_image.nodata

    @property
    def level_sizes(self) -> list[Size]:
        """(height, width) at each level of its file, from level 0. After a transform there is only that one."""
        return [self.size, *(level.size for level in self.lazy_image.levels)]

    @property
    def georeference(self) -> Georeference | None:
        """Where the image lies as it is now. None unless it is from a GeoTIFF, and only affine steps have moved it."""
        return place.georeference if (place := self.lazy_image.place) else None

    @property
    def microns_per_pixel(self) -> tuple[float, float] | None:
        """The width and the height of one of its pixels as they are now, if its file tells."""
        return place.microns if (place := self.lazy_image.place) else None

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for some of the constructor's arguments."""
        if isinstance(image := changes.get("image"), np.ndarray) and not isinstance(self.lazy_image, Frames):
            is_in_place = image.shape[:2] == self.size and changes.get("history", self.history) is self.history
            changes["image"] = self._successor(image, changes.pop("nodata", None), is_in_place)
        return type(self)(**{**self.details(), "image": self.lazy_image, "target": self.lazy_target, **changes})

    def _successor(self, values: np.ndarray, nodata: float | None, is_in_place: bool) -> Raster:
        old = self.lazy_image
        if old.kind == "photo" and nodata is None and not (self.metainfo and self.metainfo.pixels == "native"):
            # Floats from 0 to 255, say, would be normalised as if they ran from 0 to 1.
            return ArrayRaster(values, place=old.place if is_in_place else None)
        nodata = old.nodata if nodata is None and np.can_cast(old.dtype, values.dtype) else nodata
        return image_raster(values, nodata, old.place if is_in_place else None)

    def _further_raster(self, name: str, value: Any) -> Raster:
        if not isinstance(raster := value, Raster):
            values, image = storable_values(to_numpy(value), name), self.lazy_image
            role = dict(self.metainfo.rasters if self.metainfo else ()).get(name)
            layout = np.atleast_3d(values).shape[2], values.dtype
            role = role or likely_role(name, layout, (image.channels, image.dtype))
            raster = array_raster(
                values, role, image.nodata if role != "image" or values.dtype == image.dtype else None
            )
        if raster.size != self.size:
            raise ValueError(
                f"Item {self.key!r}: the image has (height, width) {self.size}, "
                f"but its raster {name!r} has {raster.size}. "
                "Change both with one of hfvision's transforms."
            )
        return raster

    def _with_rasters(self, change: Callable[[str, Raster], Raster]) -> Self:
        """For an item that has just been made: changes each of its own further rasters, and gives the item."""
        if self._rasters:
            self._rasters = {name: change(name, raster) for name, raster in self._rasters.items()}
        return self

    def _moved(self, image: Raster, target: Any, history: "History | None") -> Self:
        """As `replace`, for values that a transform has made to fit."""
        item = object.__new__(type(self))
        item.__dict__ = self.__dict__ | {"lazy_image": image, "lazy_target": target, "history": history}
        item._pixels = None
        return item

    def details(self) -> dict[str, Any]:
        """The constructor's arguments beside image and target."""
        names = {"key": self.key, "source_key": self._source_key, "image_id": self.image_id}
        extras: dict[str, Any] = {"extras": self._extras} if self._extras else {}
        extras |= {"rasters": self._rasters} if self._rasters else {}
        return names | {"metainfo": self.metainfo, "history": self.history, "window": self.window} | extras

    def to_original(self, predictions: Any) -> Any:
        """Map what a model found in this image back to the picture as it was before any transform.

        `predictions` is (N, 4) xyxy or (N, 5) xyxyr boxes, a target, or a dict in which `boxes`, `masks`, `keypoints`
        and `semantic` are mapped and all else stays. Arrays give arrays and tensors tensors, in the same order.
        """
        if self.history is not None and self.history.size != self.size:
            raise ValueError(
                f"A function has resized {self.key!r} in a way that is not known, so there is no way back."
            )
        return predictions if self.history is None else self.history.to_original(predictions)

    def _repr_png_(self) -> bytes:
        """What a notebook shows."""
        from hfvision.draw.sheets import preview_png

        return preview_png(self)

    def __iter__(self) -> Iterator[Any]:
        yield self.image
        yield self.target

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.key!r}, size={self.size}>"

    def _checked(self, target: Any) -> Target:
        if not isinstance(target, self.target_type):
            raise TypeError(
                f"The target of {type(self).__name__} is a {self.target_type.__name__}, not {type(target).__name__}."
            )
        return target  # type: ignore[return-value]


class ImageWithBoxes(Item[BoxTarget]):
    """For detection, instance segmentation and keypoints."""

    target_type = BoxTarget


class ImageWithRotatedBoxes(Item[RotatedBoxTarget]):
    """For the detection of oriented objects."""

    target_type = RotatedBoxTarget


class ImageWithMasks(Item[MaskTarget]):
    """For semantic segmentation, with or without instances."""

    target_type = MaskTarget


class ImageWithLabel(Item[Label | None]):
    """For classification. The target is a class, or None where the image has no label."""

    target_type = Label

    def _checked(self, target: Any) -> Label | None:
        if target is None:
            return None
        label = target if isinstance(target, Label) or not hasattr(target, "__index__") else Label(target)
        super()._checked(label)
        if not label.extras:
            return label
        # The class holds whatever a function does to the image. A raster that no longer fits does not.
        extras = label.extras.on_canvas(self.size)
        misfits = [name for name, raster in extras.rasters().items() if raster.size != self.size]
        for name in misfits:
            warnings.warn(
                f"The extra {name!r} is left out, as the image was given another size without it. To keep it, resize "
                "with one of hfvision's transforms.",
                stacklevel=1,
            )
        return label.replace(extras={name: value for name, value in extras.stored.items() if name not in misfits})


class ImageWithLabels(Item[np.ndarray]):
    """For multi-label classification. The target is the (N,) int64 classes that the image has, rising."""

    target_type = np.ndarray

    def _checked(self, target: Any) -> np.ndarray:
        labels = to_numpy(sorted(target) if isinstance(target, set | frozenset) else target)
        if labels.ndim != 1 or (labels.size and (labels.dtype.kind not in "iu" or labels.min() < 0)):
            raise TypeError(f"The target of ImageWithLabels is a list of labels from 0, not {target!r:.80}.")
        return np.unique(labels.astype(np.int64))


class ImageWithValues(Item[np.ndarray]):
    """For regression. The target is a float32 array: one number, of shape (), or (D,) numbers."""

    target_type = np.ndarray

    def _checked(self, target: Any) -> np.ndarray:
        values = to_numpy(target)
        if values.ndim > 1 or values.dtype.kind not in "biuf":
            raise TypeError(f"The target of ImageWithValues is a number or a list of numbers, not {target!r:.80}.")
        return values.astype(np.float32)


class ImageWithSoftLabels(ImageWithValues):
    """What mixing makes of labelled images. The target is the (classes,) float32 share of each class."""


class ImageWithCaptions(Item[list[str]]):
    """For captioning. The target is a list of strings."""

    target_type = list


class Clip(Item[None]):
    """Frames that all get the same draw of each transform. `image` is (T, H, W, C), and there is no target."""

    target_type = type(None)

    def __init__(self, image: Any, target: None = None, **details: Any) -> None:
        if not isinstance(image, Frames):
            facts = details.get("key", ""), details.get("metainfo"), details.pop("nodata", None)
            image = Frames([_as_raster(frame, *facts) for frame in image])
        super().__init__(image, target, **details)

    @property
    def frames(self) -> np.ndarray:
        """(T, H, W, C) uint8, the same as `image`."""
        return self.image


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
