"""Training and evaluation of a `transformers.Trainer` on streams."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from hfvision.errors import warn
from hfvision.loader.batch import Batch
from hfvision.loader.collate import collate
from hfvision.loader.device import beside
from hfvision.loader.image_processors import image_processor_of, resizing_as
from hfvision.loader.loader import Loader
from hfvision.loader.model_inputs import as_phrase, is_grounded, make_prompt, object_texts
from hfvision.metrics.coco_metric import CocoMetric
from hfvision.metrics.model_adapters import (
    detected_objects,
    grounded_objects,
    has_mask_queries,
    panoptic_segments,
    semantic_logits,
)
from hfvision.metrics.segmentation import MeanIoU, PanopticQuality
from hfvision.streams.stream import Stream, dataset_of
from hfvision.window import Size

if TYPE_CHECKING:
    from transformers import BaseImageProcessor


_EVALUATION_OPTIONS = {"pad_multiple", "on_error", "max_skipped"}
_WITHOUT_DEPTH_LOSS = ("DPT", "DepthAnything", "DepthPro", "ZoeDepth")


class _Scorer:
    """The metrics that suit a stream and a model. `classes` are the names of the model's labels."""

    def __init__(self, stream: Stream, processor: Any, classes: Sequence[str]) -> None:
        self._stream = stream
        self._processor = processor
        self._classes = classes
        self._metrics: dict[type, Any] = {}

    def update(self, step: tuple[Batch, Mapping[str, Any]], outputs: Any) -> None:
        batch, inputs = step
        metainfo = self._stream.metainfo
        processor = image_processor_of(self._processor)
        canvas = batch.images.shape[-2], batch.images.shape[-1]
        sizes = list(map(tuple, batch.sizes.tolist()))
        if metainfo.task == "segmentation":
            if has_mask_queries(outputs) or getattr(getattr(outputs, "logits", None), "ndim", 0) == 4:
                self._metric(MeanIoU).update(batch, semantic_logits(outputs, canvas)[:, : len(self._classes)])
            if has_mask_queries(outputs) and metainfo.things:
                things = [label for label, name in enumerate(self._classes) if name in metainfo.things]
                self._metric(PanopticQuality).update(batch, panoptic_segments(outputs, things, canvas))
        elif is_grounded(processor):
            self._update_grounded(batch, inputs["input_ids"][0], outputs, sizes)
        elif has_mask_queries(outputs) or getattr(outputs, "pred_boxes", None) is not None:
            self._metric(CocoMetric).update(batch, detected_objects(processor, outputs, sizes, canvas))

    def _update_grounded(self, batch: Batch, tokens: torch.Tensor, outputs: Any, sizes: Sequence[Size]) -> None:
        """Score the classes, if the prompt names them all. Objects with texts of their own have only a loss."""
        tokenizer = self._processor.tokenizer
        phrases = list(map(as_phrase, self._stream.metainfo.classes))
        prompt = make_prompt([], phrases, tokenizer)
        if object_texts(batch.extras) is None and set(prompt.phrases) == set(phrases):
            places = list(map(prompt.phrases.index, phrases))
            found = grounded_objects(outputs, tokens, tokenizer.convert_tokens_to_ids("."), places, sizes)
            self._metric(CocoMetric).update(batch, found)

    def _metric(self, kind: type) -> Any:
        if kind not in self._metrics:
            self._metrics[kind] = kind(self._stream, classes=self._classes)
        return self._metrics[kind]

    def compute(self) -> dict[str, float]:
        """Compute the scores that are one number, since the Trainer logs nothing else."""
        scores: dict[str, float] = {}
        for metric in self._metrics.values():
            scores |= {name: value for name, value in metric.compute().items() if isinstance(value, float)}
        return scores


def _model_classes(model: Any, classes: tuple[str, ...]) -> tuple[str, ...]:
    """Name the model's labels. They are the stream's, unless the model has all of those under labels of its own."""
    names = getattr(getattr(model, "config", None), "id2label", None) or {}
    if not classes or "GroundingDino" in type(model).__name__:
        return classes
    if set(classes) <= set(names.values()):
        return tuple(names.get(label, "") for label in range(max(names) + 1))
    # A head may have further labels, such as one that some detectors never use.
    further = max(len(names) - len(classes), 0)
    if "RfDetr" in type(model).__name__:
        further += 1
    return classes + ("",) * further


def _with_model_labels(inputs: dict[str, Any], labels_of: Sequence[int], ignored: int) -> dict[str, Any]:
    """Replace each label i of the inputs by `labels_of[i]`."""

    def renumber(labels: torch.Tensor) -> torch.Tensor:
        is_class = (labels >= 0) & (labels != ignored)
        return beside(labels, labels_of)[labels * is_class].where(is_class, labels)

    labels = inputs.get("labels")
    if "class_labels" in inputs:
        return inputs | {"class_labels": list(map(renumber, inputs["class_labels"]))}
    if isinstance(labels, list):
        return inputs | {"labels": [target | {"class_labels": renumber(target["class_labels"])} for target in labels]}
    if labels is not None and labels.is_floating_point():
        raise ValueError("The model has the stream's classes in another order. Give the stream select_classes of it.")
    return inputs if labels is None else inputs | {"labels": renumber(labels)}


