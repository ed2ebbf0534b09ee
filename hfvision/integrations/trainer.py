"""Lets `transformers.Trainer` train from a stream."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from hfvision.errors import warn
from hfvision.loading.collation import collate
from hfvision.loading.loader import Loader
from hfvision.streaming.stream import epochs_of


class TrainerMixin:
    """Put it first: `class Trainer(hfvision.TrainerMixin, transformers.Trainer)`.

    The datasets are streams, and `processing_class` is the model's image processor. Training goes through a Loader,
    and resumes without reading the batches that were done. Evaluation goes through the Trainer's own DataLoader.
    A `data_collator` is given lists of items, in both.
    """

    def __init__(self, *args: Any, processing_class: Any, **kwargs: Any) -> None:
        self._default_collator = partial(_collate, processing_class)
        if len(args) < 3 and kwargs.get("data_collator") is None:
            kwargs["data_collator"] = self._default_collator
        super().__init__(*args, processing_class=processing_class, **kwargs)  # type: ignore[call-arg]

    def get_train_dataloader(self: Any) -> "_Inputs":
        if not hasattr(super(), "get_resumed_dataloader"):
            warnings.warn(
                "Before transformers 5.27, a run can be resumed only from the end of an epoch. "
                "Upgrade it, or set save_strategy='epoch'.",
                stacklevel=2,
            )
        loader = Loader(
            self.train_dataset,
            self._train_batch_size,
            self.args.dataloader_num_workers,
            device=self.args.device,
            rank=self.args.process_index,
            world_size=self.args.world_size,
            drop_last=self.args.dataloader_drop_last,
            prefetch_factor=self.args.dataloader_prefetch_factor or 2,
            multiprocessing_context=getattr(self.args, "dataloader_multiprocessing_context", None),
        )
        wants_order = getattr(self.args, "train_sampling_strategy", None) == "sequential"
        if not (epochs_of(loader.stream).stage.is_shuffled or wants_order):
            warn("The training stream is not shuffled, and the Trainer does not shuffle it. Give it stream.shuffle().")
        collator = None if self.data_collator is self._default_collator else self.data_collator
        return _Inputs(loader, self.processing_class, collator)

    def get_resumed_dataloader(self, dataloader: "_Inputs", num_batches: int) -> "_Inputs":
        return replace(dataloader, done=num_batches)


@dataclass
class _Inputs:
    """It is no DataLoader, so Accelerate does not split it among the ranks a second time."""

    loader: Loader
    processor: Any
    collator: Callable[[list[Any]], Any] | None
    done: int = 0

    @property
    def dataset(self) -> Any:
        return self.loader.stream

    def set_epoch(self, epoch: int) -> None:
        self.loader.load_state_dict(self.loader.state_dict() | {"epoch": epoch, "step": self.done})

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self.collator is None:
            return (batch.to_transformers(self.processor) for batch in self.loader)
        return self._collated(self.loader)

    def _collated(self, loader: Loader) -> Iterator[dict[str, Any]]:
        """The same samples as the Loader gives. It has no place for a user's collator, so a DataLoader runs that."""
        schedule, items = loader._schedule(), loader.stream.at_epoch(loader.epoch)
        steps = range(loader.sampler.first_step, len(schedule))
        positions = [[position % len(items) for position in schedule.positions(step)] for step in steps]
        dataset: Any = items
        return iter(
            DataLoader(dataset, batch_sampler=positions, num_workers=loader._num_workers, collate_fn=self.collator)
        )


def _collate(processor: Any, items: Sequence[Any]) -> dict[str, Any]:
    return collate(items).to_transformers(processor)
