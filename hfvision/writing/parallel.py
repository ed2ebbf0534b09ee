"""Runs one function over many tasks, in threads, in forked processes or on Ray, and gives the results in order."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeVar

from hfvision.errors import DataError, DataWarning, warn
from hfvision.forking import no_opencv_threads
from hfvision.validation import one_of
from hfvision.writing.software import check_software, software, this_node

Executor = Literal["local", "ray"]
Task = TypeVar("Task")
Result = TypeVar("Result")

_MAX_DEFAULT_WORKERS = 8
_WATCH_SECONDS = 0.2
_STOP_SECONDS = 30

_function_of_fork: list[Callable[[Any], Any]] = []


class _Pool(NamedTuple):
    """`submit` gives the function that waits for a task's result. `room` tells how many may be under way."""

    submit: Callable[[Any], Callable[[], Any]]
    room: Callable[[], int]


def default_workers() -> int:
    return min(os.cpu_count() or 1, _MAX_DEFAULT_WORKERS)


def check_executor(executor: Executor) -> None:
    one_of(executor, "executor", Executor)
    if executor == "ray":
        try:
            import ray  # noqa: F401
        except ImportError:
            raise ImportError("The executor 'ray' needs Ray: pip install 'hfvision[ray]'") from None


def in_order(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    where: Literal["threads", "processes", "ray"],
    workers: int | None,
) -> Generator[Result, None, None]:
    """Only a few tasks are taken ahead, so memory stays flat. Close the generator to stop the workers."""
    with {"threads": _threads, "processes": _processes, "ray": _ray}[where](function, workers) as pool:
        waiting: deque[Callable[[], Result]] = deque()
        for task in tasks:
            waiting.append(pool.submit(task))
            while len(waiting) >= pool.room():
                yield waiting.popleft()()
        while waiting:
            yield waiting.popleft()()


@contextmanager
def _threads(function: Callable[[Any], Any], workers: int | None) -> Iterator[_Pool]:
    count = workers or default_workers()
    pool = ThreadPoolExecutor(count)
    try:
        yield _Pool(lambda task: pool.submit(function, task).result, lambda: 2 * count)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _processes(function: Callable[[Any], Any], workers: int | None) -> Iterator[_Pool]:
    """A fork needs nothing pickled, and no `__main__` guard in the user's script."""
    count, context = workers or default_workers(), multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(count, context, _start_fork, (function, os.getpid()))

    def submit(task: Any) -> Callable[[], Any]:
        with no_opencv_threads():  # the first task starts the workers
            future = pool.submit(_run_in_fork, task)
        return lambda: _told(*future.result())

    try:
        yield _Pool(submit, lambda: 2 * count)
    except BrokenProcessPool:
        raise RuntimeError(
            "A worker has died, as when memory runs out, or has raised an error that cannot be pickled. "
            "With num_workers=0 all runs in this process."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_fork(function: Callable[[Any], Any], parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(_WATCH_SECONDS)
        os._exit(1)

    _function_of_fork.append(function)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops them
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its pool of threads does not survive a fork
    threading.Thread(target=end_with_parent, daemon=True).start()


def _run_in_fork(task: Any) -> tuple[Any, list[str]]:
    return _with_warnings(_function_of_fork[-1], task)


@contextmanager
def _ray(function: Callable[[Any], Any], workers: int | None) -> Iterator[_Pool]:
    import ray
    from ray import cloudpickle

    running: set[Any] = set()
    with connected_to_ray():
        remote = ray.remote(_run_on_node)
        shared = ray.put((cloudpickle.dumps(function), tuple(software().items())))

        def submit(task: Any) -> Callable[[], Any]:
            running.add(reference := remote.remote(shared, task))

            def result() -> Any:
                running.remove(reference)
                return _told(*ray.get(reference))

            return result

        try:
            yield _Pool(submit, lambda: workers or tasks_for_cluster())
        finally:
            wait_for_tasks(list(running))


@contextmanager
def connected_to_ray() -> Iterator[None]:
    """Leaves Ray as it found it. A task's error about the data is raised as it is."""
    import ray

    was_connected, address = ray.is_initialized(), os.environ.get("RAY_ADDRESS")
    if not was_connected and address:
        ray.init(address)
    elif not was_connected:
        ray.init("local", include_dashboard=False)
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, DataError | OSError | ImportError):
            raise error.cause from None
        raise
    finally:
        if not was_connected:
            ray.shutdown()


def tasks_for_cluster() -> int:
    """More tasks than cores keep them busy, and let a cluster that can grow see the demand."""
    import ray

    return 2 * int(ray.cluster_resources().get("CPU", 0)) + 1


def wait_for_tasks(running: list[Any]) -> None:
    """ray.cancel can abort this process if it meets a task that is ending."""
    import ray

    if running:
        ray.wait(running, num_returns=len(running), timeout=_STOP_SECONDS)


def _run_on_node(order: tuple[bytes, tuple[tuple[str, str], ...]], task: Any) -> tuple[Any, list[str]]:
    return _with_warnings(unpickled_on_node(*order), task)


@lru_cache(1)
def unpickled_on_node(pickled: bytes, drivers_software: tuple[tuple[str, str], ...]) -> Any:
    check_software(dict(drivers_software))
    try:
        return pickle.loads(pickled)
    except ImportError as error:
        raise DataError(f"{this_node()} lacks code that the job needs ({error}). Install it on every node.") from None


def _with_warnings(function: Callable[[Any], Any], task: Any) -> tuple[Any, list[str]]:
    """Run a task and return its data warnings too, so that the user's process can issue and filter them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        result = function(task)
    for other in (own for own in caught if not issubclass(own.category, DataWarning)):
        warnings.showwarning(other.message, other.category, other.filename, other.lineno)
    return result, list(dict.fromkeys(str(own.message) for own in caught if issubclass(own.category, DataWarning)))


def _told(result: Result, messages: list[str]) -> Result:
    for message in messages:
        warn(message)
    return result
