"""What all transforms share, and `Compose`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from hfvision.items.item import Item
from hfvision.transforms import image_plan, target_plan
from hfvision.transforms.image_plan import Operation
from hfvision.transforms.warps import Warp

AnyItem = TypeVar("AnyItem", bound=Item[Any])
Step = Callable[[Any], Any]

_FOREIGN_LIBRARIES = ("torchvision", "albumentations")


class Transform:
    """Turns an item into a new one, and leaves its input as it was.

    A transform only plans. Pixels and targets are worked out when they are first used, for all planned steps at once.
    """

    def __call__(self, item: AnyItem, rng: np.random.Generator | int | None = None) -> AnyItem:
        """`rng` is a generator or a seed. Without one, the draws differ from call to call."""
        target_plan.follower(item)  # refuses what it cannot serve, whatever the draw
        return self._apply(item, np.random.default_rng(rng))

    def _apply(self, item: AnyItem, rng: np.random.Generator) -> AnyItem:
        for operation in self._plan(item, rng):
            target = target_plan.extend(item, operation) if isinstance(operation, Warp) else item.lazy_target
            item = item.replace(image=image_plan.extend(item.picture, operation), target=target)
        return item

    def _plan(self, item: Item[Any], rng: np.random.Generator) -> Sequence[Operation]:
        """The operations for one item. Reading `item.size` is free; reading its image or target ends a fused run."""
        raise NotImplementedError

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"


class Compose(Transform):
    """Apply transforms, or any functions from item to item, in turn.

    With `fuse=False` every step is rendered before the next begins: slower and blurrier, and the reference that
    fused results are tested against.
    """

    def __init__(self, transforms: Iterable[Step], *, fuse: bool = True) -> None:
        self.transforms = [checked_step(step) for step in transforms]
        self.fuse = fuse

    def _apply(self, item: AnyItem, rng: np.random.Generator) -> AnyItem:
        for step in self.transforms:
            item = run_step(step, item, rng)
            if not self.fuse:
                item = item.replace(image=item.image, target=item.target)
        return item


def checked_step(step: Step) -> Step:
    if isinstance(step, type):
        raise TypeError(f"{step.__name__} is a class. Pass an instance: {step.__name__}(...).")
    if not callable(step):
        raise TypeError(f"A step is a transform or a function, not {type(step).__name__}. Put several in a Compose.")
    # These would hand our items back untouched, or fail far from the cause.
    for step_class in type(step).__mro__:
        if (library := step_class.__module__.partition(".")[0]) in _FOREIGN_LIBRARIES:
            raise TypeError(
                f"{type(step).__name__} is from {library}, which does not know hfvision's items. "
                "Use a transform from hfvision.transforms, or call it inside a function from item to item."
            )
    return step


def run_step(step: Step, item: AnyItem, rng: np.random.Generator) -> AnyItem:
    if isinstance(step, Transform):
        return step(item, rng)
    result = step(item)
    if not isinstance(result, Item):
        raise TypeError(
            f"{getattr(step, '__name__', step)} returned a {type(result).__name__} for {item.key!r}. "
            "A step returns an item: see item.replace(image=..., target=...)."
        )
    return result  # type: ignore[return-value]
