"""Transforms that are made of other steps. A step is a transform, or any function from item to item."""

import copy
import inspect
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np
import PIL.Image

from hfvision.data.item import Deferred, Item
from hfvision.data.metainfo import Metainfo
from hfvision.data.raster import ArrayRaster, read_once
from hfvision.data.targets import MaskTarget, all_objects, check_objects, objects_of, with_all_objects
from hfvision.errors import at_least, one_of, share
from hfvision.targets.registry import ViewSet, find_kind, with_target
from hfvision.transforms import arguments
from hfvision.transforms.annotations import compute_masks
from hfvision.transforms.base import Context, ItemPart, Transform, run_transform
from hfvision.transforms.history import History
from hfvision.transforms.image_only_guard import flips_only_the_image, reject_image_only_move

__all__ = ["Compose", "During", "RandomApply", "RandomChoice", "RandomOrder"]


TransformLike = Callable[..., Any]
AnyFunction = TypeVar("AnyFunction", bound=TransformLike)
_GEOMETRIC_FUNCTIONS: list[TransformLike] = []
_FOREIGN_REMEDIES = {
    "torchvision": "Use a transform from hfvision.transforms, or wrap this one in FromTorchvision(...).",
    "albumentations": "Use a transform from hfvision.transforms, or wrap this one in FromAlbumentations(...).",
}

ViewSteps = Mapping[str, TransformLike | Sequence[TransformLike]]


def moves_pixels(function: AnyFunction) -> AnyFunction:
    """Mark a function as geometric, so that the hooks for only the image or only the target refuse it."""
    _GEOMETRIC_FUNCTIONS.append(function)
    return function


class Function(Transform):
    """A user's function as a transform. It gets `rng` and `epoch` if it has parameters of those names."""

    def __init__(self, function: TransformLike, part: ItemPart = "item") -> None:
        self.function = function
        self.part = part
        try:
            parameters = dict(inspect.signature(function).parameters)
        except ValueError:  # a function written in C
            parameters = {}
        names = {name for name, parameter in parameters.items() if parameter.kind is not parameter.POSITIONAL_ONLY}
        self._takes_rng = "rng" in names
        self._takes_epoch = "epoch" in names and not (isinstance(function, partial) and "epoch" in function.keywords)
        self._needs_epoch = self._takes_epoch and parameters["epoch"].default is inspect.Parameter.empty

    def _for_part(self, part: ItemPart) -> Transform:
        return Function(self.function, part) if self.part == "item" else self

    def _geometric_name(self) -> str | None:
        function = getattr(self.function, "func", self.function)  # of a partial
        return function.__name__ if function in _GEOMETRIC_FUNCTIONS else None

    def _call(self, argument: Any, context: Context) -> Any:
        keywords: dict[str, Any] = {"rng": context.rng} if self._takes_rng else {}
        if self._takes_epoch and context.epoch is not None:
            keywords["epoch"] = context.epoch
        elif self._needs_epoch:
            raise TypeError(
                f"{self!r} takes the epoch, which a stock DataLoader or a WebDataset pipeline does not tell. Use "
                "hfvision.Loader or stream.at_epoch, or bind the epoch with functools.partial."
            )
        return self.function(argument, **keywords)

    def _run(self, sample: Any, context: Context) -> Any:
        """Run on any sample, since a function may take a bag or an item of the user's own class."""
        return self.apply(sample, context) if isinstance(sample, Item) else self._call(sample, context)

    def apply(self, item: Item[Any], context: Context) -> Item[Any]:
        editable = _editable_copy(item)
        result = self._call(editable if self.part == "item" else getattr(editable, self.part), context)
        if (objects := objects_of(getattr(result, "lazy_target", result))) is not None:
            check_objects([objects], [item.key])  # the function may have edited them in place
        try:
            if self.part == "target":
                return with_target(editable, result)
            changed = editable.replace(image=result) if self.part == "image" else result
        except (TypeError, ValueError) as error:
            advice = " To change the geometry, give it as item_transform." if _is_resized(result, item) else ""
            raise type(error)(f"{self!r} returned no {self.part} that fits {item.key!r}. {error}{advice}") from None
        if not isinstance(changed, Item):
            raise TypeError(
                f"{self!r} returned a {type(changed).__name__} for {item.key!r}. "
                "A step returns an item: see item.replace(image=..., target=...)."
            )
        is_named = self.part == "image" and changed.size == item.size and self._geometric_name()
        if is_named or flips_only_the_image(item, editable, changed):
            reject_image_only_move(item, repr(self))
        if changed.size != item.size and (changed.history is None or changed.history is item.history):
            return changed.replace(history=History.of(item).after_unknown(repr(self), changed.size))
        return changed

    def _name(self) -> str:
        function = getattr(self.function, "func", self.function)
        return getattr(function, "__name__", type(function).__name__)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))


