"""`MeanIoU` and `PanopticQuality`: the scores of segmentations, at the size at which they were annotated."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from hfvision.data.item import Item
from hfvision.loader.batch import Batch
from hfvision.metrics.base import Metric, refuse_other_numbering
from hfvision.metrics.predictions import NOT_SCORED, ClassNames, ScoredSample, errors_naming, label_table
from hfvision.render.warps import enclosing_window, invert, map_bounds, map_points
from hfvision.streams.stream import Stream
from hfvision.transforms.history import History
from hfvision.utils import Array
from hfvision.window import Size, Window

_VALUES_AT_ONCE = 2**24
_PIXELS_OF_OTHER_NUMBERING = 1000
_LEAST_AGREEMENT = 0.5  # of a stored mask with its resized copy


class OriginalPixels:
    """The pixels of a stored `item` that a `sample` of it shows, in a batch whose padded size is `canvas`.

    Attributes:
        window: Their place in the item.
        is_shown: (h, w) bool: which pixels of the window the sample shows.
    """

    def __init__(self, item: Item[Any], sample: ScoredSample, canvas: Size, device: torch.device) -> None:
        self._size = height, width = sample.history.size
        self._canvas = canvas
        matrix = sample.history.matrix @ invert(History.of(item).matrix)
        bounds = map_bounds(invert(matrix), (0, 0, width, height))
        self.window = enclosing_window(bounds).overlap(Window.whole(item.size))
        left, top, right, bottom = self.window.xyxy
        centres = np.stack(np.meshgrid(np.arange(left, right), np.arange(top, bottom)), axis=2) + 0.5
        self._points = torch.from_numpy(map_points(matrix, centres).astype(np.float32)).to(device)
        xs, ys = self._points.unbind(2)
        self.is_shown = (xs >= 0) & (xs < width) & (ys >= 0) & (ys < height)

    def fits(self, values: torch.Tensor) -> bool:
        return tuple(values.shape[-2:]) in (self._size, self._canvas)

    def of_labels(self, labels: torch.Tensor) -> torch.Tensor:
        """Take the nearest of (H, W) labels, which have the sample's size with or without the batch's padding."""
        xs, ys = self._points.long().unbind(2)
        return labels[ys.clamp(0, self._size[0] - 1), xs.clamp(0, self._size[1] - 1)].long()

    def of_logits(self, logits: torch.Tensor, is_unpadded: bool) -> torch.Tensor:
        """Interpolate (C, h, w) logits once, bilinearly and without aligned corners, and take the highest."""
        covered = self._size if is_unpadded else self._canvas
        grid = 2 * self._points / self._points.new_tensor(covered[::-1]) - 1
        rows = max(_VALUES_AT_ONCE // (len(logits) * max(self.window.width, 1)), 1)
        planes = logits[None].float()
        strips = (
            torch.nn.functional.grid_sample(planes, strip[None], padding_mode="border", align_corners=False)[0]
            for strip in grid.split(rows)
        )
        return torch.cat([strip.max(dim=0).indices for strip in strips])

    def semantic(self, item: Item[Any]) -> torch.Tensor:
        """Read the item's (h, w) int64 classes, with the ignore index where the sample does not show them."""
        labels = item.target.lazy_semantic.read(self.window).reshape(self.window.size).astype(np.int64)
        return torch.from_numpy(labels).to(self.is_shown.device).where(self.is_shown, item.target.ignore_index)


