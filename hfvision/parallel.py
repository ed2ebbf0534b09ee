"""Runs one function over many tasks, in threads, in forked processes or on Ray."""

import multiprocessing
import os
import pickle
import signal
import socket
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
from multiprocessing.process import BaseProcess
from typing import Any, Literal, NamedTuple, TypeVar

import cv2

from hfvision.errors import DataError, DataWarning, at_least, one_of, warn
from hfvision.utils import software_versions

Executor = Literal["local", "ray"]
Backend = Literal["threads", "processes", "ray"]
Task = TypeVar("Task")
Result = TypeVar("Result")

_MAX_DEFAULT_WORKERS = 8
_WATCH_SECONDS = 0.2
_STOP_SECONDS = 30

_function_of_fork: list[Callable[[Any], Any]] = []


class _Pool(NamedTuple):
    """Some workers. `submit` returns a function that waits for the result, and `capacity` limits the open tasks."""

    submit: Callable[[Any], Callable[[], Any]]
    capacity: Callable[[], int]


def parallel_map(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    workers: int | None = None,
    backend: Backend = "threads",
    stop_tasks: Callable[[], object] = lambda: None,
) -> Generator[Result, None, None]:
    """Yield the result of each task, in the tasks' order. Only a few are taken ahead, so memory stays flat.

    One local worker means the calling thread. After an error, or when the generator is closed early, `stop_tasks` is
    called and the running tasks are waited for.
    """
    if workers == 1 and backend != "ray":
        yield from map(function, tasks)
        return
    with {"threads": _threads, "processes": _processes, "ray": _ray}[backend](function, workers) as pool:
        waiting: deque[Callable[[], Result]] = deque()
        try:
            for task in tasks:
                waiting.append(pool.submit(task))
                while len(waiting) >= pool.capacity():
                    yield waiting.popleft()()
            while waiting:
                yield waiting.popleft()()
        except BaseException:
            stop_tasks()
            raise


def default_workers() -> int:
    return min(os.cpu_count() or 1, _MAX_DEFAULT_WORKERS)


def choose_workers(num_workers: int | None, executor: Executor = "local") -> tuple[int | None, Executor]:
    """Check both arguments. With 0 workers, as for a Loader, the tasks run one by one in this process."""
    if one_of(executor, "executor", Executor) == "ray":
        try:
            import ray  # noqa: F401
        except ImportError:
            raise ImportError("The executor 'ray' needs Ray: pip install ray") from None
    workers = None if num_workers is None else at_least(0, num_workers, "num_workers")
    return (1, "local") if workers == 0 else (workers, executor)


def this_node() -> str:
    return f"The Ray node {socket.gethostname()}"


@contextmanager
def no_opencv_threads() -> Iterator[None]:
    """End OpenCV's threads for a fork, since the child would wait for threads that it does not have."""
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(threads)


def prepare_child() -> None:
    """Make a worker process leave Ctrl-C to its parent, and end if the parent is killed."""
    signal.signal(signal.SIGINT, lambda *_: None)  # programs that it runs would inherit SIG_IGN
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its pool of threads does not survive a fork
    threading.Thread(target=_end_with_parent, args=(multiprocessing.parent_process(),), daemon=True).start()


def _end_with_parent(parent: BaseProcess) -> None:
    # is_alive misses the end of a parent that has a later fork, and the id misses that of one with a fork server.
    first_id = os.getppid()
    while parent.is_alive() and os.getppid() == first_id:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


@contextmanager
def _threads(function: Callable[[Any], Any], workers: int | None) -> Iterator[_Pool]:
    count = workers or default_workers()
    pool = ThreadPoolExecutor(count)
    try:
        yield _Pool(lambda task: pool.submit(function, task).result, lambda: 4 * count)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _processes(function: Callable[[Any], Any], workers: int | None) -> Iterator[_Pool]:
    """Fork the workers, so that nothing is pickled and the user's script needs no `__main__` guard."""
    count = workers or default_workers()
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_fork, (function,))

    def submit(task: Any) -> Callable[[], Any]:
        with no_opencv_threads():  # the first task starts the workers
            future = pool.submit(_run_in_fork, task)
        return lambda: _issue_warnings(*future.result())

    try:
        yield _Pool(submit, lambda: 4 * count)
    except BrokenProcessPool:
        raise RuntimeError(
            "A worker has died, as when memory runs out, or has raised an error that cannot be pickled. "
            "With num_workers=0 all runs in this process."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_fork(function: Callable[[Any], Any]) -> None:
    _function_of_fork.append(function)
    prepare_child()


def _run_in_fork(task: Any) -> tuple[Any, list[str]]:
    return _collect_warnings(_function_of_fork[-1], task)


@contextmanager
def _ray(function: Callable[[Any], Any], workers: int | None) -> Iterator[_Pool]:
    import ray
    from ray import cloudpickle

    running: set[Any] = set()
    with _connected_to_ray():
        remote = ray.remote(_run_on_node)
        shared = ray.put((cloudpickle.dumps(function), tuple(software_versions().items())))

        def submit(task: Any) -> Callable[[], Any]:
            running.add(reference := remote.remote(shared, task))

            def result() -> Any:
                outcome = ray.get(reference)
                running.remove(reference)
                return _issue_warnings(*outcome)

            return result

        try:
            # More tasks than cores keep them busy, and let a cluster that can grow see the demand.
            yield _Pool(submit, lambda: workers or 2 * int(ray.cluster_resources().get("CPU", 0)) + 1)
        finally:
            if running:  # ray.cancel can abort this process if it meets a task that is ending
                ray.wait(list(running), num_returns=len(running), timeout=_STOP_SECONDS)


@contextmanager
def _connected_to_ray() -> Iterator[None]:
    """Connect to Ray, and leave it as it was found. A task's error about the data is raised as it is."""
    import ray

    was_connected = ray.is_initialized()
    if not was_connected and (address := os.environ.get("RAY_ADDRESS")):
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


def _run_on_node(shared: tuple[bytes, tuple[tuple[str, str], ...]], task: Any) -> tuple[Any, list[str]]:
    return _collect_warnings(_unpickle_on_node(*shared), task)


@lru_cache(1)
def _unpickle_on_node(function: bytes, driver_versions: tuple[tuple[str, str], ...]) -> Any:
    """Unpickle the function once in each process, if the node has the driver's software."""
    if other := sorted(name for name, _ in set(driver_versions) - software_versions().items()):
        raise DataError(f"{this_node()} has another version of {', '.join(other)}. Install the same on every node.")
    try:
        return pickle.loads(function)
    except ImportError as error:
        raise DataError(f"{this_node()} lacks code that the job needs ({error}). Install it on every node.") from None


def _collect_warnings(function: Callable[[Any], Any], task: Any) -> tuple[Any, list[str]]:
    """Run a task and return its data warnings too, so that the user's process can issue and filter them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        result = function(task)
    messages = []
    for warning in caught:
        if issubclass(warning.category, DataWarning):
            messages.append(str(warning.message))
        else:
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
    return result, list(dict.fromkeys(messages))


def _issue_warnings(result: Result, messages: list[str]) -> Result:
    for message in messages:
        warn(message)
    return result