def _is_resized(result: Any, item: Item[Any]) -> bool:
    """Return whether the image or the target that a function returned has left the canvas of the item's target."""
    is_image = isinstance(result, np.ndarray | PIL.Image.Image)
    size = np.shape(result)[:2] if is_image else getattr(result, "canvas_size", item.size)
    return size != getattr(item.lazy_target, "canvas_size", size)


def _editable_copy(item: Item[Any]) -> Item[Any]:
    """Copy the item, so that a function that draws on the image or sets a field leaves the input as it was."""
    image = item.lazy_image
    if isinstance(image, ArrayRaster):
        image = image.with_values(image.values.copy())
    target = item.lazy_target
    if frames := all_objects(target):
        target = with_all_objects(target, [objects[:] for objects in frames])
    elif isinstance(target, MaskTarget):
        target = target.replace()
    elif not isinstance(target, Deferred | int) and find_kind(item):
        target = copy.copy(target)
    return item.replace(image=image, target=target)


def as_transform(transform: TransformLike) -> Transform:
    """Wrap a function as a transform. Raise TypeError for anything that cannot be a step."""
    if isinstance(transform, Transform):
        return transform
    if isinstance(transform, type):
        raise TypeError(f"{transform.__name__} is a class. Pass an instance: {transform.__name__}(...).")
    if not callable(transform):
        raise TypeError(
            f"A step is a transform or a function, not {type(transform).__name__}. Put several in a Compose."
        )
    # These would hand our items back untouched, or fail far from the cause.
    for base in type(transform).__mro__:
        if (library := base.__module__.partition(".")[0]) in _FOREIGN_REMEDIES:
            raise TypeError(
                f"{type(transform).__name__} is from {library}, which does not know hfvision's items. "
                f"{_FOREIGN_REMEDIES[library]}"
            )
    return Function(transform)


class Container(Transform):
    """The base class of transforms that run a list of steps, as `_choose_steps` selects and orders them."""

    fuse = True

    def __init__(self, transforms: Iterable[TransformLike]) -> None:
        if not isinstance(transforms, Iterable):
            raise TypeError(f"{type(self).__name__} takes a list of steps, not a {type(transforms).__name__}.")
        self.transforms = [as_transform(transform) for transform in transforms]

    def _choose_steps(self, context: Context) -> Iterable[Transform]:
        return self.transforms

    def apply(self, item: Item[Any], context: Context) -> Item[Any]:
        for transform in self._choose_steps(context):
            item = run_transform(transform, item, context)
            if not self.fuse:
                item = item.replace(image=item.lazy_image.with_values(item.image), target=compute_masks(item.target))
            if context._draw_partner:
                context = context._after(partial(run_transform, transform))
        return item

    def _name(self) -> None:
        return None

    def _convert_item(self, item: Item[Any]) -> Item[Any]:
        for transform in self.transforms:
            item = transform._convert_item(item)
        return item

    def _for_part(self, part: ItemPart) -> Transform:
        adapted = copy.copy(self)
        adapted.transforms = [transform._for_part(part) for transform in self.transforms]
        return adapted

    def _geometric_name(self) -> str | None:
        return next(filter(None, (transform._geometric_name() for transform in self.transforms)), None)

    def _metainfo(self, before: Metainfo) -> Metainfo:
        for transform in self.transforms:
            before = transform._metainfo(before)
        return before


class Compose(Container):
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


class _Chooser(Container):
    """A container that runs only some steps. It converts items first, so their class does not depend on the draw."""

    def apply(self, item: Item[Any], context: Context) -> Item[Any]:
        return super().apply(self._convert_item(item), context._after(lambda partner, _: self._convert_item(partner)))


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

    def _choose_steps(self, context: Context) -> Iterable[Transform]:
        return self.transforms if context.rng.random() < self.p else ()


