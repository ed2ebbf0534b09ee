"""Where a thread's time goes while it makes a batch, and how long training waited for it."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import wraps
from time import perf_counter
from typing import Any, Literal, ParamSpec, TypeVar, get_args

Work = Literal["fetch", "plan", "decode", "render", "transfer"]
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _Clock(threading.local):
    def __init__(self) -> None:
        self.seconds: dict[Work, float] = defaultdict(float)
        self.counted = 0.0


_clock = _Clock()


def timed(work: Work) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Counts a function's time as that work, but for the time of timed functions that it calls."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @wraps(function)
        def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            start = perf_counter() - _clock.counted
            try:
                return function(*args, **kwargs)
            finally:
                own = perf_counter() - _clock.counted - start
                _clock.seconds[work] += own
                _clock.counted += own

        return run

    return decorate


def take_seconds() -> dict[Work, float]:
    """What this thread has counted since the last call."""
    seconds, _clock.seconds = _clock.seconds, defaultdict(float)
    return seconds


class Stats:
    """Of one pass."""

    def __init__(self) -> None:
        self._begun = self._ended = perf_counter()
        self._counts = {"batches": 0, "samples": 0, "skipped": 0}
        self._waited = 0.0
        self._seconds = dict.fromkeys(get_args(Work), 0.0)

    def add(self, samples: int, skipped: int, asked_at: float, *seconds: Mapping[Work, float]) -> None:
        self._ended = perf_counter()
        self._waited += self._ended - asked_at
        for name, count in (("batches", 1), ("samples", samples), ("skipped", skipped)):
            self._counts[name] += count
        for work, spent in (pair for part in seconds for pair in part.items()):
            self._seconds[work] += spent

    def summary(self) -> dict[str, Any]:
        elapsed = self._ended - self._begun
        return {
            **self._counts,
            "seconds": elapsed,
            "wait_seconds": self._waited,
            "wait_share": self._waited / elapsed if elapsed else 0.0,
            **{f"{work}_seconds": spent for work, spent in self._seconds.items()},
            "slowest": max(self._seconds, key=self._seconds.__getitem__) if elapsed else None,
        }
