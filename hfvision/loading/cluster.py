"""Which rank this process is, and how the ranks are spread over machines."""

import os
import re
from typing import NamedTuple

import torch.distributed

_SLURM_TASKS = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")


class Ranks(NamedTuple):
    """`doubt` is a warning, for ranks that the user has not given and no process group has told."""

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
    rank, world_size = _number("RANK"), _number("WORLD_SIZE")
    if rank is not None and world_size is not None and rank < world_size and world_size > 1:
        doubt = f"There is no process group, so by RANK and WORLD_SIZE this process gets share {rank} of {world_size}."
        return Ranks(rank, world_size, f"{doubt} {remedy}")
    # Tasks of SLURM may be runs of their own, as in a sweep.
    if (tasks := _number(*_SLURM_TASKS) or 1) > 1 and "SLURM_PROCID" in os.environ:
        return Ranks(0, 1, f"There is no process group, so each of SLURM's {tasks} tasks gets all the data. {remedy}")
    return Ranks(0, 1)


def ranks_per_machine(world_size: int) -> int:
    """Of the Loader's ranks. Those may be fewer than the launcher's processes, as under tensor parallelism, or more."""
    launchers = (
        (_number("LOCAL_WORLD_SIZE"), _number("WORLD_SIZE")),
        (_number("OMPI_COMM_WORLD_LOCAL_SIZE"), _number("OMPI_COMM_WORLD_SIZE")),
        (_number("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"), _number(*_SLURM_TASKS)),
    )
    counts = (-(-(processes or world_size) // local) for local, processes in launchers if local)
    machines = next(counts, None) or _number("SLURM_STEP_NUM_NODES", "SLURM_NNODES") or world_size
    return -(-world_size // machines)


def _number(*variables: str) -> int | None:
    """From the first that is set. SLURM writes 8 tasks on each of 4 machines as "8(x4)"."""
    found = (re.match(r"\d+", os.environ.get(variable, "")) for variable in variables)
    return next((int(match[0]) for match in found if match), None)
