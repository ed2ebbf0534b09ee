"""Transforms that are made of other steps. A step is a transform, or any function from item to item."""

import copy
from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from hfvision.items.item import Item
from hfvision.items.metainfo import Metainfo
from hfvision.pipeline import arguments
from hfvision.pipeline.context import Context
from hfvision.pipeline.functions import TransformLike, as_transform
from hfvision.pipeline.transform import Choice, Part, Transform, run_transform
from hfvision.targets.table import sample_kind
from hfvision.validation import at_least, share
from hfvision.window import Size

__all__ = ["Compose", "During", "RandomApply", "RandomChoice", "RandomOrder"]


class _Container(Transform):
    def __init__(self, transforms: Iterable[TransformLike]) -> None:
        if not isinstance(transforms, Iterable):
            raise TypeError(f"{type(self).__name__} takes a list of steps, not a {type(transforms).__name__}.")
        self.transforms = [as_transform(transform) for transform in transforms]

    def _chosen(self, context: Context) -> Iterable[Transform]:
        return self.transforms

    def _apply(self, item: Item[Any], context: Context) -> Item[Any]:
        for transform in self._chosen(context):
            item = self._after_each(run_transform(transform, item, context))
            if context._draw_partner:
                context = context._after(partial(run_transform, transform))
        return item

    def _mixes(self, epoch: int | None = None) -> bool:
        return any(transform._mixes(epoch) for transform in self.transforms)

    def _plans_from_size(self) -> bool:
        return self._is_ours() and all(transform._plans_from_size() for transform in self.transforms)

    def _steps(self, context: Context) -> Iterable[Transform]:
        for transform in self._chosen(context):
            yield from transform._steps(context)

    def _name(self) -> None:
        return None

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
    """Apply several steps, one after another.

    Args:
        transforms: The steps. Each is a transform, or a function from item to item.
        fuse: Whether consecutive steps share one resampling of the image. With False, the image is computed after every
            step, which is slower and blurrier.

    Example:
        ```python
        from hfvision import transforms as T

        augment = T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ColorJitter(0.3)])
        augment(image, rng=0).shape  # (224, 224, 3)
        ```
    """

    def __init__(self, transforms: Iterable[TransformLike], *, fuse: bool = True) -> None:
        super().__init__(transforms)
        self.fuse = fuse

    def _plans_from_size(self) -> bool:
        return self.fuse and super()._plans_from_size()

    def _choices(self, size: Size) -> tuple[list[Choice], Size] | None:
        choices: list[Choice] = []
        for transform in self.transforms:
            if (own := transform._choices(size)) is None:
                return None
            choices, size = choices + own[0], own[1]
        return choices, size

    def _after_each(self, item: Item[Any]) -> Item[Any]:
        if self.fuse:
            return item
        target = sample_kind(item).rendered(item.target)
        return item.replace(image=item.lazy_image.with_values(item.image), target=target)


class _Chooser(_Container):
    """Runs only some of its steps. Items are converted first, so that their class does not depend on the draw."""

    def _apply(self, item: Item[Any], context: Context) -> Item[Any]:
        return super()._apply(self._converted(item), context._after(lambda partner, _: self._converted(partner)))


class RandomApply(_Chooser):
    """Apply either all of the steps or none of them, at random.

    Args:
        transforms: The steps. Each is a transform, or a function from item to item.
        p: The probability of applying the steps.

    Example:
        ```python
        sometimes_blurred = T.RandomApply([T.GaussianBlur(5)], p=0.2)(image)
        ```
    """

    def __init__(self, transforms: Iterable[TransformLike], p: float = 0.5) -> None:
        super().__init__(transforms)
        self.p = share(p, "p")

    def _chosen(self, context: Context) -> Iterable[Transform]:
        return self.transforms if context.rng.random() < self.p else ()


class During(_Chooser):
    """Apply a step only in some epochs.

    Each sample carries its epoch, so the switch works with persistent workers, after resuming, and under `Trainer` and
    Lightning. A WebDataset pipeline has no epochs, and raises an error.

    Args:
        epochs: A range or a list of epochs, counted from 0. `range(90)` stops the step when epoch 90 begins.
        step: The step, or list of steps, for those epochs.
        otherwise: The step, or list of steps, for all other epochs.

    Example:
        ```python
        step = T.During(range(90), T.Mosaic(320), otherwise=T.Letterbox(640))
        ```
    """

    def __init__(
        self,
        epochs: Collection[int],
        step: TransformLike | Sequence[TransformLike],
        otherwise: TransformLike | Sequence[TransformLike] | None = None,
    ) -> None:
        if not isinstance(epochs, Collection) or isinstance(epochs, str):
            raise TypeError(f"epochs is a range or a list, such as range(90) for the first 90, not {epochs!r}.")
        self.epochs = epochs if isinstance(epochs, range) else {at_least(0, epoch, "An epoch") for epoch in epochs}
        branches = (step, [] if otherwise is None else otherwise)
        super().__init__(Compose(branch) if isinstance(branch, Sequence) else branch for branch in branches)

    def _chosen(self, context: Context) -> Iterable[Transform]:
        if context.epoch is None:
            raise TypeError(
                "During needs the epoch, which a WebDataset pipeline does not know. Make a pipeline for each phase of "
                "the training, or map it over hfvision.stream."
            )
        return (self._of_epoch(context.epoch),)

    def _mixes(self, epoch: int | None = None) -> bool:
        return super()._mixes() if epoch is None else self._of_epoch(epoch)._mixes(epoch)

    def _of_epoch(self, epoch: int) -> Transform:
        return self.transforms[0 if int(epoch) in self.epochs else 1]


class RandomChoice(_Chooser):
    """Apply one of the steps, chosen at random.

    Args:
        transforms: The steps. Each is a transform, or a function from item to item.
        p: One weight for each step. The weights are equal by default, and need not add up to 1.
    """

    def __init__(self, transforms: Iterable[TransformLike], p: Sequence[float] | None = None) -> None:
        super().__init__(transforms)
        weights = arguments.numbers([1] * len(self.transforms) if p is None else p, "p", (len(self.transforms),))
        if not weights or min(weights) < 0 or not any(weights):
            raise ValueError(f"RandomChoice needs one or more steps, and weights from 0 that are not all 0, not {p}.")
        self.p = tuple(weight / sum(weights) for weight in weights)

    def _chosen(self, context: Context) -> Iterable[Transform]:
        # Gives the same result as Generator.choice, without its slow argument checks.
        ends = list(accumulate(self.p))
        return (self.transforms[bisect_right(ends, context.rng.random(), key=lambda end: end / ends[-1])],)


class RandomOrder(_Container):
    """Apply all of the steps, in random order.

    Args:
        transforms: The steps. Each is a transform, or a function from item to item.
    """

    def _chosen(self, context: Context) -> Iterable[Transform]:
        return [self.transforms[i] for i in context.rng.permutation(len(self.transforms))]
