"""The shared buffers that workers write batches into: which are free, and pinning them for a GPU."""

import os
import weakref
from contextlib import suppress

import numpy as np
import torch

from hfvision.streams.shared_memory import SharedSlots

_ROOM_TO_GROW = 1.25
_FOR_ALL_GPUS = 1  # cudaHostRegisterPortable

# The batch in use and the one before it, which a loop variable holds while the next is fetched, and one more.
_MAX_LENT = 3
_MAX_HELD = 2 * _MAX_LENT  # with those that only forked processes may still show


class PinnedSlots:
    """Pins the used part of each slot while it lives. A GPU then reads it directly, six times as fast as by a copy."""

    def __init__(self, slots: SharedSlots, device: torch.device) -> None:
        self._slots = slots
        self._device = device
        self._pinned: dict[int, np.ndarray] = {}
        self._is_refused = False
        weakref.finalize(self, _unpin_all, self._pinned, device, os.getpid()).atexit = False

    def pin(self, slot: int, nbytes: int) -> None:
        """Pin the start of a slot. Where the system refuses, copies from it are only slower."""
        if nbytes <= len(self._pinned.get(slot, ())):
            return
        with torch.cuda.device(self._device):
            if slot in self._pinned:  # even after a refusal, so that no batch is pinned only in part
                _unpin(self._pinned.pop(slot))
            if self._is_refused:
                return
            buffer = self._slots.buffer(slot, min(int(_ROOM_TO_GROW * nbytes), self._slots.slot_bytes))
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


class _Fork:
    """A child that is being forked. It inherits one end of a pipe, and so the other end tells when it has ended."""

    def __init__(self) -> None:
        self._read_end, self.write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        weakref.finalize(self, os.close, self._read_end)

    def has_ended(self) -> bool:
        with suppress(BlockingIOError):
            return not os.read(self._read_end, 1)
        return False


class SlotPool:
    """Tracks the shared buffers in the training process. None is reused while a tensor views it, even in a fork."""

    def __init__(self, in_flight: int, device: torch.device | None = None) -> None:
        """Make the buffers, which are pinned if the batches go to a CUDA `device`."""
        self._count = in_flight + _MAX_HELD + 1  # the next job is sent before a batch is received
        self.slots = SharedSlots.create(self._count)
        self._pinned = PinnedSlots(self.slots, device) if device is not None and device.type == "cuda" else None
        self._lent: dict[int, weakref.ref[np.ndarray]] = {}
        self._forked: list[tuple[_Fork, set[int]]] = []
        _pools.add(self)

    def free_slot(self, with_workers: set[int]) -> int:
        """Find a slot for a worker: the lowest, so that as few as possible ever take memory."""
        taken = with_workers | self._held()
        return next(slot for slot in range(self._count) if slot not in taken)

    def receive(self, slot: int, nbytes: int) -> np.ndarray:
        """Return what a worker wrote: a copy if the user is collecting batches, so that slots never run out."""
        if self._pinned:
            self._pinned.pin(slot, nbytes)
        buffer = self.slots.buffer(slot, nbytes)
        if len(self._held()) >= _MAX_HELD or len(self._lent) >= _MAX_LENT:
            return buffer.copy()
        self._lent[slot] = weakref.ref(buffer)  # every view, and every tensor made of one, holds this array
        return buffer

    def keep_for(self, fork: _Fork) -> None:
        """Keep the slots that a child will see. The thread that sends batches to a device may be using the pool."""
        if lent := {slot for slot, buffer in list(self._lent.items()) if buffer() is not None}:
            self._forked.append((fork, lent))

    def _held(self) -> set[int]:
        """Return the slots that tensors or forks still see, and forget the others."""
        self._lent = {slot: buffer for slot, buffer in self._lent.items() if buffer() is not None}
        self._forked = [(fork, slots) for fork, slots in self._forked if not fork.has_ended()]
        return set(self._lent).union(*(slots for _, slots in self._forked))


_pools: weakref.WeakSet[SlotPool] = weakref.WeakSet()
_forking: list[_Fork] = []


def _before_fork() -> None:
    if pools := list(_pools):
        fork = _Fork()
        _forking.append(fork)
        for pool in pools:
            pool.keep_for(fork)


def _after_fork_in_parent() -> None:
    if _forking:
        os.close(_forking.pop().write_end)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_forking.clear)
