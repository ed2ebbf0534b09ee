"""Turns a change in the private parts of `datasets` into a clear error of the one feature that needs them."""

from collections.abc import Iterator
from contextlib import contextmanager

import datasets


@contextmanager
def needing_internals(feature: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"{feature} cannot work with datasets {datasets.__version__}, which has changed a private part that it "
            f"needs ({error}). Upgrade hfvision, or make shards with hfvision.build and read them with hfvision.stream."
        ) from error
