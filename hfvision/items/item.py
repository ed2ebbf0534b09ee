"""Items: an image, its target and its name. The class of an item names its task."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import PIL.Image

from hfvision.items.metainfo import Metainfo
from hfvision.items.pictures import ArrayPicture, EncodedPicture, Picture, rgb_pixels
from hfvision.items.targets import BoxTarget
from hfvision.items.window import Size

Target = TypeVar("Target")


class Deferred(ABC, Generic[Target]):
    """A target that is worked out on first use."""

    @abstractmethod
    def resolve(self) -> Target: ...


class Item(Generic[Target]):
    """One sample. It unpacks as `image, target = item`.

    Args:
        image: An (H, W, C) uint8 array (not copied), a Pillow image, or the bytes of an image file.
        target: What the item's class calls for.
        key: Names the sample within its split.
        image_id: The source's id for the image.
    """

    target_type: ClassVar[type] = object

    def __init__(
        self,
        image: np.ndarray | PIL.Image.Image | bytes | Picture,
        target: Target | Deferred[Target],
        *,
        key: str = "",
        image_id: int | str | None = None,
        metainfo: Metainfo | None = None,
    ) -> None:
        self.key = key
        self.image_id = image_id
        self.metainfo = metainfo
        self.picture = _as_picture(image, key)
        self.lazy_target = target
        if not isinstance(target, Deferred):
            self._check(target)

    @property
    def size(self) -> Size:
        """(height, width), known without decoding."""
        return self.picture.size

    @property
    def image(self) -> np.ndarray:
        """(H, W, C) uint8 RGB, made on first use. Later transforms start from these pixels."""
        pixels = self.picture.to_array()
        self.picture = ArrayPicture(pixels)
        return pixels

    @property
    def target(self) -> Target:
        if isinstance(self.lazy_target, Deferred):
            self.lazy_target = self.lazy_target.resolve()
        return self.lazy_target

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for some of the constructor's arguments."""
        fields = {"key": self.key, "image_id": self.image_id, "metainfo": self.metainfo}
        return type(self)(**{**fields, "image": self.picture, "target": self.lazy_target, **changes})

    def __iter__(self) -> Iterator[Any]:
        yield self.image
        yield self.target

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.key!r}, size={self.size}>"

    def _check(self, target: object) -> None:
        if not isinstance(target, self.target_type):
            raise TypeError(
                f"The target of {type(self).__name__} is a {self.target_type.__name__}, not {type(target).__name__}."
            )
        canvas = getattr(target, "canvas_size", self.size)
        if canvas != self.size:
            raise ValueError(
                f"Item {self.key!r}: the image has (height, width) {self.size}, but its target has {canvas}. "
                "Change both with one of hfvision's transforms."
            )


class ImageWithBoxes(Item[BoxTarget]):
    """For detection and instance segmentation."""

    target_type = BoxTarget


def _as_picture(image: object, key: str) -> Picture:
    if isinstance(image, Picture):
        return image
    if isinstance(image, np.ndarray):
        return ArrayPicture(image)
    if isinstance(image, PIL.Image.Image):
        return ArrayPicture(rgb_pixels(image))
    if isinstance(image, bytes):
        return EncodedPicture.from_bytes(image, f"The image of item {key!r}")
    raise TypeError(f"An image is a NumPy array, a Pillow image or the bytes of a file, not {type(image).__name__}.")
