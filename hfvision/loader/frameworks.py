"""What Lightning and Accelerate expect of a loader. Both are reached through their private parts."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hfvision.errors import warn
from hfvision.loader.schedule import Schedule


def _resuming_lightning_loop() -> Any:
    """Return Lightning's training loop if that is loading a Loader's state. It passes no reference to itself."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_load_combined_loader_states":
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def shift_lightning_progress(steps: int) -> None:
    """Renumber Lightning's batches as the Loader's were, since it ends an epoch when its count reaches `len`."""
    if steps and (loop := _resuming_lightning_loop()):
        counts = loop.epoch_loop.batch_progress.current
        for name in ("ready", "started", "processed", "completed"):
            setattr(counts, name, getattr(counts, name) + steps)


def end_lightning_epoch(steps: int, is_cut_short: bool) -> None:
    """Have Lightning count all `steps` as done, if its checkpoint is from an epoch's last step or none is left."""
    if loop := _resuming_lightning_loop():
        progress = loop.epoch_loop.batch_progress
        if progress.is_last_batch or is_cut_short:
            progress.is_last_batch = True
            shift_lightning_progress(max(steps - progress.current.ready, 0))


def advice_to_begin_anew(epoch: int) -> str:
    if _resuming_lightning_loop():
        return (
            'To go on with other data, delete ["loops"]["fit_loop"]["state_dict"]["combined_loader"] from the '
            "checkpoint in on_load_checkpoint."
        )
    return f"To begin that epoch anew, call set_epoch({epoch}) instead."


@dataclass(eq=False)
class _AccelerateProgress:
    """What Accelerate reads from a prepared loader. It does not prepare ours, which is no DataLoader.

    By these, `accumulate` syncs at the end of an epoch, and `gather_for_metrics` cuts off the padding.
    `remainder` is the number of real samples in a padded last step, if the padding comes after them all.
    """

    remainder: int
    end_of_dataloader: bool = False


@contextmanager
def accelerate_pass(schedule: Schedule) -> Iterator[_AccelerateProgress]:
    """Register a pass with Accelerate while it lasts, if that is in use."""
    rest = (schedule.length - schedule.offset) % schedule.step_size
    ends_with_padding = rest % schedule.world_size and schedule.lanes == 1 and not schedule.drop_last
    progress = _AccelerateProgress(rest if ends_with_padding else -1)
    state: Any = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    # A DataLoader that Accelerate has prepared leads the loop, where the two are read together.
    if not hasattr(state, "_add_dataloader") or not isinstance(state().active_dataloader, _AccelerateProgress | None):
        yield progress
        return
    state()._add_dataloader(progress)
    try:
        yield progress
    finally:
        state()._remove_dataloader(progress)


def warn_of_fast_schedulers(world_size: int) -> None:
    """Warn if Accelerate steps a scheduler once for each rank, as it takes a loader's length to be that of all."""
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
