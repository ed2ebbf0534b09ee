"""Drafts: samples of which only the size and the planned steps are known, so that a batch can be made in arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from hfvision.data.item import ImageWithBoxes, ImageWithLabel, Item
from hfvision.data.metainfo import Metainfo, Provenance
from hfvision.data.raster import Raster
from hfvision.render.colors import ColorOperation
from hfvision.render.fused_raster import Operation, with_operations
from hfvision.render.image_filters import Filter, Rescaling
from hfvision.render.objects import ObjectLimits
from hfvision.render.warps import Warp
from hfvision.transforms.operations import apply_operations
from hfvision.utils import lazy
from hfvision.window import Size


class Origin(Protocol):
    """What a draft begins with: a stored row, or other drafts on one canvas."""

    @property
    def fields(self) -> str:
        """What must be equal for drafts to share a batch or a canvas."""

    def item(self) -> Item[Any]: ...

    def image(self) -> Raster: ...


class Joined(NamedTuple):
    """Drafts that lie side by side on one canvas. The functions join their items and their images."""

    parts: Sequence["Draft"]
    join_items: Callable[[Sequence[Item[Any]]], Item[Any]]
    join_images: Callable[[Sequence[Raster]], Raster]

    @property
    def fields(self) -> str:
        return self.parts[0].origin.fields

    def item(self) -> Item[Any]:
        return self.join_items([part.with_origin(part.origin, part.key).complete() for part in self.parts])

    def image(self) -> Raster:
        return self.join_images([part.lazy_image for part in self.parts])


class TargetStep(NamedTuple):
    """A change of the target. `apply` makes it for an item. For a batch, it is new `labels` or `limits` on objects."""

    apply: Callable[[Item[Any]], Item[Any]]
    labels: np.ndarray | None = None
    limits: ObjectLimits | None = None


class _Completing:
    """An attribute that a draft lacks. Reading it completes the draft."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, draft: "Draft | None", kind: type) -> Any:
        return self if draft is None else getattr(draft.complete(), self._name)


class Draft(Item[Any]):
    """An item that has only its key, its size and its metainfo, and notes the steps that are applied to it.

    As soon as anything else is asked of it, it becomes the item that those steps give. So every transform can take
    one, and a batch in which none has asked needs no items.

    Attributes:
        operations: Those of the image since `origin`.
        steps: The operations together with the changes of the target, in order.
    """

    _is_draft = True
    origin: Origin
    operations: tuple[Operation, ...] = ()
    steps: tuple[Operation | TargetStep, ...] = ()
    size: Size = (0, 0)
    window = _source_key = None
    lazy_target: Any = _Completing()
    history: Any = _Completing()
    image_id: Any = _Completing()
    image: Any = _Completing()
    _extras: Any = _Completing()

    @classmethod
    def of(cls, origin: Origin, key: str, size: Size, metainfo: Metainfo | None, provenance: Provenance) -> Self:
        draft = object.__new__(cls)
        draft.__dict__ = {"origin": origin, "key": key, "size": size, "metainfo": metainfo, "provenance": provenance}
        return draft

    @lazy
    def lazy_image(self) -> Raster:
        return with_operations(self.origin.image(), self.operations)

    def with_origin(self, origin: Origin, key: str) -> Self:
        """Return a draft with the same steps, for another image of the same size."""
        return self._changed(origin=origin, key=key)

    def with_operations(self, operations: tuple[Operation, ...]) -> Self | None:
        """Note the operations, or return None if one of them needs the item."""
        size = self.size
        for operation in operations:
            if isinstance(operation, Warp) and (operation.is_affine or self._takes(operation)):
                size = operation.size
            elif not isinstance(operation, ColorOperation | Filter) or isinstance(operation, Rescaling):
                return None
        return self._changed(size=size, operations=self.operations + operations, steps=self.steps + operations)

    def with_target_step(self, step: TargetStep, metainfo: Metainfo | None) -> Self:
        return self._changed(steps=(*self.steps, step), metainfo=metainfo)

    def complete(self) -> Item[Any]:
        """Turn this very object into the item, and return it."""
        item = self.origin.item()
        for step in self.steps:
            item = step.apply(item) if isinstance(step, TargetStep) else apply_operations(item, (step,))
        self.__dict__ = item.__dict__ | {"provenance": self.provenance}
        self.__class__ = type(item)  # type: ignore[assignment]
        return self

    def replace(self, **changes: Any) -> Any:
        return self.complete().replace(**changes)

    def _takes(self, warp: Warp) -> bool:
        """Tell whether the target can follow a warp that is not affine."""
        return True

    def _changed(self, **attributes: Any) -> Self:
        draft = object.__new__(type(self))
        draft.__dict__ = self.__dict__ | attributes
        draft.__dict__.pop("lazy_image", None)
        return draft


class LabelDraft(Draft, ImageWithLabel):
    """The draft of a labelled image."""


class BoxDraft(Draft, ImageWithBoxes):
    """The draft of an image with upright boxes, and maybe keypoints whose sides are known."""

    def _takes(self, warp: Warp) -> bool:
        return warp.for_targets.is_affine
