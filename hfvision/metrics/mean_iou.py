"""`MeanIoU`: the score of semantic masks."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from hfvision.loader.batch import Batch
from hfvision.metrics.distributed import check_stream, from_all_ranks, warn_of_unseen
from hfvision.streams.stages.base import pushed_to
from hfvision.streams.stream import Stream, dataset_of
from hfvision.utils import Array


class MeanIoU:
    """The mean intersection over union of semantic masks.

    Predictions are scored against the masks in the batches, at the batches' resolution. Padding and pixels with the
    ignore index do not count. Where tiles overlap, a pixel counts once for each tile.

    Args:
        stream: The validation stream, which must have semantic masks and named classes.
    """

    def __init__(self, stream: Stream) -> None:
        self._metainfo = check_stream(stream, "MeanIoU").metainfo
        if self._metainfo.task != "segmentation" or not self._metainfo.classes:
            raise ValueError(
                "MeanIoU scores a stream of semantic masks with named classes. For objects, see CocoMetric."
            )
        self._total = sum(part.stage.length for part, _ in pushed_to(dataset_of(stream).stage))
        self.reset()

    def reset(self) -> None:
        """Forget all predictions. Call this before the next validation."""
        self._counts: dict[Hashable, np.ndarray] = {}

    def update(self, batch: Batch, predictions: "Array | Sequence[Array]") -> None:
        """Add the predictions for one batch.

        Samples that are False in `batch.valid` are left out. A sample that comes twice counts once.

        Args:
            batch: The batch that the model saw.
            predictions: (B, H, W) integer labels from 0, or (B, classes, h, w) float logits, which are resized to the
                batch. A list with an entry for each image works too, and its entries may have the image's size before
                padding.
        """
        if not isinstance(batch, Batch) or batch.semantic is None:
            raise TypeError("MeanIoU.update takes a batch with semantic masks, and then the predictions.")
        if len(predictions) != len(batch):
            raise ValueError(f"There are predictions for {len(predictions)} images, but the batch has {len(batch)}.")
        for number in batch.valid.nonzero()[:, 0].tolist():
            truth = batch.semantic[number].long()
            key = batch.keys[number]
            try:
                labels = self._as_labels(predictions[number], truth, batch.sizes[number].tolist())
                self._counts[key, batch.image_ids[number]] = self._count_pixels(labels, truth)
            except ValueError as error:
                raise ValueError(f"The predictions for {key!r}: {error}") from None

    def compute(self) -> dict[str, Any]:
        """Compute the scores of all ranks together. Under `torch.distributed`, every rank must call this.

        Returns:
            A dict with `miou` and `pixel_accuracy`, each from 0 to 1, and `iou_per_class`, a dict by class name. A
            class that is neither annotated nor predicted has NaN and is left out of the mean.
        """
        counts = from_all_ranks(self._counts, "MeanIoU")
        warn_of_unseen("MeanIoU", len(counts), self._total)
        right, predicted, true = sum(counts.values(), np.zeros((3, len(self._metainfo.classes))))
        with np.errstate(invalid="ignore"):
            ious = right / (predicted + true - right)
            return {
                "miou": float(np.nansum(ious) / np.isfinite(ious).sum()),
                "pixel_accuracy": float(right.sum() / true.sum()),
                "iou_per_class": dict(zip(self._metainfo.classes, ious.tolist(), strict=True)),
            }

    def _as_labels(self, given: Any, truth: torch.Tensor, size: list[int]) -> torch.Tensor:
        """Convert labels or logits to labels of the padded or the unpadded size, on the device of the truth."""
        values = torch.as_tensor(given).detach().to(truth.device)
        count = len(self._metainfo.classes)
        fits = list(values.shape[-2:]) in (size, list(truth.shape))
        if values.ndim == 3 and values.is_floating_point() and len(values) == count:
            if not fits:
                values = torch.nn.functional.interpolate(values[None].float(), truth.shape, mode="bilinear")[0]
            return values.argmax(dim=0)
        if values.ndim != 2 or values.is_floating_point() or not fits:
            raise ValueError(
                f"They are {values.dtype} {tuple(values.shape)}. Give whole labels of shape {tuple(truth.shape)}, or "
                f"logits for the {count} classes."
            )
        return values.long()

    def _count_pixels(self, labels: torch.Tensor, truth: torch.Tensor) -> np.ndarray:
        """Count the pixels of each class that are right, that are predicted and that are true, as (3, classes)."""
        truth = truth[: labels.shape[0], : labels.shape[1]]
        count = len(self._metainfo.classes)
        is_scored = truth != self._metainfo.ignore_index
        labels = labels[is_scored]
        truth = truth[is_scored]
        labels_of_classes = labels[labels != self._metainfo.ignore_index]
        if len(stray := labels_of_classes[(labels_of_classes < 0) | (labels_of_classes >= count)]):
            raise ValueError(f"The label {int(stray[0])} is not among the classes, 0 to {count - 1}.")
        parts = truth[labels == truth], labels_of_classes, truth
        return torch.stack([part.bincount(minlength=count) for part in parts]).cpu().numpy()
