"""For code that draws from the global generators, and not from one that it is given."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np


@contextmanager
def seeded_globals(rng: np.random.Generator) -> Iterator[None]:
    """Seeds Python's, NumPy's and torch's from `rng`, and afterwards puts back the states that they had."""
    seed = int(rng.integers(2**63))
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(seed)
        np.random.seed([*divmod(seed, 2**32), 1])  # noqa: NPY002 - the 1 keeps it apart from Python's, which is alike
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        yield
