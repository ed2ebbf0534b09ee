"""How long training waited for data, and what the time went to."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any, get_args

from hfvision.timing import Work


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
