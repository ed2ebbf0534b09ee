"""One stream out of several."""

import math
from collections.abc import Sequence
from typing import Any, cast

from hfvision.errors import warn
from hfvision.hashing import key_of
from hfvision.items.metainfo import Metainfo
from hfvision.streaming.classes import optional_parts, united
from hfvision.streaming.mixing import Mixed
from hfvision.streaming.stages import Joined, Stage
from hfvision.streaming.stream import Stream
from hfvision.validation import at_least


def concat(*streams: Stream | Sequence[Stream]) -> Stream:
    """One stream after another, given one by one or as a list. Classes are matched by name.

    The first stream keeps its labels, and classes that it lacks are numbered on from there. Instance masks stay only
    if all have them.
    """
    stages, metainfo, seed = _alike(_listed(streams), "concat")
    return Stream(Joined(stages), metainfo, seed)


def mix(
    *streams: Stream | Sequence[Stream] | Sequence[float],
    weights: Sequence[float] | None = None,
    length: int | None = None,
) -> Stream:
    """Streams interleaved in fixed proportions: `mix([a, b], [3, 1])`, or `mix(a, b, weights=[3, 1])`.

    A stream that runs out starts over, and one that does not goes on in the next epoch. Classes are matched as in
    `concat`. Shuffle the streams, or the mix.

    Args:
        weights: Each stream's share of the samples, on any scale. Equal by default.
        length: The samples in an epoch. By default, as many as the streams have together.
    """
    parts = _listed(streams)
    if weights is None and len(streams) == 2 and not isinstance(parts[-1], Stream):
        parts, weights = _listed(streams[:1]), cast(Sequence[float], streams[1])
    stages, metainfo, seed = _alike(parts, "mix")
    shares = (1.0,) * len(stages) if weights is None else tuple(map(float, weights))
    if len(shares) != len(stages) or not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise ValueError(f"weights are {len(stages)} numbers of 0 or more, one a stream and not all 0, not {weights}.")
    mixed = Mixed(stages, shares, None if length is None else at_least(1, length, "length"))
    for number, (share, count) in enumerate(zip(shares, mixed.shares, strict=True)):
        if share and not count:
            warn(f"The share of stream {number} rounds to no sample in an epoch. Raise its weight, or the length.")
    return Stream(mixed, metainfo, seed)


def _listed(streams: Sequence[Any]) -> list[Any]:
    return [part for given in streams for part in (given if isinstance(given, list | tuple) else [given])]


def _alike(parts: list[Any], function: str) -> tuple[tuple[Stage, ...], Metainfo, int]:
    """The streams' stages with one numbering of classes, their metainfo, and a seed."""
    if not parts or not all(isinstance(part, Stream) for part in parts):
        raise TypeError(f"{function} takes one or more streams, from hfvision.stream.")
    metainfo = united([part.metainfo for part in parts])
    have = [
        optional_parts(part._stage.item(0, 0, None)) for part in parts if len(part) and metainfo.task != "bags"
    ] or [set()]
    if without := set.union(*have) - set.intersection(*have):
        warn(f"Only some of the joined streams have {min(without)}, so the joined one has none.")
    stages = tuple(
        (part if part.metainfo == metainfo and not without else part._with_classes(metainfo, without))._stage
        for part in parts
    )
    return stages, metainfo, key_of(*(part._seed for part in parts))
