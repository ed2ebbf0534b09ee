"""Reading a dataset makes millions of objects that all stay. The search for cycles among them is wasted time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # This makes them old at once. Else each of the younger generations would be searched with all of them in it.
        gc.freeze()
        gc.unfreeze()
        if was_enabled:
            gc.enable()


@contextmanager
def only_new_garbage_collected() -> Iterator[None]:
    """The collector passes over the objects that exist now."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
