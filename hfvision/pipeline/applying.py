"""Adds operations to an item: to its image, its target and its history. Nothing is worked out yet."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hfvision.items.item import Deferred, Item
from hfvision.items.objects import RotatedBoxTarget, objects_of
from hfvision.pipeline.history import History
from hfvision.render.chain import Chain
from hfvision.render.fusing import Operation, with_operation
from hfvision.render.warps import Warp
from hfvision.targets.base import TargetKind
from hfvision.targets.table import sample_kind


@dataclass(eq=False)
class _WarpedTarget(Deferred[Any]):
    source: Any
    chain: Chain
    kind: TargetKind

    def __post_init__(self) -> None:
        self.canvas_size = self.chain.size

    def resolve(self) -> Any:
        return self.kind.warp(self.source, self.chain)


def apply_operations(item: Item[Any], operations: Iterable[Operation]) -> Item[Any]:
    operations = tuple(operations)
    if not operations:
        return item
    image = item.lazy_image
    for operation in operations:
        image = with_operation(image, operation)
    warps = tuple([operation.for_targets for operation in operations if isinstance(operation, Warp)])
    target = _warped_target(item, warps) if warps else item.lazy_target
    return item._moved(image, target, History.of(item).then(operations, image.size))


def _warped_target(item: Item[Any], warps: tuple[Warp, ...]) -> Any:
    target = item.lazy_target
    if isinstance(target, _WarpedTarget):
        return _WarpedTarget(target.source, target.chain.then(*warps), target.kind)
    target, kind = item.target, sample_kind(item)
    if kind.has_geometry:
        return _WarpedTarget(target, Chain(item.size, warps), kind)
    return kind.warp(target, Chain(item.size, warps)) if kind.extras(target).stored else target


def reject_rotated_boxes(item: Item[Any], name: str) -> None:
    """For a warp that makes no rectangle of a rectangle."""
    target = item.lazy_target.source if isinstance(item.lazy_target, _WarpedTarget) else item.target
    if isinstance(objects_of(target), RotatedBoxTarget):
        raise TypeError(
            f"{name} cannot serve the rotated boxes of a {type(item).__name__}, since it bends them. "
            "Put it before the step that makes them, or use target.to_upright()."
        )
