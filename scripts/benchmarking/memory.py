"""The peak memory of a contender, with its workers. It is read from the whole machine, so nothing else may run."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")
SECONDS_BETWEEN_READINGS = 0.01


def with_peak_bytes(work: Callable[[], Result]) -> tuple[Result, int]:
    """The most that private and shared memory grew meanwhile. Files in the page cache do not count."""
    readings, done = [_used_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(SECONDS_BETWEEN_READINGS):
            readings.append(_used_bytes())

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    result = work()
    done.set()
    watcher.join()
    return result, max(readings) - readings[0]


def _used_bytes() -> int:
    kibibytes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * (int(kibibytes["AnonPages:"]) + int(kibibytes["Shmem:"]))
