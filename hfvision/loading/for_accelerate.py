"""What Accelerate expects of a prepared loader. It does not prepare ours, which is not a DataLoader."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hfvision.errors import warn
from hfvision.loading.schedule import Schedule


@dataclass(eq=False)
class Progress:
    """By these, `accumulate` syncs at the end of an epoch, and `gather_for_metrics` cuts off the padding.

    `remainder` is the number of real samples in a padded last step, if the padding comes after them all.
    """

    remainder: int
    end_of_dataloader: bool = False


@contextmanager
def accelerate_pass(schedule: Schedule) -> Iterator[Progress]:
    rest = schedule.length % schedule.step_size
    progress = Progress(rest if rest % schedule.world_size and schedule.lanes == 1 and not schedule.drop_last else -1)
    state: Any = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    # A DataLoader that Accelerate has prepared leads the loop, where the two are read together.
    if not hasattr(state, "_add_dataloader") or not isinstance(state().active_dataloader, Progress | None):
        yield progress
        return
    state()._add_dataloader(progress)
    try:
        yield progress
    finally:
        state()._remove_dataloader(progress)


def warn_of_fast_schedulers(world_size: int) -> None:
    """Accelerate steps a prepared scheduler once for each rank, as it takes a loader's length to be that of all."""
    prepared = getattr(sys.modules.get("accelerate.scheduler"), "AcceleratedScheduler", None)
    if prepared is None:
        return
    # Accelerate keeps no list of its Accelerators.
    schedulers = (found for found in gc.get_referrers(prepared) if type(found) is prepared)
    if any(scheduler.step_with_optimizer and not scheduler.split_batches for scheduler in schedulers):
        warn(
            f"Accelerate steps its scheduler {world_size} times for each batch, but len(loader) counts the batches of "
            f"one rank, so a schedule of epochs * len(loader) steps ends {world_size} times too early. Make the "
            "Accelerator with dataloader_config=DataLoaderConfiguration(split_batches=True), which steps it once."
        )
