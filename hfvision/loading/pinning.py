"""Pins the workers' buffers, so that a GPU copies straight from them. A pinned copy would take six times as long."""

import os
import weakref
from contextlib import suppress

import numpy as np
import torch

from hfvision.streaming.shared_memory import SharedSlots

_ROOM_TO_GROW = 1.25
_FOR_ALL_GPUS = 1  # cudaHostRegisterPortable


class PinnedSlots:
    """Pins as much of each slot as is used, for as long as this object lives."""

    def __init__(self, slots: SharedSlots, device: torch.device) -> None:
        self._slots, self._device = slots, device
        self._pinned: dict[int, np.ndarray] = {}
        self._is_refused = False
        weakref.finalize(self, _unpin_all, self._pinned, device, os.getpid()).atexit = False

    def pin(self, slot: int, nbytes: int) -> None:
        """Pin the start of a slot. Where the system refuses, copies from it are only slower."""
        if self._is_refused or nbytes <= len(self._pinned.get(slot, ())):
            return
        buffer = self._slots.buffer(slot, min(int(_ROOM_TO_GROW * nbytes), self._slots.slot_bytes))
        with torch.cuda.device(self._device):
            if slot in self._pinned:
                _unpin(self._pinned.pop(slot))
            status = torch.cuda.cudart().cudaHostRegister(buffer.ctypes.data, len(buffer), _FOR_ALL_GPUS)
            if int(status):
                self._is_refused = True
                with suppress(RuntimeError):  # CUDA reports the failure once more, to the next kernel
                    torch.ones(1, device=self._device)
            else:
                self._pinned[slot] = buffer


def _unpin(buffer: np.ndarray) -> None:
    torch.cuda.cudart().cudaHostUnregister(buffer.ctypes.data)


def _unpin_all(pinned: dict[int, np.ndarray], device: torch.device, process: int) -> None:
    if pinned and os.getpid() == process:
        with torch.cuda.device(device):
            for buffer in pinned.values():
                _unpin(buffer)
