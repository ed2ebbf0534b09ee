"""What the metrics share: each sample counts once, on whichever rank and however often it was seen."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import torch.distributed

from hfvision.errors import warn
from hfvision.streams.stream import Stream

Value = TypeVar("Value")


def check_stream(stream: Any, metric: str) -> Stream:
    if not isinstance(stream, Stream):
        raise TypeError(f"{metric} takes the stream that is scored, not a {type(stream).__name__}.")
    return stream


def from_all_ranks(entries: Mapping[Hashable, Value], metric: str) -> dict[Hashable, Value]:
    """Gather the entries of all ranks into one dict. This is a collective call, so every rank must make it."""
    parts: list[Any] = [entries]
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        parts *= torch.distributed.get_world_size()
        torch.distributed.all_gather_object(parts, entries)
    if not any(parts):
        raise ValueError(f"{metric} has seen no sample. Call update(batch, predictions) first.")
    return {name: value for part in parts for name, value in part.items()}


def warn_of_unseen(metric: str, seen: int, total: int) -> None:
    if seen < total:
        warn(f"{metric} has seen {seen} of the stream's {total} samples, and scores only those.")
