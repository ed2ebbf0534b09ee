"""Scores the outputs of a model from `transformers`, through its processor's own post-processing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from hfvision import ops
from hfvision.evaluation.coco_metric import CocoMetric
from hfvision.evaluation.mean_iou import MeanIoU
from hfvision.loading.batch import Batch
from hfvision.streaming.stream import Stream


@dataclass
class Scorer:
    metric: CocoMetric | MeanIoU
    processor: Any
    predictions: Callable[[Any, Batch, Any], Any]

    def update(self, batch: Batch, outputs: Any) -> None:
        self.metric.update(batch, self.predictions(self.processor, batch, outputs))

    def figures(self) -> dict[str, float]:
        """Those that are one number, as the Trainer logs nothing else."""
        return {name: value for name, value in self.metric.compute().items() if isinstance(value, float)}


def scorer_for(stream: Any, processor: Any) -> Scorer | None:
    """None if the stream and the model are for a task that has no metric here."""
    if not isinstance(stream, Stream) or not stream.metainfo.classes:
        return None
    processor, task = getattr(processor, "image_processor", processor), stream.metainfo.task
    if task == "segmentation" and hasattr(processor, "post_process_semantic_segmentation"):
        return Scorer(MeanIoU(stream), processor, _semantic_masks)
    if task == "detection" and hasattr(processor, "post_process_object_detection"):
        return Scorer(CocoMetric(stream), processor, _boxes)
    if task == "detection" and hasattr(processor, "post_process_instance_segmentation"):
        return Scorer(CocoMetric(stream), processor, _instances)
    return None


def _padded_sizes(batch: Batch) -> list[tuple[int, ...]]:
    return [tuple(batch.images.shape[-2:])] * len(batch)


def _semantic_masks(processor: Any, batch: Batch, outputs: Any) -> Any:
    return processor.post_process_semantic_segmentation(outputs, target_sizes=_padded_sizes(batch))


def _boxes(processor: Any, batch: Batch, outputs: Any) -> Any:
    return processor.post_process_object_detection(outputs, threshold=0.0, target_sizes=batch.sizes.tolist())


def _instances(processor: Any, batch: Batch, outputs: Any) -> list[dict[str, Any]]:
    sizes, predictions = _padded_sizes(batch), []
    for found in processor.post_process_instance_segmentation(
        outputs, 0.0, target_sizes=sizes, return_binary_maps=True
    ):
        facts = found["segments_info"]
        masks = found["segmentation"].cpu() > 0 if facts else torch.zeros((0, *sizes[0]), dtype=torch.bool)
        labels, scores = [own["label_id"] for own in facts], [own["score"] for own in facts]
        predictions.append({"boxes": ops.masks_to_boxes(masks), "masks": masks, "labels": labels, "scores": scores})
    return predictions
