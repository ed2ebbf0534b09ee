"""Plans the samples of a batch, as drafts wherever their rows and transforms allow it.

Each sample has its own generator, and each transform's `plan` is called for it. Only where all transforms make a few
discrete choices, as crops and flips of small images do, are those drawn for the whole batch and each planned once.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hfvision import transforms as T
from hfvision.loader.draft_batch import DraftBatch
from hfvision.streams.seeded_dataset import SeededDataset
from hfvision.streams.stages.base import Stage
from hfvision.streams.stages.map import Mapped, Relabeled, Rows
from hfvision.streams.stages.select import Repeated, Shuffled
from hfvision.transforms.base import Transform, seed_words
from hfvision.transforms.draft import Draft
from hfvision.window import Size

_LEAST_FOR_ARRAYS = 32  # samples in a batch
_CHOICES_KEPT = 4096

_Choice = Callable[[np.ndarray], np.ndarray]
"""A function from (B,) uniform numbers to the (B,) discrete choices that a transform makes of them."""


class _Route(NamedTuple):
    """The one way of all samples through a stream."""

    source: Rows
    reordering: tuple[Stage, ...] = ()
    transforms: tuple[Transform, ...] = ()


class BatchPlanner:
    """Plans the batches of a dataset. Without `drafts`, all samples are items."""

    def __init__(self, dataset: SeededDataset, skip_keys: frozenset[str], drafts: bool) -> None:
        self._sample = partial(dataset.item, skip_keys=skip_keys, drafts=drafts)
        self._dataset = dataset
        self._route = _find_route(dataset.stage) if drafts else None
        self._planned: dict[Hashable, Draft] = {}
        self._shared: dict[str, dict[Any, Any]] = {}
        self._planned_epoch = 0

    def samples(self, positions: Sequence[int], epoch: int, step: int | None = None) -> Sequence[Any]:
        """Return the samples at these positions. `step` counts from the start of the run."""
        if self._route and len(positions) >= _LEAST_FOR_ARRAYS:
            batch = self._by_choices(self._route, positions, epoch)
            if batch is not None:
                return batch
        return [self._sample(position, epoch, step=step) for position in positions]

    def _by_choices(self, route: _Route, positions: Sequence[int], epoch: int) -> DraftBatch | None:
        """Draw the choices of all samples at once. Return None unless they are discrete, and the images of one size."""
        from hfvision.streams.order_kernels import first_uniforms

        if _discrete_choices(route.transforms, (1, 1)) is None:
            return None
        dataset = self._dataset
        stored = np.array(positions)
        seeds = seed_words(dataset.seed, dataset.actual(epoch), dataset.stage.seed_position(stored).tolist())
        cycles = np.full(len(positions), dataset.actual(epoch))
        for stage in route.reordering:
            stored, cycles = _locate_all(stage, stored, cycles)
        rows = route.source.stored_rows(stored)
        if rows is None or len({row.size for row in rows}) > 1 or len({row.columns.fields for row in rows}) > 1:
            return None
        choices, _ = _discrete_choices(route.transforms, rows[0].size) or ((), None)
        if epoch != self._planned_epoch or len(self._planned) > _CHOICES_KEPT:  # a transform may have been changed
            self._planned = {}
            self._shared = {}
            self._planned_epoch = epoch
        uniforms = first_uniforms(seeds, len(choices))
        chosen = [choose(part).tolist() for choose, part in zip(choices, uniforms, strict=True)]
        drafts = []
        keys = zip([rows[0].size] * len(rows), *chosen, strict=True)
        for position, key in zip(positions, keys, strict=True):
            if (planned := self._planned.get(key)) is None:
                planned = self._sample(position, epoch)
                if not isinstance(planned, Draft):
                    return None
                self._planned[key] = planned
            drafts.append(planned)
        return DraftBatch(rows, drafts, self._shared)


def _find_route(stage: Stage) -> _Route | None:
    """Return the way of all samples from one source, or None if a stage joins streams or makes its own samples."""
    if isinstance(stage, Rows):
        return _Route(stage)
    if len(stage.parents) != 1 or (route := _find_route(stage.parents[0])) is None:
        return None
    if isinstance(stage, Mapped):
        return route._replace(transforms=(*route.transforms, stage.transform))
    if isinstance(stage, Relabeled):
        return route
    return route._replace(reordering=(stage, *route.reordering)) if type(stage).item is Stage.item else None


def _locate_all(stage: Stage, positions: np.ndarray, cycles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Do `Stage.locate` for (B,) int64 arrays."""
    if isinstance(stage, Repeated):
        return stage.locate(positions, cycles)[1:]
    if isinstance(stage, Shuffled):
        places = np.empty_like(positions)
        for cycle in np.unique(cycles).tolist():
            places[cycles == cycle] = stage.order(cycle).take(positions[cycles == cycle])
        return places, cycles
    _, found, parent_cycles = zip(*map(stage.locate, positions.tolist(), cycles.tolist()), strict=True)
    return np.array(found), np.array(parent_cycles)


def _discrete_choices(transforms: Iterable[Transform], size: Size) -> tuple[list[_Choice], Size] | None:
    """Return a function for each uniform number that the transforms draw, and the image's size after them.

    The result is None unless all steps are crops and flips, which always draw the same count of numbers.
    """
    choices: list[_Choice] = []
    for transform in transforms:
        step: Any = transform
        if _works_like(step, T.RandomHorizontalFlip) or _works_like(step, T.RandomVerticalFlip):
            choices.append(partial(np.greater, step.p))
        elif _works_like(step, T.RandomCrop) and step.cat_max_ratio == 1:
            pads = step._plan_padding(size)
            counts = np.subtract(pads[0].size if pads else size, step.size) + 1
            choices += [partial(_choose_index, count) for count in counts]
            size = step.size
        elif _works_like(step, T.Compose) and (inner := _discrete_choices(step.transforms, size)):
            choices += inner[0]
            size = inner[1]
        else:
            return None
    return choices, size


def _works_like(transform: Transform, known: type[Transform]) -> bool:
    """Tell whether the transform is of that class, or of a subclass that overrides none of the public methods."""
    kind = type(transform)
    methods = "__call__", "apply", "plan"
    return issubclass(kind, known) and all(getattr(kind, name) is getattr(known, name) for name in methods)


def _choose_index(count: int, uniforms: np.ndarray) -> np.ndarray:
    return (uniforms * count).astype(np.int64)
