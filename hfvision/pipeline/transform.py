"""What all transforms share."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import PIL.Image

from hfvision.items.item import ImageWithLabel, Item, with_target
from hfvision.items.metainfo import Metainfo
from hfvision.items.objects import Objects, RotatedBoxTarget, objects_of
from hfvision.items.pictures import Picture, upright_pixels
from hfvision.items.semantic import MaskTarget
from hfvision.pipeline import target_plan
from hfvision.pipeline.history import History
from hfvision.render import fusing
from hfvision.render.fusing import Operation
from hfvision.render.warps import Warp
from hfvision.window import Size, Window

Part = Literal["item", "image", "target"]
"""What a user's function is given, and returns."""

_SEEDS = (np.random.Generator, type(None), int, np.integer, np.random.SeedSequence)


class Transform:
    """Turns an item into a new one, and leaves its input as it was.

    A transform only plans. Pixels and targets are worked out when they are first used, for all planned steps at once.
    """

    _moves_pixels: ClassVar[bool] = False

    def __call__(self, subject: Any, rng: np.random.Generator | int | None = None) -> Any:
        """Takes an item, a target alone, a bare image (an array or a Pillow image) or a stream, and gives the same.

        `rng` is a generator or a seed. Without one, the draws differ from call to call.
        """
        if not isinstance(rng, _SEEDS):
            raise TypeError(
                f"A transform's second argument is a seed or a NumPy generator, not a {type(rng).__name__}. An image "
                "and its target go in as one item: ImageWithMasks(image, MaskTarget(mask)), ImageWithBoxes(...)."
            )
        if isinstance(subject, Item):
            target_plan.follower(subject)  # refuses what it cannot serve, whatever the draw
            return self._apply(subject, np.random.default_rng(rng))
        if isinstance(subject, Objects | MaskTarget):
            item = with_target(ImageWithLabel(_Blank(subject.canvas_size), None), subject)
            return self._given("target")(item, rng).target
        if isinstance(subject, np.ndarray):
            image = self._given("image")(BareImage(subject, None), rng).image
            return image[..., 0] if subject.ndim == 2 and image.shape[2] == 1 else image
        if isinstance(subject, PIL.Image.Image):
            pixels = upright_pixels(subject)[..., : 1 if subject.mode == "L" else 3]
            image = self._given("image")(BareImage(np.ascontiguousarray(pixels), None), rng).image
            return PIL.Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
        if hasattr(subject, "metainfo") and hasattr(subject, "map"):
            return subject.map(self)
        raise TypeError(
            f"hfvision's transforms cannot serve a {type(subject).__name__}. They take an item, a target, an "
            "(H, W, C) uint8 array, a Pillow image or a stream."
        )

    def _apply(self, item: Item[Any], rng: np.random.Generator) -> Item[Any]:
        return apply_operations(item, self._plan(item, rng))

    def _plan(self, item: Item[Any], rng: np.random.Generator) -> Sequence[Operation]:
        """The operations for one item. Reading `item.size` is free; reading its image or target ends a fused run."""
        raise NotImplementedError

    def _converted(self, item: Item[Any]) -> Item[Any]:
        """The item in the class that this transform gives, with nothing drawn or moved."""
        return item

    def _given(self, part: Part) -> "Transform":
        """The same transform, in which functions get only that part of the item."""
        return self

    def _geometric_step(self) -> str | None:
        """The name of a step in this transform that moves pixels."""
        return type(self).__name__ if self._moves_pixels else None

    def _metainfo(self, before: Metainfo) -> Metainfo:
        """That of the items that come out."""
        return before

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"


class Geometric(Transform):
    """A transform that moves pixels, and the target with them."""

    _moves_pixels = True


def apply_operations(item: Item[Any], operations: Sequence[Operation]) -> Item[Any]:
    if not operations:
        return item
    picture = item.picture
    for operation in operations:
        picture = fusing.extend(picture, operation)
    warps = tuple([operation.for_targets for operation in operations if isinstance(operation, Warp)])
    target = target_plan.extend(item, warps) if warps else item.lazy_target
    return item._moved(picture, target, History.of(item).then(tuple(operations), picture.size))


def reject_rotated_boxes(item: Item[Any], step: object) -> None:
    """For a warp that makes no rectangle of a rectangle."""
    if isinstance(objects_of(target_plan.unmoved_target(item)), RotatedBoxTarget):
        raise TypeError(
            f"{step} cannot serve the rotated boxes of a {type(item).__name__}, since it bends them. "
            "Put it before the step that makes them, or use target.to_upright()."
        )


class BareImage(ImageWithLabel):
    """An image that was given without an item."""


class _Blank(Picture):
    """Stands in for the image of a target that was given alone."""

    channels = 3

    def __init__(self, size: Size) -> None:
        self.size = size

    def read(self, window: Window) -> np.ndarray:
        return np.zeros((*window.size, self.channels), np.uint8)
