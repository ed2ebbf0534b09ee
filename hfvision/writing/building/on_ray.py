"""Writes shards as Ray tasks. Each worker process parses the source once, and compares it with the driver's."""

import time
import warnings
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from hfvision.errors import DataError, DataWarning
from hfvision.writing.building.job import Advance, BuildJob, Written
from hfvision.writing.building.planning import PlannedShard
from hfvision.writing.parallel import connected_to_ray, tasks_for_cluster, unpickled_on_node, wait_for_tasks
from hfvision.writing.software import software, this_node

_SECONDS_BETWEEN_CHECKS = 2


class _RayJob(NamedTuple):
    """A pickled job, with the software and the data that the driver has."""

    job: bytes
    software: tuple[tuple[str, str], ...]
    data: str


def write_shards(
    job: BuildJob, plan: Sequence[PlannedShard], workers: int | None, advance: Advance
) -> dict[PlannedShard, Written]:
    import ray
    from ray import cloudpickle

    order = _RayJob(cloudpickle.dumps(job), tuple(software().items()), job.source.portable_fingerprint())
    waiting, shards = deque(plan), {}
    running: dict[Any, PlannedShard] = {}
    with connected_to_ray():
        task, shared = ray.remote(_write_on_node), ray.put(order)
        try:
            while waiting or running:
                while waiting and len(running) < (workers or tasks_for_cluster()):
                    planned = waiting.popleft()
                    running[task.remote(shared, planned)] = planned
                (done,), _ = ray.wait(list(running))
                planned = running.pop(done)
                shards[planned] = ray.get(done)
                advance(len(planned.rows))
        finally:
            if running:
                job.attempt.remove_mark()  # on which the tasks stop by themselves
                wait_for_tasks(list(running))
    return shards


def _write_on_node(order: _RayJob, planned: PlannedShard) -> Written:
    job = _checked_job(order)
    return job.shard(planned, _stopping_without_mark(job))


def _stopping_without_mark(job: BuildJob) -> Advance:
    due = time.monotonic()

    def advance(rows: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            job.attempt.check_turn()
            due = time.monotonic() + _SECONDS_BETWEEN_CHECKS

    return advance


@lru_cache(1)
def _checked_job(order: _RayJob) -> BuildJob:
    node = this_node()
    job: BuildJob = unpickled_on_node(order.job, order.software)
    if not job.attempt.sees_mark():
        raise DataError(
            f"{node} does not see this build's {job.store}. Build into object storage, or into a folder that "
            "every node has at that path, and run one build there at a time."
        )
    where = job.source.data_dir or "the downloads"
    remedy = "Every node needs the same files at the same path, with the same modification times."
    try:
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # the driver has given them
            data = job.source.portable_fingerprint()
    except (DataError, OSError) as error:
        raise DataError(f"{node} cannot read the data: {error} {remedy}") from None
    if data != order.data:
        raise DataError(f"{node} sees other data in {where} than the driver. {remedy}")
    return job
