"""Where a thread's time goes while it makes a batch, and how long training waited for it."""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from time import perf_counter
from typing import Any, Literal, ParamSpec, TypeVar, get_args

Work = Literal["fetch", "plan", "decode", "render", "transfer"]
Seconds = dict[Work | tuple[str], float]
"""For each kind of work, and for each step of a transform, whose name is in a tuple."""
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _Clock(threading.local):
    def __init__(self) -> None:
        self.seconds: Seconds = defaultdict(float)
        self.counted = self.in_steps = 0.0


_clock = _Clock()


def timed(work: Work) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Count a function's time as that work, without the time of timed functions that it calls."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @wraps(function)
        def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            start = perf_counter() - _clock.counted
            try:
                return function(*args, **kwargs)
            finally:
                spent = perf_counter() - _clock.counted - start
                _clock.seconds[work] += spent
                _clock.counted += spent

        return run

    return decorate


def start_step() -> float:
    return perf_counter() - _clock.in_steps


def end_step(name: str | None, start: float) -> None:
    """Count a step's time, without that of the steps which it runs. It counts as its kinds of work too."""
    if name is not None:
        spent = perf_counter() - _clock.in_steps - start
        _clock.seconds[name,] += spent
        _clock.in_steps += spent


def take_seconds() -> Seconds:
    """Return what this thread has counted since the last call."""
    seconds = _clock.seconds
    _clock.seconds = defaultdict(float)
    return seconds


class Stats:
    """The counts and times of one pass of a loader."""

    def __init__(self) -> None:
        self._begun = self._ended = perf_counter()
        self._counts = {"batches": 0, "samples": 0, "skipped": 0}
        self._waited = 0.0
        self._seconds = dict.fromkeys(get_args(Work), 0.0)
        self._steps = defaultdict[str, float](float)

    def add(self, samples: int, skipped: int, asked_at: float, *seconds: Seconds) -> None:
        self._ended = perf_counter()
        self._waited += self._ended - asked_at
        for name, count in (("batches", 1), ("samples", samples), ("skipped", skipped)):
            self._counts[name] += count
        for work, spent in (pair for part in seconds for pair in part.items()):
            if isinstance(work, tuple):
                self._steps[work[0]] += spent
            else:
                self._seconds[work] += spent

    def summary(self) -> dict[str, Any]:
        elapsed = self._ended - self._begun
        return {
            **self._counts,
            "seconds": elapsed,
            "wait_seconds": self._waited,
            "wait_share": self._waited / elapsed if elapsed else 0.0,
            **{f"{work}_seconds": spent for work, spent in self._seconds.items()},
            "step_seconds": dict(self._steps),
            "slowest": max(self._seconds, key=self._seconds.__getitem__) if elapsed else None,
        }
