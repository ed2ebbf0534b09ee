"""Fetches remote shards ahead of the workers, and tells the cache which ones are done with."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hfvision.errors import warn
from hfvision.loader.distributed import ranks_per_machine
from hfvision.loader.schedule import Schedule
from hfvision.shards.manifest import Shard
from hfvision.storage.disk_cache import DONE, IN_USE, OPEN, SOON, Cache
from hfvision.streams.seeded_dataset import SeededDataset
from hfvision.streams.stages.base import ShardSpan

_THREADS = 4
_LEAST_AHEAD = 2
_REFRESH_SECONDS = 2
_ROOM_POLL_SECONDS = 0.2
_MOST_SPARSE_SHARE = 0.5


def sparse_shards(dataset: SeededDataset, schedule: Schedule) -> frozenset[str]:
    """Return the checksums of the shards of which this machine reads half or less. Spans can only overstate that.

    A shuffle gives a machine other rows in each epoch, so there only the rows count that the stream leaves out.
    """
    stage = dataset.stage
    share = 1.0
    if stage.lane_count == 1 and not stage.traits.is_shuffled and not stage.traits.needs_partners:
        share = ranks_per_machine(schedule.world_size) / schedule.world_size
    reads: dict[str, float] = defaultdict(float)
    places = {}
    for span in dataset.spans(0):
        folder, shard = span.files[-1]
        if isinstance(shard, Shard) and not shard.is_own_index and not (shard.outside and shard.outside.unpacked):
            reads[shard.sha256] += (span.stop - span.start) / span.lanes / shard.rows
            places[shard.sha256] = folder, shard
    sparse = {name: places[name] for name, read in reads.items() if read * share <= _MOST_SPARSE_SHARE}
    one_shard_of = dict(sparse.values())  # so that each folder is asked once
    has_ranges = {folder: folder.has_ranges(shard) for folder, shard in one_shard_of.items()}
    return frozenset(name for name, (folder, _) in sparse.items() if has_ranges[folder])


def spans_of_ranks(dataset: SeededDataset, epoch: int, schedules: Sequence[Schedule]) -> list[ShardSpan]:
    """List the spans in the lanes of these ranks, by their start. Of a sparse shard, only the index counts."""
    phases = set[int]().union(*(schedule.phases() for schedule in schedules))
    everything = dataset.spans(epoch)
    lanes = dataset.stage.lane_count
    if groups := schedules[0].groups:
        everything = [span.widen(groups.window, groups.lanes, dataset.stage.length) for span in everything]
    phases_by_lanes = {count: {phase % count for phase in phases} for count in {span.lanes for span in everything}}
    spans = []
    for span in everything:
        if lanes % span.lanes or span.phase in phases_by_lanes[span.lanes]:
            is_sparse = _checksum(span) in schedules[0].sparse_shards
            spans.append(span._replace(files=span.files[-2:-1]) if is_sparse else span)
    return sorted((span for span in spans if span.files), key=lambda span: span.start)


def check_cache(dataset: SeededDataset, schedule: Schedule) -> None:
    """Refuse a cache that cannot hold the shards that this machine's ranks have open at one time."""
    local = ranks_per_machine(schedule.world_size)
    first = schedule.rank - schedule.rank % local
    ranks = [replace(schedule, rank=rank) for rank in range(first, min(first + local, schedule.world_size))]
    by_cache: dict[Path, list[ShardSpan]] = defaultdict(list)
    for span in spans_of_ranks(dataset, 0, ranks):
        by_cache[_cache(span).folder].append(span)
    for folder, spans in by_cache.items():
        count, needed = _most_open(spans)
        if needed > (limit := min(_cache(span).limit for span in spans)):
            # Another epoch opens other shards together, so the size that is named holds for any.
            largest = max(map(_bytes, dataset.spans(0)))
            raise ValueError(
                f"The cache in {folder} is too small. It needs {count * largest} bytes for the {count} shards that are "
                f"open at a time, and has {limit}. Raise cache_bytes, open fewer with shuffle(lanes=), or build "
                "smaller shards."
            )
    reads_whole_shards = any(isinstance(span.files[-1][1], Shard) for spans in by_cache.values() for span in spans)
    if schedule.rank == 0 and schedule.world_size // local > schedule.lanes and reads_whole_shards:
        warn(
            f"The {schedule.world_size // local} machines share {schedule.lanes} lane(s), so each fetches more than "
            "its share of the shards. Use shuffle(lanes=) with at least one lane a machine."
        )


