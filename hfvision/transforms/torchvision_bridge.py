"""A torchvision v2 transform as a step."""

import copy
from typing import TYPE_CHECKING, Any

from hfvision.errors import warn
from hfvision.items.item import Item, Label
from hfvision.items.objects import Objects, objects_of, with_objects
from hfvision.items.semantic import MaskTarget
from hfvision.pipeline.context import Context
from hfvision.pipeline.history import History
from hfvision.pipeline.operations import warn_if_sides_are_unknown
from hfvision.pipeline.transform import Part, Transform
from hfvision.pipeline.tv_tensors import pixels_of, to_tv_tensors
from hfvision.targets.table import sample_kind
from hfvision.transforms.motion import Motion, probes

if TYPE_CHECKING:
    from torchvision.transforms import v2

__all__ = ["FromTorchvision"]

_STILL_MODULES = ("_color", "_misc", "_augment", "_container", "_meta", "_type_conversion")


class FromTorchvision(Transform):
    """Run a torchvision v2 transform as a step, seeded for each sample and not fused.

    Targets follow hfvision's rules: new pixels of a semantic mask get the ignore index, boxes are fitted to rotated or
    cut masks, vanished objects are dropped, keypoints off the canvas get visibility 0, and a mirror swaps left and
    right keypoints.

    torchvision still decides where a mask is sampled and where a keypoint lands, which differs from hfvision by up to
    half a source pixel, and which labels its edge padding mirrors.

    Args:
        transform: A transform from `torchvision.transforms.v2`. It must keep the image's dtype, so leave out `ToDtype`
            and `Normalize`.

    Example:
        ```python
        from torchvision.transforms import v2

        inverted = T.FromTorchvision(v2.RandomInvert(p=0.5))(image, rng=0)
        ```
    """

    _image_only = False

    def __init__(self, transform: "v2.Transform") -> None:
        from torchvision.transforms import v2

        if not isinstance(transform, v2.Transform):
            raise TypeError(f"FromTorchvision takes a transform of torchvision.transforms.v2, not {transform!r}.")
        self.transform = transform

    def _given(self, part: Part) -> Transform:
        adapted = copy.copy(self)
        adapted._image_only = part == "image"
        return adapted

    def _parts(self) -> list[Any]:
        steps = [self.transform]
        for step in steps:
            steps += getattr(step, "transforms", ())
        return steps

    def _geometric_name(self) -> str | None:
        """A transform counts as geometric unless it is known to leave pixels in place."""
        for step in self._parts():
            library, _, module = type(step).__module__.rpartition(".")
            if library != "torchvision.transforms.v2" or module not in _STILL_MODULES:
                return type(step).__name__
        return None

    def _takes_only_images(self) -> bool:
        """RandAugment and its kin refuse masks."""
        from torchvision.transforms import v2

        policies = v2.AutoAugment, v2.RandAugment, v2.TrivialAugmentWide, v2.AugMix
        return any(isinstance(step, policies) for step in self._parts())

    def _without_rasters(self, label: Label, is_resized: bool) -> Label:
        """Drops the rasters that an image-only policy cannot move. The image hook keeps them if the size stays."""
        rasters = label.extras.rasters()
        if not rasters or (self._image_only and not is_resized):
            return label
        names = ", ".join(map(repr, rasters))
        warn(f"Left out the extra {names}, which torchvision's automatic augmentations cannot move.")
        return label.replace(extras={name: value for name, value in label.extras.stored.items() if name not in rasters})

    def _apply(self, item: Item[Any], context: Context) -> Item[Any]:
        import torch

        moving, target = self._geometric_name(), item.target
        if moving and sample_kind(item).has_geometry and not isinstance(target, Objects | MaskTarget):
            raise TypeError(f"torchvision's {moving} cannot move the target of a {type(item).__name__}.")
        if moving and item._rasters and self._takes_only_images():
            raise TypeError(f"torchvision's {moving} cannot move the raster {min(item._rasters)!r}. Use hfvision's.")
        rasters, leaves_label = item._rasters, isinstance(target, Label) and self._takes_only_images()
        image, sent = _send(item, bool(moving) and not leaves_label, sends_objects=not self._image_only)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(context.rng.integers(2**63)))
            image, received = self.transform(image, sent) if sent else (self.transform(image), {})
        pixels = pixels_of(image, item.lazy_image.dtype)
        size = pixels.shape[-3], pixels.shape[-2]
        if leaves_label:
            target = self._without_rasters(target, size != item.size)
        elif received and moving:
            motion = Motion(
                received | {name: received[name][0] for name in received.keys() & {"sources"}}, item.size, size
            )
            target, rasters = motion.moved(target), motion.moved_rasters(item)
            if motion.is_mirror:
                warn_if_sides_are_unknown(item)
        elif received:
            target = _kept(target, received)
        history = History.of(item).after_unknown(moving, size) if moving else item.history
        return item.replace(image=pixels, target=target, history=history, rasters=rasters)


def _send(item: Item[Any], moving: bool, sends_objects: bool) -> tuple[Any, dict[str, Any]]:
    """The inputs for torchvision. Each object's index stands in for its label, to show which objects survive."""
    import torch
    from torchvision import tv_tensors

    target, objects = item.target, objects_of(item.target)
    plain = item if objects is None else item.replace(target=with_objects(target, objects.replace(masks=None)))
    image, fields = to_tv_tensors(plain)
    sent: dict[str, Any] = {}
    if objects is not None and sends_objects:
        sent |= {"boxes": fields["boxes"], "labels": torch.arange(len(objects))}
    if not moving:
        return image, sent
    found = probes(item)
    if "sources" in found:
        # torchvision filters masks along with the labels if their lengths match, so make the lengths differ.
        copies = 2 if objects is not None and len(objects) == 1 else 1
        sent["sources"] = tv_tensors.Mask(found["sources"][None].repeat(copies, axis=0))
    if "points" in found:
        sent["points"] = tv_tensors.KeyPoints(found["points"], canvas_size=item.size)
    return image, sent


def _kept(target: Any, received: dict[str, Any]) -> Any:
    objects = objects_of(target)
    assert objects is not None
    return with_objects(target, objects[received["labels"]])