class MeanIoU(Metric[np.ndarray]):
    """The mean intersection over union of semantic masks, at the size of the stored masks.

    Pixels with the ignore index do not count, nor do those that a crop has left out. Where tiles overlap, a pixel
    counts once for each tile.

    Args:
        stream: The validation stream, which must have semantic masks and named classes.
        classes: The model's class names, as for `CocoMetric`.
    """

    def __init__(self, stream: Stream, *, classes: ClassNames | None = None) -> None:
        super().__init__(stream, classes)
        if self._metainfo.task != "segmentation" or not self._metainfo.classes:
            raise ValueError(
                "MeanIoU scores a stream of semantic masks with named classes. For objects, see CocoMetric."
            )

    def update(self, batch: Batch, predictions: "Array | Sequence[Array]") -> None:
        """Add the predictions for one batch.

        Samples that are False in `batch.valid` are left out. A sample that comes twice counts once.

        Args:
            batch: The batch that the model saw.
            predictions: (B, H, W) integer labels from 0, or (B, classes, h, w) float logits of any resolution that
                cover the padded batch. Logits are interpolated once, bilinearly, straight to the stored mask. A list
                with an entry for each image works too, and its entries may have the image's size before padding.
        """
        if not isinstance(batch, Batch) or batch.semantic is None:
            raise TypeError("MeanIoU.update takes a batch with semantic masks, and then the predictions.")
        if len(predictions) != len(batch):
            raise ValueError(f"There are predictions for {len(predictions)} images, but the batch has {len(batch)}.")
        is_list = isinstance(predictions, Sequence)
        for sample, (given, shown) in self._pairs(batch, list(zip(predictions, batch.semantic, strict=True))):
            name = self._name_of(sample)
            with errors_naming(sample):
                item = self._items[name]
                pixels = OriginalPixels(item, sample, (shown.shape[0], shown.shape[1]), shown.device)
                values = torch.as_tensor(given).detach().to(shown.device)
                labels = self._predicted_labels(values, pixels, sample, is_list)
                self._add(sample, name, self._count_pairs(self._true_labels(item, sample, pixels, shown), labels))

    def compute(self) -> dict[str, Any]:
        """Compute the scores of all ranks together. Under `torch.distributed`, every rank must call this.

        Returns:
            A dict with `miou` and `pixel_accuracy`, each from 0 to 1, and `iou_per_class`, a dict by class name. A
            class that is neither annotated nor predicted has NaN and is left out of the mean.

        Raises:
            ValueError: If the model finds the regions, but nearly always under labels of another numbering.
        """
        classes = self._metainfo.classes
        confusion = np.zeros((len(classes), len(classes) + 1), np.int64)
        for parts in self._gather().values():
            for cells, counts in parts:
                confusion.ravel()[cells] += counts
        if not self._model_classes.are_stated:
            refuse_other_numbering(confusion[:, :-1], classes, _PIXELS_OF_OTHER_NUMBERING)
        right = confusion.diagonal()
        with np.errstate(invalid="ignore"):
            ious = right / (confusion.sum(axis=0)[:-1] + confusion.sum(axis=1) - right)
            return {
                "miou": float(np.nansum(ious) / np.isfinite(ious).sum()),
                "pixel_accuracy": float(right.sum() / confusion.sum()),
                "iou_per_class": dict(zip(classes, ious.tolist(), strict=True)),
            }

    def _predicted_labels(
        self, values: torch.Tensor, pixels: OriginalPixels, sample: ScoredSample, is_of_list: bool
    ) -> torch.Tensor:
        """Convert labels or logits to the (h, w) labels of the stream's classes, or NOT_SCORED."""
        table = self._model_classes.table(sample.metainfo)
        if values.ndim == 3 and values.is_floating_point() and len(values) == len(table):
            labels = pixels.of_logits(values, is_of_list and tuple(values.shape[1:]) == sample.history.size)
        elif values.ndim == 2 and not values.is_floating_point() and pixels.fits(values):
            labels = pixels.of_labels(values)
        else:
            raise ValueError(
                f"They are {values.dtype} {tuple(values.shape)}. Give whole labels of shape {sample.history.size}, or "
                f"logits for the {len(table)} classes."
            )
        return self._scored_labels(table, labels, sample)

    def _scored_labels(self, table: np.ndarray, labels: torch.Tensor, sample: ScoredSample) -> torch.Tensor:
        """Look the labels up in the table. The ignore index becomes NOT_SCORED."""
        is_ignored = labels == sample.history.ignore_index
        if len(stray := labels[~is_ignored & ((labels < 0) | (labels >= len(table)))]):
            raise ValueError(f"The label {int(stray[0])} is not among the classes, 0 to {len(table) - 1}.")
        return labels.new_tensor([*table, NOT_SCORED])[labels.where(~is_ignored, len(table))]

    def _true_labels(
        self, item: Item[Any], sample: ScoredSample, pixels: OriginalPixels, shown: torch.Tensor
    ) -> torch.Tensor:
        """Return the (h, w) true labels, or NOT_SCORED. Unless it was scaled, the batch has them already."""
        classes = self._metainfo.classes
        table = label_table((sample.metainfo and sample.metainfo.classes) or classes, classes)
        of_batch = self._scored_labels(table, pixels.of_labels(shown), sample).where(pixels.is_shown, NOT_SCORED)
        if np.allclose(np.abs(sample.history.matrix.linear), np.abs(History.of(item).matrix.linear)):
            return of_batch
        stored = pixels.semantic(item)
        stored = stored.where(stored != item.target.ignore_index, NOT_SCORED)
        has_new_classes = not torch.isin(of_batch[of_batch != NOT_SCORED].unique(), stored.unique()).all()
        if has_new_classes or (stored == of_batch).float().mean() < _LEAST_AGREEMENT:
            raise ValueError(
                "A transform has changed the classes of its mask, so it cannot be scored at its original size. Change "
                "classes with map_classes, or write the changed masks first."
            )
        return stored

    def _count_pairs(self, truth: torch.Tensor, labels: torch.Tensor) -> np.ndarray:
        """Return as (2, N) the cells of the confusion matrix that occur, and their pixels. No class is its last."""
        columns = len(self._metainfo.classes) + 1
        counts = (truth * columns + labels % columns)[truth != NOT_SCORED].bincount().cpu().numpy()
        cells = np.flatnonzero(counts)
        return np.stack((cells, counts[cells]))


