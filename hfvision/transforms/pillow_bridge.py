"""A function of Pillow images as a step."""

import re
from collections.abc import Callable
from typing import Any

import PIL.Image

from hfvision.codecs.decoding import upright_pixels
from hfvision.items.item import Item
from hfvision.pipeline.context import Context
from hfvision.pipeline.history import History
from hfvision.pipeline.seeding import seeded_globals
from hfvision.pipeline.transform import Transform
from hfvision.render.fusing import NoPhotoError
from hfvision.targets.table import sample_kind

__all__ = ["FromPIL"]

_GEOMETRIC = re.compile(r"\w*(Flip|Rotat|Affine|Perspective|Elastic|Crop|Resize|Augment|AugMix|mirror|flip)\w*")


class FromPIL(Transform):
    """Run a function of Pillow images, such as one of timm's, as a step. It is not fused.

    The global generators of Python, NumPy and torch are seeded for each sample while the function runs. The target
    cannot follow the pixels. If the target has geometry, a function therefore raises an error when it changes the size
    or when its name says that it moves pixels, as "RandomFlip" does.

    Args:
        function: A function that takes a Pillow image and returns one.

    Example:
        ```python
        import PIL.ImageOps

        inverted = T.FromPIL(PIL.ImageOps.invert)(image)
        ```
    """

    def __init__(self, function: Callable[[PIL.Image.Image], PIL.Image.Image]) -> None:
        if not callable(function):
            raise TypeError(f"FromPIL takes a function of a Pillow image, not {function!r}.")
        self.function = function
        found = _GEOMETRIC.search(getattr(function, "__name__", None) or repr(function))
        self._moving = found and found[0]

    def __repr__(self) -> str:
        return f"FromPIL({self.function!r})"

    def _geometric_name(self) -> str | None:
        return self._moving

    def _apply(self, item: Item[Any], context: Context) -> Item[Any]:
        if len(item.lazy_image.shape) != 3:
            raise TypeError(f"FromPIL takes one image, and cannot serve a {type(item).__name__}.")
        if item.lazy_image.kind != "photo":
            raise NoPhotoError("FromPIL", item.lazy_image)
        with seeded_globals(context.rng):
            made = self.function(PIL.Image.fromarray(item.image[..., 0] if item.image.shape[2] == 1 else item.image))
        if not isinstance(made, PIL.Image.Image):
            raise TypeError(
                f"The function of FromPIL must return a Pillow image, not a {type(made).__name__}. Leave out ToTensor "
                "and Normalize, and give Loader(normalize=)."
            )
        pixels = upright_pixels(made)[..., : 1 if made.mode == "L" else 3]
        size = pixels.shape[0], pixels.shape[1]
        if not (self._moving or size != item.size):
            return item.replace(image=pixels)
        name = self._moving or "The function"
        if sample_kind(item).has_geometry or item._rasters:
            raise TypeError(
                f"{name} moves pixels, "
                f"but FromPIL cannot move the {'rasters' if item._rasters else 'target'} of a {type(item).__name__}. "
                "Use one of hfvision's transforms, FromTorchvision or FromAlbumentations."
            )
        return item.replace(image=pixels, history=History.of(item).after_unknown(name, size))