def _depth_loss(predicted: torch.Tensor, depth: torch.Tensor) -> torch.Tensor:
    """Compute the scale-invariant log loss, with the weight 0.5, over the pixels that have a depth."""
    predicted = torch.nn.functional.interpolate(predicted[:, None].float(), depth.shape[1:], mode="bilinear")[:, 0]
    is_known = depth > 0
    errors = (predicted.clamp(min=1e-6).log() - depth.clamp(min=1e-6).log()) * is_known
    count = is_known.sum().clamp(min=1)
    return (errors.square().sum() / count - 0.5 * (errors.sum() / count) ** 2).clamp(min=1e-12).sqrt()


class TrainerMixin:
    """Lets `transformers.Trainer` take streams as its datasets. List it first among the base classes.

    Training goes through a Loader, and resuming jumps straight to the next batch. Resuming inside an epoch needs
    transformers 5.27 or later, and earlier versions give a warning. Processes that split a model by tensor or context
    parallelism get the same batches.

    A training stream that is not shuffled is shuffled with the arguments' `data_seed`, or else their `seed`.
    `train_sampling_strategy="sequential"` keeps its order.

    Evaluation reports the scores of the metrics beside the loss, such as `eval_map`, `eval_miou` or `eval_pq`. It does
    not if you give `compute_metrics` or a `data_collator`. A `data_collator` gets lists of items, and makes training go
    through a stock DataLoader.

    If the model's `id2label` has all of the stream's classes, they are matched by name. DPT and other models of depth
    that have no loss get the scale-invariant log loss, so they learn depth and not its inverse. The processor that is
    saved with the model resizes as the validation stream does, or else as the training stream.

    Args:
        *args: The positional arguments of `Trainer`.
        processing_class: The model's image processor.
        loader_options: Further arguments for the training's Loader, such as `{"group_by": "aspect"}`.
        **kwargs: The other arguments of `Trainer`.
    """

    def __init__(
        self,
        *args: object,
        processing_class: "BaseImageProcessor",
        loader_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._loader_options = dict(loader_options or {})
        self._default_collator = _Collator(processing_class)
        if len(args) < 3 and kwargs.get("data_collator") is None:
            kwargs["data_collator"] = self._default_collator
        super().__init__(*args, processing_class=processing_class, **kwargs)  # type: ignore[call-arg]
        trainer: Any = self
        for stream in (trainer.eval_dataset, trainer.train_dataset):
            if isinstance(stream, Stream):
                self._default_collator.model_classes = _model_classes(trainer.model, stream.metainfo.classes)

    def compute_loss(self: Any, model: Any, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        name = type(self.model).__name__
        if self.compute_loss_func or not (name.startswith(_WITHOUT_DEPTH_LOSS) and name.endswith("DepthEstimation")):
            return super().compute_loss(model, inputs, return_outputs, **kwargs)  # type: ignore[misc]
        outputs = model(pixel_values=inputs["pixel_values"])
        loss = _depth_loss(outputs.predicted_depth, inputs["labels"])
        return (loss, {"loss": loss, **outputs}) if return_outputs else loss

    def _save(self: Any, *args: Any, **kwargs: Any) -> None:
        given = self.processing_class
        streams = [data for data in (self.eval_dataset, self.train_dataset) if isinstance(data, Stream) and len(data)]
        if streams and self.data_collator is self._default_collator:
            self.processing_class = resizing_as(given, streams[0])
        try:
            super()._save(*args, **kwargs)  # type: ignore[misc]
        finally:
            self.processing_class = given

    def get_train_dataloader(self: Any) -> "_Inputs":
        if not hasattr(super(), "get_resumed_dataloader"):
            warnings.warn(
                "Before transformers 5.27, a run can be resumed only from the end of an epoch. "
                "Upgrade it, or set save_strategy='epoch'.",
                stacklevel=2,
            )
        options = {"drop_last": self.args.dataloader_drop_last} | self._loader_options
        stream = self.train_dataset
        wants_order = getattr(self.args, "train_sampling_strategy", None) == "sequential"
        if isinstance(stream, Stream) and not (dataset_of(stream).stage.traits.is_shuffled or wants_order):
            stream = stream.shuffle(self.args.seed if self.args.data_seed is None else self.args.data_seed)
        loader = self._loader(stream, self._train_batch_size, options)
        collator = None if self.data_collator is self._default_collator else self.data_collator
        if collator and (unused := self._loader_options.keys() - {"group_by", "drop_last"}):
            raise ValueError(f"A data_collator makes the batches, so loader_options cannot have {min(unused)}.")
        classes = _model_classes(self.model, loader.stream.metainfo.classes)
        return _Inputs(loader, self.processing_class, classes, collator)

    def evaluation_loop(self: Any, dataloader: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        evaluate = super().evaluation_loop  # type: ignore[misc]
        stream = getattr(dataloader, "dataset", None)
        if not isinstance(stream, Stream) or self.data_collator is not self._default_collator:
            return evaluate(dataloader, description, *args, **kwargs)
        metainfo = stream.metainfo
        has_scores = metainfo.task in ("detection", "segmentation") and metainfo.classes
        if not has_scores or self.compute_metrics or description != "Evaluation":
            return evaluate(dataloader, description, *args, **kwargs)
        if self.args.n_gpu > 1:
            warn("With several GPUs in one process, evaluation reports only the loss. Start it with torchrun.")
            return evaluate(dataloader, description, *args, **kwargs)
        classes = _model_classes(self.model, metainfo.classes)
        options = {name: self._loader_options[name] for name in self._loader_options.keys() & _EVALUATION_OPTIONS}
        inputs = _Inputs(self._loader(stream, self.args.eval_batch_size, options), self.processing_class, classes, None)
        scorer = _Scorer(stream, self.processing_class, classes)
        with self.model.register_forward_hook(lambda model, given, outputs: scorer.update(inputs.latest, outputs)):
            output = evaluate(inputs, description, *args, **kwargs)
        prefix = kwargs.get("metric_key_prefix", "eval")
        output.metrics.update({f"{prefix}_{name}": value for name, value in scorer.compute().items()})
        return output

    def _loader(self: Any, stream: Any, batch_size: int, options: Mapping[str, Any]) -> Loader:
        # Processes that split a model or a sample are neighbours, and must get the same batch, as with Accelerate.
        together = math.prod(getattr(self, size, lambda: 1)() for size in ("get_tp_size", "get_cp_size"))
        from_arguments = {
            "num_workers": self.args.dataloader_num_workers,
            "device": self.args.device,
            "rank": self.args.process_index // together,
            "world_size": self.args.world_size // together,
            "prefetch_factor": self.args.dataloader_prefetch_factor or 2,
            "multiprocessing_context": getattr(self.args, "dataloader_multiprocessing_context", None),
        }
        return Loader(stream, batch_size, **from_arguments | dict(options))

    def get_resumed_dataloader(self, dataloader: "_Inputs", num_batches: int) -> "_Inputs":
        return replace(dataloader, done=num_batches)


@dataclass
class _Inputs:
    """The model's inputs for each step. It is not a DataLoader, so Accelerate does not split it among ranks again."""

    loader: Loader
    processor: Any
    model_classes: tuple[str, ...]
    collator: Callable[[list[Any]], Any] | None
    done: int = 0
    latest: Any = None

    @property
    def dataset(self) -> Any:
        return self.loader.stream

    def set_epoch(self, epoch: int) -> None:
        self.loader.load_state_dict(self.loader.state_dict() | {"epoch": epoch, "step": self.done, "steps": None})

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._to_inputs, self.loader) if self.collator is None else self._run_collator(self.loader)

    def _to_inputs(self, batch: Any) -> dict[str, Any]:
        inputs = _model_inputs(batch, self.processor, self.model_classes)
        self.latest = batch, inputs
        return inputs

    def _run_collator(self, loader: Loader) -> Iterator[dict[str, Any]]:
        """Batch the Loader's samples with a stock DataLoader, since the Loader cannot run a user's collator."""
        schedule = loader._schedule()
        items: Any = loader.stream.at_epoch(loader.epoch)
        steps = range(loader.sampler.next_start.step, len(schedule))
        positions = [schedule.samples(step, loader.epoch) for step in steps]
        batches = DataLoader(items, batch_sampler=positions, num_workers=loader._num_workers, collate_fn=self.collator)
        return iter(batches)


@dataclass
class _Collator:
    processor: Any
    model_classes: tuple[str, ...] = ()

    def __call__(self, items: Sequence[Any]) -> dict[str, Any]:
        return _model_inputs(collate(items), self.processor, self.model_classes)


def _model_inputs(batch: Any, processor: Any, model_classes: tuple[str, ...]) -> dict[str, Any]:
    """Convert a batch for the model, with the model's labels for the batch's classes."""
    inputs = batch.to_transformers(processor)
    metainfo = batch._unpickled().metainfo if model_classes else None
    classes = metainfo.classes if metainfo else ()
    if classes == model_classes[: len(classes)] or "input_ids" in inputs or not set(classes) <= set(model_classes):
        return inputs
    ignored = metainfo.ignore_index if metainfo and metainfo.task == "segmentation" else -1
    return _with_model_labels(inputs, list(map(model_classes.index, classes)), ignored)
