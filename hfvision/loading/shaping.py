"""The Loader's options for what becomes of a step's samples once they are drawn."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from hfvision import timing
from hfvision.hashing import key_of
from hfvision.items.item import Item
from hfvision.items.metainfo import Metainfo
from hfvision.loading.batch_transform import transformed_fields
from hfvision.loading.collation import assemble, sample_fields, to_tensors, write_pending
from hfvision.pipeline.context import Context, sample_rng
from hfvision.pipeline.functions import Function
from hfvision.pipeline.operations import apply_operations
from hfvision.pipeline.transform import Transform
from hfvision.render.warps import LastResize
from hfvision.targets.batch_fields import BatchFields
from hfvision.transforms import Resize
from hfvision.validation import at_least

_SIZE_DRAWS, _TRANSFORM_DRAWS = 1, 2  # keep a step's generators apart from those of its samples


class Step(NamedTuple):
    """What a step's draws depend on. So they are the same on any number of ranks."""

    seed: int
    epoch: int
    number: int


@dataclass(frozen=True)
class Shaping:
    pad_multiple: int = 1
    resizes: tuple[Resize, ...] = ()
    transform: Function | None = None

    @classmethod
    def checked(
        cls,
        pad_multiple: int,
        sizes: Iterable[int | Sequence[int]] | None,
        batch_transform: Callable[..., Any] | None,
    ) -> Self:
        if sizes is not None and not (isinstance(sizes, Iterable) and (sizes := list(sizes))):
            raise TypeError(f"sizes is a list of short edges or of (height, width), such as [480, 512], not {sizes!r}.")
        if isinstance(batch_transform, Transform):
            raise TypeError(f"{batch_transform!r:.60} is for one item. Give it to stream.map.")
        if batch_transform is not None and not callable(batch_transform):
            raise TypeError(f"batch_transform is a function of a batch, not a {type(batch_transform).__name__}.")
        function = None if batch_transform is None else Function(batch_transform)
        return cls(at_least(1, pad_multiple, "pad_multiple"), tuple(map(Resize, sizes or ())), function)

    def check_stream(self, metainfo: Metainfo) -> None:
        if metainfo.task == "bags" and self != Shaping():
            raise ValueError("pad_multiple, sizes and batch_transform are for batches of images, not for bags.")
        if metainfo.task == "views" and self.resizes:
            raise ValueError("sizes would give all views one size. Resize in each view's transform.")

    @property
    def keeps_sizes(self) -> bool:
        return self.pad_multiple == 1 and not self.resizes

    def fields(self, samples: Sequence[Any], step: Step) -> BatchFields:
        if self.resizes:
            resize = self.resizes[key_of(step.seed, _SIZE_DRAWS, step.epoch, step.number) % len(self.resizes)]
            samples = [_resized(item, resize) for item in samples]
        return sample_fields(samples, self.pad_multiple)

    @timing.timed("render")
    def transformed(self, fields: BatchFields, step: Step) -> BatchFields:
        if self.transform is None:
            return fields
        batch = assemble(to_tensors(*write_pending(fields, partial(np.empty, dtype=np.uint8)), torch.from_numpy))
        context = Context(sample_rng(key_of(step.seed, _TRANSFORM_DRAWS), step.epoch, step.number), step.epoch)
        return transformed_fields(batch, self.transform, context)


def _resized(item: Item[Any], resize: Resize) -> Item[Any]:
    (warp,) = resize.plan(item, Context(None, None))  # type: ignore[arg-type]  # it draws nothing
    return item if warp.size == item.size else apply_operations(item, [LastResize(warp.matrix, warp.size)])
