"""What the metrics share: each sample of a stream counts once, on whichever rank and however often it was seen."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import nullcontext
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch.distributed

from hfvision.data.item import Item
from hfvision.errors import DataError, warn
from hfvision.metrics.predictions import ClassNames, ModelClasses, ScoredSample, pair_with_samples
from hfvision.streams.stream import Stream, dataset_of
from hfvision.targets.registry import sample_kind

Result = TypeVar("Result")


class SampleName(NamedTuple):
    key: str
    image_id: int | str | None
    dataset: int


class Metric(Generic[Result]):
    """The base of the metrics. It keeps a `Result` for each sample that it has seen."""

    def __init__(self, stream: Stream, classes: ClassNames | None) -> None:
        if not isinstance(stream, Stream):
            raise TypeError(f"{type(self).__name__} takes the stream that is scored, not a {type(stream).__name__}.")
        self._metainfo = stream.metainfo
        self._stage = dataset_of(stream).stage
        self._model_classes = ModelClasses(stream.metainfo.classes, classes)
        self._device = torch.device("cpu")
        self.reset()

    def reset(self) -> None:
        """Forget all predictions. Call this before the next validation."""
        self._results: dict[Hashable, tuple[SampleName, Result]] = {}
        self._gathered: dict[SampleName, list[Result]] | None = None

    def _pairs(self, batch: Any, predictions: Any) -> list[tuple[ScoredSample, Any]]:
        if hasattr(batch, "images"):
            self._device = batch.images.device
        return pair_with_samples(batch, predictions, f"{type(self).__name__}.update")

    def _add(self, sample: ScoredSample, name: SampleName, result: Result) -> None:
        self._results[sample.key, name] = name, result
        self._gathered = None

    def _name_of(self, sample: ScoredSample) -> SampleName:
        """Find the sample in the stream, or else the image that it is a part of."""
        for key in (sample.key, sample.source_key):
            names = self._names.get((key, sample.image_id), [])
            if len(names) == 1:
                return names[0]
            if (name := SampleName(key, sample.image_id, sample.provenance.dataset)) in names:
                return name
            if names:
                raise ValueError(
                    f"{key!r} names several images, and this is from none of their streams. Score each alone."
                )
        raise ValueError(f"{sample.key!r} is no sample of the stream that this {type(self).__name__} was made with.")

    @cached_property
    def _names(self) -> dict[tuple[str, int | str | None], list[SampleName]]:
        names = defaultdict(list)
        for name in self._items:
            names[name.key, name.image_id].append(name)
        return dict(names)

    @cached_property
    def _items(self) -> dict[SampleName, Item[Any]]:
        """The stream's samples before any transform."""
        items: dict[SampleName, Item[Any]] = {}
        for item in self._raw_items():
            first = items.setdefault(SampleName(item.key, item.image_id, item.provenance.dataset), item)
            if first is not item and not _have_one_target(first, item):
                raise DataError(f"Two different samples have the key {item.key!r}. Score each stream by itself.")
        return items

    def _raw_items(self) -> Iterator[Item[Any]]:
        if not self._stage.traits.shared_decoding:
            return (item for _, item in self._stage.whole_images())
        stage = self._stage.unshuffled()
        return (stage.raw_item(position, 0) for position in range(stage.length))

    def _gather(self) -> dict[SampleName, list[Result]]:
        """Collect the results of all ranks for each sample of the stream. Every rank must make this call."""
        parts: list[Any] = [self._results]
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            parts *= torch.distributed.get_world_size()
            # NCCL sends objects through the current device, which is 0 on all ranks of a script that never sets it.
            with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
                torch.distributed.all_gather_object(parts, self._results)
        metric = type(self).__name__
        if not any(parts):
            raise ValueError(f"{metric} has seen no sample. Call update(batch, predictions) first.")
        results = defaultdict(list)
        for name, result in {identity: entry for part in parts for identity, entry in part.items()}.values():
            results[name].append(result)
        if len(results) < len(self._items):
            warn(f"{metric} has seen {len(results)} of the stream's {len(self._items)} samples, and scores only those.")
        self._gathered = {name: results[name] for name in self._items if name in results}
        return self._gathered


def _have_one_target(first: Item[Any], second: Item[Any]) -> bool:
    fields, others = (sample_kind(item).drawn(item.target) for item in (first, second))
    return all(np.array_equal(fields[name], others[name]) for name in ("boxes", "labels", "semantic") if name in fields)


def refuse_other_numbering(confusions: np.ndarray, classes: tuple[str, ...], least: float) -> None:
    """Raise if a model finds the objects or pixels, but nearly always under the labels of another numbering.

    `confusions` is (C, C): how often each true class, a row, was taken for each class. A mapping of the labels must
    explain `least` cases, beside the one for each class from which it could be guessed.
    """
    total = confusions.sum()
    right = confusions.trace()
    if not total or right > 0.2 * total:
        return
    remedy = "If the model is just wrong, give the metric classes=stream.metainfo.classes."
    for shift in (1, -1):
        shifted = confusions.diagonal(shift)
        if shifted.sum() >= max(0.7 * total, least / 2) and np.count_nonzero(shifted) > 1:
            raise ValueError(
                f"The predicted labels are nearly all one too {'high' if shift > 0 else 'low'}. Check first_label, or "
                f"give the metric the model's names as classes=. {remedy}"
            )
    taken_for = confusions.argmax(axis=1)
    counts = confusions.max(axis=1)
    # Each predicted class stands for one true class only, or a model that knows just one would be refused.
    is_mapped = (counts > 0) & (confusions.argmax(axis=0)[taken_for] == np.arange(len(classes)))
    if counts[is_mapped].sum() >= max(0.7 * total, least + is_mapped.sum()) and is_mapped.sum() > 1:
        label = int((counts * is_mapped * (taken_for != np.arange(len(classes)))).argmax())
        raise ValueError(
            f"The model seems to have its classes in another order: it takes {classes[label]!r} for "
            f"{classes[taken_for[label]]!r}, and others likewise. Give the metric its names as classes=. {remedy}"
        )
