"""When a failed request is tried again, and after how long."""

import random
import time

from hfvision.storage import clients
from hfvision.storage.clients import Client, DamagedError

_LONGEST_PAUSE = 600  # seconds
_MOST_ASKED_PAUSES = 10
_jitter = random.SystemRandom()  # a user's seed must neither steer it nor be used up


class Retries:
    """Counts the failures of one request."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._since = time.monotonic()
        self._failures = 0
        self._damaged = 0
        self._asked = 0

    def pause_after(self, error: Exception, tries: int) -> float | None:
        """Return the seconds before the next try, or None if there is to be none."""
        if isinstance(error, DamagedError):
            self._damaged += 1
            return 0 if self._damaged == 1 else None
        if isinstance(error, FileNotFoundError) or not clients.is_transient(error):
            return None
        asked = clients.asked_pause(error)
        if asked is not None and asked <= _LONGEST_PAUSE and self._asked < _MOST_ASKED_PAUSES:
            self._asked += 1
            self._since = time.monotonic() + asked
            return asked + _jitter.uniform(0, self._timeout / 60)
        self._failures += 1
        if self._failures >= tries or time.monotonic() - self._since > self._timeout:
            return None
        # The pauses add up to a quarter of the timeout, and to all of it where the server is asked too much.
        whole = self._timeout / (1 if clients.status_of(error) == clients.TOO_MANY_REQUESTS else 4)
        return whole * 2.0 ** (self._failures - Client.tries) * _jitter.uniform(0.8, 1)
