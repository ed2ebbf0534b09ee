"""`Transform`, the base class of all transforms, and the `Context` that tells one about its sample."""

import inspect
import random
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import PIL.Image
import xxhash
from numpy.random.bit_generator import ISpawnableSeedSequence

from hfvision import timing
from hfvision.codecs.decode import upright_pixels
from hfvision.data.item import ImageWithLabel, Item
from hfvision.data.metainfo import Metainfo
from hfvision.data.raster import Raster
from hfvision.errors import name_sample
from hfvision.render.fused_raster import NoPhotoError, Operation
from hfvision.targets.registry import geometric_kind, sample_kind
from hfvision.transforms.operations import apply_operations
from hfvision.window import Size, Window

_SEED_EPOCH_POSITION = struct.Struct("<3Q")

ItemPart = Literal["item", "image", "target"]
"""What a user's function is given, and returns."""

_SEED_TYPES = (np.random.Generator, type(None), int, np.integer, np.random.SeedSequence)


@dataclass(slots=True)
class Context:
    """The random generator, the epoch and the partners that a transform gets for one sample.

    Attributes:
        rng: The sample's NumPy generator. A transform that draws only from it resumes exactly.
        epoch: The epoch of the training, from 0. It is None in a stock DataLoader or a WebDataset pipeline.
        step: The number of batches that the Loader has given before this sample's, in all epochs, or None if that is
            not known.
    """

    rng: np.random.Generator
    epoch: int | None
    # Gives another sample to mix with, which has been through the steps so far.
    _draw_partner: Callable[[], Any] | None = None
    # For the stages of a stream: the sample's place in the epoch, and where decoded images are shared.
    _place: Any = None
    _decode_cache: Any = None
    # Whether a stored sample may come as a draft.
    _wants_draft: bool = False
    step: int | None = None

    def draw_partner(self) -> Item[Any]:
        """Return another sample of the stream, which has been through the same earlier steps.

        The transform's class must set `needs_partners = True`. The choice is repeatable, as the draws from `rng` are.
        """
        if self._draw_partner is None:
            raise TypeError("There are no partners. Set needs_partners = True in the class, and give it to stream.map.")
        return self._draw_partner()

    def _with_partners(self, draw: Callable[[], Any]) -> "Context":
        return Context(self.rng, self.epoch, draw, self._place, self._decode_cache, self._wants_draft, self.step)

    def _at(self, place: Any) -> "Context":
        return Context(
            self.rng, self.epoch, self._draw_partner, place, self._decode_cache, self._wants_draft, self.step
        )

    def _after(self, step: Callable[[Any, "Context"], Any]) -> "Context":
        """Return the context for the next step, whose partners go through `step` too."""
        draw = self._draw_partner
        return self if draw is None else self._with_partners(lambda: step(draw(), self))


def sample_rng(seed: int, epoch: int, position: int) -> np.random.Generator:
    """Return the generator of the sample at that position in that epoch."""
    numbers = _SEED_EPOCH_POSITION.pack(seed % 2**64, epoch, position)
    return np.random.Generator(np.random.PCG64(_Seed(numbers)))  # type: ignore[arg-type]


def seed_words(seed: int, epoch: int, positions: Iterable[int]) -> np.ndarray:
    """Return the (B, 4) uint64 states from which the generators of those samples start."""
    states = (_hash_state(_SEED_EPOCH_POSITION.pack(seed % 2**64, epoch, position)) for position in positions)
    return np.frombuffer(b"".join(states), np.uint64).reshape(-1, 4)


def _hash_state(numbers: bytes) -> bytes:
    return xxhash.xxh3_128_digest(numbers) + xxhash.xxh3_128_digest(numbers, 1)


class _Seed(ISpawnableSeedSequence):
    """A cheap replacement for NumPy's SeedSequence, which takes as long as planning a small sample."""

    def __init__(self, numbers: bytes) -> None:
        self._numbers = numbers
        self._spawned = 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.frombuffer(_hash_state(self._numbers), dtype, n_words)

    def spawn(self, n_children: int) -> list[Any]:
        first = self._spawned
        self._spawned += n_children
        return [_Seed(self._numbers + child.to_bytes(8)) for child in range(first, self._spawned)]


