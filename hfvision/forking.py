"""What must hold while worker processes are forked."""

from collections.abc import Iterator
from contextlib import contextmanager

import cv2


@contextmanager
def no_opencv_threads() -> Iterator[None]:
    """A forked child would wait for threads of OpenCV's pool that it does not have. End them before the fork."""
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(threads)
