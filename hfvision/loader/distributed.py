"""Which rank this process is, and what Accelerate and Lightning expect of a loader."""

import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed

from hfvision.errors import warn
from hfvision.loader.schedule import Schedule

_SLURM_TASKS = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")


class Ranks(NamedTuple):
    """This process's rank. `doubt` is a warning, if neither the user nor a process group has told it."""

    rank: int
    world_size: int
    doubt: str = ""


def find_ranks(rank: int | None, world_size: int | None) -> Ranks:
    if rank is None and world_size == 1:
        return Ranks(0, 1)
    if rank is not None or world_size is not None:
        if rank is None or world_size is None or not 0 <= rank < world_size:
            raise ValueError(
                f"Give both rank and world_size, with 0 <= rank < world_size, not {rank} and {world_size}."
            )
        return Ranks(rank, world_size)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())
    remedy = "Start the process group first, or give the Loader rank and world_size, or world_size=1 for all data."
    rank = _read_number("RANK")
    world_size = _read_number("WORLD_SIZE")
    if rank is not None and world_size is not None and rank < world_size and world_size > 1:
        doubt = f"There is no process group, so by RANK and WORLD_SIZE this process gets share {rank} of {world_size}."
        return Ranks(rank, world_size, f"{doubt} {remedy}")
    # Tasks of SLURM may be runs of their own, as in a sweep.
    if (tasks := _read_number(*_SLURM_TASKS) or 1) > 1 and "SLURM_PROCID" in os.environ:
        return Ranks(0, 1, f"There is no process group, so each of SLURM's {tasks} tasks gets all the data. {remedy}")
    return Ranks(0, 1)


def ranks_per_machine(world_size: int) -> int:
    """Count the Loader's ranks on a machine. They need not be the launcher's processes, as in tensor parallelism."""
    launchers = (
        (_read_number("LOCAL_WORLD_SIZE"), _read_number("WORLD_SIZE")),
        (_read_number("OMPI_COMM_WORLD_LOCAL_SIZE"), _read_number("OMPI_COMM_WORLD_SIZE")),
        (
            _read_number("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"),
            _read_number(*_SLURM_TASKS),
        ),
    )
    counts = (-(-(processes or world_size) // local) for local, processes in launchers if local)
    machines = next(counts, None) or _read_number("SLURM_STEP_NUM_NODES", "SLURM_NNODES") or world_size
    return -(-world_size // machines)


def _read_number(*variables: str) -> int | None:
    """Read the first variable that is set. SLURM writes 8 tasks on each of 4 machines as "8(x4)"."""
    found = (re.match(r"\d+", os.environ.get(variable, "")) for variable in variables)
    return next((int(match[0]) for match in found if match), None)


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
