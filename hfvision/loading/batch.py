"""`Batch`: what a training step gets."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from hfvision.errors import warn
from hfvision.items.metainfo import Metainfo
from hfvision.loading.devices import host_values, moved, single_objects
from hfvision.loading.for_transformers import model_inputs
from hfvision.loading.for_ultralytics import ultralytics_inputs
from hfvision.pipeline.history import History
from hfvision.window import Window


@dataclass(eq=False)
class Batch:
    """B samples. Images of unequal size are padded with zeros on the right and at the bottom, and so are masks.

    Attributes:
        images: (B, C, H, W), or (B, T, C, H, W) for clips; channels-last in memory. uint8 or the dtype of native
            pixels, or float32 if the Loader normalises.
        targets: For each image a dict of tensors: the extras that are one number and, if the items have them, `boxes`
            (N, 4) float32 xyxy or (N, 5) xyxyr in pixels, `labels` (N,) int64 from 0, `area`, `iscrowd`, `masks`
            (N, H, W) uint8, `keypoints` (N, K, 3) and the objects' other numbers.
        keys: The items' keys.
        image_ids: The source's ids for the images.
        sizes: (B, 2) int64, each image's (height, width) before padding.
        valid: (B,) bool, False for samples that were added to keep ranks in step.
        semantic: (B, H, W) uint8, or int32 where labels exceed 255, padded with the ignore index. For segmentation.
        labels: (B,) int64, -1 where an image has no label. For several labels an image, (B, classes) float32 of 0
            and 1, or after mixing the share of each class. For regression, the (B,) or (B, D) float32 values.
        captions: The strings of each image. For captioning.
        source_keys, windows: For tiles, the key of the whole image and the tile's place in it.
        extras: Every extra of the samples, by name, but for the objects' numbers, which are in `targets`. Numbers,
            and arrays, tensors and lists of numbers, are one (B, ...) tensor where their shapes agree, and otherwise a
            list of tensors. A raster, such as a trimap, is (B, H, W), padded with its fill. Anything else is a list of
            the values. A list has None where a sample lacks the extra.
        view_batches: After `Stream.views`, a Batch or a list of them for each name. All else is that of the first view.
        rasters: The items' rasters by name. A second image is like `images`, and is normalised too. Any other is
            (B, H, W), or (B, C, H, W) if it has several bands, with int32 for uint16.
    """

    images: torch.Tensor
    targets: list[dict[str, torch.Tensor]]
    keys: list[str]
    image_ids: list[int | str | None]
    sizes: torch.Tensor
    valid: torch.Tensor
    semantic: torch.Tensor | None = None
    labels: torch.Tensor | None = None
    captions: list[list[str]] | None = None
    source_keys: Sequence[str] = ()
    windows: Sequence[Window | None] = ()
    extras: dict[str, Any] = field(default_factory=dict)
    # The items' metainfo and histories, pickled: few batches are asked for them, and the training process is busy.
    _origins: bytes = b""
    view_batches: dict[str, Any] = field(default_factory=dict)
    rasters: dict[str, torch.Tensor] = field(default_factory=dict)
    _second_images: Sequence[str] = ()

    @property
    def views(self) -> dict[str, Any]:
        """After `Stream.views`, the `images` of each view: a tensor, or a list of tensors, for each name."""
        return _for_views(self.view_batches, lambda batch: batch.images)

    def __len__(self) -> int:
        return len(self.keys)

    def __repr__(self) -> str:
        return f"<Batch: images {tuple(self.images.shape)} {self.images.dtype} on {self.images.device}>"

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """A batch with all its tensors on that device. For MPS, float64 extras become float32."""
        device = torch.device(device)
        return self._with_tensors(lambda tensor: moved(tensor, device, non_blocking))

    def pin_memory(self) -> "Batch":
        """Called by a stock DataLoader with `pin_memory=True`."""
        return self._with_tensors(torch.Tensor.pin_memory)

    def to_torchvision(self, crowds: bool | None = None) -> tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]:
        """`images, targets` for torchvision's detectors, without padding.

        Images are (C, H, W) float32 from 0 to 1. Labels count from 1, since those models keep 0 for the background.

        Args:
            crowds: Whether crowds stay. The models train on them as on single objects, so by default they stay with a
                warning.
        """
        if self.images.dtype != torch.uint8:
            raise ValueError(
                "to_torchvision takes uint8 images, as those models normalise. Make the Loader without normalize=."
            )
        if "boxes" not in self.targets[0] or self.targets[0]["boxes"].shape[1] != 4:
            raise ValueError(
                "to_torchvision is for upright boxes. Use batch.images with its labels, semantic or targets."
            )
        if crowds is None and any(host_values(target["iscrowd"]).any() for target in self.targets):
            warn(
                "The batch has crowds, on which torchvision's models train as on single objects. Leave them out with "
                "to_torchvision(crowds=False), or keep them with crowds=True."
            )
        images, targets = [], []
        for image, target, (height, width) in zip(
            self.images, self.targets, host_values(self.sizes).tolist(), strict=True
        ):
            images.append(image[:, :height, :width] / 255)
            if crowds is not None and not crowds:
                single = single_objects(target)
                target = {name: values[single] if values.ndim else values for name, values in target.items()}
            masks = {"masks": target["masks"][:, :height, :width]} if "masks" in target else {}
            targets.append(target | masks | {"labels": target["labels"] + 1})
        return images, targets

    def to_transformers(self, processor: Any) -> dict[str, Any]:
        """`pixel_values`, `labels` and maybe `pixel_mask`, as a plain dict for the model of this image processor.

        The pixels are rescaled and normalised as the processor says, but not resized. Crowds are left out. MaskFormer
        and Mask2Former get `mask_labels` and `class_labels`: a mask for each class of a semantic mask, or else for each
        object. A panoptic dataset gives one for each object and one for each class of stuff.
        """
        return model_inputs(self, processor)

    def to_ultralytics(self, mask_ratio: int = 4) -> dict[str, Any]:
        """The dict that Ultralytics' losses take, with uint8 `img` as its loader gives it. Crowds are left out.

        It has `batch_idx` (N,), `cls` (N, 1) and `bboxes` (N, 4), as centres and sides in shares of the padded image,
        with clockwise radians as a fifth column if they are rotated. Keypoints are shares too. `masks` is one plane
        for each image, `mask_ratio` times smaller, with the number of each object from 1. For classification it has
        `img`, from 0 to 1 unless the Loader normalises, and `cls` (B,).
        """
        return ultralytics_inputs(self, mask_ratio)

    def to_original(self, predictions: Sequence[Any]) -> list[Any]:
        """Map each image's predictions back to its picture as it was before any transform. See `Item.to_original`."""
        if len(predictions) != len(self) or isinstance(predictions, dict):
            raise ValueError(f"to_original takes a list with the predictions for each of the {len(self)} images.")
        return [history.to_original(own) for history, own in zip(self._unpickled()[1], predictions, strict=True)]

    def _unpickled(self) -> tuple[Metainfo | None, list[History]]:
        """The metainfo of all the items, unless they differ, and the history of each."""
        metainfo, histories = pickle.loads(self._origins)
        return metainfo, list(map(History.unpacked, histories))

    def _with_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        change = _once_for_each(change)

        def changed(value: Any) -> Any:
            return change(value) if isinstance(value, torch.Tensor) else value

        targets = [{name: changed(value) for name, value in target.items()} for target in self.targets]
        extras = {
            name: list(map(changed, value)) if isinstance(value, list) else changed(value)
            for name, value in self.extras.items()
        }
        tensors = {name: changed(value) for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        views = _for_views(self.view_batches, lambda batch: batch._with_tensors(change))
        rasters = {name: change(values) for name, values in self.rasters.items()}
        return replace(self, targets=targets, extras=extras, view_batches=views, rasters=rasters, **tensors)

    def _with_images(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        change = _once_for_each(change)
        views = _for_views(self.view_batches, lambda batch: batch._with_images(change))
        rasters = {name: change(own) if name in self._second_images else own for name, own in self.rasters.items()}
        return replace(self, images=change(self.images), view_batches=views, rasters=rasters)


def _for_views(batches: dict[str, Any], take: Callable[[Batch], Any]) -> dict[str, Any]:
    return {name: list(map(take, own)) if isinstance(own, list) else take(own) for name, own in batches.items()}


def _once_for_each(change: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    """A batch and its first view share their tensors, and go on doing so."""
    changed: dict[int, torch.Tensor] = {}

    def once(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in changed:
            changed[id(tensor)] = change(tensor)
        return changed[id(tensor)]

    return once
