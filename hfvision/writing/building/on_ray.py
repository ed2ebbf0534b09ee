"""Writes shards as Ray tasks. Each worker process parses the source once, and compares it with the driver's."""

import os
import pickle
import socket
import time
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from hfvision.errors import DataError, DataWarning
from hfvision.writing.building.job import Advance, BuildJob, Written, software
from hfvision.writing.building.planning import PlannedShard

_STOP_SECONDS = 30
_SECONDS_BETWEEN_CHECKS = 2


class _RayJob(NamedTuple):
    """A pickled job, with the software and the data that the driver has."""

    job: bytes
    software: tuple[tuple[str, str], ...]
    data: str


def require_ray() -> None:
    try:
        import ray  # noqa: F401
    except ImportError:
        raise ImportError("The executor 'ray' needs Ray: pip install 'hfvision[ray]'") from None


def write_shards(
    job: BuildJob, plan: Sequence[PlannedShard], workers: int | None, advance: Advance
) -> dict[PlannedShard, Written]:
    import ray
    from ray import cloudpickle

    order = _RayJob(cloudpickle.dumps(job), tuple(software().items()), job.source.portable_fingerprint())
    waiting, shards = deque(plan), {}
    running: dict[Any, PlannedShard] = {}
    with _connected():
        task, shared = ray.remote(_write_on_node), ray.put(order)
        try:
            while waiting or running:
                # More tasks than cores keep them busy, and let a cluster that can grow see the demand.
                limit = workers or 2 * int(ray.cluster_resources().get("CPU", 0)) + 1
                while waiting and len(running) < limit:
                    planned = waiting.popleft()
                    running[task.remote(shared, planned)] = planned
                (done,), _ = ray.wait(list(running))
                planned = running.pop(done)
                shards[planned] = ray.get(done)
                advance(len(planned.rows))
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, DataError | OSError | ImportError):
                raise error.cause from None
            raise
        finally:
            if running:
                # The tasks stop by themselves. ray.cancel can abort this process if it meets a task that is ending.
                job.remove_mark()
                ray.wait(list(running), num_returns=len(running), timeout=_STOP_SECONDS)
    return shards


@contextmanager
def _connected() -> Iterator[None]:
    """Leaves Ray as it found it."""
    import ray

    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS")
    with ray.init(address) if address else ray.init("local", include_dashboard=False):
        yield


def _write_on_node(order: _RayJob, planned: PlannedShard) -> Written:
    job = _checked_job(order)
    return job.shard(planned, _stopping_without_mark(job))


def _stopping_without_mark(job: BuildJob) -> Advance:
    due = time.monotonic()

    def advance(rows: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            job.check_turn()
            due = time.monotonic() + _SECONDS_BETWEEN_CHECKS

    return advance


@lru_cache(1)
def _checked_job(order: _RayJob) -> BuildJob:
    node = f"The Ray node {socket.gethostname()}"
    if other := sorted(name for name, _ in set(order.software) - set(software().items())):
        raise DataError(f"{node} has another version of {', '.join(other)}. Install the same on every node.")
    try:
        job: BuildJob = pickle.loads(order.job)
    except ImportError as error:
        raise DataError(f"{node} lacks code that the build needs ({error}). Install it on every node.") from None
    if not job.sees_mark():
        raise DataError(
            f"{node} does not see this build's {job.store.shown}. Build into object storage, or into a folder that "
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
