"""The steps of a pipeline: transforms, and users' functions that are made to act like them."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from hfvision.items.item import Deferred, Item, with_target
from hfvision.items.objects import Objects
from hfvision.items.pictures import ArrayPicture
from hfvision.items.semantic import MaskTarget
from hfvision.pipeline.history import History
from hfvision.pipeline.transform import Part, Transform

Step = Callable[..., Any]
AnyStep = TypeVar("AnyStep", bound=Step)
_GEOMETRIC_FUNCTIONS: list[Step] = []
_FOREIGN_REMEDIES = {
    "torchvision": "Use a transform from hfvision.transforms, or wrap this one in FromTorchvision(...).",
    "albumentations": "Use a transform from hfvision.transforms, or call it inside a function from item to item.",
}


def moves_pixels(function: AnyStep) -> AnyStep:
    """Marks a function as geometric, so that the hooks can tell."""
    _GEOMETRIC_FUNCTIONS.append(function)
    return function


class Function(Transform):
    """A user's function as a step. If it has a parameter named `rng`, it gets the sample's generator."""

    def __init__(self, function: Step, part: Part = "item") -> None:
        self.function, self.part = function, part
        try:
            self._takes_rng = "rng" in inspect.signature(function).parameters
        except ValueError:  # a function written in C
            self._takes_rng = False

    def _given(self, part: Part) -> Transform:
        return Function(self.function, part) if self.part == "item" else self

    def _geometric_step(self) -> str | None:
        function = getattr(self.function, "func", self.function)  # of a partial
        return function.__name__ if function in _GEOMETRIC_FUNCTIONS else None

    def call(self, given: Any, rng: np.random.Generator) -> Any:
        return self.function(given, rng=rng) if self._takes_rng else self.function(given)

    def _apply(self, item: Item[Any], rng: np.random.Generator) -> Item[Any]:
        # A copy, so that a function that draws on the image or sets a field leaves the input as it was.
        own = item.replace(image=item.image.copy()) if isinstance(item.picture, ArrayPicture) else item.replace()
        if not isinstance(own.lazy_target, Deferred):
            own = own.replace(target=_copied(own.target))
        given = own if self.part == "item" else getattr(own, self.part)
        result = self.call(given, rng)
        try:
            if self.part == "target":
                return with_target(own, result)
            made = own.replace(image=result) if self.part == "image" else result
        except (TypeError, ValueError) as error:
            advice = " To change the geometry, give it as item_transform." * ("target has" in str(error))
            raise type(error)(f"{self!r} returned no {self.part} that fits {item.key!r}. {error}{advice}") from None
        if not isinstance(made, Item):
            raise TypeError(
                f"{self!r} returned a {type(made).__name__} for {item.key!r}. "
                "A step returns an item: see item.replace(image=..., target=...)."
            )
        if made.size != item.size and (made.history is None or made.history is item.history):
            return made.replace(history=History.of(item).after_unknown(repr(self), made.size))
        return made

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))


def _copied(target: Any) -> Any:
    if isinstance(target, MaskTarget):
        return target.replace(instances=_copied(target.instances))
    return target[:] if isinstance(target, Objects | list) else target


def checked_step(step: Step) -> Transform:
    if isinstance(step, Transform):
        return step
    if isinstance(step, type):
        raise TypeError(f"{step.__name__} is a class. Pass an instance: {step.__name__}(...).")
    if not callable(step):
        raise TypeError(f"A step is a transform or a function, not {type(step).__name__}. Put several in a Compose.")
    # These would hand our items back untouched, or fail far from the cause.
    for step_class in type(step).__mro__:
        if (library := step_class.__module__.partition(".")[0]) in _FOREIGN_REMEDIES:
            raise TypeError(
                f"{type(step).__name__} is from {library}, which does not know hfvision's items. "
                f"{_FOREIGN_REMEDIES[library]}"
            )
    return Function(step)


def run_step(step: Transform, item: Item[Any], rng: np.random.Generator) -> Item[Any]:
    """A function may take an item of the user's own class, or a bag."""
    if isinstance(step, Function) and not isinstance(item, Item):
        return step.call(item, rng)
    return step._apply(item, rng) if isinstance(step, Function) else step(item, rng)
