"""Puts a new stage at its right place in a chain of stages."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from hfvision.hashing import key_of
from hfvision.streaming.mixing import Mixed
from hfvision.streaming.stages import Joined, Relabeled, Repeated, Runs, SameBlocks, Shuffled, Stage


def beneath_order(stage: Stage, change: Callable[[Any], Stage]) -> Stage:
    """Apply `change` below every shuffle, repeat and join, where a position means the same sample in all epochs."""
    if isinstance(stage, Shuffled | Repeated):
        return replace(stage, before=beneath_order(stage.before, change))
    if isinstance(stage, Joined):
        return replace(stage, parts=tuple(beneath_order(part, change) for part in stage.parts))
    return change(stage)


def beneath(stage: Stage, times: int = 1) -> Iterator[tuple[Any, int]]:
    """The stages that `beneath_order` would change, each with how often an epoch goes through it."""
    if isinstance(stage, Mixed) and stage.weights is not None:
        raise ValueError("The weights of a mix fix its shares. Balance or part each stream before they are mixed.")
    if isinstance(stage, Shuffled | Repeated):
        yield from beneath(stage.before, times * getattr(stage, "times", 1))
    elif isinstance(stage, Joined):
        for part in stage.parts:
            yield from beneath(part, times)
    else:
        yield stage, times


def has_index(stage: Any) -> bool:
    """For a stage beneath the order: whether its samples are still as the index describes them."""
    return has_index(stage.before) if isinstance(stage, Relabeled) else hasattr(stage, "column")


def shuffled(stage: Any, seed: int, lanes: int | None) -> Stage:
    """An earlier shuffle adds nothing, but hides which samples lie together. A mix has its parts shuffled."""
    if not _has_mix(stage):
        return Shuffled(_unshuffled(stage), seed, lanes)
    if not isinstance(stage, Joined):
        return replace(stage, before=shuffled(stage.before, seed, lanes))
    parts = tuple(shuffled(part, key_of(seed, number), lanes) for number, part in enumerate(stage.parts))
    if isinstance(stage, Mixed):
        return replace(stage, parts=parts)
    return Mixed(parts, None, None)


def shared_images(stage: Stage) -> Runs | None:
    """Of the tiles whose images are decoded once for all workers, if there are any."""
    runs = _unshuffled(stage).runs
    return runs if runs and runs.image_bytes else None


def _has_mix(stage: Any) -> bool:
    if isinstance(stage, Joined):
        return isinstance(stage, Mixed) or any(map(_has_mix, stage.parts))
    return isinstance(stage, SameBlocks | Repeated) and _has_mix(stage.before)


def _unshuffled(stage: Any) -> Any:
    if isinstance(stage, Shuffled):
        return stage.before
    if isinstance(stage, Joined):
        return replace(stage, parts=tuple(map(_unshuffled, stage.parts)))
    return replace(stage, before=_unshuffled(stage.before)) if isinstance(stage, SameBlocks | Repeated) else stage
