"""How each kind of target follows a chain of warps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hfvision.items.item import (
    Clip,
    Deferred,
    ImageWithBoxes,
    ImageWithCaptions,
    ImageWithLabel,
    ImageWithMasks,
    ImageWithRotatedBoxes,
    Item,
)
from hfvision.items.labels import Label
from hfvision.items.semantic import MaskTarget, Outline
from hfvision.render.chain import Chain
from hfvision.render.mask_warping import warp_extras, warp_map
from hfvision.render.object_warping import warp_objects
from hfvision.render.warps import Warp


@dataclass(eq=False)
class _WarpedTarget(Deferred[Any]):
    source: Any
    chain: Chain
    follow: Callable[[Any, Chain], Any]

    def __post_init__(self) -> None:
        self.canvas_size = self.chain.size

    def resolve(self) -> Any:
        return self.follow(self.source, self.chain)


def extend(item: Item[Any], warps: tuple[Warp, ...]) -> Any:
    """The item's target after some more warps, to be worked out on first use."""
    target = item.lazy_target
    if isinstance(target, _WarpedTarget):
        return _WarpedTarget(target.source, target.chain.then(*warps), target.follow)
    target = item.target
    follow = follower(item)
    if follow is _unmoved or (follow is _warp_label and (target is None or not target.extras.stored)):
        return target
    chain = Chain(item.size, warps)
    return _WarpedTarget(target, chain, follow) if hasattr(target, "canvas_size") else follow(target, chain)


def unmoved_target(item: Item[Any]) -> Any:
    """The target before the warps that are still planned for it: enough to tell its kind."""
    return item.lazy_target.source if isinstance(item.lazy_target, _WarpedTarget) else item.target


def follower(item: object, refusal: str = "hfvision's transforms cannot serve") -> Callable[[Any, Chain], Any]:
    for item_class in type(item).__mro__:
        if item_class in _FOLLOWERS:
            return _FOLLOWERS[item_class]
    known = ", ".join(item_class.__name__ for item_class in _FOLLOWERS)
    raise TypeError(f"{refusal} a {type(item).__name__}. Use one of these items: {known}.")


def warp_semantic(target: MaskTarget, chain: Chain) -> MaskTarget:
    polygons = target.polygons
    return target.replace(
        semantic=warp_map(target.lazy_semantic, chain),
        instances=None if target.instances is None else warp_objects(target.instances, chain),
        polygons=polygons and [Outline(label, chain.forward(points + 0.5) - 0.5) for label, points in polygons],
        extras=warp_extras(target.extras, chain),
    )


def _warp_label(target: Label | None, chain: Chain) -> Label | None:
    return target if target is None or not target.extras else target.replace(extras=warp_extras(target.extras, chain))


def _unmoved(target: Any, chain: Chain) -> Any:
    return target


_FOLLOWERS: dict[type, Callable[[Any, Chain], Any]] = {
    ImageWithBoxes: warp_objects,
    ImageWithRotatedBoxes: warp_objects,
    ImageWithMasks: warp_semantic,
    ImageWithLabel: _warp_label,
    ImageWithCaptions: _unmoved,
    Clip: _unmoved,
}