@contextmanager
def seeded_globals(rng: np.random.Generator) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch from `rng`, and restore them afterwards."""
    seed = int(rng.integers(2**63))
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(seed)
        np.random.seed([*divmod(seed, 2**32), 1])  # noqa: NPY002 - without the 1, it would draw as Python's does
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        yield


# Carries the epoch and the mixing partners past a subclass's `__call__`, which has no parameter for them.
_context_of_call: ContextVar[Context | None] = ContextVar("context", default=None)


class Transform:
    """The base class of all transforms. To write your own, subclass it and define `plan` or `apply`.

    Call a transform as `transform(subject, rng=None)`. The subject is an item, a target, an (H, W, C) array, a Pillow
    image or a stream. The result is of the same kind, and the input is left unchanged. `rng` is a seed or a NumPy
    generator; without it, every call draws anew.

    A transform only records what is to be done. The pixels and the target are computed when they are first used, for
    all recorded steps at once.

    Attributes:
        needs_partners: Set it to True in a subclass that calls `context.draw_partner()`.

    Example:
        ```python
        class RandomWarmth(T.Transform):
            def plan(self, item, context):
                warmth = context.rng.uniform(0, 0.2)
                return [T.ColorMatrix(np.diag([1 + warmth, 1, 1 - warmth]))]


        warmer = RandomWarmth()(image, rng=0)
        ```
    """

    needs_partners: ClassVar[bool] = False

    def __call__(self, subject: Any, rng: np.random.Generator | int | None = None) -> Any:
        """Transform an item, a target, an array, a Pillow image or a stream, and return the same kind.

        `rng` is a generator or a seed. Without one, the draws differ from call to call.
        """
        if not isinstance(rng, _SEED_TYPES):
            raise TypeError(
                f"A transform's second argument is a seed or a NumPy generator, not a {type(rng).__name__}. An image "
                "and its target go in as one item: ImageWithMasks(image, MaskTarget(mask)), ImageWithBoxes(...)."
            )
        if isinstance(subject, Item):
            sample_kind(subject)  # rejects what it cannot serve, whatever the draw
            generator = np.random.default_rng(rng)
            outer = _context_of_call.get()
            return self.apply(subject, Context(generator, 0) if outer is None else replace(outer, rng=generator))
        if kind := geometric_kind(subject):
            return self._for_part("target")(kind.item_class(_Blank(subject.canvas_size), subject), rng).target
        if isinstance(subject, np.ndarray):
            image = self._for_part("image")(_BareImage(subject, None), rng).image
            return image[..., 0] if subject.ndim == 2 and image.shape[2] == 1 else image
        if isinstance(subject, PIL.Image.Image):
            return to_pillow(self._for_part("image")(_BareImage(from_pillow(subject), None), rng).image)
        if hasattr(subject, "metainfo") and hasattr(subject, "map"):
            return subject.map(self)
        if isinstance(subject, Mapping):
            raise TypeError(
                "A transform cannot tell what the entries of a dict mean. For a dataset from `datasets`, call "
                "hfvision.map_dataset(rows, transform), and for WebDataset, hfvision.webdataset_stage(transform)."
            )
        raise TypeError(
            f"hfvision's transforms cannot serve a {type(subject).__name__}. They take an item, a target, an "
            "(H, W, C) array, a Pillow image or a stream."
        )

    def plan(self, item: Item[Any], context: Context) -> Sequence[Operation]:
        """Choose what to do to one item.

        Args:
            item: The item after the earlier steps. Reading `item.size` costs nothing, while reading `item.image`
                computes the pixels of those steps.
            context: The sample's random generator and epoch. Draw only from `context.rng`, so that runs can be
                repeated.

        Returns:
            A list of `AffineWarp`, `ColorMatrix` and `ColorFunction` operations, in order. It may be empty.
        """
        raise NotImplementedError(f"{type(self).__name__} must have a method plan(self, item, context), or apply.")

    def apply(self, item: Item[Any], context: Context) -> Item[Any]:
        """Transform one item, by default with the operations from `plan`. Override it to edit the target or to mix.

        Args:
            item: The item after the earlier steps. Do not change it in place.
            context: The sample's random generator, epoch and partners.

        Returns:
            The new item, as from `item.replace(target=...)`.
        """
        operations = self.plan(item, context)
        if not isinstance(operations, list | tuple):
            raise TypeError(f"{type(self).__name__}.plan must return a list of operations, not {operations!r}.")
        try:
            return apply_operations(item, operations)
        except NoPhotoError:
            raise NoPhotoError(type(self).__name__, item.lazy_image) from None

    def _run(self, sample: Any, context: Context) -> Any:
        """Run as a step of a pipeline. A user's subclass may override `__call__`, which must then run."""
        if not isinstance(sample, Item) or type(self).__call__ is not Transform.__call__:
            token = _context_of_call.set(context)
            try:
                return self(sample, context.rng)
            finally:
                _context_of_call.reset(token)
        sample_kind(sample)
        if not isinstance(result := self.apply(sample, context), Item):
            raise TypeError(f"{type(self).__name__}.apply must return an item, not a {type(result).__name__}.")
        return result

    def _convert_item(self, item: Item[Any]) -> Item[Any]:
        """Convert the item to the class that this transform returns, with nothing drawn or moved."""
        return item

    def _metainfo(self, before: Metainfo) -> Metainfo:
        """Return the metainfo of the transformed items."""
        return before

    def _for_part(self, part: ItemPart) -> "Transform":
        """Return the transform for use on only the image or only the target. Its functions then get only that part."""
        if self.needs_partners:
            raise ValueError(f"{self._name()} changes both image and target. Give it as item_transform, or to map.")
        return self

    def _geometric_name(self) -> str | None:
        """Return the name of a step in this transform that moves pixels, or None."""
        return None

    def _name(self) -> str | None:
        """Return the name under which `Loader.stats` counts this step's time. A container has none."""
        return type(self).__name__

    def __repr__(self) -> str:
        """Show the settings in one line, without those that are private or have their default."""
        defaults = {
            name: repr(parameter.default) for name, parameter in inspect.signature(type(self)).parameters.items()
        }
        shown = ((name, repr(value)) for name, value in vars(self).items() if not name.startswith("_"))
        arguments = ", ".join(f"{name}={text}" for name, text in shown if text != defaults.get(name))
        return " ".join(f"{type(self).__name__}({arguments})".split())


