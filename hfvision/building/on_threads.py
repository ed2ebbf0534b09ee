"""Writes shards in threads: reading, hashing and writing release the GIL, and a script needs no `__main__` guard."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed

from hfvision.building.job import Advance, Job, Written
from hfvision.building.planning import PlannedShard

_MAX_DEFAULT_WORKERS = 8
_SMALL_ROW_BYTES = 16_000


def write_shards(
    job: Job, plan: Sequence[PlannedShard], workers: int | None, advance: Advance
) -> dict[PlannedShard, Written]:
    stopped, counting = threading.Event(), threading.Lock()

    def advance_or_stop(rows: int) -> None:
        if stopped.is_set():
            raise CancelledError
        with counting:
            advance(rows)

    pool = ThreadPoolExecutor(workers or _default_workers(job))
    try:
        futures = {pool.submit(job.shard, planned, advance_or_stop): planned for planned in plan}
        return {futures[future]: future.result() for future in as_completed(futures)}
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)


def _default_workers(job: Job) -> int:
    """The time of small rows is all in Python, where threads only hold each other up."""
    sizes = [record.nbytes for records in job.source.contents.splits.values() for record in records]
    is_small = job.codec == "original" and sum(sizes) < _SMALL_ROW_BYTES * len(sizes)
    return 1 if is_small else min(os.cpu_count() or 1, _MAX_DEFAULT_WORKERS)
