"""When in an epoch each remote shard is read, worked out from the stages without reading anything."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from hfvision.shards.folders import RemoteFolder
from hfvision.shards.manifest import Shard
from hfvision.sources.shard_reader import ShardReader
from hfvision.streaming.mixing import Mixed
from hfvision.streaming.stages import Blocks, Joined, Repeated, Rows, SameBlocks, Shuffled

Origin = tuple[RemoteFolder, Shard]


class Visit(NamedTuple):
    """The shard is read at positions from `start` to before `stop` that leave `phase` when divided by `lanes`."""

    start: int
    stop: int
    phase: int
    lanes: int
    folder: RemoteFolder
    shard: Shard

    def moved(self, by: int) -> "Visit":
        return Visit(self.start + by, self.stop + by, (self.phase + by) % self.lanes, *self[3:])


def is_remote(stage: Any) -> bool:
    if isinstance(stage, Rows):
        return isinstance(stage.source, ShardReader) and isinstance(stage.source.folder, RemoteFolder)
    if isinstance(stage, Joined):
        return any(map(is_remote, stage.parts))
    return hasattr(stage, "before") and is_remote(stage.before)


def visits(stage: Any, epoch: int) -> Iterator[Visit]:
    if not is_remote(stage):
        return
    if isinstance(stage, Mixed):
        yield from _mixed_visits(stage, epoch)
    elif isinstance(stage, Joined):
        start = 0
        for part in stage.parts:
            yield from (visit.moved(start) for visit in visits(part, epoch))
            start += int(part.block_sizes.sum())
    elif isinstance(stage, Repeated):
        for copy in range(stage.times):
            yield from (visit.moved(copy * stage.once) for visit in visits(stage.before, epoch * stage.times + copy))
    elif isinstance(stage, Shuffled):
        origins = _origins(stage.before)
        for block, start, stop in stage.order(epoch).spans():
            if origin := origins[block]:
                yield Visit(start, stop, start % stage.lane_count, stage.lane_count, *origin)
    elif isinstance(stage, SameBlocks):
        yield from visits(stage.before, epoch)
    else:
        sizes = stage.block_sizes
        for origin, start, size in zip(_origins(stage), Blocks(sizes).starts.tolist(), sizes.tolist(), strict=True):
            if origin and size:
                yield Visit(start, start + size, 0, 1, *origin)


def _mixed_visits(stage: Mixed, epoch: int) -> Iterator[Visit]:
    total, lanes = stage.starts[-1], stage.lane_count
    for part, length, share, start in zip(stage.parts, stage.part_lengths, stage.shares, stage.starts, strict=False):
        first = epoch * share
        for passes in range(first // length, (first + share - 1) // length + 1) if share else ():
            for own in visits(part, passes):
                visit = own.moved(passes * length - first)
                if visit.stop > 0 and visit.start < share:
                    own_lanes = 1 if lanes % visit.lanes else visit.lanes
                    # A lane may be a turn or two ahead of the even pace, or behind it.
                    begin, end = (visit.start - lanes) * total // share, (visit.stop + lanes) * total // share
                    yield Visit(max(begin, 0), min(end, total), (visit.phase + start) % own_lanes, own_lanes, *own[4:])


def _origins(stage: Any) -> list[Origin | None]:
    """For each block of a stage that is not shuffled: its shard, if that is remote."""
    if not is_remote(stage):
        return [None] * len(stage.block_sizes)
    if isinstance(stage, Rows):
        reader: Any = stage.source
        return [(reader.folder, shard) for shard in reader.shards]
    if isinstance(stage, Joined):
        return [origin for part in stage.parts for origin in _origins(part)]
    return _origins(stage.before) * (stage.times if isinstance(stage, Repeated) else 1)