class Geometric(Transform):
    """The base class for a transform that moves pixels.

    It works like `Transform`, but raises an error in a hook that may change only the image or only the target.

    Example:
        ```python
        class RandomShift(T.Geometric):
            def plan(self, item, context):
                x, y = context.rng.integers(-20, 21, size=2)
                return [T.AffineWarp([[1, 0, x], [0, 1, y]], size=item.size)]


        shifted = RandomShift()(image, rng=0)
        ```
    """

    def _geometric_name(self) -> str | None:
        return type(self).__name__


def run_transform(transform: Transform, sample: Any, context: Context) -> Any:
    """Run one step of a pipeline, time it, and name the sample in any error."""
    start = timing.start_step()
    try:
        return transform._run(sample, context)
    except Exception as error:
        if isinstance(sample, Item):
            name_sample(error, sample.key, transform)
        raise
    finally:
        timing.end_step(transform._name(), start)


def from_pillow(image: PIL.Image.Image) -> np.ndarray:
    """Convert a Pillow image to upright (H, W, 3) pixels, or (H, W, 1) ones if it is grey."""
    return upright_pixels(image)[..., : 1 if image.mode == "L" else 3]


def to_pillow(pixels: np.ndarray) -> PIL.Image.Image:
    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


class _BareImage(ImageWithLabel):
    """An image that was given without an item."""


class _Blank(Raster):
    """A stand-in for an image whose pixels do not matter."""

    def __init__(self, size: Size) -> None:
        self.size = size

    def read(self, window: Window) -> np.ndarray:
        return np.zeros((*window.size, 3), np.uint8)
