"""Users' functions, made to act like transforms."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from hfvision.items.item import Deferred, Item
from hfvision.items.rasters import ArrayRaster
from hfvision.pipeline.context import Context
from hfvision.pipeline.history import History
from hfvision.pipeline.transform import Part, Transform
from hfvision.targets.table import find_kind, with_target

TransformLike = Callable[..., Any]
AnyFunction = TypeVar("AnyFunction", bound=TransformLike)
_GEOMETRIC_FUNCTIONS: list[TransformLike] = []
_FOREIGN_REMEDIES = {
    "torchvision": "Use a transform from hfvision.transforms, or wrap this one in FromTorchvision(...).",
    "albumentations": "Use a transform from hfvision.transforms, or wrap this one in FromAlbumentations(...).",
}


def moves_pixels(function: AnyFunction) -> AnyFunction:
    """Marks a function as geometric, so that the hooks can tell."""
    _GEOMETRIC_FUNCTIONS.append(function)
    return function


class Function(Transform):
    """A user's function as a transform. It gets `rng` and `epoch` if it has parameters of those names."""

    def __init__(self, function: TransformLike, part: Part = "item") -> None:
        self.function, self.part = function, part
        try:
            parameters = dict(inspect.signature(function).parameters)
        except ValueError:  # a function written in C
            parameters = {}
        parameters = {name: own for name, own in parameters.items() if own.kind is not own.POSITIONAL_ONLY}
        self._takes_rng = "rng" in parameters
        self._takes_epoch = "epoch" in parameters and not _binds_epoch(function, parameters["epoch"].default)
        self._needs_epoch = self._takes_epoch and parameters["epoch"].default is inspect.Parameter.empty

    def _given(self, part: Part) -> Transform:
        return Function(self.function, part) if self.part == "item" else self

    def _geometric_name(self) -> str | None:
        function = getattr(self.function, "func", self.function)  # of a partial
        return function.__name__ if function in _GEOMETRIC_FUNCTIONS else None

    def _call(self, given: Any, context: Context) -> Any:
        keywords: dict[str, Any] = {"rng": context.rng} if self._takes_rng else {}
        if self._takes_epoch and context.epoch is not None:
            keywords["epoch"] = context.epoch
        elif self._needs_epoch:
            raise TypeError(
                f"{self!r} takes the epoch, which a WebDataset pipeline does not know. Bind it with "
                "functools.partial for each epoch, or map the function over hfvision.stream."
            )
        return self.function(given, **keywords)

    def _run(self, sample: Any, context: Context) -> Any:
        """A function may take an item of the user's own class, or a bag."""
        return self._apply(sample, context) if isinstance(sample, Item) else self._call(sample, context)

    def _apply(self, item: Item[Any], context: Context) -> Item[Any]:
        own = _editable(item)
        result = self._call(own if self.part == "item" else getattr(own, self.part), context)
        try:
            if self.part == "target":
                return with_target(own, result)
            made = own.replace(image=result) if self.part == "image" else result
        except (TypeError, ValueError) as error:
            advice = " To change the geometry, give it as item_transform." if "target has" in str(error) else ""
            raise type(error)(f"{self!r} returned no {self.part} that fits {item.key!r}. {error}{advice}") from None
        if not isinstance(made, Item):
            raise TypeError(
                f"{self!r} returned a {type(made).__name__} for {item.key!r}. "
                "A step returns an item: see item.replace(image=..., target=...)."
            )
        if made.size != item.size and (made.history is None or made.history is item.history):
            return made.replace(history=History.of(item).after_unknown(repr(self), made.size))
        return made

    def _name(self) -> str:
        function = getattr(self.function, "func", self.function)
        return getattr(function, "__name__", type(function).__name__)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))


def _binds_epoch(function: TransformLike, default: Any) -> bool:
    """Whether the function has chosen its own epoch, as `lambda item, epoch=epoch: ...` in a loop has."""
    if isinstance(function, partial) and "epoch" in function.keywords:
        return True
    is_placeholder = default is inspect.Parameter.empty or default is None or (type(default) is int and default <= 0)
    return not is_placeholder


def _editable(item: Item[Any]) -> Item[Any]:
    """A copy, so that a function that draws on the image or sets a field leaves the input as it was."""
    image, target = item.lazy_image, item.lazy_target
    if isinstance(image, ArrayRaster):
        image = image.with_values(image.values.copy())
    if not isinstance(target, Deferred) and (kind := find_kind(item)):
        target = kind.copy(target)
    return item.replace(image=image, target=target)


def as_transform(transform: TransformLike) -> Transform:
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