class PanopticQuality(Metric[np.ndarray]):
    """The panoptic quality of COCO, with the figures of panopticapi, at the size of the stored masks.

    Args:
        stream: The validation stream of a panoptic dataset, which has `things` in its metainfo.
        classes: The model's class names, as for `CocoMetric`.
    """

    def __init__(self, stream: Stream, *, classes: ClassNames | None = None) -> None:
        super().__init__(stream, classes)
        if self._metainfo.task != "segmentation" or not self._metainfo.things:
            raise ValueError("PanopticQuality scores a dataset with things and stuff, such as coco_panoptic.")
        self._is_thing = np.isin(self._metainfo.classes, self._metainfo.things)

    def update(self, batch: Batch, predictions: Sequence[Mapping[str, Any]]) -> None:
        """Add the predictions for one batch.

        Args:
            batch: The batch that the model saw.
            predictions: For each image a dict as from the panoptic post-processing of `transformers`. `segmentation`
                has the (H, W) id of each pixel's segment, with or without the batch's padding. `segments_info` lists
                the `id` and the `label_id` of each segment. Pixels of any other id have no class.
        """
        if not isinstance(batch, Batch):
            raise TypeError("PanopticQuality.update takes a batch, and then the predictions.")
        canvas = batch.images.shape[-2], batch.images.shape[-1]
        for sample, given in self._pairs(batch, predictions):
            name = self._name_of(sample)
            with errors_naming(sample):
                pixels = OriginalPixels(self._items[name], sample, canvas, torch.device("cpu"))
                found = self._predicted_segments(given, pixels, sample)
                self._add(sample, name, self._count(*self._true_segments(self._items[name], pixels), *found))

    def compute(self) -> dict[str, Any]:
        """Compute the scores of all ranks together. Under `torch.distributed`, every rank must call this.

        Returns:
            A dict with `pq`, `sq` and `rq`, the same with the suffixes `_things` and `_stuff`, and `pq_per_class`, a
            dict by class name. Each is from 0 to 1, or NaN without any segment.
        """
        right, wrong, missed, iou = np.sum([counts for parts in self._gather().values() for counts in parts], axis=0)
        is_there = right + wrong + missed > 0
        weight = np.where(is_there, right + (wrong + missed) / 2, np.nan)
        qualities = {"pq": iou / weight, "sq": iou / right.clip(1), "rq": right / weight}
        groups = {"": is_there, "_things": is_there & self._is_thing, "_stuff": is_there & ~self._is_thing}
        return {
            name + suffix: float(values[chosen].mean()) if chosen.any() else np.nan
            for suffix, chosen in groups.items()
            for name, values in qualities.items()
        } | {"pq_per_class": dict(zip(self._metainfo.classes, qualities["pq"].tolist(), strict=True))}

    def _predicted_segments(
        self, given: Mapping[str, Any], pixels: OriginalPixels, sample: ScoredSample
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (h, w) number of each pixel's segment, and their labels. Segment 0 has no class."""
        ids = torch.as_tensor(given["segmentation"]).cpu()
        if ids.ndim != 2 or not pixels.fits(ids):
            raise ValueError(f"The segmentation has shape {tuple(ids.shape)}, and the image {sample.history.size}.")
        table = self._model_classes.table(sample.metainfo)
        label_of = {int(segment["id"]): int(segment["label_id"]) for segment in given["segments_info"]}
        if stray := [label for label in label_of.values() if label not in range(len(table))]:
            raise ValueError(f"The label {stray[0]} is not among the classes, 0 to {len(table) - 1}.")
        present, numbers = pixels.of_labels(ids).unique(return_inverse=True)
        labels = np.array(
            [table[label_of[segment]] if segment in label_of else NOT_SCORED for segment in present.tolist()]
        )
        return ((numbers + 1) * pixels.is_shown).numpy(), np.append(NOT_SCORED, labels)

    def _true_segments(self, item: Item[Any], pixels: OriginalPixels) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the same for the annotations, and which segments are crowds. All of a stuff's pixels are one."""
        semantic = pixels.semantic(item).numpy()
        count = len(self._is_thing)
        is_stuff = ~np.append(self._is_thing, True)[semantic.clip(max=count)]
        segments = (semantic + 1) * is_stuff
        objects = item.target.instances
        objects = objects[self._is_thing[objects.labels]]
        for number, shape in enumerate(objects.shapes, count + 1):
            if not (patch := shape.cut(item.size, pixels.window)).window.is_empty:
                segments[patch.window.relative_to(pixels.window).slices][patch.pixels != 0] = number
        labels = np.concatenate(([NOT_SCORED], np.arange(count), objects.labels))
        return segments * pixels.is_shown.numpy(), labels, np.append(np.zeros(count + 1), objects.iscrowd) != 0

    def _count(
        self, true: np.ndarray, true_labels: np.ndarray, is_crowd: np.ndarray, found: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        """Count as (4, classes) the right, wrong and missed segments, and sum the IoU of the right ones."""
        shape = len(true_labels), len(labels)
        shared = np.bincount((true * len(labels) + found).ravel(), minlength=shape[0] * shape[1]).reshape(shape)
        true_areas = shared.sum(axis=1)
        areas = shared.sum(axis=0)
        is_alike = (true_labels[:, None] == labels) & (labels != NOT_SCORED)
        # What a segment has of the pixels without a class does not count against it.
        ious = shared / np.maximum(true_areas[:, None] + areas - shared - shared[0], 1)
        is_match = is_alike & ~is_crowd[:, None] & (ious > 0.5)
        excused = shared[0] + (shared * is_alike)[is_crowd].sum(axis=0)
        is_wrong = ~is_match.any(axis=0) & (labels != NOT_SCORED) & (areas > 0) & (excused <= areas / 2)
        is_missed = ~is_match.any(axis=1) & (true_labels != NOT_SCORED) & (true_areas > 0) & ~is_crowd
        matched = true_labels[np.nonzero(is_match)[0]]
        count = partial(np.bincount, minlength=len(self._is_thing))
        right, wrong, missed = count(matched), count(labels[is_wrong]), count(true_labels[is_missed])
        return np.stack((right, wrong, missed, count(matched, ious[is_match])))