def _most_open(spans: list[ShardSpan]) -> tuple[int, int]:
    """Return the most shards, and the most bytes, that are open at one time."""
    users = Counter[str]()
    nbytes = 0
    most = (0, 0)
    changes = [(span.start, 1, span) for span in spans] + [(span.stop, -1, span) for span in spans]
    for _, change, span in sorted(changes, key=lambda event: event[:2]):
        name = _checksum(span)
        was_open = users[name] > 0
        users[name] += change
        nbytes += ((users[name] > 0) - was_open) * _bytes(span)
        if not users[name]:
            del users[name]
        most = max(most[0], len(users)), max(most[1], nbytes)
    return most


def _checksum(span: ShardSpan) -> str:
    return span.files[-1][1].sha256


def _cache(span: ShardSpan) -> Cache:
    return span.files[0][0].cache


def _bytes(span: ShardSpan) -> int:
    """Count a shard's bytes in the cache, where a compressed one is unpacked beside its copy."""
    outside = getattr(span.files[-1][1], "outside", None)
    return sum(file.bytes for _, file in span.files) + (outside.unpacked.bytes if outside and outside.unpacked else 0)


class Prefetcher:
    """Threads that fetch shards for one pass. Workers fetch what is missing, and report faults.

    It keeps about as many shards ahead as are open, where the cache has room for them. `planned` is sorted by start.
    The workers are up to `in_flight` positions ahead, and stop at `length`.
    """

    def __init__(self, planned: list[ShardSpan], length: int, in_flight: int) -> None:
        self._planned = planned
        self._length = length
        self._in_flight = in_flight
        self._next = 0
        self._wanted: dict[int, int] = {}
        self._tried: set[int] = set()
        self._changed = threading.Condition()
        self._refreshed = 0.0
        self._closed = False

    def advance(self, position: int) -> None:
        """Update which shards are wanted, now that everything before `position` has been received."""
        planned = self._planned
        front = min(position + self._in_flight, self._length)
        begun = [number for number in self._wanted if number < self._next]
        while self._next < len(planned) and planned[self._next].start < front:
            begun.append(self._next)
            self._next += 1
        wanted = {n: OPEN if planned[n].stop >= front else IN_USE for n in begun if planned[n].stop > position}
        ahead = range(self._next, len(planned))[: max(len(wanted), _LEAST_AHEAD)]
        wanted |= dict.fromkeys(ahead, SOON)
        with self._changed:
            before = self._wanted
            self._wanted = wanted
            if wanted != before or time.monotonic() - self._refreshed > _REFRESH_SECONDS:
                self._mark(dict.fromkeys(before.keys() - wanted.keys(), DONE) | wanted)
                self._changed.notify_all()

    def start(self, position: int) -> None:
        """Start the threads. Do it after the workers are there, since a fork must not copy threads that are at work."""
        self.advance(position)
        for _ in range(_THREADS):
            threading.Thread(target=self._run, name="hfvision-prefetch", daemon=True).start()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._mark({number: min(seconds, SOON) for number, seconds in self._wanted.items()})
            self._changed.notify_all()

    def _mark(self, wanted: dict[int, int]) -> None:
        self._refreshed = time.monotonic()
        # Two spans may be of one shard. The longer wish is made last, and holds.
        for number, seconds in sorted(wanted.items(), key=lambda pair: pair[1]):
            for folder, file in self._planned[number].files:
                folder.cache.want(file, seconds)

    def _run(self) -> None:
        while (number := self._take()) is not None:
            span = self._planned[number]
            had_room = True
            displace = DONE if self._wanted.get(number, SOON) == SOON else SOON
            with suppress(OSError, ValueError):
                had_room = all(folder.fetch(file, displace) for folder, file in span.files)
            with self._changed:
                self._mark(self._wanted)
                if not had_room:
                    self._changed.wait(_ROOM_POLL_SECONDS)
                    self._tried.discard(number)

    def _take(self) -> int | None:
        with self._changed:
            while not self._closed:
                if (number := next((n for n in self._wanted if n not in self._tried), None)) is not None:
                    self._tried.add(number)
                    return number
                self._changed.wait()
        return None
