"""Lets `transformers.Trainer` train from a stream."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hfvision.loading.collation import collate
from hfvision.loading.loader import Loader


class TrainerMixin:
    """Put it first: `class Trainer(hfvision.TrainerMixin, transformers.Trainer)`.

    The datasets are streams, and `processing_class` is the model's image processor. Training goes through a Loader,
    and resumes without reading the batches that were done. Evaluation goes through the Trainer's own DataLoader.
    """

    def __init__(self, *args: Any, processing_class: Any, **kwargs: Any) -> None:
        kwargs.setdefault("data_collator", partial(_collate, processing_class))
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
        return _Inputs(loader, self.processing_class)

    def get_resumed_dataloader(self, dataloader: "_Inputs", num_batches: int) -> "_Inputs":
        return replace(dataloader, done=num_batches)


@dataclass
class _Inputs:
    """It is no DataLoader, so Accelerate does not split it among the ranks a second time."""

    loader: Loader
    processor: Any
    done: int = 0

    @property
    def dataset(self) -> Any:
        return self.loader.stream

    def set_epoch(self, epoch: int) -> None:
        self.loader.load_state_dict(self.loader.state_dict() | {"epoch": epoch, "step": self.done})

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (batch.to_transformers(self.processor) for batch in self.loader)


def _collate(processor: Any, items: Sequence[Any]) -> dict[str, Any]:
    return collate(items).to_transformers(processor)
