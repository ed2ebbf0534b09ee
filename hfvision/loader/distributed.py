"""Which rank this process is, and how many ranks share its machine."""

import math
import os
import re
from typing import NamedTuple

import torch.distributed

_SLURM_TASKS = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")


class Ranks(NamedTuple):
    """This process's rank. `doubt` is a warning, if neither the user nor a process group has told it."""

    rank: int
    world_size: int
    doubt: str = ""


def find_ranks(rank: int | None, world_size: int | None) -> Ranks:
    """Take the rank from the Loader's arguments, or else from the process group, or else from the environment."""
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
    slurm_local = _read_number("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE")
    launchers = (
        (_read_number("LOCAL_WORLD_SIZE"), _read_number("WORLD_SIZE")),
        (_read_number("OMPI_COMM_WORLD_LOCAL_SIZE"), _read_number("OMPI_COMM_WORLD_SIZE")),
        (slurm_local, _read_number(*_SLURM_TASKS)),
    )
    counts = (math.ceil((processes or world_size) / local) for local, processes in launchers if local)
    machines = next(counts, None) or _read_number("SLURM_STEP_NUM_NODES", "SLURM_NNODES") or world_size
    return math.ceil(world_size / machines)


def _read_number(*variables: str) -> int | None:
    """Read the first variable that is set. SLURM writes 8 tasks on each of 4 machines as "8(x4)"."""
    found = (re.match(r"\d+", os.environ.get(variable, "")) for variable in variables)
    return next((int(match[0]) for match in found if match), None)