class During(_Chooser):
    """Apply a step only in some epochs, or in some steps of the training.

    Each sample carries both, so the switch works with persistent workers, after resuming, and under `Trainer` and
    Lightning. A stock DataLoader and a WebDataset pipeline tell no epoch, and raise an error.

    Args:
        epochs: A range or a list of epochs, counted from 0. `range(90)` stops the step when epoch 90 begins.
        step: The step, or list of steps, for those epochs.
        otherwise: The step, or list of steps, for all other epochs.
        unit: With "step", `epochs` counts the Loader's batches since the run began, across epochs and resumes.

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
        *,
        unit: Literal["epoch", "step"] = "epoch",
    ) -> None:
        self.unit = one_of(unit, "unit", ("epoch", "step"))
        if not isinstance(epochs, Collection) or isinstance(epochs, str):
            raise TypeError(f"epochs is a range or a list, such as range(90) for the first 90, not {epochs!r}.")
        self.epochs = epochs if isinstance(epochs, range) else {at_least(0, epoch, "An epoch") for epoch in epochs}
        branches = (step, [] if otherwise is None else otherwise)
        super().__init__(Compose(branch) if isinstance(branch, Sequence) else branch for branch in branches)

    def _choose_steps(self, context: Context) -> Iterable[Transform]:
        if self.unit == "step" and context.step is None:
            raise TypeError('During with unit="step" needs the step, which only hfvision.Loader tells. Use that.')
        if context.epoch is None:
            raise TypeError(
                "During needs the epoch, which a stock DataLoader or a WebDataset pipeline does not tell. Use "
                "hfvision.Loader or stream.at_epoch, or make a pipeline for each phase of the training."
            )
        return self._branches(context)

    def _branches(self, context: Context | None) -> Sequence[Transform]:
        """Return the one branch that runs, or both if the context does not tell."""
        if context is None:
            return self.transforms
        now = context.step if self.unit == "step" else context.epoch
        return self.transforms if now is None else [self.transforms[0 if int(now) in self.epochs else 1]]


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

    def _choose_steps(self, context: Context) -> Iterable[Transform]:
        # Gives the same result as Generator.choice, without its slow argument checks.
        ends = list(accumulate(self.p))
        return (self.transforms[bisect_right(ends, context.rng.random(), key=lambda end: end / ends[-1])],)


class RandomOrder(Container):
    """Apply all of the steps, in random order.

    Args:
        transforms: The steps. Each is a transform, or a function from item to item.
    """

    def _choose_steps(self, context: Context) -> Iterable[Transform]:
        return [self.transforms[i] for i in context.rng.permutation(len(self.transforms))]


class MakeViews(Transform):
    """The step behind `Stream.views`, which turns one item into a `ViewSet`."""

    def __init__(self, views: ViewSteps) -> None:
        if not isinstance(views, Mapping) or not views or any(steps in ([], ()) for steps in views.values()):
            raise TypeError(
                'views takes a dict with a transform, or a list of them, for each name: {"local": [crop] * 8}.'
            )
        self.views = {
            name: list(map(as_transform, steps)) if isinstance(steps, Sequence) else as_transform(steps)
            for name, steps in views.items()
        }
        self.transforms: list[Transform] = []
        for steps in self.views.values():
            self.transforms += steps if isinstance(steps, list) else [steps]

    def _run(self, sample: Item[Any], context: Context) -> ViewSet:
        reads = len(self.transforms)
        # The target's rasters are left alone, so that a mask is sampled only once for the earlier warps and a view's.
        item = sample._moved(read_once(sample.lazy_image, reads), sample.lazy_target, sample.history)
        item = item._with_rasters(lambda _, raster: read_once(raster, reads))
        views = ViewSet()
        for name, steps in self.views.items():
            if isinstance(steps, list):
                views[name] = [run_transform(step, item, context) for step in steps]
            else:
                views[name] = run_transform(steps, item, context)
        return views

    def _name(self) -> None:
        return None

    def _metainfo(self, before: Metainfo) -> Metainfo:
        if before.task in ("views", "bags"):
            raise ValueError(f"Views are made of images, and this is a stream of {before.task}.")
        return msgspec.structs.replace(before, task="views")


def draws_partners(transform: Transform, context: Context | None = None) -> bool:
    """Return whether a step in the transform needs partners for that sample, or with None for any."""
    if transform.needs_partners:
        return True
    if isinstance(transform, During):
        return any(draws_partners(step, context) for step in transform._branches(context))
    if isinstance(transform, (Container, MakeViews)):
        return any(draws_partners(step, context) for step in transform.transforms)
    return False
