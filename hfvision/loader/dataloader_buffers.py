"""Brings the batches of `collate` out of a stock DataLoader's workers without new shared memory for each.

torch would copy each tensor into a new file, which takes longer than decoding its images. It tells nobody when the
training process is done with one. So each tensor's descriptor carries a lock, which ends when the last copy is closed.
"""

import fcntl
import mmap
import os
import sys
from collections import deque
from contextlib import suppress
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from hfvision.loader.batch import Batch
from hfvision.streams.shared_memory import SharedFile, file_size_limit

_BUFFERS_KEPT = 8  # for the batches on their way and in use. An older one is left to whoever still has it
_ROOM_TO_GROW = 1.25
_SMALL_BYTES = 2**16  # below this, a tensor is sent faster by value than by a descriptor


class _Buffer:
    """A file in memory that stays mapped in the worker."""

    def __init__(self, nbytes: int) -> None:
        self._file = SharedFile.create(nbytes)
        self.memory = np.frombuffer(mmap.mmap(self._file.descriptor, nbytes), np.uint8)

    def is_free(self) -> bool:
        try:
            fcntl.flock(self._file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._file.descriptor, fcntl.LOCK_UN)
        return True

    def lend(self) -> torch.Tensor:
        """Return the bytes as a shared tensor. The buffer is not free while any process has a view of that."""
        with open(f"/proc/self/fd/{self._file.descriptor}", "r+b") as file:  # noqa: PTH123
            fcntl.flock(file, fcntl.LOCK_EX)
            storage = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), len(self.memory))  # type: ignore[attr-defined]
        return torch.empty(0, dtype=torch.uint8).set_(storage)


@cache
def _buffers_of(process: int) -> deque[_Buffer]:
    """Return a process's buffers. A forked child must not write to those of its parent."""
    return deque(maxlen=_BUFFERS_KEPT)


class BatchMemory:
    """The memory of one batch: a reused shared buffer in a DataLoader's worker on Linux, and else plain memory."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._shared: torch.Tensor | None = None

    def allocate(self, nbytes: int) -> np.ndarray:
        """Return a uint8 buffer of that many bytes."""
        room = int(_ROOM_TO_GROW * nbytes)
        can_share = sys.platform == "linux" and _SMALL_BYTES < room < file_size_limit()
        if not can_share or torch.utils.data.get_worker_info() is None:
            return np.empty(nbytes, np.uint8)
        buffers = _buffers_of(os.getpid())
        free = [buffer for buffer in buffers if buffer.is_free()]
        if (buffer := next((buffer for buffer in free if len(buffer.memory) >= nbytes), None)) is None:
            if free:
                buffers.remove(free[0])
            buffers.append(buffer := _Buffer(room))
        self._memory = buffer.memory
        self._shared = buffer.lend()
        return buffer.memory[:nbytes]

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        """Wrap an array as a tensor, which is shared already if the array lies in the buffer."""
        plain = torch.from_numpy(array)
        if self._shared is None or not np.may_share_memory(array, self._memory):
            return plain
        start = array.ctypes.data - self._memory.ctypes.data
        return self._shared[start : start + array.nbytes].view(plain.dtype).view(plain.shape)


class _ByValue:
    """Stands for a small tensor while it is pickled."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._array = tensor.numpy().copy()  # torch may move the storage, when it comes to a larger view of it

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._array,)


def _small_tensors_by_value(value: Any) -> Any:
    if type(value) is dict:
        return {name: _small_tensors_by_value(inner) for name, inner in value.items()}
    if type(value) is list:
        return [_small_tensors_by_value(element) for element in value]
    if type(value) is torch.Tensor and value.layout == torch.strided and value.nbytes < _SMALL_BYTES:
        with suppress(TypeError, RuntimeError):  # it is on a device, needs gradients, or has no dtype in NumPy
            return _ByValue(value)
    return value


def _reduce_batch(batch: Batch) -> tuple[Any, ...]:
    return object.__new__, (Batch,), _small_tensors_by_value(vars(batch))


ForkingPickler.register(Batch, _reduce_batch)
