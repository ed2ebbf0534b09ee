"""`Batch`: what a training step gets."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hfvision.loader.device import NoData, Normalizer, beside, host_values, moved, single_objects
from hfvision.loader.model_inputs import Origins, transformers_inputs, ultralytics_inputs
from hfvision.transforms.history import History
from hfvision.window import Window

if TYPE_CHECKING:
    from transformers import BaseImageProcessor


@dataclass(eq=False)
class Batch:
    """B samples as tensors, from a `Loader` or from `collate`.

    Images of unequal size are padded with zeros on the right and at the bottom, and so are instance masks.

    Attributes:
        images: (B, C, H, W), or (B, T, C, H, W) for clips, channels-last in memory. The dtype is uint8, that of native
            pixels, or float32 if the Loader normalises.
        targets: A dict of tensors for each image. For objects it has `boxes`, (N, 4) xyxy or (N, 5) xyxyr float32 in
            pixels, and `labels`, (N,) int64 from 0. If the items have them, it also has `area`, `iscrowd`, `masks` (N,
            H, W) uint8, `keypoints` (N, K, 3), the objects' other numbers, and the extras that are one number.
            Objects that lack a number which others have get NaN, -1 or False.
        keys: The key of each sample.
        image_ids: The source's id for each image.
        sizes: (B, 2) int64, each image's (height, width) before padding.
        valid: (B,) bool. It is False for a sample that was added to keep the ranks in step, or that replaces a skipped
            one.
        semantic: For segmentation, (B, H, W) uint8, or int32 for 16-bit masks, padded with the ignore index. Give a
            loss `semantic.long()`.
        labels: For classification, (B,) int64, with -1 for an unlabelled image. With several labels an image, it is (B,
            classes) float32 of 0 and 1, and after mixing it has the share of each class. For regression, it has the
            (B,) or (B, D) float32 values.
        captions: For captioning, a list of strings for each image.
        source_keys: For tiles, the key of the whole image.
        windows: For tiles, the tile's place in the whole image.
        extras: The samples' further fields, by name. Numbers, arrays, tensors and lists of numbers become one (B, ...)
            tensor if their shapes agree, and otherwise a list of tensors. A raster, such as a trimap, is (B, H, W),
            padded with its fill. Anything else is a list of the values. A list has None where a sample lacks the extra.
            What some stored samples lack, or have in another length, is a list in all of a Loader's batches. The
            objects' numbers are in `targets` instead.
        view_batches: After `Stream.views`, a Batch or a list of them for each name. The other attributes are then those
            of the first view.
        rasters: The items' rasters, by name. A second image is shaped and normalised like `images`. Any other is (B, H,
            W), or (B, C, H, W) if it has several bands, with int32 in place of uint16.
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
    _nodata: NoData = ()
    _second_images: dict[str, NoData] = field(default_factory=dict)

    @property
    def views(self) -> dict[str, Any]:
        """After `Stream.views`, the `images` of each view: a tensor, or a list of tensors, for each name."""
        return _for_views(self.view_batches, lambda batch: batch.images)

    @property
    def sources(self) -> torch.Tensor:
        """(B,) int64: the number of each sample's stream in the last `concat` or `mix`, or 0 without one."""
        return beside(self.sizes, [provenance.source for provenance in self._unpickled().provenances])

    @property
    def known_classes(self) -> torch.Tensor:
        """(B, classes) bool: the classes that each sample's source labels, so that a loss can leave out the rest.

        In LVIS, they are those that an image is known to have or to lack. A mixed image has those of all its parts.
        """
        metainfo, _, provenances = self._unpickled()
        if metainfo is None:
            raise ValueError("The samples of this batch have no classes in common. Take them from one stream.")
        lists = [provenance.known_classes for provenance in provenances]
        rows = {known: np.isin(metainfo.classes, metainfo.classes if known is None else known) for known in set(lists)}
        return beside(self.valid, np.stack([rows[known] for known in lists]))

    def __len__(self) -> int:
        return len(self.keys)

    def __repr__(self) -> str:
        return f"<Batch: images {tuple(self.images.shape)} {self.images.dtype} on {self.images.device}>"

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """Return a batch with all its tensors on a device.

        Args:
            device: The device. On MPS, float64 extras become float32.
            non_blocking: Copy asynchronously where possible, as in `torch.Tensor.to`.
        """
        device = torch.device(device)
        return self._with_tensors(lambda tensor: moved(tensor, device, non_blocking))

    def pin_memory(self) -> "Batch":
        """Return a batch in pinned memory. A stock DataLoader with `pin_memory=True` calls this."""
        return self._with_tensors(torch.Tensor.pin_memory)

    def to_torchvision(self, crowds: bool = False) -> tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]:
        """Convert to the inputs of torchvision's detectors. The batch must be uint8, with upright boxes.

        Args:
            crowds: Keep crowds and ignored regions, on which the models then train as on single objects.

        Returns:
            The lists `images` and `targets`, without padding. Each image is (C, H, W) float32 from 0 to 1. Labels count
            from 1, since those models keep 0 for the background.

        Example:
            ```python
            batch = next(iter(hfvision.Loader(hfvision.stream("shards/coco", "train"), batch_size=2)))
            images, targets = batch.to_torchvision()
            ```
        """
        if self.images.dtype != torch.uint8:
            raise ValueError(
                "to_torchvision takes uint8 images, as those models normalise. Make the Loader without normalize=."
            )
        if "boxes" not in self.targets[0] or self.targets[0]["boxes"].shape[1] != 4:
            raise ValueError(
                "to_torchvision is for upright boxes. Use batch.images with its labels, semantic or targets."
            )
        images = []
        targets = []
        sizes = host_values(self.sizes).tolist()
        for image, target, (height, width) in zip(self.images, self.targets, sizes, strict=True):
            images.append(image[:, :height, :width] / 255)
            if not crowds:
                single = single_objects(target)
                target = {name: values[single] if values.ndim else values for name, values in target.items()}
            masks = {"masks": target["masks"][:, :height, :width]} if "masks" in target else {}
            targets.append(target | masks | {"labels": target["labels"] + 1})
        return images, targets

    def to_transformers(self, processor: "BaseImageProcessor") -> dict[str, Any]:
        """Convert to the inputs of a model from `transformers`.

        The pixels get the values and the order of channels that the processor gives them, but are not resized.
        Boxes become centres and sides, as shares of the image without its padding. Crowds are left out.

        A model of depth gets the raster `depth` as its labels, with 0 where that has none. Grounding DINO gets one text
        for the batch, with the classes, or with the objects' own `text`, `phrase` or `caption` if they have one.

        MaskFormer, Mask2Former and EoMT get `mask_labels` and `class_labels`: a mask for each class of a semantic mask,
        or else for each object. A panoptic dataset gives one for each object and one for each class of stuff. Finding
        the classes of semantic masks is the only case in which the batch's conversions wait for a GPU. The processor's
        `do_reduce_labels` is not applied, and gives a warning unless the dataset's labels were reduced already.

        Post-process with `target_sizes=batch.sizes`, which is what `to_original`, `coco_results` and the metrics take.
        `orig_size` is wrong after a transform that pads or crops, such as `Letterbox`. There is a warning then, and
        `pixel_mask` covers that padding.

        Args:
            processor: The model's image processor. Grounding DINO needs its whole processor, with the tokenizer.

        Returns:
            A plain dict of `pixel_values` (B, C, H, W), `labels`, and `pixel_mask` (B, H, W) if the processor pads.

        Raises:
            ValueError: For rotated boxes, for a model that needs other prompts, such as SAM, and for a processor that
                cuts images into patches. Also for padded images that the model would misread.
        """
        return transformers_inputs(self, processor)

    def to_ultralytics(self, mask_ratio: int = 4) -> dict[str, Any]:
        """Convert to the dict that Ultralytics' losses take. Crowds are left out.

        Args:
            mask_ratio: How many times smaller than the images the masks are, on each side.

        Returns:
            For objects, uint8 `img`, `batch_idx` (N,), `cls` (N, 1) and `bboxes` (N, 4). Boxes are centres and sides as
            shares of the padded image, with clockwise radians as a fifth column if they are rotated. `keypoints` are
            shares too. `masks` has one plane for each image, in which the objects are numbered from 1. For
            classification, the dict has `img`, from 0 to 1 unless the Loader normalises, and `cls` (B,).
        """
        return ultralytics_inputs(self, mask_ratio)

    def to_original(self, predictions: Sequence[Any]) -> list[Any]:
        """Map each image's predictions back to its picture as it was before any transform.

        Args:
            predictions: One entry for each image, in the batch's pixels and in any form that `Item.to_original` takes,
                such as a dict with (N, 4) xyxy `boxes`.

        Returns:
            The predictions in the same form, in the pixels of the original pictures.
        """
        return [history.to_original(found) for history, found in self._with_histories(predictions, "to_original")]

    def from_original(self, predictions: Sequence[Any]) -> list[Any]:
        """Map each image's predictions from its original picture to the batch. It is the inverse of `to_original`.

        Args:
            predictions: One entry for each image, in any form that `Item.from_original` takes.

        Returns:
            The predictions in the same form. Boxes that the batch does not show have no area.
        """
        return [history.from_original(found) for history, found in self._with_histories(predictions, "from_original")]

    def _with_histories(self, predictions: Sequence[Any], method: str) -> Iterator[tuple[History, Any]]:
        if len(predictions) != len(self) or isinstance(predictions, dict):
            raise ValueError(f"{method} takes a list with the predictions for each of the {len(self)} images.")
        return zip(self._unpickled().histories, predictions, strict=True)

    def _unpickled(self) -> Origins:
        metainfo, histories, provenances = pickle.loads(self._origins)
        return Origins(metainfo, list(map(History.unpacked, histories)), provenances)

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

    def _with_images(self, change: Normalizer) -> "Batch":
        change = _once_for_each(change)
        views = _for_views(self.view_batches, lambda batch: batch._with_images(change))
        rasters = {
            name: change(values, self._second_images[name]) if name in self._second_images else values
            for name, values in self.rasters.items()
        }
        return replace(self, images=change(self.images, self._nodata), view_batches=views, rasters=rasters)


def _for_views(batches: dict[str, Any], take: Callable[[Batch], Any]) -> dict[str, Any]:
    return {name: list(map(take, view)) if isinstance(view, list) else take(view) for name, view in batches.items()}


def _once_for_each(change: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap `change` to run once for each tensor, so that a batch and its first view keep sharing their tensors."""
    changed: dict[int, torch.Tensor] = {}

    def once(tensor: torch.Tensor, *arguments: Any) -> torch.Tensor:
        if id(tensor) not in changed:
            changed[id(tensor)] = change(tensor, *arguments)
        return changed[id(tensor)]

    return once
