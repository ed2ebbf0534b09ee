"""Where a thread's time goes while it makes a batch."""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from time import perf_counter
from typing import Literal, ParamSpec, TypeVar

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
