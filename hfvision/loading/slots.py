"""Decides which shared buffer each batch gets."""

import os
import weakref
from contextlib import suppress

import numpy as np
import torch

from hfvision.loading.pinning import PinnedSlots
from hfvision.streaming.shared_memory import SharedSlots

# The batch in use and the one before it, which a loop variable holds while the next is fetched, and one more.
_MAX_LENT = 3
_MAX_HELD = 2 * _MAX_LENT  # with those that only forked processes may still show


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
        self._count = in_flight + _MAX_HELD + 1
        self.slots = SharedSlots.create(self._count)
        self._pinned = PinnedSlots(self.slots, device) if device is not None and device.type == "cuda" else None
        self._with_workers: set[int] = set()
        self._lent: dict[int, weakref.ref[np.ndarray]] = {}
        self._forked: list[tuple[_Fork, set[int]]] = []
        _pools.add(self)

    def reserve(self) -> int:
        """A slot for a worker. The lowest, so that as few as possible ever take memory."""
        taken = self._with_workers | self._held()
        slot = next(slot for slot in range(self._count) if slot not in taken)
        self._with_workers.add(slot)
        return slot

    def receive(self, slot: int, nbytes: int) -> np.ndarray:
        """What a worker wrote. It is a copy if the user is collecting batches, so that slots never run out."""
        self._with_workers.remove(slot)
        if self._pinned:
            self._pinned.pin(slot, nbytes)
        buffer = self.slots.buffer(slot, nbytes)
        if len(self._held()) >= _MAX_HELD or len(self._lent) >= _MAX_LENT:
            return buffer.copy()
        self._lent[slot] = weakref.ref(buffer)  # every view, and every tensor made of one, holds this array
        return buffer

    def recall(self) -> None:
        """Take back the slots of an unfinished pass, once its workers have stopped writing."""
        self._with_workers.clear()

    def keep_for(self, fork: _Fork) -> None:
        """Keep the slots that a child will see. The thread that sends batches to a device may be using the pool."""
        if lent := {slot for slot, buffer in list(self._lent.items()) if buffer() is not None}:
            self._forked.append((fork, lent))

    def _held(self) -> set[int]:
        """Also forgets the slots that have been given back."""
        self._lent = {slot: buffer for slot, buffer in self._lent.items() if buffer() is not None}
        self._forked = [(fork, slots) for fork, slots in self._forked if not fork.has_ended()]
        return set(self._lent).union(*(slots for _, slots in self._forked))


_pools: weakref.WeakSet[SlotPool] = weakref.WeakSet()
_forking: list[_Fork] = []


def _before_fork() -> None:
    if pools := list(_pools):
        _forking.append(fork := _Fork())
        for pool in pools:
            pool.keep_for(fork)


def _after_fork_in_parent() -> None:
    if _forking:
        os.close(_forking.pop().write_end)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_forking.clear)
