"""One stream out of several."""

import math
from collections.abc import Sequence
from typing import Any, cast

from hfvision.errors import warn
from hfvision.hashing import key_of
from hfvision.items.metainfo import Metainfo
from hfvision.streaming.epochs import Epochs
from hfvision.streaming.stages.base import Stage
from hfvision.streaming.stages.joining import Joined, Mixed
from hfvision.streaming.stream import Stream, epochs_of, relabeled
from hfvision.targets.classes import united
from hfvision.targets.table import sample_kind, task_kind
from hfvision.validation import at_least


def concat(*streams: Stream | Sequence[Stream]) -> Stream:
    """Join streams, one after another.

    Classes are matched by name. The first stream keeps its labels, and the classes that it lacks get the next numbers.
    Instance masks stay only if all streams have them.

    Args:
        *streams: The streams, one by one or as a list.

    Example:
        ```python
        both = hfvision.concat(hfvision.stream("shards/coco", "train"), hfvision.stream("shards/coco", "validation"))
        ```
    """
    parts = _listed(streams)
    stages, metainfo = _alike(parts, "concat")
    return Stream(_epochs(Joined(stages), parts), metainfo)


def mix(
    *streams: Stream | Sequence[Stream] | Sequence[float],
    weights: Sequence[float] | None = None,
    length: int | None = None,
) -> Stream:
    """Interleave streams in fixed proportions.

    A stream that runs out starts over, and one that does not run out continues in the next epoch. Classes are matched
    as in `concat`. Shuffle either the streams or the mix.

    Args:
        *streams: The streams, as in `mix(a, b, weights=[3, 1])`, or a list of them and a list of weights, as in
            `mix([a, b], [3, 1])`.
        weights: Each stream's share of the samples, on any scale. The shares are rounded to whole samples, and are
            equal by default.
        length: The number of samples in an epoch. The default is as many as the streams have together.

    Example:
        ```python
        a, b = hfvision.stream("shards/coco", "train"), hfvision.stream("shards/coco", "validation")
        mixed = hfvision.mix([a, b], [3, 1], length=100).shuffle(seed=0)
        ```
    """
    parts = _listed(streams)
    if weights is None and len(streams) == 2 and not isinstance(parts[-1], Stream):
        parts, weights = _listed(streams[:1]), cast(Sequence[float], streams[1])
    stages, metainfo = _alike(parts, "mix")
    shares = (1.0,) * len(stages) if weights is None else tuple(map(float, weights))
    if len(shares) != len(stages) or not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise ValueError(f"weights are {len(stages)} numbers of 0 or more, one a stream and not all 0, not {weights}.")
    mixed = Mixed(stages, shares, None if length is None else at_least(1, length, "length"))
    for number, (share, count) in enumerate(zip(shares, mixed.shares, strict=True)):
        if share and not count:
            warn(f"The share of stream {number} rounds to no sample in an epoch. Raise its weight, or the length.")
    return Stream(_epochs(mixed, parts), metainfo)


def _listed(streams: Sequence[Any]) -> list[Any]:
    return [part for given in streams for part in (given if isinstance(given, list | tuple) else [given])]


def _alike(parts: list[Any], function: str) -> tuple[tuple[Stage, ...], Metainfo]:
    """The streams' stages with one numbering of classes, and their metainfo."""
    if not parts or not all(isinstance(part, Stream) for part in parts):
        raise TypeError(f"{function} takes one or more streams, from hfvision.stream.")
    metainfo = united([part.metainfo for part in parts])
    kind, without = task_kind(metainfo), set[str]()
    if kind.gives_items and (firsts := [epochs_of(part).raw_item(0, 0) for part in parts if len(part)]):
        have = [set(sample_kind(item).parts(item.target)) for item in firsts]
        without = set.union(*have) - set.intersection(*have)
    if without:
        warn(f"Only some of the joined streams have {min(without)}, so the joined one has none.")
    alike = (
        part if part.metainfo == metainfo and not without else relabeled(part, metainfo, without) for part in parts
    )
    return tuple(epochs_of(part).stage for part in alike), metainfo


def _epochs(joined: Stage, parts: list[Stream]) -> Epochs:
    own = list(map(epochs_of, parts))
    if len({epochs.fixed for epochs in own}) > 1:
        raise ValueError("These streams are at different epochs. Join them first, and call at_epoch on the result.")
    return Epochs(joined, key_of(*(epochs.seed for epochs in own)), own[0].fixed)
