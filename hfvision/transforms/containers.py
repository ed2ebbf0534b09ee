"""Transforms that are made of other steps. A step is a transform, or any function from item to item."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hfvision.items.item import Item
from hfvision.items.metainfo import Metainfo
from hfvision.pipeline import arguments
from hfvision.pipeline.context import Context
from hfvision.pipeline.functions import TransformLike, as_transform
from hfvision.pipeline.transform import Part, Transform, run_transform
from hfvision.targets.table import sample_kind
from hfvision.validation import share

__all__ = ["Compose", "RandomApply", "RandomChoice", "RandomOrder"]


class _Container(Transform):
    def __init__(self, transforms: Iterable[TransformLike]) -> None:
        if not isinstance(transforms, Iterable):
            raise TypeError(f"{type(self).__name__} takes a list of steps, not a {type(transforms).__name__}.")
        self.transforms = [as_transform(transform) for transform in transforms]

    def _chosen(self, rng: np.random.Generator) -> Iterable[Transform]:
        return self.transforms

    def _apply(self, item: Item[Any], context: Context) -> Item[Any]:
        for transform in self._chosen(context.rng):
            item = self._after_each(run_transform(transform, item, context))
        return item

    def _after_each(self, item: Item[Any]) -> Item[Any]:
        return item

    def _converted(self, item: Item[Any]) -> Item[Any]:
        for transform in self.transforms:
            item = transform._converted(item)
        return item

    def _given(self, part: Part) -> Transform:
        adapted = copy.copy(self)
        adapted.transforms = [transform._given(part) for transform in self.transforms]
        return adapted

    def _geometric_name(self) -> str | None:
        return next(filter(None, (transform._geometric_name() for transform in self.transforms)), None)

    def _metainfo(self, before: Metainfo) -> Metainfo:
        for transform in self.transforms:
            before = transform._metainfo(before)
        return before


class Compose(_Container):
    """Apply the steps in turn.

    With `fuse=False` every step is rendered before the next begins: slower and blurrier, and the reference that
    fused results are tested against.
    """

    def __init__(self, transforms: Iterable[TransformLike], *, fuse: bool = True) -> None:
        super().__init__(transforms)
        self.fuse = fuse

    def _after_each(self, item: Item[Any]) -> Item[Any]:
        if self.fuse:
            return item
        target = sample_kind(item).rendered(item.target)
        return item.replace(image=item.lazy_image.with_values(item.image), target=target)


class _Chooser(_Container):
    """Its steps do not all run, so one that changes the class of the items must not decide their class by chance."""

    def _apply(self, item: Item[Any], context: Context) -> Item[Any]:
        return super()._apply(self._converted(item), context)


class RandomApply(_Chooser):
    """Apply all the steps with probability `p`, or none."""

    def __init__(self, transforms: Iterable[TransformLike], p: float = 0.5) -> None:
        super().__init__(transforms)
        self.p = share(p, "p")

    def _chosen(self, rng: np.random.Generator) -> Iterable[Transform]:
        return self.transforms if rng.random() < self.p else ()


class RandomChoice(_Chooser):
    """Apply one of the steps. `p` has their weights, which are equal by default."""

    def __init__(self, transforms: Iterable[TransformLike], p: Sequence[float] | None = None) -> None:
        super().__init__(transforms)
        weights = arguments.numbers([1] * len(self.transforms) if p is None else p, "p", (len(self.transforms),))
        if not weights or min(weights) < 0 or not any(weights):
            raise ValueError(f"RandomChoice needs one or more steps, and weights from 0 that are not all 0, not {p}.")
        self.p = tuple(weight / sum(weights) for weight in weights)

    def _chosen(self, rng: np.random.Generator) -> Iterable[Transform]:
        return (self.transforms[rng.choice(len(self.p), p=self.p)],)


class RandomOrder(_Container):
    """Apply all the steps, in random order."""

    def _chosen(self, rng: np.random.Generator) -> Iterable[Transform]:
        return [self.transforms[i] for i in rng.permutation(len(self.transforms))]
